"""Mistakes that loading a config cannot see, and that would fail every run of a study in the same way."""

from functools import cache
from pathlib import Path

from detectron2.config import CfgNode

from contreg_d2.config.defaults import default_config
from contreg_d2.errors import UserError
from contreg_d2.modeling.weights.hub import is_hub_name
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


def require_files(request: Request) -> None:
    """Refuse a run whose data or weights are not there. Those on a hub are known only once they load."""
    for key in filter(request.get, DATA_FOLDERS):
        if not Path(request[key]).is_dir():
            raise UserError(f"{key} {request[key]}: no such folder")
    source = request["MODEL.WEIGHTS"]
    # A bare word may mean something to a plug-in's detector.
    if ("." in source or "/" in source) and not is_hub_name(source) and not Path(source).exists():
        raise UserError(f"MODEL.WEIGHTS {source}: no such file")


@cache
def _usual_network() -> str:
    return default_config().MODEL.TIMM.NAME
