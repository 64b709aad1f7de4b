"""Which GPU each rank takes, and what the library does with a caller's own tensors."""

import os
import socket
from collections import namedtuple
from dataclasses import dataclass

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

import ds_train
from tests.support import toy
from tests.support.marks import matrix
from tests.support.processes import cli, command_line, run
from tests.support.runs import assert_close, recipe

ONCE = ("++train_conf.max_epoch=1", "++train_conf.avg_nbest_model=0")
DATA = toy.batches(4)


def test_more_ranks_than_gpus_is_refused_with_both_counts(tmp_path, corpus, device):
    finished = cli(*recipe(corpus, tmp_path), ranks=2, device=device.name, env=device.only_the_first)
    finished.refused("2 ranks", "only 1 GPU")


def test_a_program_that_joins_the_group_itself_is_warned_of_more_ranks_than_gpus(device):
    finished = run(ds_train.distributed.initialize, ranks=2, device=device.name, env=device.only_the_first)
    assert finished.ok().output.count("see only 1 GPU") == 1


def under_srun(own):
    def variables(rank):
        step = {"SLURM_JOB_NAME": "a", "SLURM_STEP_ID": "0", "SLURM_NTASKS": "2", "MASTER_ADDR": "127.0.0.1"}
        return step | {"SLURM_PROCID": str(rank), "SLURM_LOCALID": str(rank)} | own(rank)

    return variables


def train_and_say_where(output):
    from tests.support import simulated_cuda

    weights, _ = toy.train(output, DATA, deepspeed_config="zero3")
    return weights, simulated_cuda.devices_used(), ds_train.distributed.local_rank()


@pytest.mark.parametrize(
    "own",
    [
        pytest.param(lambda rank: {"CUDA_VISIBLE_DEVICES": "0", "SIMULATED_CUDA_UUID": f"GPU-{rank}"}, id="cgroups"),
        pytest.param(lambda rank: {"CUDA_VISIBLE_DEVICES": str(rank + 4)}, id="variable", marks=pytest.mark.matrix),
    ],
)
def test_a_rank_that_sees_one_gpu_uses_it(tmp_path, simulated, own):
    finished = run(train_and_say_where, tmp_path, ranks=2, device="simulated", env=under_srun(own)).ok()
    assert [value[1:] for value in finished.values] == [([0], 0), ([0], 1)]
    assert_close(finished.value[0], toy.plain_loop(DATA, per_step=2)[0], 1e-6)


def test_srun_with_one_gpu_for_two_tasks_is_refused(tmp_path, corpus, device):
    env = under_srun(lambda rank: device.only_the_first)
    cli(*recipe(corpus, tmp_path), ranks=2, device=device.name, env=env).refused("2 ranks", "only 1 GPU")


def devices_used_by(*arguments):
    from tests.support import simulated_cuda

    with pytest.raises(SystemExit, match="0"):
        command_line(*arguments)
    return simulated_cuda.devices_used()


@pytest.mark.parametrize(("setting", "stage", "used"), [("cuda:1", 3, [1]), matrix("cuda", 0, [0])])
def test_a_single_process_uses_the_device_that_is_named(tmp_path, corpus, simulated, setting, stage, used):
    command = recipe(
        corpus, tmp_path, *ONCE, f"++device={setting}", f"--deepspeed_config=zero{stage}", train="val.jsonl"
    )
    assert run(devices_used_by, *command, device="simulated").value == used
    assert f"cuda:{used[0]} (" in (tmp_path / "train.log").read_text()


def test_a_device_that_cannot_be_used_is_refused(tmp_path, corpus, device):
    cli(*recipe(corpus, tmp_path, "++device=cuda:99"), device=device.name).refused("device=cuda:99", "GPUs")
    device.require_two()
    cli(*recipe(corpus, tmp_path, "++device=cuda:1"), ranks=2, device=device.name).refused("device=cuda:1", "2 ranks")


