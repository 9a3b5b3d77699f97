"""Imports ultralytics offline, and undoes what it does to the process."""

import importlib.util
import os
import warnings
from functools import cache
from types import ModuleType
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image

from contreg_d2.errors import UserError


def import_ultralytics() -> ModuleType:
    """Call this before importing anything from the package."""
    if importlib.util.find_spec("ultralytics") is None:
        raise UserError(
            "the YOLO detectors need the ultralytics package, which is under the AGPL-3.0. "
            'Install it with: pip install "contreg_d2[yolo]"'
        )
    return _import_without_side_effects()


@cache
def _import_without_side_effects() -> ModuleType:
    import cv2

    torch_threads, opencv_threads, save = torch.get_num_threads(), cv2.getNumThreads(), torch.save
    open_image = Image.open
    # The package reads these once, on import. patch.dict then puts back the whole environment.
    offline = {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "0"}
    with patch.dict(os.environ, offline), warnings.catch_warnings(), np.printoptions():
        import ultralytics.nn.tasks
    torch.set_num_threads(torch_threads)
    cv2.setNumThreads(opencv_threads)
    torch.set_printoptions(profile="default")
    torch.save, Image.open = save, open_image
    return ultralytics
