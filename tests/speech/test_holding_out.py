"""`valid_data_set_list=auto`."""

import json
import random

import pytest

from ds_train.speech.corpus.holding_out import hold_out
from ds_train.speech.corpus.index import ManifestIndex
from ds_train.utils.errors import UserError
from tests.support import tiny_whisper
from tests.support.processes import cli
from tests.support.runs import PLAIN_SGD, assert_close, json_lines, metrics, recipe, write_lines

AUTO = "++valid_data_set_list=auto"


def made_up(speakers, each, name="speaker", prefix=""):
    return [
        {"key": f"{prefix}{s}-{n}", "source": f"/{prefix}{s}-{n}.wav", "target": "a", "source_len": 99, name: f"s{s}"}
        for s in range(speakers)
        for n in range(each)
    ]


def sides(folder, *corpora):
    """The keys that are trained on, and those that are held out."""
    indexes = [ManifestIndex(write_lines(folder / f"{n}.jsonl", rows)) for n, rows in enumerate(corpora)]
    splits = list(zip(indexes, hold_out(indexes), strict=True))
    return [{index[row].key for index, split in splits for row in split[side]} for side in (0, 1)]


def speakers_of(keys):
    return {key.partition("-")[0] for key in keys}


@pytest.mark.parametrize("field", ["speaker", "client_id", "Speaker ID", "speakerID"])
def test_about_a_twentieth_of_the_speakers_are_held_out_whole(tmp_path, field):
    training, validation = sides(tmp_path, made_up(600, 4, field))
    assert len(training) + len(validation) == 2400
    assert 0.03 < len(validation) / 2400 < 0.07
    assert speakers_of(training).isdisjoint(speakers_of(validation))


@pytest.mark.parametrize("speakers", [100, 300])
def test_an_utterance_stays_on_its_side_when_the_corpus_grows_or_is_shuffled(tmp_path, speakers):
    training, validation = sides(tmp_path, made_up(speakers, 6))
    grown = made_up(2 * speakers, 9)
    random.Random(0).shuffle(grown)
    later_training, later_validation = sides(tmp_path, grown)
    assert training < later_training
    assert validation < later_validation


@pytest.mark.parametrize(("speakers", "each"), [(1, 12), (2, 30), (3, 30), (8, 2), (30, 1), (1, 3)])
def test_a_small_corpus_gives_a_few_utterances_and_never_most(tmp_path, speakers, each):
    assert 1 <= len(sides(tmp_path, made_up(speakers, each))[1]) <= 0.35 * speakers * each


def test_the_largest_share_counts_the_audio(tmp_path):
    for long in range(3):
        rows = [row | {"source_len": 900 if row["speaker"] == f"s{long}" else 99} for row in made_up(3, 10)]
        assert str(long) not in speakers_of(sides(tmp_path, rows)[1])


def test_a_models_labels_are_validated_on_only_if_there_are_no_others(tmp_path):
    guessed = [row | {"labelled_by": "model"} for row in made_up(100, 2, "x", prefix="g")]
    assert sides(tmp_path, guessed)[1]
    validation = sides(tmp_path, made_up(10, 2, "x") + guessed)[1]
    assert validation
    assert not any(key.startswith("g") for key in validation)


def test_a_large_corpus_gives_no_more_than_validation_needs(tmp_path, monkeypatch):
    monkeypatch.setattr("ds_train.speech.corpus.holding_out.MOST_UTTERANCES", 40)
    assert len(sides(tmp_path, made_up(600, 4))[1]) == 40


def test_without_speakers_the_spans_of_a_recording_stay_together(tmp_path):
    rows = [row | {"source": f"/{row['x']}.wav", "start": n, "end": n + 1} for n, row in enumerate(made_up(80, 5, "x"))]
    training, validation = sides(tmp_path, rows)
    assert validation
    assert speakers_of(training).isdisjoint(speakers_of(validation))


def test_growth_never_holds_out_what_a_small_corpus_trained_on(tmp_path):
    rows = made_up(90, 6)
    trained_on = set()
    for speakers in range(6, 91, 7):
        training, validation = sides(tmp_path, rows[: 6 * speakers])
        assert trained_on.isdisjoint(validation)
        trained_on |= training


