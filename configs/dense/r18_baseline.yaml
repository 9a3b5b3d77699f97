_BASE_: ../base/small_data.yaml
MODEL:
  CONTINUITY:
    DETECTOR: DenseDetector
    SOURCES: [p3, p4, p5]
