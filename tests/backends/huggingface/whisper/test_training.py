"""Whisper trains as a plain loop over stock transformers does, at any stage, and through a stop."""

import json
import shutil

import pytest
import torch
import yaml

from tests.support import tiny_whisper, toy
from tests.support.marks import matrix
from tests.support.processes import cli, run
from tests.support.runs import assert_close, hook, json_lines, ledger, metrics, weights, write_lines
from tests.support.tiny_whisper import PLAIN_SGD, WITHOUT_DECODING, tune

IN_ORDER = "++dataset_conf.shuffle=false"


def plain_loop(folder, manifest, per_step, make_optimizer, make_scheduler=None):
    model, processor = tiny_whisper.load(folder)
    model.model.encoder.embed_positions.requires_grad_(False)  # a table of sines
    optimizer = make_optimizer([parameter for parameter in model.parameters() if parameter.requires_grad])
    scheduler = make_scheduler and make_scheduler(optimizer)
    rows = json_lines(manifest)
    for first in range(0, len(rows), per_step):
        model(**tiny_whisper.batch(processor, rows[first : first + per_step])).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if scheduler:
            scheduler.step()
    return model.state_dict()


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.05, momentum=0.9)


@pytest.fixture(scope="module")
def by_a_plain_loop(whisper, corpus):
    return run(plain_loop, whisper, corpus / "train.jsonl", 16, sgd).value


@pytest.mark.parametrize(("ranks", "stage"), [(1, 0), (2, 3), matrix(2, 0), matrix(2, 1), matrix(2, 2)])
def test_it_gives_the_weights_of_a_plain_loop(tmp_path, whisper, corpus, by_a_plain_loop, ranks, stage):
    options = (*PLAIN_SGD, IN_ORDER, f"++train_conf.accum_grad={2 // ranks}", "++train_conf.decode_max_utterances=3")
    zero = toy.zero_json(tmp_path, stage)
    cli("--deepspeed_config", zero, *tune(whisper, corpus, tmp_path / "out", *options), ranks=ranks).ok()
    assert_close(tmp_path / "out/model.pt", by_a_plain_loop, 1e-6)
    assert_close(run(tiny_whisper.state_dict, tmp_path / "out").value, tmp_path / "out/model.pt")


def with_the_defaults(folder, manifest, rate):
    from transformers import get_linear_schedule_with_warmup

    def adamw(parameters):
        return torch.optim.AdamW(parameters, lr=rate, weight_decay=0)

    return plain_loop(folder, manifest, 8, adamw, lambda optimizer: get_linear_schedule_with_warmup(optimizer, 1, 5))


def test_its_defaults_are_adamw_with_a_linear_decay_ranked_by_wer(tmp_path, whisper, corpus):
    output = cli(*tune(whisper, corpus, tmp_path, IN_ORDER)).ok().output
    rate = yaml.safe_load((tmp_path / "config.yaml").read_text())["optim_conf"]["lr"]
    assert 1e-5 <= rate <= 1e-4
    assert_close(tmp_path / "model.pt", run(with_the_defaults, whisper, corpus / "train.jsonl", rate).value, rate / 20)
    assert ledger(tmp_path)["ranked_by"] == "wer"
    assert [row["step"] for row in metrics(tmp_path, "val")] == [0, 5]
    assert "not a setting" not in output


@pytest.mark.parametrize("lora", [False, matrix(True)])
def test_a_stopped_run_resumes_exactly(tmp_path, whisper, corpus, lora):
    options = (WITHOUT_DECODING, "++train_conf.max_epoch=2", "++optim_conf.lr=0.001", f"++lora_only={lora}")
    cli(*tune(whisper, corpus, tmp_path / "whole", *options)).ok()
    assert cli(*tune(whisper, corpus, tmp_path / "cut", *options, hook("SignalAt", step=7))).statuses == [143]
    cli(*tune(whisper, corpus, tmp_path / "cut", *options)).ok()
    for name in ("model.pt", "model.pt.avg2"):
        assert_close(tmp_path / "cut" / name, tmp_path / "whole" / name)


