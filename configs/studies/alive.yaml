# The published loss collapses early. Does one that stays alive help, and do the later steps matter at all?
TITLE: A continuity loss that stays alive, with fast_detr on a quarter of the training images
SEEDS: [0, 1, 2, 3, 4]
SET:
  DATASETS.TRAIN_FRACTION: 0.25
ARMS:
  baseline: {CONFIG: fast_detr/r18_baseline.yaml}
  published: {CONFIG: fast_detr/r18_diff.yaml}
  alive: {CONFIG: fast_detr/r18_alive.yaml}
  published for 100 steps:
    CONFIG: fast_detr/r18_diff.yaml
    SET: {MODEL.CONTINUITY.STOP_ITER: 100}
