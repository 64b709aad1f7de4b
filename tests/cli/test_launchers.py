"""The real launchers, each against the weights of one plain process."""

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch

import ds_train
from ds_train import distributed
from ds_train.distributed import free_port
from tests.support import simulated_cuda
from tests.support.marks import matrix
from tests.support.processes import ROOT, TIMEOUT, cli, command_line, environment, run, wait_until
from tests.support.runs import PLAIN_SGD, assert_close, ledger, recipe

BIN = Path(sys.executable).parent
TRAIN = ROOT / "launch/train.py"


def arguments(corpus, output, *overrides):
    """Return the arguments that train a small Transformer at ZeRO stage 2.

    One rank and two round the gradient's norm differently, and a Paraformer would amplify that difference.
    """
    options = (*PLAIN_SGD, "--deepspeed_config", "zero2", *overrides)
    return [*map(str, recipe(corpus, output, *options, name="transformer"))]


@pytest.fixture(scope="module")
def expected(tmp_path_factory, corpus):
    output = tmp_path_factory.mktemp("alone")
    cli(*arguments(corpus, output, "++train_conf.accum_grad=2")).ok()
    return output / "model.pt"


@contextmanager
def started(command, log):
    with log.open("a") as file:
        process = subprocess.Popen(
            list(map(str, command)), stdout=file, stderr=file, start_new_session=True, cwd=log.parent
        )
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            for child in psutil.Process(process.pid).children(recursive=True):
                child.kill()
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def test_deepspeed_with_two_ranks_which_save_and_leave_when_it_dies(tmp_path, corpus, expected):
    launcher = [BIN / "deepspeed", "--num_gpus", 2, "--master_port", free_port(), TRAIN, "--deepspeed"]
    log, output = tmp_path / "log", tmp_path / "out"
    with started(
        [*launcher, *arguments(corpus, output, "++train_conf.max_epoch=9999", "++train_conf.keep_nbest_models=0")], log
    ) as process:
        wait_until(lambda: "model.pt.ep2" in log.read_text() or process.poll() is not None)
        ranks = [
            child
            for child in psutil.Process(process.pid).children(recursive=True)
            if "--local_rank" in " ".join(child.cmdline())
        ]
        assert len(ranks) == 2, log.read_text()
        process.kill()
        wait_until(lambda: not any(rank.is_running() and rank.status() != psutil.STATUS_ZOMBIE for rank in ranks), 60)
    step = ledger(output)["resume"][0]["step"]
    assert f"stopping on request after step {step};" in log.read_text()
    assert_close(output / "model.pt.ep2", expected, 1e-5)
    ours = log.read_text().split("--local_rank=1")[-1].split("stopping on request")[0].splitlines()[1:]
    starts = (
        "model ",
        "engine ",
        "train",
        "padding ",
        "val",
        "steps ",
        "output ",
        "epoch ",
        "saved ",
        "warning: ",
        "fast: ",
    )
    starts += ("loading ", "building the ", "reading the ", "checking that the ", "starting the ", "         from /")
    assert [line for line in ours if not line.startswith(starts)] == [], "other libraries' chatter stays off the screen"


@pytest.mark.matrix
def test_torchrun_on_two_nodes_of_one_rank(tmp_path, corpus, expected):
    launcher = [
        BIN / "torchrun",
        "--nnodes=2",
        "--nproc_per_node=1",
        "--master_addr=127.0.0.1",
        f"--master_port={free_port()}",
    ]
    commands = [
        [*launcher, f"--node_rank={node}", "-m", "ds_train", *arguments(corpus, tmp_path / "out")] for node in range(2)
    ]
    with started(commands[0], tmp_path / "log") as first, started(commands[1], tmp_path / "log") as second:
        assert (first.wait(TIMEOUT), second.wait(TIMEOUT)) == (0, 0), (tmp_path / "log").read_text()
    assert_close(tmp_path / "out/model.pt", expected, 1e-5)
    assert (tmp_path / "out/report.html").exists()


class DiesOnce(ds_train.Hook):
    every_rank = True

    def before_step(self, run):
        is_first_attempt = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
        if is_first_attempt and run.progress.epoch == 1 and run.progress.step_in_epoch and distributed.rank() == 1:
            wait_until((run.output_dir / "model.pt.ep1").exists)
            os.kill(os.getpid(), signal.SIGKILL)


def forking_torchrun(*arguments):
    """Run torchrun so that it forks its ranks from this process, which has done the slow imports."""
    from torch.distributed import run as torchrun

    torchrun.main(["--start-method=fork", "--run-path", *map(str, arguments)])


@pytest.mark.matrix
def test_torchrun_restarts_the_ranks_after_one_is_killed_and_they_resume(tmp_path, corpus, expected):
    options = ["--nproc_per_node=2", "--max-restarts=1", f"--master_port={free_port()}", TRAIN]
    dies = f"++train_conf.hooks=[{{_target_:{__name__}.DiesOnce}}]"
    assert "resuming from" in run(forking_torchrun, *options, *arguments(corpus, tmp_path, dies)).ok().output
    assert_close(tmp_path / "model.pt", expected, 1e-5)


def join_late_if_rank_0():
    """The others then find the last attempt's address for rank 0, unless each attempt has keys of its own."""
    time.sleep(os.environ["RANK"] == "0")
    distributed.initialize("gloo")
    return distributed.all_reduce_mean(distributed.rank())


def test_ranks_find_each_other_again_in_a_store_that_outlives_them():
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    env = {"TORCHELASTIC_USE_AGENT_STORE": "True", "MASTER_PORT": str(store.port)}
    for _ in range(2):
        assert run(join_late_if_rank_0, ranks=2, env=env).value == 0.5


