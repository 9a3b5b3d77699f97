"""The keys of the detectors other than DETR. docs/detectors.md describes each."""

from collections.abc import Collection

from detectron2.config import CfgNode

from contreg_d2.errors import UserError

_YOLO_SIZES = {"yolov8": "nsmlx", "yolov10": "nsmblx", "yolo11": "nsmlx", "yolov12": "nsmlx"}
_TRANSFORMERS_TYPES = ("deformable_detr", "conditional_detr", "rt_detr")


def add_detector_keys(model: CfgNode) -> None:
    model.YOLO = CfgNode()
    model.YOLO.NAME = "yolov8"
    model.YOLO.SIZE = "n"

    model.MAMBA_YOLO = CfgNode()
    model.MAMBA_YOLO.SIZE = "t"

    # The defaults are the published Deformable DETR.
    keys = model.TRANSFORMERS = CfgNode()
    keys.TYPE = "deformable_detr"
    keys.NUM_QUERIES = 300
    keys.HIDDEN_DIM = 256
    keys.NUM_HEADS = 8
    keys.FEEDFORWARD_DIM = 1024
    keys.ENCODER_LAYERS = 6
    keys.DECODER_LAYERS = 6
    keys.DROPOUT = 0.1
    keys.AUXILIARY_LOSSES = True


def validate_detector_keys(model: CfgNode) -> None:
    def require(key: str, holds: bool, expected: str) -> None:
        group, name = key.split(".")
        if not holds:
            raise UserError(f"MODEL.{key} must be {expected}, not {model[group][name]!r}")

    def choose(key: str, choices: Collection[str]) -> None:
        group, name = key.split(".")
        require(key, model[group][name] in tuple(choices), f"one of {', '.join(choices)}")

    choose("YOLO.NAME", _YOLO_SIZES)
    choose("YOLO.SIZE", _YOLO_SIZES[model.YOLO.NAME])
    choose("MAMBA_YOLO.SIZE", "tbl")
    choose("TRANSFORMERS.TYPE", _TRANSFORMERS_TYPES)
    keys = model.TRANSFORMERS
    for name in ("NUM_QUERIES", "NUM_HEADS", "FEEDFORWARD_DIM", "ENCODER_LAYERS", "DECODER_LAYERS"):
        require(f"TRANSFORMERS.{name}", keys[name] > 0, "above 0")
    if keys.TYPE != "rt_detr":  # the others cannot be built, or leave parameters unused, with one layer
        require("TRANSFORMERS.DECODER_LAYERS", keys.DECODER_LAYERS > 1, "2 or more")
    require("TRANSFORMERS.DROPOUT", 0 <= keys.DROPOUT < 1, "at least 0 and below 1")
    require(
        "TRANSFORMERS.HIDDEN_DIM",
        keys.HIDDEN_DIM >= 64 and keys.HIDDEN_DIM % 32 == 0 and keys.HIDDEN_DIM % keys.NUM_HEADS == 0,
        "at least 64, and a multiple of 32 and of MODEL.TRANSFORMERS.NUM_HEADS",
    )
