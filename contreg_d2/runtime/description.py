"""All that is stored with a network so that it can give verdicts, and its form as ONNX metadata."""

import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from .acceptance import AcceptanceRule
from .detections import Category
from .frames import FrameSummary
from .images import DEFAULT_MAX_PIXELS
from .pipeline import Pipeline
from .selection import MIN_SCORE
from .upgrade import upgrade_judging

FORMAT_VERSION = 2


@dataclass(frozen=True)
class Description:
    """A model without its network.

    Attributes:
        pipeline: how images meet the network.
        threshold, recall_threshold, rule, frames: as in `Checkpoint`.
        config_text: the config that it was trained with, as YAML.
    """

    pipeline: Pipeline
    threshold: float | None
    recall_threshold: float | None
    rule: AcceptanceRule | None
    frames: FrameSummary | None
    config_text: str

    def to_metadata(self, suppression: Mapping[str, float] | None) -> dict[str, str]:
        """An ONNX file's metadata, each value in JSON. `suppression` holds arguments of `select`."""
        pipeline = self.pipeline
        values = {
            "contreg_format_version": FORMAT_VERSION,
            "categories": [asdict(category) for category in pipeline.categories],
            "threshold": self.threshold,
            "recall_threshold": self.recall_threshold,
            "rule": self.rule and self.rule.to_json(),
            "frames": self.frames and self.frames.to_json(),
            "preprocessing": {
                "size": pipeline.size,
                "tiled": pipeline.tiled,
                "tile_overlap": pipeline.overlap,
                "scale": pipeline.scale,
                "window": pipeline.window,
                "intensity_range": pipeline.intensity_range,
                "channel_order": "BGR" if pipeline.bgr else "RGB",
                "max_pixels": pipeline.max_pixels,
                "batch_size": pipeline.batch_size,
            },
            "postprocessing": {
                "suppression": suppression,
                "min_score": MIN_SCORE,
                "max_detections": pipeline.max_detections,
            },
            "config": self.config_text,
        }
        return {key: json.dumps(value) for key, value in values.items()}

    @classmethod
    def from_metadata(cls, texts: Mapping[str, str]) -> "Description":
        """What `to_metadata` gave, in this version or an earlier one."""
        config, before = json.loads(texts["config"]), json.loads(texts["preprocessing"])
        # Version 0.1 stated its limit only in the config.
        limit = re.search(r"^  MAX_PIXELS: ([1-9]\d*)$", config, re.MULTILINE)
        pipeline = Pipeline(
            categories=[Category(**category) for category in json.loads(texts["categories"])],
            size=before["size"],
            tiled=before["tiled"],
            overlap=before["tile_overlap"],
            intensity_range=before["intensity_range"] and tuple(before["intensity_range"]),
            bgr=before["channel_order"] == "BGR",
            max_pixels=before.get("max_pixels", int(limit[1]) if limit else DEFAULT_MAX_PIXELS),
            max_detections=json.loads(texts["postprocessing"])["max_detections"],
            **{key: before[key] for key in ("scale", "window", "batch_size") if key in before},
        )
        judging = ("threshold", "recall_threshold", "rule", "frames")
        stored = {key: json.loads(texts[key]) for key in judging if key in texts}
        stored = read_judging(upgrade_judging(stored, json.loads(texts["contreg_format_version"])))
        return cls(pipeline=pipeline, config_text=config, **stored)


def read_judging(content: Mapping[str, Any]) -> dict[str, Any]:
    """`threshold`, `recall_threshold`, `rule` and `frames`, from the plain values that a file holds."""
    thresholds = [content["threshold"], content["recall_threshold"]]
    balanced, for_recall = (
        None if value is None else AcceptanceRule(value).threshold for value in thresholds
    )
    return {
        "threshold": balanced,
        "recall_threshold": for_recall,
        "rule": AcceptanceRule.from_json(content["rule"]) if content["rule"] else None,
        "frames": FrameSummary.from_json(content["frames"]) if content["frames"] else None,
    }
