"""The races, and the figures that each gives."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from contreg_d2.modeling.detectors.yolo import build_network

from .own import Conditions, own_epochs, own_steps
from .peers import transformers_steps, ultralytics_epochs
from .race import Laps, race

Figures = dict[str, Any]
# The released DETR, with what the original leaves frozen.
_DETR = ["MODEL.DETR.NUM_QUERIES", 100, "MODEL.DETR.DROPOUT", 0.1, "MODEL.BACKBONE.FREEZE_AT", 2]
# Ultralytics' default augmentation, as far as both tools have it.
_AUGMENT = {"MOSAIC": 1.0, "SCALE": [0.5, 1.5], "BRIGHTNESS": 0.4, "CONTRAST": 0.0, "VERTICAL_FLIP": 0.0}
_STEPS_PER_ROUND = 4  # a step is short, so it is repeated more often than an epoch


def detr(conditions: Conditions, rounds: int) -> Figures:
    cfg = conditions.config("detr/r50_baseline.yaml", _DETR)
    contestants: dict[str, Callable[..., None]] = {
        "contreg": own_steps,
        "transformers": transformers_steps,
        "transformers, stock dropout": partial(transformers_steps, stock_dropout=True),
    }
    laps = race(
        {n: partial(run, conditions, cfg) for n, run in contestants.items()}, rounds * _STEPS_PER_ROUND
    )
    own, same, stock = (found.seconds for found in laps.values())
    return (
        _with_spread("detr_train_speedup", same / own)
        | _with_spread("detr_speedup_over_stock_dropout", stock / own)
        | {"detr_step": _describe(laps)}
    )


def yolo(conditions: Conditions, rounds: int) -> Figures:
    weights, network = (
        conditions.scratch / "start.pt",
        build_network("yolo11", "n", len(conditions.dataset.categories)),
    )
    torch.save({"model": network}, weights)
    augment = [part for key, value in _AUGMENT.items() for part in (f"INPUT.AUGMENT.{key}", value)]
    cfg = conditions.config("yolo11/n_baseline.yaml", ["MODEL.WEIGHTS", weights, *augment])
    contestants = {"contreg": own_epochs, "ultralytics": ultralytics_epochs}
    laps = race({name: partial(run, conditions, cfg) for name, run in contestants.items()}, rounds)
    return _with_spread("yolo_train_speedup", laps["ultralytics"].seconds / laps["contreg"].seconds) | {
        "yolo_epoch": _describe(laps)
    }


def overhead(conditions: Conditions, rounds: int) -> Figures:
    added: list[np.ndarray] = []
    described: Figures = {}
    for name, overrides in {"detr/r50": _DETR, "yolo11/m": []}.items():
        arms = [f"{name}_{arm}" for arm in ("baseline", "mc", "diff")]
        laps = _race_configs(conditions, arms, overrides, rounds)
        added += [laps[arm].seconds / laps[arms[0]].seconds - 1 for arm in arms[1:]]
        described |= _describe(laps)
    return _with_spread("regularizer_overhead", max(added, key=np.median)) | {"regularizer_step": described}


def mamba(conditions: Conditions, rounds: int) -> Figures:
    laps = _race_configs(conditions, ["mamba_yolo/t_baseline", "yolo11/n_baseline"], [], rounds)
    return {"mamba_step": _describe(laps)}


SUITES: dict[str, Callable[[Conditions, int], Figures]] = {
    suite.__name__: suite for suite in (detr, yolo, overhead, mamba)
}


def _race_configs(
    conditions: Conditions, names: list[str], overrides: list[Any], rounds: int
) -> dict[str, Laps]:
    configs = {name: conditions.config(f"{name}.yaml", overrides) for name in names}
    contestants = {name: partial(own_steps, conditions, cfg) for name, cfg in configs.items()}
    return race(contestants, rounds * _STEPS_PER_ROUND)


def _with_spread(name: str, values: np.ndarray) -> Figures:
    low, median, high = np.percentile(values, [25, 50, 75]).tolist()
    return {name: median, f"{name}_quartiles": [low, high]}


def _describe(laps: dict[str, Laps]) -> Figures:
    return {
        name: _with_spread("seconds", own.seconds)
        | {"data_share": own.waited.sum() / own.seconds.sum(), "peak_gb": own.peak_bytes.max() / 1e9}
        for name, own in laps.items()
    }
