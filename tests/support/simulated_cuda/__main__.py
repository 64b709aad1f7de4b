"""`python -m tests.support.simulated_cuda ARGS` is `python ARGS` on the simulated device.

So is every Python process that it starts, and so ARGS may be a launcher:

    python -m tests.support.simulated_cuda -m torch.distributed.run --nproc_per_node 2 launch/train.py ...
"""

import os
import sys
from pathlib import Path

from tests.support import visibility

PACKAGE = Path(__file__).parent

variables = visibility.for_simulation(os.environ)
# Python imports the sitecustomize in that folder as it starts.
folders = [str(PACKAGE / "startup"), str(PACKAGE.parents[2]), variables.get("PYTHONPATH")]
variables["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
os.execve(sys.executable, [sys.executable, *sys.argv[1:]], variables)
