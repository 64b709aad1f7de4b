"""Chat manifests are read as any other. A chat whose audio would not reach the model is a bad utterance."""

import json
from dataclasses import replace

import pytest

from tests.support import corpora
from tests.support.one_launch import cli_all
from tests.support.processes import cli, command_line, run
from tests.support.runs import RECIPES, assert_close, hook, json_lines, ledger, metrics, recipe, write_lines

START = "<|startofspeech|>"
END = "<|endofspeech|>"


def chat(*prompts, **more):
    messages = [{"role": "system", "content": "ASR"}]
    for number, prompt in enumerate(prompts, start=1):
        messages += [{"role": "user", "content": prompt}, {"role": "assistant", "content": str(number)}]
    return {"messages": messages, "speech_length": 80, "text_length": 1, **more}


def nano(families, folder, manifest, *overrides):
    short = ("++train_conf={max_epoch:1,avg_nbest_model:0}", "++max_length=3", "++max_new_tokens=3")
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
    rows = [
        chat(good),
        chat("Say:", speech_length=0),
        chat("Say:"),
        chat(good, "Again."),
        chat(f"{START}!gone.wav{END}"),
    ]
    manifest = write_lines(tmp_path / "m.jsonl", rows)
    cli(*nano(families, tmp_path, manifest, "++train_conf.decode=true")).ok()
    listed = {row["line"]: row["reason"] for row in json_lines(tmp_path / "out/bad_data.jsonl")}
    assert listed.keys() == {2, 3, 5}
    assert "min_source_length" in listed[2]
    assert "holds no audio" in listed[3]
    assert "gone.wav" in listed[5]
    assert metrics(tmp_path / "out", "val")[0]["utterances"] == 2


def failures_by_line(path, dataset, index_ds):
    """For each chat, what loading says and what `check` says."""
    from ds_train.backends.funasr.backend import FunasrModel
    from ds_train.config.parsing import parse_settings
    from ds_train.config.recipe import load_recipe
    from ds_train.data.corpus import Corpus
    from ds_train.speech.audio.clips import BadUtterance

    rates = ["++dataset_conf.audio_adaptor_downsample_rate=2", "++dataset_conf.audio_encoder_downsample_rate=4"]
    classes = [f"++dataset={dataset}", f"++dataset_conf.index_ds={index_ds}", "++dataset_conf.max_bad_fraction=1"]
    values = load_recipe(str(RECIPES), "fun_asr_nano", [*rates, *classes, "++output_dir=out"])
    opened = FunasrModel(values).open_dataset(path, parse_settings(values), training=True)
    failures = {"load": {}, "verify": {}}
    for method, found in failures.items():
        for row in Corpus([opened]).usable_ids():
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
        (chat("Say:", speech_length=10**6), None),  # it is over the limit on length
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
def test_audio_whose_error_the_dataset_swallows_is_listed_with_that_reason(tmp_path, families, wav):
    rows = [chat(f"{START}!{wav}{END}"), chat(f"{START}!{tmp_path}/gone.m4a{END}")]
    found = run(failures_by_line, write_lines(tmp_path / "m.jsonl", rows), "FunASR", "FunASR").value["load"]
    assert list(found) == [f"{tmp_path}/m.jsonl, line 2"]
    assert "limits" not in found[f"{tmp_path}/m.jsonl, line 2"]


def ours_and_funasrs(path, index_ds):
    from funasr.register import tables

    from ds_train.backends.funasr.data.chats import RULES_BY_MODULE, ChatIndex
    from ds_train.speech.corpus.index import ManifestIndex

    reader = tables.index_ds_classes[index_ds]
    limits = {"max_source_length": 900, "max_target_length": 50}
    ours = ChatIndex(ManifestIndex(path), RULES_BY_MODULE[reader.__module__], limits)
    left_out = {row for each in ours.filters for row in each.rows}
    return [ours[row] for row in range(len(ours)) if row not in left_out], list(reader(str(path), **limits))


