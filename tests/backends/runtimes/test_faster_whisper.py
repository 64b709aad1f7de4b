"""Whisper in faster-whisper."""

import json

import numpy as np
import pytest
import soundfile

from tests.support import processes, tiny_whisper
from tests.support.exports import assert_holds_no_path, labelled_with, last_json, sources_of
from tests.support.marks import skip_unless_on_the_hub
from tests.support.one_launch import cli_all, cli_each
from tests.support.processes import run
from tests.support.runs import follow_readme, json_lines
from tests.support.tiny_whisper import WITHOUT_DECODING, edited_copy, tune

CT2 = ("--checkpoint=model.pt", "--format=ct2")
ONE_STEP = ("++train_conf.max_steps=1", "++dataset_conf.batch_size=1", WITHOUT_DECODING)


def faster_whisper_decode(folder, sources, **options):
    """Return the segments of each file, and the number of mel bins that faster-whisper computes."""
    from faster_whisper import WhisperModel

    model = WhisperModel(str(folder), device="cpu", cpu_threads=1)
    options = {"language": "en", "beam_size": 1, "temperature": 0, "no_speech_threshold": None} | options
    options["suppress_tokens"] = json.loads((folder / "config.json").read_text())["suppress_ids"]
    clips = (soundfile.read(source, dtype="float32")[0] for source in sources)
    return [list(model.transcribe(clip, **options)[0]) for clip in clips], len(model.feature_extractor.mel_filters)


def first_tokens_in_torch(folder, source, count):
    model, processor = tiny_whisper.load(folder)
    return model.generate(tiny_whisper.features(processor, [{"source": source}]).input_features, max_new_tokens=count)


def test_faster_whisper_opens_a_model_with_128_mel_bins_and_its_teachers_alignment_heads(tmp_path, corpus):
    shape = {"seconds": 30, "multilingual": False, "max_labels": 448, "mels": 128}
    base = run(tiny_whisper.write, tmp_path / "written", **shape).value
    settings = {"alignment_heads": [[25, 6]], "suppress_tokens": list(range(257, 1768))}
    base = edited_copy(base, tmp_path / "base", generation_config=settings)
    # faster-whisper pads features where transformers pads samples, so only a whole window gives both the same input.
    speech = np.concatenate([soundfile.read(source)[0] for source in sources_of(corpus)] * 4)[: 30 * 16000]
    soundfile.write(clip := tmp_path / "window.wav", speech, 16000)
    short = labelled_with(tmp_path / "short.jsonl", sources_of(corpus)[:1], ["1 2"])

    output, full, small = tmp_path / "out", tmp_path / "full", tmp_path / "int8"
    *_, transcribed = cli_all(
        tune(base, tmp_path, output, *ONE_STEP, train=short, val=short),
        ("export", output, full, *CT2, "--no-verify"),
        ("export", output, small, *CT2, "--no-verify", "--quantize=int8"),
        ("transcribe", full, clip, "--json"),
    )
    assert_holds_no_path(full, tmp_path.parent)
    assert (small / "model.bin").stat().st_size < (full / "model.bin").stat().st_size

    ((segment,),), mels = run(faster_whisper_decode, full, [clip], without_timestamps=True).value
    assert mels == 128
    assert segment.tokens[:12] == run(first_tokens_in_torch, output, clip, 12).value[0].tolist()
    assert last_json(transcribed)["text"].split() == segment.text.split()
    run(follow_readme, small, str(clip)).ok()

    (full / "preprocessor_config.json").unlink()
    features = json.loads((small / "preprocessor_config.json").read_text())
    (small / "preprocessor_config.json").write_text(json.dumps(features | {"feature_size": 80}))
    missing, *wrong = cli_each(
        ("transcribe", full, clip), ("transcribe", small, clip), ("transcribe", small, clip, "--format=srt")
    )
    missing.refused("has no preprocessor_config.json")
    for finished in wrong:
        finished.refused("faster-whisper cannot decode with")


def test_a_whisper_with_another_window_is_refused(tmp_path, whisper, corpus):
    trained, for_ct2, for_sherpa = cli_each(
        tune(whisper, corpus, tmp_path / "out", *ONE_STEP),
        ("export", tmp_path / "out", tmp_path / "export", *CT2),
        ("export", tmp_path / "out", tmp_path / "export", "--checkpoint=model.pt", "--format=sherpa"),
    )
    trained.ok()
    for_ct2.refused("needs a window of 30 s", "has 3 s")
    for_sherpa.refused("use --format ct2")


def shuffle_tokens():
    from ds_train.backends.huggingface.whisper import ct2_format

    write_assets = ct2_format.write_assets

    def with_other_tokens(files, folder):
        tokenizer = json.loads(files["tokenizer.json"])
        vocabulary = tokenizer["model"]["vocab"]
        for one, other in zip(["Ġ1", "Ġ2", "Ġ3", "Ġ4", "Ġ5"], ["Ġa", "Ġb", "Ġc", "Ġd", "Ġe"], strict=True):
            vocabulary[one], vocabulary[other] = vocabulary[other], vocabulary[one]
        write_assets(files | {"tokenizer.json": json.dumps(tokenizer)}, folder)

    ct2_format.write_assets = with_other_tokens


@pytest.mark.matrix
def test_the_released_whisper_is_verified_and_gives_word_timestamps(tmp_path, digits, monkeypatch):
    name = "openai/whisper-tiny"
    skip_unless_on_the_hub(name)
    monkeypatch.setattr(processes, "TIMEOUT", 600)
    rows = [row for row in json_lines(digits / "train.jsonl") if len(row["target"]) > 2][:10]
    sources, output, export = [row["source"] for row in rows], tmp_path / "out", tmp_path / "ct2"
    val = labelled_with(tmp_path / "val.jsonl", sources, [" ".join(row["target"]) for row in rows])
    _, printed, subtitles = cli_all(
        tune(name, tmp_path, output, *ONE_STEP, train=val, val=val),
        ("export", output, export, *CT2, "--quantize=int8", "--accept-loss"),
        ("transcribe", export, sources[0], "--format=srt"),
    )
    assert "faster-whisper (int8)" in printed
    assert " --> " in subtitles
    assert "license: apache-2.0" in (export / "README.md").read_text()

    heard, _ = run(faster_whisper_decode, export, sources[:3], word_timestamps=True).value
    for segments, source in zip(heard, sources, strict=False):
        times = [time for segment in segments for word in segment.words for time in (word.start, word.end)]
        assert times == sorted(times)
        assert 0 <= times[0] < times[-1] <= soundfile.info(source).duration + 0.1

    own = labelled_with(tmp_path / "own.jsonl", sources, run(tiny_whisper.transcribe, output, val).value)
    (faulty,) = cli_each(("export", output, tmp_path / "faulty", *CT2, "--verify", own), prepare=shuffle_tokens)
    faulty.refused("faster-whisper (float32) is worse than torch")
    assert not (tmp_path / "faulty").exists()
