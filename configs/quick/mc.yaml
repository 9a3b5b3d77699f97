_BASE_: [baseline.yaml, ../base/mc.yaml]
