#!/usr/bin/env python
"""The same as `contreg evaluate`."""

import sys

from contreg_d2.commands import run_command

if __name__ == "__main__":
    sys.exit(run_command("evaluate"))
