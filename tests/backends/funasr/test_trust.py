"""A folder's code runs only for a user who trusts it, and an export keeps only the keys that something reads."""

import json
import shutil

import pytest
import yaml

from tests.backends.funasr.test_hub_folders import STILL, edit_config, tune
from tests.support.one_launch import cli_each
from tests.support.processes import cli, run
from tests.support.runs import RECIPES, json_lines, recipe

PRIVATE = "private_"
OWN_CODE = """
import os
from pathlib import Path

from funasr.models.paraformer.model import Paraformer as Stock
from funasr.register import tables

if "MARK" in os.environ:
    Path(os.environ["MARK"]).touch()

def suffix_of(options):
    return options["suffix"]

@tables.register("model_classes", "Paraformer")
class Paraformer(Stock):
    def __init__(self, word="", **options):
        super().__init__(**options)
        self.text = word + suffix_of(options) + options["train_conf"]["tail"]

    def inference(self, data_in, key, **options):
        return [{"key": name, "text": self.text} for name in key], {}
"""
READ_BY_OWN_CODE = ("++model_conf.word=a", "++suffix=b", "++train_conf.tail=c")
UNREAD = """
    notes wandb_project train_conf.wandb_team train_conf.wandb_project train_conf.wandb_exp_name train_conf.owner
    model_conf.notes dataset_conf.customer frontend_conf.author tokenizer_conf.description
    path corpus corpus_conf.name experiment.owner
""".split()


@pytest.fixture(scope="module")
def own_run(tmp_path_factory, corpus):
    root = tmp_path_factory.mktemp("own")
    (root / "mine.py").write_text(OWN_CODE)
    settings = ["++trust_remote_code=true", f"++remote_code={root}/mine.py", *READ_BY_OWN_CODE]
    settings += ["++hub=hf", "++beam_size=3", *(f"++{key}={PRIVATE}{key}" for key in UNREAD)]
    cli(*recipe(corpus, root / "out", *STILL, *settings, name="paraformer", train="val.jsonl")).ok()
    return root / "out"


def test_an_export_keeps_the_keys_that_are_read_and_no_others(tmp_path, corpus, own_run):
    assert (own_run / "config.yaml").read_text().count(PRIVATE) == len(UNREAD)
    cli("export", own_run, tmp_path / "export", "--trust-remote-code").ok()
    assert not any(PRIVATE.encode() in path.read_bytes() for path in (tmp_path / "export").iterdir())
    config = yaml.safe_load((tmp_path / "export/config.yaml").read_text())
    assert (config["hub"], config["beam_size"]) == ("hf", 3)
    source = json_lines(corpus / "val.jsonl")[0]["source"]
    assert "\tabc\n" in cli("transcribe", tmp_path / "export", source, "--trust-remote-code").ok().output


def needed_part_of(values):
    from ds_train.backends.funasr.export.needed_keys import only_needed
    from ds_train.backends.funasr.loading.own_code import OwnCode

    return only_needed(values, OwnCode())


def test_the_options_of_a_component_that_is_not_used_are_dropped():
    unused = {"specaug_conf": {"notes": PRIVATE}, "dataset_conf": {"preprocessor_speech_conf": {"noise_path": PRIVATE}}}
    assert run(needed_part_of, {"model": "Transformer", **unused}).value == {"model": "Transformer", "dataset_conf": {}}


def keys_lost_by_each(paths):
    from omegaconf import OmegaConf

    def names(values, section=""):
        if isinstance(values, list):
            return {name for item in values for name in names(item, section)}
        if not isinstance(values, dict):
            return set()
        return {name for key, item in values.items() for name in (section + key, *names(item, f"{section}{key}."))}

    recipes = {path.stem: OmegaConf.to_container(OmegaConf.load(path)) for path in paths}
    return {stem: names(values) - names(needed_part_of(values)) for stem, values in recipes.items()}


def test_no_family_loses_a_key_that_funasr_reads():
    lost = run(keys_lost_by_each, sorted(RECIPES.glob("*.yaml"))).value
    assert {stem: keys for stem, keys in lost.items() if keys} == {
        "llm_asr2": {"audio_encoder_conf.stride"},  # of its stand-in encoder, which is not imported here
        "seaco_paraformer": {"model_conf.seaco_length_normal", "train_conf.find_unused_parameters"},  # never read
    }


