# The paper's main table. It reports no seeds; the three here and the size of Mamba YOLO are our choice.
TITLE: Six detectors at four training fractions
SEEDS: [0, 1, 2]
AXES:
  detector: [yolov8/m, yolov10/m, yolo11/m, yolov12/m, mamba_yolo/b, detr/r50_paper]
  DATASETS.TRAIN_FRACTION: [1.0, 0.75, 0.5, 0.25]
ARMS:
  baseline: {CONFIG: "{detector}_baseline.yaml"}
  mc: {CONFIG: "{detector}_mc.yaml"}
  diff: {CONFIG: "{detector}_diff.yaml"}
