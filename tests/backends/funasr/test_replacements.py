"""Our forms of FunASR's functions, beside FunASR's own."""

import json
import pkgutil

import pytest
import torch
from torch import nn

from ds_train.model.passes import applied
from tests.backends.funasr.test_families import FAMILIES, family_recipe, make_cif_steady
from tests.support.processes import run

CPU = torch.device("cpu")
QUICK = ("conformer", "paraformer", "sensevoice")
EACH_FAMILY = [
    pytest.param(*each.values, marks=[*each.marks, *([] if each.values[0] in QUICK else [pytest.mark.matrix])])
    for each in FAMILIES
]


def job_for(corpus, name, *overrides):
    from ds_train.config.recipe import load_recipe
    from ds_train.startup.from_recipe import job_from_recipe
    from ds_train.startup.job import plan_batches
    from ds_train.startup.process import start_process

    _, folder, _, _, *settings = family_recipe(corpus, "out", name, *overrides)
    start_process(keep_freed_memory=False)
    return plan_batches(job_from_recipe(load_recipe(str(folder), name, settings), None)[0])


def outcomes(job, passes):
    """For each batch of an epoch: what the model returns, its gradients, and the next random number."""
    found = []
    model = job.model.train()
    with applied(model, passes, CPU):
        for number, step in enumerate(job.loaders.training.steps(1)):
            model.zero_grad()
            torch.manual_seed(number)
            loss, stats, weight = model(**step.batches[0].inputs)
            loss.backward()
            gradients = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
            stats = {name: value for name, value in stats.items() if value is not None and "time" not in name}
            found.append((loss.detach(), stats, weight, gradients, torch.rand(())))
    return found


def stock_and_exact(corpus, name, *overrides):
    from ds_train.backends.funasr import replacements

    job = job_for(corpus, name, *overrides)
    if not name.startswith("llm_asr"):  # its stand-in encoder has no dropout, and none of FunASR's layers
        assert any(isinstance(layer, nn.Dropout) and layer.p for layer in job.model.modules()) or "fsmn" in name
        with applied(job.model, replacements.EXACT, CPU):
            assert any({"forward", "forward_attention"} & set(vars(layer)) for layer in job.model.modules())
    return outcomes(job, []), outcomes(job, replacements.EXACT)


def assert_same_bits(stock, ours):
    assert len(stock) > 1
    torch.testing.assert_close(ours, stock, rtol=0, atol=0)


@pytest.mark.parametrize("name", EACH_FAMILY)
def test_each_family_gives_funasrs_bits_with_dropout_on(families, name):
    assert_same_bits(*run(stock_and_exact, families, name).value)


def stock_and_default(corpus, name):
    make_cif_steady()
    job = job_for(corpus, name)
    for layer in job.model.modules():
        if isinstance(layer, nn.Dropout):
            layer.p = 0.1  # the recipes have none in attention
    return outcomes(job, []), outcomes(job, [*job.fast_passes, *job.passes])


@pytest.mark.parametrize("name", EACH_FAMILY)
def test_the_default_layers_change_only_rounding_with_dropout_on(families, name):
    stock, ours = run(stock_and_default, families, name).value
    assert len(stock) > 1
    torch.testing.assert_close(ours, stock, rtol=1e-3, atol=1e-4)


@pytest.mark.matrix
@pytest.mark.parametrize(
    "overrides",
    [
        ("++model_conf={length_normalized_loss:true,ctc_weight:0.3,predictor_bias:0}",),
        ("++model_conf.share_embedding=true", "++normalize=UtteranceMVN", "++normalize_conf={norm_vars:true}"),
        ("++specaug=SpecAug", "++specaug_conf={apply_time_warp:true,time_warp_window:2,time_mask_width_range:[0,99]}"),
    ],
)
def test_paraformers_options_give_funasrs_bits(families, overrides):
    assert_same_bits(*run(stock_and_exact, families, "paraformer_aishell", *overrides).value)


def both_ways(model, compute, kind="EXACT"):
    from ds_train.backends.funasr import replacements

    torch.manual_seed(0)
    stock = compute()
    with applied(model, getattr(replacements, kind), CPU):
        torch.manual_seed(0)
        return stock, compute()


def with_gradients(outputs, leaves):
    gradients = torch.autograd.grad(sum(output.sin().sum() for output in outputs), leaves)
    return [output.detach() for output in outputs], gradients


