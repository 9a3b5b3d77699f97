import sys

from contreg_d2.commands import main

sys.exit(main())
