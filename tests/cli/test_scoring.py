"""`evaluate` in this process, on real corpora, with models that give the transcripts that a test chooses."""

import json
import logging
from types import SimpleNamespace

import jiwer
import numpy as np
import pytest
import soundfile
import torch
import yaml

from ds_train import backends
from ds_train.checkpoint.ledger import Checkpoint, Ledger
from ds_train.cli import demo, doctor, evaluate, models, report, status
from ds_train.cli.arguments import parse
from ds_train.config.parsing import parse_settings
from ds_train.data.filters import length_filters
from ds_train.hooks.events import Transcript
from ds_train.monitoring.report.examples import Example, add_examples, read_examples
from ds_train.speech.corpus.index import ManifestIndex
from ds_train.speech.dataset import SpeechDataset
from ds_train.speech.word_lists import read_terms
from ds_train.utils import log as logs
from ds_train.utils.errors import UserError
from tests.support.runs import json_lines, snapshot, write_lines


class Utterances(SpeechDataset):
    load = collate = verify = None

    def __init__(self, path, settings):
        index = ManifestIndex(path)
        super().__init__(index, length_filters(settings.dataset_conf, index.source_len, index.target_len))

    def text(self, row):
        return self.index[row].text

    def clip(self, row):
        return self.index.clip(row)


class Bench:
    """Stands in for the back ends. Everything else is the command's own."""

    def __init__(self, folder, capsys):
        self.folder, self._capsys = folder, capsys
        self.hypotheses, self.recipes, self.hubs = {}, {}, {}
        soundfile.write(folder / "call.wav", np.full(16000 * 3, 0.1), 16000)

    def model(self, name, hypotheses=("a",), **recipe):
        (self.folder / name).mkdir(parents=True)
        (self.folder / name / "config.yaml").write_text(yaml.safe_dump(recipe))
        self.hypotheses[name] = hypotheses

    def corpus(self, name, references=("a",), **columns):
        rows = [
            {"source": str(self.folder / "call.wav"), "target": text}
            | {key: each[row] for key, each in columns.items()}
            for row, text in enumerate(references)
        ]
        (self.folder / name).parent.mkdir(exist_ok=True)
        return write_lines(self.folder / name, rows)

    def text(self, *arguments):
        assert evaluate.run(parse(["evaluate", *map(str, arguments)])) == 0
        return self._capsys.readouterr().out

    def json(self, *arguments):
        return json.loads(self.text(*arguments, "--json"))

    def backend(self, name, hub):
        def find_model(name, hub):
            self.hubs[name] = hub
            return self.folder / name if (self.folder / name).is_dir() else self.folder / "hub" / name

        def read_model_folder(folder):
            return yaml.safe_load((folder / "config.yaml").read_text()) | {"init_param": "model.pt"}

        kind = Funasr if "funasr" in name else Whisper
        return kind(find_model=find_model, read_model_folder=read_model_folder)

    def load(self, named, batch_size, trusts_code):
        name = str(named.folder.resolve().relative_to(self.folder))
        self.recipes[name] = named.recipe
        transcriber = SimpleNamespace(
            device=torch.device("cpu"),
            batch_size=4,
            unload=lambda: None,
            transcribe=lambda corpus, ids: {each: self.hypotheses[name][each] for each in ids},
        )
        settings = parse_settings({"dataset_conf": named.recipe["dataset_conf"]})
        return models.LoadedModel(SimpleNamespace(open_for_decoding=Utterances), settings, transcriber)


class Whisper(SimpleNamespace):
    primary_metric = "wer"


class Funasr(SimpleNamespace):
    primary_metric = "cer"


@pytest.fixture
def bench(tmp_path, monkeypatch, capsys, caplog):
    bench = Bench(tmp_path, capsys)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(backends, "for_model", bench.backend)
    monkeypatch.setattr(models, "load", bench.load)
    monkeypatch.setattr(evaluate, "start_process", lambda **_: None)
    monkeypatch.setattr(logs.log, "handlers", [logs._screen])
    caplog.set_level(logging.INFO, logs.log.name)
    return bench


def as_export(folder):
    (folder / "model.pt").touch()
    (folder / "README.md").write_text("# A model trained with ds-train\n")
    return folder


