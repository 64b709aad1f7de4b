"""Installs the simulated device in each Python process that has this folder on its PYTHONPATH."""

import os
import traceback

try:
    from tests.support import simulated_cuda

    simulated_cuda.install()
except Exception:
    # Python would only warn, and the command would pass on the CPU.
    traceback.print_exc()
    os._exit(1)
