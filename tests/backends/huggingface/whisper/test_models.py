"""Whisper's folders, languages and decoding settings, in this process and without training."""

import json
import shutil

import pytest
import torch

from ds_train import backends
from ds_train.backends.names import model_type_of
from ds_train.checkpoint.folder import write_assets
from ds_train.config.parsing import parse_settings
from ds_train.data.corpus import Corpus
from ds_train.utils.errors import UserError
from tests.support import tiny_whisper
from tests.support.runs import json_lines, write_lines
from tests.support.tiny_whisper import NO_TIMESTAMPS, edited_copy


@pytest.fixture
def backend():
    from ds_train.backends.huggingface.whisper.backend import (
        WhisperBackend,  # here, since some tests run on transformers 4
    )

    return WhisperBackend()


@pytest.fixture
def start(tmp_path, backend, corpus):
    """Return a function that does what start-up does, for a corpus whose lines have these fields."""

    def start(base, *fields, resumes=False, **recipe):
        rows = [row | extra for row, extra in zip(json_lines(corpus / "val.jsonl"), fields, strict=False)]
        manifest = write_lines(tmp_path / f"{len(list(tmp_path.glob('*.jsonl')))}.jsonl", rows)
        given = {"model": str(base), "output_dir": str(tmp_path / "out"), "dataset_conf": {"pack": False}}
        recipe = backend.resolve_recipe(given | recipe)
        settings = parse_settings(recipe)
        model = backend.build_model(recipe)
        model.load_initial_weights(settings, resumes=resumes)
        dataset = model.open_dataset(manifest, settings, training=True)
        write_assets(model.assets(settings.output_dir), settings.output_dir)
        second = backend.build_model(recipe)
        second.decode_as(model)
        return dataset, second.as_transcriber(torch.device("cpu"), 4)

    return start


def settings_in(folder):
    return json.loads((folder / "generation_config.json").read_text())


def first_labels(folder, dataset):
    tokenizer = tiny_whisper.load(folder)[1].tokenizer
    return [tokenizer.decode(dataset.load(row)[1][:1]) for row in Corpus([dataset]).usable_ids()]


def test_language_stands_in_for_a_label_that_the_model_does_not_know(start, whisper, monkeypatch):
    from ds_train.utils.log import log

    warnings = []
    monkeypatch.setattr(log, "warning", warnings.append)
    lines = [{"locale": "ug"}, {"language": 3}, {"language": 7, "locale": "zh-CN"}, {"lang": "en"}]
    dataset, _ = start(whisper, *lines, language="de")
    assert first_labels(whisper, dataset) == ["<|de|>", "<|de|>", "<|zh|>", "<|en|>"]
    [warning] = warnings
    assert "language=de stands in for 'ug', '3'" in warning
    assert "2 utterances" in warning


def test_without_a_stand_in_the_error_asks_for_one(start, whisper):
    with pytest.raises(UserError, match="does not know the language 'ug'; set `language`"):
        Corpus([start(whisper, {"locale": "ug"})[0]])


def test_other_spellings_reach_whispers_tags(tmp_path, start, whisper):
    codes = {"jv": "jw", "nb-NO": "no", "fil": "tl", "deu": "de", "cmn_hans_cn": "zh", "Mandarin Chinese": "zh"}
    codes |= {"Cantonese": "zh", "arz": "ar", "Myanmar": "my"}
    tags = {f"<|{code}|>": number for number, code in enumerate(sorted(set(codes.values())))}
    base = edited_copy(whisper, tmp_path / "base", generation_config={"lang_to_id": tags})
    dataset, _ = start(base, *({"language": label} for label in codes))
    assert [int(dataset.load(row)[1][0]) for row in range(len(codes))] == [tags[f"<|{c}|>"] for c in codes.values()]
    assert start(base, {}, language="nb-NO")[0].language(0) == "<|no|>"


@pytest.mark.parametrize(
    ("lines", "language", "for_audio", "for_lines"),
    [
        ([{}, {}], "de", "de", "de"),
        ([{"locale": "de"}, {"locale": "deu"}], None, "de", "de"),
        ([{"locale": "de"}, {"locale": "de"}], "en", "de", "de"),
        ([{"locale": "en"}, {}], "de", None, "de"),
        ([{"locale": "en"}, {}], None, None, None),
    ],
)
def test_only_a_run_of_one_language_forces_it(
    tmp_path, backend, start, whisper, corpus, monkeypatch, lines, language, for_audio, for_lines
):
    base = edited_copy(whisper, tmp_path / "base", generation_config={"language": "zh", "task": "translate"})
    start(base, *lines, language=language)
    folder = tmp_path / "out"
    assert (settings_in(folder).get("language"), settings_in(folder)["task"]) == (for_audio, "transcribe")

    def languages_decoded(**flags):
        recipe = backend.read_model_folder(folder) | flags
        model = backend.build_model(recipe)
        asked = []
        monkeypatch.setattr(model.module, "generate", lambda **options: asked.append(options) or torch.ones(1, 1).int())
        transcriber = model.as_transcriber(torch.device("cpu"), 1)
        dataset = model.open_for_decoding(corpus / "val.jsonl", parse_settings(recipe))
        transcriber.transcribe_samples([dataset.samples(0)])
        transcriber.transcribe(Corpus([dataset]), [0])
        assert {options["task"] for options in asked} == {"transcribe"}
        return [options["language"] and options["language"].strip("<|>") for options in asked]

    assert languages_decoded() == [for_lines, for_lines]
    assert languages_decoded(language="de") == ["de", "de"]
    assert languages_decoded(language="auto") == [None, None]


