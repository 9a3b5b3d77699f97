"""Brings what an earlier release stored, with a network or in a folder, to today's form."""

import csv
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from contreg_d2.files import file_digest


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
            "mm_per_pixel": 0.0,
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
    frames: Any = upgraded["frames"]
    if frames:
        # Lost lines were known only as a band, from samples that may miss a thin border. And PNM files of
        # 9 to 15 bits were stretched to 16, so the model's intensity window may be for such values.
        upgraded["frames"] = {"cuts": [2 * frames["band_share"] + 0.02] * 5, "own_units": False} | frames
    return upgraded | {"rule": upgrade_rule(upgraded["rule"])}


def upgrade_rule(rule: Any) -> Any:
    """A rule in plain values. A bundle's rule.json states no version, but these words were version 1's."""
    basis = str(rule.get("basis")) if isinstance(rule, dict) else ""
    if basis.startswith("NOT CALIBRATED"):
        return rule | {"review_threshold": 0.0, "basis": f"No part passes: the rule is {basis}"}
    _, int8, rest = basis.partition("It was chosen for the float model")  # after the float model's claim
    return rule | {"basis": int8 + rest} if int8 else rule


def upgrade_manifest(digests: Mapping[str, str], manifest: Path) -> dict[str, str]:
    """The `digests` that `predict`'s `manifest` lists by name, with those that it should list.

    The last release listed bare names, and the first had only its verdicts.csv. Both wrote that record last,
    so a file that is no newer, give or take a moment, is as they left it.
    """
    record = manifest if os.path.isfile(manifest) else manifest.with_name("verdicts.csv")
    if not os.path.isfile(record):
        return {}
    if record != manifest:
        with record.open(encoding="utf-8-sig", errors="replace", newline="") as stream:
            if not stream.readline().startswith("image,verdict,defects,top_score,classes,error"):
                return {}
            images = [row[0].removeprefix("'") for row in csv.reader(stream) if row]
        digests = dict.fromkeys(["predictions.json", *(f"pictures/{image}.jpg" for image in images)], "")
    written = record.stat().st_mtime + 1

    def digest_then(path: Path) -> str:
        return file_digest(path) if os.path.isfile(path) and path.stat().st_mtime <= written else ""

    return {name: digest or digest_then(record.parent / name) for name, digest in digests.items()}


def is_unrecorded_bundle(folder: Path) -> bool:
    """Whether a folder is a bundle from before exports kept a record of their files."""
    script = folder / "predict.py"
    return script.is_file() and b"bundle_main(" in script.read_bytes()


def is_unrecorded_figure(path: Path) -> bool:
    """Whether a file may be a picture from before `visualize` kept a record of its files."""
    return path.is_file() and b"Software\0Matplotlib" in path.read_bytes()[:200]
