_BASE_: [m_baseline.yaml, ../base/diff.yaml]
