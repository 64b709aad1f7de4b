"""`dataset_conf.pack`: utterances share Whisper's windows, and each is trained on whole, once an epoch."""

import math
import re
import tempfile
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ds_train.config.parsing import parse_settings
from ds_train.data.corpus import Corpus
from ds_train.data.step_reader import StepReader
from tests.support import tiny_whisper, toy
from tests.support.processes import cli, run
from tests.support.runs import assert_close, hook, json_lines, metrics, recipe, write_lines
from tests.support.tiny_whisper import PLAIN_SGD, WITHOUT_DECODING, tune

RATE = 16000
WINDOW_SECONDS = 6
MAX_LABELS = 40
NAMES = "ABCDEFGHIJKLMNOPQRSTUVWXYZ"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return run(tiny_whisper.write, tmp_path_factory.mktemp("model"), WINDOW_SECONDS, max_labels=MAX_LABELS).value


def level_of(name):
    """Each utterance is a constant level of its own, by which it can be found in a window."""
    return (NAMES.index(name) + 8) / 64


def utterance(folder, name, seconds, letters=1, **fields):
    soundfile.write(folder / f"{name}.wav", np.full(round(seconds * RATE), level_of(name)), RATE)
    return {"source": str(folder / f"{name}.wav"), "target": name * letters, **fields}


def packed_epoch(model, folder, rows, epoch=0, seed=0, repeat=1, **dataset_conf):
    """Return an epoch's batches, each a list of windows with their samples and their labels as text."""
    from ds_train.backends.huggingface.whisper.backend import WhisperBackend

    backend = WhisperBackend()
    given = {"model": str(model), "output_dir": str(folder / "out"), "language": "en", "seed": seed}
    resolved = backend.resolve_recipe(given | {"dataset_conf": dataset_conf})
    parsed = parse_settings(resolved)
    whisper = backend.build_model(resolved)
    dataset = whisper.open_dataset(write_lines(folder / "rows.jsonl", rows), parsed, training=True)
    corpus = Corpus([dataset], [repeat])
    plan = whisper.planner(parsed).plan_training(corpus, epoch, 0)
    prompts = dataset._prompts
    prompts.feature_extractor = lambda audio, **_: SimpleNamespace(input_features=torch.tensor(np.stack(audio)))

    batches, unreadable = [], []
    for number in range(len(plan)):
        batch = StepReader(corpus, seed, training=True).read_batch(plan[number], seed * 1000 + number, unreadable)
        inputs = batch.inputs if batch else dict.fromkeys(("input_features", "decoder_input_ids", "labels"), ())
        batches.append([window_of(prompts.tokenizer, *each) for each in zip(*inputs.values(), strict=True)])
    return batches, unreadable


def window_of(tokenizer, samples, inputs, labels):
    def spelt(ids):
        return "".join(tokenizer.convert_ids_to_tokens(ids.tolist())).replace("Ġ", " ")

    is_label = labels != -100
    is_fed = is_label[:-1] & is_label[1:] & (labels[:-1] != tokenizer.convert_tokens_to_ids("<|nospeech|>"))
    assert torch.equal(inputs[1:][is_fed], labels[:-1][is_fed])
    assert len(labels) <= MAX_LABELS
    assert len(samples) == WINDOW_SECONDS * RATE
    first = int(is_label.int().argmax())
    text = spelt(labels[is_label]).removeprefix("<|startoftranscript|>")
    return SimpleNamespace(
        samples=samples.numpy(), text=text, previous=spelt(inputs[1 : first + 1]), inputs=spelt(inputs)
    )


def speech_windows(batches):
    return [window for batch in batches for window in batch if not window.text.startswith("<|nospeech|>")]


def times_in(window):
    return [float(each) for each in re.findall(r"<\|([\d.]+)\|>", window.text)]


