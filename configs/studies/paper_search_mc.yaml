# The paper's grid for Multi-Continuity.
# The detector and the fraction are our choice; change either on the command line.
TITLE: Multi-Continuity with settings chosen on validation
SEEDS: [0, 1, 2, 3, 4]
AXES:
  detector: [yolov12/m]
  DATASETS.TRAIN_FRACTION: [0.25]
ARMS:
  baseline: {CONFIG: "{detector}_baseline.yaml"}
  mc:
    CONFIG: "{detector}_mc.yaml"
    SEARCH:
      MODEL.CONTINUITY.BETA1: [0, 0.02, 0.04, 0.06, 0.08]
      MODEL.CONTINUITY.BETA2: [0, 0.02, 0.04, 0.06, 0.08]
      MODEL.CONTINUITY.GAMMA: [0.1, 0.2, 0.3]
