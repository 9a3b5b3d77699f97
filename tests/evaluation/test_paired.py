import numpy as np
import pytest

from contreg_d2.evaluation.paired import gate
from contreg_d2.runtime.acceptance import Outcome, Verdict
from contreg_d2.runtime.detections import Detections


def verdicts(letters):
    """Each outcome by its first letter."""
    outcomes, nothing = {outcome[0]: outcome for outcome in Outcome}, Detections.none([])
    return [Verdict(outcomes[letter], nothing, nothing) for letter in letters.replace("|", "")]


# The defective images come before the bar, and the good ones after it. B trained on those in `seen`.
@pytest.mark.parametrize(
    ("a", "b", "seen", "objection"),
    [
        ("ffp|ppr", "frp|ppf", [], None),
        ("fp|rp", "ff|pp", [], None),
        ("f|" + "p" * 50, "f|r" + "p" * 49, [], None),
        ("f|" + "p" * 49, "f|r" + "p" * 48, [], "2.0 points more"),
        ("fpp|p", "pff|p", [], "passes 1 defective image that A stops"),
        ("uf|p", "pf|p", [], "passes 1 defective image that A stops"),
        ("f|pppp", "f|uupp", [], "B stops 2 and A 0"),
        ("f|rr", "f|ff", [], "B passes none"),
        ("ff|", "ff|", [], "no good image"),
        ("|pp", "|pp", [], "no readable defective image"),
        ("f|p", "u|p", [], "no readable defective image"),
        ("f|p", "f|p", [0], "no readable defective image that B did not train on"),
        ("ff|p", "pf|p", [0], "passes 1 defective image"),
        ("f|rpp", "f|prp", [1], "Of 2 good images that B did not train on, B stops 1 and A 0"),
    ],
)
def test_the_gate(a, b, seen, objection):
    places = np.arange(len(a) - 1)
    decision = gate(verdicts(a), verdicts(b), places < a.index("|"), ~np.isin(places, seen), 2)
    assert decision.no_worse == (objection is None)
    assert decision.no_worse or [objection in reason for reason in decision.reasons] == [True]
