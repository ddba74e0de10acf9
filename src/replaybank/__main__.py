"""`python -m replaybank` is the replaybank command."""

import sys

from replaybank._cli.main import main

if __name__ == "__main__":
    sys.exit(main())
