_BASE_: [n_baseline.yaml, ../base/diff.yaml]
