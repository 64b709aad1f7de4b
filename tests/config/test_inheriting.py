import pytest

from ds_train.config.inheriting import laid_over

BASE = {
    "optim": "adam",
    "optim_conf": {"lr": 0.1, "betas": [0.9, 0.98]},
    "scheduler_conf": {"warmup_steps": 30},
    "train_conf": {"max_epoch": 2, "grad_clip": 5},
}


@pytest.mark.parametrize(
    ("overrides", "section", "expected"),
    [
        ({"optim": "adam", "optim_conf": {"lr": 1}}, "optim_conf", {"lr": 1, "betas": [0.9, 0.98]}),
        ({"optim": "sgd", "optim_conf": {"momentum": 0.9}}, "optim_conf", {"lr": 0.1, "momentum": 0.9}),
        ({"optim": "sgd"}, "scheduler_conf", {"warmup_steps": 30}),
        ({"scheduler": "warmuplr"}, "scheduler_conf", {"warmup_steps": 30}),
        ({"scheduler": "steplr", "scheduler_conf": {"step_size": 3}}, "scheduler_conf", {"step_size": 3}),
        ({"scheduler_conf": {"warmup_ratio": 0.1}}, "scheduler_conf", {"warmup_ratio": 0.1}),
        ({"train_conf": {"max_steps": 9}}, "train_conf", {"max_steps": 9, "grad_clip": 5}),
        (
            {"train_conf": {"max_steps": 9, "max_epoch": 4}},
            "train_conf",
            {"max_steps": 9, "max_epoch": 4, "grad_clip": 5},
        ),
    ],
)
def test_what_is_inherited_from_a_models_recipe(overrides, section, expected):
    assert laid_over(BASE, overrides)[section] == expected
