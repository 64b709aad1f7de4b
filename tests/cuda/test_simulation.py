"""The simulated device refuses what CUDA refuses, and the harness gives each test the hardware that it asked for."""

import json
import os
import subprocess
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from ds_train import distributed
from tests.cuda.on_device import run_on, train_toy
from tests.support import simulated_cuda, toy, visibility
from tests.support.processes import ROOT, run
from tests.support.simulated_cuda.hooks import Count


def misuse_the_device():
    on_device = torch.ones(2, device="cuda:0")
    assert (on_device * torch.tensor(2.0)).tolist() == [2, 2], "a host scalar is allowed"
    with pytest.raises(RuntimeError, match="same device"):
        on_device + torch.ones(2)
    with pytest.raises(RuntimeError, match="same device"):
        on_device + on_device.to("cuda:1")
    with pytest.raises(TypeError, match="numpy"):
        on_device.numpy()
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        torch.ones(2, device="cuda:2")
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(2000, dtype=torch.uint8, device="cuda")
    loader = torch.utils.data.DataLoader(
        [on_device], batch_size=None, collate_fn=torch.clone, num_workers=1, multiprocessing_context="fork"
    )
    with pytest.raises(RuntimeError, match="forked subprocess"):
        list(loader)


def test_the_device_is_strict(simulated):
    run_on(simulated, misuse_the_device, ranks=1, env={"SIMULATED_CUDA_MEMORY": "1000"}).ok()


def misuse_nccl():
    distributed.initialize()
    rank = distributed.rank()
    with pytest.raises(RuntimeError, match="device type cpu"):
        dist.all_reduce(torch.ones(2))
    with pytest.raises(RuntimeError, match="this rank's device"):
        dist.all_reduce(torch.ones(2, device=f"cuda:{1 - rank}"))
    with pytest.raises(ValueError, match="contiguous"):
        dist.all_reduce(torch.ones(2, 3, device="cuda").T)
    total = torch.full([2], rank + 1.0, device="cuda")
    dist.all_reduce(total)
    assert total.tolist() == [3, 3]
    groups = [dist.new_group(), dist.new_group(timeout=timedelta(hours=2)), dist.new_group(backend="gloo")]
    return [(dist.get_backend(group), group._get_backend(torch.device("cpu")).options._timeout) for group in groups]


def test_nccl_is_strict_and_groups_keep_their_time_outs(simulated):
    expected = [("nccl", timedelta(minutes=10)), ("nccl", timedelta(hours=2)), ("gloo", timedelta(minutes=30))]
    assert run_on(simulated, misuse_nccl).value == expected


def uuids():
    return [str(torch.cuda.get_device_properties(index).uuid) for index in range(torch.cuda.device_count())]


def test_the_hardware_follows_each_ranks_variables(simulated):
    variables = [
        {},
        {"CUDA_VISIBLE_DEVICES": "1"},
        {"CUDA_VISIBLE_DEVICES": ""},
        {"CUDA_VISIBLE_DEVICES": "0", "SIMULATED_CUDA_UUID": "given"},
    ]
    both, second, none, given = run(uuids, device=simulated.name, ranks=4, env=variables.__getitem__).ok().values
    assert len(set(both)) == 2
    assert (second, none, given) == (both[1:], [], ["given"])


@pytest.mark.matrix
def test_a_command_and_its_children_run_on_the_simulation(simulated):
    child = "import torch; print(torch.ones(1).cuda().device)"
    parent = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}])"
    printed = subprocess.check_output([*simulated_cuda.PYTHON, "-c", parent], text=True, timeout=120)
    assert printed == "cuda:0\n"


def test_a_steps_launches_syncs_and_collectives_are_counted(tmp_path, simulated):
    train_toy(simulated, tmp_path, toy.batches(4), 0, hooks=[Count(step=2)]).ok()
    figures = json.loads((tmp_path / "out/device1.json").read_text())
    assert figures["launch"] > figures["sync"] > 0
    assert figures["nccl"] > 0
    assert figures["peak_bytes"] > sum(parameter.nbytes for parameter in toy.Toy().parameters())
    assert any(site.startswith("metrics/totals.py:") for _, kind, _, _, site in figures["sites"] if "sync" in kind)


def test_gpus_are_hidden_from_all_but_the_tests_that_ask_for_one():
    """The shell shows GPU 3. The tests' set-up runs twice, as it does in pytest and again in each of its workers."""
    script = (
        "import json, os, runpy; [runpy.run_path('tests/conftest.py') for _ in range(2)]; "
        "from tests.support.processes import environment; "
        "print(json.dumps([dict(os.environ), environment('simulated'), environment('gpu')]))"
    )
    shell = {"PATH": os.environ["PATH"], "CUDA_VISIBLE_DEVICES": "3"}
    printed = subprocess.check_output([sys.executable, "-c", script], env=shell, cwd=ROOT, timeout=120)
    seen = [(each.get("CUDA_VISIBLE_DEVICES"), each.get("DS_ACCELERATOR")) for each in json.loads(printed)]
    assert seen == [("", "cpu"), (None, None), ("3", None)]


def accelerator_name():
    from deepspeed.accelerator import get_accelerator

    return get_accelerator().device_name(), torch.cuda.is_available()


@pytest.mark.matrix
def test_the_usual_tests_set_up_leaves_a_machines_devices_alone(simulated):
    """The simulation stands for a machine with GPUs, and is started with the variables that hide them."""
    script = "from tests.support import processes; from tests.cuda import test_simulation as tests; "
    script += "print(processes.run(tests.accelerator_name).value)"
    variables = visibility.for_cpu(simulated_cuda.in_every_python(os.environ))
    printed = subprocess.check_output([sys.executable, "-c", script], env=variables, text=True, timeout=240)
    assert printed.splitlines()[-1] == "('cpu', False)"


@pytest.mark.matrix
def test_ranks_for_a_gpu_are_spawned():
    """A fork server would be their parent. This needs no GPU, since the rank uses none."""
    assert run(os.getppid, device="gpu").value == os.getpid()
