_BASE_: [baseline.yaml, ../base/diff.yaml]
