# Do good parts lower the reject rate? `python -m benchmarks.set_good_aside` writes the two folders.
# The minutes suit one slow core. Give the baseline time for several hundred steps or more.
TITLE: Training with and without good parts
SEEDS: [0, 1, 2, 3, 4]
MINUTES: 28
SET:
  DATASETS.PATH: output/tiles/labelled
ARMS:
  baseline: {CONFIG: dense/r18_baseline.yaml}
  teacher:
    CONFIG: dense/r18_teacher.yaml
    SET: {DATASETS.GOOD: output/tiles/good}
