# Learns from DATASETS.UNLABELLED and DATASETS.GOOD, with the model's own running average as the teacher.
TEACHER:
  SURVEYS: [0.5]
