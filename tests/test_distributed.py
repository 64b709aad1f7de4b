import csv
import logging
import os
import re
import subprocess
import sys

import pytest
import torch

from ds_train import UserError, distributed
from ds_train.utils import launcher
from tests.support.processes import run

SRUN = {"SLURM_JOB_NAME": "a", "SLURM_STEP_ID": "0", "SLURM_PROCID": "5", "SLURM_NTASKS": "8", "SLURM_LOCALID": "1"}
MPI = {
    "OMPI_COMM_WORLD_RANK": "3",
    "OMPI_COMM_WORLD_SIZE": "4",
    "OMPI_COMM_WORLD_LOCAL_RANK": "1",
    "OMPI_COMM_WORLD_LOCAL_SIZE": "2",
}


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        ({}, (0, 1, 0)),
        (SRUN, (5, 8, 1)),
        (MPI | SRUN, (3, 4, 1)),
        ({"RANK": "2", "WORLD_SIZE": "16", "LOCAL_RANK": "2"} | SRUN, (2, 16, 2)),
        ({"SLURM_JOB_NAME": "a", "SLURM_PROCID": "0", "SLURM_NTASKS": "8"}, (0, 1, 0)),
    ],
    ids=["alone", "srun", "mpirun in a SLURM job", "torchrun under srun", "python in a batch script"],
)
def test_discovery(environ, expected):
    assert launcher.discover(environ) == launcher.Placement(*expected)


@pytest.mark.parametrize(("nodes", "first"), [("a,b", "a"), ("gpu[07-09,12],big1", "gpu07"), ("r[1-2]n[3,5]", "r1n3")])
def test_the_master_is_slurms_first_node(nodes, first):
    assert launcher.master_address({"SLURM_JOB_NODELIST": nodes, "SLURM_JOB_ID": "123456"}) == (first, 18456)


def test_mpirun_on_several_nodes_needs_an_address():
    with pytest.raises(UserError, match="MASTER_ADDR"):
        launcher.master_address(MPI)


def use_every_helper(folder, with_group):
    if with_group:
        del os.environ["OMP_NUM_THREADS"]
        distributed.initialize()
        assert {"MASTER_ADDR", "MASTER_PORT", "OMP_NUM_THREADS"} <= os.environ.keys()
    rank = distributed.rank()
    layer = torch.nn.BatchNorm1d(1)
    layer.weight.data += rank
    layer.running_mean += rank
    distributed.synchronize_params(layer)
    distributed.save_on_master(rank, folder / "saved.pt")
    for row in ({"a": rank}, {"a": 1, "b": "x,y"}, {"b": 2}):
        distributed.write_csv_on_master(row, folder / "rows.csv")
    logging.basicConfig(level=logging.INFO, stream=sys.stdout, force=True)
    distributed.get_logger("mine").info_on_master("logged by %d", rank)
    distributed.print_on_master_only()
    print("printed by", rank)
    print("forced by", rank, force=True)
    return (
        distributed.all_reduce_mean(rank + 1),
        distributed.all_reduce_mean(torch.tensor([4.0 * rank])).item(),
        (layer.weight + layer.running_mean).item(),
    )


@pytest.mark.parametrize(("ranks", "with_group"), [(1, False), (1, True), (2, True)])
def test_helpers_work_with_and_without_a_group(tmp_path, ranks, with_group):
    finished = run(use_every_helper, tmp_path, with_group, ranks=ranks).ok()
    assert finished.values == [(1.5, 2, 1) if ranks == 2 else (1, 0, 1)] * ranks
    assert torch.load(tmp_path / "saved.pt") == 0
    with (tmp_path / "rows.csv").open(newline="") as file:
        assert list(csv.reader(file)) == [["a", "b"], ["0", ""], ["1", "x,y"], ["", "2"]]
    assert re.findall(r"logged by \d|\[\d\d:\d\d:\d\d\] \w+ by \d", finished.output)[0] == "logged by 0"
    assert re.findall(r"\] (\w+ by \d)", finished.output) == ["printed by 0", "forced by 0", "forced by 1"][: 1 + ranks]
    assert "logged by 1" not in finished.output


def test_a_process_in_the_shell_of_srun_pty_is_alone_and_the_tasks_of_a_second_srun_are_not():
    with subprocess.Popen(["bash"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as shell:
        shell.stdin.write(b"echo\n")
        shell.stdout.readline()  # until it runs, a new process has no command line
        in_the_shell = SRUN | {"SLURM_PTY_PORT": "40001", "SLURM_TASK_PID": str(shell.pid)}
        assert launcher.discover(in_the_shell) == launcher.Placement()
        assert not launcher.was_started_by_srun(in_the_shell)
    assert launcher.discover(in_the_shell | {"SLURM_TASK_PID": str(os.getpid())}) == launcher.Placement(5, 8, 1)
