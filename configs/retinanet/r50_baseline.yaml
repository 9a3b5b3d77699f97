_BASE_: ../base/fpn_r50.yaml
MODEL:
  CONTINUITY:
    DETECTOR: RetinaNet
  BACKBONE:
    NAME: build_retinanet_timm_fpn_backbone
  RESNETS:  # read only by Detectron2's own ResNet, for its model zoo's weights
    OUT_FEATURES: [res3, res4, res5]
  FPN:
    IN_FEATURES: [res3, res4, res5]
  ANCHOR_GENERATOR:  # three sizes an octave
    SIZES: [[32, 40.32, 50.8], [64, 80.63, 101.59], [128, 161.27, 203.19], [256, 322.54, 406.37], [512, 645.08, 812.75]]
  RETINANET:
    SMOOTH_L1_LOSS_BETA: 0.0