def as_run(folder, scores):
    checkpoints = [Checkpoint(name=f"model.pt.ep{step}", step=step, scores=each) for step, each in enumerate(scores, 1)]
    (folder / "ledger.json").write_text(Ledger(checkpoints=checkpoints, ranked_by="cer").model_dump_json())
    return folder


@pytest.mark.parametrize("sentence", ["เราจะไปโรงพยาบาลตอนกลางและ", "ཀ་ཁ་ག་ང་ཅ་ཆ་ཇ་ཉ", "今天天气很好我们出去玩"])
def test_cer_decides_for_a_script_without_spaces(bench, sentence):
    references = [sentence] * 20
    slips = [sentence[:-1] + sentence[0]] * 20
    bench.model("a", slips)
    bench.model("b", ["x"] * 14 + references[14:])
    result = bench.json("a", bench.corpus("val.jsonl", references), "--against", "b")
    assert (result["against"]["verdict"], result["against"]["verdict_by"]) == ("better", "cer")
    assert result["cer"] == pytest.approx(100 * jiwer.cer(sentence.replace("་", ""), slips[0].replace("་", "")))


@pytest.mark.parametrize(("other", "rate"), [("b", "wer"), ("funasr_b", "cer")])
def test_wer_decides_for_english_if_a_model_is_whisper(bench, other, rate):
    bench.model("funasr_a")
    bench.model(other)
    assert bench.json("funasr_a", bench.corpus("val.jsonl"), "--against", other)["against"]["verdict_by"] == rate


def test_empty_references_give_inserted_words_and_no_rate(bench):
    bench.model("a", ["thank you"] * 8, dataset_conf={"min_target_length": 1})
    bench.model("b", ["thanks for watching this"] * 8)
    noise = bench.corpus("noise.jsonl", [""] * 8)
    result = bench.json("a", noise, "--against", "b", "--by", "duration")
    against, (group,) = result["against"], result["by"]["groups"].values()
    for scores, words in ((result, 16), (against, 32), (group, 16), (group["against"], 32)):
        assert (scores["cer"], scores["wer"], scores["inserted_words"]) == (None, None, words)
    assert (against["cer_interval"], against["wer_interval"]) == (None, None)
    assert against["inserted_words_interval"] == [-16, -16]
    assert (against["verdict"], against["verdict_by"]) == ("better", "inserted_words")

    alone, compared = bench.text("a", noise), bench.text("a", noise, "--against", "b")
    assert "16 words inserted" in alone
    assert "better on this set, by 16 inserted words" in compared
    assert not any(rate in alone + compared for rate in ("CER", "WER"))


def test_groups_keep_any_name_and_an_empty_one_has_no_rate(bench):
    bench.model("a", ["a b", "a x", "oh no"])
    corpus = bench.corpus("val.jsonl", ["a b", "a b", ""], intent=["auth", "reset_password", "api_key"])
    groups = bench.json("a", corpus, "--by", "intent")["by"]["groups"]
    assert [(name, each["wer"]) for name, each in groups.items()] == [
        ("reset_password", 50),
        ("auth", 0),
        ("api_key", None),
    ]
    assert "2 words inserted" in bench.text("a", corpus, "--by", "intent")


def test_a_validation_set_named_auth_is_in_the_status_and_the_reports_examples(bench, capsys):
    bench.model("run")
    folder = as_run(bench.folder / "run", [{"auth": {"cer": 7.0}}])
    status.run(parse(["status", "run", "--json"]))
    assert json.loads(capsys.readouterr().out)["scores"] == {"auth": {"cer": 7.0}}
    examples = [Example(key="k", reference="a", hypotheses={0: "b"})]
    add_examples(folder, "auth", examples)
    assert read_examples(folder) == {"auth": examples}


