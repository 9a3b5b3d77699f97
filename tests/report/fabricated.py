"""Run folders with made-up detections, scored by pycocotools."""

import contextlib
import copy
import io
import json

import numpy as np
import yaml
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval


def make_truth(images=12, classes=("pit", "scratch"), seed=0, crowds=0.0, most=4):
    rng = np.random.default_rng(seed)
    annotations = [
        {"image_id": f"i{image}", "category_id": 7 * int(rng.integers(len(classes))), "bbox": _box(rng)}
        for image in range(images)
        for _ in range(rng.integers(most + 1))
    ]
    for number, item in enumerate(annotations, start=1):
        item.update(id=number, area=item["bbox"][2] * item["bbox"][3], iscrowd=int(rng.random() < crowds))
    return {
        "info": {},
        "images": [
            {"id": f"i{image}", "file_name": f"part{image // 4}_{image}.png"} for image in range(images)
        ],
        "categories": [{"id": 7 * index, "name": name} for index, name in enumerate(classes)],
        "annotations": annotations,
    }


def _box(rng):
    return [*rng.uniform(0, 120, 2).tolist(), *rng.uniform(20, 80, 2).tolist()]


def make_detections(truth, skill=0.7, seed=0, false_alarms=2):
    """Jittered and repeated copies of the boxes, some in the wrong class, among false alarms."""
    rng = np.random.default_rng(seed)
    ids = [category["id"] for category in truth["categories"]]
    found = []
    for item in truth["annotations"]:
        for copy_number in range(2):
            if rng.random() < (0.2 if copy_number else skill):
                label = item["category_id"] if rng.random() < 0.9 else int(rng.choice(ids))
                box = np.abs(item["bbox"] + rng.normal(0, 3, 4)).tolist()
                found.append((item["image_id"], label, box, rng.beta(4, 2)))
    for image in truth["images"]:
        found += [(image["id"], int(rng.choice(ids)), _box(rng), rng.beta(1, 5)) for _ in range(false_alarms)]
    return [dict(zip(("image_id", "category_id", "bbox", "score"), item, strict=True)) for item in found]


def coco_precision(truth, detections):
    """IoU threshold × recall level × class, NaN for a class without boxes."""
    with contextlib.redirect_stdout(io.StringIO()):
        coco = COCO()
        coco.dataset = copy.deepcopy(truth)
        coco.createIndex()
        evaluator = COCOeval(coco, coco.loadRes(copy.deepcopy(detections)), "bbox")
        evaluator.params.maxDets = [10_000]
        evaluator.params.areaRng = evaluator.params.areaRng[:1]
        evaluator.evaluate()
        evaluator.accumulate()
    precision = evaluator.eval["precision"][..., 0, 0]
    return np.where(precision < 0, np.nan, precision)


def plain_figures(truth, detections):
    """AP, AP50, AP75, APs, APm and APl from pycocotools with none of its settings changed."""
    with contextlib.redirect_stdout(io.StringIO()):
        coco = COCO()
        coco.dataset = copy.deepcopy(truth)
        coco.createIndex()
        evaluator = COCOeval(coco, coco.loadRes(copy.deepcopy(detections)), "bbox")
        evaluator.evaluate(), evaluator.accumulate(), evaluator.summarize()
    names = ("AP", "AP50", "AP75", "APs", "APm", "APl")
    return {
        name: None if value < 0 else 100 * value for name, value in zip(names, evaluator.stats, strict=False)
    }


def write_run(
    folder,
    truth,
    detections,
    seed=0,
    scores=None,
    splits=("val", "test"),
    regularised=False,
    group="",
    fold=None,
    minutes=None,
):
    """`scores` replaces the AP50 of each split that it names. `fold` is one of three."""
    precision = 100 * coco_precision(truth, detections) if detections else np.zeros((10, 101, 99))
    per_class = {
        category["name"]: {"AP": _mean(precision[..., index]), "AP50": _mean(precision[0, :, index])}
        for index, category in enumerate(truth["categories"])
    }
    result = {"AP": _mean(precision), "AP50": _mean(precision[0]), "AP75": _mean(precision[5])}
    result |= {"APs": None, "APm": None, "APl": None, "precision": 70.0, "recall": 60.0, "confidence": 0.4}
    point = dict.fromkeys(("confidence", "missed_per_image", "false_alarms_per_image"), 0.1)
    result |= {"per_class": per_class, "operating_point": point | {"target_recall": 0.95, "recall": 90.0}}
    results = {split: result | {"AP50": (scores or {}).get(split, result["AP50"])} for split in splits}

    rng, lines = np.random.default_rng(seed), []
    for step in range(20, 401, 20):
        line = {"iteration": step, "total_loss": 1 + 5 * 0.99**step + rng.normal(0, 0.1)}
        if regularised:
            line |= {"loss_continuity_first": 0.25, "total_loss": line["total_loss"] + 0.25}
            line |= {f"embedding_scale/p{level}": 0.3 * 0.98**step + level * 5e-4 for level in (3, 4, 5)}
            line |= {f"embedding_rank/p{level}": 10 * level for level in (3, 4, 5)}
            line |= {
                f"gradient_ratio/p{level}": 0.3 if step <= 100 else 0.002 * level**2 - 0.01
                for level in (3, 4, 5)
            }
        lines.append(line)
        if step % 80 == 0:
            lines.append(
                {"iteration": step, **{f"val/{m}": result[m] * (1 - 0.99**step) for m in ("AP", "AP50")}}
            )
    files = {f"{split}/ground_truth.json": truth for split in splits}
    files |= {f"{split}/coco_instances_results.json": detections for split in splits}
    files["run.json"] = {"format_version": 1, "categories": truth["categories"], "train_images": 50}
    files["run.json"] |= {"iterations": 400, "best_iteration": 400, "train_seconds": 60 * (minutes or 1.5)}
    files["run.json"]["collapsed"] = ["p3"] if regularised else []
    files["results.json"] = results
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    (folder / "metrics.json").write_text("".join(json.dumps(line) + "\n" for line in lines))
    continuity = {"DETECTOR": "Detr", "METHOD": "diff" if regularised else "none"}
    config = {"SEED": seed, "MODEL": {"META_ARCHITECTURE": "ContinuityDetector", "CONTINUITY": continuity}}
    config |= {"TEST": {"TARGET_RECALL": 0.95}, "DATASETS": {"GROUP_PATTERN": group}}
    config["DATASETS"] |= {} if fold is None else {"FOLDS": 3, "FOLD": fold}
    config |= {"SOLVER": {"MAX_MINUTES": 9}} if minutes else {}
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    return folder


def _mean(values):
    return None if np.isnan(values).all() else float(np.nanmean(values))