def test_without_a_gpu_a_recipe_that_names_one_trains_with_a_warning(tmp_path, corpus):
    printed = cli(*recipe(corpus, tmp_path, *ONCE, "++device=cuda:1", train="val.jsonl")).ok().output
    assert "warning: device=cuda:1 is not available, so the run is on cpu" in printed


Pair = namedtuple("Pair", "x y")


@dataclass(frozen=True)
class Extra:
    factor: torch.Tensor


class TakesContainers(toy.Toy):
    def forward(self, pair, extra, packed):
        assert packed.data.device == pair.x.device
        return super().forward(x=pair.x * extra.factor, y=pair.y)


def train_with_the_callers_tensors(output, where):
    model = TakesContainers(seed=ds_train.distributed.rank()).cuda()
    model.head.weight.data = model.head.weight.data.t().contiguous().t()  # NCCL takes only contiguous tensors
    data = []
    for batch in DATA:
        pair = Pair(batch["x"].to(where), batch["y"].to(where))
        data.append({"pair": pair, "extra": Extra(torch.ones(5)), "packed": pack_sequence([torch.ones(2, 1)])})
    weights, _ = toy.train(output, data, data, model=model, num_workers=1)
    return weights, str(model.head.weight.device)


@pytest.mark.parametrize("where", ["cuda:0", matrix("cpu")])
def test_a_model_on_the_first_gpu_containers_and_data_on_a_gpu_work_on_two_ranks(tmp_path, device, where):
    device.require_two()
    finished = run(train_with_the_callers_tensors, tmp_path, where, ranks=2, device=device.name).ok()
    for rank, (weights, models_device) in enumerate(finished.values):
        assert_close(weights, toy.plain_loop(DATA, per_step=2)[0], device.tolerance)
        assert models_device == f"cuda:{rank}"
        assert f"rank {rank}  cuda:{rank} (" in finished.outputs[0]
    assert f"GB) on {socket.gethostname()}" in finished.outputs[0]
    assert ("num_workers is 0" in finished.output) == (where != "cpu")


def train_on_the_second_gpu(output):
    from tests.support import simulated_cuda

    toy.train(output, DATA, model=toy.Toy().to("cuda:1"), deepspeed_config="zero2")
    return simulated_cuda.devices_used()


def test_a_single_process_trains_where_the_caller_has_put_the_model(tmp_path, simulated):
    assert run(train_on_the_second_gpu, tmp_path, device="simulated").value == [1]


def limit_of(group):
    return group._get_backend(torch.device("cpu")).options._timeout.total_seconds()


def limits_during_start_up():
    from ds_train.engine import runtime

    runtime.start()
    return limit_of(torch.distributed.group.WORLD), limit_of(ds_train.distributed.new_group([0, 1]))


def test_a_collective_that_hangs_during_start_up_fails_after_half_an_hour(simulated):
    assert run(limits_during_start_up, ranks=2, device="simulated").value == (1800, 1800)


class Limits(ds_train.Hook):
    def before_train(self, run):
        self.seconds = [limit_of(group) for group in torch.distributed.distributed_c10d._world.pg_map]


def limits_of_all_groups(output, timeout, makes_the_group):
    if makes_the_group:
        os.environ["MASTER_ADDR"] = "127.0.0.1"
        torch.distributed.init_process_group("nccl")
    hook = Limits()
    toy.train(output, DATA, hooks=[hook], deepspeed_config="zero2", timeout=timeout)
    return getattr(hook, "seconds", None)


@pytest.mark.parametrize(("timeout", "makes_the_group"), [(1800, False), matrix(100_000, True)])
def test_every_group_waits_longer_than_the_watchdog_does_for_a_save(tmp_path, simulated, timeout, makes_the_group):
    seconds = run(limits_of_all_groups, tmp_path, timeout, makes_the_group, ranks=2, device="simulated").value
    assert len(seconds) >= 3, "the default group, ours on the host, and DeepSpeed's"
    assert min(seconds) > 10 * timeout
