_BASE_: ../base/yolo_paper.yaml
MODEL:
  CONTINUITY:
    DETECTOR: MambaYolo
  MAMBA_YOLO:
    SIZE: t
