TITLE: Does uniformity help?
SEEDS: [0, 1, 2]
CONFIG: config.yaml
ARMS:
  baseline: {SET: {MODEL.CONTINUITY.METHOD: none}}
  uniformity: {}