def test_each_span_of_a_file_can_be_traced(bench):
    bench.model("a", ["one", "too free"])
    corpus = bench.corpus("val.jsonl", ["one", "two three"], start=[0, 1.5], end=[1, 2.5])
    result = bench.json("a", corpus)
    rows = json_lines(bench.folder / result["hypotheses"])
    edits = jiwer.process_characters("twothree", "toofree")
    assert rows[1] == result["worst"][0]
    assert rows[1] == vars(Transcript("call", "two three", "too free")) | {
        **{"source": str(bench.folder / "call.wav"), "start": 1.5, "end": 2.5, "channel": None},
        **{"manifest": str(corpus), "line": 2, "words": 2, "word_errors": 2, "characters": 8},
        "character_errors": edits.substitutions + edits.deletions + edits.insertions,
    }
    printed = bench.text("a", corpus)
    assert f"call.wav, 1.50 to 2.50 s ({corpus}, line 2)" in printed
    assert "2 words and 3 characters" in printed


def test_results_of_other_corpora_models_and_settings_are_all_kept(bench):
    for name in ("one/tuned", "two/tuned"):
        bench.model(name)
    german, french = bench.corpus("de/test.jsonl"), bench.corpus("fr/test.jsonl")
    commands = [
        ("one/tuned", german),
        ("one/tuned", french),
        ("two/tuned", german),
        ("one/tuned", german, "--checkpoint", "model.pt.ep1"),
        ("one/tuned", german, "--language", "de"),
        ("one/tuned", german, "--against", "two/tuned"),
        ("one/tuned", german, "--against", "one/tuned"),
        ("one/tuned", bench.folder / "de/*.jsonl"),
    ]
    written = {bench.folder / bench.json(*command)["hypotheses"] for command in commands * 2}
    assert len(written) == len(commands)
    assert written == set((bench.folder / "evaluation").iterdir())


def test_no_command_writes_into_an_export(bench, monkeypatch):
    bench.model("tuned")
    bench.model("run")
    export, corpus = as_export(bench.folder / "tuned"), bench.corpus("val.jsonl")
    as_run(bench.folder / "run", [{}])
    before = snapshot(export)

    assert bench.json("tuned", corpus)["hypotheses"].startswith("evaluation/")
    for command, arguments in [
        (evaluate, ["evaluate", "tuned", "val.jsonl", "--hypotheses", "tuned/new/heard.jsonl"]),
        (report, ["report", "run", "-o", "tuned/report.html"]),
        (demo, ["demo", "--output-dir", "tuned/demo"]),
        (doctor, ["doctor", "tuned"]),
    ]:
        with pytest.raises(UserError, match="never writes into an export"):
            command.run(parse(arguments))
    monkeypatch.chdir(export)
    bench.folder, bench.hypotheses["."] = export, ["a"]
    result = bench.json(".", corpus)
    assert (result["wer"], result["hypotheses"]) == (0, None)
    assert snapshot(export) == before


def test_the_hypotheses_do_not_replace_the_corpus(bench):
    bench.model("a")
    with pytest.raises(UserError, match="would replace the corpus"):
        bench.text("a", bench.corpus("val.jsonl"), "--hypotheses", "val.jsonl")


def test_the_recommended_checkpoint_is_scored_with_or_without_against(bench):
    bench.model("run")
    bench.model("base")
    as_run(bench.folder / "run", [{"valid": {"cer": 5.0}}, {"valid": {"cer": 9.0}}])
    corpus = bench.corpus("val.jsonl")
    flags = [(), ("--against", "base"), ("--checkpoint", "model.pt")]
    scored = [bench.json("run", corpus, *each)["checkpoint"] for each in flags]
    assert scored == ["model.pt.best", "model.pt.best", "model.pt"]


@pytest.mark.parametrize(
    ("ours", "theirs", "flags", "expected"),
    [
        ({"language": "de", "task": "translate"}, {}, (), {"language": "de", "task": "translate"}),
        ({}, {"language": False}, (), {"language": False}),  # YAML's reading of Norwegian's code
        ({"language": "de"}, {"language": "fr"}, (), {"language": "de"}),
        ({"use_itn": False}, {"text_norm": "withitn"}, (), {"use_itn": False}),
        ({"language": "de"}, {"text_norm": "woitn"}, ("--language=nl", "--itn"), {"language": "nl", "use_itn": True}),
    ],
)
def test_both_models_decode_with_the_same_language_and_tags(bench, ours, theirs, flags, expected):
    bench.model("a", **ours)
    bench.model("b", **theirs)
    bench.text("a", bench.corpus("val.jsonl"), "--against", "b", *flags)
    for recipe in (bench.recipes["a"], bench.recipes["b"]):
        assert {key: recipe[key] for key in recipe.keys() - {"dataset_conf", "init_param"}} == expected


