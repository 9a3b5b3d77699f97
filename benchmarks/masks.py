"""How exact sizes are, and what masks cost.

Without arguments: the length of generated scratches, and a 50-megapixel image with 1,000 defects. Both use a
stand-in for the network that outlines what is bright, at a stride of 2, so they show the runtime alone.
With a checkpoint that has masks, on its test images: mask AP beside pycocotools', the errors of length and
area, and the bundle's time with and without the mask head.

examples:
  python -m benchmarks.masks
  OMP_NUM_THREADS=1 python -m benchmarks.masks output/bsdata/model_best.pth
"""

import argparse
import contextlib
import io
import pickle
import time
import tracemalloc
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import numpy as np
import shapely
from tabulate import tabulate

from contreg_d2.runtime import Inspector
from contreg_d2.runtime.command import predict_files
from contreg_d2.runtime.detections import Category, Detections
from contreg_d2.runtime.folders import OutputFolder
from contreg_d2.runtime.outlines import Mask
from contreg_d2.runtime.pipeline import CandidateNetwork, Pipeline
from contreg_d2.runtime.sizes import measure

PIPELINE = Pipeline(categories=[Category(1, "defect")], size=512, tiled=True, keep_above=0.5, mm_per_pixel=1)
_FINE = 4  # scratches are drawn so many times as large, for soft edges
_TURNS = {
    "straight": (0, 0),
    "slanted": (1, 0),
    "curved": (1, np.pi),
}  # a random direction, and the most turn


class Threshold(CandidateNetwork):
    """Finds each bright patch. `seconds` is its own share of the time."""

    def __init__(self, masks: bool) -> None:
        super().__init__(PIPELINE.size)
        self.masks, self.seconds = masks, 0.0

    def candidates(self, images: np.ndarray, sizes: np.ndarray) -> Sequence[np.ndarray]:
        started = time.process_time()
        boxes, scores = np.zeros((len(images), 99, 4), np.float32), np.zeros((len(images), 99, 1), np.float32)
        for image, own_boxes, own_scores in zip(images, boxes, scores, strict=True):
            found = cv2.connectedComponentsWithStats((image[0] > 127).view(np.uint8))[2][1:, :4]
            own_boxes[: len(found)] = np.hstack([found[:, :2], found[:, :2] + found[:, 2:]])
            own_scores[: len(found)] = 0.9
        halved = [cv2.resize(image[0], None, None, 0.5, 0.5, cv2.INTER_AREA) for image in images]
        logits = np.array(halved, np.float32)[:, None] - 127
        self.seconds += time.process_time() - started
        return (boxes, scores, logits) if self.masks else (boxes, scores)


def detect(network: Threshold, pixels: np.ndarray) -> Detections:
    """What the runtime makes of a grey image."""
    [(_, found)] = PIPELINE.detect(network, [(None, pixels[..., None])])
    return found


def scratch_lengths() -> str:
    """100 scratches of each kind, 40 to 700 px long and 3 to 8 px wide. Many cross a seam."""
    random, rows, steps = np.random.default_rng(0), [], np.linspace(0, 1, 200)
    for kind, (slant, turn) in _TURNS.items():
        errors = []
        for _ in range(100):
            length, width = 40 * 17.5 ** random.random(), random.uniform(3, 8)
            angles = slant * random.uniform(0, np.pi) + steps * turn * random.uniform(0.3, 1)
            path = np.column_stack([np.cos(angles), np.sin(angles)]).cumsum(0) * length / (len(steps) - 1)
            path += 450 + random.uniform(-80, 80, 2) - (path.min(0) + path.max(0)) / 2
            outline = shapely.get_coordinates(shapely.LineString(path).buffer(width / 2, cap_style="flat"))
            side = 900 * _FINE
            large = Mask.of_outline([outline * _FINE], side, side).pixels(side, side).view(np.uint8) * 255
            found = detect(Threshold(True), cv2.resize(large, (900, 900), interpolation=cv2.INTER_AREA))
            measured = [own.length_mm.max() for own in (found, replace(found, shapes=None))]
            errors.append(100 * abs(np.divide(measured, length) - 1))
        on_mask, on_box = np.transpose(errors)
        rows.append([kind, np.median(on_mask), np.percentile(on_mask, 95), on_mask.max(), np.median(on_box)])
    header = ["Scratch", "Length error, median, %", "95th percentile", "Worst", "Median from the box"]
    return tabulate(rows, header, "github", floatfmt=".1f")


