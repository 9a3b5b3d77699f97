from contreg_d2.runtime import AcceptanceRule
from contreg_d2.runtime.model_file import read_judging
from contreg_d2.runtime.upgrade import upgrade_judging

BOUND = "Calibrated on 60 defective parts of val, for an escape rate of at most 5 % with 95 % confidence."


def as_released(summary):
    """The summary, had the last release stored it."""
    names = "images shortest_side longer_sides shallow darkest brightest sharpness detail texture"
    frames = {name: getattr(summary, name) for name in [*names.split(), "blank_share", "band_share"]}
    content = {"threshold": 0.4, "recall_threshold": 0.1, "frames": frames}
    return read_judging(upgrade_judging(content, 1))["frames"]


def upgraded(basis):
    content = {"threshold": 0.4, "recall_threshold": 0.1, "rule": {"threshold": 0.4, "basis": basis}}
    return AcceptanceRule.from_json(upgrade_judging(content, 1)["rule"])


def test_a_stored_rule_that_missed_its_escape_rate_passes_nothing():
    assert upgraded("NOT CALIBRATED: no threshold bounds the escape rate at 5 %.").passes_below == 0
    assert upgraded(BOUND) == AcceptanceRule(0.4, basis=BOUND)


def test_a_stored_int8_rule_loses_the_float_model_s_bound():
    rule = upgraded(f"{BOUND} It was chosen for the float model, and this one is in INT8.")
    assert rule.passes_below == 0.4 and not rule.claims