def integrate_and_fire():
    from funasr.models.paraformer import cif_predictor

    from ds_train.backends.funasr.cif import allow_utterances_that_never_fire

    allow_utterances_that_never_fire()
    mended = cif_predictor.cif_v1

    def compute():
        results = []
        for _ in range(100):
            batch, length, width = (int(torch.randint(1, most, ())) for most in (5, 40, 600))
            hidden = torch.randn(batch, length, width, requires_grad=True)
            scales = torch.tensor([0.0, 0.02, 0.5, 1.0, 2.5])[torch.randint(5, (batch, 1))]  # some never fire
            alphas = (scales * torch.rand(batch, length)).index_fill(0, torch.tensor(0), 1.1).requires_grad_()
            results.append(with_gradients(cif_predictor.cif_v1(hidden, alphas, 1.0), [hidden, alphas]))
        return results, cif_predictor.cif_v1 is mended

    return both_ways(nn.Identity(), compute)


def test_integrate_and_fire_gives_funasrs_bits_for_any_weights():
    (stock, was_stock), (ours, is_still_stock) = run(integrate_and_fire).value
    assert (was_stock, is_still_stock) == (True, False)
    assert_same_bits(stock, ours)


def ctc_with_a_text_that_is_too_long():
    from funasr.models.ctc.ctc import CTC

    ctc = CTC(9, 4)
    hidden = torch.randn(3, 6, 4, requires_grad=True)
    text = torch.tensor([[1, 2, 3, 4], [5, 6, 7, 8], [2, 2, -1, -1]])

    def compute():
        losses = [ctc(hidden, torch.tensor([6, frames, 5]), text, torch.tensor([4, 4, 2])) for frames in (6, 3)]
        return with_gradients(losses, [hidden])

    return both_ways(ctc, compute)


def test_ctc_leaves_out_what_cannot_be_aligned_as_funasrs_does():
    stock, ours = run(ctc_with_a_text_that_is_too_long).value
    assert all(loss.isfinite() for loss in ours[0])
    assert_same_bits(stock, ours)


def positions_and_targets():
    from funasr.models.paraformer import model
    from funasr.models.transformer.embedding import SinusoidalPositionEncoder

    encoder = SinusoidalPositionEncoder()
    texts = [[[4, 5, -1, -1], [-1, -1, -1, -1]], [[4, 5, 6]], [[4, -1, 6], [7, 8, -1]]]

    def compute():
        positions = [encoder(torch.zeros(2, length, 560)) for length in (1, 7, 64, 333, 5, 2049)]
        return positions, [model.add_sos_eos(torch.tensor(text), 1, 2, -1) for text in texts]

    return both_ways(encoder, compute)


def test_position_tables_and_decoder_targets_are_funasrs():
    assert_same_bits(*run(positions_and_targets).value)


def attentions(kind):
    from funasr.models.sanm import attention as sanm
    from funasr.models.transformer import attention as transformer

    x = torch.randn(3, 6, 8, requires_grad=True)
    padding = (torch.arange(6) < torch.tensor([6, 2, 4])[:, None])[:, None]
    causal = torch.ones(6, 6, dtype=torch.bool).tril()
    rate = 1e-12  # it drops nothing, and takes the path that dropout does
    own = sanm.MultiHeadedAttentionSANM(2, 8, 8, rate, 3)
    lopsided = sanm.MultiHeadedAttentionSANM(2, 8, 8, rate, 5, sanm_shfit=1)
    memory = sanm.MultiHeadedAttentionSANMDecoder(8, rate, 3)
    cross = sanm.MultiHeadedAttentionCrossAtt(2, 8, rate)
    plain = transformer.MultiHeadedAttention(2, 8, rate)
    relative = transformer.RelPositionMultiHeadedAttention(2, 8, rate)
    legacy = transformer.LegacyRelPositionMultiHeadedAttention(2, 8, rate)
    layers = nn.ModuleList([own, lopsided, memory, cross, plain, relative, legacy])
    positions = torch.randn(1, 11, 8)

    def outputs():
        changing = padding.clone()
        yield plain(x, x, x, changing)
        yield plain(x, x, x, changing.fill_(True))
        for mask in (padding.float(), None):
            yield from (own(x, mask), lopsided(x, mask), memory(x, mask)[0], cross(x[:, :2], x, mask))
        yield own(x, padding.float(), mask_att_chunk_encoder=causal)
        yield from cross(x, x, padding, ret_attn=True)
        for mask in (padding & causal, padding & padding.mT, None):  # in the second, padded queries see nothing
            yield from (plain(x, x, x, mask), relative(x, x, x, positions, mask))
            yield legacy(x, x, x, positions[:, :6], mask)

    def compute():
        results = []
        for is_training in (True, False):
            layers.train(is_training)
            results.append(with_gradients(list(outputs()), [x, *layers.parameters()]))
        return results, sum("forward" in vars(layer) or "forward_attention" in vars(layer) for layer in layers)

    return both_ways(layers, compute, kind)


