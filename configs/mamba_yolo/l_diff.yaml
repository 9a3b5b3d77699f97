_BASE_: [l_baseline.yaml, ../base/diff.yaml]
