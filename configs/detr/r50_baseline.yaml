# DETR-R50 from its COCO weights, in a recipe short enough for a CPU. The paper's is r50_paper_baseline.yaml.
VERSION: 2
MODEL:
  WEIGHTS: facebook/detr-resnet-50
  BACKBONE:
    FREEZE_AT: 3
  RESNETS:
    OUT_FEATURES: [res3, res4, res5]
    STRIDE_IN_1X1: False
  DETR:
    NUM_QUERIES: 0
    DROPOUT: 0.0
  CONTINUITY:
    DETECTOR: Detr
    SOURCES: [res4, res5, encoder]
INPUT:
  AUGMENT:
    VERTICAL_FLIP: 0.5
    BRIGHTNESS: 0.2
SOLVER:
  IMS_PER_BATCH: 8
  EPOCHS: 10.0
  BASE_LR: 0.00015
  BACKBONE_LR_FACTOR: 0.3
  CLIP_GRADIENTS: {ENABLED: True, CLIP_VALUE: 0.1}
