# The Differencing Loss as published.
MODEL:
  CONTINUITY:
    METHOD: diff
    WEIGHT: 1.0
