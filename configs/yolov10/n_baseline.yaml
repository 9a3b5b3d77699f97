_BASE_: ../base/yolo_small_data.yaml
MODEL:
  YOLO:
    NAME: yolov10
    SIZE: "n"
