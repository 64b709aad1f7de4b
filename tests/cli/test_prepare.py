"""`ds-train prepare` with real models: from a folder of recordings to a corpus that trains."""

import json
import shutil
import signal
from argparse import Namespace

import numpy as np
import pytest
import soundfile
import torch

from ds_train.cli import models
from ds_train.speech.scoring.decoding import Hints
from tests.support import tiny_whisper
from tests.support.processes import cli, command_line, run
from tests.support.runs import LEARNS, json_lines, recipe, snapshot, write_lines

pytestmark = pytest.mark.learns

OUTPUTS = ("clean.jsonl", "rejected.jsonl", "review.html")


@pytest.fixture(scope="module")
def model(tmp_path_factory, vowels):
    output = tmp_path_factory.mktemp("model")
    cli(*recipe(vowels, output, *LEARNS, "++train_conf.max_epoch=16", name="transformer")).ok()
    return output


@pytest.fixture(scope="module")
def rows(vowels):
    return [row for row in json_lines(vowels / "test.jsonl") if len(row["target"]) > 3]


def join(rows, path):
    """Write the clips as one recording. Return each one's text and middle."""
    parts, middles = [], []
    for row in rows:
        samples, rate = soundfile.read(row["source"])
        middles.append((row["target"], (sum(map(len, parts)) + len(samples) / 2) / rate))
        parts += [samples, np.random.default_rng(0).normal(0, samples[:1000].std(), rate)]
    soundfile.write(path, np.concatenate(parts), rate)
    return middles


@pytest.fixture(scope="module")
def raw(tmp_path_factory, rows):
    """A long recording with a transcript, one without, labelled clips of which one is wrong, and a broken file."""
    folder = tmp_path_factory.mktemp("raw")
    middles = {"talk": join(rows[:30], folder / "talk.flac"), "untold": join(rows[30:40], folder / "untold.wav")}
    (folder / "talk.txt").write_text("\n".join(["9078609", *(f"{row['target']}。" for row in rows[:30])]), "utf-8")
    for number, row in enumerate(rows[40:60]):
        shutil.copy(row["source"], folder / f"clip{number}.wav")
        (folder / f"clip{number}.lab").write_text("60789" if number == 3 else row["target"])
    (folder / "untold_transcript.txt").write_text("1")
    (folder / "broken.mp3").write_bytes(b"no audio")
    return folder, middles


@pytest.fixture(scope="module")
def prepared(tmp_path_factory, model, raw):
    folder = tmp_path_factory.mktemp("prepared")
    before = snapshot(raw[0])
    printed = cli("prepare", model, raw[0], folder, "--batch-size=4").ok().output
    assert snapshot(raw[0]) == before
    return folder, printed


def test_each_kind_of_item_gets_what_it_needs(prepared, raw):
    folder, printed = prepared
    clean = json_lines(folder / "clean.jsonl")
    for name, middles in raw[1].items():
        spans = [row for row in clean if row["key"].startswith(name)]
        said = ["".join(text for text, time in middles if row["start"] < time < row["end"]) for row in spans]
        texts = [row["target"].replace("。", "").replace(" ", "") for row in spans]
        exact = sum(len(text) for text, truth in zip(texts, said, strict=True) if text == truth)
        assert exact >= 0.7 * sum(len(text) for text, _ in middles)
    assert sum(row["key"].startswith("clip") for row in clean) >= 18

    rejected = {row["key"]: row for row in json_lines(folder / "rejected.jsonl")}
    assert rejected["talk_0001"]["target"] == "9078609"
    assert rejected["clip3"]["reason"] == "the text is not what is said"
    assert "broken.mp3" in rejected["broken"]["reason"]
    assert f"warning: {rejected['broken']['reason']}" in printed
    assert "1 text file will not be used, such as" in printed
    assert {path.name for path in folder.iterdir()} == {*OUTPUTS, ".hypotheses.jsonl"}


def test_the_result_trains_as_it_is_and_the_raw_recording_names_the_command(tmp_path, vowels, prepared, raw):
    options = ("++train_conf.max_steps=1", "++valid_data_set_list=auto")
    cli(*recipe(vowels, tmp_path / "a", *options, name="transformer", train=prepared[0] / "clean.jsonl")).ok()
    assert not (tmp_path / "a/bad_data.jsonl").exists()
    cli(*recipe(vowels, tmp_path / "b", name="transformer", train=raw[0] / "talk.flac")).refused("ds-train prepare")


def killed_while_transcribing(*arguments):
    from ds_train.backends.funasr.transcriber import FunasrTranscriber

    transcribe, calls = FunasrTranscriber.transcribe_samples, []

    def until_killed(*args, **kwargs):
        calls.append(1)
        if len(calls) > 3:
            signal.raise_signal(signal.SIGKILL)
        return transcribe(*args, **kwargs)

    FunasrTranscriber.transcribe_samples = until_killed
    command_line(*arguments)


