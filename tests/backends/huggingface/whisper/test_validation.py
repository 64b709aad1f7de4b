"""Whisper's validation: recordings of any length, the checks of long-form decoding and silence, and no work twice."""

import json
from collections import Counter

import jiwer
import numpy as np
import pytest
import soundfile
import torch

from ds_train.metrics.normalization import words
from tests.support import tiny_whisper, toy
from tests.support.processes import cli, run
from tests.support.runs import json_lines, ledger, metrics, write_lines
from tests.support.tiny_whisper import NO_TIMESTAMPS, edited_copy, tune

RATE = 16000
LEARNS = "++optim_conf.lr=0.01"


def joined(rows, path):
    soundfile.write(path, np.concatenate([soundfile.read(row["source"])[0] for row in rows]), RATE, subtype="FLOAT")
    return {"key": path.stem, "source": str(path), "target": " ".join(row["target"] for row in rows)}


def stock_texts(folder, rows):
    model, processor = tiny_whisper.load(folder)
    texts = []
    for row in rows:
        is_long = soundfile.info(row["source"]).duration > 3
        features = tiny_whisper.features(processor, [row], truncation=False).input_features
        tokens = model.generate(features, language="en", task="transcribe", return_timestamps=is_long)
        texts.append(processor.decode(tokens[0], skip_special_tokens=True))
    return texts


def stock_cer(folder, rows):
    hypotheses = ["".join(words(text)) for text in run(stock_texts, folder, rows).value]
    return 100 * jiwer.cer([row["target"].replace(" ", "") for row in rows], hypotheses)


@pytest.fixture(scope="module")
def base(tmp_path_factory, whisper):
    """A random model writes timestamps at random, and so would crawl through a long recording."""
    return edited_copy(whisper, tmp_path_factory.mktemp("base") / "model", generation_config=NO_TIMESTAMPS)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory, corpus):
    """A validation set of four short clips, a long recording, and a short clip whose text has too many tokens."""
    folder = tmp_path_factory.mktemp("mixed")
    rows = json_lines(corpus / "val.jsonl")
    wordy = {"key": "wordy", "source": rows[4]["source"], "target": "7" * 30}
    long = joined(json_lines(corpus / "train.jsonl")[:9], folder / "long.wav")
    return write_lines(folder / "val.jsonl", [*rows[:4], long, wordy])


@pytest.fixture(scope="module")
def tuned(tmp_path_factory, base, corpus, mixed):
    output = tmp_path_factory.mktemp("tuned")
    return output, cli(*tune(base, corpus, output, LEARNS, val=mixed, pack=True)).ok().output


def test_long_recordings_count_for_the_error_rates_and_short_clips_also_for_the_loss(tuned, mixed):
    folder, _ = tuned
    rows = json_lines(mixed)
    scores = metrics(folder, "val")[-1]
    assert scores["utterances"] == len(rows)
    assert scores["cer"] == pytest.approx(stock_cer(folder, rows))
    assert scores["long_cer"] == pytest.approx(stock_cer(folder, rows[4:5]))
    assert scores["loss"] == pytest.approx(run(tiny_whisper.loss, folder, rows[:4]).value, rel=1e-5)


def test_the_summary_and_the_report_show_the_checks_beside_the_starts(tmp_path, tuned):
    folder, output = tuned
    cli("report", folder, "-o", tmp_path / "report.html").ok()
    start, end = metrics(folder, "val")
    for page in (output, (tmp_path / "report.html").read_text()):
        assert f"long-form WER {start['long_wer']:.2f}% to {end['long_wer']:.2f}%" in page
        assert f"P(no speech) {start['no_speech']:.2f} to {end['no_speech']:.2f}" in page


def test_short_clips_are_joined_into_a_long_recording(tmp_path, base, corpus):
    rows = sorted(json_lines(corpus / "val.jsonl"), key=lambda row: row["key"])[:7]
    val = write_lines(tmp_path / "val.jsonl", rows[::-1])
    cli(*tune(base, corpus, tmp_path / "out", LEARNS, val=val)).ok()
    recording = joined(rows, tmp_path / "joined.wav")
    assert soundfile.info(recording["source"]).duration > 3
    start, end = metrics(tmp_path / "out", "val")
    assert start["long_cer"] == pytest.approx(stock_cer(base, [recording]))
    assert end["long_cer"] == pytest.approx(stock_cer(tmp_path / "out", [recording]))


