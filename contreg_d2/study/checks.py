"""Mistakes that loading a config cannot see, and that would fail every run of a study in the same way."""

from functools import cache
from pathlib import Path

from detectron2.config import CfgNode

from contreg_d2.config.defaults import default_config
from contreg_d2.errors import UserError
from contreg_d2.schema.keys import DATA_FOLDERS

from .jobs import Request


def require_network(cfg: CfgNode) -> None:
    """Refuse a MODEL.TIMM.NAME that timm does not know. A name on a hub is known only once it is loaded."""
    name = cfg.MODEL.TIMM.NAME
    if "timm" not in cfg.MODEL.BACKBONE.NAME or ":" in name or name == _usual_network():
        return
    import timm  # takes seconds

    if not timm.is_model(name) or ("." in name and name not in timm.list_pretrained(name)):
        raise UserError(f"MODEL.TIMM.NAME: timm has no network {name}")


def require_folders(request: Request, study_file: Path) -> None:
    """Refuse a run whose data is not there."""
    if not request["DATASETS.PATH"]:
        raise UserError(f"{study_file}: name the data by adding DATASETS.PATH FOLDER to the command")
    for key in filter(request.get, DATA_FOLDERS):
        if not Path(request[key]).exists():
            raise UserError(f"{key} {request[key]}: no such folder")


@cache
def _usual_network() -> str:
    return default_config().MODEL.TIMM.NAME
