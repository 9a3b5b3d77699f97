"""All that is stored with a network so that it can give verdicts, and the .onnx file that holds both."""

import base64
import json
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from contreg_d2.errors import UserError
from contreg_d2.files import require_version

from .acceptance import AcceptanceRule
from .backends import Graph, Provider
from .detections import MIN_SCORE, Category
from .imaging.frames import FrameSummary
from .pipeline import CandidateNetwork, Pipeline
from .surface import Surface, read_tails
from .upgrade import upgrade_metadata

FORMAT_VERSION = 2
OUTPUTS = ("boxes", "scores", "masks")  # of the graph; not every model has the last
_ENTRIES = ["contreg_format_version", "config", "categories", "preprocessing", "postprocessing"]
_ENTRIES += ["threshold", "recall_threshold", "rule", "frames"]
# Of the pipeline, stored under their own names.
_SETTINGS = ("size", "tiled", "scale", "window", "max_pixels", "batch_size", "mm_per_pixel")


@dataclass(frozen=True)
class Description:
    """A model without its network.

    Attributes:
        pipeline: how images meet the network.
        threshold, recall_threshold, rule, frames: as in `Checkpoint`.
        config_text: the config that it was trained with, as YAML.
        surface: its surface model, if it has one.
    """

    pipeline: Pipeline
    threshold: float | None
    recall_threshold: float | None
    rule: AcceptanceRule | None
    frames: FrameSummary | None
    config_text: str
    surface: Surface | None = None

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
                **{name: getattr(pipeline, name) for name in _SETTINGS},
                "tile_overlap": pipeline.overlap,
                "intensity_range": pipeline.intensity_range,
                "channel_order": "BGR" if pipeline.bgr else "RGB",
            },
            "postprocessing": {
                "suppression": suppression,
                "min_score": MIN_SCORE,
                "max_detections": pipeline.max_detections,
            },
            "config": self.config_text,
        }
        if surface := self.surface:
            values["surface"] = {name: getattr(surface, name) for name in ("components", "scale", "tails")}
        return {key: json.dumps(value) for key, value in values.items()}

    @classmethod
    def from_metadata(cls, texts: Mapping[str, str]) -> "Description":
        """What `to_metadata` gave."""
        values = upgrade_metadata({key: json.loads(texts[key]) for key in _ENTRIES if key in texts})
        before = values["preprocessing"]
        pipeline = Pipeline(
            categories=[Category(**category) for category in values["categories"]],
            overlap=before["tile_overlap"],
            intensity_range=before["intensity_range"] and tuple(before["intensity_range"]),
            bgr=before["channel_order"] == "BGR",
            max_detections=values["postprocessing"]["max_detections"],
            **{name: before[name] for name in _SETTINGS},
        )
        judging = read_judging(values)
        if judging["rule"] and "checksum" not in texts:
            judging["rule"] = judging["rule"].without_claim("the graph may have changed: it has no checksum")
        return cls(pipeline=pipeline, config_text=values["config"], **judging)


def read_judging(content: Mapping[str, Any]) -> dict[str, Any]:
    """`threshold`, `recall_threshold`, `rule` and `frames`, from the plain values that a file holds."""
    thresholds = {key: content[key] for key in ("threshold", "recall_threshold")}
    return {
        **{key: None if own is None else AcceptanceRule(own).threshold for key, own in thresholds.items()},
        "rule": AcceptanceRule.from_json(content["rule"]) if content["rule"] else None,
        "frames": FrameSummary(**content["frames"]) if content["frames"] else None,
    }


def checksum(graph: bytes | memoryview) -> str:
    """The metadata value that vouches for the start of a file: all of it before the metadata.

    onnxruntime loads a file with overwritten weights without a word, and the network then finds nothing.
    """
    return json.dumps({"bytes": len(graph), "crc32": zlib.crc32(graph)})


def embed_surface_graph(graph: bytes) -> dict[str, str]:
    """The metadata's entries for a surface model's own ONNX file, which thus cannot be left behind."""
    return {"surface_graph": f'"{base64.b64encode(graph).decode()}"', "surface_checksum": checksum(graph)}


def surface_graph(texts: Mapping[str, str]) -> bytes:
    """What `embed_surface_graph` was given."""
    graph = base64.b64decode(texts["surface_graph"])  # which skips the quotes
    if checksum(graph) != texts["surface_checksum"]:
        raise ValueError("the surface model does not match its checksum")
    return graph


class OnnxNetwork(CandidateNetwork):
    """The graph in the file `path`. The other arguments are as for `Graph`.

    Attributes:
        description: what the file's metadata says of the model.
    """

    def __init__(
        self, path: Path, providers: Sequence[Provider] = (), threads: int = 0, optional: bool = False
    ) -> None:
        if not path.is_file():
            raise UserError(f"{path}: no such file")
        try:
            self.graph = Graph(path, providers, threads, optional)
            texts = self.graph.metadata
        except UserError:
            raise
        except Exception as error:  # onnxruntime's errors have no common base
            raise UserError(f"{path}: cannot be read as ONNX: {error}") from error
        if "contreg_format_version" not in texts:
            raise UserError(f"{path}: not exported by contreg_d2")
        version = texts["contreg_format_version"]
        require_version(int(version) if version.isdecimal() else version, FORMAT_VERSION, path)
        try:
            self.description = Description.from_metadata(texts)
            suppression = json.loads(texts["postprocessing"])["suppression"] or {}
            super().__init__(self.description.pipeline.size, **suppression)
            stated = texts.get("checksum")
            if "surface" in texts or (self.description.rule and self.description.rule.joined):
                own, content = json.loads(texts["surface"]), surface_graph(texts)
                del texts["surface_graph"]  # it is large
                surface = Surface(
                    self._surface_scores, own["components"], own["scale"], read_tails(own["tails"])
                )
                self.description = replace(self.description, surface=surface)
            start = memoryview(path.read_bytes())[: json.loads(stated)["bytes"]] if stated else b""
        except (LookupError, TypeError, ValueError, UserError) as error:
            raise UserError(f"{path}: damaged: its metadata cannot be read ({error!r})") from error
        if stated and checksum(start) != stated:
            raise UserError(
                f"{path}: damaged: its graph does not match its checksum; copy it again or, "
                "if you changed the graph on purpose, remove `checksum` from its metadata"
            )
        if self.description.surface:
            self.surface_graph = Graph(content, providers, threads, optional)

    def _surface_scores(self, planes: np.ndarray) -> np.ndarray:
        return self.surface_graph.run(["scores"], {"images": planes[None]})[0][0]

    def candidates(self, images: np.ndarray, sizes: np.ndarray) -> Sequence[np.ndarray]:
        outputs = [name for name in OUTPUTS if name in self.graph.outputs]
        return self.graph.run(outputs, {"images": images, "sizes": sizes})
