"""The surface model beside anomalib's models, all fitted on the same good images and on nothing else.

anomalib runs in an environment of its own. Each tool gets a fresh process with one thread. Fitting is timed
from the image files to a model that is ready, and scoring from one file to its score.

example:
  python -m venv /tmp/peers && /tmp/peers/bin/pip install anomalib==2.9.0
  python -m benchmarks.anomaly datasets/MagneticTile --peer-python /tmp/peers/bin/python --good 16
"""

import argparse
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

OURS = "ours"
_PATCHCORE = {"size": [256, 256], "coreset_sampling_ratio": 0.1}  # its defaults, on Wide ResNet-50
_RAD = {"size": [252, 252], "backbone": "vit_small_patch14_dinov2"}  # the encoder that ours has
_MIDDLE = _RAD | {"layers": [5, 7]}
# The settings of each of anomalib's classes. First is the quickest within half a point of the best on val.
SETTINGS: dict[str, list[dict[str, Any]]] = {
    "Patchcore": [
        _PATCHCORE | {"coreset_sampling_ratio": 0.01},
        _PATCHCORE,
        _PATCHCORE | {"layers": ["layer2"]},
        _PATCHCORE | {"layers": ["layer3"]},
        {"size": [384, 384], "coreset_sampling_ratio": 0.01},
    ],
    "Rad": [
        _MIDDLE,
        _MIDDLE | {"pos_radius": 3},
        _MIDDLE | {"use_positional_bank": False},
        _MIDDLE | {"size": [392, 392]},
        _MIDDLE | {"size": [392, 392], "use_positional_bank": False},
        _RAD,
        _RAD | {"use_positional_bank": False},
    ],
    "AnomalyDINO": [{"size": [252, 252]}, {"size": [392, 392]}],
}
# With glibc's caches of small blocks, PatchCore's coreset can split up the heap until memory runs out.
_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"}

Score = Callable[[str], float]
Fit = Callable[[list[str], Path], Score]  # from good images and an empty folder


def ours() -> Fit:
    """As a user trains it, so it also sets a quarter of the images aside, calibrates and writes a report."""
    from contreg_d2.config import load_config
    from contreg_d2.engine.training import train
    from contreg_d2.inference.predictor import Predictor

    def fit(good: list[str], scratch: Path) -> Score:
        (scratch / "good").mkdir()
        for index, file in enumerate(good):
            shutil.copyfile(file, scratch / "good" / f"{index}{Path(file).suffix}")
        keys = ["DATASETS.PATH", str(scratch / "good"), "OUTPUT_DIR", str(scratch / "run")]
        train(load_config("surface/baseline.yaml", [*keys, "MODEL.DEVICE", "cpu", "SEED", "0"]))
        predictor = Predictor(scratch / "run" / "model_best.pth", device="cpu")
        return lambda file: float(predictor.rule_at(None).score(predictor.observe(file)))

    return fit


def peer(name: str, size: list[int], **arguments: Any) -> Fit:
    """Called directly, which spares it Lightning's overhead. It sets no threshold, and crops nothing."""
    import anomalib.models
    import torch
    from anomalib.data.utils import read_image

    def fit(good: list[str], scratch: Path) -> Score:
        kind = getattr(anomalib.models, name)
        prepare = kind.configure_pre_processor(*[size] * (2 if name == "Rad" else 1)).transform
        module = kind(**arguments, pre_processor=False, evaluator=False, visualizer=False)

        def run(file: str) -> Any:
            with torch.no_grad():
                return module.model(prepare(read_image(file, as_tensor=True))[None])

        module.train()
        for file in good:
            run(file)
        module.fit()
        module.eval()
        return lambda file: float(run(file).pred_score)

    return fit


def measure(tool: str, settings: dict[str, Any], good: list[str], files: list[str]) -> dict[str, Any]:
    """The score of each of `files`, and the seconds of the clock and of the CPU. Imports are not timed."""
    import torch

    def timed(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float, float]:
        clock, cpu = time.perf_counter(), time.process_time()
        return function(*arguments), time.perf_counter() - clock, time.process_time() - cpu

    fit = ours() if tool == OURS else peer(tool, **settings)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        score, *fitting = timed(fit, good, Path(scratch))
        scores, *scoring = zip(*(timed(score, file) for file in files), strict=True)
    return {"scores": scores, "fit": fitting, "image": list(map(statistics.median, scoring))}


def in_process(python: str, **job: Any) -> dict[str, Any]:
    """`measure`, under this interpreter."""
    code = (
        "import json, sys; from pathlib import Path; from benchmarks.anomaly import measure; "
        "file = Path(sys.argv[1]); file.write_text(json.dumps(measure(**json.loads(file.read_text()))))"
    )
    with tempfile.TemporaryDirectory() as scratch:
        (file := Path(scratch, "job.json")).write_text(json.dumps(job))
        environment = os.environ | _ENVIRONMENT | {"PYTHONPATH": str(Path(__file__).parents[1])}
        done = subprocess.run([python, "-c", code, file], env=environment, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(f"{job['tool']} failed:\n{done.stderr[-3000:]}")
        return dict(json.loads(file.read_text()))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("data", type=Path, help="a folder whose val and test have good and defective images")
    add("--peer-python", default=sys.executable, help="the interpreter that has anomalib")
    add("--only", nargs="+", choices=[OURS, *SETTINGS], default=[OURS, "Patchcore", "Rad"])
    add("--good", type=int, metavar="N", help="fit on so many good images of train (default: all)")
    add("--seed", type=int, default=0, help="chooses those images")
    add("--every", type=int, default=1, metavar="K", help="score only every K-th image, to save time")
    add("--tune", action="store_true", help="try all the peers' settings, on val alone")
    args = parser.parse_args()

    import numpy as np

    from contreg_d2.data.dataset.folder import load_dataset
    from contreg_d2.evaluation.parts import auroc

    splits = load_dataset(args.data, needs_boxes=False).splits
    good = [str(record.path) for record in splits["train"] if not len(record.boxes)]
    random.Random(args.seed).shuffle(good)
    good = good[: args.good]
    scored = {split: splits[split][:: args.every] for split in (["val"] if args.tune else ["val", "test"])}
    files = [str(record.path) for own in scored.values() for record in own]
    print(f"{len(good)} good images to fit on, {len(files)} to score. Times are of the clock (of the CPU).")
    for tool in args.only:
        for settings in SETTINGS.get(tool, [{}])[: None if args.tune else 1]:
            python = sys.executable if tool == OURS else args.peer_python
            found = in_process(python, tool=tool, settings=settings, good=good, files=files)
            scores, figures = dict(zip(files, found["scores"], strict=True)), []
            for split, records in scored.items():
                own = np.array([scores[str(record.path)] for record in records])
                defective = np.array([len(record.boxes) > 0 for record in records], bool)
                area = auroc(own[defective], own[~defective])
                figures.append(f"{split} AUROC {'unknown' if area is None else f'{area:.1f}'}")
            figures.append("fitting {:.1f} s ({:.1f})".format(*found["fit"]))
            figures.append("{:.3f} s ({:.3f}) an image".format(*found["image"]))
            print(f"{tool} {settings if args.tune else ''}".strip() + ": " + ", ".join(figures), flush=True)


if __name__ == "__main__":
    main()
