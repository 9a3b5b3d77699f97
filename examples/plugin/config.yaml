PLUGINS: [example_plugin]  # without it, this file is refused by name
MODEL:
  ONE_LEVEL: {WIDTH: 24}
  CONTINUITY:
    DETECTOR: OneLevelDetector
    METHOD: uniformity
    TOLERANCE: 0.01
    SOURCES: [p3]
    DIM: 16
INPUT:
  SIZE: 96
SOLVER:
  IMS_PER_BATCH: 8
  EPOCHS: 10.0
  BASE_LR: 0.005