@pytest.mark.matrix
@pytest.mark.skipif(not shutil.which("mpirun"), reason="Open MPI's mpirun is not installed")
def test_mpirun(tmp_path, corpus, expected):
    launcher = ["mpirun", "-n", 2, "--oversubscribe", "--bind-to", "none", "-x", f"MASTER_PORT={free_port()}"]
    as_root = ["--allow-run-as-root"] * (os.geteuid() == 0)
    with started(
        [*launcher, *as_root, sys.executable, TRAIN, *arguments(corpus, tmp_path / "out")], tmp_path / "log"
    ) as process:
        assert process.wait(TIMEOUT) == 0, (tmp_path / "log").read_text()
    assert "2 ranks" in (tmp_path / "log").read_text()
    assert_close(tmp_path / "out/model.pt", expected, 1e-5)


def test_slurms_variables(tmp_path, corpus, expected):
    job = {
        "SLURM_NTASKS": "2",
        "SLURM_JOB_ID": str(os.getpid()),
        "SLURM_STEP_ID": "0",
        "SLURM_JOB_NODELIST": "127.0.0.[1-2]",
        "MASTER_PORT": "",
    }
    finished = cli(
        *arguments(corpus, tmp_path), ranks=2, env=lambda rank: job | {"SLURM_PROCID": str(rank), "SLURM_LOCALID": "0"}
    )
    assert "2 ranks" in finished.ok().output
    assert_close(tmp_path / "model.pt", expected, 1e-5)


@pytest.mark.parametrize(("status", "requeues"), [(143, True), (0, False), (2, False)])
def test_the_slurm_script_requeues_only_a_run_that_was_stopped(tmp_path, status, requeues):
    for name, body in {"srun": f"exit {status}", "scontrol": 'echo "$@"'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    result = subprocess.run(["bash", ROOT / "launch/slurm.sbatch"], env=env, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (status, "requeue 7\n" * requeues)


def test_the_slurm_script_ends_all_ranks_with_one_and_gives_each_its_cores(tmp_path):
    (tmp_path / "srun").write_text('#!/bin/sh\necho "$@"\n')
    (tmp_path / "srun").chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_CPUS_PER_TASK": "6"}
    words = subprocess.check_output(["bash", ROOT / "launch/slurm.sbatch", "a=b"], env=env, text=True).split()
    assert words == ["--kill-on-bad-exit=1", "--cpus-per-task=6", "python", "-m", "ds_train", "a=b"]


@pytest.mark.skipif(not shutil.which("mpirun"), reason="Open MPI's mpirun is not installed")
def test_mpirun_as_documented_leaves_each_rank_all_the_cores():
    line = next(line for line in (ROOT / "docs/clusters.md").read_text().splitlines() if line.startswith("mpirun "))
    launcher = line.split(" python ")[0].split()
    as_root = ["--allow-run-as-root"] * (os.geteuid() == 0)
    counts_cores = [
        sys.executable,
        "-c",
        "import os; os.write(1, b'%d ' % len(os.sched_getaffinity(0)))",
    ]  # in one write
    printed = subprocess.check_output([*launcher, "--oversubscribe", *as_root, *counts_cores], text=True, timeout=60)
    assert printed.split() == [str(len(os.sched_getaffinity(0)))] * 2


def bound_to_one_core(*arguments):
    os.sched_getaffinity = lambda pid: {0, 8}
    os.cpu_count = lambda: 16
    command_line(*arguments)


def test_a_rank_that_mpirun_has_bound_to_one_core_says_so(tmp_path, corpus):
    env = {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "1", "OMPI_COMM_WORLD_LOCAL_SIZE": "1"}
    command = recipe(corpus, tmp_path, "++dataset_conf.num_workers=1", "++train_conf.max_epoch=0")
    assert "--bind-to none" in run(bound_to_one_core, *command, env=env).ok().output


def small_demo(output):
    """Run the demo on a corpus of a few utterances. tests/promises runs it at its full size."""
    from ds_train.cli import demo

    with mock.patch.dict(demo._SIZES, train=4, val=2, test=1):
        command_line("demo", "--output-dir", output)


SAYS_WHAT_A_RANK_SEES = """
import os, sys
if "--config-name" in sys.orig_argv and not any("launcher" in word for word in sys.orig_argv):
    print("a rank sees", os.environ.get("CUDA_VISIBLE_DEVICES"), flush=True)
    os._exit(1)
"""


@pytest.mark.parametrize("visible", ["3", matrix("GPU-8a1b,GPU-77c0")])
def test_the_demo_keeps_to_the_gpus_that_it_is_shown(tmp_path, visible):
    (tmp_path / "sitecustomize.py").write_text(SAYS_WHAT_A_RANK_SEES)
    env = {"CUDA_VISIBLE_DEVICES": visible, "PYTHONPATH": f"{tmp_path}:{os.environ['PYTHONPATH']}"}
    assert f"a rank sees {visible}\n" in run(small_demo, tmp_path / "demo", env=env).output


@pytest.mark.matrix
def test_the_demo_runs_under_deepspeeds_launcher_where_no_gpus_are_named(tmp_path, simulated):
    for_its_children = {"PYTHONPATH": simulated_cuda.in_every_python(os.environ)["PYTHONPATH"]}
    assert "CUDA_VISIBLE_DEVICES" not in environment(simulated.name)
    run(small_demo, tmp_path / "demo", device=simulated.name, env=for_its_children).ok()
    assert "cuda:0 (" in (tmp_path / "demo/model/train.log").read_text()


def test_help_imports_nothing_heavy():
    script = (
        "import sys, ds_train.cli\ntry: ds_train.cli.main(['--help'])\n"
        "finally: print({'torch', 'pydantic', 'numpy'} & set(sys.modules))"
    )
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "evaluate" in printed
    assert printed.endswith("set()\n")
