_BASE_: [config.yaml, base/teacher.yaml]
MODEL: {WEIGHTS: finished/model_best.pth}
DATASETS: {TRAIN_FRACTION: 0.5, REST_UNLABELLED: true}
TEACHER: {SURVEYS: [0.3]}
SOLVER: {MAX_ITER: 6, IMS_PER_BATCH: 2, BASE_LR: 0.001}
