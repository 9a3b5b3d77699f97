_BASE_: [l_baseline.yaml, ../base/mc.yaml]