@settings(max_examples=25)
@given(
    shapes=st.lists(
        st.tuples(st.floats(0.2, WINDOW_SECONDS), st.integers(1, MAX_LABELS - 5), st.sampled_from(["en", "en", "de"])),
        min_size=1,
        max_size=20,
    ),
    batch_size=st.integers(1, 9),
    seed=st.integers(0, 99),
)
def test_each_utterance_is_in_one_window_whole_and_at_its_times(model, shapes, batch_size, seed):
    shapes = dict(zip(NAMES, shapes, strict=False))
    with tempfile.TemporaryDirectory() as name:
        rows = [utterance(Path(name), key, each[0], each[1], language=each[2]) for key, each in shapes.items()]
        batches, unreadable = packed_epoch(model, Path(name), rows, seed=seed, batch_size=batch_size)
    assert (len(batches), unreadable) == (math.ceil(len(rows) / batch_size), [])

    labelled = Counter()
    for window in speech_windows(batches):
        times = times_in(window)
        words = re.findall(" ([A-Z]+)", window.text)
        labelled.update(words)
        assert times == sorted(times)
        assert all(0 <= time <= WINDOW_SECONDS for time in times)
        assert window.text.endswith("<|endoftext|>")
        assert bool(times) != ("<|notimestamps|>" in window.text)
        position = 0
        for number, word in enumerate(words):
            seconds, _, language = shapes[word[0]]
            start = position + int(np.argmax(window.samples[position:] == level_of(word[0])))
            position = start + round(seconds * RATE)
            assert position <= len(window.samples)
            assert (window.samples[start:position] == level_of(word[0])).all()
            assert window.text.startswith(f"<|{language}|><|transcribe|>")
            if times:
                assert times[2 * number : 2 * number + 2] == pytest.approx([start / RATE, position / RATE], abs=0.011)
        if window.samples[position:].any():  # only a lone start time may mark speech that has no text
            assert len(times) == 2 * len(words) + 1 or times[-1] >= WINDOW_SECONDS - 0.02
    assert labelled == Counter(row["target"] for row in rows)


def test_short_clips_share_windows_in_every_form_and_anew_each_epoch(tmp_path, model):
    rows = [utterance(tmp_path, name, 1.1) for name in NAMES] * 4
    first, second = (packed_epoch(model, tmp_path, rows, epoch)[0] for epoch in (0, 1))
    windows = speech_windows(first)
    assert len(windows) < len(rows) / 3
    assert {bool(times_in(each)) for each in windows} == {bool(each.previous) for each in windows} == {True, False}
    assert any(len(times_in(each)) % 2 for each in windows)
    assert sum(map(len, first)) - len(windows) == 2  # one of silence for each 10 windows' worth of the 114 s
    assert [each.text for each in windows] != [each.text for each in speech_windows(second)]


@pytest.mark.parametrize("repeat", [1, 2])
def test_spans_keep_their_order_pauses_and_previous_text_unless_a_pause_holds_sound(tmp_path, model, repeat):
    quiet, spans = 1 / 1024, {}
    audio = np.full(26 * 2 * RATE, quiet)
    for number, name in enumerate(NAMES):
        audio[number * 2 * RATE : round((number * 2 + 1.5) * RATE)] = level_of(name)
        spans[name] = {
            "source": str(tmp_path / "talk.wav"),
            "start": number * 2,
            "end": number * 2 + 1.5,
            "target": name,
        }
    audio[round(3.6 * RATE) : round(3.9 * RATE)] = 0.75  # a word without a label, between B and C
    soundfile.write(tmp_path / "talk.wav", audio, RATE)

    epochs = [packed_epoch(model, tmp_path, list(spans.values()), 0, seed, repeat, shuffle=False) for seed in range(3)]
    windows = [window for batches, _ in epochs for window in speech_windows(batches)]
    assert not any((window.samples == 0.75).any() for window in windows)
    for window in windows:
        names = "".join(re.findall(" ([A-Z])", window.text))
        assert names in NAMES * repeat
        if len(names) > 1 and "BC" not in names and "ZA" not in names:
            start = NAMES.index(names[0]) * 2 * RATE
            length = round((2 * len(names) - 0.5) * RATE)
            assert np.array_equal(window.samples[:length], audio[start : start + length])
        if window.previous and names[0] not in "AC":
            assert window.previous.replace(" ", "") + names in NAMES * repeat
            assert "B C" not in window.previous
    assert any(window.previous for window in windows)


def test_the_users_own_noise_teaches_no_speech_and_an_empty_text(tmp_path, model):
    (batch,), _ = packed_epoch(model, tmp_path, [utterance(tmp_path, "A", 2) | {"target": ""}])
    assert batch[0].inputs == "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"
    assert batch[0].text == "<|nospeech|><|transcribe|><|notimestamps|><|endoftext|>"


