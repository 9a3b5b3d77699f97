"""A stopped run resumes only if its labels have the digest that its release gave them."""

import numpy as np
from PIL import Image

from contreg_d2.data.dataset.fingerprint import fingerprint
from contreg_d2.data.dataset.folder import load_dataset

OF_2AE794A = "f185458a8736919e8f262f82a757c2863276583d1448490356648ac8eb85030a"


def test_masks_with_holes_keep_their_digest(tmp_path):
    mask = np.zeros((40, 40), np.uint8)
    mask[5:30, 5:30] = 255
    mask[10:14, 10:25] = mask[18:26, 12:20] = 0
    mask[21:23, 15:17] = 255
    for seed, split in enumerate(("train", "val")):
        image = np.random.default_rng(seed).integers(0, 255, (40, 40), np.uint8)
        for folder, pixels in (("images", image), ("masks", mask)):
            (tmp_path / split / folder).mkdir(parents=True)
            Image.fromarray(pixels).save(tmp_path / split / folder / f"{split}.png")
    dataset = load_dataset(tmp_path)
    assert len(dataset.splits["train"][0].outlines[0]) > 1
    assert fingerprint(dataset).labels == OF_2AE794A
