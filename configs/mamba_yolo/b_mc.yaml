_BASE_: [b_baseline.yaml, ../base/mc.yaml]
