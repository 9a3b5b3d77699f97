# What dense and fast_detr share. Muon fits a few hundred images sooner than AdamW, so it gains from stronger
# augmentation.
_BASE_: small_data.yaml
MODEL:
  SURFACE:
    ENABLED: True
  TIMM:
    NAME: resnet18.tv_in1k
    DROP_PATH: 0.15
INPUT:
  AUGMENT:
    QUARTER_TURN: -1.0
    STRETCH: 0.35
    CLOSE_SCALE: -1.0
    BRIGHTNESS: 0.35
    CONTRAST: 0.4
SOLVER:
  OPTIMIZER: muon
  MUON_LR_FACTOR: 2.0
  BACKBONE_LR_FACTOR: 0.12
  MIN_ITER: 1500