def test_another_back_end_gets_the_language_as_a_code(bench):
    bench.model("a", language="Chinese", task="transcribe")
    bench.model("funasr")
    bench.text("a", bench.corpus("val.jsonl"), "--against", "funasr")
    assert (bench.recipes["funasr"]["language"], bench.recipes["funasr"].get("task")) == ("zh", None)


@pytest.mark.parametrize(
    ("stored", "name", "flags", "hub"),
    [
        ("hf", "paraformer-zh", (), "hf"),
        ("hf", "paraformer-zh", ("--hub", "ms"), "ms"),
        (None, "paraformer-zh", (), None),
        ("ms", "openai/whisper-tiny", (), None),
        ("hf", "iic/SenseVoiceSmall", (), None),
    ],
)
def test_a_name_is_fetched_from_the_hub_that_the_run_used(bench, stored, name, flags, hub):
    bench.model("run", hub=stored)
    bench.model(f"hub/{name}")
    for first, second in (("run", name), (name, "run")):
        bench.text(first, bench.corpus("val.jsonl"), "--against", second, *flags)
        assert bench.hubs.pop(name) == hub


def test_every_command_that_takes_a_model_takes_a_hub():
    assert parse(["transcribe", "paraformer-zh", "a.wav", "--hub", "hf"]).hub == "hf"
    for command in ([], ["check"]):
        assert parse([*command, "--hub", "hf", "++model=x"]).overrides == ["++model=x", "++hub=hf"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("terms.txt", "Ohm\n\nNew York\nohm\n北京\nunheard\n"),
        ("terms.csv", "\ufeffOur own jargon;\r\nTerm;\r\nOhm;\r\nNew York;\r\n北京;\r\nunheard;\r\n"),
        ("terms.txt", "Ohm, New York, 北京, unheard"),
    ],
)
def test_terms_get_their_recall_and_false_alarms_for_both_models(bench, name, text):
    references = ["Ohm, ohm and ohms", "new york", "我在北京", "home"]
    bench.model("a", ["ohm home and ohm", "New-York", "我 在 北 京", "ohm"])
    bench.model("b", ["ohm", "new new fork", "我在背景", "unheard"])
    (bench.folder / name).write_text(text)
    arguments = ("a", bench.corpus("val.jsonl", references), "--against", "b", "--words", name)
    result = bench.json(*arguments)
    ours, theirs = result["words"], result["against"]["words"]
    assert ours["terms"]["Ohm"] == {"occurrences": 2, "found": 2, "false_alarms": 1, "recall": 100}
    assert theirs["terms"]["unheard"] == {"occurrences": 0, "found": 0, "false_alarms": 1, "recall": None}
    assert [(each["occurrences"], each["recall"], each["false_alarms"]) for each in (ours, theirs)] == [
        (4, 100, 1),
        (4, 25, 1),
    ]
    printed = bench.text(*arguments)
    assert ["all", "4", "terms", "4", "100.0", "1", "25.0", "1"] in map(str.split, printed.splitlines())
    assert "no reference has 1 of the terms, so they have no recall: 'unheard'" in printed


def test_a_single_line_of_terms_says_how_it_was_read(tmp_path, caplog):
    (tmp_path / "terms.txt").write_text('Smith, John, "Doe, Jane"')
    with caplog.at_level(logging.INFO, logger=logs.log.name):
        assert read_terms(tmp_path / "terms.txt") == ["Smith", "John", "Doe, Jane"]
    assert "line 1 is read as 3 entries. Put a phrase that has a comma in double quotes." in caplog.text


@pytest.mark.parametrize(("text", "message"), [("", "holds no word"), ("a,1\nb,2", "2 columns"), ("a\n--", "line 2")])
def test_a_file_of_terms_that_is_unclear_is_refused_before_a_model_is_loaded(bench, text, message):
    bench.model("a")
    (bench.folder / "terms.txt").write_text(text)
    with pytest.raises(UserError, match=message):
        bench.text("a", bench.corpus("val.jsonl"), "--words", "terms.txt")
    assert not bench.recipes
