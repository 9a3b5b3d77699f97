# The paper's YOLO recipe to early stopping, with the smallest network and images that a CPU can afford.
TITLE: The published losses with YOLOv8n on a quarter of the training images
SEEDS: [0, 1, 2, 3, 4]
SEARCH_SEEDS: [100]
SET:
  DATASETS.TRAIN_FRACTION: 0.25
  MODEL.YOLO.SIZE: n
  INPUT.SIZE: 96
  SOLVER.AMP.ENABLED: false
  # Ultralytics' default. The paper's 20 would span only two of these validations.
  SOLVER.PATIENCE_EPOCHS: 100.0
  TEST.EVAL_EPOCHS: 10.0
ARMS:
  baseline: {CONFIG: yolov8/m_baseline.yaml}
  mc:
    CONFIG: yolov8/m_mc.yaml
    SEARCH:
      MODEL.CONTINUITY.WEIGHT: [6.4, 64]
  diff:
    CONFIG: yolov8/m_diff.yaml
    SEARCH:
      MODEL.CONTINUITY.WEIGHT: [0.1, 1]
