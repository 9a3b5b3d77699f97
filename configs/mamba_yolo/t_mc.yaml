_BASE_: [t_baseline.yaml, ../base/mc.yaml]
