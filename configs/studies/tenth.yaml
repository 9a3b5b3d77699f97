# Do unlabelled images help? The labels of nine training images in ten are hidden.
# The minutes suit one slow core. Give the baseline time for a thousand steps or more.
TITLE: The teacher against the baseline, with a tenth of the labels
SEEDS: [0, 1, 2, 3, 4]
MINUTES: 30
SET:
  DATASETS.TRAIN_FRACTION: 0.1
ARMS:
  baseline: {CONFIG: dense/r18_baseline.yaml}
  teacher:
    CONFIG: dense/r18_teacher.yaml
    SET: {DATASETS.REST_UNLABELLED: true}
