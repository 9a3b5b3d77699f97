"""The other tools, each trained for a set time with its schedule fitted to it, and scored as we are."""

import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
import yaml
from PIL import Image
from torch.utils._pytree import tree_map_only

from contreg_d2.config import load_config
from contreg_d2.config.resolve import resolve
from contreg_d2.data.records import Dataset, ImageRecord
from contreg_d2.errors import UserError
from contreg_d2.evaluation.results import MatchedSplit
from contreg_d2.modeling.detectors.yolo import read_ultralytics_weights
from contreg_d2.modeling.devices import scoring_autocast
from contreg_d2.runtime.detections import Detections

from .peers import offline_yolo, ultralytics_device, write_yolo_folder

_DETR = "facebook/detr-resnet-50"
_BATCH = 8
# YOLO11n's neck and head, on the backbone that dense/r18 starts from.
_RESNET_YOLO = {
    "backbone": [
        [-1, 1, "TorchVision", [512, "resnet18", None, True, 2, True]],
        [0, 1, "Index", [128, 6]],
        [0, 1, "Index", [256, 7]],
        [0, 1, "Index", [512, 8]],
        [-1, 1, "SPPF", [256, 5]],
        [-1, 1, "C2PSA", [256]],
    ],
    "head": [
        [-1, 1, "nn.Upsample", [None, 2, "nearest"]],
        [[-1, 2], 1, "Concat", [1]],
        [-1, 1, "C3k2", [128, False]],
        [-1, 1, "nn.Upsample", [None, 2, "nearest"]],
        [[-1, 1], 1, "Concat", [1]],
        [-1, 1, "C3k2", [64, False]],
        [-1, 1, "Conv", [64, 3, 2]],
        [[-1, 8], 1, "Concat", [1]],
        [-1, 1, "C3k2", [128, False]],
        [-1, 1, "Conv", [128, 3, 2]],
        [[-1, 5], 1, "Concat", [1]],
        [-1, 1, "C3k2", [256, True]],
        [[11, 14, 17], 1, "Detect", ["nc"]],
    ],
}


@dataclass(frozen=True)
class PeerRun:
    """One run of one tool. `size` is the longer side of its input."""

    dataset: Dataset
    size: int
    seconds: float
    folder: Path
    device: str = "cpu"

    def score(self, found: list[Any], split: str = "test") -> dict[str, Any]:
        """AP and its kin, from the corners, scores and class indices of each image of the split."""
        categories = self.dataset.categories
        detections = [
            Detections(
                boxes.double().cpu().numpy(), scores.double().cpu().numpy(), labels.cpu().numpy(), categories
            )
            for boxes, scores, labels in found
        ]
        return asdict(MatchedSplit(self.dataset.splits[split], detections, categories).average_precision)


def train_ultralytics(run: PeerRun, weights: Path | None, backbone: str) -> dict[str, Any]:
    """YOLO11n from an Ultralytics file, or else its neck and head on timm's ResNet-18 `backbone`.

    Its defaults suit long runs. So it gets our batch with an update for each, a short warm-up, our flips,
    no mosaic, and one validation at the end. It predicts with its own augmentation if that wins on val.
    On a CPU it is also lent our precision and memory layout, which it offers on GPUs alone.
    """
    names = [category.name for category in run.dataset.categories]
    data, threads = write_yolo_folder(run.dataset.splits, names, run.folder), torch.get_num_threads()
    layout = run.folder / "resnet_yolo.yaml"
    layout.write_text(yaml.safe_dump({"nc": len(names), **_RESNET_YOLO}))
    model = offline_yolo("yolo11n.yaml" if weights else str(layout), run.folder)
    start = read_ultralytics_weights(weights) if weights else _imagenet_backbone(backbone)

    def prepare(trainer: Any) -> None:
        torch.set_num_threads(threads)  # it takes one away from the whole process
        own = trainer.model.state_dict()
        fitting = {name: t for name, t in start.items() if name in own and own[name].shape == t.shape}
        if len(fitting) < 0.9 * len(start):
            raise UserError(f"{weights}: these are not the weights of a YOLO11n")
        for network in (trainer.model, trainer.ema.ema):
            network.load_state_dict(fitting, strict=False)
        if run.device == "cpu":
            _lend_mixed_precision(trainer.model)

    model.add_callback("on_pretrain_routine_end", prepare)
    model.train(
        data=str(data),
        project=str(run.folder),
        device=ultralytics_device(run.device),
        time=run.seconds / 3600,
        imgsz=run.size,
        batch=_BATCH,
        nbs=_BATCH,
        warmup_epochs=0.5,
        # Its choice for a short run. Given a time, it would assume a long one and take the slower MuSGD.
        optimizer="AdamW",
        lr0=0.001,
        momentum=0.9,
        warmup_bias_lr=0.0,
        flipud=0.5,
        mosaic=0.0,
        scale=0.2,
        cache="ram",
        **dict.fromkeys(("deterministic", "val", "plots"), False),
    )

    def scores(split: str, augment: bool) -> dict[str, Any]:
        found = []
        for record in run.dataset.splits[split]:
            # The confidence is its validator's.
            boxes = model.predict(record.path, conf=0.001, augment=augment, verbose=False)[0].boxes
            found.append((boxes.xyxy, boxes.conf, boxes.cls.long()))
        torch.set_num_threads(threads)
        return run.score(found, split)

    return scores("test", max((False, True), key=lambda augment: scores("val", augment)["AP"]))


