"""YOLOv8, YOLOv10, YOLO11 and YOLOv12, from the optional ultralytics package."""

from .detector import Yolo

__all__ = ["Yolo"]
