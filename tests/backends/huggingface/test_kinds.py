"""Each kind of model trains as a plain loop over stock transformers does, at any stage, and through a stop."""

import pytest
import torch

from tests.support import tiny_kinds, toy
from tests.support.marks import matrix
from tests.support.processes import cli, run
from tests.support.runs import assert_close, hook, json_lines, metrics, weights
from tests.support.tiny_kinds import tune
from tests.support.tiny_whisper import PLAIN_SGD, WITHOUT_DECODING

BATCH_SIZE = 4
IN_ORDER = ("++dataset_conf.shuffle=false", "++dataset_conf.batch_sampler=BatchSampler")
AS_THE_PLAIN_LOOP = (*PLAIN_SGD, *IN_ORDER, f"++dataset_conf.batch_size={BATCH_SIZE}", WITHOUT_DECODING)
QUICK = ("wav2vec2", "qwen3-asr")


def plain_loop(kind, folder, corpus, trains_batch_norm=False):
    """Return the validation loss at the start, and the weights after an epoch of two batches a step."""
    model, processor = tiny_kinds.load(kind, folder, **({"target_lang": "eng"} if kind == "mms" else {}))
    for module in model.modules():
        for owner in (module, getattr(module, "config", None)):
            if hasattr(owner, "layerdrop"):
                owner.layerdrop = 0.0
    for name, parameter in model.named_parameters():
        is_adapter = "adapter_layer" in name or "lm_head" in name
        parameter.requires_grad = is_adapter if kind == "mms" else ".feature_extractor." not in name

    def mean_loss(rows):
        batches = [rows[first : first + BATCH_SIZE] for first in range(0, len(rows), BATCH_SIZE)]
        losses = [tiny_kinds.loss(kind, model, processor, batch) for batch in batches]
        return sum(loss * count for loss, count in losses) / sum(count for _, count in losses)

    start = mean_loss(json_lines(corpus / "val.jsonl")).item()
    optimizer = torch.optim.SGD(model.train().parameters(), lr=0.05, momentum=0.9)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm1d):
            module.train(trains_batch_norm)
    rows = json_lines(corpus / "train.jsonl")
    for first in range(0, len(rows), 2 * BATCH_SIZE):
        mean_loss(rows[first : first + 2 * BATCH_SIZE]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return start, model.state_dict()


@pytest.mark.matrix
def test_parakeets_batch_norm_trains_on_request(tmp_path, tiny, corpus):
    options = (*AS_THE_PLAIN_LOOP, "++train_conf.accum_grad=2", "++model_conf.train_batch_norm=true")
    cli(*tune(tiny("parakeet"), corpus, tmp_path, *options)).ok()
    assert_close(tmp_path / "model.pt", run(plain_loop, "parakeet", tiny("parakeet"), corpus, True).value[1], 1e-5)


@pytest.mark.parametrize("kind", [kind if kind in QUICK else matrix(kind) for kind in tiny_kinds.ALL])
def test_it_gives_the_loss_and_the_weights_of_a_plain_loop(tmp_path, tiny, corpus, kind):
    start, expected = run(plain_loop, kind, tiny(kind), corpus).value
    tolerance = 1e-4 if kind == "nano" else 1e-5  # its features come from two filterbanks, which round differently
    for ranks, stage in ((1, 0), (2, 3)):
        output = tmp_path / str(stage)
        command = tune(tiny(kind), corpus, output, *AS_THE_PLAIN_LOOP, f"++train_conf.accum_grad={2 // ranks}")
        cli("--deepspeed_config", toy.zero_json(tmp_path, stage), *command, ranks=ranks).ok()
        assert metrics(output, "val")[0]["loss"] == pytest.approx(start, rel=1e-5)
        assert_close(output / "model.pt", expected, tolerance)
    assert_close(run(tiny_kinds.state_dict, kind, output).value, output / "model.pt")


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("kind", "stage", "option"),
    [
        ("wav2vec2", 1, "++model_conf.train_convolutions=true"),
        ("wav2vec2", 2, "++model_conf.layerdrop=0.3"),
        ("hubert", 3, "++train_conf.activation_checkpointing=true"),
        ("wavlm", 3, "++lora_only=true"),
        ("w2v-bert", 3, "++lora_only=true"),
        ("nano", 3, "++lora_only=true"),
    ],
)
def test_with_dropout_and_masks_two_ranks_give_one_ranks_weights(tmp_path, tiny, corpus, kind, stage, option):
    model, options = tiny(kind, noisy=True), (*PLAIN_SGD, WITHOUT_DECODING, option, "++dataset_conf.batch_size=7")
    options += ("++model_conf.attention_dropout=0.1",)
    cli(*tune(model, corpus, tmp_path / "one", *options, "++train_conf.accum_grad=2")).ok()
    zero = toy.zero_json(tmp_path, stage)
    cli("--deepspeed_config", zero, *tune(model, corpus, tmp_path / "two", *options), ranks=2).ok()
    tuned = weights(tmp_path / "one/model.pt")
    assert_close(tmp_path / "two/model.pt", tuned, 1e-5)
    assert all(tensor.any() for name, tensor in tuned.items() if "lora_B" in name), "an adapter has not been trained"


