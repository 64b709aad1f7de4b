"""What a run says about its padding at the start, and about where its time goes."""

import re
import time

import pytest
import torch
from torch import nn

import ds_train
from tests.support.processes import run
from tests.support.runs import json_lines, recipe, write_lines


def test_start_up_gives_the_share_of_padding(warm, tmp_path, corpus):
    lines = json_lines(corpus / "val.jsonl")[:4]
    lines = [line | {"source_len": length} for line, length in zip(lines, (100, 300, 300, 100), strict=True)]
    manifest = write_lines(tmp_path / "train.jsonl", lines)

    def checked(sort_size):
        batches = f"batch_sampler:BatchSampler,batch_type:length,batch_size:600,shuffle:false,sort_size:{sort_size}"
        options = (f"++dataset_conf={{{batches}}}", "++train_conf.max_epoch=0")
        return warm.cli(*recipe(corpus, tmp_path / str(sort_size), *options, train=manifest)).ok().output

    assert re.search(r"padding +33% of the batches' frames; dataset_conf.sort_size=1024", checked(-1))
    assert re.search(r"padding +0% of the batches' frames\n", checked(4))


class Clock:
    """Stands in for `time.perf_counter`. Only the model and the data below move it."""

    now = 0.0

    def __call__(self):
        return self.now


class SlowModel(nn.Module):
    def __init__(self, clock, seconds_in_training, seconds_in_validation):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(1))
        self.seconds = {True: seconds_in_training, False: seconds_in_validation}
        self.clock = clock

    def forward(self, x):
        self.clock.now += self.seconds[self.training]
        return (self.weight * x).square().mean(), {}, len(x)


class SlowData(list):
    def __init__(self, clock, count, seconds):
        super().__init__([{"x": 1.0}] * count)
        self.clock = clock
        self.seconds = seconds

    def __getitem__(self, index):
        self.clock.now += self.seconds
        return super().__getitem__(index)


def train_by_the_clock(output, steps, *, forward, validation=0, data=0):
    """Train for one epoch, and validate on one batch. The keywords give the seconds that each takes for a batch."""
    clock = time.perf_counter = Clock()
    sets = (SlowData(clock, steps, data), SlowData(clock, 1, 0))
    options = {"batch_size": 1, "max_epoch": 1, "avg_nbest_model": 0}
    ds_train.train(SlowModel(clock, forward, validation), *sets, output_dir=output, **options)


@pytest.mark.parametrize(
    ("seconds", "shares", "advice"),
    [
        ({"forward": 3, "validation": 1}, {"forward": 90, "validation": 10}, "train_conf.fast=true"),
        ({"forward": 1, "validation": 12}, {"forward": 20, "validation": 80}, "smaller validation set"),
        ({"forward": 3, "data": 1}, {"forward": 75, "waiting for data": 25}, "Raise dataset_conf.num_workers"),
    ],
)
def test_the_end_says_where_the_time_went_and_what_to_change(tmp_path, seconds, shares, advice):
    """Three of the four steps count: the first is left out, because it waits for the workers to start."""
    output = run(train_by_the_clock, tmp_path, 4, **seconds).ok().output
    [line] = re.findall(r"^time: .*", output, re.MULTILINE)
    printed = {words: int(share) for share, words in re.findall(r"(\d+)% ([a-z ]+)", line)}
    assert {phase: share for phase, share in printed.items() if share} == shares
    assert advice in line


@pytest.mark.parametrize(("forward", "warnings"), [(3, ["25%"]), (19, [])])
def test_a_long_wait_for_data_is_pointed_out_once_during_the_run(tmp_path, forward, warnings):
    output = run(train_by_the_clock, tmp_path, 34, forward=forward, data=1).ok().output
    assert (
        re.findall(r"(\d+%) of the time goes to waiting for data. Raise dataset_conf.num_workers", output) == warnings
    )
