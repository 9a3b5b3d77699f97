"""YOLOv8, YOLOv10, YOLO11 and YOLOv12, from the optional ultralytics package. Keys are under MODEL.YOLO."""

import importlib.util
import os
import warnings
from functools import cache
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
import yaml
from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY
from detectron2.structures import Instances
from detectron2.utils import comm
from PIL import Image
from torch import Tensor, nn
from torchvision.ops import box_convert

from contreg_d2.errors import UserError
from contreg_d2.modeling.detector import Detector, FeatureMap, InputSpec, mean_over_ranks
from contreg_d2.modeling.ops.boxes import constant
from contreg_d2.modeling.ops.selection import Suppression
from contreg_d2.modeling.weights.foreign import existing_file, load_same_architecture, read_torch_file
from contreg_d2.schema.values import one_of, require

_SIZES = {"yolov8": "nsmlx", "yolov10": "nsmblx", "yolo11": "nsmlx", "yolov12": "nsmlx"}
_DEFINITIONS = {
    "yolov8": "v8/yolov8.yaml",
    "yolov10": "v10/yolov10{size}.yaml",
    "yolo11": "11/yolo11.yaml",
    "yolov12": "12/yolo12.yaml",
}
MAX_MODULES = 10_000


def build_network(name: str, size: str, num_classes: int) -> nn.Module:
    """Ultralytics' `DetectionModel` with random weights, such as that of "yolo11" and "n"."""
    package = import_ultralytics()
    path = Path(package.__path__[0], "cfg", "models", _DEFINITIONS[name].format(size=size))
    definition = yaml.safe_load(path.read_bytes()) | {"scale": size, "nc": num_classes}
    network = package.nn.tasks.DetectionModel(definition, verbose=False)
    network.args = SimpleNamespace(box=7.5, cls=0.5, dfl=1.5)  # where its losses look for their weights
    return network


