"""`ds-train doctor` on real ranks: what it reports of a sound machine, and that it notices each kind of fault."""

import json
import os
import re
import resource
import socket
import sys
import time
from functools import partial
from importlib import metadata

import pytest
import torch

from ds_train.distributed import free_port
from ds_train.doctor import versions
from ds_train.doctor.findings import name_ranks
from tests.cli.test_launchers import BIN, started
from tests.support.marks import matrix
from tests.support.processes import ROOT, TIMEOUT, cli, command_line, run


def doctor(*arguments, fault=None, stages=(2,)):
    """Only fp32 is tried, to save time."""
    from ds_train.doctor import self_test

    self_test.STAGES = stages
    self_test.FORMATS = self_test.FORMATS[:1]
    if fault:
        fault()
    command_line("doctor", "--json", "--no-speed", *arguments)


def report_in(output):
    [line] = [line for line in output.splitlines() if line.startswith("{")]
    return json.loads(line)


def failures(finished):
    """The details of the checks that failed, by name."""
    assert set(finished.statuses) == {1}, finished.output
    report = report_in(finished.output)
    failed = [check for check in report["checks"] if check["status"] == "failed"]
    assert not report["ok"]
    assert all(check["advice"] for check in failed)
    return {check["check"]: check["detail"] for check in failed}


def test_a_sound_machine_passes_and_the_folder_is_left_as_it_was(tmp_path):
    report = report_in(run(doctor, tmp_path, ranks=2).ok().output)
    checks = {check["check"]: check for check in report["checks"]}
    assert report["ok"]
    assert [(rank["rank"], rank["host"]) for rank in report["ranks"]] == [(n, socket.gethostname()) for n in range(2)]
    assert report["ranks"][1]["cores"] == len(os.sched_getaffinity(0))
    assert report["ranks"][1]["open_files"] == resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    assert report["ranks"][1]["versions"]["DeepSpeed"] == metadata.version("deepspeed")
    assert checks["folder"]["status"] == "ok"
    assert checks["gloo"]["figures"]["bytes_per_second"] > 0
    assert 0 < checks["stage 2, fp32"]["figures"]["error_after_resume"] < 1e-3
    assert list(tmp_path.iterdir()) == []


@pytest.mark.matrix
def test_every_stage_and_precision_passes_on_a_device(device):
    report = report_in(cli("doctor", "--json", "--no-speed", ranks=device.ranks, device=device.name).ok().output)
    passed = [check["check"] for check in report["checks"] if check["status"] == "ok"]
    assert [rank["device"] for rank in report["ranks"]] == [f"cuda:{rank}" for rank in range(device.ranks)]
    assert {"gloo", "nccl", "stage 0, fp32", "stage 1, fp16", "stage 3, fp16"} <= set(passed)
    assert {f"stage {stage}, fp32, overlap_comm" for stage in (1, 2, 3)} <= set(passed)


def doctor_timing_a_small_stack(compile_as):
    from ds_train.doctor import self_test, speed

    def backend(graph, inputs):
        if compile_as == "broken":
            raise RuntimeError("no compiler")
        return graph if compile_as == "right" else lambda *args: [1.1 * each for each in graph(*args)]

    torch.compile = partial(torch.compile, backend=backend)
    self_test.STAGES = ()
    speed.BLOCKS, speed.WIDTH, speed.INNER = 3, 16, 16
    command_line("doctor", "--json")


@pytest.mark.matrix
@pytest.mark.parametrize(("compile_as", "status"), [("right", "ok"), ("broken", "warning"), ("wrong", "failed")])
def test_eager_compiled_and_replayed_steps_are_timed_and_compared(device, compile_as, status):
    finished = run(doctor_timing_a_small_stack, compile_as, device=device.name, ranks=device.ranks)
    assert set(finished.statuses) == {int(status == "failed")}, finished.output
    compiled, graphs = check_named("compiled", finished), check_named("CUDA graphs", finished)
    assert (compiled["status"], graphs["status"]) == (status, "ok")
    assert ("Leave train_conf.compile off" in compiled["advice"]) == (status != "ok")
    assert graphs["figures"]["seconds"] > 0


