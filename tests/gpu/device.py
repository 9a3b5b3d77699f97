"""The device of these tests. `CONTREG_TEST_DEVICE=cpu make test-gpu` runs their steps without a GPU."""

import os

import pytest
import torch

DEVICE = os.environ.get("CONTREG_TEST_DEVICE", "cuda")
needs_device = pytest.mark.skipif(DEVICE != "cpu" and not torch.cuda.is_available(), reason="needs a GPU")
