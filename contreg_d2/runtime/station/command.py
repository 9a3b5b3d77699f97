"""The command lines that `contreg serve` and `contreg records` share with a bundle's scripts."""

import argparse
import importlib.util
import ipaddress
import logging
import math
import signal
import socket
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

from contreg_d2.errors import UserError, exit_status
from contreg_d2.files import printable, replacing
from contreg_d2.runtime import folders
from contreg_d2.runtime.inspector import Inspector

from .judging import Settings, Station
from .models import Loader
from .record import STOPPED, Record, iso_day

logger = logging.getLogger(__name__)

REQUIREMENTS = {  # by the names of their modules
    "prometheus_client": "prometheus-client>=0.20",
    "starlette": "starlette>=0.49",
    "uvicorn": "uvicorn>=0.30",
    "watchfiles": "watchfiles>=1.0",
}
_SHORTEST_TOKEN = 16
_SETTINGS = {
    "timeout": "seconds from a request to its answer",
    "queue": "requests in hand at once",
    "max_megabytes": "the size of an image file",
    "keep_megabytes": "the size of all stopped images and their pictures",
    "part_seconds": "for how long after its first image a name means the same part",
    "settle": "seconds for which a watched file must stand still",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add every flag of `serve` but those that choose the model and its device."""
    add = parser.add_argument
    add("--output", type=Path, required=True, metavar="DIR", help="a local folder for the record")
    add("--watch", type=Path, metavar="DIR", help="also judge every image in this folder tree")
    add("--port", type=int, default=8000, metavar="P", help="default 8000; 0 takes any that is free")
    add("--host", default="127.0.0.1", metavar="ADDRESS", help="any but this machine's own needs a token")
    add("--token-file", type=Path, metavar="FILE", help="holds a secret that every request must carry")
    add(
        "--camera",
        action="append",
        default=[],
        metavar="NAME[=W]",
        help="a view that every part needs, with its model if that is not --weights; may be repeated",
    )
    for own in fields(Settings):
        text = f"{_SETTINGS[own.name]} (default {own.default})"
        add(f"--{own.name.replace('_', '-')}", type=_positive, default=own.default, metavar="N", help=text)


def _positive(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return int(text) if text.isdecimal() else float(text)
    raise argparse.ArgumentTypeError(f"expected a number above 0, not {text!r}")


def camera_weights(args: argparse.Namespace) -> dict[str, Path]:
    """Each camera's model."""
    weights: dict[str, Path] = {}
    for name, _, own in (text.partition("=") for text in args.camera):
        if not name or name in weights or "/" in name or printable(name) != name:
            raise UserError(f"each camera needs a printable name of its own, without a slash, not {name!r}")
        weights[name] = Path(own) if own else args.weights
    if None in (weights := weights or {"": args.weights}).values():
        raise UserError("give --weights, or a model for each --camera")
    return weights


@contextmanager
def serving(args: argparse.Namespace, load: Loader) -> Iterator[tuple[Any, socket.socket]]:
    """Start a station, and yield its uvicorn server with the socket that it is to run on."""
    if missing := [name for name in REQUIREMENTS if importlib.util.find_spec(name) is None]:
        raise UserError(f"the station needs more packages: pip install {' '.join(missing)}")
    import uvicorn

    from .watching import Watcher
    from .web import Web

    token = args.token_file.read_text("utf-8-sig", "replace").strip() if args.token_file else ""
    if args.token_file and not (len(token) >= _SHORTEST_TOKEN and token.isascii() and token.isprintable()):
        raise UserError(
            f"{args.token_file}: a token is one line of {_SHORTEST_TOKEN} or more ASCII characters"
        )
    if args.watch and not args.watch.is_dir():
        raise UserError(f"{args.watch}: no such folder")
    if args.watch and (args.output / STOPPED).resolve().is_relative_to(args.watch.resolve()):
        raise UserError("--output must lie outside --watch, or the station would judge its own pictures")
    settings = Settings(**{name: getattr(args, name) for name in _SETTINGS})
    with (
        _listener(args.host, args.port, bool(token)) as listener,
        closing(Station(camera_weights(args), load, args.output, settings)) as station,
    ):
        application = Web(station, token)
        if args.watch:
            Watcher(station, args.watch)
        config = uvicorn.Config(
            application,
            lifespan="off",
            ws="none",
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=3600,  # a controller keeps its connection from part to part
            timeout_graceful_shutdown=math.ceil(settings.timeout) + 1,
        )
        yield uvicorn.Server(config), listener


def _listener(host: str, port: int, has_token: bool) -> socket.socket:
    try:
        address = ipaddress.ip_address("127.0.0.1" if host == "localhost" else host)
        if not (address.is_loopback or has_token):
            raise UserError(f"other machines could reach {host}, so it needs --token-file")
        family = socket.AF_INET6 if address.version == 6 else socket.AF_INET
        listener = socket.create_server((str(address), port), family=family)
    except (ValueError, OverflowError, OSError) as error:
        raise UserError(f"cannot listen on port {port} of {host}: {error}") from error
    # Its connections inherit this. Without it, an answer's body waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def run(args: argparse.Namespace, load: Loader) -> int:
    """Serve until Ctrl-C or SIGTERM."""
    said: set[str] = set()

    def is_news(record: logging.LogRecord) -> bool:
        known = record.getMessage() in said
        said.add(record.getMessage())
        return not known

    folders.logger.addFilter(is_news)  # the watched folder is listed every second
    logging.getLogger("watchfiles").setLevel(logging.WARNING)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), serving(args, load) as (server, listener):
        host, port = listener.getsockname()[:2]
        print(f"Serving on http://{f'[{host}]' if ':' in host else host}:{port}", flush=True)
        server.run([listener])
    return 0


