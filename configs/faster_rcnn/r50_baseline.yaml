_BASE_: ../base/fpn_r50.yaml
MODEL:
  CONTINUITY:
    DETECTOR: GeneralizedRCNN
  BACKBONE:
    NAME: build_timm_fpn_backbone
  TIMM:
    OUT_FEATURES: [res2, res3, res4, res5]
  RESNETS:  # read only by Detectron2's own ResNet, for its model zoo's weights
    OUT_FEATURES: [res2, res3, res4, res5]
  FPN:
    IN_FEATURES: [res2, res3, res4, res5]
  ANCHOR_GENERATOR:
    SIZES: [[32], [64], [128], [256], [512]]
  RPN:
    IN_FEATURES: [p2, p3, p4, p5, p6]
    PRE_NMS_TOPK_TRAIN: 2000
    PRE_NMS_TOPK_TEST: 1000
    POST_NMS_TOPK_TRAIN: 1000
    POST_NMS_TOPK_TEST: 1000
  ROI_HEADS:
    NAME: StandardROIHeads
    IN_FEATURES: [p2, p3, p4, p5]
  ROI_BOX_HEAD:
    NAME: FastRCNNConvFCHead
    NUM_FC: 2
    POOLER_RESOLUTION: 7
