_BASE_: [n_baseline.yaml, ../base/mc.yaml]