def train_transformers(run: PeerRun) -> dict[str, Any]:
    """DETR from COCO, with our flips and precision, and the settings that were tuned for our own DETR.

    With its paper's rates, dropout and 100 queries, it learns next to nothing in a few hundred steps.
    """
    from transformers import AutoImageProcessor, DetrForObjectDetection

    torch.manual_seed(0)
    rng, train = np.random.default_rng(0), run.dataset.splits["train"]
    processor = AutoImageProcessor.from_pretrained(
        _DETR, size={"max_height": run.size, "max_width": run.size}
    )
    cfg = resolve(load_config("detr/r50_baseline.yaml", ["INPUT.TILING.MODE", "off"]), run.dataset)
    model = DetrForObjectDetection.from_pretrained(
        _DETR,
        num_labels=len(run.dataset.categories),
        dropout=cfg.MODEL.DETR.DROPOUT,
        auxiliary_loss=True,
        ignore_mismatched_sizes=True,
    )
    queries = model.model.query_position_embeddings.weight[: cfg.MODEL.DETR.NUM_QUERIES].detach()
    model.model.query_position_embeddings = torch.nn.Embedding.from_pretrained(queries, freeze=False)
    model.to(run.device).train()
    backbone, rest = (
        [p for n, p in model.named_parameters() if ("backbone" in n) == b] for b in (True, False)
    )
    optimizer = torch.optim.AdamW([{"params": backbone}, {"params": rest}], weight_decay=1e-4, fused=True)
    rates = cfg.SOLVER.BASE_LR * cfg.SOLVER.BACKBONE_LR_FACTOR, cfg.SOLVER.BASE_LR
    started = time.perf_counter()
    while (elapsed := time.perf_counter() - started) < run.seconds:
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = rate * (1 - elapsed / run.seconds)
        chosen = rng.permutation(len(train))[:_BATCH]
        images, annotations = zip(*(_flipped(train[index], rng) for index in chosen), strict=True)
        inputs = processor(list(images), annotations=list(annotations), return_tensors="pt")
        targets = [target.to(run.device) for target in inputs.pop("labels")]
        optimizer.zero_grad()
        with scoring_autocast(torch.device(run.device), enabled=True):
            loss = model(**inputs.to(run.device), labels=targets).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
    model.eval()
    found = []
    for record in run.dataset.splits["test"]:
        with torch.no_grad():
            outputs = model(
                **processor(Image.open(record.path).convert("RGB"), return_tensors="pt").to(run.device)
            )
        result = processor.post_process_object_detection(outputs, 0, [(record.height, record.width)])[0]
        found.append((result["boxes"], result["scores"], result["labels"]))
    return run.score(found)


def _lend_mixed_precision(network: Any) -> None:
    """Its loss stays in float32, as ours does."""
    predict = network.to(memory_format=torch.channels_last).predict

    def mixed(images: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        with scoring_autocast(images.device, enabled=True):
            outputs = predict(images.contiguous(memory_format=torch.channels_last), *args, **kwargs)
        return tree_map_only(torch.Tensor, torch.Tensor.float, outputs)

    network.predict = mixed


def _imagenet_backbone(name: str) -> dict[str, torch.Tensor]:
    """Under the names that Ultralytics' TorchVision layer gives a ResNet's parts."""
    network = timm.create_model(name, pretrained=True)
    parts = list(network.children())[:8]
    return {f"model.0.m.{key}": t for key, t in torch.nn.Sequential(*parts).state_dict().items()}


def _flipped(record: ImageRecord, rng: np.random.Generator) -> tuple[Image.Image, dict[str, Any]]:
    """The image and its COCO annotations, mirrored at random in each direction."""
    image, boxes = Image.open(record.path).convert("RGB"), record.boxes.copy()
    for axis, flip in enumerate((Image.Transpose.FLIP_LEFT_RIGHT, Image.Transpose.FLIP_TOP_BOTTOM)):
        if rng.random() < 0.5:
            image = image.transpose(flip)
            boxes[:, [axis, axis + 2]] = image.size[axis] - boxes[:, [axis + 2, axis]]
    annotations = [
        {"bbox": [x0, y0, x1 - x0, y1 - y0], "area": (x1 - x0) * (y1 - y0), "category_id": int(label)}
        for (x0, y0, x1, y1), label in zip(boxes.tolist(), record.classes, strict=True)
    ]
    return image, {"image_id": 0, "annotations": annotations}