@pytest.mark.parametrize(
    ("speeds", "settings"),
    [
        ({}, []),
        ({"compiled": 1.5}, ["compile"]),
        ({"compiled": 3, "CUDA graphs": 2}, ["compile"]),
        ({"compiled": 1.5, "CUDA graphs": 4}, ["cuda_graphs", "compile"]),
    ],
)
def test_the_fastest_way_is_recommended_first(speeds, settings):
    assert re.findall(r"train_conf\.(\w+)=true", run(advice_for, speeds).value) == settings


def advice_for(speeds):
    from ds_train.doctor import speed

    return speed._recommend(speeds).advice


@pytest.mark.matrix
def test_alone_and_without_funasr_it_prints_a_table(tmp_path):
    script = "import sys; sys.modules['funasr'] = None; from ds_train.cli import main; sys.exit(main(['doctor']))"
    with started([sys.executable, "-c", script], tmp_path / "log") as process:
        assert process.wait(TIMEOUT) == 0, (tmp_path / "log").read_text()
    lines = (tmp_path / "log").read_text().splitlines()
    assert lines[1].split()[:3] == ["0", socket.gethostname(), "cpu"]
    assert any(line.split()[:5] == ["stage", "3,", "bf16", "weights", "ok"] for line in lines)
    assert lines[-1].startswith("Passed")


@pytest.mark.matrix
def test_under_deepspeeds_launcher(tmp_path):
    command = [BIN / "deepspeed", "--num_gpus=2", f"--master_port={free_port()}", "--module", "ds_train", "doctor"]
    with started([*command, "--json"], tmp_path / "log") as process:
        assert process.wait(TIMEOUT) == 0, (tmp_path / "log").read_text()
    assert len(report_in((tmp_path / "log").read_text())["ranks"]) == 2


@pytest.mark.parametrize(("present", "missing"), [((0, 1), "rank 2"), matrix((1, 2), "rank 0")])
def test_a_rank_that_never_arrives_is_named(present, missing):
    def variables(process):
        return {"RANK": str(present[process]), "LOCAL_RANK": str(process), "WORLD_SIZE": "3"}

    found = failures(run(doctor, "--timeout=3", ranks=2, env=variables))
    assert found["ranks"].startswith(f"{missing} did not arrive")


@pytest.mark.matrix
def test_a_rank_that_never_arrives_is_named_under_torchrun(tmp_path):
    script = tmp_path / "doctor.py"
    script.write_text(
        "import os, sys, time\nfrom ds_train.cli import main\n"
        "if os.environ['RANK'] == '1':\n    time.sleep(600)\n"
        "sys.exit(main(['doctor', '--json', '--timeout=3']))\n"
    )
    command = [BIN / "torchrun", "--nproc_per_node=2", f"--master_port={free_port()}", script]
    with started(command, tmp_path / "log") as process:
        assert process.wait(TIMEOUT) == 1
    assert "rank 1 did not arrive" in report_in((tmp_path / "log").read_text())["checks"][0]["detail"]


def check_named(name, finished):
    [check] = [check for check in report_in(finished.output)["checks"] if check["check"] == name]
    return check


@pytest.mark.matrix
def test_one_rank_on_two_gpus_says_how_to_test_both(simulated):
    check = check_named("GPUs", run(doctor, stages=(), device=simulated.name).ok())
    assert check["status"] == "warning"
    assert "torchrun --nproc_per_node 2" in check["advice"]


def name_no_accelerator():
    del os.environ["DS_ACCELERATOR"]


@pytest.mark.matrix
@pytest.mark.parametrize(("visible", "status"), [("", "warning"), ("99", "failed")])
def test_gpus_that_torch_does_not_use_are_a_failure_unless_the_cpu_is_asked_for(tmp_path, visible, status):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: A card (UUID: GPU-1)'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": visible}
    assert check_named("GPUs", run(doctor, stages=(), fault=name_no_accelerator, env=env))["status"] == status


