"""usage: python -m tests.emulator (SCRIPT | -m MODULE) [ARGUMENTS]"""

import runpy
import sys
from pathlib import Path

from . import install


def main(arguments):
    if arguments in ([], ["-m"]):
        return __doc__
    device = install()
    status = None
    try:
        if arguments[0] == "-m":
            sys.argv = arguments[1:]
            runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
        else:
            sys.argv = arguments
            sys.path.insert(0, str(Path(arguments[0]).resolve().parent))
            runpy.run_path(arguments[0], run_name="__main__")
    except SystemExit as request:
        status = request.code
    if device.faults and not status:
        return f"the emulator saw {len(device.faults)} fault(s), the first in {device.faults[0]}"
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