@pytest.mark.parametrize(("kind", "count", "tolerance"), [("EXACT", 6, 0), ("FAST", 7, 3e-5)])
def test_attention_is_funasrs_under_any_mask(kind, count, tolerance):
    (stock, _), (ours, replaced) = run(attentions, kind).value
    assert replaced == count
    torch.testing.assert_close(ours, stock, rtol=tolerance, atol=tolerance)


def label_smoothing():
    from funasr.losses.label_smoothing_loss import LabelSmoothingLoss

    layers = nn.ModuleList(LabelSmoothingLoss(7, -1, rate, by_token) for rate in (0, 0.1, 0.5) for by_token in (0, 1))
    logits = torch.randn(2, 3, 7, requires_grad=True)
    text = torch.tensor([[0, 6, 2], [3, -1, -1]])

    def compute():
        return [with_gradients([layer(logits, text)], [logits]) for layer in layers], "forward" in vars(layers[2])

    return both_ways(layers, compute, "FAST")


def test_label_smoothing_without_a_dense_target_is_funasrs():
    (stock, _), (ours, is_replaced) = run(label_smoothing).value
    assert is_replaced
    torch.testing.assert_close(ours, stock)


def digests_of_the_installed_sources():
    from ds_train.backends.funasr.replacements import guard

    installed = {name: guard.digest(pkgutil.resolve_name(name).__code__) for name in guard.TESTED_SOURCES}
    return installed, guard.TESTED_SOURCES


def test_the_installed_funasr_is_the_tested_one():
    """After an upgrade: read what has changed, put this in tested_sources.json, and run this file's other tests."""
    installed, tested = run(digests_of_the_installed_sources).value
    assert installed == tested, json.dumps(installed, indent=2)


def replaced_after_changes():
    from funasr.losses.label_smoothing_loss import LabelSmoothingLoss
    from funasr.models.paraformer import model
    from funasr.models.sanm.attention import MultiHeadedAttentionCrossAtt

    from ds_train.backends.funasr import replacements
    from ds_train.backends.funasr.replacements import guard

    class Inherits(MultiHeadedAttentionCrossAtt):
        pass

    class Overrides(MultiHeadedAttentionCrossAtt):
        def forward_attention(self, value, scores, mask, ret_attn=False):
            return value

    layers = {"inherits": Inherits(1, 2, 0), "overrides": Overrides(1, 2, 0), "other": LabelSmoothingLoss(7, -1, 0.1)}
    guard.TESTED_SOURCES["funasr.losses.label_smoothing_loss:LabelSmoothingLoss.forward"] = "of another release"
    model.th_accuracy = lambda *args, **kwargs: 1.0
    helpers = {name: getattr(model, name) for name in ("th_accuracy", "add_sos_eos")}
    with applied(nn.ModuleDict(layers), [*replacements.FAST, *replacements.EXACT], CPU):
        replaced = [name for name, layer in layers.items() if {"forward", "forward_attention"} & set(vars(layer))]
        replaced += [name for name, helper in helpers.items() if getattr(model, name) is not helper]
    assert all(getattr(model, name) is helper for name, helper in helpers.items())
    return replaced


def test_an_override_and_a_source_that_was_not_tested_run_as_they_are():
    assert run(replaced_after_changes).value == ["inherits", "add_sos_eos"]


def encoder_outputs_that_need_gradients(corpus):
    from ds_train.model.recompute import RECOMPUTE

    job = job_for(corpus, "fun_asr_nano")
    encoder = job.model.audio_encoder
    assert not any(parameter.requires_grad for parameter in encoder.parameters())
    has_graph = []
    for layer in encoder.modules():
        if isinstance(layer, nn.Linear | nn.LayerNorm):
            layer.register_forward_hook(lambda layer, inputs, output: has_graph.append(output.requires_grad))
    outcomes(job, [*job.fast_passes, *job.passes, RECOMPUTE])
    return has_graph


@pytest.mark.matrix
def test_nanos_frozen_encoder_builds_no_graph(families):
    assert set(run(encoder_outputs_that_need_gradients, families).value) == {False}
