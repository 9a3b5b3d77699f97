"""Export a station's verdicts as CSV, or the images that it sent to review as a folder for labelling.

example:
  contreg records output/station --csv verdicts.csv --review to_label
"""

import argparse

from contreg_d2.runtime.station import command

add_arguments, run = command.add_export_arguments, command.export


def needs_detectron2(args: argparse.Namespace) -> bool:
    """It never does."""
    return False
