_BASE_: [t_baseline.yaml, ../base/diff.yaml]
