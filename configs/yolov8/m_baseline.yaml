_BASE_: ../base/yolo_paper.yaml
MODEL:
  YOLO:
    NAME: yolov8
    SIZE: m
