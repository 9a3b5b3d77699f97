"""Brings the thresholds and the rule that an earlier release stored with a model to today's form."""

from collections.abc import Mapping
from typing import Any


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
