from functools import partial

import pytest
import torch
from torch import nn

import ds_train
from ds_train.model import fast_layers
from ds_train.model.fast_layers import FAST_LAYERS
from ds_train.model.passes import FOR_EVERY_MODEL, Pass, applied
from ds_train.model.precision import BF16_WEIGHTS, ProductsThroughFp32, precision_passes
from ds_train.model.recompute import RECOMPUTE
from tests.support import toy
from tests.support.marks import matrix
from tests.support.processes import cli, command_line, run
from tests.support.runs import PLAIN_SGD, RECIPES, assert_close, metrics, recipe

CPU = torch.device("cpu")


def fast(layers):
    return applied(layers, FAST_LAYERS, CPU)


def everything_about(model):
    """Each module's attributes by identity, its hooks, and its buffers' types."""
    return [
        (
            {name: id(value) for name, value in vars(module).items()},
            list(module._forward_pre_hooks),
            [buffer.dtype for buffer in module.buffers()],
        )
        for module in model.modules()
    ]


def apply_every_pass(name):
    from ds_train.backends.funasr.backend import FunasrModel
    from ds_train.config.recipe import load_recipe

    built = FunasrModel(load_recipe(str(RECIPES), name, []))
    passes = [*built.fast_passes, *FAST_LAYERS, *built.passes, RECOMPUTE, *precision_passes(BF16_WEIGHTS, CPU)]
    before = everything_about(built.module)
    with applied(built.module, passes, CPU) as names:
        assert everything_about(built.module) != before
    assert everything_about(built.module) == before
    return names


def test_every_pass_is_undone(corpus):
    names = {*run(apply_every_pass, "conformer").value, *run(apply_every_pass, "contextual_paraformer").value}
    assert names == {
        *("batches of one", "CTC for stage 3", "fp32 islands"),
        *("masks and positions", "attention masks made once", "SpecAugment", "Paraformer's sampler and CIF"),
        *("losses and stats", "fused attention", "lean SANM blocks", "label smoothing without a dense target"),
        "batches that do not fit",
        *(each.name for each in FAST_LAYERS if "DNN" not in each.name),
        *("activation checkpointing", "autocast", "recurrent layers outside autocast"),
    }


def test_a_pass_that_fails_undoes_those_before_it():
    def fail(model, patches):
        raise ValueError("no")

    layer = nn.Dropout(0.5)
    with pytest.raises(ValueError, match="no"), applied(layer, [*FAST_LAYERS, Pass("fails", fail)], CPU):
        pass
    assert "forward" not in vars(layer)


def test_passes_for_the_cpu_leave_other_devices_alone():
    layers = nn.Sequential(nn.Conv2d(1, 1, 1), nn.Dropout(0.5))
    with applied(layers, FAST_LAYERS, torch.device("meta")) as names:
        assert names == ["channels-last 2-D convolutions"]


def test_cudnns_attention_is_off_for_as_long_as_any_model_trains():
    with applied(nn.Identity(), FOR_EVERY_MODEL, torch.device("cpu")):
        assert not torch.backends.cuda.cudnn_sdp_enabled()
    assert torch.backends.cuda.cudnn_sdp_enabled()


def plain_and_fast_convolutions():
    torch.manual_seed(0)
    cases = [
        (nn.Conv2d(2, 4, 3, 2), (3, 2, 11, 9)),
        (nn.Conv2d(16, 5, (3, 2), (2, 3)), (2, 16, 301, 40)),
        (nn.Conv2d(16, 3, 5, bias=False), (1, 16, 5, 9)),
        (nn.Conv2d(16, 3, 3).requires_grad_(False), (2, 16, 5, 9)),
        (nn.Conv2d(16, 3, 3, padding=1), (2, 16, 5, 9)),
        (nn.Conv2d(16, 3, 3), (16, 5, 9)),
        (nn.Conv1d(6, 6, 5, padding=2, dilation=2, groups=6), (3, 6, 20)),
    ]
    layers = nn.ModuleList(layer for layer, _ in cases)
    inputs = [torch.randn(shape, requires_grad=True) for _, shape in cases]
    leaves = [*inputs, *(parameter for parameter in layers.parameters() if parameter.requires_grad)]

    def results():
        outputs = [layer(x) for layer, x in zip(layers, inputs, strict=True)]
        gradients = torch.autograd.grad(sum(output.sin().sum() for output in outputs), leaves)
        return [output.detach() for output in outputs], gradients

    with fast(layers):
        assert all("forward" in vars(layer) for layer in layers)
        changed = results()
    return changed, results()


def test_fast_convolutions_compute_what_torchs_do():
    torch.testing.assert_close(*run(plain_and_fast_convolutions).value, rtol=1e-4, atol=2e-4)


class WideLayers(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Linear(256, 300)
        self.first.weight.requires_grad_(False)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(300, 300, bias=bias), nn.ReLU(inplace=True)) for bias in (True, False)
        )

    def forward(self, x):
        x = self.first(x.transpose(0, 1))
        for block in self.blocks:
            x = block(x)
        return x.square().mean(), {}, torch.tensor(1.0)


def train_wide_layers(output, **options):
    fast_layers.is_mkl_slow = lambda: True
    model = WideLayers()
    batches = [{"x": torch.randn(3, 5, 256)} for _ in range(4)]
    optimizer = partial(torch.optim.SGD, lr=1)
    ds_train.train(model, batches, optimizer=optimizer, output_dir=output, max_epoch=1, use_bf16=False, **options)
    return model.state_dict()


