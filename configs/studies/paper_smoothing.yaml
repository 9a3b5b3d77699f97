# Whether the continuity losses do more than plain smoothing.
TITLE: Continuity against plain smoothing
SEEDS: [0, 1, 2, 3, 4]
AXES:
  detector: [yolov12/m]
  DATASETS.TRAIN_FRACTION: [1.0, 0.75, 0.5, 0.25]
ARMS:
  baseline: {CONFIG: "{detector}_baseline.yaml"}
  total variation:
    CONFIG: "{detector}_baseline.yaml"
    SET: {MODEL.CONTINUITY.METHOD: tv}
  laplacian:
    CONFIG: "{detector}_baseline.yaml"
    SET: {MODEL.CONTINUITY.METHOD: laplacian}
  mc: {CONFIG: "{detector}_mc.yaml"}
  diff: {CONFIG: "{detector}_diff.yaml"}