@pytest.mark.matrix
def test_two_ranks_at_stage_3_give_the_same_scores(tmp_path, base, corpus, mixed, tuned):
    arguments = tune(base, corpus, tmp_path / "out", "++train_conf.decode_batch_size=2", val=mixed)
    cli("--deepspeed_config", toy.zero_json(tmp_path, 3), *arguments, ranks=2).ok()
    one, two = metrics(tuned[0], "val")[0], metrics(tmp_path / "out", "val")[0]
    for stat in ("utterances", "loss", "acc", "cer", "long_cer", "no_speech"):
        assert two[stat] == pytest.approx(one[stat], rel=1e-5)


@pytest.mark.matrix
def test_max_forgetting_guards_long_recordings_and_scores_no_weights_twice(tmp_path, base, corpus, mixed):
    long = write_lines(tmp_path / "long.jsonl", json_lines(mixed)[4:5])
    sets = f"++valid_data_set_list={{valid:{corpus / 'val.jsonl'},long:{long}}}"
    output = cli(*tune(base, corpus, tmp_path / "out", LEARNS, sets, "++train_conf.max_forgetting=1000")).ok().output
    assert [f"blend with {share}%" in output for share in (0, 25, 50, 75, 100)] == [False, True, True, True, False]
    blends = ledger(tmp_path / "out")["blend"]["trials"]
    assert blends[0]["scores"]["long"]["cer"] == pytest.approx(stock_cer(base, json_lines(long)))
    chosen = next(each for each in blends if each["share"] == ledger(tmp_path / "out")["blend"]["share"])
    assert chosen["scores"]["long"]["cer"] == pytest.approx(stock_cer(tmp_path / "out", json_lines(long)))


@pytest.mark.matrix
def test_a_finished_run_that_gets_a_second_set_keeps_its_scores_on_the_first(tmp_path, base, corpus):
    short = write_lines(tmp_path / "short.jsonl", json_lines(corpus / "train.jsonl")[:2])
    command = tune(base, corpus, tmp_path / "out")
    cli(*command).ok()
    sets = f"++valid_data_set_list={{valid:{corpus / 'val.jsonl'},other:{short}}}"
    windows = run(windows_encoded_by, (*command, sets, "++train_conf.max_forgetting=1")).value
    assert set(Counter(windows).values()) == {3, 5}  # of five blends, the two ends see only the new set


def windows_encoded_by(arguments):
    from transformers.models.whisper.modeling_whisper import WhisperEncoder

    from ds_train.cli import main

    windows = []
    forward = WhisperEncoder.forward

    def noting(self, input_features, **options):
        if not torch.is_grad_enabled():
            windows.extend(hash(each.numpy().tobytes()) for each in input_features)
        return forward(self, input_features, **options)

    WhisperEncoder.forward = noting
    main([str(each) for each in arguments])
    return windows


@pytest.mark.parametrize("language", ["en", "auto"])
def test_the_encoder_sees_each_window_once_in_a_validation(tmp_path, base, corpus, language):
    windows = run(windows_encoded_by, tune(base, corpus, tmp_path, language=language)).value
    assert len(metrics(tmp_path, "val")) == 2
    assert len(windows) == 2 * len(set(windows)) > 2 * len(json_lines(corpus / "val.jsonl"))


def test_a_check_that_gets_worse_is_a_warning(tmp_path, tuned):
    from ds_train.checkpoint.ledger import Ledger
    from ds_train.monitoring import summary

    def warnings(long_wer, no_speech):
        values = ledger(tuned[0])
        values["start_scores"]["valid"] |= {"wer": 1000.0, "long_wer": 27.0, "no_speech": 0.73}
        for entry in [*values["checkpoints"], values["average"]]:
            entry["scores"]["valid"] |= {"cer": 20.0, "long_wer": long_wer, "no_speech": no_speech}
        return " ".join(summary.setbacks(Ledger.model_validate_json(json.dumps(values))))

    assert warnings(28.0, 0.7) == warnings(10.0, 0.99) == ""
    assert warnings(48.0, 0.73) == "tuning made the model worse on long recordings"
    assert "worse at recognising silence" in warnings(27.0, 0.25)
