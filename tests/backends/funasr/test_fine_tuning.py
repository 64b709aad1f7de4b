"""Starting from trained weights, and taking the result elsewhere."""

import hashlib
import http.server
import importlib
import json
import shutil
import socket
import ssl
import subprocess
import threading
from functools import partial

import pytest
import torch
import yaml

from tests.support import funasr_trainer
from tests.support.marks import matrix
from tests.support.one_launch import cli_all, cli_each
from tests.support.processes import cli, command_line, run
from tests.support.runs import (
    LEARNS,
    assert_close,
    json_lines,
    metrics,
    recipe,
    stock_decode,
    weights,
    write_lines,
)

ONE_STEP = "++train_conf.max_steps=1"
NO_AVERAGE = "++train_conf.avg_nbest_model=0"
STILL = ("++optim_conf.lr=0.0", ONE_STEP)


@pytest.fixture(scope="module")
def parent(tmp_path_factory, corpus):
    output = tmp_path_factory.mktemp("parent")
    cli(*recipe(corpus, output, name="paraformer")).ok()
    return output


def tune(corpus, model, output, *overrides):
    sets = (f"++train_data_set_list={corpus}/train.jsonl", f"++valid_data_set_list={corpus}/val.jsonl")
    return (f"++model={model}", *sets, f"++output_dir={output}", *overrides)


def from_file(corpus, output, path, *overrides):
    return recipe(corpus, output, f"++init_param={path}", *STILL, NO_AVERAGE, *overrides, name="paraformer")


def test_a_fine_tune_of_a_fine_tune_starts_from_the_weights_just_trained(tmp_path, corpus, parent):
    child, grandchild = tmp_path / "child", tmp_path / "grandchild"
    cli(*tune(corpus, parent, child, "++train_conf.max_steps=2")).ok()
    cli(*tune(corpus, child, grandchild, *STILL), ranks=2).ok()
    assert_close(grandchild / "model.pt", child / "model.pt")
    assert not torch.equal(*(weights(folder / "model.pt")["decoder.output_layer.weight"] for folder in (child, parent)))
    start = metrics(grandchild, "val")[0]
    assert (start["step"], start["loss"]) == (0, pytest.approx(metrics(child, "val")[-1]["loss"]))


def test_a_folder_that_funasr_tuned_gives_its_own_weights_and_not_its_parents(tmp_path, corpus, parent):
    start = f"++init_param={parent}/model.pt"
    run(funasr_trainer.train, *recipe(corpus, tmp_path / "child", start, name="paraformer", train="val.jsonl")).ok()
    cli(*tune(corpus, tmp_path / "child", tmp_path / "out", *STILL)).ok()
    assert_close(tmp_path / "out/model.pt", tmp_path / "child/model.pt")


def offline_with_a_mock_hub(parent, calls, *arguments):
    hub = importlib.import_module("modelscope.hub.snapshot_download")

    def note(call):
        with calls.open("a") as file:
            print(call, file=file)

    def snapshot_download(name, **_):
        if name != "someone/model":
            raise OSError("no such model")
        note("download")
        return str(parent)

    def refuse(*_, **__):
        note("network")
        raise OSError("offline")

    hub.snapshot_download = snapshot_download
    socket.getaddrinfo = socket.socket.connect = refuse
    command_line(*arguments)


def test_a_hub_name_is_downloaded_once_per_node_and_nothing_else_asks_the_network(tmp_path, corpus, parent):
    calls = tmp_path / "calls"
    finished = run(
        offline_with_a_mock_hub, parent, calls, *tune(corpus, "someone/model", tmp_path / "out", *STILL), ranks=2
    ).ok()
    assert calls.read_text() == "download\n", finished.output
    assert_close(tmp_path / "out/model.pt", parent / "model.pt")
    run(offline_with_a_mock_hub, parent, calls, *tune(corpus, "someone/Paraformr", tmp_path / "none"), ranks=2).refused(
        "Paraformr", "no such model"
    )


def test_scope_map_excludes_and_module_prefixes(tmp_path, corpus, parent):
    original = weights(parent / "model.pt")
    torch.save(
        {
            f"module.{name.replace('encoder.', 'old.', 1) if name.startswith('encoder.') else name}": x
            for name, x in original.items()
        },
        tmp_path / "in.pt",
    )
    overrides = ("++scope_map='old.,encoder.'", "++excludes='predictor.,decoder.embed'")
    finished = cli(*from_file(corpus, tmp_path / "out", tmp_path / "in.pt", *overrides)).ok()
    result = weights(tmp_path / "out/model.pt")
    excluded = {name for name in original if name.startswith(("predictor.", "decoder.embed"))}
    assert {name for name in original if not torch.equal(result[name], original[name])} == excluded
    assert f"{len(original) - len(excluded)} tensors loaded, 0 missed, {len(excluded)} excluded" in finished.output
    assert "excludes" not in yaml.safe_load((tmp_path / "out/config.yaml").read_text())


