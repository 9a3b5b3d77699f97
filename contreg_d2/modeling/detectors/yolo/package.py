"""Imports ultralytics offline, and undoes what it does to the process."""

import importlib.util
import os
import warnings
from functools import cache
from types import ModuleType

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
    environment = dict(os.environ)
    os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0")  # read once, on import
    try:
        with warnings.catch_warnings(), np.printoptions():
            import ultralytics.nn.tasks
    finally:
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)
    torch.set_num_threads(torch_threads)
    cv2.setNumThreads(opencv_threads)
    torch.set_printoptions(profile="default")
    torch.save, Image.open = save, open_image
    return ultralytics
