"""Bad files in a real run, and `ds-train check` on them."""

import json
import shutil
from pathlib import Path

import numpy as np
import psutil
import pytest
import soundfile

from tests.support.processes import run
from tests.support.runs import assert_close, json_lines, metrics, recipe, weights, write_lines

ONCE = "++train_conf.max_epoch=1"


@pytest.fixture
def lines(corpus):
    return json_lines(corpus / "train.jsonl")


def on(corpus, tmp_path, lines, *overrides, name="paraformer"):
    return recipe(corpus, tmp_path / "out", *overrides, name=name, train=write_lines(tmp_path / "m.jsonl", lines))


def spoil(lines, folder):
    (folder / "empty.wav").touch()
    (folder / "cut.wav").write_bytes(Path(lines[2]["source"]).read_bytes()[:9000])
    (folder / "page.wav").write_text("<html>not found</html>")
    soundfile.write(folder / "click.wav", np.zeros(160), 16000)
    reasons = {
        "gone": "not found",
        "empty": "is empty",
        "cut": "cut short",
        "page": "not a readable audio",
        "click": "too short",
    }
    for line, name in zip(lines, reasons, strict=False):
        line.update(source=str(folder / f"{name}.wav"), key=f"坏 {name}\x1b[2J")
    lines[4]["source_len"] = 1
    return list(reasons.values())


@pytest.mark.parametrize("batch_size", [900, 1], ids=["among others", "in batches of their own"])
def test_unreadable_files_are_listed_once_and_all_ranks_go_on(warm, tmp_path, corpus, lines, batch_size):
    reasons = spoil(lines, tmp_path)
    overrides = (
        "--deepspeed_config=zero3",
        f"++dataset_conf.batch_size={batch_size}",
        "++dataset_conf.num_workers=1",
        "++dataset_conf.shuffle=false",
        "++dataset_conf.sort_size=-1",
        f"++valid_data_set_list={write_lines(tmp_path / 'val.jsonl', json_lines(corpus / 'val.jsonl')[:3])}",
    )
    finished = warm.cli(*on(corpus, tmp_path, lines[:12], *overrides), ranks=2).ok()
    listed = sorted(json_lines(tmp_path / "out/bad_data.jsonl"), key=lambda row: row["line"])
    assert [(row["key"], row["manifest"], row["line"]) for row in listed] == [
        (line["key"], str(tmp_path / "m.jsonl"), n) for n, line in enumerate(lines[:5], 1)
    ]
    assert all(reason in row["reason"] for reason, row in zip(reasons, listed, strict=True))
    assert "坏" in (tmp_path / "out/bad_data.jsonl").read_text(encoding="utf-8")
    assert "\x1b" not in finished.output
    assert all(tensor.isfinite().all() for tensor in weights(tmp_path / "out/model.pt").values())


def test_most_files_missing_is_status_2_at_once_with_three_paths(warm, tmp_path, corpus, lines):
    lines = [line | {"source": f"wav/{number}.wav"} if number > 4 else line for number, line in enumerate(lines)]
    message = warm.cli(*on(corpus, tmp_path, lines), ranks=2).refused(
        "35 of 40", "line 6: audio file not found: wav/5.wav", "wav/7.wav"
    )
    assert "wav/8.wav" not in message
    assert not (tmp_path / "out").exists()


def test_too_many_files_that_fail_only_when_read_stop_the_run(warm, tmp_path, corpus, lines):
    spoil(lines, tmp_path)
    lines = [line | {"source": str(tmp_path / "cut.wav"), "source_len": 28} for line in lines[:12]] + lines[12:]
    warm.cli(*on(corpus, tmp_path, lines), ranks=2).refused("max_bad_fraction=0.05", "cut short")
    warm.cli(*on(corpus, tmp_path, lines, "++dataset_conf.max_bad_fraction=0.4"), ranks=2).ok()
    warm.cli(*recipe(corpus, tmp_path / "none", train=write_lines(tmp_path / "all.jsonl", lines[:3])), ranks=2).refused(
        "cut short"
    )


def test_filters_say_what_they_leave_out(warm, tmp_path, corpus, lines):
    long = [line for line in lines if line["source_len"] > 150]
    finished = warm.cli(*on(corpus, tmp_path, lines, ONCE, "++dataset_conf.max_source_length=150")).ok()
    hours = sum(line["source_len"] for line in long) / 360_000
    assert (
        f"{len(long)} of 40 utterances ({hours:.2f} hours) are left out: over dataset_conf.max_source_length=150"
        in finished.output
    )
    assert [row["key"] for row in json_lines(tmp_path / "out/bad_data.jsonl") if "train" in row["key"]] == [
        line["key"] for line in long
    ]
    warm.cli(*on(corpus, tmp_path, lines, "++dataset_conf.max_source_length=10"), ranks=2).refused(
        "every utterance", "max_source_length=10"
    )


@pytest.mark.parametrize("batch_size", [900, 1], ids=["among others", "alone"])
def test_a_target_too_long_for_ctc_never_makes_the_weights_nan(warm, tmp_path, corpus, lines, batch_size):
    lines[0]["target"] = "12" * 60
    manifest = write_lines(tmp_path / "m.jsonl", lines[:6])
    warm.cli(
        *recipe(
            corpus,
            tmp_path / "out",
            f"++dataset_conf.batch_size={batch_size}",
            name="conformer",
            train=manifest,
            val=manifest,
        )
    ).ok()
    assert all(tensor.isfinite().all() for tensor in weights(tmp_path / "out/model.pt").values())
    assert all(row["loss"] is not None for row in metrics(tmp_path / "out", "val"))


