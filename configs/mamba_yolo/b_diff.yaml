_BASE_: [b_baseline.yaml, ../base/diff.yaml]
