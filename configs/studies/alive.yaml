# The published loss collapses early. Does one that stays alive help, and do the later steps matter at all?
TITLE: A continuity loss that stays alive, with fast_detr on a quarter of the training images
SEEDS: [0, 1, 2]
SET:
  DATASETS.TRAIN_FRACTION: 0.25
  TEST.EVAL_EPOCHS: 100.0  # only the last weights are scored, so no arm gains by a lucky checkpoint
ARMS:
  baseline: {CONFIG: fast_detr/r18_baseline.yaml}
  published: {CONFIG: fast_detr/r18_diff.yaml}
  alive: {CONFIG: fast_detr/r18_alive.yaml}
  published for 100 steps:
    CONFIG: fast_detr/r18_diff.yaml
    SET: {MODEL.CONTINUITY.STOP_ITER: 100}
