import os
import sys
import tempfile

from tests.random_programs.run import main

# Thousands of kernels that are used once have no place in the user's own cache.
with tempfile.TemporaryDirectory(prefix="tracejit-random-") as cache:
    os.environ.setdefault("TRACEJIT_CACHE_DIR", cache)
    sys.exit(main())