@pytest.mark.parametrize("stage", [0, matrix(2), 3])
def test_wide_linear_layers_in_onednn_train_as_torchs_do(tmp_path, stage):
    options = {"deepspeed_config": f"zero{stage}", "activation_checkpointing": True, "ranks": 2}
    ours = run(train_wide_layers, tmp_path / "fast", fast=True, **options)
    assert "wide linear layers in oneDNN" in ours.ok().output
    assert_close(ours.value, run(train_wide_layers, tmp_path / "plain", **options).value, 1e-6)
    assert (ours.value["blocks.1.0.weight"] - WideLayers().blocks[1][0].weight).abs().max() > 1e-4


def dropout_masks():
    layer = nn.Dropout(0.1)

    def mask(seed, *shape):
        torch.manual_seed(seed)
        return layer(torch.ones(shape))

    with fast(layer):
        many = torch.stack([mask(seed, 500) for seed in range(2000)])
        large, again = mask(0, 1501, 999), mask(0, 500)
        return many, large, again, layer.eval()(torch.ones(500))


def test_fast_dropout_draws_independent_masks_that_follow_from_the_seed():
    many, large, again, unused = run(dropout_masks).value
    assert ((large == 0).float().mean(), large.mean()) == pytest.approx((0.1, 1), abs=0.002)
    assert ((many == 0).float().mean(dim=0) - 0.1).abs().max() < 0.03, "some elements are dropped more than others"
    assert (torch.corrcoef(many.T) - torch.eye(500)).abs().max() < 0.13, "some elements are dropped together"
    assert torch.equal(again, many[0]), "a mask depends on what was drawn before"
    assert torch.equal(unused, torch.ones(500))


def test_fast_logs_its_choices_and_gives_the_same_weights_on_any_split(warm, tmp_path, corpus):
    options = (*PLAIN_SGD, "++train_conf.fast=true", "++train_conf.max_epoch=1")
    one = warm.cli(*recipe(corpus, tmp_path / "one", *options, "++train_conf.accum_grad=2", name="branchformer")).ok()
    warm.cli(*recipe(corpus, tmp_path / "two", *options, name="branchformer"), ranks=2).ok()
    assert "fast: fused attention" in one.output
    assert "; channels-last 2-D convolutions" in one.output
    assert_close(tmp_path / "one/model.pt", tmp_path / "two/model.pt", 1e-5)


def in_fp32(*arguments):
    from ds_train.engine import runtime

    runtime.has_fast_bf16 = lambda: False
    command_line(*arguments)


def with_bf16_instructions(*arguments):
    from ds_train.engine import runtime

    runtime.has_fast_bf16 = lambda: True
    command_line(*arguments)


@pytest.mark.parametrize(
    ("setting", "json", "width", "precision"),
    [
        ("fast=true", "{}", 256, "bf16 autocast"),
        ("fast=true", "{}", 32, "fp32"),
        ("use_bf16=false", "{}", 256, "fp32"),
        matrix("fast=null", "{}", 256, "fp32"),
        matrix("fast=true", '{"bf16": {"enabled": false}}', 256, "fp32"),
    ],
)
def test_fast_chooses_bf16_only_for_wide_layers_and_a_silent_recipe(tmp_path, corpus, setting, json, width, precision):
    (tmp_path / "zero.json").write_text(json)
    options = ("++train_conf={fast:true,max_epoch:1}", f"++train_conf.{setting}")
    sizes = (f"++encoder_conf={{output_size:{width},linear_units:{width}}}", f"++predictor_conf.idim={width}")
    arguments = recipe(corpus, tmp_path / "out", *options, *sizes)
    finished = run(with_bf16_instructions, "check", *arguments, "--deepspeed_config", tmp_path / "zero.json").ok()
    assert f", {precision}, accum_grad" in finished.output
    assert ("too narrow" in finished.output) == (width == 32)


class ViewsItsFeatures(nn.Conv2d):
    def __init__(self):
        super().__init__(2, 3, 1)
        self.inner = nn.Conv2d(3, 3, 2)

    def forward(self, x):
        return self.inner(super().forward(x)).view(len(x), -1).square().mean(), {}, len(x)


def train_a_model_that_views(output):
    ds_train.train(ViewsItsFeatures(), [{"x": torch.ones(2, 4, 4)}] * 4, output_dir=output, batch_size=2, max_epoch=1)


def test_by_default_a_callers_own_layers_keep_their_layout(tmp_path):
    assert "fast:" not in run(train_a_model_that_views, tmp_path).ok().output


@pytest.mark.matrix
def test_fast_layers_give_the_same_weights_when_sharded_and_recomputed(tmp_path, corpus):
    """The probe for bf16 is patched, so that every machine takes the same path."""

    def train(name, *overrides):
        options = (*PLAIN_SGD, "++train_conf.fast=true", "++train_conf.max_epoch=1", *overrides)
        return run(in_fp32, *recipe(corpus, tmp_path / name, *options, name="conformer"), ranks=2).ok()

    train("plain")
    lean = train("lean", "++train_conf.activation_checkpointing=true", "--deepspeed_config", toy.zero_json(tmp_path, 3))
    assert "channels-last 2-D convolutions" in lean.output
    assert_close(tmp_path / "lean/model.pt", tmp_path / "plain/model.pt", 1e-5)


@pytest.mark.matrix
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
    torch.manual_seed(0)
    model, inputs = nn.Sequential(nn.Conv1d(4, 8, 3), nn.Linear(30, 5)).bfloat16(), torch.randn(2, 4, 32).bfloat16()

    def results():
        return (output := model(inputs)), torch.autograd.grad(output.sum(), list(model.parameters()))

    with ProductsThroughFp32(torch.bfloat16):
        emulated = results()
    return emulated, results()


def test_emulated_bf16_gives_the_numbers_of_torchs_own_kernels():
    torch.testing.assert_close(*run(products_both_ways).value, rtol=0.02, atol=0.02)
