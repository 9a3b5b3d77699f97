"""Scoring detections against the truth: one matcher, AP, part rates, acceptance rules and intervals."""
