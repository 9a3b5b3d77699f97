# The two ways to measure how far apart two embeddings are.
# The detector and the fraction are our choice; change either on the command line.
TITLE: L1 against cosine distance
SEEDS: [0, 1, 2, 3, 4]
AXES:
  detector: [yolov12/m]
  DATASETS.TRAIN_FRACTION: [0.25]
ARMS:
  baseline: {CONFIG: "{detector}_baseline.yaml"}
  mc:
    CONFIG: "{detector}_mc.yaml"
    AXES: &discrepancies
      MODEL.CONTINUITY.DISCREPANCY: [l1, cosine]
  diff:
    CONFIG: "{detector}_diff.yaml"
    AXES: *discrepancies
