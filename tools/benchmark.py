#!/usr/bin/env python
"""Time training beside transformers and Ultralytics."""

import sys

from contreg_d2.commands import run_command

if __name__ == "__main__":
    sys.exit(run_command("benchmark"))