class Payload:
    pass


def test_an_init_param_that_cannot_be_used_is_refused(tmp_path, corpus):
    torch.save({"other.weight": torch.ones(2)}, tmp_path / "other.pt")
    torch.save({"state_dict": {}, "code": Payload()}, tmp_path / "code.pt")
    (tmp_path / "text.pt").write_text("version https://git-lfs")
    reasons = {"gone.pt": "not found", "other.pt": "no tensor", "code.pt": "not safe to load", "text.pt": "damaged"}
    commands = [from_file(corpus, tmp_path / "out", tmp_path / name) for name in (*reasons, "out/model.pt")]
    *refusals, own_file = cli_each(*commands)
    for (name, words), finished in zip(reasons.items(), refusals, strict=True):
        finished.refused(name, words)
    assert "starts from random weights" in own_file.ok().output


@pytest.mark.parametrize("frozen", [matrix("'encoder,decoder.embed'"), "[encoder,decoder.embed]"])
def test_frozen_weights_stay_and_an_export_is_whole_without_them_in_the_checkpoints(tmp_path, corpus, parent, frozen):
    overrides = (
        f"++freeze_param={frozen}",
        "++train_conf.effective_save_name_excludes=encoder.",
        "--deepspeed_config=zero3",
        f"++train_data_set_list={corpus}/val.jsonl",
    )
    finished = cli(*tune(corpus, parent, tmp_path / "out", *overrides), ranks=2).ok()
    assert not any(name.startswith("encoder.") for name in weights(tmp_path / "out/model.pt"))
    cli("export", tmp_path / "out", tmp_path / "export").ok()
    original, exported = weights(parent / "model.pt"), weights(tmp_path / "export/model.pt")
    unchanged = {name for name in original if torch.equal(exported[name], original[name])}
    assert unchanged == {name for name in original if name.startswith(("encoder.", "decoder.embed"))}
    assert f"{len(unchanged)} tensors frozen" in finished.output


def test_freeze_param_that_matches_nothing_lists_the_modules(tmp_path, corpus):
    cli(*recipe(corpus, tmp_path, "++freeze_param=enc", name="paraformer")).refused(
        "freeze_param=enc", "encoder, decoder, predictor"
    )


def test_lora_trains_its_own_tensors_only(tmp_path, corpus, parent):
    options = (f"++init_param={parent}/model.pt", NO_AVERAGE)
    cli(*recipe(corpus, tmp_path, *options, name="paraformer_lora", train="val.jsonl")).ok()
    original, tuned = weights(parent / "model.pt"), weights(tmp_path / "model.pt")
    assert all("cif" in name for name in original if not torch.equal(tuned[name], original[name]))
    assert all(tensor.any() for name, tensor in tuned.items() if "lora_B" in name)


def test_an_export_and_a_moved_folder_decode_once_all_that_they_came_from_is_gone(tmp_path, corpus, parent):
    home = tmp_path / "home"
    shutil.copytree(parent, home / "parent")
    shutil.copy(corpus / "tokens.txt", home / "my_tokens.txt")
    (home / "cmvn").write_text(
        f"<AddShift>\n<LearnRateCoef> 0 [ {'-9 ' * 560}]\n<Rescale>\n<LearnRateCoef> 0 [ {'0.3 ' * 560}]\n"
    )
    assets = (
        f"++tokenizer_conf.token_list={home}/my_tokens.txt",
        f"++frontend_conf.cmvn_file={home}/cmvn",
        "++frontend_conf.dither=0",
    )
    cli(*tune(corpus, home / "parent", home / "out", *assets, f"++train_data_set_list={corpus}/val.jsonl")).ok()
    exported, again, missing = cli_each(
        ("export", home / "out", home / "export", "--checkpoint", "model.pt.avg2"),
        ("export", home / "out", home / "export"),
        ("export", home / "out", home / "other", "--checkpoint", "model.pt.ep9"),
    )
    exported.ok()
    again.refused("not an empty folder")
    missing.refused("model.pt.ep9", "model.pt.best")
    sources = [line["source"] for line in json_lines(corpus / "val.jsonl")]
    expected = {
        "out": run(stock_decode, sources, model=str(home / "out")).value,
        "export": run(stock_decode, sources, model=str(home / "out"), init_param=str(home / "out/model.pt.avg2")).value,
    }
    for name in expected:
        shutil.move(home / name, tmp_path / name)
    shutil.rmtree(home)
    for name, (texts, state) in expected.items():
        moved_texts, moved_state = run(stock_decode, sources, model=str(tmp_path / name)).value
        assert moved_texts == texts
        assert_close(moved_state, state)
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
    files = list((tmp_path / "export").iterdir())
    assert {path.name for path in files} == {
        "model.pt",
        "config.yaml",
        "configuration.json",
        "tokens.txt",
        "am.mvn",
        "README.md",
    }
    assert not any(str(tmp_path.parent).encode() in path.read_bytes() for path in files)
    assert (tmp_path / "export/model.pt").stat().st_size < 1.2 * sum(4 * tensor.numel() for tensor in state.values())


