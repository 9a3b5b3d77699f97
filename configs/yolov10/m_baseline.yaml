_BASE_: ../base/yolo_paper.yaml
MODEL:
  YOLO:
    NAME: yolov10
    SIZE: m
