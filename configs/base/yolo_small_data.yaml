# For a small YOLO that starts from random weights on a few hundred images. The input size follows the data.
_BASE_: yolo.yaml
INPUT:
  AUGMENT:
    VERTICAL_FLIP: 0.5
    SCALE: [0.75, 1.25]
    BRIGHTNESS: 0.2
    CONTRAST: 0.2
    MOSAIC: 0.3
    CLOSE_MOSAIC: 0.2
SOLVER:
  IMS_PER_BATCH: 16
  EPOCHS: 100.0
  MIN_ITER: 3000
  BASE_LR: 0.002
  WEIGHT_DECAY: 0.05
  WARMUP_ITERS: 100
  EMA_DECAY: 0.99
  CLIP_GRADIENTS:
    ENABLED: true
    CLIP_VALUE: 10.0
