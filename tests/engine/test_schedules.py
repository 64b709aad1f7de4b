"""The schedules that a recipe names, beside those of transformers and FunASR."""

import pytest
import torch

from ds_train.config.parsing import parse_settings
from ds_train.utils.errors import UserError
from tests.support.processes import cli, run
from tests.support.runs import metrics, recipe

STEPS = 23


def played(make_scheduler, steps=STEPS):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.5)
    scheduler = make_scheduler(optimizer)
    rates = []
    for _ in range(steps):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return rates


def ours(name, steps=STEPS, **options):
    from ds_train.engine.optim.from_config import named_optimization
    from ds_train.engine.optim.schedules import fitted_to_run

    optimization = named_optimization(parse_settings({"scheduler": name, "scheduler_conf": options}))
    return played(fitted_to_run(optimization, STEPS).scheduler, steps)


def of_transformers(name, warmup_steps, steps=STEPS):
    import transformers

    return played(lambda optimizer: transformers.get_scheduler(name, optimizer, warmup_steps, steps), steps)


def compare_all():
    from funasr.schedulers.warmup_lr import WarmupLR

    for name in ("linear", "cosine"):
        assert ours(name) == pytest.approx(of_transformers(name, 0))
        assert ours(name, warmup_steps=5) == pytest.approx(of_transformers(name, 5))
        assert ours(name, warmup_steps=50) == pytest.approx(of_transformers(name, 50))
        assert ours(name, warmup_ratio=0.1) == pytest.approx(of_transformers(name, 3))
        assert ours(name, steps=STEPS + 5)[STEPS:] == [0] * 5
    assert ours("linear", warmup_ratio=0.1, total_steps=1)[0] == 0.5
    assert ours("warmuplr", warmup_ratio=0)[0] == 0.5
    with pytest.raises(UserError, match="whole number"):
        ours("linear", total_steps="abc")
    expected = played(lambda optimizer: WarmupLR(optimizer, 6))
    assert ours("warmuplr", warmup_steps=6) == pytest.approx(expected)
    assert ours("warmuplr", warmup_ratio=0.25) == pytest.approx(expected)
    for ratio in (10, -0.1, "10%"):
        with pytest.raises(UserError, match="from 0 to 1"):
            ours("linear", warmup_ratio=ratio)


def test_the_curves_are_those_of_transformers_and_funasr():
    run(compare_all).ok()


def rates_with_a_delay(group_count):
    from ds_train.engine.optim.schedules import LinearDecay

    optimizer = torch.optim.SGD([{"params": [torch.zeros(1)]} for _ in range(group_count)], lr=8)
    scheduler = LinearDecay(optimizer, total_steps=10, warmup_steps=2, delay_ratio=0.4)
    rates = []
    for _ in range(10):
        rates.append([group["lr"] for group in optimizer.param_groups])
        optimizer.step()
        scheduler.step()
    return [list(each) for each in zip(*rates, strict=True)]


def test_a_delay_holds_back_the_first_of_several_groups():
    usual = [0, 4, 8, 7, 6, 5, 4, 3, 2, 1]
    assert rates_with_a_delay(2) == [[0, 0, 0, 0, 0, 2.5, 4, 3, 2, 1], usual]
    assert rates_with_a_delay(1) == [usual]


def test_a_run_decays_over_its_max_steps_and_drops_the_options_of_the_models_scheduler(tmp_path, corpus):
    base = ("++train_conf.max_steps=1", "++optim_conf={lr:0.5,amsgrad:true}", "++scheduler_conf.warmup_steps=3000")
    cli(*recipe(corpus, tmp_path / "base", *base)).ok()
    tune = (f"++model={tmp_path}/base", f"++train_data_set_list={corpus}/train.jsonl", f"++output_dir={tmp_path}/out")
    changes = ("++optim=sgd", "++scheduler=cosine", "++scheduler_conf.warmup_ratio=0.25", "++train_conf.max_steps=8")
    output = cli(*tune, *changes, "++train_conf.log_interval=1").ok().output
    rates = [row["lr"] for row in metrics(tmp_path / "out", "train")]
    assert rates == pytest.approx(run(of_transformers, "cosine", 2, steps=8).value)
    assert "does not take over the model's options for adam: {'amsgrad': True}" in output