def test_random_previous_text_does_not_give_the_answer_away(tmp_path, model):
    rows = [utterance(tmp_path, name, 2) for name in "ABCD"] * 20
    windows = [each for each in speech_windows(packed_epoch(model, tmp_path, rows)[0]) if each.previous]
    assert windows
    assert not any(set(each.previous.split()) & set(re.findall(" ([A-Z])", each.text)) for each in windows)


def test_a_targets_own_timestamps_are_trained_as_timestamps(tmp_path, model):
    rows = [utterance(tmp_path, "A", 5) | {"target": "<|0.40|> A<|1.00|><|2.50|> B<|4.20|>"}]
    for seed in range(4):
        (window,) = speech_windows(packed_epoch(model, tmp_path, rows, seed=seed)[0])
        assert window.text.startswith("<|en|><|transcribe|><|0.40|> A<|1.00|><|2.50|> B<|4.20|>")


def test_nothing_follows_a_target_whose_timestamps_end_in_cut_off_speech(tmp_path, model):
    rows = [utterance(tmp_path, name, 2.5) | {"target": f"<|1.20|> {name}<|1.80|><|2.00|>"} for name in "AB"]
    windows = speech_windows(packed_epoch(model, tmp_path, rows, shuffle=False)[0])
    expected = [f"<|en|><|transcribe|>{row['target']}<|endoftext|>" for row in rows]
    assert [window.text for window in windows] == expected
    assert not any(window.samples[round(2.5 * RATE) :].any() for window in windows)


@pytest.mark.parametrize(("drop_last", "steps"), [(False, 4), (True, 3)])
def test_a_batch_size_gives_as_many_steps_as_without_packing(tmp_path, model, drop_last, steps):
    rows = [utterance(tmp_path, name, 0.3) for name in NAMES]
    assert len(packed_epoch(model, tmp_path, rows, batch_size=8, drop_last=drop_last)[0]) == steps


@pytest.mark.matrix
def test_a_run_that_began_unpacked_resumes_so_with_its_batch_size(tmp_path, model, corpus):
    options = (*PLAIN_SGD, WITHOUT_DECODING, "++train_conf.max_epoch=2")
    cli(*tune(model, corpus, tmp_path / "whole", *options)).ok()
    cli(*tune(model, corpus, tmp_path / "out", *PLAIN_SGD, WITHOUT_DECODING)).ok()
    output = cli(*tune(model, corpus, tmp_path / "out", *options, pack=True)).ok().output  # which leaves it unset
    assert "5 steps per epoch" in output
    assert_close(tmp_path / "out/model.pt", tmp_path / "whole/model.pt", 0)


def test_a_bad_clip_or_bad_times_cost_only_their_own_utterance(tmp_path, model):
    rows = [utterance(tmp_path, name, 1, source_len=100) for name in "ABCD"]
    rows[1]["target"] = "<|0.00|> B<|3.00|>"
    soundfile.write(tmp_path / "C.wav", np.full(RATE, np.nan), RATE, subtype="FLOAT")
    batches, unreadable = packed_epoch(model, tmp_path, rows, max_bad_fraction=1)
    assert sorted(each.item_id for each in unreadable) == [1, 2]
    assert sorted(re.findall(" ([A-Z])", "".join(each.text for each in speech_windows(batches)))) == ["A", "D"]


def test_check_lists_timestamps_that_training_would_refuse(tmp_path, model, corpus):
    rows = json_lines(corpus / "train.jsonl")
    manifest = write_lines(tmp_path / "m.jsonl", [rows[0], rows[1] | {"target": "<|0.80|> B<|0.20|>"}])
    assert "must rise" in cli("check", *tune(model, corpus, tmp_path / "out", train=manifest, pack=True)).ok().output


@pytest.mark.matrix
def test_two_ranks_at_stage_3_give_one_ranks_weights_through_a_kill(tmp_path, model, corpus):
    options = (*PLAIN_SGD, WITHOUT_DECODING, "++train_conf.max_epoch=2", "++train_conf.save_checkpoint_interval=2")
    one = cli(*tune(model, corpus, tmp_path / "one", *options, "++train_conf.accum_grad=2", pack=True)).ok()
    assert "4 steps per epoch" in one.output  # 40 utterances, about 6 a batch

    two = (
        "--deepspeed_config",
        toy.zero_json(tmp_path, 3),
        *tune(model, corpus, tmp_path / "two", *options, pack=True),
    )
    assert -9 in cli(*two, hook("SignalAt", step=7, name="SIGKILL"), ranks=2).statuses
    assert "resuming from" in cli(*two, ranks=2).ok().output
    assert_close(tmp_path / "two/model.pt", tmp_path / "one/model.pt", 1e-5)


