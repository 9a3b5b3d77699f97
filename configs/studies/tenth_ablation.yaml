# tenth.yaml with masked prediction as a third arm. Given the same OUTPUT_DIR, it reuses that study's runs.
TITLE: Pseudo-labels and masked prediction, with a tenth of the labels
SEEDS: [0, 1, 2, 3, 4]
MINUTES: 30
SET:
  DATASETS.TRAIN_FRACTION: 0.1
ARMS:
  baseline: {CONFIG: dense/r18_baseline.yaml}
  teacher:
    CONFIG: dense/r18_teacher.yaml
    SET: {DATASETS.REST_UNLABELLED: true}
  masked:
    CONFIG: dense/r18_baseline.yaml
    SET: {DATASETS.REST_UNLABELLED: true, MODEL.CONTINUITY.METHOD: masked, MODEL.CONTINUITY.WEIGHT: 0.2}
