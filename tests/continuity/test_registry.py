import copy
import pickle
from dataclasses import dataclass, replace

import pytest

from contreg_d2.continuity import ContinuityMethod, ContinuitySettings, register_method


def test_a_methods_own_options_behave_like_fields():
    settings = ContinuitySettings(method="mc", beta1=0.5)
    changed = replace(settings, weight=2.0, kernel_1d=7)
    assert (changed.beta1, changed.beta2, changed.kernel_1d, changed.weight) == (0.5, 0.04, 7, 2.0)
    assert settings == copy.deepcopy(settings) == pickle.loads(pickle.dumps(settings)) != changed
    assert hash(ContinuitySettings(alpha1=0.3)) == hash(ContinuitySettings())
    with pytest.raises(TypeError, match="alpha3"):
        ContinuitySettings(alpha3=1)
    with pytest.raises(AttributeError):
        settings.beta1 = 1


@pytest.mark.parametrize(
    ("name", "message"), [("diff", "not taken"), ("none", "not taken"), ("new", "alpha1 too")]
)
def test_a_method_cannot_take_anothers_name_or_change_its_default(name, message):
    class Mine(ContinuityMethod):
        @dataclass(frozen=True)
        class Options:
            alpha1: float = 9.0

    with pytest.raises(ValueError, match=message):
        register_method(name)(Mine)
