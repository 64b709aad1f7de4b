import json

import pytest
import torch

from ds_train.model.precision import BF16_AUTOCAST, BF16_WEIGHTS, FP16_AUTOCAST, FP16_WEIGHTS, FP32
from tests.support import toy
from tests.support.processes import run
from tests.support.runs import assert_close

STAGE_2 = {"zero_optimization": {"stage": 2}}


def choose(path, train_conf, has_half_precision):
    from ds_train.config.engine_config import load_engine_config
    from ds_train.config.parsing import parse_settings
    from ds_train.engine import runtime
    from ds_train.startup.precision import choose_precision
    from ds_train.utils import log

    log.set_up()
    runtime.has_fast_bf16 = runtime.supports_fp16 = lambda: has_half_precision
    settings = parse_settings({"train_conf": train_conf})
    return choose_precision(settings.train_conf, load_engine_config(settings, str(path)))


def chosen(tmp_path, values, train_conf, has_half_precision=True):
    (tmp_path / "zero.json").write_text(json.dumps(values))
    return run(choose, tmp_path / "zero.json", train_conf, has_half_precision)


@pytest.mark.parametrize(
    ("values", "train_conf", "precision", "warns"),
    [
        ({}, {}, FP32, False),
        ({}, {"use_bf16": True}, BF16_AUTOCAST, False),
        ({"fp16": {"enabled": "auto"}}, {"use_fp16": True}, FP16_AUTOCAST, False),
        (STAGE_2, {"use_fp16": True}, FP16_WEIGHTS, False),
        ({"fp16": {"enabled": False}}, {"use_bf16": True}, BF16_AUTOCAST, False),
        ({"bf16": {"enabled": True}}, {"use_bf16": True}, BF16_WEIGHTS, False),
        ({"bf16": {"enabled": True}}, {"use_fp16": True}, BF16_WEIGHTS, True),
        ({"fp16": {"enabled": "false"}}, {"use_fp16": True}, FP32, True),
        ({}, {"fast": True}, BF16_AUTOCAST, False),
        ({}, {"fast": True, "use_fp16": True}, FP16_AUTOCAST, False),
    ],
)
def test_the_json_wins_over_the_recipe_and_both_over_fast(tmp_path, values, train_conf, precision, warns):
    finished = chosen(tmp_path, values, train_conf)
    assert finished.value == precision
    assert ("wins over the recipe's" in finished.output) == warns


def test_a_device_without_half_precision(tmp_path):
    assert chosen(tmp_path, {}, {"fast": True}, has_half_precision=False).value == FP32
    assert "has no fp16 for ZeRO stage 2" in chosen(tmp_path, STAGE_2, {"use_fp16": True}, False).output


class NeedsFp32Weights(toy.Toy):
    """Fails on half weights, on one rank only."""

    def forward(self, **batch):
        if self.head.weight.dtype != torch.float32 and torch.distributed.get_rank() == 1:
            raise RuntimeError("not implemented for BFloat16")
        return super().forward(**batch)


def test_bf16_weights_give_way_to_autocast_on_all_ranks_if_one_cannot_run_them(tmp_path):
    data = toy.batches(4)
    config = toy.zero_json(tmp_path, 2, bf16={"enabled": True})
    actual, _ = run(toy.train, tmp_path / "a", data, model=NeedsFp32Weights(), deepspeed_config=config, ranks=2).value
    expected, _ = run(toy.train, tmp_path / "b", data, use_bf16=True, deepspeed_config="zero2", ranks=2).value
    assert_close(actual, expected)
