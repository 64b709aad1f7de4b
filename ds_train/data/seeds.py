"""Derives every seed from the run's seed and a position in the plan, so there is no random state to save."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive_seed(*parts: object) -> int:
    """Return a 32-bit hash of the parts, which is the same in every process."""
    digest = hashlib.sha256("/".join(map(str, parts)).encode()).digest()
    return int.from_bytes(digest[:4], "little")


def fingerprint_of(*parts: object) -> str:
    """Return a hash of the parts as 8 hex digits, which is the same in every process."""
    return f"{derive_seed(*parts):08x}"


def seed_host(seed: int) -> None:
    """Seed Python's, NumPy's and torch's CPU random generators."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def host_seed() -> int:
    """Return the seed that `seed_host` was last given, without changing any random state."""
    return torch.default_generator.initial_seed()


def seed_all(seed: int, device: torch.device) -> None:
    """Seed the CPU's random generators and the device's."""
    seed_host(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


@contextmanager
def random_state_kept(device: torch.device) -> Iterator[None]:
    """Restore the random state of Python, NumPy and torch when the block ends."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    accelerators = []
    if device.type != "cpu":
        accelerators.append(device)
    try:
        with torch.random.fork_rng(accelerators, device_type=device.type):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
