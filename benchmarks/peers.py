"""The other tools as contestants, each set to do the work that our config asks for."""

import os
import shutil
import time
from pathlib import Path
from typing import Any

import matplotlib
import torch
import yaml
from detectron2.config import CfgNode
from torchvision.ops import box_convert

from contreg_d2.data.records import ImageRecord
from contreg_d2.modeling.detector import padding_mask, stack_padded

from .own import ENDLESS, Conditions
from .race import Stopwatch


def transformers_steps(
    conditions: Conditions, cfg: CfgNode, stopwatch: Stopwatch, *, stock_dropout: bool = False
) -> None:
    """With the fused AdamW that its own trainer uses. Preparing a batch is left out of its time.

    With `stock_dropout` it does less than the original DETR: none in attention or feed-forward layers.
    """
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(conditions.threads)
    dropouts = () if stock_dropout else ("dropout", "attention_dropout", "activation_dropout")
    model = transformers.DetrForObjectDetection.from_pretrained(
        cfg.MODEL.WEIGHTS,
        num_labels=cfg.MODEL.NUM_CLASSES,
        auxiliary_loss=True,
        ignore_mismatched_sizes=True,
        **dict.fromkeys(dropouts, cfg.MODEL.DETR.DROPOUT),
    )
    model.to(device := conditions.device).train()
    for name, parameter in model.named_parameters():
        if ".backbone." in name:
            parameter.requires_grad_(
                any(f".layer{n}." in name for n in range(cfg.MODEL.BACKBONE.FREEZE_AT, 5))
            )
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trainable, cfg.SOLVER.BASE_LR * cfg.SOLVER.BACKBONE_LR_FACTOR, fused=True)
    mean, std = torch.tensor([cfg.MODEL.PIXEL_MEAN, cfg.MODEL.PIXEL_STD], device=device).view(2, 3, 1, 1)
    for batch in conditions.ready_batches(cfg):
        images = stack_padded([(item["image"] - mean) / std for item in batch], conditions.size)
        sizes = torch.tensor([item["image"].shape[1:] for item in batch], device=device)
        labels = [
            {
                "class_labels": item["instances"].gt_classes,
                "boxes": box_convert(
                    item["instances"].gt_boxes.tensor / size[[1, 0, 1, 0]], "xyxy", "cxcywh"
                ),
            }
            for item, size in zip(batch, sizes, strict=True)
        ]
        mask = padding_mask(sizes, images.shape[2], images.shape[3], stride=1)
        stopwatch.start()
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=conditions.amp):
            loss = model(images, pixel_mask=mask, labels=labels).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trainable, cfg.SOLVER.CLIP_GRADIENTS.CLIP_VALUE)
        optimizer.step()
        stopwatch.stop()


def ultralytics_epochs(conditions: Conditions, cfg: CfgNode, stopwatch: Stopwatch) -> None:
    """With its images cached in memory, all threads, an optimiser step for each batch, and no validation."""
    folder, augment = conditions.scratch / "ultralytics", cfg.INPUT.AUGMENT
    names = [category.name for category in conditions.dataset.categories]
    data = write_yolo_folder({"train": conditions.records, "val": conditions.records[:1]}, names, folder)
    model, idle_since = offline_yolo(cfg.MODEL.WEIGHTS, folder), 0.0

    def start_epoch(trainer: Any) -> None:
        torch.set_num_threads(conditions.threads)  # it would leave a core idle
        stopwatch.start()
        end_batch(trainer)

    def start_batch(trainer: Any) -> None:
        stopwatch.waited += time.perf_counter() - idle_since

    def end_batch(trainer: Any) -> None:
        nonlocal idle_since
        idle_since = time.perf_counter()

    model.add_callback("on_train_epoch_start", start_epoch)
    model.add_callback("on_train_batch_start", start_batch)
    model.add_callback("on_train_batch_end", end_batch)
    model.add_callback("on_train_epoch_end", lambda trainer: stopwatch.stop())
    model.train(
        data=str(data),
        project=str(folder),
        device=ultralytics_device(conditions.device),
        workers=4,  # as ours has beside a GPU; on a CPU both use none
        epochs=ENDLESS,
        imgsz=conditions.size,
        batch=conditions.batch,
        nbs=conditions.batch,
        optimizer="AdamW",
        lr0=cfg.SOLVER.BASE_LR,
        warmup_bias_lr=0.0,
        mosaic=augment.MOSAIC,
        scale=augment.SCALE[1] - 1,
        fliplr=augment.HORIZONTAL_FLIP,
        flipud=augment.VERTICAL_FLIP,
        hsv_h=0.0,
        hsv_s=0.0,
        hsv_v=augment.BRIGHTNESS,
        cache="ram",
        amp=conditions.amp,  # which it ignores on a CPU
        **dict.fromkeys(("deterministic", "val", "save", "plots"), False),
    )


def ultralytics_device(device: str) -> str | int:
    """Ultralytics' name for "cpu" or "cuda"."""
    return 0 if device == "cuda" else device


def offline_yolo(weights: str, folder: Path) -> Any:
    """Ultralytics' model, kept from sending analytics, installing packages and fetching its font."""
    os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_CONFIG_DIR=str(folder))
    (folder / "Ultralytics").mkdir(parents=True, exist_ok=True)
    font = Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")
    for name in ("Arial.ttf", "Arial.Unicode.ttf"):
        shutil.copyfile(font, folder / "Ultralytics" / name)
    from ultralytics import YOLO

    return YOLO(weights)


def write_yolo_folder(splits: dict[str, list[ImageRecord]], names: list[str], folder: Path) -> Path:
    """Returns its data.yaml. The images are copies, since Ultralytics rewrites those it takes for damaged."""
    for split, records in splits.items():
        for kind in ("images", "labels"):
            (folder / split / kind).mkdir(parents=True)
        for index, record in enumerate(records):
            shutil.copyfile(record.path, folder / split / "images" / f"{index}{record.path.suffix}")
            corners = torch.tensor(record.boxes / ([record.width, record.height] * 2))
            rows = zip(record.classes, box_convert(corners, "xyxy", "cxcywh").tolist(), strict=True)
            lines = [" ".join(map(str, [label, *box])) for label, box in rows]
            (folder / split / "labels" / f"{index}.txt").write_text("\n".join(lines))
    content = {"names": names, **{split: f"{split}/images" for split in splits}}
    (folder / "data.yaml").write_text(yaml.safe_dump(content))
    return folder / "data.yaml"
