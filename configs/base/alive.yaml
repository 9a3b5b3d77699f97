# The Differencing Loss, with a variance and covariance term that keeps it from collapsing.
_BASE_: diff.yaml
MODEL:
  CONTINUITY:
    VICREG_WEIGHT: 1.0
