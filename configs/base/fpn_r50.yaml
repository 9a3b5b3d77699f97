# What Faster R-CNN and RetinaNet share: an ImageNet ResNet-50 under a feature pyramid, fine-tuned with AdamW.
VERSION: 2
MODEL:
  TIMM:
    NAME: resnet50.a1_in1k
    FREEZE_NORM: true
  CONTINUITY:
    SOURCES: [p3, p4, p5]
INPUT:
  AUGMENT:
    SCALE: [0.8, 1.2]
    BRIGHTNESS: 0.2
SOLVER:
  IMS_PER_BATCH: 8
  EPOCHS: 24.0
  MIN_ITER: 1000
  BASE_LR: 0.0001
  WEIGHT_DECAY: 0.05
  WARMUP_ITERS: 100
  CLIP_GRADIENTS:
    ENABLED: true
    CLIP_VALUE: 10.0
