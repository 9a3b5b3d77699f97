_BASE_: ../base/muon.yaml
MODEL:
  CONTINUITY:
    DETECTOR: DenseDetector
    SOURCES: [p3, p4, p5]
