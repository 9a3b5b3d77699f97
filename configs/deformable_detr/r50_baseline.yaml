# Deformable DETR's published rates, on an ImageNet ResNet-50.
VERSION: 2
MODEL:
  CONTINUITY:
    DETECTOR: TransformersDetr
    SOURCES: [encoder3, encoder4, encoder5]
  TIMM:
    NAME: resnet50.a1_in1k
    FREEZE_NORM: true
INPUT:
  AUGMENT:
    SCALE: [0.8, 1.2]
    BRIGHTNESS: 0.2
SOLVER:
  IMS_PER_BATCH: 4
  EPOCHS: 50.0
  MIN_ITER: 5000
  BASE_LR: 0.0002
  BACKBONE_LR_FACTOR: 0.1
  CLIP_GRADIENTS:
    ENABLED: true
    CLIP_VALUE: 0.1
