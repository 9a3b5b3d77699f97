"""The keys that all detectors share. Each module has `add_keys(cfg)` and `check(cfg)`."""

from . import data, evaluation, model, run, sampling, teacher

GROUPS = (run, model, data, sampling, evaluation, teacher)
