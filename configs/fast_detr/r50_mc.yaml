_BASE_: [r50_baseline.yaml, ../base/mc.yaml]