@META_ARCH_REGISTRY.register()
class Yolo(Detector):
    """`network` is an Ultralytics `DetectionModel`. The maps p3, p4 and p5 are the inputs of its head."""

    sums_over_batch = True

    @staticmethod
    def add_config(cfg: CfgNode) -> None:
        cfg.MODEL.YOLO = CfgNode({"NAME": "yolov8", "SIZE": "n"})

    @staticmethod
    def check_config(cfg: CfgNode) -> None:
        require(cfg, "MODEL.YOLO", "NAME", one_of(_SIZES))
        require(cfg, "MODEL.YOLO", "SIZE", one_of(_SIZES[cfg.MODEL.YOLO.NAME]))

    @configurable
    def __init__(self, *, network: Any, input_spec: InputSpec) -> None:
        super().__init__(input_spec)
        self.network = network
        self._strides = [int(stride) for stride in self._head.stride]
        # YOLOv10 has a second head that learns to give each object one box.
        self._one_to_one = hasattr(self._head, "one2one_cv2")
        self.suppression = None if self._one_to_one else Suppression(0.7)

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        return {
            "network": build_network(cfg.MODEL.YOLO.NAME, cfg.MODEL.YOLO.SIZE, cfg.MODEL.NUM_CLASSES),
            "input_spec": InputSpec.from_config(cfg),
        }

    @property
    def backbone(self) -> nn.Module:
        return self.network.model[: len(self.network.yaml["backbone"])]

    @property
    def _head(self) -> Any:
        return self.network.model[-1]

    def feature_maps(self) -> dict[str, FeatureMap]:
        return {
            f"p{stride.bit_length() - 1}": FeatureMap(self.network.model[i], box[0].conv.in_channels, stride)
            for i, box, stride in zip(self._head.f, self._head.cv2, self._strides, strict=True)
        }

    def losses(self, images: Tensor, sizes: Tensor, targets: list[Instances]) -> dict[str, Tensor]:
        native = import_ultralytics().utils.loss
        outputs = self.network(images)
        if self._one_to_one:
            both = native.E2EDetectLoss(self.network)
            branches = {
                "": (both.one2many, outputs["one2many"]),
                "_one_to_one": (both.one2one, outputs["one2one"]),
            }
        else:
            branches = {"": (native.v8DetectionLoss(self.network), outputs)}
        labels = ultralytics_labels(targets, images.shape[2], images.shape[3])
        losses = {}
        with torch.autocast(images.device.type, enabled=False):
            for suffix, (criterion, output) in branches.items():
                terms = _terms_over_ranks(criterion, _in_full_precision(output), labels)
                for name, term in zip(("box", "cls", "dfl"), terms, strict=True):
                    losses[f"loss_{name}{suffix}"] = term
        return losses

    def candidates(self, images: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
        # The network's own forward pass would run both of YOLOv10's heads and keep only the best boxes.
        geometry, head = import_ultralytics().utils.tal, self._head
        branch = head.one2one if self._one_to_one else head.one2many
        output = _in_full_precision(head.forward_head(self._head_inputs(images), **branch))
        with torch.autocast(images.device.type, enabled=False):
            anchors, strides = geometry.make_anchors(output["feats"], self._strides)
            distances = head.dfl(output["boxes"]).transpose(1, 2)
            boxes = geometry.dist2bbox(distances, anchors, xywh=False) * strides
        return boxes, output["scores"].transpose(1, 2).sigmoid()

    def _head_inputs(self, images: Tensor) -> list[Tensor]:
        outputs = {-1: images}  # a layer's `f` numbers its inputs, with -1 for the layer before
        for layer in self.network.model[:-1]:
            outputs[-1] = layer(
                outputs[layer.f] if isinstance(layer.f, int) else [outputs[i] for i in layer.f]
            )
            if layer.i in self.network.save:
                outputs[layer.i] = outputs[-1]
        return [outputs[i] for i in self._head.f]

    def load_pretrained(self, source: str) -> None:
        class_branches = tuple(f"model.{self._head.i}.{name}." for name in ("cv3", "one2one_cv3"))
        load_same_architecture(
            self.network,
            read_ultralytics_weights(existing_file(source)),
            source,
            in_class_head=lambda name: name.startswith(class_branches),
            advice="MODEL.YOLO.NAME and MODEL.YOLO.SIZE must match the file, an unfused detection model.",
        )


def ultralytics_labels(targets: list[Instances], height: int, width: int) -> dict[str, Tensor]:
    """One row a box for the whole batch, as centre and size in shares of the padded image."""
    corners = torch.cat([target.gt_boxes.tensor for target in targets])
    return {
        "batch_idx": torch.cat([torch.full_like(t.gt_classes, i) for i, t in enumerate(targets)]),
        "cls": torch.cat([target.gt_classes for target in targets]),
        "bboxes": box_convert(corners, "xyxy", "cxcywh") / constant([width, height] * 2, corners),
    }


def _terms_over_ranks(criterion: Any, output: dict[str, Any], labels: dict[str, Tensor]) -> Tensor:
    """Ultralytics divides by one rank's sum of class targets. This divides by that of the whole batch."""
    sums = []
    with criterion.assigner.register_forward_hook(lambda _, inputs, assigned: sums.append(assigned[2].sum())):
        terms = criterion(output, labels)[0]
    ranks = comm.get_world_size()
    return terms * (ranks * sums[0].clamp(min=1) / mean_over_ranks(sums[0]).clamp(min=1 / ranks))


def _in_full_precision(output: dict[str, Any]) -> dict[str, Any]:
    """Anchors take the type of the maps, and half precision cannot count their pixels."""
    maps = [level.float() for level in output["feats"]]
    return {"boxes": output["boxes"].float(), "scores": output["scores"].float(), "feats": maps}


def import_ultralytics() -> ModuleType:
    """The package, imported offline and with what it does to the process undone. Call this first."""
    if importlib.util.find_spec("ultralytics") is None:
        raise UserError(
            "the YOLO detectors need the ultralytics package, which is under the AGPL-3.0. "
            'Install it with: pip install "contreg_d2[yolo]"'
        )
    return _import_without_side_effects()


@cache
def _import_without_side_effects() -> ModuleType:
    import cv2

    torch_threads, opencv_threads, save = torch.get_num_threads(), cv2.getNumThreads(), torch.save
    open_image = Image.open
    environment = dict(os.environ)
    os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0")  # read once, on import
    try:
        with warnings.catch_warnings(), np.printoptions():
            import ultralytics.nn.tasks
    finally:
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)
    torch.set_num_threads(torch_threads)
    cv2.setNumThreads(opencv_threads)
    torch.set_printoptions(profile="default")
    torch.save, Image.open = save, open_image
    return ultralytics


def read_ultralytics_weights(path: Path) -> dict[str, Tensor]:
    """The state dict of the averaged model if the file has one, as Ultralytics itself chooses."""
    content = read_torch_file(path)
    model = content.get("ema") or content.get("model") if isinstance(content, dict) else None
    weights: dict[str, Tensor] = {}
    modules = [("", model)]
    for prefix, module in modules:
        members = _members(module, "_parameters") | _members(module, "_buffers")
        weights |= {
            f"{prefix}{name}": t.detach().float() for name, t in members.items() if isinstance(t, Tensor)
        }
        modules += [(f"{prefix}{name}.", child) for name, child in _members(module, "_modules").items()]
        if len(modules) > MAX_MODULES:
            raise UserError(f"MODEL.WEIGHTS {path}: more than the limit of {MAX_MODULES:,} modules")
    if not weights:
        raise UserError(f"MODEL.WEIGHTS {path}: neither a contreg_d2 checkpoint nor an Ultralytics model")
    # Some versions put a bias before a batch norm, where it only shifts the mean.
    for name in [name for name in weights if name.endswith(".conv.bias")]:
        mean = name.replace(".conv.bias", ".bn.running_mean")
        if mean in weights and weights[mean].shape == weights[name].shape:
            weights[mean] = weights[mean] - weights.pop(name)
    return weights


def _members(module: Any, kind: str) -> dict[str, Any]:
    members = getattr(module, "attributes", {}).get(kind)
    return members if isinstance(members, dict) else {}
