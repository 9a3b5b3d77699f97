# The paper's high-resolution run.
TITLE: YOLOv12 at 1280 px
SEEDS: [0, 1, 2]
SET:
  INPUT.SIZE: 1280
AXES:
  DATASETS.TRAIN_FRACTION: [1.0, 0.75, 0.5, 0.25]
ARMS:
  baseline: {CONFIG: yolov12/m_baseline.yaml}
  mc: {CONFIG: yolov12/m_mc.yaml}
  diff: {CONFIG: yolov12/m_diff.yaml}