def test_too_few_devices(device):
    found = failures(run(doctor, ranks=2, device=device.name, env=device.only_the_first))
    assert "2 ranks" in found["devices"]
    assert "only 1 GPU" in found["devices"]


def corrupt_a_gradient():
    """One tensor's, by a twentieth, on one rank."""
    from ds_train.engine.engine import Engine

    start = Engine.__init__

    def start_with_a_fault(engine, model, *args):
        start(engine, model, *args)
        if os.environ["RANK"] == "1":
            model.layers[0].bias.register_hook(lambda gradient: 1.05 * gradient)

    Engine.__init__ = start_with_a_fault


@pytest.mark.parametrize("stages", [(0,), matrix((1, 2, 3))])
def test_a_corrupted_gradient(stages):
    found = failures(run(doctor, fault=corrupt_a_gradient, stages=stages, ranks=2))
    overlapping = [f"stage {stage}, fp32, overlap_comm" for stage in stages if stage > 0]
    assert list(found) == [f"stage {stage}, fp32" for stage in stages] + overlapping
    assert all("off a plain loop's" in detail for detail in found.values())


def lose_the_race_of_overlap():
    """A bucket is sent before backward has filled it."""
    from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

    average = DeepSpeedZeroOptimizer.average_tensor

    def average_too_early(zero, tensor, *args):
        if zero.overlap_comm:
            tensor[-10:] = 0
        average(zero, tensor, *args)

    DeepSpeedZeroOptimizer.average_tensor = average_too_early


@pytest.mark.matrix
def test_a_fault_that_only_overlap_has():
    assert list(failures(run(doctor, fault=lose_the_race_of_overlap, ranks=2))) == ["stage 2, fp32, overlap_comm"]


def forget_the_momentum():
    from ds_train.engine.optim import restoring

    restoring.restore_sharded = lambda *args: None


@pytest.mark.matrix
def test_a_resume_that_loses_the_optimizers_state():
    assert failures(run(doctor, fault=forget_the_momentum))["stage 2, fp32"].startswith("after a resume")


def hang_in_the_first_all_reduce():
    if os.environ["RANK"] == "1":
        torch.distributed.all_reduce = lambda *args, **kwargs: time.sleep(600)


@pytest.mark.matrix
def test_a_back_end_that_hangs():
    assert "no answer" in failures(run(doctor, "--timeout=4", fault=hang_in_the_first_all_reduce, ranks=2))["gloo"]


@pytest.mark.matrix
def test_a_folder_that_is_another_on_each_node(tmp_path):
    for rank in range(2):
        (tmp_path / str(rank) / "exp").mkdir(parents=True)
    found = failures(run(doctor, "exp", ranks=2, cwd=lambda rank: tmp_path / str(rank)))
    assert found == {"folder": "rank 1 cannot see what rank 0 writes in exp"}


def have_another_deepspeed_and_few_files():
    if os.environ["RANK"] == "1":
        installed = versions.installed()
        versions.installed = lambda: installed | {"DeepSpeed": "0.1"}
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))


@pytest.mark.matrix
def test_a_rank_with_other_versions_and_a_low_limit():
    finished = run(doctor, fault=have_another_deepspeed_and_few_files, stages=(), ranks=2)
    assert "0.1 on rank 1" in failures(finished)["versions"]
    assert "rank 1 may open fewer than 4096 files" in finished.output


def test_the_versions_called_tested_are_those_that_the_tests_install():
    pinned = (ROOT / "constraints.txt").read_text().lower().replace("+cpu", "").split()
    assert {f"{name.lower()}=={tested[-1]}" for name, tested in versions.TESTED_PACKAGES.items()} <= set(pinned)


def test_runs_of_ranks_are_named_by_their_ends():
    assert name_ranks([9, 0, 8, 10, 3]) == "ranks 0, 3, 8-10"