@pytest.mark.parametrize("index_ds", ["FunASR", "OpenAIIndexDSJsonl"])
def test_our_index_gives_the_entries_of_funasrs_reader(tmp_path, wav, index_ds):
    good = f"{START}!{wav}{END}"
    continued = chat(good)
    continued["messages"][2]["prev_content"] = "so far"
    rows = [
        *(chat(good, speech_length=frames, source="web", prompt=[1]) for frames in (9, 10, 900, 901, 7207, 7208)),
        chat(good, good, text_length=50, hotwords=["a"], one_pass_wer=0.5, noised=False),
        chat(good, text_length=51),
        chat(good) | {"messages": chat(good)["messages"][1:]},
        continued,
    ]
    path = write_lines(tmp_path / "m.jsonl", [row | {"key": f"u{number}"} for number, row in enumerate(rows)])
    ours, theirs = run(ours_and_funasrs, path, index_ds).value
    assert ours == theirs
    assert 3 < len(ours) < len(rows)


def test_a_byte_order_mark_loses_no_line_a_broken_one_stops_the_run_and_an_edit_is_noticed(tmp_path, families):
    clean = (families / "train_chat.jsonl").read_text()
    manifest = tmp_path / "m.jsonl"
    manifest.write_text(clean + '{"messages": [\n')
    cli(*nano(families, tmp_path, manifest)).refused("m.jsonl, line 41: not valid JSON")

    manifest.write_text(clean, encoding="utf-8-sig", newline="\r\n")
    cli(*nano(families, tmp_path, manifest)).ok()
    assert metrics(tmp_path / "out", "val")[0]["utterances"] == 40

    rows = json_lines(families / "train_chat.jsonl")
    rows[7]["messages"][-1]["content"] = "9"
    output = cli(*nano(families, tmp_path, write_lines(manifest, rows), "++train_conf.max_epoch=2")).ok().output
    assert "the training data, the batching or the seed has changed" in output
    assert "the validation set has changed" in output


def with_the_fingerprints_of_format_1(*arguments):
    """As that release did, FunASR's own reader reads the chats, and their lengths make the fingerprint."""
    import ds_train.backends.funasr.backend  # noqa: F401  (it reads the rules as it is imported)
    from ds_train.backends.funasr.data.chats import RULES_BY_MODULE
    from ds_train.data.seeds import fingerprint_of
    from ds_train.startup import job

    RULES_BY_MODULE.clear()
    current = job._fingerprints

    def as_stored_then(unplanned, loaders):
        (loader,) = loaders.validation.values()
        return replace(current(unplanned, loaders), validation=fingerprint_of(loader.corpus.fingerprint))

    job._fingerprints = as_stored_then
    command_line(*arguments)


@pytest.mark.matrix
def test_a_run_on_chats_of_format_1_carries_on_in_mid_epoch_with_its_ranking(tmp_path, families):
    too_long = chat(f"{START}!a.wav{END}", speech_length=10**6)
    manifest = write_lines(tmp_path / "m.jsonl", [too_long, *json_lines(families / "train_chat.jsonl")[:8]])
    options = ("++train_conf.max_epoch=2", "++dataset_conf={batch_type:example,batch_size:2}")
    arguments = nano(families, tmp_path, manifest, *options)
    stopped = run(with_the_fingerprints_of_format_1, *arguments, hook("SignalAt", step=6))
    assert stopped.statuses == [143], stopped.output
    assert "has changed" not in cli(*arguments).ok().output
    assert len(ledger(tmp_path / "out")["checkpoints"]) == 2
    run(with_the_fingerprints_of_format_1, *nano(families, tmp_path / "whole", manifest, *options)).ok()
    assert_close(tmp_path / "out/model.pt", tmp_path / "whole/out/model.pt")


@pytest.mark.matrix
def test_a_chat_model_trains_on_shards_as_on_the_chats_that_they_stand_for(tmp_path, families):
    rows = json_lines(families / "train.jsonl")[:8]
    chats = []
    for row in rows:
        said = {"user": f"语音转写：{START}!{row['source']}{END}", "assistant": row["target"]}
        chats.append({"messages": [{"role": role, "content": content} for role, content in said.items()]})
    cli_all(
        nano(families, tmp_path, corpora.webdataset(tmp_path, rows), "++train_conf.decode=true"),
        nano(families, tmp_path / "chats", write_lines(tmp_path / "m.jsonl", chats)),
    )
    assert_close(tmp_path / "out/model.pt", tmp_path / "chats/out/model.pt")
