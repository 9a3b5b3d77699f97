_BASE_: ../base/yolo_small_data.yaml
MODEL:
  YOLO:
    NAME: yolo11
    SIZE: "n"
