"""The `contreg` command. Each module here imports its heavy dependencies late, so `--help` is quick."""

import argparse
import importlib
import importlib.util
import logging
import sys
from collections.abc import Sequence

from contreg_d2.errors import UserError, exit_status
from contreg_d2.plugins import load_plugins

COMMANDS = {
    "train": "train a detector",
    "inspect": "check a data set and advise on settings",
    "ablate": "compare settings over several seeds, with error bars",
    "evaluate": "score one model or compare two on a labelled folder, and check its labels",
    "calibrate": "store an acceptance rule in a model, such as one for a wanted escape rate",
    "visualize": "picture two checkpoints side by side",
    "predict": "run a trained model on new images",
    "export": "write a trained model as ONNX, a bundle or a slim checkpoint",
    "serve": "run a station that judges images from HTTP or a folder, and records each verdict",
    "records": "export a station's verdicts, or its images to review",
}
_NO_DETECTRON2 = """this command needs Detectron2, which is not on PyPI. Get it from conda-forge:
  conda create -n contreg -c conda-forge python=3.12 detectron2=0.6 torchvision scipy pip
  conda activate contreg
then pip-install contreg_d2 again there. Without conda, `make env` in a clone does the same."""


def run_command(name: str, argv: Sequence[str] | None = None, prog: str | None = None) -> int:
    """Run the module `name`: its docstring is the help, with `add_arguments(parser)` and `run(args)`.

    A module that can work without Detectron2 says when, in `needs_detectron2(args)`. One that must act
    even if its flags are wrong does so in `before_parsing(argv)`.
    """
    command = importlib.import_module(name if "." in name else f"{__name__}.{name}")
    parser = argparse.ArgumentParser(
        prog=prog, description=command.__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    command.add_arguments(parser)
    parser.add_argument(
        "--plugin", action="append", default=[], metavar="MODULE", help="import this plug-in; may be repeated"
    )
    log_to_console()

    def run() -> int | None:
        getattr(command, "before_parsing", lambda argv: None)(argv)
        args = parser.parse_intermixed_args(argv)
        needed = getattr(command, "needs_detectron2", lambda args: True)(args)
        if needed and importlib.util.find_spec("detectron2") is None:
            raise UserError(_NO_DETECTRON2)
        load_plugins(args.plugin)
        return command.run(args)

    return exit_status(run)


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        tqdm.write(self.format(record))  # above any progress bar


def log_to_console() -> None:
    """Print the package's log, from the level INFO up."""
    logger = logging.getLogger("contreg_d2")
    logger.setLevel(logging.INFO)
    logger.handlers = [_Console()]


def main(argv: Sequence[str] | None = None) -> int:
    """Run `contreg` with these arguments, or those of the process, and return its exit status."""
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(
        prog="contreg",
        usage="contreg COMMAND [--help] ...",
        description="\n".join(f"  {name:<10} {summary}" for name, summary in COMMANDS.items()),
        epilog="example:\n  contreg train --config-file dense/r18_baseline.yaml DATASETS.PATH my_folder",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="one of the above")
    name = parser.parse_args(argv[:1]).command
    return run_command(name, argv[1:], prog=f"contreg {name}")
