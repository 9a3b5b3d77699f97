_BASE_: [r50_paper_baseline.yaml, ../base/diff.yaml]
