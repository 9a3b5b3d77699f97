"""All that is stored with a network so that it can give verdicts, and its form as ONNX metadata."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from .acceptance import AcceptanceRule
from .detections import Category
from .frames import FrameSummary
from .pipeline import Pipeline
from .selection import MIN_SCORE
from .upgrade import upgrade_metadata

FORMAT_VERSION = 2
_ENTRIES = ["contreg_format_version", "config", "categories", "preprocessing", "postprocessing"]
_ENTRIES += ["threshold", "recall_threshold", "rule", "frames"]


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
        """What `to_metadata` gave."""
        values = upgrade_metadata({key: json.loads(texts[key]) for key in _ENTRIES if key in texts})
        before = values["preprocessing"]
        pipeline = Pipeline(
            categories=[Category(**category) for category in values["categories"]],
            size=before["size"],
            tiled=before["tiled"],
            overlap=before["tile_overlap"],
            intensity_range=before["intensity_range"] and tuple(before["intensity_range"]),
            bgr=before["channel_order"] == "BGR",
            max_pixels=before["max_pixels"],
            max_detections=values["postprocessing"]["max_detections"],
            **{key: before[key] for key in ("scale", "window", "batch_size")},
        )
        judging = read_judging(values)
        if judging["rule"] and "checksum" not in texts:
            judging["rule"] = judging["rule"].without_claim("the graph may have changed: it has no checksum")
        return cls(pipeline=pipeline, config_text=values["config"], **judging)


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