def test_lines_without_a_language_are_trained_under_the_detected_one(tmp_path, model, corpus):
    cli(*tune(model, corpus, tmp_path, WITHOUT_DECODING, "++optim_conf.lr=0.01", language="auto", pack=True)).ok()
    start, end = (each["loss"] for each in metrics(tmp_path, "val"))
    assert end < 0.8 * start


def test_funasrs_models_refuse_it(tmp_path, corpus):
    cli(*recipe(corpus, tmp_path, "++dataset_conf.pack=true")).refused("dataset_conf.pack is for Whisper")


def stock_segments(folder, source):
    whisper, processor = tiny_whisper.load(folder)
    inputs = tiny_whisper.features(processor, [{"source": source}], truncation=False, return_attention_mask=True)
    options = {"language": "en", "task": "transcribe", "return_timestamps": True, "return_segments": True}
    (segments,) = whisper.generate(**inputs, **options)["segments"]
    return [(float(each["start"]), processor.decode(each["tokens"], skip_special_tokens=True)) for each in segments]


def test_subtitles_have_the_timestamps_of_stock_transformers(tmp_path, model, corpus):
    cli(*tune(model, corpus, tmp_path / "out", WITHOUT_DECODING, "++optim_conf.lr=0.01", pack=True)).ok()
    source = tmp_path / "long.wav"
    clips = [soundfile.read(row["source"])[0] for row in json_lines(corpus / "train.jsonl")[:12]]
    soundfile.write(source, np.concatenate(clips), RATE)
    cli("transcribe", tmp_path / "out", source, "--format", "srt", "--output-dir", tmp_path).ok()
    cues = re.findall(r"00:00:(\d\d),(\d+) --> .*\n(.*)\n", (tmp_path / "long.srt").read_text())
    expected = [
        (round(start, 2), " ".join(text.split())) for start, text in run(stock_segments, tmp_path / "out", source).value
    ]
    starts = [start for start, text in expected if text and start < soundfile.info(source).duration]
    assert [float(f"{whole}.{part}") for whole, part, _ in cues] == starts
    assert " ".join(text for _, _, text in cues) == " ".join(text for _, text in expected if text)
    assert len(cues) > 1


def stock_no_speech(folder, rows):
    whisper, processor = tiny_whisper.load(folder)
    start = torch.full((len(rows), 1), whisper.config.decoder_start_token_id)
    logits = whisper(tiny_whisper.features(processor, rows).input_features, decoder_input_ids=start).logits[:, 0]
    return logits.softmax(-1)[:, processor.tokenizer.convert_tokens_to_ids("<|nospeech|>")].tolist()


@pytest.mark.matrix
@pytest.mark.learns
def test_silence_is_learnt_without_examples_and_then_gives_no_text(tmp_path, model, corpus):
    train = write_lines(tmp_path / "train.jsonl", json_lines(corpus / "train.jsonl") * 60)
    cli(*tune(model, corpus, tmp_path / "out", WITHOUT_DECODING, "++optim_conf.lr=0.003", train=train, pack=True)).ok()
    speech = [soundfile.read(row["source"])[0] for row in json_lines(corpus / "val.jsonl")]
    swelling = np.random.default_rng(0).normal(0, 0.02, 20 * RATE) * (1.5 + np.sin(np.arange(20 * RATE) / 4000))
    clips = {
        "speech": np.concatenate(speech)[: 4 * RATE],
        "noise": swelling[: 4 * RATE],
        "long_noise": swelling,
        "silence": np.zeros(RATE),
    }
    rows = [{"source": str(tmp_path / f"{name}.wav")} for name in clips]
    for row, samples in zip(rows, clips.values(), strict=True):
        soundfile.write(row["source"], samples, RATE)
    on_speech, on_noise = run(stock_no_speech, tmp_path / "out", rows[:2]).value
    assert on_speech < 0.3 < 0.6 < on_noise

    for kind in ("text", "srt"):
        sources = [row["source"] for row in rows]
        done = cli("transcribe", tmp_path / "out", *sources, "--format", kind, "--output-dir", tmp_path / kind).ok()
        assert [path.stem for path in (tmp_path / kind).iterdir() if path.read_text().strip()] == ["speech"]
        assert "no speech was found in 3 files" in done.output
