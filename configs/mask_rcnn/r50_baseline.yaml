_BASE_: ../faster_rcnn/r50_baseline.yaml
MODEL:
  MASK_ON: true
  ROI_MASK_HEAD:
    NUM_CONV: 4
