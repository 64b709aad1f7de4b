"""`optim_groups`, beside a plain loop whose groups are listed by hand."""

from functools import partial

import pytest
import torch

from ds_train import distributed
from tests.support import toy
from tests.support.marks import matrix
from tests.support.processes import cli
from tests.support.runs import assert_close, recipe, weights

DATA = toy.batches(8)
GROUPS = [
    {"match": "head.bias", "lr": 0.0},
    {"match": "*.bias", "weight_decay": 0, "betas": [0.5, 0.9]},
    {"match": "tied", "lr": 0.002, "weight_decay": 0.5},
]


def by_hand(model, _):
    groups = [
        {"params": [model.head.bias], "lr": 0.0},
        {"params": [model.first.bias, model.second.bias, model.tied.bias], "weight_decay": 0, "betas": (0.5, 0.9)},
        {"params": [model.first.weight], "lr": 0.002, "weight_decay": 0.5},
        {"params": [model.second.weight, model.head.weight]},
    ]
    return torch.optim.AdamW(groups, lr=0.02, weight_decay=0.1)


def train(output, zero, epochs):
    from ds_train.config.engine_config import load_engine_config
    from ds_train.config.parsing import parse_settings
    from ds_train.data.corpus import Corpus
    from ds_train.data.plan import StockPlanner
    from ds_train.data.torch_dataset import TorchDataset
    from ds_train.engine.optim.from_config import named_optimization
    from ds_train.startup.job import Data, Job
    from ds_train.startup.process import start_process
    from ds_train.startup.sequence import open_trainer

    start_process(keep_freed_memory=False)
    settings = parse_settings(
        {
            "output_dir": output,
            "optim": "adamw",
            "optim_conf": {"lr": 0.02, "weight_decay": 0.1},
            "optim_groups": GROUPS,
            "scheduler": "exponentiallr",
            "scheduler_conf": {"gamma": 0.9},
            "train_conf": {"max_epoch": epochs, "grad_clip": 0.5, "accum_grad": 2 // distributed.world_size()},
            "dataset_conf": {"shuffle": False, "num_workers": 0},
        }
    )
    data = Data(Corpus([TorchDataset("train", DATA, toy.first)]), {}, StockPlanner(settings.dataset_conf, 0))
    job = Job(toy.Toy(), settings, load_engine_config(settings, str(zero)), named_optimization(settings), data)
    with open_trainer(job) as trainer:
        trainer.fit()


@pytest.mark.parametrize(
    ("first", "then"),
    [((2, 3), (1, 0)), matrix((1, 0), (2, 2)), matrix((2, 1), (1, 3)), matrix((2, 2), (1, 1)), matrix((2, 0), (2, 3))],
)
def test_groups_hold_at_each_stage_and_across_a_resume_on_other_ranks(warm, tmp_path, first, then):
    for epochs, (ranks, stage) in enumerate((first, then), start=1):
        warm.run(train, tmp_path / "out", toy.zero_json(tmp_path, stage), epochs, ranks=ranks).ok()
    model = toy.Toy()
    expected, _ = toy.plain_loop(DATA, 2, model=model, optimizer=partial(by_hand, model), epochs=2)
    assert_close(tmp_path / "out/model.pt", expected, 2e-6)


def test_a_recipes_groups_reach_the_optimizer_that_the_json_names(tmp_path, corpus):
    zero = toy.zero_json(tmp_path, 2, optimizer={"type": "Adam", "params": {"lr": 0.01}})
    for steps in (1, 2):
        options = (f"++train_conf.max_steps={steps}", "++optim_groups=[{match:encoder,lr:0}]")
        cli("--deepspeed_config", zero, *recipe(corpus, tmp_path / "out", *options, name="paraformer")).ok()
    before, after = (weights(tmp_path / f"out/model.pt.ep0.{steps}") for steps in (1, 2))
    moved = {name.split(".")[0] for name in before if not torch.equal(before[name], after[name])}
    assert moved == {"decoder", "predictor"}


@pytest.mark.parametrize(
    ("groups", "words"),
    [
        ("{match:encode,lr:0.1}", ["match=encode matches no parameter", "encoder"]),
        ("{match:encoder,weight_decai:0}", ["weight_decai", "Did you mean weight_decay?"]),
        matrix("{match:encoder,betas:0.9}", ["Adam refuses", "betas"]),
        matrix("{match:encoder,eps:-1}", ["Adam refuses", "epsilon"]),
        matrix("{match:encoder,lr:-1}", ["optim_groups.0.lr=-1"]),
        matrix("{lr:1}", ["optim_groups.0.match"]),
    ],
)
def test_a_mistake_in_a_group_is_named(warm, tmp_path, corpus, groups, words):
    warm.cli(*recipe(corpus, tmp_path / "out", f"++optim_groups=[{groups}]")).refused(*words)
    assert not (tmp_path / "out").exists()


def test_a_scheduler_that_would_overwrite_the_groups_rates_is_refused(warm, tmp_path, corpus):
    zero = toy.zero_json(tmp_path, 0, scheduler={"type": "WarmupLR", "params": {"warmup_max_lr": 0.01}})
    arguments = recipe(corpus, tmp_path / "out", "++optim_groups=[{match:encoder,lr:1e-5}]")
    warm.cli("--deepspeed_config", zero, *arguments).refused("WarmupLR", "the same rate")
