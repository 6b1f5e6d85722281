"""`python -m tracejit`."""

import sys

from tracejit.commands.cli import main

if __name__ == "__main__":
    sys.exit(main())
