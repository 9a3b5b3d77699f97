"""Trains one run of a study: `python -m contreg_d2.study.worker FOLDER [--plugin MODULE ...]`."""

import argparse
import logging
import sys
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock
from tqdm.contrib.logging import logging_redirect_tqdm

from contreg_d2.engine import train
from contreg_d2.engine.processes import STOPPED
from contreg_d2.errors import UserError
from contreg_d2.plugins import load_plugins
from contreg_d2.report import write_run_report
from contreg_d2.schema.values import with_values

from .jobs import Job, as_config, read_request


def main(folder: Path, plugins: Sequence[str] = ()) -> None:
    """Train the request beside `folder`, and leave a note there if that fails."""
    job = Job(folder, read_request(folder))
    logger = logging.getLogger("contreg_d2")
    logger.setLevel(logging.INFO)
    logger.addHandler(logging.StreamHandler(sys.stdout))
    try:
        load_plugins(plugins)
        cfg = with_values(as_config(job.request), {"OUTPUT_DIR": folder})
        # A worker can outlive the call that started it; the next call's worker then waits for it.
        with FileLock(folder.with_suffix(".lock")), logging_redirect_tqdm([logger]):
            train(cfg, resume=True)
            write_run_report(folder)
    except KeyboardInterrupt:
        sys.exit(STOPPED)
    except (UserError, OSError) as error:
        job.record_failure(str(error))
        sys.exit(f"error: {error}")
    except Exception as error:
        job.record_failure(f"{type(error).__name__}: {error}")
        raise


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--plugin", action="append", default=[], dest="plugins")
    main(**vars(parser.parse_args()))
