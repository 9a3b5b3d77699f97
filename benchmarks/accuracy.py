"""What each tool reaches on test in a fixed time, with its own defaults."""

import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from contreg_d2.data.dataset.coco_export import to_coco
from contreg_d2.data.records import Dataset
from contreg_d2.engine import evaluate
from contreg_d2.errors import UserError
from contreg_d2.evaluation.coco import SplitEvaluator

from .peers import offline_yolo, ultralytics_device, write_yolo_folder

Figures = dict[str, Any]
_DETR = "facebook/detr-resnet-50"


def accuracy(
    data: Path, dataset: Dataset, seconds: float, scratch: Path, device: str = "cpu"
) -> dict[str, Figures]:
    if not dataset.splits["test"]:
        raise UserError(f"{data}: comparing accuracy needs a test split")
    return {
        "contreg": contreg(data, seconds, scratch / "contreg", device),
        "ultralytics": ultralytics(dataset, seconds, scratch / "ultralytics", device),
        "transformers": transformers(dataset, seconds, scratch / "transformers", device),
    }


def contreg(data: Path, seconds: float, folder: Path, device: str = "cpu") -> Figures:
    """The README's command, stopped when the time is up, and its best checkpoint until then."""
    command = [sys.executable, "-m", "contreg_d2", "train", "--config-file", "dense/r18_baseline.yaml"]
    with subprocess.Popen(
        [*command, "DATASETS.PATH", data, "OUTPUT_DIR", folder, "MODEL.DEVICE", device]
    ) as process:
        try:
            if process.wait(seconds):
                raise UserError("the benchmark of contreg stopped; see the message above")
        except subprocess.TimeoutExpired:
            process.kill()
    best = folder / "model_best.pth"
    score = evaluate(best, folder)["test"]["AP50"] if best.exists() else None
    return {"model": "dense/r18", "pretrained_on": "ImageNet", "AP50": score}


def ultralytics(dataset: Dataset, seconds: float, folder: Path, device: str = "cpu") -> Figures:
    """Its `time` option fits the schedule to the time. Its COCO weights are left out, to need no download."""
    data = write_yolo_folder(dataset.splits, [category.name for category in dataset.categories], folder)
    threads = torch.get_num_threads()
    model = offline_yolo("yolo11n.yaml", folder)
    # It takes a thread away from the whole process, which would slow itself and the next tool.
    model.add_callback("on_train_start", lambda _: torch.set_num_threads(threads))
    model.train(
        data=str(data),
        project=str(folder),
        device=ultralytics_device(device),
        time=seconds / 3600,
        plots=False,
    )
    found = []
    for record in dataset.splits["test"]:
        boxes = model.predict(record.path, conf=0.001, verbose=False)[0].boxes  # its validator's confidence
        found.append((boxes.xyxy, boxes.conf, boxes.cls.long()))
    torch.set_num_threads(threads)
    return {"model": "YOLO11n", "pretrained_on": None, "AP50": _test_ap50(dataset, found, folder)}


def transformers(dataset: Dataset, seconds: float, folder: Path, device: str = "cpu") -> Figures:
    """Its image processor, and the batch, rate, decay and clipping that its Trainer has by default."""
    from transformers import AutoImageProcessor, DetrForObjectDetection

    torch.manual_seed(0)
    processor, train = AutoImageProcessor.from_pretrained(_DETR), dataset.splits["train"]
    model = DetrForObjectDetection.from_pretrained(
        _DETR, num_labels=len(dataset.categories), ignore_mismatched_sizes=True
    )
    model.to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5, weight_decay=0, fused=True)
    labels = {category.id: label for label, category in enumerate(dataset.categories)}
    started = time.perf_counter()
    while (elapsed := time.perf_counter() - started) < seconds:
        records, annotations = [train[index] for index in torch.randperm(len(train))[:8].tolist()], []
        for record in records:
            boxes = to_coco([record], dataset.categories)["annotations"]
            relabelled = [box | {"category_id": labels[box["category_id"]]} for box in boxes]
            annotations.append({"image_id": 0, "annotations": relabelled})
        images = [Image.open(record.path).convert("RGB") for record in records]
        optimizer.param_groups[0]["lr"] = 5e-5 * (1 - elapsed / seconds)
        optimizer.zero_grad()
        inputs = processor(images, annotations=annotations, return_tensors="pt")
        targets = [target.to(device) for target in inputs.pop("labels")]
        model(**inputs.to(device), labels=targets).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    model.eval()
    found = []
    for record in dataset.splits["test"]:
        with torch.no_grad():
            outputs = model(
                **processor(Image.open(record.path).convert("RGB"), return_tensors="pt").to(device)
            )
        result = processor.post_process_object_detection(outputs, 0, [(record.height, record.width)])[0]
        found.append((result["boxes"], result["scores"], result["labels"]))
    score = _test_ap50(dataset, found, folder)
    return {"model": "DETR-R50", "pretrained_on": "COCO", "AP50": score, "threads": torch.get_num_threads()}


def _test_ap50(dataset: Dataset, found: list[Any], folder: Path) -> float:
    evaluator = SplitEvaluator(dataset.splits["test"], dataset.categories, folder, 100)
    for record, fields in zip(dataset.splits["test"], found, strict=True):
        evaluator.add(record, *(field.cpu().numpy() for field in fields))
    return evaluator.score()[0]["AP50"]
