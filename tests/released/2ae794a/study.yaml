SEEDS: [0, 1]
CONFIG: smallest.yaml
SET: {DATASETS.PATH: unsplit}
OUTPUT_DIR: study
ARMS:
  baseline: {SET: {MODEL.CONTINUITY.METHOD: none}}
  mc: {}
