import pytest
import torch
from torch import nn

from tests.support.processes import cli, run
from tests.support.runs import PLAIN_SGD, assert_close, metrics, recipe


def plain_and_fast():
    from ds_train.config.settings import TrainSettings
    from ds_train.config.zero import EngineConfig
    from ds_train.engine.tuning import tuned

    torch.manual_seed(0)
    layers = nn.ModuleList(
        [nn.Conv2d(2, 4, 3, 2), nn.Conv1d(6, 6, 5, padding=2, dilation=2, groups=6), nn.Dropout(0.1)]
    )
    inputs = [torch.randn(3, 2, 11, 9), torch.randn(3, 6, 20)]

    def results():
        outputs = [layer(x) for layer, x in zip(layers, inputs, strict=False)]
        return outputs, torch.autograd.grad(sum(output.square().sum() for output in outputs), list(layers.parameters()))

    with tuned(layers, EngineConfig(), TrainSettings(fast=True)):
        fast, dropped = results(), layers[2](torch.ones(1001, 999))
        assert torch.equal(layers[2].eval()(inputs[0]), inputs[0])
    return results(), fast, dropped


def test_fast_layers_compute_what_torchs_do():
    plain, fast, dropped = run(plain_and_fast).value
    torch.testing.assert_close(fast, plain, rtol=1e-4, atol=1e-4)
    assert ((dropped == 0).float().mean(), dropped.mean()) == pytest.approx((0.1, 1), abs=0.002)
    assert torch.corrcoef(dropped.flatten()[:-1].view(-1, 2).T)[0, 1].abs() < 0.01, "neighbours share a random word"


def test_fast_logs_its_choices_and_keeps_one_answer_on_any_split(tmp_path, corpus):
    options = (*PLAIN_SGD, "++train_conf.fast=true", "++train_conf.max_epoch=1")
    one = cli(*recipe(corpus, tmp_path / "one", *options, "++train_conf.accum_grad=2", name="branchformer")).ok()
    cli(*recipe(corpus, tmp_path / "two", *options, name="branchformer"), ranks=2).ok()
    assert "fast: channels-last convolutions" in one.output
    assert_close(tmp_path / "one/model.pt", tmp_path / "two/model.pt", 1e-5)


@pytest.mark.parametrize("zero", ["zero2_offload", "zero3_offload"])
def test_activation_checkpointing_with_offload_saves_resumes_and_changes_nothing(tmp_path, corpus, zero):
    def train(name, *overrides):
        options = (*PLAIN_SGD, "++dataset_conf.batch_size=2500", *overrides)
        return cli(*recipe(corpus, tmp_path / name, *options, name="conformer"), ranks=2).ok()

    train("plain")
    for epochs in (1, 2):
        train(
            "lean",
            "++train_conf.activation_checkpointing=true",
            f"--deepspeed_config={zero}",
            f"++train_conf.max_epoch={epochs}",
        )
    assert_close(tmp_path / "lean/model.pt", tmp_path / "plain/model.pt", 1e-5)
    assert len(metrics(tmp_path / "lean", "val")) == 2


def products_both_ways():
    from ds_train.engine.emulation import _ThroughFp32

    torch.manual_seed(0)
    model, inputs = nn.Sequential(nn.Conv1d(4, 8, 3), nn.Linear(30, 5)).bfloat16(), torch.randn(2, 4, 32).bfloat16()

    def results():
        return (output := model(inputs)), torch.autograd.grad(output.sum(), list(model.parameters()))

    with _ThroughFp32(torch.bfloat16):
        emulated = results()
    return emulated, results()


def test_emulated_bf16_gives_the_numbers_of_torchs_own_kernels():
    torch.testing.assert_close(*run(products_both_ways).value, rtol=0.02, atol=0.02)
