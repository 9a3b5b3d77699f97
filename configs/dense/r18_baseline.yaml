_BASE_: ../base/small_data.yaml
MODEL:
  CONTINUITY:
    DETECTOR: DenseDetector
    SOURCES: [p3, p4, p5]
  SURFACE:
    ENABLED: True
  TIMM:
    NAME: resnet18.tv_in1k
    DROP_PATH: 0.15
# Muon fits a few hundred images sooner than AdamW, so it gains from the stronger augmentation.
INPUT:
  AUGMENT:
    QUARTER_TURN: -1.0
    STRETCH: 0.35
    BRIGHTNESS: 0.35
    CONTRAST: 0.4
SOLVER:
  OPTIMIZER: muon
  MUON_LR_FACTOR: 2.0
  BACKBONE_LR_FACTOR: 0.12
  MIN_ITER: 1500
