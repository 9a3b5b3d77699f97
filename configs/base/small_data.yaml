# A pretrained ResNet-18 and a recipe for a few hundred images. Scale, crop, levels and length follow the data.
VERSION: 2
MODEL:
  BACKBONE:
    NAME: build_timm_backbone
    FREEZE_AT: 2
INPUT:
  TILING:
    SCALE: 0.0
  AUGMENT:
    VERTICAL_FLIP: 0.5
    SCALE: [0.85, 1.25]
    BRIGHTNESS: 0.2
    CONTRAST: 0.2
SOLVER:
  IMS_PER_BATCH: 8
  EPOCHS: 20.0
  MIN_ITER: 900
  BASE_LR: 0.002
  BACKBONE_LR_FACTOR: 0.5
  WEIGHT_DECAY: 0.05
  EMA_DECAY: 0.995
  CLIP_GRADIENTS: {ENABLED: True, CLIP_VALUE: 10.0}
