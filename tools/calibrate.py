#!/usr/bin/env python
"""The same as `contreg calibrate`."""

import sys

from contreg_d2.commands import run_command

if __name__ == "__main__":
    sys.exit(run_command("calibrate"))
