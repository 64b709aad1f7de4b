"""Base models in a hub's cache: links to blobs, no network, and a recipe that describes someone else's run."""

import hashlib
import json
import os
import shutil
import socket
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import yaml

from tests.support.marks import matrix
from tests.support.one_launch import run_each
from tests.support.processes import cli, command_line, run
from tests.support.runs import RECIPES, assert_close, json_lines, ledger, recipe, snapshot, stock_decode, weights

TOKENS = ["<blank>", "<s>", "</s>", *"0123456789", "\u3000", "<unk>"]  # a text file would lose the wide space
STILL = ("++optim_conf.lr=0.0", "++train_conf.max_epoch=1", "++train_conf.avg_nbest_model=1")
OF_ITS_OWN_RUN = {
    "language": "ko",
    "model_revision": "v1",
    "dataset_conf": {"data_split_num": 32, "columns": {"target": "their_text"}, "max_bad_fraction": 1.0},
    "train_conf": {"wandb_project": "their_project", "wandb_team": "their_team", "wandb_exp_name": "their_run"},
}
OWN_CODE = {
    "model.py": """
from funasr.models.paraformer.model import Paraformer as Stock
from funasr.register import tables
from kit.words import WORD

@tables.register("model_classes", "Paraformer")
class Paraformer(Stock):
    def inference(self, data_in, key, **options):
        import late
        return [{"key": name, "text": WORD + late.WORD} for name in key], {}
""",
    "kit/words.py": "WORD = '12'\n",
    "late.py": "WORD = '3'\n",
}


def write_released_model(folder):
    """Write a tiny Paraformer as the released ones are laid out, with stock FunASR alone."""
    from funasr import AutoModel

    config = yaml.safe_load((RECIPES / "paraformer.yaml").read_text())
    config["tokenizer_conf"]["token_list"] = TOKENS
    config["frontend_conf"]["dither"] = 0
    model, _ = AutoModel.build_model(**json.loads(json.dumps(config)), device="cpu", ncpu=1)
    torch.save(model.state_dict(), folder / "weights.pb")
    config["tokenizer_conf"]["token_list"] = None
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    (folder / "tokens.json").write_text(json.dumps(TOKENS))
    (folder / "seg_dict").write_text("".join(f"{digit}\t{digit}\n\n" for digit in range(10)))  # it needs repair
    (folder / "am.mvn").write_text(
        f"<AddShift>\n<LearnRateCoef> 0 [ {'-9 ' * 560}]\n<Rescale>\n<LearnRateCoef> 0 [ {'0.3 ' * 560}]\n"
    )
    metas = {"init_param": "weights.pb", "config": "config.yaml", "frontend_conf": {"cmvn_file": "am.mvn"}}
    metas["tokenizer_conf"] = {"token_list": "tokens.json", "seg_dict": "seg_dict"}
    (folder / "configuration.json").write_text(json.dumps({"file_path_metas": metas}))


def as_cached(folder, cache, repository="someone/model"):
    """Lay a folder out as Hugging Face's cache does, and return the snapshot."""
    root = cache / f"models--{repository.replace('/', '--')}"
    commit = "a" * 40
    (root / "blobs").mkdir(parents=True)
    (root / "refs").mkdir()
    (root / "refs/main").write_text(commit)
    for file in filter(Path.is_file, folder.rglob("*")):
        blob = root / "blobs" / hashlib.sha256(file.read_bytes()).hexdigest()
        shutil.copy(file, blob)
        link = root / "snapshots" / commit / file.relative_to(folder)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(os.path.relpath(blob, link.parent))
    return root / "snapshots" / commit


def edit_config(folder, changes):
    config = yaml.safe_load((folder / "config.yaml").read_text())
    for key, value in changes.items():
        config[key] = config.get(key, {}) | value if isinstance(value, dict) else value
    (folder / "config.yaml").write_text(yaml.safe_dump(config))


def tune(corpus, model, output, *overrides):
    sets = (f"++train_data_set_list={corpus}/val.jsonl", f"++valid_data_set_list={corpus}/val.jsonl")
    return (f"++model={model}", *sets, f"++output_dir={output}", *STILL, *overrides)


def stock_tokens(folder):
    from funasr import AutoModel

    return AutoModel(model=str(folder), device="cpu", disable_update=True, ncpu=1).kwargs["token_list"]


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    run(write_released_model, folder).ok()
    return folder