def test_commands_run_a_folders_code_only_with_trust(tmp_path, corpus, own_run):
    export, train, evaluate = cli_each(
        ("export", own_run, tmp_path / "export"),
        tune(corpus, own_run, tmp_path / "out"),
        ("evaluate", own_run, corpus / "val.jsonl"),
        env={"MARK": str(tmp_path / "mark")},
    )
    export.refused("mine.py", "--trust-remote-code")
    train.refused("mine.py", "++trust_remote_code=true")
    evaluate.refused("mine.py", "--trust-remote-code")
    assert list(tmp_path.iterdir()) == []


def refusals(folders):
    from ds_train.backends.funasr.backend import FunasrBackend
    from ds_train.utils.errors import UserError

    backend = FunasrBackend()
    found = []
    for folder in folders:
        try:
            values = backend.read_model_folder(folder)
            backend.refuse_untrusted_code(values)
            backend.build_model(values)
            found.append("")
        except UserError as error:
            found.append(str(error))
    return found


def test_other_ways_to_run_code_are_refused_or_have_no_effect(tmp_path, families, own_run):
    def folder_with(name, config):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.yaml").write_text(yaml.safe_dump(config))
        shutil.copy(own_run / "model.pt", tmp_path / name)
        return tmp_path / name

    trusting = shutil.copytree(own_run, tmp_path / "trusting")
    edit_config(trusting, {"trust_remote_code": True})
    nano = yaml.safe_load((RECIPES / "fun_asr_nano.yaml").read_text())
    cases = {
        "mine.py": own_run,
        "llm_conf.load_kwargs.trust_remote_code": folder_with(
            "llm", nano | {"llm_conf": nano["llm_conf"] | {"load_kwargs": {"trust_remote_code": True}}}
        ),
        "trusting/mine.py": folder_with(
            "nesting", nano | {"audio_encoder": str(trusting), "audio_encoder_conf": {"hub": "ms"}}
        ),
        "feature_encoder_spec": folder_with(
            "spec", {"model": "Emotion2vec", "model_conf": {"audio": {"feature_encoder_spec": "print(1)"}}}
        ),
        "model=GLMASR": folder_with("wrapper", {"model": "GLMASR"}),
    }
    found = run(refusals, list(cases.values()), env={"MARK": str(tmp_path / "mark")}).value
    for words, message in zip(cases, found, strict=True):
        assert words in message
        assert "--trust-remote-code" in message
    assert not (tmp_path / "mark").exists()


def fetch_from_a_mock_hub(folder):
    import importlib
    from unittest import mock

    from ds_train.backends.funasr.backend import FunasrBackend

    hub = importlib.import_module("modelscope.hub.snapshot_download")
    with (
        mock.patch.object(hub, "snapshot_download", return_value=str(folder)),
        mock.patch("funasr.utils.install_model_requirements.install_requirements") as install,
    ):
        backend = FunasrBackend()
        backend.read_model_folder(backend.find_model("someone/model"))
    return install.called


def test_a_hubs_model_cannot_trust_itself(tmp_path, own_run):
    folder = shutil.copytree(own_run, tmp_path / "model")
    edit_config(folder, {"trust_remote_code": True})
    (folder / "requirements.txt").write_text("")
    assert not run(fetch_from_a_mock_hub, folder, env={"MARK": str(tmp_path / "mark")}).value
    assert not (tmp_path / "mark").exists()


@pytest.mark.matrix
def test_a_pretrained_components_folder_is_exported_without_its_origins(tmp_path, families):
    llm = shutil.copytree(families / "llm", tmp_path / "llm")
    values = json.loads((llm / "config.json").read_text())
    (llm / "config.json").write_text(json.dumps(values | {"_name_or_path": f"/home/{PRIVATE}/llm"}))
    private = (f"++notes={PRIVATE}", f"++train_conf.wandb_team={PRIVATE}")
    cli(*recipe(families, tmp_path / "encoder", *STILL, *private, name="sensevoice", train="val.jsonl")).ok()
    parts = [f"++{section}.init_param_path={llm}" for section in ("llm_conf", "tokenizer_conf")]
    parts += [f"++audio_encoder={tmp_path}/encoder", "++audio_encoder_conf.hub=ms"]
    cli(*recipe(families, tmp_path / "out", *STILL, *parts, name="fun_asr_nano", train="val.jsonl")).ok()
    cli("export", tmp_path / "out", tmp_path / "export").ok()
    texts = [path.read_bytes() for path in (tmp_path / "export").rglob("*") if path.is_file()]
    assert not any(word.encode() in text for word in (PRIVATE, str(tmp_path)) for text in texts)
