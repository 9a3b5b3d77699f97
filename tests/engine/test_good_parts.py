"""Training on DATASETS.GOOD. The good parts here are blue, and the labelled images grey."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from contreg_d2.config import load_config
from contreg_d2.config.datasets import load_data
from contreg_d2.config.resolve import resolve
from contreg_d2.data.sampling.stream import ImageCache
from contreg_d2.engine.loader import build_stream
from contreg_d2.inference.pipeline import Pipeline
from tests.tiny import CONFIG, StopAt, final_weights, same_tensors, tiny_overrides, tiny_run


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    folder = tmp_path_factory.mktemp("good")
    for number in range(30):
        Image.new("RGB", (80, 64), (0, 4 * number, 250)).save(folder / f"{number}.png")
    return folder


@pytest.mark.parametrize(("mode", "share"), [("off", 0.3), ("on", 0.15)])
def test_only_the_training_share_of_the_good_parts_is_shown(surfaces, good, tmp_path, mode, share):
    changes = {"DATASETS.GOOD": good, "INPUT.TILING.MODE": mode}
    changes |= {"INPUT.AUGMENT.BRIGHTNESS": 0, "INPUT.AUGMENT.CONTRAST": 0}
    cfg = load_config(CONFIG, tiny_overrides(surfaces, tmp_path, changes))
    dataset = load_data(cfg, None)
    cfg = resolve(cfg, dataset)
    pipeline = Pipeline.from_config(cfg, dataset.categories)
    stream = build_stream(cfg, dataset.splits["train"], pipeline, 1000, dataset.good["train"])

    samples = [stream[index] for index in range(4 * len(stream.subjects))]
    blue = [item for item in samples if item["image"][2, 0, 0] - int(item["image"][0, 0, 0]) == 250]
    assert len(blue) / len(samples) == pytest.approx(share, abs=0.04)
    assert not any(len(item["instances"]) for item in blue)
    shown = {f"{item['image'][1, 0, 0] // 4}.png" for item in blue}
    assert len(shown) > 5 and shown <= {record.name for record in dataset.good["train"]}


def test_good_parts_change_the_model_and_the_run_resumes_exactly(surfaces, good, tmp_path):
    changes = {"DATASETS.GOOD": good}
    tiny_run(surfaces, tmp_path / "without")
    tiny_run(surfaces, tmp_path / "unbroken", changes)
    with pytest.raises(KeyboardInterrupt):
        tiny_run(surfaces, tmp_path / "resumed", changes, hooks=[StopAt(2)])
    tiny_run(surfaces, tmp_path / "resumed", changes, resume=True)
    without, unbroken, resumed = (final_weights(tmp_path / run) for run in ("without", "unbroken", "resumed"))
    assert same_tensors(unbroken, resumed) and not same_tensors(unbroken, without)


def test_a_large_folder_is_not_decoded_before_training(surfaces, tmp_path):
    record = load_data(load_config(CONFIG, tiny_overrides(surfaces, tmp_path)), None).splits["train"][0]
    parts, reads = [replace(record, path=number) for number in range(100_000)], []

    def read(number):
        reads.append(number)
        return np.full((1, 1, 1), number % 251, np.uint8)

    cache = ImageCache(parts[:2], read, None, tmp_path, optional=parts[2:])
    assert len(reads) == 1002
    assert [cache[number].item() for number in (1, 1001, 99_999)] == [1, 1001 % 251, 99_999 % 251]