@pytest.mark.parametrize(
    ("generation", "line", "expected"),
    [
        ({}, {"locale": "en-US"}, ""),
        ({"suppress_tokens": [2], "language": "zh", "do_sample": True, "num_beams": 1}, {"lang": "German"}, ""),
        ({"suppress_tokens": [1, 2]}, {"target": '"'}, "takes 1 out of suppress_tokens"),
        ({"begin_suppress_tokens": [256]}, {"target": ""}, "takes 256 out of begin_suppress_tokens"),
        ({"num_beams": 4, "max_length": 9}, {}, "ignores max_length; ignores num_beams"),
        ({}, {"locale": "ug"}, "ug is <|en|>"),
        ({}, {"locale": "deu"}, "deu is <|de|>"),
    ],
)
def test_decoding_choices_name_only_what_changes_a_score(tmp_path, start, whisper, generation, line, expected):
    base = edited_copy(whisper, tmp_path / "base", generation_config=generation)
    dataset, transcriber = start(base, {}, line, language="en")
    assert transcriber.decoding_choices(Corpus([dataset])) == expected


def test_a_resumed_run_still_decodes_what_its_earlier_data_taught(tmp_path, start, whisper):
    base = edited_copy(whisper, tmp_path / "base", generation_config={"suppress_tokens": [0, 1, 2]})  # ! " #
    start(base, {"target": '"'}, language="en")
    start(base, {"target": "#"}, language="en", resumes=True)
    assert settings_in(tmp_path / "out")["suppress_tokens"] == [0]


def test_the_initial_weights_are_decoded_as_the_base_model_is(tmp_path, start, whisper, corpus):
    greedy = edited_copy(whisper, tmp_path / "greedy", generation_config=NO_TIMESTAMPS)
    base = edited_copy(greedy, tmp_path / "base", generation_config={"num_beams": 3, "no_repeat_ngram_size": 1})
    dataset, transcriber = start(base, {}, {}, language="en")
    decoded = []
    for are_initial in (True, False):
        transcriber.load(tiny_whisper.state_dict(base).items(), are_initial=are_initial)
        decoded.append(list(transcriber.transcribe(Corpus([dataset]), [0, 1]).values()))
    assert decoded == [tiny_whisper.transcribe(folder, dataset.index.path) for folder in (base, greedy)]
    assert decoded[0] != decoded[1]


def test_an_english_model_is_prompted_as_it_is_taught(tmp_path, start, whisper, corpus):
    english = {"is_multilingual": False, "lang_to_id": None, "task_to_id": None}
    base = edited_copy(whisper, tmp_path / "base", generation_config=english | NO_TIMESTAMPS)
    dataset, transcriber = start(base, {}, {})
    model, processor = tiny_whisper.load(base)
    tokens = model.generate(tiny_whisper.features(processor, json_lines(dataset.index.path)).input_features)
    transcriber.load(model.state_dict().items())
    expected = [text.strip() for text in processor.batch_decode(tokens, skip_special_tokens=True)]
    assert list(transcriber.transcribe(Corpus([dataset]), [0, 1]).values()) == expected
    assert not {"lang_to_id", "language", "task"} & settings_in(tmp_path / "out").keys()


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"config": {"num_mel_bins": 128}}, "takes 128 mel bins.*feature_size=80.*Copy preprocessor_config.json"),
        ({"config": {"max_source_positions": 1500}}, "window of 3000 frames.*chunk_length=3"),
        ({"generation_config": {"no_timestamps_token_id": 267}}, "are of different models"),
    ],
)
def test_parts_of_different_models_are_named(tmp_path, start, whisper, files, message):
    with pytest.raises(UserError, match=message):
        start(edited_copy(whisper, tmp_path / "base", **files), {})


@pytest.mark.parametrize(("pattern", "part"), [("tokenizer*", "tokenizer"), ("processor*", "feature extractor")])
def test_a_missing_part_is_named(tmp_path, start, whisper, pattern, part):
    base = shutil.copytree(whisper, tmp_path / "base", ignore=shutil.ignore_patterns(pattern))
    with pytest.raises(UserError, match=f"has no {part}.*save_pretrained"):
        start(base, {})


@pytest.mark.parametrize("lacking", ["*", "model.safetensors"])
def test_a_lone_adapter_is_named(tmp_path, whisper, lacking):
    folder = shutil.copytree(whisper, tmp_path / "adapter", ignore=shutil.ignore_patterns(lacking))
    (folder / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": "openai/whisper-small"}))
    (folder / "adapter_model.safetensors").touch()
    with pytest.raises(UserError, match=r"only a LoRA adapter.*openai/whisper-small.*merge_and_unload"):
        backends.for_model(str(folder))


def test_a_cached_model_is_used_when_the_hub_fails(tmp_path, backend, whisper, monkeypatch):
    import huggingface_hub

    def fail(*arguments, **options):
        raise OSError("the proxy is down")

    snapshot = shutil.copytree(whisper, tmp_path / "models--openai--whisper-tiny/snapshots" / ("0" * 40))
    (snapshot.parents[1] / "refs").mkdir()
    (snapshot.parents[1] / "refs/main").write_text(snapshot.name)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", fail)
    assert backend.find_model("Whisper-tiny") == snapshot
    with pytest.raises(UserError, match="the proxy is down"):
        backend.find_model("openai/whisper-base")


def test_openais_models_are_whisper_on_any_hub():
    assert model_type_of({"model": "openai/whisper-tiny", "hub": "ms"}) == "whisper"
