#!/usr/bin/env python
"""Time training beside transformers and Ultralytics."""

import sys
from pathlib import Path

from contreg_d2.commands import run_command

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[1]))  # benchmarks/ is not installed
    sys.exit(run_command("benchmarks.command"))
