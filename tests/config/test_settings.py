import json
import logging
import math

import pytest

from ds_train.config.engine_config import load_engine_config
from ds_train.config.parsing import parse_settings, warn_of_unknown_keys
from ds_train.config.recipe import load_recipe
from ds_train.utils.errors import UserError
from ds_train.utils.log import log


@pytest.fixture
def warnings():
    said = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: said.append(record.getMessage())
    log.addHandler(handler)
    yield said
    log.removeHandler(handler)


@pytest.fixture
def merged(tmp_path):
    def merge(values, **train_conf):
        (tmp_path / "zero.json").write_text(json.dumps(values))
        return load_engine_config(parse_settings({"train_conf": train_conf}), str(tmp_path / "zero.json"))

    return merge


RECIPE = "# 配置\noptim_conf:\n  lr: 1e-4\nlater: ${optim_conf.lr}\ntrain_conf: {max_epoch: 2}\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_hydra_reads_the_recipe_and_the_json_however_they_were_saved(tmp_path, monkeypatch, encoding, newline):
    (tmp_path / "conf").mkdir()
    (tmp_path / "conf/r.yaml").write_text(RECIPE, encoding=encoding, newline=newline)
    (tmp_path / "z.json").write_text('{\n"zero_optimization": {"stage": "2"}\n}\n', encoding=encoding, newline=newline)
    monkeypatch.chdir(tmp_path)
    recipe = load_recipe("conf", "r.yaml", ["train_conf.max_epoch=3", "++a.b=[1,2]"])
    assert recipe == {"optim_conf": {"lr": 1e-4}, "later": 1e-4, "train_conf": {"max_epoch": 3}, "a": {"b": [1, 2]}}
    assert load_engine_config(parse_settings(recipe), "z.json").stage == 2


def test_a_recipe_in_utf_16_finds_its_config_groups_and_any_suffix(tmp_path):
    (tmp_path / "optim_conf").mkdir()
    (tmp_path / "optim_conf/slow.yaml").write_text("lr: 0.1\n")
    (tmp_path / "optim_conf/quick.yaml").write_text("lr: 0.9\n")
    (tmp_path / "r.yml").write_text("defaults:\n  - optim_conf: slow\n  - _self_\nseed: 3\n", encoding="utf-16")
    assert load_recipe(str(tmp_path), "r", []) == {"optim_conf": {"lr": 0.1}, "seed": 3}
    assert load_recipe(str(tmp_path), "r", ["optim_conf=quick"]) == {"optim_conf": {"lr": 0.9}, "seed": 3}


def test_hydras_package_header_is_honoured(tmp_path):
    (tmp_path / "r.yaml").write_text("# @package train_conf\nmax_epoch: 2\n")
    assert load_recipe(str(tmp_path), "r", []) == {"train_conf": {"max_epoch": 2}}


def test_without_a_recipe_the_current_folder_is_not_searched_for_config_groups(tmp_path, monkeypatch):
    (tmp_path / "model").mkdir()
    monkeypatch.chdir(tmp_path)
    assert load_recipe(None, None, ["++model=exp"]) == {"model": "exp"}


def test_a_recipe_may_build_on_its_neighbours_and_sets_may_replace_a_path(tmp_path):
    (tmp_path / "base.yaml").write_text("seed: 4\ntrain_data_set_list: old.jsonl\nvalid_data_set_list: old.jsonl\n")
    (tmp_path / "r.yaml").write_text("defaults: [base, _self_]\noptim: sgd\n")
    sets = [
        "++train_data_set_list={/d/new.jsonl:3,old-1.jsonl:0.1}",
        "++valid_data_set_list={target:a.jsonl,general:b.jsonl}",
    ]
    settings = parse_settings(load_recipe(str(tmp_path), "r", sets))
    assert (settings.seed, settings.optim, list(settings.valid_data_set_list)) == (4, "sgd", ["target", "general"])
    assert {str(path): repeat for path, repeat in settings.train_data_set_list.items()} == {
        "/d/new.jsonl": 3,
        "old-1.jsonl": 0.1,
    }