def test_two_ranks_carry_on_after_a_kill_and_write_what_one_does(tmp_path, model, raw, prepared):
    arguments = ("prepare", model, raw[0], tmp_path, "--batch-size=4")
    assert run(killed_while_transcribing, *arguments).statuses == [-signal.SIGKILL]
    assert not (tmp_path / "clean.jsonl").exists()
    printed = cli(*arguments, "--json", ranks=2).ok().output
    assert "transcribing: 12 of" in printed
    assert [(tmp_path / name).read_text() for name in OUTPUTS] == [(prepared[0] / name).read_text() for name in OUTPUTS]
    (result,) = [json.loads(line) for line in printed.splitlines() if line.startswith("{")]
    assert result["kept"]["lines"] == len(json_lines(tmp_path / "clean.jsonl"))


def test_nothing_of_the_users_is_replaced(tmp_path, model, raw, prepared):
    folder = shutil.copytree(prepared[0], tmp_path / "copy")
    cli("prepare", model, folder / "clean.jsonl", folder).refused("would be replaced by the result")
    write_lines(folder / "clean.jsonl", json_lines(folder / "clean.jsonl")[1:])
    before = snapshot(folder)
    cli("prepare", model, raw[0], folder).refused("clean.jsonl would be replaced")
    assert snapshot(folder) == before


def test_columns_are_given_by_number_and_a_null_target_is_written_anew(tmp_path, model, rows):
    table = tmp_path / "list.txt"
    table.write_text("".join(f"{row['target']}|{row['source']}|0000\n" for row in rows[:8]))
    cli("prepare", model, table, tmp_path / "same", "--column=source=2", "--column=target=2").refused("a column each")
    for target in ("1", "null"):
        cli("prepare", model, table, tmp_path / target, "--column=source=2", f"--column=target={target}").ok()
        texts = {row["key"]: row["target"].replace(" ", "") for row in json_lines(tmp_path / target / "clean.jsonl")}
        assert sum(texts.get(row["key"]) == row["target"] for row in rows[:8]) >= 6


def test_an_untrained_whisper_says_that_it_cannot_judge(tmp_path, whisper, corpus):
    printed = cli("prepare", whisper, corpus / "val.jsonl", tmp_path, "--language=en").ok().output
    assert "warning: this model cannot judge the labels" in printed
    assert len(json_lines(tmp_path / "clean.jsonl")) == len(json_lines(corpus / "val.jsonl"))
    assert "cannot judge the labels" in (tmp_path / "review.html").read_text()


def whisper_and_clips(folder, rows):
    (named,) = models.find([(str(folder), None)], Namespace(hub=None, language="en", itn=None))
    clips = [soundfile.read(row["source"], dtype="float32")[0] for row in rows]
    return models.load(named, None, trusts_code=False).transcriber, clips


def evidence_and_expected(folder, rows):
    transcriber, clips = whisper_and_clips(folder, rows)
    evidence = transcriber.evidence_for(clips, [row["target"] for row in rows])

    model, processor = tiny_whisper.load(folder)
    expected = []
    for row, samples in zip(rows, clips, strict=True):
        labels = tiny_whisper.batch(processor, [row])["labels"]
        features = processor.feature_extractor([samples, 0 * samples], sampling_rate=16000, return_tensors="pt")
        logits = model(features.input_features, labels=labels.repeat(2, 1)).logits
        heard, silent = logits.log_softmax(-1).gather(2, labels.repeat(2, 1)[..., None])[:, 3:-1]
        expected.append(float((heard - silent).mean().detach()))
    return evidence, expected


def hypotheses_with_and_without_hints(folder, rows):
    transcriber, clips = whisper_and_clips(folder, rows)
    every = (Hints(), Hints(ends_loops=True), Hints(spells_numbers=True))
    return [transcriber.transcribe_samples(clips, hints) for hints in every]


def test_whisper_can_be_kept_from_long_loops_and_from_digits(tmp_path, rows):
    folder = run(tiny_whisper.write, tmp_path, max_labels=120).value
    digit = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]["7"]
    looping = {"sequence_bias": [[[digit], 99.0]], "suppress_tokens": tiny_whisper.NO_TIMESTAMPS["suppress_tokens"]}
    config = folder / "generation_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | looping))
    (plain,), (ended,), (spelt,) = run(hypotheses_with_and_without_hints, folder, rows[:1]).value
    assert plain.count("7") > 100
    assert ended == "7" * 60
    assert not any(character in "0123456789" for character in spelt)


def test_whispers_evidence_is_the_likelihood_ratio_in_stock_transformers(whisper, rows):
    evidence, expected = run(evidence_and_expected, whisper, [row | {"language": "en"} for row in rows[:3]]).value
    torch.testing.assert_close(evidence, expected, rtol=1e-3, atol=1e-6)
    assert all(evidence)
