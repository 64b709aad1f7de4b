"""A chat whose audio would not reach the model is a bad utterance, and is named by its line."""

import json

import pytest

from tests.support.processes import cli, run
from tests.support.runs import RECIPES, json_lines, metrics, recipe, write_lines

START = "<|startofspeech|>"
END = "<|endofspeech|>"


def chat(*prompts, **more):
    messages = [{"role": "system", "content": "ASR"}]
    for number, prompt in enumerate(prompts, start=1):
        messages += [{"role": "user", "content": prompt}, {"role": "assistant", "content": str(number)}]
    return {"messages": messages, "speech_length": 80, "text_length": 1, **more}


def nano(families, folder, manifest, *overrides):
    short = ("++train_conf.max_epoch=1", "++max_length=3", "++max_new_tokens=3")
    return recipe(families, folder / "out", *short, *overrides, name="fun_asr_nano", train=manifest, val=manifest)


@pytest.fixture
def wav(corpus):
    return json_lines(corpus / "train.jsonl")[0]["source"]


@pytest.mark.parametrize("command", [(), pytest.param(("check",), marks=pytest.mark.matrix)], ids=str)
def test_nano_without_the_exclamation_mark_is_refused_with_the_line(tmp_path, families, command):
    manifest = tmp_path / "m.jsonl"
    manifest.write_text("\n" + (families / "train_chat.jsonl").read_text().replace(">!", ">"))
    cli(*command, *nano(families, tmp_path, manifest)).refused("40 of 40", "m.jsonl, line 2: ", "the ! before its path")


def test_a_few_chats_without_audio_are_listed_by_line_and_neither_trained_on_nor_scored(tmp_path, families, wav):
    good = f"{START}!{wav}{END}"
    rows = [chat(good), chat("Say:", text_length=0), chat("Say:"), chat(good, "Again."), chat(f"{START}!gone.wav{END}")]
    manifest = write_lines(tmp_path / "m.jsonl", rows)
    output = cli(*nano(families, tmp_path, manifest, "++train_conf.decode=true")).ok().output
    listed = {row["line"]: row["reason"] for row in json_lines(tmp_path / "out/bad_data.jsonl")}
    assert listed.keys() == {3, 5}
    assert "holds no audio" in listed[3]
    assert "gone.wav" in listed[5]
    assert metrics(tmp_path / "out", "val")[0]["utterances"] == 2
    assert "m.jsonl, line 2: FunASR's chat reader leaves this line out" in output


def failures_by_line(path, dataset, index_ds):
    """For each chat, what loading says and what `check` says."""
    from ds_train.backends.funasr.backend import FunasrModel
    from ds_train.config.parsing import parse_settings
    from ds_train.config.recipe import load_recipe
    from ds_train.speech.clips import BadUtterance

    rates = ["++dataset_conf.audio_adaptor_downsample_rate=2", "++dataset_conf.audio_encoder_downsample_rate=4"]
    classes = [f"++dataset={dataset}", f"++dataset_conf.index_ds={index_ds}", "++dataset_conf.max_bad_fraction=1"]
    values = load_recipe(str(RECIPES), "fun_asr_nano", [*rates, *classes, "++output_dir=out"])
    opened = FunasrModel(values).open_dataset(path, parse_settings(values), training=True)
    failures = {"load": {}, "verify": {}}
    for method, found in failures.items():
        for row in range(len(opened)):
            try:
                getattr(opened, method)(row)
            except BadUtterance as error:
                found[str(opened.location(row))] = str(error)
    return failures


@pytest.mark.parametrize(
    ("dataset", "index_ds"),
    [
        ("FunASR", "FunASR"),
        pytest.param("OpenAIDataset", "OpenAIIndexDSJsonl", marks=pytest.mark.matrix),
        pytest.param("OpenAIDatasetMultiTurn", "OpenAIIndexDSJsonl", marks=pytest.mark.matrix),
    ],
)
def test_each_way_of_losing_the_audio_is_named_with_its_file_and_line(tmp_path, families, wav, dataset, index_ds):
    good = f"{START}!{wav}{END}"
    unanswered = chat(good) | {"messages": chat(good)["messages"][:2]}
    cases = [
        (chat("Say:", speech_length=10**6), None),  # FunASR's reader drops it
        (chat("Say:"), "holds no audio"),
        (chat(f"{START}!{wav}"), "does not follow"),
        (chat(f"!{wav}{END}"), f"{START} is missing"),
        (chat(f"{START} !{wav}{END}"), "the ! before"),
        (chat(f"{START}!{END}"), "path is empty"),
        (chat(good + good), "several audio files"),
        (chat(f"{START}{wav}{END}", good), "the ! before"),
        (chat(f"{START}!gone.wav{END}", "Again."), "not found"),
        (unanswered, "an assistant's answer"),
        (chat(good), None),
    ]
    if dataset == "OpenAIDataset":
        cases.append((chat(good, good), "keeps only the last"))
    else:
        cases += [(chat(good, good), None), (chat(*["Hello."] * 5, good), "multiturn_num_max")]
    first = write_lines(tmp_path / "first.jsonl", [chat(good)])
    second = write_lines(tmp_path / "second.jsonl", [row for row, _ in cases])
    (tmp_path / "both.list").write_text(f"{first}\n{second}\n")

    expected = {f"{second}, line {line}": words for line, (_, words) in enumerate(cases, start=1) if words}
    for found in run(failures_by_line, tmp_path / "both.list", dataset, index_ds).value.values():
        assert found.keys() == expected.keys()
        assert all(words in found[where] for where, words in expected.items()), json.dumps(found, indent=1)


@pytest.mark.matrix
def test_audio_that_funasrs_loader_fails_on_is_listed_with_that_reason(tmp_path, families, wav):
    rows = [chat(f"{START}!{wav}{END}"), chat(f"{START}!{tmp_path}/gone.m4a{END}")]
    found = run(failures_by_line, write_lines(tmp_path / "m.jsonl", rows), "FunASR", "FunASR").value["load"]
    assert list(found) == [f"{tmp_path}/m.jsonl, line 2"]
    assert "limits" not in found[f"{tmp_path}/m.jsonl, line 2"]
