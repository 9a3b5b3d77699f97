# What the YOLO networks share: inputs from 0 to 1, and the regulariser on the inputs of the head.
VERSION: 2
MODEL:
  PIXEL_MEAN: [0.0, 0.0, 0.0]
  PIXEL_STD: [255.0, 255.0, 255.0]
  CONTINUITY:
    DETECTOR: Yolo
    SOURCES: [p3, p4, p5]
