"""`ds_train.distributed`, on two ranks and without a process group."""

import logging
import re
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

import ds_train
from tests.promises.outputs import csv_rows
from tests.support.processes import run


def use_every_function(joins):
    distributed = ds_train.distributed
    if joins:
        distributed.initialize(backend="gloo")
    rank = distributed.rank()

    module = torch.nn.BatchNorm1d(1)
    module.weight.data.fill_(rank + 5)
    module.running_mean.fill_(rank + 7)
    distributed.synchronize_params(module=module, buffers_only=True)
    after_buffers_only = (module.weight.item(), module.running_mean.item())
    module.running_mean.fill_(rank + 9)
    distributed.synchronize_params(module)

    distributed.save_on_master({"rank": rank}, f"positional{rank}.pt")
    distributed.save_on_master(value={"rank": rank}, path=Path(f"keyword{rank}.pt"))
    distributed.write_csv_on_master({"rank": rank, "row": 1}, "rows.csv")
    distributed.write_csv_on_master(row={"rank": rank, "row": 2}, path=Path("rows.csv"))

    logging.basicConfig(level=logging.INFO, force=True)
    distributed.get_logger("mine").info("logged by all")
    distributed.get_logger(name="mine").info_on_master("logged by %s", "the master")

    distributed.print_on_master_only()
    print("stamped")
    print("forced", force=True)
    distributed.print_on_master_only(True, time_stamps=False)
    print("bare")
    distributed.print_on_master_only(enabled=False)
    print("restored")

    return {
        "rank": rank,
        "local_rank": distributed.local_rank(),
        "world_size": distributed.world_size(),
        "is_master": distributed.is_master(),
        "mean_number": distributed.all_reduce_mean(rank + 1),
        "mean_tensor": distributed.all_reduce_mean(value=torch.tensor([rank, 4.0])).tolist(),
        "after_buffers_only": after_buffers_only,
        "after_synchronizing": (module.weight.item(), module.running_mean.item()),
    }


@dataclass
class Group:
    size: int
    folder: Path
    values: list
    outputs: list


@pytest.fixture(scope="module", params=[1, 2], ids=["no group", "two ranks"])
def group(request, tmp_path_factory):
    size = request.param
    folder = tmp_path_factory.mktemp("distributed")
    finished = run(use_every_function, joins=size > 1, ranks=size, cwd=folder).ok()
    return Group(size, folder, finished.values, finished.outputs)


def test_each_process_knows_where_it_is(group):
    for rank, seen in enumerate(group.values):
        assert seen["rank"] == rank
        assert seen["local_rank"] == rank
        assert seen["world_size"] == group.size
        assert seen["is_master"] == (rank == 0)


def test_all_reduce_mean_takes_a_number_or_a_tensor(group):
    mean_rank = (group.size - 1) / 2
    for seen in group.values:
        assert seen["mean_number"] == mean_rank + 1
        assert seen["mean_tensor"] == [mean_rank, 4]


def test_synchronize_params_copies_rank_0s_parameters_and_buffers(group):
    for rank, seen in enumerate(group.values):
        assert seen["after_buffers_only"] == (rank + 5, 7)
        assert seen["after_synchronizing"] == (5, 9)


def test_only_rank_0_writes(group):
    assert sorted(path.name for path in group.folder.glob("*.pt")) == ["keyword0.pt", "positional0.pt"]
    assert torch.load(group.folder / "keyword0.pt", weights_only=True) == {"rank": 0}
    assert csv_rows(group.folder / "rows.csv") == [{"rank": "0", "row": "1"}, {"rank": "0", "row": "2"}]


def test_info_on_master_logs_on_rank_0_alone(group):
    for rank, output in enumerate(group.outputs):
        assert "logged by all" in output
        assert ("logged by the master" in output) == (rank == 0)


def test_print_is_stamped_on_rank_0_and_silent_elsewhere_unless_forced(group):
    assert re.search(r"\d\d:\d\d.*stamped", group.outputs[0])
    assert "bare" in group.outputs[0].splitlines()
    for rank, output in enumerate(group.outputs):
        assert ("stamped" in output) == (rank == 0)
        assert "forced" in output
        assert "restored" in output.splitlines()


def initialize_alone():
    ds_train.distributed.initialize()
    return torch.distributed.get_world_size()


def test_without_a_launcher_initialize_makes_a_group_of_one():
    assert run(initialize_alone).value == 1
