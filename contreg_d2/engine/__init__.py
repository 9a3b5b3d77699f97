"""Training and evaluating a configured detector."""

from detectron2.utils.file_io import PathManager

from contreg_d2.scoring.evaluating import evaluate

from .training import train

__all__ = ["evaluate", "train"]

# iopath's telemetry is broken, and prints a traceback when Detectron2 first opens a file.
PathManager.set_logging(False)
