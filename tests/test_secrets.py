"""A secret reaches no file and no screen."""

import http.server
import json
import threading
from functools import partial

import pytest

from ds_train.utils.redaction import redacted, remember_secrets, remember_secrets_in_arguments
from ds_train.utils.text import json_line
from tests.support.processes import cli
from tests.support.runs import json_lines, recipe, write_lines

SECRET = "s3cr3tvalue"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"https://me:{SECRET}@host/a.wav", "https://***@host/a.wav"),
        (f"https://me:p@/{SECRET}@host/a.wav failed", "https://***@host/a.wav failed"),
        (f"for url: http://host/a.wav?Signature={SECRET}&x=1 (404)", "for url: http://host/a.wav?*** (404)"),
        (f"oss://bucket/a.wav?{SECRET}", "oss://bucket/a.wav?***"),
        (f"exceeded with url: /a.wav?sig={SECRET} (Caused by", "exceeded with url: /a.wav?*** (Caused by"),
        (f"https://me:p/{SECRET}#x@host/a.wav", "https://***@host/a.wav"),
        ("http://host:8080/a@b.wav", None),
        ("is it 1/2? x=3, says me@host, at https://host/page#top", None),
    ],
)
def test_text(text, expected):
    assert redacted(text) == (expected or text)


def test_settings_lose_their_secrets_and_keep_their_tokens():
    kept = {"eos_token": "endoftext", "blank_token": "<blank>", "max_token": 12345678, "token_list": ["a"], "key": "u1"}
    secrets = dict.fromkeys(["wandb_token", "HF_TOKEN", "token", "slack_token", "db_password", "api_key"], SECRET)
    kept |= {"task_token": "transcribe", "lang_token": "<|zh_CN_2024|>"}
    secrets |= dict.fromkeys(["clientSecret", "accessKeySecret", "db_pwd", "X-Auth", "sas_token"], f"sv=1&sig={SECRET}")
    assert redacted({"wandb": {"key": SECRET, "project": "p"}, "wandb_tokens": [SECRET]}) == {"wandb": {"project": "p"}}
    assert redacted({"a": [kept | secrets], **secrets}) == {"a": [kept]}


def test_the_names_of_data_sets_are_no_secrets():
    sets = {"valid_data_set_list": {"auth": "data/logins.jsonl"}, "train_data_set_list": {"data/password": 2}}
    remember_secrets(sets)
    remember_secrets_in_arguments(["++valid_data_set_list.auth=data/logins.jsonl"])
    assert redacted(sets) == sets


def test_results_keep_every_entry_and_lose_only_the_secrets_in_their_texts():
    results = {"auth": {"password": 3, "api_key": "said aloud"}, "source": [f"https://me:{SECRET}@host/a.wav"]}
    assert json.loads(json_line(results)) == results | {"source": ["https://***@host/a.wav"]}


class Quiet(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@pytest.fixture
def port(corpus):
    """A server of our own, on loopback."""
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), partial(Quiet, directory=corpus))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield server.server_port
    server.shutdown()


def test_a_run_with_secrets_in_its_urls_and_settings(tmp_path, corpus, port):
    lines = json_lines(corpus / "val.jsonl")
    urls = [
        f"http://me:{SECRET}@127.0.0.1:{port}/gone.wav",
        f"http://127.0.0.1:{port}/gone.wav?sig={SECRET}.{SECRET}",
        f"http://me:{SECRET}@127.0.0.1:{port}/val/val_0000.wav",
    ]
    rows = [{"source": url, "target": "1", "source_len": 90} for url in urls]
    manifest = write_lines(tmp_path / "train.jsonl", [*lines, *rows])
    settings = (f"++wandb_token={SECRET}1", f"++model_conf.hub_conf.api_key={SECRET}2", "++note='${wandb_token}'")
    written = tmp_path / "written"
    env = {"no_proxy": "127.0.0.1", "DS_TRAIN_TEST_REPORT": "1", "DS_TRAIN_CACHE": str(written / "cache")}
    command = recipe(corpus, written / "out", *settings, "++train_conf.max_epoch=1", name="paraformer", train=manifest)

    printed = cli(*command, "++dataset_conf.num_workers=1", env=env).ok().output
    printed += cli("check", *command, env=env).output
    printed += cli("evaluate", written / "out", manifest, env=env).ok().output
    printed += cli("export", written / "out", written / "export").ok().output
    printed += cli(*command, f"++hf_token={SECRET}=(").refused("cannot read the override")
    printed += cli(*command, f"++train_conf.resume='http://me:{SECRET}@127.0.0.1:{port}/m.pt'", "++output_dir=x").output
    assert [row["line"] for row in json_lines(written / "out/bad_data.jsonl")] in ([12, 13], [13, 12])
    assert "gone.wav" in printed
    assert SECRET not in printed
    assert (written / "out/report.html").exists()
    assert [path for path in written.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()] == []
