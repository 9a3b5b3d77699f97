# A tiny DETR that needs no download: enough to see a study work, too small to judge the method.
TITLE: Quick study
SEEDS: [0, 1]
ARMS:
  baseline: {CONFIG: quick/baseline.yaml}
  mc: {CONFIG: quick/mc.yaml}
  diff: {CONFIG: quick/diff.yaml}