@pytest.mark.parametrize(
    ("text", "override", "message"),
    [
        (b"a: 1\n\tb: 2\n", "++c=1", "line 2: not valid YAML"),
        (b"a: 1\na: 2\n", "++c=1", "duplicate key"),
        (RECIPE.encode("gbk"), "++c=1", "not UTF-8"),
        (b"a: ${missing}\n", "++c=1", "missing"),
        (b"a: " + b"[" * 3000 + b"]" * 3000, "++c=1", "nested too deeply"),
        (b"a: 1\n", "++c=(", "cannot read the override"),
        (b"a: 1\n", "++train_conf.max_epochs=3", "Did you mean train_conf.max_epoch?"),
        (b"a: 1\n", "++train_conf.accum_grad=two", "train_conf.accum_grad='two'"),
        (b"train_conf: {use_fp16: true}\n", "++train_conf.use_bf16=true", "choose one"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_in_the_recipe_is_named(tmp_path, text, override, message):
    (tmp_path / "r.yaml").write_bytes(text)
    with pytest.raises(UserError, match=message):
        parse_settings(load_recipe(str(tmp_path), "r", [override]))


def test_unknown_keys_warn_and_those_of_stock_recipes_do_not(warnings):
    stock = {"train_conf": {"avg_checkpoint_interval": 1, "find_unused_parameters": True, "disable_gpu_cache": True}}
    warn_of_unknown_keys(
        stock | {"audio_adaptor": "x", "audio_adaptor_conf": {}, "ctc_conf": {}, "dataset_conf": {"buffer_size": 1}}
    )
    assert warnings == []
    assert parse_settings(stock).train_conf.reset_gpu_cache
    warn_of_unknown_keys({"train_conf": {"colour": 1}, "notes": "", "dataset_conf": {"flavour": 1}})
    assert [line.split(" is not a setting")[0].split()[-1] for line in warnings] == [
        "train_conf.colour",
        "notes",
        "dataset_conf.flavour",
    ]


def test_which_json_is_used():
    def stage(path=None, **recipe):
        return load_engine_config(parse_settings(recipe), path).stage

    assert stage() == stage(train_conf={"use_deepspeed": False, "deepspeed_config": "missing.json"}) == 0
    assert stage(use_deepspeed=True, train_conf={"deepspeed_config": "zero2"}) == 2
    assert stage("zero1", use_deepspeed=True, deepspeed_config="zero2") == 1
    assert stage(use_fsdp=True) == 3
    assert load_engine_config(parse_settings({}), "zero3_offload").offloads


def test_the_json_wins_and_the_warning_names_both_values(merged, warnings):
    config = merged(
        {
            "gradient_accumulation_steps": 1,
            "gradient_clipping": "auto",
            "train_batch_size": 64,
            "train_micro_batch_size_per_gpu": 1,
        },
        accum_grad=4,
        grad_clip=3,
    )
    assert (config.accum_grad, config.grad_clip) == (1, 3)
    assert "train_batch_size=64" in warnings[0]
    assert "gradient_accumulation_steps=1" in warnings[1]
    assert "wins over the recipe's train_conf.accum_grad=4" in warnings[1]
    assert len(warnings) == 2


def test_numbers_as_text_or_with_a_point_mean_the_same(merged):
    plain = merged({"steps_per_print": 9, "fp16": {"enabled": True, "loss_scale": 0, "initial_scale_power": 8}})
    typed = merged({"steps_per_print": "9", "fp16": {"enabled": "TRUE", "loss_scale": "0", "initial_scale_power": 8.0}})
    assert repr(typed.json.values) == repr(plain.json.values)


def test_auto_takes_the_optimizers_and_schedulers_values_from_the_recipe(tmp_path):
    values = {
        "optimizer": {"type": "AdamW", "params": {"lr": "auto", "eps": "auto"}},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": "auto", "warmup_num_steps": "auto"}},
    }
    (tmp_path / "z.json").write_text(json.dumps(values))
    config = load_engine_config(
        parse_settings({"optim_conf": {"lr": 0.5}, "scheduler_conf": {"warmup_steps": 7}}), str(tmp_path / "z.json")
    )
    assert (config.optimizer.options, config.scheduler.options) == (
        {"lr": 0.5},
        {"warmup_max_lr": 0.5, "warmup_num_steps": 7},
    )


@pytest.mark.parametrize(
    ("values", "train_conf", "message"),
    [
        ({"zero_optimization": {"stage": 2}}, {"grad_clip_type": 1}, "2-norm only"),
        ({"zero_optimisation": {"stage": 2}}, {}, "Did you mean zero_optimization"),
        ({"zero_optimization": {"stage": 4}}, {}, "must be 0, 1, 2 or 3"),
        (
            {"zero_optimization": {"stage": 3, "offload_optimizer": {"device": "nvme"}}},
            {},
            "offload_optimizer supports only",
        ),
        ({"gradient_clipping": "5,0"}, {}, "gradient_clipping='5,0'"),
        ([], {}, "one JSON object"),
    ],
)
def test_what_cannot_be_right_is_refused(merged, values, train_conf, message):
    with pytest.raises(UserError, match=message):
        merged(values, **train_conf)


@pytest.mark.parametrize("number", [math.nan, -math.inf, math.inf, "NaN", " nan", "-Infinity", "inf", "1e999", 10**400])
@pytest.mark.parametrize(
    ("key", "placed"),
    [
        ("gradient_predivide_factor", lambda x: {"gradient_predivide_factor": x}),
        ("fp16.loss_scale", lambda x: {"fp16": {"loss_scale": x}}),
        ("zero_optimization.reduce_bucket_size", lambda x: {"zero_optimization": {"reduce_bucket_size": x}}),
        (r"optimizer.params.betas\[1\]", lambda x: {"optimizer": {"type": "Adam", "params": {"betas": [0.9, x]}}}),
    ],
    ids=["top level", "fp16", "ZeRO", "in a list"],
)
def test_a_number_that_is_not_finite_is_refused_anywhere_in_the_json(merged, key, placed, number):
    with pytest.raises(UserError, match=f"zero.json: {key}=.* is not a finite number"):
        merged(placed(number))


def test_infinity_is_taken_only_where_it_means_no_limit(merged):
    assert merged({"gradient_clipping": math.inf, "tensorboard": {"job_name": "nan"}}).grad_clip == math.inf
    for number in (math.nan, "NaN", -math.inf):
        with pytest.raises(UserError, match="gradient_clipping="):
            merged({"gradient_clipping": number})


def test_the_warning_names_each_value_of_the_recipe_that_the_json_drops(tmp_path, warnings):
    values = {
        "optimizer": {"type": "AdamW", "params": {"eps": "auto", "betas": [0.9, 0.98], "bias_correction": True}},
        "scheduler": {"type": "WarmupDecayLR", "params": {"warmup_num_steps": 5, "total_num_steps": "auto"}},
    }
    (tmp_path / "z.json").write_text(json.dumps(values))
    recipe = {
        "optim": "adamw",
        "optim_conf": {"lr": 0.5, "eps": 1e-6, "betas": [0.9, 0.98], "weight_decay": 0.01, "amsgrad": True},
        "scheduler_conf": {"warmup_steps": 7, "total_steps": 90},
    }
    load_engine_config(parse_settings(recipe), str(tmp_path / "z.json"))
    assert [line.partition("wins over the recipe's ")[2] for line in warnings] == [
        "optim_conf.weight_decay=0.01, optim_conf.amsgrad=True",
        "scheduler_conf.warmup_steps=7, optim_conf.lr=0.5",
    ]