def large_image() -> str:
    """1,000 pits and scratches of up to 150 px, on 8,000 × 6,250 px. Its own 50 MB are not counted."""
    random, pixels, rows = np.random.default_rng(0), np.zeros((6250, 8000), np.uint8), []
    for number in range(1000):
        x, y = number % 40 * 200 + 100, number // 40 * 250 + 125
        axes = (int(random.integers(20, 75)), 3) if number % 2 else random.integers(4, 20, 2).tolist()
        cv2.ellipse(pixels, (x, y), axes, random.uniform(0, 180), 0, 360, (255,), -1)

    def work(network: Threshold, written: bool) -> Detections:
        found = detect(network, pixels)
        if written:
            found.to_coco(1), found.size_entries()
        return found

    for name, masks, written in [
        ("boxes", False, True),
        ("masks, not asked for", True, False),
        ("masks, with run lengths and sizes", True, True),
    ]:
        network, started = Threshold(masks), time.process_time()
        found = work(network, written)
        seconds = time.process_time() - started - network.seconds
        tracemalloc.start()
        work(network, written)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        rows.append([name, len(found), seconds, peak / 1e6, len(pickle.dumps(found)) / 1e6])
    header = ["50 megapixels", "Defects", "Seconds beside the network's", "Peak MB", "MB kept"]
    return tabulate(rows, header, "github", floatfmt=".2f")


def trained_model(weights: Path, scratch: Path, timed: int) -> str:
    """The figures of a checkpoint with masks, exported to ONNX. `timed` images are timed."""
    import onnx
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    from contreg_d2.evaluation.matching import UNMATCHED
    from contreg_d2.evaluation.results import MatchedSplit
    from contreg_d2.inference.export import export, save_onnx
    from contreg_d2.runs.checkpoint import load_checkpoint
    from contreg_d2.runs.folder import RunFolder
    from contreg_d2.runs.scores import write_coco
    from contreg_d2.scoring.labelled import config_for, load_splits

    cfg, paths = load_checkpoint(weights).cfg, [scratch / "boxes.onnx", scratch / "masks.onnx"]
    records = load_splits(config_for(cfg, None, ()), cfg, weights, quiet=True).splits["test"]
    export(weights, paths[1])
    model = onnx.load(paths[1])
    headless = onnx.utils.Extractor(model).extract_model(["images", "sizes"], ["boxes", "scores"])
    save_onnx(headless, {entry.key: entry.value for entry in model.metadata_props}, paths[0])
    inspectors = [Inspector(path, check_frames=False) for path in paths]
    for inspector in inspectors:
        inspector.pipeline = replace(inspector.pipeline, mm_per_pixel=1)
        inspector.surface = None  # its time would hide that of the masks
        inspector.rule = replace(inspector.rule_at(None), fail_suspicion=None, review_suspicion=None)

    found = [seen.found for seen in inspector.observe_all([record.path for record in records], None)]
    matched, folder = MatchedSplit(records, found, inspector.categories), RunFolder(scratch)
    scores = matched.mask_scores(inspector.threshold or 0.5)
    assert scores and matched.true_masks, "the model or its data has no masks"
    write_coco(folder, "test", matched)
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO(folder.ground_truth("test"))
        plain = COCOeval(truth, truth.loadRes(str(folder.detections("test"))), "segm")
        plain.evaluate(), plain.accumulate(), plain.summarize()
    rows = [["Mask AP", scores.AP], ["Mask AP by pycocotools", 100 * plain.stats[0]]]
    rows += [
        ["Box AP", matched.average_precision.AP],
        ["mIoU", scores.mIoU],
        ["mIoU without the background", scores.defect_mIoU],
    ]

    matches = matched.matcher.match(confidence=inspector.threshold or 0.5)
    hits = np.flatnonzero(matches != UNMATCHED)
    labels, masks = sum(matched.true_masks, []), [mask for own in matched.found for mask in own.masks or ()]  # noqa: RUF017
    true = np.array([measure(labels[i].box, labels[i]) for i in matches[hits]])
    for source in ("mask", "box"):
        boxes = matched.matcher.found.corners
        sizes = np.array([measure(boxes[i], masks[i] if source == "mask" else None) for i in hits])
        for name, column in ("length", 0), ("area", 2):
            error = 100 * np.median(abs(sizes[:, column] / true[:, column] - 1))
            rows.append(
                [f"Median error of the {name} from the {source}, %, of {len(hits)} found defects", error]
            )

    seconds = np.zeros((2, 2))
    for record in records[:: max(1, len(records) // timed)]:
        for own, inspector in zip(
            seconds.T, inspectors, strict=True
        ):  # in turns, as the machine's load changes
            rule, output = inspector.rule_at(None), OutputFolder(scratch / "out")
            with output.cleared([]):
                started = time.process_time()
                inspector.judge(record.path)
                judged = time.process_time()
                predict_files(inspector, {record.path.name: record.path}, output, rule, "all")
                own += judged - started, time.process_time() - judged
    for name, (boxes_only, with_masks) in zip(("a verdict", "predict.py's files"), seconds, strict=True):
        rows.append([f"CPU time that masks add to {name}, %", 100 * (with_masks / boxes_only - 1)])
    return tabulate(rows, ["On test", ""], "github", floatfmt=".3f")


def main() -> None:
    """Print the tables."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("weights", type=Path, nargs="?", help="a checkpoint, in its run's folder")
    parser.add_argument("--timed", type=int, default=40, metavar="N", help="how many images to time")
    args = parser.parse_args()
    if args.weights:
        with TemporaryDirectory() as scratch:
            print(trained_model(args.weights, Path(scratch), args.timed))
    else:
        print(scratch_lengths(), large_image(), sep="\n\n")


if __name__ == "__main__":
    main()