def test_unknown_tokens_get_a_warning_and_fail_the_check(warm, tmp_path, corpus, lines):
    lines = [line | {"target": "1x2x3y4x"} for line in lines]
    warning = "50.0% of the target characters are lost in the tokenizer; commonest: 'x' (120), 'y' (40)"
    assert warning in warm.cli(*on(corpus, tmp_path, lines, ONCE)).ok().output
    warm.cli("check", *on(corpus, tmp_path, lines)).refused(warning)


def test_sensevoice_names_a_tag_that_it_lacks_and_never_trains_on_a_dummy(warm, tmp_path, families, lines):
    lines[3]["text_language"], lines[5]["emo_target"], lines[6]["text_language"] = "<|de|>", "happy", "<|en|>"
    by_example = ("++dataset_conf.batch_type=example", "++dataset_conf.batch_size=4")
    finished = warm.cli(*on(families, tmp_path, lines[:8], ONCE, *by_example, name="sensevoice")).ok()
    assert "m.jsonl, line 4: text_language is '<|de|>'; the model has <|zh|> <|en|>" in finished.output
    assert sorted(row["line"] for row in json_lines(tmp_path / "out/bad_data.jsonl")) == [4, 6]
    shutil.rmtree(tmp_path / "out")
    too_long = [line | {"target": "1" * 201} for line in lines[:3]]
    warm.cli(*on(families, tmp_path, too_long, name="sensevoice")).refused("SenseVoiceCTCDataset turns it down")
    assert not (tmp_path / "out/model.pt").exists()
    warm.cli("check", *on(families, tmp_path, too_long, name="sensevoice")).refused("turns it down")


def test_spans_of_one_recording_in_a_kaldi_folder_or_a_messy_array_train_as_the_clean_manifest_does(
    warm, tmp_path, corpus, lines
):
    lines = lines[:12]
    clean = write_lines(tmp_path / "clean.jsonl", lines)
    clips = [soundfile.read(line["source"], dtype="int16")[0] for line in lines]
    ends = np.cumsum([len(clip) for clip in clips]) / 16000
    soundfile.write(tmp_path / "长 录音.flac", np.concatenate(clips), 16000)
    spans = list(zip(lines, [0, *ends[:-1]], ends, strict=True))
    (tmp_path / "wav.scp").write_text("long 长 录音.flac\n", encoding="utf-8")
    (tmp_path / "text").write_text("".join(f"{line['key']} {line['target']}\n" for line in lines))
    (tmp_path / "segments").write_text("".join(f"{line['key']} long {start} {end}\n" for line, start, end in spans))
    messy = [
        {"source": "长 录音.flac", "target": int(line["target"]), "start": str(start), "end": end, "text": ""}
        for line, start, end in spans
    ]
    (tmp_path / "m.JSON").write_text(json.dumps(messy, indent=1, ensure_ascii=False), encoding="utf-16", newline="\r\n")
    for name, train in {"clean": clean, "kaldi": tmp_path, "messy": tmp_path / "m.JSON"}.items():
        warm.cli(*recipe(corpus, tmp_path / name, ONCE, train=train)).ok()
        assert_close(tmp_path / name / "model.pt", tmp_path / "clean/model.pt")


def test_check_reports_on_sound_data_and_writes_nothing(warm, tmp_path, corpus, lines):
    lines[1]["key"] = lines[0]["key"]
    lines[2]["source"] = "gone.wav"
    output = warm.cli("check", *on(corpus, tmp_path, lines, "++scheduler_conf.warmup_steps=30000")).ok().output
    facts = (
        "40 utterances",
        "####",
        "unreadable: 1",
        "line 3: audio file not found",
        "duplicate keys: 1",
        "0.0% of the target",
        "7 steps per epoch",
    )
    more = (
        "learning rate reaches only 9.33e-07 of 2.00e-03",
        "overlap of training and valid: 0",
        "disk: up to",
        "stage 3:",
        "nothing found",
    )
    assert [fact for fact in (*facts, *more) if fact not in output] == []
    assert not (tmp_path / "out").exists()


def test_check_fails_on_overlap_and_on_a_disk_that_is_too_small(warm, tmp_path, corpus, lines):
    lines += json_lines(corpus / "val.jsonl")[:2]
    endless = ("++train_conf.max_epoch=1000000000", "++train_conf.keep_nbest_models=0")
    warm.cli("check", *on(corpus, tmp_path, lines, *endless)).refused(
        "2 utterances of valid are also in the training set", "the checkpoints need"
    )


def private_memory_while_loading(manifest):
    from benchmarks.index import RowsOnly
    from ds_train.config.settings import DataSettings
    from ds_train.data.corpus import Corpus
    from ds_train.data.loaders import TrainingLoader
    from ds_train.data.plan import StockPlanner

    settings = DataSettings(batch_size=200, num_workers=2)
    loader = TrainingLoader(Corpus([RowsOnly(manifest)]), StockPlanner(settings, 0), settings, 0, 1)
    sizes = []
    for number, _ in enumerate(loader.steps(max_epoch=1)):
        if number in (50, loader.steps_per_epoch - 10):
            sizes.append(sum(worker.memory_full_info().uss for worker in psutil.Process().children()))
    return sizes


@pytest.mark.matrix
def test_workers_memory_stays_flat_through_an_epoch(tmp_path, lines):
    """benchmarks/index.py shows the same for five million lines. A dict for each line would add 40 MB here."""
    early, late = run(private_memory_while_loading, write_lines(tmp_path / "m.jsonl", lines * 2000)).value
    assert late - early < 4 * 2**20
