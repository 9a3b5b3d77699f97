# The paper's recipe for YOLO and Mamba YOLO, at the size that it uses for NEU-DET.
_BASE_: yolo.yaml
INPUT:
  SIZE: 640
  TILING:
    MODE: "off"
  AUGMENT:
    HORIZONTAL_FLIP: 0.5
    SCALE: [0.1, 1.9]
    MOSAIC: 0.6
    MIXUP: 0.15
    # The paper sets copy-paste to 0.4, which in Ultralytics does nothing to labels that are only boxes.
    CLOSE_MOSAIC: 0.0333  # Ultralytics' default, 10 epochs
SOLVER:
  OPTIMIZER: sgd
  IMS_PER_BATCH: 4
  EPOCHS: 300.0
  PATIENCE_EPOCHS: 20.0
  BASE_LR: 0.01
  FINAL_LR_FACTOR: 0.01
  MOMENTUM: 0.937
  WEIGHT_DECAY: 0.0005
  # The rest are Ultralytics' defaults.
  NOMINAL_BATCH: 64
  NESTEROV: true
  LR_SCHEDULER_NAME: WarmupLinearLR
  WARMUP_EPOCHS: 3.0
  EMA_DECAY: 0.9999
  CLIP_GRADIENTS:
    ENABLED: true
    CLIP_VALUE: 10.0
TEST:
  EVAL_EPOCHS: 1.0
