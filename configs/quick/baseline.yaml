# A tiny DETR for the demo. It starts from random weights, so it needs no download.
_BASE_: [../base/small_data.yaml, ../base/fast_detr.yaml]
MODEL:
  BACKBONE:
    NAME: build_resnet_backbone
    FREEZE_AT: 0
  RESNETS:
    DEPTH: 50
    NORM: BN
    STEM_OUT_CHANNELS: 16
    RES2_OUT_CHANNELS: 16
    WIDTH_PER_GROUP: 8
    OUT_FEATURES: [res3, res4]
  DETR:
    IN_FEATURES: [res3, res4]
    NUM_QUERIES: 12
    HIDDEN_DIM: 32
    FEEDFORWARD_DIM: 64
  CONTINUITY:
    DIM: 16
INPUT:
  SIZE: 96
SOLVER:
  EPOCHS: 12.0
  MIN_ITER: 0
  BASE_LR: 0.004
  BACKBONE_LR_FACTOR: 1.0
