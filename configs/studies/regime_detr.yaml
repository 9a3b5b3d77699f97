# DETR with the paper's augmentation, schedule and early stopping, at a size that a CPU can afford.
TITLE: The published losses with DETR on a quarter of the training images
SEEDS: [0, 1, 2, 3, 4]
SEARCH_SEEDS: [100]
SET:
  DATASETS.TRAIN_FRACTION: 0.25
  INPUT.SIZE: 96
  # As many as the data needs. On images this small, the paper's 200 more than double the time of a step.
  MODEL.DETR.NUM_QUERIES: 0
  # As in detr/r50_baseline.yaml. With the paper's values, an epoch takes 40 % longer.
  MODEL.BACKBONE.FREEZE_AT: 3
  MODEL.DETR.DROPOUT: 0.0
  SOLVER.IMS_PER_BATCH: 8
  SOLVER.BASE_LR: 0.00015
  SOLVER.BACKBONE_LR_FACTOR: 0.3
  TEST.EVAL_EPOCHS: 4.0
ARMS:
  baseline: {CONFIG: detr/r50_paper_baseline.yaml}
  mc:
    CONFIG: detr/r50_paper_mc.yaml
    SEARCH:
      MODEL.CONTINUITY.WEIGHT: [6.4, 64]
  diff:
    CONFIG: detr/r50_paper_diff.yaml
    SEARCH:
      MODEL.CONTINUITY.WEIGHT: [0.1, 1]
