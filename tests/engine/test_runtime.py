import platform

import psutil
import pytest
import torch
from torch import nn

from tests.support.processes import run


def growth_over_many_shapes():
    from ds_train.engine import runtime

    runtime.start()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 32, 3, 2), nn.ReLU(), nn.Conv2d(32, 2, 3, 2))
    sizes = []
    for frames in torch.randperm(120).add(300).tolist():
        model(torch.randn(8, 1, frames, 80)).sum().backward()
        sizes.append(psutil.Process().memory_info().rss)
    return (sizes[-1] - sizes[20]) / 2**20


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the allocator's setting is for glibc")
def test_keeping_freed_memory_does_not_grow_the_heap_with_each_new_shape():
    """With oneDNN's default cache it grows by about 150 MB."""
    assert run(growth_over_many_shapes, env={"DS_ACCELERATOR": "cpu"}).value < 70
