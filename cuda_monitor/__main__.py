"""`python -m cuda_monitor`: the same as `cuda-monitor`."""

import sys

from cuda_monitor.cli import main

if __name__ == "__main__":
    sys.exit(main())
