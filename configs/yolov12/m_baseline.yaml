_BASE_: ../base/yolo_paper.yaml
MODEL:
  YOLO:
    NAME: yolov12
    SIZE: m
SOLVER:
  IMS_PER_BATCH: 2
