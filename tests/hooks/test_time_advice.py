"""What a run says about its padding at the start, and about its time at the end."""

import re
import time

import pytest
import torch
from torch import nn

import ds_train
from tests.support.processes import cli, run
from tests.support.runs import json_lines, recipe, write_lines


class Waits(nn.Module):
    def __init__(self, seconds_in_training=0.0, seconds_in_validation=0.0):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(1))
        self.seconds = {True: seconds_in_training, False: seconds_in_validation}

    def forward(self, x):
        time.sleep(self.seconds[self.training])
        return (self.weight * x).square().mean(), {}, len(x)


class Clips(list):
    lengths = (100, 300, 300, 100)


def printed(folder, model, **options):
    data = Clips({"x": 1.0} for _ in Clips.lengths)
    options = {"batch_type": "length", "batch_size": 600, "shuffle": False, "max_epoch": 1} | options
    return run(ds_train.train, model, data, data, output_dir=folder, **options).ok().output


def test_start_up_gives_the_share_of_padding(tmp_path, corpus):
    lines = json_lines(corpus / "val.jsonl")[:4]
    lines = [line | {"source_len": length} for line, length in zip(lines, (100, 300, 300, 100), strict=True)]
    manifest = write_lines(tmp_path / "train.jsonl", lines)

    def checked(sort_size):
        batches = f"batch_sampler:BatchSampler,batch_type:length,batch_size:600,shuffle:false,sort_size:{sort_size}"
        options = (f"++dataset_conf={{{batches}}}", "++train_conf.max_epoch=0")
        return cli(*recipe(corpus, tmp_path / str(sort_size), *options, train=manifest)).ok().output

    assert re.search(r"padding +33% of the batches' frames; dataset_conf.sort_size=1024", checked(-1))
    assert re.search(r"padding +0% of the batches' frames\n", checked(4))


@pytest.mark.parametrize(
    ("seconds", "phase", "advice"),
    [((0.7, 0.0), "forward", "train_conf.fast=true"), ((0.0, 0.7), "validation", "smaller validation set")],
)
def test_the_end_says_where_the_time_went_and_what_to_change(tmp_path, seconds, phase, advice):
    [line] = re.findall(r"^time: .*", printed(tmp_path, Waits(*seconds), max_epoch=2), re.MULTILINE)
    shares = {words: int(share) for share, words in re.findall(r"(\d+)% ([a-z ]+)", line)}
    assert max(shares, key=shares.get) == phase
    assert sum(shares.values()) == pytest.approx(100, abs=3)
    assert advice in line
