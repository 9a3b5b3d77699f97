# The paper's grid for the Differencing Loss.
# The detector and the fraction are our choice; change either on the command line.
TITLE: Differencing with settings chosen on validation
SEEDS: [0, 1, 2, 3, 4]
AXES:
  detector: [yolov12/m]
  DATASETS.TRAIN_FRACTION: [0.25]
ARMS:
  baseline: {CONFIG: "{detector}_baseline.yaml"}
  diff:
    CONFIG: "{detector}_diff.yaml"
    SEARCH:
      MODEL.CONTINUITY.ALPHA1: [0, 0.1, 0.3, 0.5]
      MODEL.CONTINUITY.ALPHA2: [0, 0.5, 1, 1.5, 2]
