"""What Whisper is taught can be decoded, and validation, the commands and an export all decode it alike."""

import ast
import json

import numpy as np
import pytest
import soundfile

from tests.support import tiny_whisper
from tests.support.marks import skip_unless_on_the_hub
from tests.support.processes import cli, run
from tests.support.runs import follow_readme, json_lines, metrics, stock_decode, write_lines
from tests.support.tiny_whisper import NO_TIMESTAMPS, OPENAI_WHISPER, edited_copy, tune, with_openai_whisper

TEXTS = ['"a" [b] 1111', "c QRS d", ""]
PRIVATE = "/home/alice/patients"


def write_awkward_base(whisper, folder):
    """Write a model whose files get in the way of tuning in every way that a published model's do."""
    model, processor = tiny_whisper.load(whisper)
    tokenizer = processor.tokenizer
    tokenizer.add_tokens(["QR", "S"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.save_pretrained(folder / "grown")
    processor.save_pretrained(folder / "grown")

    ids = tokenizer.get_vocab()
    generation = {
        "suppress_tokens": [ids[symbol] for symbol in '"[]#'],
        "begin_suppress_tokens": [ids["Ġ"], ids["<|endoftext|>"]],
        "language": "chinese",
        "task": "translate",
        "forced_decoder_ids": [[1, ids["<|zh|>"]], [2, ids["<|translate|>"]]],
        "lang_to_id": None,
        "task_to_id": None,
        "_from_model_config": True,
        "num_beams": 3,
        "do_sample": True,
        "no_repeat_ngram_size": 2,
        "max_length": 4,
        "return_timestamps": True,
        "notes": PRIVATE,
    }
    features = json.loads((folder / "grown/processor_config.json").read_text())["feature_extractor"]
    return edited_copy(
        folder / "grown",
        folder / "base",
        generation_config=generation,
        config={"_name_or_path": PRIVATE, "finetuning_task": PRIVATE, "forced_decoder_ids": [[1, ids["<|en|>"]]]},
        tokenizer_config={"name_or_path": PRIVATE, "cache_dir": PRIVATE, "token": PRIVATE, "language": "chinese"},
        processor_config={"feature_extractor": features | {"cache_dir": PRIVATE}, "notes": PRIVATE},
        special_tokens_map={"notes": PRIVATE},
    )


def write_rows(folder, texts):
    """Write a low tone, a high tone and a quiet clip."""
    time = np.arange(16000) / 16000
    clips = [np.sin(2000 * time) / 2, np.sin(20000 * time) / 2, np.random.default_rng(0).normal(0, 0.002, 16000)]
    rows = []
    for number, (samples, text) in enumerate(zip(clips, texts, strict=True)):
        soundfile.write(folder / f"{number}.wav", samples, 16000)
        rows.append({"key": str(number), "source": str(folder / f"{number}.wav"), "target": text})
    return rows


@pytest.fixture(scope="module")
def taught(tmp_path_factory, whisper):
    """A run that has learnt TEXTS by heart, and its export. Only a column of the training set names the language."""
    folder = tmp_path_factory.mktemp("taught")
    base = run(write_awkward_base, whisper, folder).value
    rows = write_rows(folder, TEXTS)
    write_lines(folder / "train.jsonl", [row | {"locale": "deu"} for row in rows] * 120)
    write_lines(folder / "val.jsonl", rows)
    options = ("++optim_conf.lr=0.01", "++dataset_conf.batch_size=3", "++train_conf.avg_nbest_model=1")
    cli(*tune(base, folder, folder / "out", *options, language="null")).ok()
    cli("export", folder / "out", folder / "export").ok()
    return folder


def sources(folder):
    return [row["source"] for row in json_lines(folder / "val.jsonl")]


def stock_results(folders, manifest):
    """Return the prompt and the texts of `generate`, and the texts of `pipeline`, when neither is given options."""
    from transformers import pipeline

    results = []
    for folder in folders:
        model, processor = tiny_whisper.load(folder)
        features = tiny_whisper.features(processor, json_lines(manifest)).input_features
        tokens = model.generate(features, return_dict_in_generate=True).sequences
        texts = [text.strip() for text in processor.batch_decode(model.generate(features), skip_special_tokens=True)]
        recognise = pipeline("automatic-speech-recognition", model=str(folder))
        piped = [recognise(soundfile.read(row["source"])[0])["text"].strip() for row in json_lines(manifest)]
        results.append((processor.decode(tokens[0, 1:4]), texts, piped))
    return results


@pytest.mark.learns
def test_validation_decodes_symbols_added_tokens_repeats_and_an_empty_text(taught):
    last = metrics(taught / "out", "val")[-1]
    assert (last["acc"], last["cer"], last["wer"]) == (1, 0, 0)


@pytest.mark.learns
def test_stock_generate_and_pipeline_write_what_was_taught_under_the_runs_prompt(taught):
    results = run(stock_results, [taught / "export", taught / "out"], taught / "val.jsonl").value
    assert results == [("<|de|><|transcribe|><|notimestamps|>", TEXTS, TEXTS)] * 2


def follow_readme_for_each(folder, paths):
    for path in paths:
        follow_readme(folder, str(path))


def readme_texts(folder, paths):
    lines = run(follow_readme_for_each, folder, paths).ok().output.splitlines()
    return [ast.literal_eval(line)["text"].strip() for line in lines if line.startswith("{")]


@pytest.mark.learns
def test_the_readme_writes_what_was_taught_also_from_stereo_at_another_rate(tmp_path, taught):
    tone = np.sin(20000 * np.arange(48000) / 48000) / 2
    soundfile.write(tmp_path / "stereo.wav", np.stack([tone, tone], axis=1), 48000)
    assert readme_texts(taught / "export", [*sources(taught), tmp_path / "stereo.wav"]) == [*TEXTS, TEXTS[1]]


@pytest.mark.learns
def test_evaluate_and_transcribe_write_what_was_taught(tmp_path, taught):
    cli("evaluate", taught / "export", taught / "val.jsonl", "--hypotheses", tmp_path / "heard.jsonl").ok()
    assert [row["hypothesis"] for row in json_lines(tmp_path / "heard.jsonl")] == TEXTS
    printed = cli("transcribe", taught / "out", *sources(taught), "--json").ok().output
    assert [json.loads(line)["text"] for line in printed.splitlines() if line.startswith("{")] == TEXTS


def test_the_start_is_scored_as_the_base_model_is(tmp_path, taught):
    options = ("--language=de", "--json", "--hypotheses", tmp_path / "heard.jsonl")
    printed = cli("evaluate", taught / "base", taught / "val.jsonl", *options).ok().output
    assert metrics(taught / "out", "val")[0]["cer"] == pytest.approx(
        json.loads(printed.splitlines()[-1])["cer"], abs=0.01
    )


def test_a_symbol_that_was_not_taught_stays_suppressed(taught):
    vocabulary = json.loads((taught / "export/tokenizer.json").read_text())["model"]["vocab"]
    suppressed = json.loads((taught / "export/generation_config.json").read_text())["suppress_tokens"]
    assert {symbol for symbol in '"[]#' if vocabulary[symbol] in suppressed} == {"#"}


def test_an_export_holds_no_path_note_or_transcript(taught):
    files = {path.name: path.read_bytes() for path in (taught / "export").iterdir()}
    secrets = [PRIVATE, str(taught), "[b] 1111", "chinese", "forced_decoder_ids"]
    assert not [(name, secret) for name in files for secret in secrets if secret.encode() in files[name]]


def test_a_folder_with_the_base_models_settings_exports_the_runs_language(tmp_path, whisper, corpus):
    """Earlier releases copied the base model's generation_config.json into the output folder."""
    generation = {"language": "zh", "task": "translate"} | NO_TIMESTAMPS
    base = edited_copy(whisper, tmp_path / "base", generation_config=generation)
    cli(*tune(base, corpus, tmp_path / "out", tiny_whisper.WITHOUT_DECODING, language="German")).ok()
    stored = tmp_path / "out/generation_config.json"
    stored.write_text((base / stored.name).read_text().ljust(stored.stat().st_size))  # the ledger has its size
    cli("export", tmp_path / "out", tmp_path / "export").ok()

    manifest = write_lines(tmp_path / "few.jsonl", json_lines(corpus / "val.jsonl")[:3])
    [(prompt, greedy, piped)] = run(stock_results, [tmp_path / "export"], manifest).value
    assert prompt == "<|de|><|transcribe|><|notimestamps|>"
    # This model is nearly random, so five beams would give other texts.
    assert readme_texts(tmp_path / "export", [row["source"] for row in json_lines(manifest)]) == piped == greedy


@pytest.mark.matrix
@pytest.mark.learns
def test_whisper_tiny_learns_symbols_a_chinese_start_and_silence(tmp_path):
    skip_unless_on_the_hub("openai/whisper-tiny")
    texts = ['we call it "bear" [noise]', "熊 bear", ""]
    rows = write_rows(tmp_path, texts)
    write_lines(tmp_path / "train.jsonl", rows * 30)
    write_lines(tmp_path / "val.jsonl", rows)
    options = ("++optim_conf.lr=1e-4", "++dataset_conf.batch_size=3", "++freeze_param=encoder")
    cli(*tune("openai/whisper-tiny", tmp_path, tmp_path / "out", *options, "++train_conf.avg_nbest_model=1")).ok()
    assert metrics(tmp_path / "out", "val")[-1]["cer"] == 0
    cli("export", tmp_path / "out", tmp_path / "export").ok()
    assert readme_texts(tmp_path / "export", sources(tmp_path)) == texts

    if not OPENAI_WHISPER.is_dir():
        pytest.skip("FunASR's Whisper class needs openai-whisper, which `make test-matrix` installs")
    cli("export", tmp_path / "out", tmp_path / "funasr", "--format=funasr").ok()
    decoded, _ = run(with_openai_whisper, stock_decode, sources(tmp_path), model=str(tmp_path / "funasr")).value
    assert decoded == texts


def texts_if_everything_counts_as_no_speech(folder, sources, output):
    from ds_train.backends.huggingface.whisper import transcriber
    from ds_train.cli import main

    transcriber._SKIPPING_SILENCE |= {"no_speech_threshold": 0.0, "logprob_threshold": 0.0}
    main(["transcribe", str(folder), *map(str, sources), "--language", "en", "--output-dir", str(output)])
    return [(output / f"{source.stem}.txt").read_text().strip() for source in sources]


def test_a_single_word_is_never_skipped_as_noise(tmp_path, whisper, corpus):
    speech = np.concatenate([soundfile.read(row["source"])[0] for row in json_lines(corpus / "val.jsonl")])
    word = np.pad(speech[:5000], 16000)
    clips = {"word": word, "in_noise": word + np.random.default_rng(0).normal(0, 0.04, len(word))}
    clips["sentence"] = speech[:44000]
    for name, samples in clips.items():
        soundfile.write(tmp_path / f"{name}.wav", samples, 16000)
    sources = [tmp_path / f"{name}.wav" for name in clips]
    texts = run(texts_if_everything_counts_as_no_speech, whisper, sources, tmp_path / "out").value
    assert list(map(bool, texts)) == [True, True, False]
