"""Judge images with the model in this folder: python predict.py --input PATH --output DIR"""

import sys
from pathlib import Path

if sys.version_info < (3, 11):
    sys.exit("error: this bundle needs Python 3.11 or later")

from contreg_d2.runtime.command import bundle_main

sys.exit(bundle_main(Path(__file__).parent))
