_BASE_: [r18_baseline.yaml, ../base/alive.yaml]
