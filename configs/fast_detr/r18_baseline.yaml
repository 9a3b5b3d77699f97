_BASE_: [../base/muon.yaml, ../base/fast_detr.yaml]
MODEL:
  DETR:
    MATCHER: QualityMatcher
    VOTE_IOU: 0.6
    DUPLICATE_POWER: 4.0
    PROPOSAL_SHARE: 0.5
    FLIP_AVERAGING: auto
