"""Validation, `evaluate`, `transcribe` and an export's own example decode with what the run was taught."""

import jiwer
import pytest

from ds_train.metrics.normalization import words
from tests.support.family_assets import stock_chat_decode
from tests.support.marks import matrix
from tests.support.processes import cli, run
from tests.support.runs import RECIPES, follow_readme, json_lines, metrics, recipe, stock_decode, write_lines

# An untrained model's text changes with any of its inputs, so no tag or prompt can be wrong unnoticed.
STILL = ("++optim_conf.lr=0.0", "++train_conf.max_epoch=1", "++train_conf.avg_nbest_model=1")
SCORED = (*STILL, "++train_conf.decode=true", "++frontend_conf.dither=0")
ENGLISH_WITH_ITN = {"text_language": "<|en|>", "with_or_wo_itn": "<|withitn|>"}


def stock_texts(folder, calls):
    from funasr import AutoModel

    model = AutoModel(model=str(folder), device="cpu", disable_update=True, disable_pbar=True, ncpu=1)
    return [model.generate(source, **options)[0]["text"] for source, options in calls]


def evaluated(folder, manifest, heard, *flags):
    cli("evaluate", folder, manifest, "--hypotheses", heard, *flags).ok()
    return [row["hypothesis"] for row in json_lines(heard)]


@pytest.fixture(scope="module")
def sensevoice(tmp_path_factory, families):
    """A run that was taught English with text normalisation, and the texts that its validation lines should get."""
    root = tmp_path_factory.mktemp("sensevoice")
    lines = json_lines(families / "val.jsonl")
    train = write_lines(root / "train.jsonl", [line | ENGLISH_WITH_ITN for line in lines[:3]])
    cases = [
        (ENGLISH_WITH_ITN, "en", True),
        ({"text_language": "<|zh|>", "with_or_wo_itn": "<|woitn|>"}, "zh", False),
        ({"language": "Chinese"}, "zh", True),
        ({"with_or_wo_itn": "<|woitn|>"}, "en", False),
    ]
    line = lines[0]
    val = write_lines(root / "val.jsonl", [line | tags | {"key": str(n)} for n, (tags, *_) in enumerate(cases)])
    cli(*recipe(families, root / "out", *SCORED, name="sensevoice", train=train, val=val)).ok()
    calls = [(line["source"], {"language": language, "use_itn": itn}) for _, language, itn in cases]
    expected = run(stock_texts, root / "out", calls).value
    assert len(set(expected)) == len(expected)
    return root, line["source"], expected


def test_sensevoice_is_scored_with_each_lines_tags(tmp_path, sensevoice):
    root, _, expected = sensevoice
    assert evaluated(root / "out", root / "val.jsonl", tmp_path / "heard") == expected
    references = [line["target"] for line in json_lines(root / "val.jsonl")]
    cer = 100 * jiwer.cer(references, ["".join(words(text)) for text in expected])
    assert metrics(root / "out", "val")[-1]["cer"] == pytest.approx(cer)


@pytest.mark.parametrize("flags", [(), matrix(("--format", "onnx"))])
def test_an_export_of_sensevoice_serves_what_it_was_taught(tmp_path, sensevoice, flags):
    root, source, expected = sensevoice
    cli("export", root / "out", tmp_path / "export", *flags).ok()
    assert repr(expected[0]) in run(follow_readme, tmp_path / "export", source).ok().output
    if not flags:
        assert run(stock_decode, [source], model=str(tmp_path / "export")).value[0] == expected[:1]


def transcribed(folder, source, changes):
    import soundfile
    import torch

    from ds_train.backends.funasr.backend import FunasrBackend

    backend = FunasrBackend()
    texts = []
    for change in changes:
        transcriber = backend.build_model(backend.read_model_folder(folder) | change).as_transcriber(
            torch.device("cpu"), 4
        )
        transcriber.load(backend.read_weights(folder, "model.pt").items())
        texts += transcriber.transcribe_samples([soundfile.read(source, dtype="float32")[0]])
    return texts


def test_audio_without_tags_gets_the_taught_ones_or_those_asked_for(sensevoice):
    root, source, expected = sensevoice
    changes = [{}, {"language": "zh", "use_itn": False}, {"language": "Chinese"}, {"use_itn": False}]
    assert run(transcribed, root / "out", source, changes).value == expected


def choices_for(cases):
    import torch

    from ds_train.backends.funasr.backend import FunasrModel
    from ds_train.config.parsing import parse_settings
    from ds_train.config.recipe import load_recipe
    from ds_train.data.corpus import Corpus

    found = []
    for name, manifest, overrides in cases:
        values = load_recipe(str(RECIPES), name, overrides)
        model = FunasrModel(values)
        corpus = Corpus([model.open_dataset(manifest, parse_settings(values), training=True)])
        found.append(model.as_transcriber(torch.device("cpu"), 4).decoding_choices(corpus))
    return found


def test_decoding_choices_are_empty_where_the_recipe_alone_decides(families, sensevoice):
    plain, tagged = families / "val.jsonl", sensevoice[0] / "train.jsonl"
    cases = [
        ("conformer", tagged, []),
        ("sensevoice", plain, []),
        ("sensevoice", tagged, ["++language=en", "++use_itn=true"]),
        ("fun_asr_nano", plain, ["++language=English"]),
        ("sensevoice", tagged, []),
        ("fun_asr_nano", families / "val_chat.jsonl", []),
    ]
    assert run(choices_for, cases).value == ["", "", "", "", "language=en, text_norm=withitn", "prompt=the line's"]


@pytest.mark.matrix
def test_nano_is_scored_and_served_with_the_prompt_that_it_was_taught(tmp_path, families):
    chats = json_lines(families / "val_chat.jsonl")[:3]
    plain = write_lines(tmp_path / "plain.jsonl", json_lines(families / "val.jsonl")[:3])
    manifest = write_lines(tmp_path / "chats.jsonl", chats)
    settings = (*SCORED, "++max_length=8", f"++llm_conf.init_param_path={families}/sharp_llm")
    cli(*recipe(families, tmp_path / "out", *settings, name="fun_asr_nano", train=manifest, val=manifest)).ok()
    cli("export", tmp_path / "out", tmp_path / "export").ok()

    sources = [line["source"] for line in json_lines(plain)]
    expected, _ = run(stock_chat_decode, [chat["messages"] for chat in chats], model=str(tmp_path / "export")).value
    assert expected != run(stock_decode, sources, model=str(tmp_path / "export")).value[0]
    assert evaluated(tmp_path / "out", manifest, tmp_path / "heard") == expected
    assert evaluated(tmp_path / "export", plain, tmp_path / "heard") == expected
    assert run(transcribed, tmp_path / "export", sources[0], [{}]).value == expected[:1]
    assert repr(expected[0]) in run(follow_readme, tmp_path / "export", sources[0]).ok().output


@pytest.mark.parametrize("name", ["conformer", matrix("paraformer_streaming"), matrix("seaco_paraformer")])
def test_an_exports_example_gives_the_transcript_that_was_scored(tmp_path, corpus, name):
    (line,) = lines = json_lines(corpus / "val.jsonl")[:1]
    manifest = write_lines(tmp_path / "one.jsonl", lines)
    cli(*recipe(corpus, tmp_path / "out", *SCORED, name=name, train=manifest, val=manifest)).ok()
    cli("export", tmp_path / "out", tmp_path / "export").ok()
    (scored,) = evaluated(tmp_path / "out", manifest, tmp_path / "heard")
    assert f"'text': {scored!r}" in run(follow_readme, tmp_path / "export", line["source"]).ok().output
