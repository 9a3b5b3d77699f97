# The surface model alone. It needs no boxes: good images, OK and NG folders, or MVTec's layout will do.
VERSION: 2
MODEL:
  CONTINUITY:
    DETECTOR: NoDetector
  SURFACE:
    ENABLED: True
