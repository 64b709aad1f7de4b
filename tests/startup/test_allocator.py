"""Keeping freed memory is for the commands, and for a library call that asks for it."""

import platform

import psutil
import pytest
import torch
from torch import nn

from ds_train.startup.process import start_process
from tests.support import toy
from tests.support.processes import run
from tests.support.runs import recipe

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the allocator's setting is for glibc")

ON_CPU = {"DS_ACCELERATOR": "cpu"}
MB = 2**20


def resident():
    return psutil.Process().memory_info().rss


def keeps_freed_memory_after(function, *arguments, **options):
    function(*arguments, **options)
    large = torch.ones(200 * MB, dtype=torch.uint8)
    while_held = resident()
    del large
    return while_held - resident() < 100 * MB


def make_legacy_trainer(**options):
    from ds_train.legacy import Trainer

    Trainer(**options)


def command(*arguments):
    from ds_train.cli import main

    assert main([str(argument) for argument in arguments]) == 0


@pytest.mark.parametrize("options", [{}, {"keep_freed_memory": True}], ids=["by default", "when asked"])
def test_the_library_changes_the_allocator_only_when_asked(tmp_path, options):
    is_asked = bool(options)
    assert run(keeps_freed_memory_after, toy.train, tmp_path, toy.batches(1), env=ON_CPU, **options).value == is_asked
    assert run(keeps_freed_memory_after, make_legacy_trainer, env=ON_CPU, **options).value == is_asked


def test_the_command_changes_the_allocator(tmp_path, corpus):
    arguments = recipe(corpus, tmp_path, "++train_conf.max_epoch=0")
    assert run(keeps_freed_memory_after, command, *arguments, env=ON_CPU).value


def growth_over_many_shapes():
    start_process(keep_freed_memory=True)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 32, 3, 2), nn.ReLU(), nn.Conv2d(32, 2, 3, 2))
    sizes = []
    for frames in torch.randperm(280).add(220).tolist():
        model(torch.randn(8, 1, frames, 80)).sum().backward()
        sizes.append(resident())
    return (sizes[-1] - sizes[160]) / MB  # until then, it grows by an amount that depends on the heap it began with


@pytest.mark.matrix
def test_keeping_freed_memory_does_not_grow_the_heap_with_each_new_shape():
    """With oneDNN's default cache it grows by over 150 MB in the last 120 shapes."""
    assert run(growth_over_many_shapes, env=ON_CPU).value < 50
