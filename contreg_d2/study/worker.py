"""Trains one run of a study: `python -m contreg_d2.study.worker FOLDER`."""

import logging
import sys
from pathlib import Path

from filelock import FileLock

from contreg_d2.config.defaults import default_config
from contreg_d2.config.values import apply_overrides
from contreg_d2.engine import train
from contreg_d2.errors import UserError
from contreg_d2.report import write_run_report

from .jobs import Job, read_request


def main(folder: Path) -> None:
    job = Job(folder, read_request(folder))
    logger = logging.getLogger("contreg_d2")
    logger.setLevel(logging.INFO)
    logger.addHandler(logging.StreamHandler(sys.stdout))
    try:
        cfg = default_config()
        apply_overrides(cfg, [part for pair in job.request.items() for part in pair])
        cfg.OUTPUT_DIR = str(folder)
        # A worker can outlive the call that started it; the next call's worker then waits for it.
        with FileLock(folder.with_suffix(".lock")):
            train(cfg, resume=True)
            write_run_report(folder)
    except (UserError, OSError) as error:
        job.record_failure(str(error))
        sys.exit(f"error: {error}")
    except Exception as error:
        job.record_failure(f"{type(error).__name__}: {error}")
        raise


if __name__ == "__main__":
    main(Path(sys.argv[1]))
