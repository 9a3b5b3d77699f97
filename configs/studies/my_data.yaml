# Does either published loss help on my data? Name another detector with, say, `detector yolo11/n`.
TITLE: The published losses against the baseline
SEEDS: [0, 1, 2, 3, 4]
AXES:
  detector: [dense/r18]
ARMS:
  baseline: {CONFIG: "{detector}_baseline.yaml"}
  mc: {CONFIG: "{detector}_mc.yaml"}
  diff: {CONFIG: "{detector}_diff.yaml"}