@pytest.fixture(scope="module")
def offline():
    """Variables that point both hubs at a port on which nothing listens."""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}"
        yield {"HF_ENDPOINT": url, "MODELSCOPE_ENDPOINT": url, "no_proxy": "*"}


@pytest.fixture(scope="module")
def tuned(tmp_path_factory, corpus, released):
    root = tmp_path_factory.mktemp("tuned")
    base = shutil.copytree(released, root / "base")
    edit_config(base, OF_ITS_OWN_RUN)
    cli(*tune(corpus, as_cached(base, root / "cache"), root / "out")).ok()
    shutil.rmtree(root / "cache")
    return root / "out"


def test_a_model_of_links_to_blobs_gives_a_folder_and_an_export_that_load(tmp_path, released, tuned):
    assert_close(tuned / "model.pt", torch.load(released / "weights.pb"))
    cli("export", tuned, tmp_path / "export").ok()
    assert run_each(stock_tokens, [tuned], [tmp_path / "export"]) == [TOKENS, TOKENS]
    for folder in (tuned, tmp_path / "export"):
        assert (folder / "am.mvn").read_bytes() == (released / "am.mvn").read_bytes()


def test_a_folder_whose_tokens_txt_holds_json_is_exported(tmp_path, tuned):
    folder = shutil.copytree(tuned, tmp_path / "out")
    (folder / "tokens.json").rename(folder / "tokens.txt")
    for name in ("config.yaml", "configuration.json", "ledger.json"):
        (folder / name).write_text((folder / name).read_text().replace("tokens.json", "tokens.txt"))
    (folder / "ledger.json").write_text(json.dumps(ledger(folder) | {"asset_sizes": {}}))
    cli("export", folder, tmp_path / "export").ok()
    assert run(stock_tokens, tmp_path / "export").value == TOKENS


def test_what_describes_the_base_models_own_run_is_not_inherited(tuned):
    config = yaml.safe_load((tuned / "config.yaml").read_text())
    assert not {"language", "model_revision"} & config.keys()
    for section in ("dataset_conf", "train_conf"):
        assert not OF_ITS_OWN_RUN[section].keys() & config[section].keys()
    assert [row["step"] for row in json_lines(tuned / "metrics.jsonl") if row["kind"] == "val"] == [0, 1]


def slices_of(recipes):
    from ds_train.backends.funasr.backend import FunasrBackend

    return [FunasrBackend().resolve_recipe(each)["dataset_conf"].get("data_split_num") for each in recipes]


def test_a_run_that_began_with_inherited_slices_keeps_them(tmp_path, released, tuned):
    base = shutil.copytree(released, tmp_path / "base")
    edit_config(base, OF_ITS_OWN_RUN)
    sliced = shutil.copytree(tuned, tmp_path / "sliced")
    edit_config(sliced, OF_ITS_OWN_RUN)
    cases = [
        ({"output_dir": str(tuned)}, None),
        ({"output_dir": str(sliced)}, 32),
        ({"train_conf": {"resume": str(sliced)}}, 32),
        ({"dataset_conf": {"data_split_num": 2}}, 2),
    ]
    found = run(slices_of, [{"model": str(base)} | settings for settings, _ in cases]).value
    assert found == [expected for _, expected in cases]


def only_loopback(event, arguments):
    """Ends the process before it looks up any other host."""
    if event == "socket.getaddrinfo" and arguments[0] not in ("127.0.0.1", "localhost", socket.gethostname()):
        os._exit(3)


def find_each(names):
    import huggingface_hub.constants

    from ds_train.backends.funasr.backend import FunasrBackend
    from ds_train.backends.funasr.loading import hubs
    from ds_train.utils.errors import UserError

    # These were read when the fork server imported the library.
    huggingface_hub.constants.HF_HUB_CACHE = os.environ["HF_HUB_CACHE"]
    huggingface_hub.constants.ENDPOINT = os.environ["HF_ENDPOINT"]
    sys.addaudithook(only_loopback)
    hubs.get_or_download_model_dir = mock.Mock(side_effect=ConnectionError)  # ModelScope would retry for 7 s
    found = []
    for name, hub in names:
        try:
            found.append(FunasrBackend().find_model(name, hub))
        except UserError as error:
            found.append(str(error))
    return found


