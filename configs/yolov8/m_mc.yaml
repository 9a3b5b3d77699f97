_BASE_: [m_baseline.yaml, ../base/mc.yaml]
