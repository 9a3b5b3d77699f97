# The Multi-Continuity Loss as published.
MODEL:
  CONTINUITY:
    METHOD: mc
    WEIGHT: 64.0