def test_a_cached_model_is_found_without_a_network(tmp_path, released, offline):
    alias = "speech_seaco_paraformer_large_asr_nat-zh-cn-16k-common-vocab8404-pytorch"
    cached = {
        ("someone/model", None): shutil.copytree(released, tmp_path / "ms/models/someone--model/snapshots/master"),
        ("paraformer-zh", "ms"): shutil.copytree(released, tmp_path / "ms/hub/models/iic" / alias),
        ("paraformer-zh", "hf"): as_cached(released, tmp_path / "hf", "funasr/paraformer-zh"),
    }
    env = offline | {"MODELSCOPE_CACHE": str(tmp_path / "ms"), "HF_HUB_CACHE": str(tmp_path / "hf")}
    *found, missing = run(find_each, [*cached, ("someone/else", None)], env=env).value
    assert found == list(cached.values())
    assert "someone/else" in missing
    assert "cache" in missing


def on_loopback_only(*arguments):
    sys.addaudithook(only_loopback)
    command_line(*arguments)


@pytest.mark.matrix
def test_a_run_starts_and_resumes_from_modelscopes_cache(tmp_path, corpus, released, offline):
    shutil.copytree(released, tmp_path / "ms/models/someone--model/snapshots/master")
    env = offline | {"MODELSCOPE_CACHE": str(tmp_path / "ms")}
    for epochs in (1, 2):
        arguments = tune(corpus, "someone/model", tmp_path / "out", f"++train_conf.max_epoch={epochs}")
        run(on_loopback_only, *arguments, env=env).ok()
    assert_close(tmp_path / "out/model.pt.ep2", torch.load(released / "weights.pb"))


def test_linked_code_and_its_imports_are_shipped_and_nothing_is_written_beside_them(tmp_path, corpus, released):
    base = shutil.copytree(released, tmp_path / "base")
    (base / "kit").mkdir()
    for name, text in OWN_CODE.items():
        (base / name).write_text(text)
    cached = as_cached(base, tmp_path / "cache")
    before = snapshot(tmp_path / "cache")
    cli(*tune(corpus, cached, tmp_path / "out", "++trust_remote_code=true", "++train_conf.decode=true")).ok()
    assert snapshot(tmp_path / "cache") == before

    cli("export", tmp_path / "out", tmp_path / "export", "--trust-remote-code").ok()
    assert {name: (tmp_path / "export" / name).read_text() for name in OWN_CODE} == OWN_CODE
    before = snapshot(tmp_path / "export")
    source = json_lines(corpus / "val.jsonl")[0]["source"]
    assert f"{source}\t123\n" in cli("transcribe", tmp_path / "export", source, "--trust-remote-code").ok().output
    assert snapshot(tmp_path / "export") == before


@pytest.mark.matrix
def test_new_tokens_and_onnx_work_on_a_model_of_links(tmp_path, corpus, released):
    cli(*tune(corpus, as_cached(released, tmp_path / "cache"), tmp_path / "out", "++dataset_conf.new_tokens=[ab]")).ok()
    cli("export", tmp_path / "out", tmp_path / "onnx", "--format", "onnx").ok()
    expected = [*TOKENS[:-1], "ab", "<unk>"]
    assert run(stock_tokens, tmp_path / "out").value == expected
    after_a_space = [f"▁{token}" for token in expected]  # funasr_onnx's own spacing would fail on the wide space
    assert json.loads((tmp_path / "onnx/tokens.json").read_text()) == [*expected, *after_a_space]


@pytest.mark.parametrize("name", [matrix("sensevoice"), matrix("fun_asr_nano")])
def test_other_families_are_tuned_from_links_too(tmp_path, families, name):
    short = (*STILL, "++max_length=6", "++frontend_conf.dither=0")
    cli(*recipe(families, tmp_path / "first", *short, name=name, train="val.jsonl")).ok()
    cli("export", tmp_path / "first", tmp_path / "base").ok()
    cli(*tune(families, as_cached(tmp_path / "base", tmp_path / "cache"), tmp_path / "out")).ok()
    shutil.rmtree(tmp_path / "cache")
    cli("export", tmp_path / "out", tmp_path / "export").ok()
    assert {path.name for path in (tmp_path / "export").rglob("*")} == {
        path.name for path in (tmp_path / "base").rglob("*")
    }
    sources = [line["source"] for line in json_lines(families / "val.jsonl")[:3]]
    texts, state = run(stock_decode, sources, model=str(tmp_path / "export")).value
    assert texts == run(stock_decode, sources, model=str(tmp_path / "base")).value[0]
    assert_close(state, weights(tmp_path / "base/model.pt"))