def test_recordings_of_one_name_are_told_apart_by_their_folders(tmp_path):
    rows = [
        row | {"source": f"/{row['x']}/a.wav", "start": 60 * n, "end": 60 * n + 1}
        for n, row in enumerate(made_up(40, 5, "x"))
    ]
    training, validation = sides(tmp_path, rows)
    assert speakers_of(training).isdisjoint(speakers_of(validation))


def test_a_clip_that_is_listed_twice_is_not_on_both_sides(tmp_path):
    rows = made_up(40, 3)
    training, validation = sides(tmp_path, rows + [row | {"speaker": ""} for row in rows])
    assert training.isdisjoint(validation)


def test_a_single_recording_is_split_by_the_minute_and_a_single_utterance_is_refused(tmp_path):
    rows = [
        {"key": f"{n // 6}-{n}", "source": "/a.wav", "target": "a", "start": 10 * n, "end": 10 * n + 9}
        for n in range(360)
    ]
    training, validation = sides(tmp_path, rows)
    assert validation
    assert speakers_of(training).isdisjoint(speakers_of(validation))
    with pytest.raises(UserError, match="too small"):
        sides(tmp_path, rows[:1])


def test_a_speaker_who_is_held_out_of_one_set_is_not_trained_on_in_another(tmp_path):
    training, validation = sides(tmp_path, made_up(4, 10), made_up(60, 1, prefix="0"))
    assert {int(each) for each in speakers_of(training)}.isdisjoint(int(each) for each in speakers_of(validation))


@pytest.fixture(scope="module")
def manifest(tmp_path_factory, corpus):
    rows = [row | {"speaker": f"s{number % 8}"} for number, row in enumerate(json_lines(corpus / "train.jsonl"))]
    return write_lines(tmp_path_factory.mktemp("speakers") / "all.jsonl", rows)


def test_a_run_equals_one_on_the_two_parts_as_files(tmp_path, corpus, manifest):
    options = (*PLAIN_SGD, "++train_conf.max_epoch=1")
    printed = cli(*recipe(corpus, tmp_path / "auto", *options, AUTO, name="transformer", train=manifest), ranks=2).ok()
    held_out = json_lines(tmp_path / "auto/held_out.jsonl")
    speakers = {row["speaker"] for row in held_out}
    assert f"held out {len(speakers)} of 8 speakers" in printed.output

    rest = write_lines(tmp_path / "rest.jsonl", [row for row in json_lines(manifest) if row["speaker"] not in speakers])
    parts = {"train": rest, "val": tmp_path / "auto/held_out.jsonl"}
    cli(*recipe(corpus, tmp_path / "files", *options, "++train_conf.accum_grad=2", name="transformer", **parts)).ok()
    assert_close(tmp_path / "auto/model.pt", tmp_path / "files/model.pt", 1e-6)
    losses = [metrics(tmp_path / run, "val")[-1]["loss"] for run in ("auto", "files")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


@pytest.mark.matrix
def test_whisper_suggests_it_and_refuses_it_for_a_run_that_saw_everything(tmp_path, whisper, corpus, manifest):
    def tune(output, *overrides):
        return cli(*tiny_whisper.tune(whisper, corpus, tmp_path / output, *overrides, train=manifest, pack=True))

    assert AUTO in tune("all", "++valid_data_set_list=null", "++train_conf.max_epoch=1").ok().output
    tune("all", AUTO, "++train_conf.max_epoch=2").refused("has trained on", "new output_dir")

    tune("auto", AUTO, "++train_conf.max_epoch=1").ok()
    tune("auto", AUTO, "++train_conf.max_epoch=2").ok()
    held_out = tmp_path / "auto/held_out.jsonl"
    printed = cli("evaluate", tmp_path / "auto", held_out, "--json", "--checkpoint=model.pt").ok().output
    (result,) = [json.loads(line) for line in printed.splitlines() if line.startswith("{")]
    assert result["cer"] == pytest.approx(metrics(tmp_path / "auto", "val")[-1]["cer"])
    cli("export", tmp_path / "auto", tmp_path / "export", "--checkpoint=model.pt").ok()
    assert not (tmp_path / "export/held_out.jsonl").exists()
