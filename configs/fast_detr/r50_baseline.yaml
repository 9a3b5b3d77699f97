# The accurate recipe: the ResNet-50 that DETR trained on COCO, fine-tuned gently.
_BASE_: r18_baseline.yaml
MODEL:
  WEIGHTS: facebook/detr-resnet-50
  TIMM:
    NAME: resnet50
    PRETRAINED: False
    FREEZE_NORM: True
  DETR:
    FLIP_AVERAGING: "on"
SOLVER:
  BACKBONE_LR_FACTOR: 0.05
