_BASE_: [../base/muon.yaml, ../base/fast_detr.yaml]
MODEL:
  DETR:
    MATCHER: QualityMatcher
    VOTE_IOU: 0.6
    FLIP_AVERAGING: auto
