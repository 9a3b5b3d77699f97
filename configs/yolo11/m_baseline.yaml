_BASE_: ../base/yolo_paper.yaml
MODEL:
  YOLO:
    NAME: yolo11
    SIZE: m
