"""`python -m tests.support.simulated_cuda ARGS` is `python ARGS` on the simulated device.

So is every Python process that it starts, and so ARGS may be a launcher:

    python -m tests.support.simulated_cuda -m torch.distributed.run --nproc_per_node 2 launch/train.py ...
"""

import os
import sys

from tests.support import simulated_cuda, visibility

variables = simulated_cuda.in_every_python(visibility.for_simulation(os.environ))
os.execve(sys.executable, [sys.executable, *sys.argv[1:]], variables)
