"""Which faster layers a run gets when `train_conf.fast` is not set, at its start and when it is resumed."""

import pytest

from tests.model.test_passes import with_bf16_instructions
from tests.promises.runs_of_2428c73 import COMMANDS, unpacked
from tests.support.processes import cli, run
from tests.support.runs import PLAIN_SGD, recipe

FASTER = "fast: fused attention"


def test_a_new_run_has_faster_layers_at_each_start_unless_they_are_turned_off(warm, tmp_path, corpus):
    def train(epochs, *overrides):
        settings = (*PLAIN_SGD, f"++train_conf.max_epoch={epochs}", *overrides)
        return warm.cli(*recipe(corpus, tmp_path, *settings, train="val.jsonl")).ok().output

    first = train(1)
    assert FASTER in first
    assert ", fp32," in first
    assert "dropout" not in first
    assert FASTER in train(2)
    assert "fast:" not in train(3, "++train_conf.fast=false")


def test_a_run_of_an_earlier_release_keeps_its_layers_through_every_later_start(tmp_path):
    def train(*overrides):
        return cli(*COMMANDS["tar"], *overrides, cwd=tmp_path).ok().output

    unpacked(tmp_path)
    assert FASTER in train("++output_dir=new", "++train_conf.max_steps=1")
    assert "fast:" not in train()
    assert "fast:" not in train("++train_conf.max_epoch=3")
    assert "already finished" in train("++train_conf={max_epoch:3,fast:false}")


@pytest.mark.matrix
@pytest.mark.parametrize(("output", "choice"), [("tar", "fast: bf16"), ("new", "fast: no bf16")])
def test_for_a_run_of_an_earlier_release_fast_means_bf16_at_any_width(tmp_path, output, choice):
    command = ("check", *COMMANDS["tar"], f"++output_dir={output}", "++train_conf.fast=true")
    assert choice in run(with_bf16_instructions, *command, cwd=unpacked(tmp_path)).ok().output
