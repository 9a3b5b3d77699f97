# How much loose or tight boxes matter: the weight map's boxes grow or shrink, and the labels stay.
# The paper compares the scales with Differencing only.
TITLE: Mask scale
SEEDS: [0, 1, 2, 3, 4]
AXES:
  detector: [yolov12/m]
  DATASETS.TRAIN_FRACTION: [1.0]
ARMS:
  baseline: {CONFIG: "{detector}_baseline.yaml"}
  mc:
    CONFIG: "{detector}_mc.yaml"
    AXES: &scales
      MODEL.CONTINUITY.MASK_SCALE: [0.5, 0.7, 0.9, 1.0, 1.1, 1.3, 1.5]
  diff:
    CONFIG: "{detector}_diff.yaml"
    AXES: *scales
