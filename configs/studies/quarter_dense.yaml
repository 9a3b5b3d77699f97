# The runs are shorter than the shipped recipe's, to fit a CPU.
TITLE: Continuity on a quarter of the training images
SEEDS: [1, 2, 3, 4, 5]
SEARCH_SEEDS: [100]
SET:
  DATASETS.TRAIN_FRACTION: 0.25
  SOLVER.MAX_ITER: 450
  TEST.EVAL_PERIOD: 450
ARMS:
  baseline: {CONFIG: dense/r18_baseline.yaml}
  mc: {CONFIG: dense/r18_mc.yaml}
  diff: {CONFIG: dense/r18_diff.yaml}
  total variation:
    CONFIG: dense/r18_baseline.yaml
    SET: {MODEL.CONTINUITY.METHOD: tv}
  # Its embedding cannot shrink, defects and their outlines are left alone, and the loss fades out.
  variant:
    CONFIG: dense/r18_baseline.yaml
    SET:
      MODEL.CONTINUITY.PROJECTION: frozen
      MODEL.CONTINUITY.NORMALIZE: true
      MODEL.CONTINUITY.STOP_GRADIENT: true
      MODEL.CONTINUITY.BOTH_AXES: true
      MODEL.CONTINUITY.GAMMA: 0
      MODEL.CONTINUITY.BORDER_DISCOUNT: 0.5
      MODEL.CONTINUITY.SCHEDULE: decay
      # The sum of the two α, so that one grid of λ suits both losses.
      MODEL.CONTINUITY.BETA1: 0.65
      MODEL.CONTINUITY.BETA2: 0.65
    SEARCH:
      MODEL.CONTINUITY.METHOD: [mc, diff]
      MODEL.CONTINUITY.WEIGHT: [0.3, 2]
