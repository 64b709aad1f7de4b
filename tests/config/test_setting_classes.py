"""Every setting has a class, and a setting under another name is refused."""

import argparse

import pytest

from ds_train.cli.arguments import parse
from ds_train.cli.train import read_recipe
from ds_train.config.misnamed import refuse_misnamed_keywords
from ds_train.config.setting_classes import CLASS_OF_SETTING, SettingClass, class_of
from ds_train.config.settings import DataSettings, Settings, TrainSettings
from ds_train.utils.errors import UserError
from tests.support.runs import RECIPES


def test_every_setting_has_a_class():
    from ds_train.backends.huggingface.recipes import LoraSettings, TransformersSettings

    sections = [
        ("", Settings),
        ("train_conf.", TrainSettings),
        ("dataset_conf.", DataSettings),
        ("", TransformersSettings),
        ("lora_conf.", LoraSettings),
    ]
    names = {prefix + name for prefix, section in sections for name in section.model_fields}
    unsorted = names - {"train_conf", "dataset_conf"} - CLASS_OF_SETTING.keys()
    assert not unsorted, "give each a class in ds_train/config/setting_classes.py"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("frontend_conf.lfr_n", SettingClass.DEFINES_THE_RUN),
        ("llm_conf.lora_conf.lora_alpha", SettingClass.DEFINES_THE_RUN),
        ("frontend_conf.dither", SettingClass.REMAINING_STEPS),
        ("encoder_conf.dropout_rate", SettingClass.REMAINING_STEPS),
        ("dataset_conf.noise.snr_db", SettingClass.REMAINING_STEPS),
        ("train_conf.find_unused_parameters", SettingClass.FREE),
        ("disable_update", SettingClass.FREE),
    ],
)
def test_the_options_of_funasrs_classes_have_one_too(name, expected):
    assert class_of(name) is expected


def read(*overrides, folder=None, name=None):
    return read_recipe(argparse.Namespace(config_path=folder, config_name=name, overrides=overrides))[0]


@pytest.mark.parametrize(
    ("override", "ours"),
    [
        ("++learning_rate=1e-4", "optim_conf.lr"),
        ("++train_conf.lr=1e-4", "optim_conf.lr"),
        ("++epochs=5", "train_conf.max_epoch"),
        ("++max_epoch=5", "train_conf.max_epoch"),
        ("+trainer.max_epochs=5", "train_conf.max_epoch"),
        ("++train_conf={num_train_epochs:5}", "train_conf.max_epoch"),
        ("++batch_size=4", "dataset_conf.batch_size"),
        ("++dataset_conf.batchsize=4", "dataset_conf.batch_size"),
        ("++per_device_train_batch_size=4", "dataset_conf.batch_size"),
        ("++gradient_accumulation_steps=4", "train_conf.accum_grad"),
        ("++model_conf.lr=0.1", "optim_conf.lr"),
        ("++encoder_conf.warmup_steps=5", "scheduler_conf.warmup_steps"),
        ("++llm_conf={max_epoch:5}", "train_conf.max_epoch"),
        ("++bf16=true", "train_conf.use_bf16"),
        ("++train_conf.seed=1", "seed"),
        ("++trian_conf.grad_clip=1", "train_conf"),
    ],
)
def test_another_name_for_a_setting_is_refused_with_ours(override, ours):
    with pytest.raises(UserError, match=f"Did you mean {ours}\\?"):
        read("++model=iic/model", override)


def test_another_trainers_flag_is_refused_with_our_name(capsys):
    with pytest.raises(SystemExit, match="2"):
        parse(["++model=x", "--learning-rate", "1e-4"])
    assert "++optim_conf.lr=VALUE" in capsys.readouterr().err


def test_a_recipe_file_may_hold_another_name_only_beside_ours(tmp_path):
    (tmp_path / "r.yaml").write_text("epochs: 5\nbatch_size: 1\n")
    with pytest.raises(UserError, match="max_epoch"):
        read(folder=tmp_path, name="r")
    assert read("++train_conf.max_epoch=2", folder=tmp_path, name="r")["train_conf"] == {"max_epoch": 2}


def test_a_name_that_something_reads_is_let_through(tmp_path):
    (tmp_path / "r.yaml").write_text("lr: 1\noptim_conf: {lr: '${lr}'}\n")
    assert read("++lr=0.5", folder=tmp_path, name="r")["optim_conf"] == {"lr": 0.5}
    assert read("++model=Whisper-tiny", "++train_conf.lr=0.5")["train_conf"] == {"lr": 0.5}
    assert read("++model=Whisper-tiny", "++lora_conf.lora_alpha=4")["lora_conf"] == {"lora_alpha": 4}

    (tmp_path / "mine.py").write_text("import helper\n")
    (tmp_path / "helper.py").write_text("def make(max_duration): ...\n")
    own_code = ("++trust_remote_code=true", f"++remote_code={tmp_path}/mine.py")
    assert read(*own_code, "++dataset_conf.max_duration=9")["dataset_conf"] == {"max_duration": 9}
    with pytest.raises(UserError, match="max_epoch"):
        read(*own_code, "++epochs=9")


def test_the_recipes_of_every_family_are_let_through(monkeypatch):
    monkeypatch.setenv("ASSETS", "assets")
    assert all("model" in read(folder=RECIPES, name=path.stem) for path in RECIPES.glob("*.yaml"))


def test_the_library_refuses_them_too():
    with pytest.raises(UserError, match=r"epochs is not an argument of train\. Did you mean max_epoch"):
        refuse_misnamed_keywords({"epochs": 5})
