"""Brings what an earlier release stored with a network to today's form."""

import re
from collections.abc import Mapping
from typing import Any


def upgrade_metadata(content: Mapping[str, Any]) -> dict[str, Any]:
    """An ONNX file's metadata, in plain values."""
    version = content["contreg_format_version"]
    if version < 2:  # the first files stated their limit only in the config, and had none of the others
        limit = re.search(r"^  MAX_PIXELS: ([1-9]\d*)$", content["config"], re.MULTILINE)
        then = {
            "max_pixels": int(limit[1]) if limit else 250_000_000,
            "scale": 1.0,
            "window": 0,
            "batch_size": 8,
        }
        content = {**content, "preprocessing": then | content["preprocessing"]}
    return upgrade_judging(content, version)


def upgrade_judging(content: Mapping[str, Any], version: int) -> dict[str, Any]:
    """A checkpoint's entries or an ONNX file's metadata, in plain values, of format `version`."""
    return _from_version_1(content) if version < 2 else dict(content)


def _from_version_1(content: Mapping[str, Any]) -> dict[str, Any]:
    upgraded = {"rule": None, "frames": None, **content}
    # What a model that found nothing on validation stored before there were rules. It passes everything.
    if "rule" not in content and content["threshold"] == content["recall_threshold"] == 0.5:
        upgraded |= {"threshold": None, "recall_threshold": None}
    rule: Any = upgraded["rule"]
    basis = str(rule.get("basis")) if isinstance(rule, dict) else ""
    if basis.startswith("NOT CALIBRATED"):
        upgraded["rule"] = rule | {"review_threshold": 0.0, "basis": f"No part passes: the rule is {basis}"}
    elif "this one is in INT8" in basis:  # after the float model's claim
        upgraded["rule"] = rule | {"basis": basis[basis.index("It was chosen for the float model") :]}
    return upgraded
