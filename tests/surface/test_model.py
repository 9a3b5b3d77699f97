"""The encoder, the sample of patches and the components."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from contreg_d2.config import load_config
from contreg_d2.data.records import ImageRecord
from contreg_d2.errors import UserError
from contreg_d2.runtime.pipeline import Pipeline
from contreg_d2.schema.keys import IMAGENET_MEAN, IMAGENET_STD
from contreg_d2.surface import Memory, Patches, Probe
from contreg_d2.surface.encoder import pretrained_encoder
from contreg_d2.surface.patches import sample_patches, without_odd_parts
from tests.surface.small import part, small_dinov2

PIPELINE = Pipeline(categories=[], size=64, tiled=False)


def test_the_encoder_gives_the_hidden_states_of_transformers(dinov2):
    images = torch.randint(256, (2, 3, 56, 98), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    mean, std = (torch.tensor(own).view(3, 1, 1) for own in (IMAGENET_MEAN, IMAGENET_STD))
    states = small_dinov2()((images - mean) / std, output_hidden_states=True).hidden_states
    expected = F.normalize(torch.cat([F.layer_norm(own[:, 1:], (64,)) for own in states[1:]], 2), dim=2)
    assert torch.allclose(pretrained_encoder(str(dinov2), [1, 2])(images), expected, atol=1e-3)


def test_an_encoder_that_lacks_a_block_is_refused(dinov2, tmp_path):
    for source, taps in ((dinov2, [3]), (tmp_path, [1])):
        with pytest.raises(UserError, match=f"MODEL.SURFACE.WEIGHTS {source}"):
            pretrained_encoder(str(source), taps)


def record_of(path, pixels, boxes=()):
    Image.fromarray(pixels).save(path)
    boxes = np.reshape(boxes, (-1, 4)).astype(float)
    labels = np.zeros(len(boxes), int)
    return ImageRecord(0, path, path.name, *pixels.shape[1::-1], boxes, labels, labels > 0)


def darkest(pixels):
    """An encoder whose one feature is a patch's darkest value."""
    return -F.max_pool2d(-torch.tensor(pixels[None, :, :, 0]).float(), 14).view(-1, 1)


def test_without_good_images_normal_patches_come_from_outside_the_labels(tmp_path):
    record = record_of(tmp_path / "a.png", part(0, (600, 30), side=700), [600, 30, 618, 48])
    patches = sample_patches(darkest, [[record]], PIPELINE, 1.0, np.random.default_rng(0))
    assert len(patches.normal) > 2000 and patches.normal.min() > 100 > patches.defective.max()


def test_the_sample_is_bounded_and_a_short_list_has_its_share(tmp_path):
    usual = record_of(tmp_path / "a.png", part(0, side=56))
    rare = record_of(tmp_path / "b.png", part(0, tint=(-100, 0, 0), side=56))
    sources = [[usual] * 100_000, [rare] * 10]
    patches = sample_patches(darkest, sources, PIPELINE, 1.0, np.random.default_rng(0))
    assert len(patches.normal) == 300 * 16 and (patches.normal < 100).sum() == 10 * 16


def around(centre, count, spread=0.05):
    return F.normalize(F.one_hot(torch.tensor(centre), 32) + spread * torch.randn(count, 32), dim=1)


def fitted(kind, normal, **others):
    empty = normal[:0]
    component = kind(load_config("surface/baseline.yaml", ["MODEL.SURFACE.MEMORY_SIZE", 256]), 32)
    with torch.no_grad():
        component.fit(replace(Patches(normal, empty, empty, [], empty), **others))
    return component


def test_the_memory_keeps_a_rare_look_that_many_parts_have():
    torch.manual_seed(0)
    normal = torch.cat([around(0, 19_960), around(1, 40)])[torch.randperm(20_000)]
    memory = fitted(Memory, normal)
    assert memory(around(1, 20)).max() < 0.3 < memory(around(2, 20)).min()
    query = around(3, 5, spread=1)
    nearest = [
        min(1 - float(F.cosine_similarity(one, other, 0)) for other in memory.patches) for one in query
    ]
    assert memory(query).tolist() == pytest.approx(nearest, abs=1e-5)


def test_a_few_defective_parts_among_the_good_do_not_blind_the_memory(tmp_path):
    torch.manual_seed(0)
    record = record_of(tmp_path / "a.png", part(0))
    images = [(replace(record), around(0, 200)) for _ in range(100)]
    for _, features in images[:3]:  # with the same kind of defect
        features[:6] = around(1, 6)
    kept = without_odd_parts(images, [[own for own, _ in images]], np.random.default_rng(0))
    assert len(kept) == 97
    memories = (fitted(Memory, torch.cat([features for _, features in own])) for own in (images, kept))
    assert next(memories)(around(1, 20)).max() < 0.2 < 0.5 < next(memories)(around(1, 20)).min()


def test_the_probe_finds_the_defect_in_images_that_are_labelled_as_a_whole():
    torch.manual_seed(0)
    bags = [torch.cat([around(0, 96), around(1, 4)]) for _ in range(6)]
    probe = fitted(Probe, around(0, 2000), bags=bags, spoilt=around(2, 50))
    assert probe(around(0, 50)).max() < 0 < min(probe(around(kind, 50)).min() for kind in (1, 2))
