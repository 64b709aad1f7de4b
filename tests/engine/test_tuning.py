import pytest
import torch
from torch import nn

from tests.support import toy
from tests.support.processes import cli, command_line, run
from tests.support.runs import PLAIN_SGD, assert_close, metrics, recipe


def fast(layers):
    from ds_train.config.settings import TrainSettings
    from ds_train.config.zero import EngineConfig
    from ds_train.engine.tuning import tuned

    torch.backends.cpu.get_cpu_capability = lambda: "AVX2"  # so that every machine tests every layer
    return tuned(layers, EngineConfig(), TrainSettings(fast=True))


def plain_and_fast_convolutions():
    torch.manual_seed(0)
    cases = [
        (nn.Conv2d(2, 4, 3, 2), (3, 2, 11, 9)),
        (nn.Conv2d(16, 5, (3, 2), (2, 3)), (2, 16, 301, 40)),  # more patches than are taken at once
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


def attention_both_ways():
    from funasr.models.sanm.attention import MultiHeadedAttentionCrossAtt, MultiHeadedAttentionSANM
    from funasr.models.transformer.attention import RelPositionMultiHeadedAttention

    from ds_train.funasr_compat.attention import use_additive_masks

    torch.manual_seed(0)
    x = torch.randn(3, 6, 8, requires_grad=True)
    padding = (torch.arange(6) < torch.tensor([6, 2, 4])[:, None])[:, None]
    sanm, cross = MultiHeadedAttentionSANM(2, 8, 8, 0.1, 3), MultiHeadedAttentionCrossAtt(2, 8, 0.1)
    relative, positions = RelPositionMultiHeadedAttention(2, 8, 0.1), torch.randn(1, 11, 8)
    layers = nn.ModuleList([sanm, cross, relative])

    def results():
        torch.manual_seed(1)
        outputs = [
            sanm(x, padding.float()),
            sanm(x, padding.float(), mask_att_chunk_encoder=torch.ones(6, 6).tril()),
            cross(x[:, :2], x, padding),
            *cross(x, x, padding, ret_attn=True),
            relative(x, x, x, positions, padding & torch.ones(6, 6, dtype=torch.bool).tril()),
            relative(x, x, x, positions, padding & padding.mT),  # padded queries see nothing
            relative(x, x, x, positions, None),
        ]
        gradients = torch.autograd.grad(sum(output.sin().sum() for output in outputs), [x, *layers.parameters()])
        return [output.detach() for output in outputs], gradients

    theirs = results()
    use_additive_masks(layers)
    assert all("forward_attention" in vars(layer) for layer in layers)
    return results(), theirs


def test_additive_masks_give_funasrs_attention():
    torch.testing.assert_close(*run(attention_both_ways).value)


def test_fast_logs_its_choices_and_keeps_one_answer_on_any_split(tmp_path, corpus):
    options = (*PLAIN_SGD, "++train_conf.fast=true", "++train_conf.max_epoch=1")
    one = cli(*recipe(corpus, tmp_path / "one", *options, "++train_conf.accum_grad=2", name="branchformer")).ok()
    cli(*recipe(corpus, tmp_path / "two", *options, name="branchformer"), ranks=2).ok()
    assert "fast: channels-last convolutions" in one.output
    assert "fast: additive attention masks" in one.output
    assert_close(tmp_path / "one/model.pt", tmp_path / "two/model.pt", 1e-5)


def on_avx2(*arguments):
    from ds_train.engine import runtime

    torch.backends.cpu.get_cpu_capability, runtime.has_fast_bf16 = lambda: "AVX2", lambda: False
    command_line(*arguments)


def test_fast_layers_give_the_same_weights_when_sharded_and_recomputed(tmp_path, corpus):
    """The probes of the hardware are patched, so that every machine takes the same path."""

    def train(name, *overrides):
        options = (*PLAIN_SGD, "++train_conf.fast=true", "++train_conf.max_epoch=1", *overrides)
        return run(on_avx2, *recipe(corpus, tmp_path / name, *options, name="conformer"), ranks=2).ok()

    train("plain")
    lean = train("lean", "++train_conf.activation_checkpointing=true", "--deepspeed_config", toy.zero_json(tmp_path, 3))
    assert "convolution gradients as matrix products" in lean.output
    assert_close(tmp_path / "lean/model.pt", tmp_path / "plain/model.pt", 1e-5)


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