def start_loss(model, corpus, folder, rows, *overrides, **options):
    manifest = write_lines(folder / "rows.jsonl", rows)
    sets = {"train": manifest, "val": manifest}
    finished = cli(*tune(model, corpus, folder / "out", WITHOUT_DECODING, *overrides, **sets, **options)).ok()
    return metrics(folder / "out", "val")[0]["loss"], finished.output


def test_a_lines_own_language_wins(tmp_path, whisper, corpus):
    rows = json_lines(corpus / "val.jsonl")[:5]
    as_written = [{"language": "Chinese"}, {"locale": "en-US"}, {"text_language": "<|zh|>"}, {"lang": "EN"}, {}]
    meant = ["zh", "en", "zh", "en", "de"]
    written_rows = [row | fields for row, fields in zip(rows, as_written, strict=True)]
    actual, _ = start_loss(whisper, corpus, tmp_path, written_rows, language="German")
    meant_rows = [row | {"language": language} for row, language in zip(rows, meant, strict=True)]
    assert actual == pytest.approx(run(tiny_whisper.loss, whisper, meant_rows).value, rel=1e-6)
    assert actual != pytest.approx(run(tiny_whisper.loss, whisper, rows).value, rel=1e-4)


def loss_in_the_languages_heard(folder, rows):
    model, processor = tiny_whisper.load(folder)
    heard = model.detect_language(tiny_whisper.features(processor, rows).input_features)
    tags = processor.tokenizer.convert_ids_to_tokens(heard.tolist())
    return tiny_whisper.loss(folder, [{"language": tag[2:-2]} | row for row, tag in zip(rows, tags, strict=True)])


def test_a_line_without_a_language_gets_the_one_that_the_model_hears(tmp_path, whisper, corpus):
    rows = json_lines(corpus / "val.jsonl")[:6]
    for row, language in zip(rows, ("en", "zh", "de"), strict=False):
        row["language"] = language
    actual, output = start_loss(whisper, corpus, tmp_path, rows, language="null")
    assert actual == pytest.approx(run(loss_in_the_languages_heard, whisper, rows).value, rel=1e-6)
    assert "3 utterances name no language" in output


@pytest.mark.matrix
def test_an_english_model_has_no_language_and_no_task_in_its_prompt(tmp_path, corpus):
    model = run(tiny_whisper.write, tmp_path / "english", multilingual=False).value
    rows = json_lines(corpus / "val.jsonl")
    actual, _ = start_loss(model, corpus, tmp_path, rows, "++train_conf.decode=true", language="null")
    assert actual == pytest.approx(run(tiny_whisper.loss, model, rows, prompt="<|notimestamps|>").value, rel=1e-6)
    cli(*tune(model, corpus, tmp_path / "german", language="de")).refused("language=de", "only English")


@pytest.mark.matrix
def test_translation_has_its_own_prompt(tmp_path, whisper, corpus):
    rows = json_lines(corpus / "val.jsonl")
    actual, _ = start_loss(whisper, corpus, tmp_path, rows, "++task=translate")
    expected = run(tiny_whisper.loss, whisper, rows, prompt="<|en|><|translate|><|notimestamps|>").value
    assert actual == pytest.approx(expected, rel=1e-6)


@pytest.mark.matrix
@pytest.mark.parametrize(
    "option",
    ["++language=null", "++lora_only=true", "++train_conf.activation_checkpointing=true", "++train_conf.fast=true"],
)
def test_two_ranks_at_stage_3_give_one_ranks_weights(tmp_path, whisper, corpus, option):
    options = (*PLAIN_SGD, option, "++train_conf.use_bf16=false", "++train_conf.decode_max_utterances=3")
    cli(*tune(whisper, corpus, tmp_path / "one", *options, "++train_conf.accum_grad=2")).ok()
    zero = toy.zero_json(tmp_path, 3)
    cli("--deepspeed_config", zero, *tune(whisper, corpus, tmp_path / "two", *options), ranks=2).ok()
    assert_close(tmp_path / "two/model.pt", tmp_path / "one/model.pt", 1e-6)
    assert metrics(tmp_path / "two", "val")[-1]["cer"] == metrics(tmp_path / "one", "val")[-1]["cer"]


