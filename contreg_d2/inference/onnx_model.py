"""An exported .onnx file, behind the same interface as a detector."""

import importlib
import json
from dataclasses import asdict
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from detectron2.structures import Instances

from contreg_d2.config.loading import config_from_text
from contreg_d2.data.records import Category
from contreg_d2.errors import UserError
from contreg_d2.modeling.detector import stack_padded
from contreg_d2.modeling.ops.selection import MIN_SCORE, Suppression, select_batch
from contreg_d2.runs.checkpoint import Checkpoint

FORMAT_VERSION = 1


def import_extra(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise UserError(f"ONNX files need the {name} package: pip install onnx onnxruntime") from error


def describe(checkpoint: Checkpoint, suppression: Suppression | None) -> dict[str, str]:
    """The file's metadata, each value in JSON: all that a program needs around the graph."""
    cfg = checkpoint.cfg
    values = {
        "contreg_format_version": FORMAT_VERSION,
        "categories": [asdict(category) for category in checkpoint.categories],
        "threshold": checkpoint.threshold,
        "recall_threshold": checkpoint.recall_threshold,
        "preprocessing": {
            "size": cfg.INPUT.SIZE,
            "tiled": cfg.INPUT.TILING.MODE == "on",
            "tile_overlap": cfg.INPUT.TILING.OVERLAP,
            "intensity_range": cfg.INPUT.INTENSITY_RANGE or None,
            "channel_order": cfg.INPUT.FORMAT,
        },
        "postprocessing": {
            "suppression": asdict(suppression) if suppression else None,
            "min_score": MIN_SCORE,
            "max_detections": cfg.TEST.DETECTIONS_PER_IMAGE,
        },
        "config": cfg.dump(),
    }
    return {key: json.dumps(value) for key, value in values.items()}


def open_session(model: Path | bytes, device: str = "cpu") -> Any:
    runtime = import_extra("onnxruntime")
    gpu = device != "cpu" and "CUDAExecutionProvider" in runtime.get_available_providers()
    if device.startswith("cuda") and not gpu:
        raise UserError(f"the device {device} was asked for, but this onnxruntime has no CUDA support")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its idle threads would otherwise spin on the cores that resizing and suppression need next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    providers = [("CUDAExecutionProvider", {"device_id": device.partition(":")[2] or "0"})] if gpu else []
    return runtime.InferenceSession(model, options, providers=[*providers, "CPUExecutionProvider"])


class OnnxModel:
    def __init__(self, path: Path, device: str) -> None:
        try:
            self._session = open_session(path, device)
        except UserError:
            raise
        except Exception as error:  # onnxruntime's errors have no common base
            raise UserError(f"{path}: cannot be read as ONNX: {error}") from error
        texts = self._session.get_modelmeta().custom_metadata_map
        if "contreg_format_version" not in texts:
            raise UserError(f"{path}: not exported by contreg_d2")
        if texts["contreg_format_version"] != str(FORMAT_VERSION):
            raise UserError(f"{path}: format {texts['contreg_format_version']} needs a newer contreg_d2")
        self._postprocessing = json.loads(texts["postprocessing"])
        self.checkpoint = Checkpoint(
            cfg=config_from_text(json.loads(texts["config"]), path),
            categories=[Category(**category) for category in json.loads(texts["categories"])],
            detector={},
            threshold=json.loads(texts["threshold"]),
            recall_threshold=json.loads(texts["recall_threshold"]),
        )

    def __call__(self, batched_inputs: list[dict[str, Any]]) -> list[dict[str, Instances]]:
        images = [item["image"] for item in batched_inputs]
        sizes = torch.tensor([image.shape[1:] for image in images])
        pixels = stack_padded(images, self.checkpoint.cfg.INPUT.SIZE)
        outputs = self._session.run(["boxes", "scores"], {"images": pixels.numpy(), "sizes": sizes.numpy()})
        boxes, scores = (torch.from_numpy(output) for output in outputs)
        rules = self._postprocessing
        suppression = Suppression(**rules["suppression"]) if rules["suppression"] else None
        return select_batch(batched_inputs, boxes, scores, suppression, rules["max_detections"])