@pytest.mark.matrix
def test_an_export_of_nano_holds_its_llm_folder(tmp_path, families):
    llm = shutil.copytree(families / "llm", tmp_path / "llm")
    paths = (f"++llm_conf.init_param_path={llm}", f"++tokenizer_conf.init_param_path={llm}", ONE_STEP)
    cli(
        *recipe(families, tmp_path / "out", *paths, name="fun_asr_nano", train="train_chat.jsonl", val="val_chat.jsonl")
    ).ok()
    shutil.rmtree(llm)
    cli("export", tmp_path / "out", tmp_path / "export").ok()
    assert (tmp_path / "export/llm/config.json").exists()
    assert not list((tmp_path / "export").rglob("*.safetensors"))


def test_resume_takes_another_folder_or_a_file(tmp_path, corpus, parent):
    def command(name, *overrides):
        return recipe(corpus, tmp_path / name, "++train_conf.max_epoch=3", NO_AVERAGE, *overrides, name="paraformer")

    from_folder, whole, from_weights, from_average = cli_each(
        command("from_folder", f"++train_conf.resume={parent}"),
        command("whole"),
        command("from_file", f"++train_conf.resume={parent}/model.pt.ep1"),
        command("from_average", f"++train_conf.resume={parent}/model.pt.avg2"),
    )
    from_folder.ok()
    whole.ok()
    assert_close(tmp_path / "from_folder/model.pt", tmp_path / "whole/model.pt")
    assert "the optimizer restarts" in from_weights.ok().output
    assert [row["lr"] for row in metrics(tmp_path / "from_file", "train")] == [
        row["lr"] for row in metrics(tmp_path / "whole", "train")[1:]
    ]
    from_average.refused("no training state", "init_param")


@pytest.fixture
def https_folder(tmp_path):
    """A server of our own, on loopback."""
    if not shutil.which("openssl"):
        pytest.skip("openssl is needed to make the test server's certificate")
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=localhost -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", *request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    server = http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    server.socket = context.wrap_socket(server.socket, server_side=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield (
        f"https://127.0.0.1:{server.server_port}",
        {"SSL_CERT_FILE": str(certificate), "TORCH_HOME": str(tmp_path / "hub"), "no_proxy": "127.0.0.1"},
    )
    server.shutdown()


def test_resume_takes_an_https_url_and_checks_the_hash_in_its_name(tmp_path, corpus, parent, https_folder):
    url, env = https_folder
    digest = hashlib.sha256((parent / "model.pt").read_bytes()).hexdigest()[:8]

    def resume(name):
        shutil.copy(parent / "model.pt", tmp_path / name)
        return recipe(corpus, tmp_path / "out", f"++train_conf.resume='{url}/{name}'", name="paraformer")

    names = ("model.pt", "model-00000000.pt", f"model-{digest}.pt")
    without_hash, wrong_hash, right_hash = cli_each(*map(resume, names), env=env, ranks=2)
    without_hash.refused("SHA-256")
    wrong_hash.refused("invalid hash")
    right_hash.ok()
    assert_close(tmp_path / "out/model.pt", parent / "model.pt")


OWN_CLASSES = """
from funasr.models.paraformer.model import Paraformer
from funasr.register import tables

@tables.register("model_classes", "MyParaformer")
class MyParaformer(Paraformer):
    def forward(self, **batch):
        loss, stats, weight = super().forward(**batch)
        return loss, stats | {"mine": 7}, weight

@tables.register("batch_sampler_classes", "Uneven")
def uneven(dataset, **_):
    import torch.distributed as dist
    return {"batch_sampler": [[0, 1, 2]] if dist.get_rank() else [[3], [4], [5], [6]]}
"""


def test_a_users_own_model_and_sampler(tmp_path, corpus):
    (tmp_path / "mine.py").write_text(OWN_CLASSES)
    own = (
        "++model=MyParaformer",
        "++dataset_conf.batch_sampler=Uneven",
        "++trust_remote_code=true",
        f"++remote_code={tmp_path}/mine.py",
    )
    assert "cannot guarantee" in cli(*recipe(corpus, tmp_path / "out", *own, name="paraformer"), ranks=2).ok().output
    assert [(row["step"], row["utterances"], row["mine"]) for row in metrics(tmp_path / "out", "val")] == [
        (3, 7, 7),
        (6, 7, 7),
    ]
    cli("export", tmp_path / "out", tmp_path / "export", "--trust-remote-code").ok()
    assert (tmp_path / "export/mine.py").read_text() == OWN_CLASSES