def add_export_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags of `records`."""
    add = parser.add_argument
    add("station", type=Path, help="a station's output folder; the station may be running")
    add("--csv", type=Path, metavar="FILE", help="a new file for all verdicts")
    add("--review", type=Path, metavar="DIR", help="a folder for the images whose verdict was review")
    add("--since", type=iso_day, metavar="DAY", help="the first day, in UTC, such as 2030-01-31")


def export(args: argparse.Namespace) -> int:
    """Write what the flags of `records` ask for."""
    if not (args.csv or args.review):
        raise UserError("give --csv, --review or both")
    if args.csv and args.csv.exists():
        raise UserError(f"{args.csv} exists; choose another name")
    record = Record(args.station)
    try:
        if args.csv:
            with replacing(args.csv) as stream:
                stream.writelines(record.csv(args.since or ""))
            print(f"Wrote {args.csv}.")
        if args.review:
            found, lost = record.export_review(args.review, args.since or "")
            print(
                f"{found} images to label are in {args.review}." + f" {lost} are no longer kept." * bool(lost)
            )
    except sqlite3.Error as error:
        raise UserError(f"{record.path}: {error}") from error
    return 0


def serve_main(bundle: Path, argv: Sequence[str] | None = None) -> int:
    """The serve.py of the bundle in the folder `bundle`."""
    parser = argparse.ArgumentParser(description="Judge images that come by HTTP or into a folder.")
    add = parser.add_argument
    add(
        "--weights", type=Path, default=bundle, metavar="W", help="a bundle or .onnx file (default: this one)"
    )
    add_arguments(parser)
    add("--provider", action="append", default=[], help="onnxruntime's execution provider; may be repeated")
    add("--threads", type=int, default=0, metavar="N", help="for the CPU (default: all cores)")
    args = parser.parse_args(argv)
    logging.basicConfig(format="%(message)s", level=logging.INFO)
    return exit_status(lambda: run(args, partial(Inspector, providers=args.provider, threads=args.threads)))


def records_main(argv: Sequence[str] | None = None) -> int:
    """The records.py of a bundle."""
    parser = argparse.ArgumentParser(description="Export a station's verdicts, or the images to review.")
    add_export_arguments(parser)
    return exit_status(lambda: export(parser.parse_args(argv)))
