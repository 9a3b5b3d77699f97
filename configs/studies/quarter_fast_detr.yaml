# The runs are shorter than the shipped recipe's, to fit a CPU.
TITLE: The published losses with fast_detr on a quarter of the training images
SEEDS: [1, 2, 3]
SET:
  DATASETS.TRAIN_FRACTION: 0.25
  SOLVER.MAX_ITER: 450
  TEST.EVAL_PERIOD: 450
ARMS:
  baseline: {CONFIG: fast_detr/r18_baseline.yaml}
  mc: {CONFIG: fast_detr/r18_mc.yaml}
  diff: {CONFIG: fast_detr/r18_diff.yaml}