OWN_DATASET = """
from funasr.datasets.audio_datasets.datasets import AudioDataset
from funasr.register import tables

@tables.register("dataset_classes", "Backwards")
class Backwards(AudioDataset):
    batch_size = property(lambda self: 1)

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        rows = [self.index_ds[row] for row in range(len(self.index_ds))]
        self.index_ds = [row | {"target": row["target"][::-1]} for row in rows]
"""


def test_a_users_own_dataset_is_scored_against_the_text_that_it_trains_on(tmp_path, corpus):
    (tmp_path / "mine.py").write_text(OWN_DATASET)
    own = ("++dataset=Backwards", "++trust_remote_code=true", f"++remote_code={tmp_path}/mine.py")
    cli(*recipe(corpus, tmp_path / "out", *own, *STILL, name="paraformer")).ok()
    heard = tmp_path / "heard.jsonl"
    cli("evaluate", tmp_path / "out", corpus / "val.jsonl", "--trust-remote-code", "--hypotheses", heard).ok()
    expected = [line["target"][::-1] for line in json_lines(corpus / "val.jsonl")]
    assert [row["reference"] for row in json_lines(heard)] == expected


def test_speed_perturbation_runs_without_sox_and_is_seeded(tmp_path, corpus):
    def command(name, factors):
        speed = (
            "++dataset_conf.preprocessor_speech=SpeechPreprocessSpeedPerturb",
            f"++dataset_conf.preprocessor_speech_conf.speed_perturb={factors}",
        )
        once = ("++train_conf.max_epoch=1", NO_AVERAGE)
        return recipe(corpus, tmp_path / name, *speed, *once, name="paraformer", train="val.jsonl")

    cli(*command("a", "[0.9,1.0,1.1]")).ok()
    cli_all(command("c", "[1.0]"), command("b", "[0.9,1.0,1.1]"))
    a, b, c = (metrics(tmp_path / name, "train")[0]["loss"] for name in "abc")
    assert a == b != c


def utterances_of(tokens, manifest, path):
    """Writes a manifest of the utterances that hold no other tokens."""
    return write_lines(path, [line for line in json_lines(manifest) if set(line["target"]) <= set(tokens)])


@pytest.mark.matrix
@pytest.mark.learns
def test_new_tokens_keep_the_old_rows_exactly_and_are_learnt(tmp_path, vowels):
    new = (vowels / "tokens.txt").read_text().split()
    old = [token for token in new if token not in ("4", "5")]
    (tmp_path / "old.txt").write_text("\n".join(old) + "\n")
    known = utterances_of(old, vowels / "train.jsonl", tmp_path / "known.jsonl")
    few = write_lines(tmp_path / "few.jsonl", json_lines(known)[:8])
    first = (*LEARNS, f"++tokenizer_conf.token_list={tmp_path}/old.txt", "++train_conf.max_epoch=8")
    cli(*recipe(vowels, tmp_path / "old", *first, name="transformer", train=known, val=few)).ok()

    extend = partial(tune, vowels, tmp_path / "old")
    tokens = f"++tokenizer_conf.token_list={vowels}/tokens.txt"
    heard = utterances_of("45", vowels / "train.jsonl", tmp_path / "heard.jsonl")
    finished = cli(*extend(tmp_path / "still", tokens, f"++train_data_set_list={heard}", *STILL)).ok()
    assert "keep the rows of 12 tokens, and 2 are new" in finished.output
    before = weights(tmp_path / "old/model.pt")
    after = weights(tmp_path / "still/model.pt")
    by_token = [name for name in before if before[name].shape != after[name].shape]
    assert len(by_token) == 5
    for name in by_token:
        assert torch.equal(after[name][[new.index(token) for token in old]], before[name])

    mix = f"++train_data_set_list={{{heard}:3,{vowels}/train.jsonl:1}}"
    cli(*extend(tmp_path / "new", tokens, mix, "++train_conf.max_epoch=6")).ok()
    unheard = utterances_of("45", vowels / "test.jsonl", tmp_path / "unheard.jsonl")
    commands = [("evaluate", tmp_path / name, each, "--json") for name in ("still", "new") for each in (heard, unheard)]
    cers = [json.loads(printed.splitlines()[-1])["cer"] for printed in cli_all(*commands)]
    assert min(cers[:2]) > 90
    assert max(cers[2:]) < 15