@pytest.fixture(scope="module")
def fp32_loss(tmp_path_factory, whisper, corpus):
    """The validation loss after one epoch on two ranks."""
    output = tmp_path_factory.mktemp("fp32")
    cli(*tune(whisper, corpus, output, *PLAIN_SGD), ranks=2).ok()
    return metrics(output, "val")[-1]["loss"]


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("stage", "sections"),
    [(0, {"torch_autocast": {"enabled": True}}), (2, {"bf16": {"enabled": True}}), (3, {"bf16": {"enabled": True}})],
)
def test_bf16_stays_near_fp32(tmp_path, whisper, corpus, fp32_loss, stage, sections):
    zero = toy.zero_json(tmp_path, stage, **sections)
    cli("--deepspeed_config", zero, *tune(whisper, corpus, tmp_path / "half", *PLAIN_SGD), ranks=2).ok()
    start, half = (row["loss"] for row in metrics(tmp_path / "half", "val"))
    assert half == pytest.approx(fp32_loss, rel=0.02)
    assert half < 0.9 * start


@pytest.mark.matrix
def test_a_model_that_was_saved_without_its_generation_config_still_decodes(tmp_path, whisper, corpus):
    old = shutil.copytree(whisper, tmp_path / "old", ignore=shutil.ignore_patterns("generation_config.json"))
    scores = [json.loads(evaluate(model, corpus, tmp_path))["cer"] for model in (old, whisper)]
    assert scores[0] == scores[1]


def evaluate(model, corpus, folder):
    options = ("--json", "--language=en", "--hypotheses", folder / "heard.jsonl")
    return cli("evaluate", model, corpus / "val.jsonl", *options).ok().output.splitlines()[-1]


def test_modules_are_frozen_and_grouped_by_their_short_names(tmp_path, whisper, corpus):
    options = (WITHOUT_DECODING, "++freeze_param=encoder", "++optim_groups=[{match:decoder.layers.0,lr:0}]")
    cli(*tune(whisper, corpus, tmp_path, *options)).ok()
    start = run(tiny_whisper.state_dict, whisper).value
    still = {name for name, tensor in weights(tmp_path / "model.pt").items() if torch.equal(tensor, start[name])}
    assert still == {name for name in start if name.startswith(("model.encoder.", "model.decoder.layers.0."))}


@pytest.mark.matrix
@pytest.mark.parametrize(("stage", "language"), [(0, "en"), (3, "null")])
def test_it_trains_and_decodes_on_a_device_as_on_the_cpu(tmp_path, device, whisper, corpus, stage, language):
    zero = ("--deepspeed_config", toy.zero_json(tmp_path, stage))
    for name, kind in (("cpu", "cpu"), ("device", device.name)):
        in_fp32 = ("++enable_tf32=false", "++train_conf.use_bf16=false")
        arguments = tune(whisper, corpus, tmp_path / name, *PLAIN_SGD, *in_fp32, language=language)
        cli(*zero, *arguments, device=kind, ranks=device.ranks).ok()
    assert_close(tmp_path / "device/model.pt", tmp_path / "cpu/model.pt", device.tolerance)
    if device.is_simulated:
        assert metrics(tmp_path / "device", "val")[-1]["cer"] == metrics(tmp_path / "cpu", "val")[-1]["cer"]


def test_cer_ranks_text_without_spaces_and_config_yaml_says_so(tmp_path, whisper, corpus):
    rows = [row | {"target": "今天天气很好"} for row in json_lines(corpus / "train.jsonl")[:2]]
    valid = write_lines(tmp_path / "valid.jsonl", rows)
    output = tmp_path / "out"
    cli(*tune(whisper, corpus, output, f"++valid_data_set_list={valid}", "++train_conf.max_steps=1")).ok()
    stored = yaml.safe_load((output / "config.yaml").read_text())
    assert ledger(output)["ranked_by"] == stored["train_conf"]["avg_keep_nbest_models_type"] == "cer"
    assert list(stored)[-1] == "init_param"  # which marks the file as complete
