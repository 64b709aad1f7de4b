"""Runs that fail if they fall back to the CPU, where every test of this folder would pass."""

import torch

from tests.backends.funasr.test_families import with_steady_cif
from tests.support import toy
from tests.support.processes import run


def run_on(device, function, *args, **options):
    """As `run`, on as many ranks as the device allows unless `ranks` is given."""
    options = {"ranks": device.ranks} | options
    return run(_using_the_device, function, *args, device=device.name, **options)


def cli_on(device, *arguments, **options):
    return run_on(device, with_steady_cif, *arguments, **options)


def train_toy(device, folder, data, stage, offload=False, json=None, **options):
    config = toy.zero_json(folder, stage, offload, **json or {})
    return run_on(device, toy.train, folder / "out", data, deepspeed_config=config, **options)


def _using_the_device(function, *args, **kwargs):
    try:
        result = function(*args, **kwargs)
    except SystemExit as ending:
        if ending.code:
            raise
        result = None
    assert torch.cuda.max_memory_allocated() > 0, "nothing was put on the device"
    return result
