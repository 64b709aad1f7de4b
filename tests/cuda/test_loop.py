"""What the loop does differently on a CUDA device: its generator, its memory, pinned batches, and waiting for it."""

import time

import pytest
import torch
from torch import nn

import ds_train
from ds_train import distributed
from tests.cuda.on_device import run_on
from tests.support import simulated_cuda, toy
from tests.support.runs import assert_close
from tests.support.simulated_cuda import counting


class NotingSeeds(toy.Toy):
    def __init__(self, seeds):
        super().__init__()
        self.note = seeds.append

    def forward(self, **batch):
        self.note((torch.cuda.initial_seed(), torch.initial_seed()))
        return super().forward(**batch)


def seeds_of_batches(output):
    seeds = []
    toy.train(output, toy.batches(4), model=NotingSeeds(seeds), accum_grad=2)
    return seeds[-4 // distributed.world_size() :]  # the memory probe comes first


def test_each_batch_seeds_the_devices_generator(tmp_path, device):
    seeds = [pair for of_rank in run_on(device, seeds_of_batches, tmp_path).ok().values for pair in of_rank]
    assert all(on_device == on_host for on_device, on_host in seeds)
    assert len(set(seeds)) == 4


class DroppingBlock(nn.Module):
    """Dropout that draws from the device's generator, as a GPU's does."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(5, 5)

    def forward(self, x):
        if torch.version.cuda:
            draws = torch.rand_like(x)
        else:
            draws = torch.rand(x.shape, generator=simulated_cuda.generator()).to(x.device)
        return self.linear(x) * (draws > 0.5)


class CallsByKeyword(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList([DroppingBlock(), DroppingBlock()])

    def forward(self, x, y, route):
        for block in self.blocks:
            x = block(x=x)
        return nn.functional.cross_entropy(x, y), {}, len(y)


def test_a_recomputed_block_draws_the_same_on_the_device_when_it_is_called_by_keyword(tmp_path, device):
    def train(is_on):
        options = {"model": CallsByKeyword(), "activation_checkpointing": is_on, "ranks": 1}
        return run_on(device, toy.train, tmp_path / str(is_on), toy.batches(4), **options).value[0]

    assert_close(train(True), train(False), 1e-6)


def train_with_workers(output, data):
    """Returns the weights, and whether each batch came from pinned memory."""
    from ds_train.engine.engine import Engine

    pinned = []
    forward = Engine.forward

    def noting_forward(engine, inputs):
        pinned.append(inputs["x"].is_pinned())
        return forward(engine, inputs)

    Engine.forward = noting_forward
    weights, _ = toy.train(output, data, num_workers=2, max_epoch=2, deepspeed_config="zero2")
    if not torch.version.cuda:
        assert simulated_cuda.devices_used() == [distributed.rank()], "a thread has used another rank's device"
    return weights, pinned


def test_forked_workers_feed_the_device_from_pinned_memory(tmp_path, device):
    data = toy.batches(5)
    expected, _ = toy.plain_loop(data, per_step=device.ranks, epochs=2)
    for actual, pinned in run_on(device, train_with_workers, tmp_path, data).ok().values:
        assert_close(actual, expected, device.tolerance)
        assert set(pinned) == {True}


BYTES_PER_FRAME = 1000
SMALL_DEVICE = {"SIMULATED_CUDA_MEMORY": "1e6"}


class Greedy(nn.Module):
    """Needs device memory for each padded frame, and at a chosen call more than any device has."""

    def __init__(self, on_call=None):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(1))
        self.calls = 0
        self.on_call = on_call

    def forward(self, frames):
        self.calls += 1
        size = int(frames.max()) * len(frames) * BYTES_PER_FRAME
        if self.calls == self.on_call:
            size = max(size, 2 * torch.cuda.get_device_properties(frames.device).total_memory)
        torch.empty(size, dtype=torch.uint8, device=frames.device)
        return self.scale.square(), {}, len(frames)


class Clips(list):
    lengths = range(50, 100)


def train_greedy(output, batch_size, **options):
    data = Clips({"frames": length} for length in Clips.lengths)
    settings = {"batch_type": "length", "batch_size": batch_size, "max_epoch": 3, "deepspeed_config": "zero2"}
    ds_train.train(Greedy(**options), data, output_dir=output, split_on_oom=False, **settings)


@pytest.mark.matrix
def test_a_batch_too_large_for_the_device_is_found_before_step_1_with_a_size_that_fits(tmp_path, simulated):
    finished = run_on(simulated, train_greedy, tmp_path, 3000, env=SMALL_DEVICE)
    estimate = int(finished.outputs[0].split("About dataset_conf.batch_size=")[1].split()[0])
    assert not (tmp_path / "metrics.jsonl").exists()
    assert 700 < estimate <= 1000
    run_on(simulated, train_greedy, tmp_path, estimate, env=SMALL_DEVICE).ok()


@pytest.mark.matrix
def test_running_out_of_device_memory_later_names_the_batch_and_leaves_the_checkpoint_whole(tmp_path, device):
    finished = run_on(device, train_greedy, tmp_path, 900, on_call=8, ranks=1, env=SMALL_DEVICE)
    assert "out of memory on the batch of" in finished.output
    assert "CUDA out of memory" in finished.output
    assert "resuming from" in run_on(device, train_greedy, tmp_path, 900, ranks=1).ok().output


def stall_rank_1(output, how):
    """NCCL returns at once, so on a GPU rank 0 would not wait in a collective, but at its next read of the device."""
    from ds_train.loop.watchdog import Watchdog

    distributed.initialize()
    watchdog = Watchdog(output, timeout=3)
    with watchdog.watching():
        if distributed.rank() == 1:
            watchdog.beat()  # it may well be ahead, such as by a batch of validation
        elif how == "reading a value":
            torch.cuda.Stream.query = lambda stream: False
        elif how == "with the driver blocked":
            torch.cuda.Stream.query = lambda stream: time.sleep(600)
        else:
            wait_in_torch_cuda()
        time.sleep(600)


def wait_in_torch_cuda():
    """torch's own wrapper for a stream, around a wait that never ends."""
    torch.cuda.streams.Stream.wait_event(None, NeverReached())


class NeverReached:
    def wait(self, stream):
        time.sleep(600)


@pytest.mark.matrix
@pytest.mark.parametrize("how", ["reading a value", "with the driver blocked", "on a side stream"])
def test_a_rank_that_waits_for_its_device_is_not_blamed_for_a_stall(tmp_path, simulated, how):
    finished = run_on(simulated, stall_rank_1, tmp_path, how)
    assert finished.statuses == [1, 1]
    assert "error: rank 1 stalled" in finished.output


def last_events_of_changes_to_weights(output, config):
    """For each of the engine's methods that write the weights: the kind of the last thing that it did on the device."""
    from ds_train.engine.engine import Engine

    last = {}

    def watch(name):
        method = getattr(Engine, name)

        def watched(*args):
            kinds = []
            counting.note = lambda kind, operator: kinds.append(kind)
            counting.start()
            result = method(*args)
            counting.stop()
            last[name] = kinds[-1]
            return result

        setattr(Engine, name, watched)

    watch("step")
    watch("load_for_validation")
    toy.train(output, toy.batches(4), toy.batches(2), deepspeed_config=config, max_epoch=2, avg_nbest_model=2)
    return last


def test_stage_3s_weights_are_written_before_its_own_stream_may_gather_them(tmp_path, simulated):
    last = run_on(simulated, last_events_of_changes_to_weights, tmp_path / "out", toy.zero_json(tmp_path, 3)).value
    assert last == {"step": "sync", "load_for_validation": "sync"}
