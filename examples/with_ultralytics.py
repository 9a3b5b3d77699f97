"""The continuity loss in Ultralytics' own trainer, on generated images. Needs the yolo extra.

python examples/with_ultralytics.py output/with_ultralytics
"""

import argparse
import os
import shutil
from pathlib import Path

import matplotlib
import numpy as np
import yaml
from PIL import Image

from contreg_d2.continuity import ContinuitySettings
from contreg_d2.integrations.ultralytics import continuity_trainer


def train(data: Path, folder: Path) -> None:
    from ultralytics import YOLO

    model = YOLO("yolo11n.yaml")
    model.train(
        trainer=continuity_trainer(ContinuitySettings(method="mc", weight=64.0)),  # the one line that is new
        data=str(data),
        project=str(folder),
        epochs=2,
        imgsz=64,
        batch=4,
        amp=False,  # its check downloads a model
        plots=False,
    )
    print(f"Plain Ultralytics loads {model.trainer.best}")


def stay_offline(folder: Path) -> None:
    """Keep Ultralytics from sending analytics, installing packages and fetching its font."""
    os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_CONFIG_DIR=str(folder))
    (folder / "Ultralytics").mkdir(parents=True, exist_ok=True)
    font = Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")
    shutil.copyfile(font, folder / "Ultralytics" / "Arial.ttf")


def generate_data(folder: Path) -> Path:
    """Eight noisy 64 px surfaces with one bright 24 px defect each, for both training and validation."""
    random = np.random.default_rng(0)
    for kind in ("images", "labels"):
        (folder / kind).mkdir(parents=True, exist_ok=True)
    for index, (x, y) in enumerate(random.integers(40, size=(8, 2))):
        pixels = random.integers(80, 120, (64, 64), dtype=np.uint8)
        pixels[y : y + 24, x : x + 24] += 100
        Image.fromarray(pixels).save(folder / "images" / f"{index}.png")
        (folder / "labels" / f"{index}.txt").write_text(f"0 {(x + 12) / 64} {(y + 12) / 64} 0.375 0.375\n")
    (folder / "data.yaml").write_text(yaml.safe_dump({"train": "images", "val": "images", "names": ["spot"]}))
    return folder / "data.yaml"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the images and the run go")
    output = parser.parse_args().folder.resolve()
    stay_offline(output)
    train(generate_data(output / "data"), output)
