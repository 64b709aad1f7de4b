"""The back end is chosen from a model's own files, in a folder or on the hub."""

import importlib
import json
from types import SimpleNamespace
from unittest import mock

import pytest

from ds_train import backends
from ds_train.backends.names import model_type_of
from ds_train.utils.errors import UserError
from tests.support.one_launch import run_each

CONFIG = {"config.json": json.dumps({"model_type": "hubert"})}
FUNASR = {"config.yaml": "model: Paraformer", "configuration.json": "{}", "model.pt": ""}
CASES = [
    (CONFIG | {"model.safetensors": ""}, "hubert"),
    (CONFIG | {"pytorch_model.bin": "", "configuration.json": "{}"}, "hubert"),  # as ModelScope mirrors it
    (CONFIG | {"config.yaml": "task: transcribe", "model.pt": ""}, "hubert"),  # an output folder
    (FUNASR, None),
    (FUNASR | CONFIG, None),
    ({"config.json": "{}", "config.yaml": "", "model.pt": ""}, None),
]


def folder_with(folder, files):
    folder.mkdir(parents=True)
    for name, text in files.items():
        (folder / name).write_text(text)
    return folder


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A stand-in for Hugging Face, which serves the folders in `hub.root` and lists its downloads."""
    import huggingface_hub

    hub = SimpleNamespace(root=tmp_path / "hub", cache=tmp_path / "cache", downloads=[])

    def model_info(name, **_):
        return SimpleNamespace(siblings=[SimpleNamespace(rfilename=file.name) for file in (hub.root / name).iterdir()])

    def download(name, file, **_):
        hub.downloads.append(file)
        return str(hub.root / name / file)

    monkeypatch.setattr(huggingface_hub, "model_info", model_info)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(hub.cache))
    return hub


@pytest.mark.parametrize(("files", "expected"), CASES)
@pytest.mark.parametrize("name", ["facebook/plain", "someone/whisper-like"])
def test_the_files_decide_and_not_the_name(hub, files, expected, name):
    folder = folder_with(hub.root / name, files)
    for recipe in ({"model": str(folder)}, {"model": name}, {"model": name, "hub": "hf"}):
        assert model_type_of(recipe) == expected
    assert set(hub.downloads) <= {"config.json"}


def test_a_name_on_modelscope_is_not_looked_up(hub):
    for name in ("iic/model", "someone/model"):
        folder_with(hub.root / name, CONFIG)
    assert model_type_of({"model": "iic/model"}) is None
    assert model_type_of({"model": "someone/model", "hub": "ms"}) is None
    assert not hub.downloads
    assert model_type_of({"model": "iic/model", "hub": "hf"}) == "hubert"


def chosen_with_modelscope(on_modelscope, on_hugging_face, name):
    """Return the class of the back end, if ModelScope has that folder and Hugging Face that model type, or neither."""
    from ds_train.backends import names
    from ds_train.backends.funasr.loading import hubs

    hubs.get_or_download_model_dir = mock.Mock(side_effect=[on_modelscope or OSError("no such model")])
    importlib.import_module("modelscope.hub.snapshot_download").snapshot_download = mock.Mock(side_effect=OSError)
    names._model_type_on_hugging_face = lambda *_: on_hugging_face
    try:
        return type(backends.for_model(name)).__name__
    except UserError as error:
        return str(error)


def test_any_other_name_is_looked_for_on_modelscope_and_then_on_hugging_face(tmp_path):
    funasrs, mirror = folder_with(tmp_path / "a", FUNASR), folder_with(tmp_path / "b", CONFIG)
    cases = [
        (funasrs, "hubert", "a/both"),
        (mirror, "hubert", "a/mirrored"),
        (None, "hubert", "a/b"),
        (None, None, "a/c"),
    ]
    *found, missing = run_each(chosen_with_modelscope, *cases)
    assert found == ["FunasrBackend", "TransformersBackend", "TransformersBackend"]
    assert "no such model" in missing


def test_the_cache_decides_if_the_hub_fails(hub):
    repository = hub.cache / "models--someone--model"
    folder_with(repository / "snapshots" / ("0" * 40), CONFIG)
    folder_with(repository / "refs", {"main": "0" * 40})
    assert model_type_of({"model": "someone/model"}) == "hubert"
    assert model_type_of({"model": "someone/other"}) is None
    assert model_type_of({"model": "someone/whisper-small"}) == "whisper"


def test_a_kind_that_cannot_be_trained_is_named_with_those_that_can(hub):
    folder_with(hub.root / "someone/model", {"config.json": json.dumps({"model_type": "parakeet_tdt"})})
    with pytest.raises(UserError, match=r"(?s)someone/model .* type parakeet_tdt.*moonshine.*wav2vec2.*whisper"):
        backends.for_model("someone/model", "hf")


def test_the_first_format_of_qwen3_asr_is_named(tmp_path):
    config = json.dumps({"model_type": "qwen3_asr", "thinker_config": {}})
    recipe = {
        "model": str(folder_with(tmp_path / "model", {"config.json": config})),
        "output_dir": str(tmp_path / "out"),
    }
    with pytest.raises(UserError, match=r"format of the package qwen-asr.*-hf"):
        backends.for_recipe(recipe).resolve_recipe(recipe)


def test_an_adapter_of_mms_is_downloaded_when_it_is_needed(hub):
    from ds_train.backends.huggingface.model_folder import extra_file

    snapshot = folder_with(hub.cache / "models--someone--mms/snapshots" / ("0" * 40), CONFIG)
    assert extra_file(snapshot, "adapter.fra.safetensors") == hub.root / "someone/mms/adapter.fra.safetensors"
    with pytest.raises(UserError, match=r"has no adapter\.fra\.safetensors"):
        extra_file(folder_with(hub.root / "copy", CONFIG), "adapter.fra.safetensors")
