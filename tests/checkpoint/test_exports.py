"""The places that no command writes into."""

import pytest

from ds_train.checkpoint.exports import require_writable_place
from ds_train.checkpoint.ledger import Ledger
from ds_train.monitoring import model_card
from ds_train.utils.errors import UserError

FUNASR = {"model.pt": "", "configuration.json": "{}"}
WHISPER = {"model.safetensors": "", "config.json": "{}"}


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in "HF_HOME XDG_CACHE_HOME HF_HUB_CACHE HUGGINGFACE_HUB_CACHE MODELSCOPE_CACHE MS_CACHE_HOME".split():
        monkeypatch.delenv(name, raising=False)


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def is_refused(path):
    try:
        require_writable_place(path, "Go elsewhere.")
    except UserError as error:
        return str(error).endswith("Go elsewhere.")
    return False


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"model.pt": "", "README.md": model_card.text(Ledger(), "model.pt", "")}, True),
        (FUNASR | {"config.yaml": "model: Paraformer\ninit_param: model.pt"}, True),
        (FUNASR | {"config.yaml": "model: WhisperWarp"}, True),
        (WHISPER | {"config.yaml": "language: de\ntask: transcribe", "README.md": "# Mine"}, True),
        ({"model.onnx": "", "config.yaml": "model_conf: {}\nfrontend_conf: {}"}, True),
        (FUNASR | {"config.yaml": "model: Paraformer\ninit_param: model.pt", "ledger.json": "{}"}, False),
        (FUNASR | {"config.yaml": "model: Paraformer\ninit_param: /exp/model.pt"}, False),
        (WHISPER | {"config.yaml": "task: transcribe\ninit_param: model.pt"}, False),
        ({"model.pt": "", "config.yaml": "[", "README.md": "# My project"}, False),
        ({"README.md": "# A model trained with ds-train"}, False),
    ],
)
def test_an_export_is_told_from_an_output_folder_and_a_project(tmp_path, files, expected):
    folder = write(tmp_path / "folder", files)
    (tmp_path / "link").symlink_to(folder)
    for path in (folder, folder / "new/file.jsonl", tmp_path / "link/file.jsonl"):
        assert is_refused(path) == expected
    assert not is_refused(folder / "../beside.jsonl")


def test_the_hubs_caches_are_refused(tmp_path, monkeypatch):
    assert is_refused(tmp_path / ".cache/huggingface/hub/x")
    assert is_refused(tmp_path / ".cache/modelscope/hub/models/iic/x")
    write(tmp_path, {"any/models--a--b/snapshots/0/ledger.json": "", "any/models/a--b/snapshots/master/model.pt": ""})
    assert is_refused(tmp_path / "any/models--a--b/snapshots/0/report.html")
    assert is_refused(tmp_path / "any/models/a--b/snapshots/master/x")
    assert not is_refused(tmp_path / "any/x")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "any"))
    assert is_refused(tmp_path / "any/x")


def test_a_cache_that_shares_its_folder_with_the_users_work_leaves_that_writable(tmp_path, monkeypatch):
    monkeypatch.setenv("MODELSCOPE_CACHE", str(write(tmp_path, {"models/iic/a/.msc": "", "train.jsonl": ""})))
    assert is_refused(tmp_path / "models/iic/a/x")
    assert not is_refused(tmp_path / "exp")
    assert not is_refused(tmp_path / "models/mine")
