"""A mistake prints one clear line, once, and every rank exits with code 2."""

import importlib.util
import os
import resource
import shutil

import pytest

from tests.support.processes import cli, command_line, run
from tests.support.runs import recipe

MISTAKES = {
    "missing manifest": (["++train_data_set_list=gone.jsonl"], "manifest not found: gone.jsonl"),
    "missing JSON": (["--deepspeed_config=gone.json"], "DeepSpeed config not found: gone.json"),
    "malformed JSON": (["--deepspeed_config=broken.json"], "broken.json, line 2: not valid JSON"),
    "misspelt ZeRO key": (["--deepspeed_config=typo.json"], "Did you mean overlap_comm?"),
    "unknown model": (["++model=Paraformr"], "model=Paraformr is not known. Did you mean Paraformer?"),
    "unknown encoder": (["++encoder=SANMEncodr"], "Did you mean SANMEncoder?"),
    "missing model folder": (["++model=./gone"], "model folder not found: ./gone"),
    "misspelt setting": (
        ["++train_conf.max_epochs=3"],
        "train_conf.max_epochs is not a setting. Did you mean train_conf.max_epoch?",
    ),
    "misspelt optimizer option": (["++optim_conf.learning_rate=1"], "learning_rate"),
    "missing token list": (["++tokenizer_conf.token_list=gone.txt"], "not found: gone.txt"),
    "missing recipe": (["--config-name=paraformr"], "Did you mean paraformer?"),
    "missing hook": (["++train_conf.hooks=[{_target_:no.Such}]"], "train_conf.hooks"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake(tmp_path, corpus, mistake):
    (tmp_path / "broken.json").write_text('{"zero_optimization":\n{"stage": 2,}}')
    (tmp_path / "typo.json").write_text('{"zero_optimization": {"stage": 2, "overlap_com": true}}')
    overrides, words = MISTAKES[mistake]
    assert (
        len(cli(*recipe(corpus, tmp_path / "out", *overrides), ranks=2, cwd=tmp_path).refused(words).splitlines()) == 1
    )
    assert not (tmp_path / "out").exists()


def without_funasr(*arguments):
    find_spec = importlib.util.find_spec
    importlib.util.find_spec = lambda name, *rest: None if name == "funasr" else find_spec(name, *rest)
    command_line(*arguments)


def test_a_recipe_without_funasr_says_what_to_install(tmp_path, corpus):
    run(without_funasr, *recipe(corpus, tmp_path)).refused("pip install", "funasr")


def with_memory_capped(*arguments):
    resource.setrlimit(resource.RLIMIT_DATA, (8 * 2**30, 8 * 2**30))
    command_line(*arguments)


WOULD_NEVER_END = {
    "++train_data_set_list=pipe.jsonl": "pipe.jsonl is a pipe",
    "++valid_data_set_list=list.txt": "pipe.jsonl is a pipe",
    "++tokenizer_conf.token_list=pipe.jsonl": "pipe.jsonl is a pipe",
    "++init_param=pipe.jsonl": "pipe.jsonl is a pipe",
    "++train_data_set_list=/dev/zero": "/dev/zero is a pipe or a device",
    "++dataset_conf.data_split_num=1000000000": "data_split_num=1000000000",
    "++dataset_conf.num_workers=1000000": "num_workers=1000000",
    "++train_data_set_list={train.jsonl:1e9}": "repeat factor",
    "++train_conf.grad_clip=nan": "train_conf.grad_clip=nan",
    "++optim_conf.weight_decay=nan": "optim_conf: NaN",
}


@pytest.mark.parametrize("override", WOULD_NEVER_END)
def test_what_would_hang_fill_the_memory_or_turn_a_limit_off(tmp_path, corpus, override):
    os.mkfifo(tmp_path / "pipe.jsonl")
    (tmp_path / "list.txt").write_text("pipe.jsonl\n")
    shutil.copy(corpus / "train.jsonl", tmp_path)
    finished = run(with_memory_capped, *recipe(corpus, tmp_path / "out", override), cwd=tmp_path)
    finished.refused(WOULD_NEVER_END[override])


def test_a_missing_folder_with_a_bare_name_is_not_looked_up_on_a_hub(corpus):
    finished = cli("transcribe", "tuned", next(corpus.rglob("*.wav")))
    finished.refused("model folder not found: tuned")
    assert "fetching" not in finished.output