def test_dropped_layers_are_refused_at_stage_3(tmp_path, tiny, corpus):
    command = tune(tiny("wav2vec2"), corpus, tmp_path / "out", "++model_conf.layerdrop=0.1")
    cli("--deepspeed_config", toy.zero_json(tmp_path, 3), *command).refused("layerdrop=0.1", "Use stage 2")


@pytest.mark.parametrize("kind", ["wav2vec2", matrix("parakeet"), matrix("nano")])
def test_a_stopped_run_resumes_exactly(tmp_path, tiny, corpus, kind):
    model = tiny(kind, noisy=True)
    options = (WITHOUT_DECODING, "++train_conf.max_epoch=2", "++dataset_conf.batch_size=8", "++optim_conf.lr=0.001")
    options += (f"++dataset_conf.noise.source={corpus / 'val.jsonl'}", "++model_conf.attention_dropout=0.1")
    cli(*tune(model, corpus, tmp_path / "whole", *options)).ok()
    assert cli(*tune(model, corpus, tmp_path / "cut", *options, hook("SignalAt", step=7))).statuses == [143]
    cli(*tune(model, corpus, tmp_path / "cut", *options)).ok()
    for name in ("model.pt", "model.pt.avg2"):
        assert_close(tmp_path / "cut" / name, tmp_path / "whole" / name)


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("kind", "encoder"), [("moonshine", "model.encoder."), ("qwen3-asr", "model.audio_tower."), ("hubert", "hubert.")]
)
def test_the_encoder_is_frozen_by_that_name(tmp_path, tiny, corpus, kind, encoder):
    cli(*tune(tiny(kind), corpus, tmp_path, WITHOUT_DECODING, "++freeze_param=encoder")).ok()
    start = run(tiny_kinds.state_dict, kind, tiny(kind)).value
    still = {name for name, tensor in weights(tmp_path / "model.pt").items() if torch.equal(tensor, start[name])}
    assert still == {name for name in start if name.startswith(encoder)}


@pytest.mark.matrix
@pytest.mark.parametrize("kind", ["wav2vec2", "wavlm", "parakeet", "moonshine", "qwen3-asr"])
def test_it_trains_and_decodes_on_a_device_as_on_the_cpu(tmp_path, device, tiny, corpus, kind):
    options = (*PLAIN_SGD, "++enable_tf32=false", "++train_conf.max_steps=2", "++train_conf.decode_max_utterances=1")
    for name, place, in_bf16 in (("cpu", "cpu", False), ("device", device.name, False), ("bf16", device.name, True)):
        cli(*tune(tiny(kind), corpus, tmp_path / name, *options, f"++train_conf.use_bf16={in_bf16}"), device=place).ok()
    assert_close(tmp_path / "device/model.pt", tmp_path / "cpu/model.pt", max(device.tolerance, 1e-5))
    losses = [metrics(tmp_path / name, "val")[-1]["loss"] for name in ("bf16", "cpu")]
    assert losses[0] == pytest.approx(losses[1], rel=0.03)
