"""The bundle: a folder with an ONNX file, its acceptance rule and the runtime, for a PC without PyTorch."""

import json
import logging
from contextlib import suppress
from pathlib import Path

from contreg_d2.errors import UserError
from contreg_d2.files import replacing
from contreg_d2.runs.output import Output
from contreg_d2.runtime.backends import import_extra
from contreg_d2.runtime.drawing import FONT_FILES, font_folder
from contreg_d2.runtime.inspector import BUNDLE_MODEL, BUNDLE_RULE, Inspector
from contreg_d2.runtime.station.command import REQUIREMENTS
from contreg_d2.runtime.upgrade import is_unrecorded_bundle

from .export import same_graph

logger = logging.getLogger(__name__)

_PACKAGE = Path(__file__).parents[1]
_MODULES = ("__init__.py", "errors.py", "files.py", "runtime/**/*.py", "runtime/**/*.html")
_FONTS = f"{_PACKAGE.name}/runtime"
_REQUIREMENTS = "numpy>=1.26\nonnxruntime>=1.20\npillow>=11.1\ntifffile>=2024.8.30\n"
_FOR_DEEP_IMAGES = "imagecodecs  # only for compressed TIFF files of more than 8 bits\n"
_FOR_MASKS = "shapely>=2  # only to measure masks, and to write them as labels\n"
_FOR_OPENVINO = "openvino>=2026.5\n"
_FOR_THE_STATION = "".join(f"{package}  # only for serve.py\n" for package in REQUIREMENTS.values())
_SCRIPTS = {  # what each does, and its module and call
    "predict.py": ("Judge an image or a folder", "command", "bundle_main(Path(__file__).parent)"),
    "serve.py": ("Run a station", "station.command", "serve_main(Path(__file__).parent)"),
    "records.py": ("Export a station's record", "station.command", "records_main()"),
}
_SCRIPT = '''"""{}. For the flags, run it with --help."""

import sys
from pathlib import Path

if sys.version_info < (3, 11):
    sys.exit("error: this bundle needs Python 3.11 or later")

from contreg_d2.runtime.{} import {}

sys.exit({})
'''
_README = """A surface defect detector, exported by contreg_d2. It needs Python 3.11 or later. In this folder:

    pip install -r requirements.txt
    python predict.py --input PATH --output DIR

PATH is an image or a folder of images. DIR/verdicts.csv then says pass, review, fail or unreadable for each.
Only pass means that a part may go on. A kind of defect that the model was not trained on may pass.
rule.json holds the thresholds and limits, and `python predict.py --help` lists the options.

For a station that keeps running, takes images by HTTP or from a folder, and records every verdict:

    python serve.py --watch INCOMING --output RECORD
    curl --data-binary @part.png localhost:8000/judge
    python records.py RECORD --csv verdicts.csv --review to_label

Its page is at http://localhost:8000, and /openapi.json there describes the calls.

From a program in this folder, or with this folder on PYTHONPATH:

    from contreg_d2.runtime import Inspector
    verdict = Inspector("FOLDER").judge("part.png")
    print(verdict.outcome, verdict.defects.names, verdict.defects.boxes)
"""


def require_bundle_folder(folder: Path) -> None:
    """Refuse a folder that is neither new, empty nor a bundle, since files in it would be overwritten."""
    is_bundle = _output(folder).record.parent.exists() or is_unrecorded_bundle(folder)
    taken = not is_bundle and folder.exists() and (folder.is_file() or any(folder.iterdir()))
    if taken or (folder / _PACKAGE.name).resolve() == _PACKAGE.resolve():
        raise UserError(f"{folder} is in use: give --bundle a new folder, or an earlier bundle")


def write_bundle(model: Path, folder: Path, origin: Path | None = None) -> None:
    """Make a bundle of the .onnx file `model`. An earlier bundle is replaced whole or not at all.

    Files that the user added stay, and those that the user changed move to kept/. An edited rule stays in
    force if the model is the same.

    Args:
        origin: the file to name in an error, if `model` was just made from it.
    """
    require_bundle_folder(folder)
    inspector = Inspector(model)
    inspector.path = origin or model
    rule, deep = inspector.rule_at(None), inspector.pipeline.intensity_range is not None
    extras = _FOR_DEEP_IMAGES * deep + _FOR_MASKS * ("masks" in inspector.model.graph.outputs)
    extras += _FOR_OPENVINO * (inspector.model.graph.chosen.library == "OpenVINO")
    sources = [path for pattern in _MODULES for path in sorted(_PACKAGE.glob(pattern))]
    files = {
        **{
            name: _SCRIPT.format(purpose, module, call.partition("(")[0], call).encode()
            for name, (purpose, module, call) in _SCRIPTS.items()
        },
        "README.txt": _README.encode(),
        "requirements.txt": (_REQUIREMENTS + extras + _FOR_THE_STATION).encode(),
        **{str(path.relative_to(_PACKAGE.parent)): path.read_bytes() for path in sources},
        **{f"{_FONTS}/{name}": (font_folder() / name).read_bytes() for name in FONT_FILES},
        BUNDLE_MODEL: model.read_bytes(),
        BUNDLE_RULE: json.dumps(rule.to_json(), indent=2, ensure_ascii=False).encode() + b"\n",
    }
    edited = stays = False
    with suppress(UserError):  # there is no earlier bundle that works
        earlier = Inspector(folder)
        exported = Inspector.around(earlier.model, earlier.model.description).rule
        edited = earlier.rule != exported
        if edited and exported == rule:
            stays = same_graph(folder / BUNDLE_MODEL, import_extra("onnx").load(model))
    if stays:
        del files[BUNDLE_RULE]
    with _output(folder).writing() as stage:
        for name, content in files.items():
            with replacing(stage / name) as stream:
                stream.write(content)
    if stays:
        logger.warning(f"{folder / BUNDLE_RULE} keeps your edits. To drop them, delete it and export again.")
    elif edited:
        logger.warning(f"Your edits of {BUNDLE_RULE} were for another model, and no longer apply.")


def _output(folder: Path) -> Output:
    return Output(folder, "bundle", movable=lambda path: True)
