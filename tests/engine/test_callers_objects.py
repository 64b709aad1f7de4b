"""No check or trial changes the caller's optimizer, groups, scheduler, model or random state."""

import copy
import itertools
import random
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR

import ds_train
from tests.engine import rules
from tests.support import toy
from tests.support.marks import matrix
from tests.support.runs import assert_close

DATA = toy.batches(3)
SGD = partial(toy.SGD, lr=0.03)


def trained(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def own_groups(model):
    groups = [{"params": trained(model)[:2]}, {"params": []}, {"params": trained(model)[2:]}]
    return lambda _: SGD(groups), toy.DECAY


def ready_made(model):
    optimizer = SGD(model.parameters())
    scheduler = toy.DECAY(optimizer)
    return lambda _: optimizer, lambda _: scheduler


def ready_made_optimizer(model):
    optimizer = SGD(model.parameters())
    return lambda _: optimizer, toy.DECAY


def generators(model):
    groups = ({"params": iter([parameter])} for parameter in trained(model))
    return lambda _: SGD(groups), toy.DECAY


def stateful(model):
    rates = iter([0.03, 1.0])
    steps = itertools.count()
    return (
        lambda parameters: SGD(parameters, lr=next(rates)),
        partial(LambdaLR, lr_lambda=lambda _: 0.9 ** next(steps)),
    )


def tensor_rate(model):
    return partial(SGD, lr=torch.tensor(0.03)), toy.DECAY


def numpy_rate(model):
    return SGD, partial(LambdaLR, lr_lambda=lambda step: np.power(0.9, step))


def train_with(make, stage, folder, calls):
    """`calls` has the output folder and `max_epoch` of each. Returns the weights, and each call's rates."""
    model = toy.Toy()
    parameters = list(model.parameters())
    optimizer, scheduler = make(model)
    options = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    rates = []
    for name, epochs in calls:
        config = toy.zero_json(folder, stage)
        weights, steps = toy.train(folder / name, DATA, deepspeed_config=config, max_epoch=epochs, **options)
        rates.append([step.lr for step in steps])
    assert all(old is new and not vars(new) for old, new in zip(parameters, model.parameters(), strict=True))
    return weights, rates


def decaying(*steps):
    return pytest.approx([0.03 * 0.9**step for step in steps])


@pytest.mark.parametrize("make", [generators, stateful])
def test_a_factory_that_works_only_once_starts_at_its_rate(warm, tmp_path, make):
    weights, rates = warm.run(train_with, make, 1, tmp_path, [("out", 1)]).value
    assert rates == [decaying(0, 1, 2)]
    assert_close(weights, toy.plain_loop(DATA, per_step=1, optimizer=SGD)[0], 1e-6)


@pytest.mark.parametrize(
    ("make", "stage"),
    [(own_groups, 0), matrix(own_groups, 2), (own_groups, 3), (tensor_rate, 1)],
)
def test_a_second_run_with_the_same_groups_starts_at_the_same_rate(warm, tmp_path, make, stage):
    weights, rates = warm.run(train_with, make, stage, tmp_path, [("first", 1), ("second", 1)]).value
    assert rates == [decaying(0, 1, 2)] * 2
    model = toy.Toy()
    toy.plain_loop(DATA, per_step=1, optimizer=SGD, model=model)
    assert_close(weights, toy.plain_loop(DATA, per_step=1, optimizer=SGD, model=model)[0], 1e-6)


@pytest.mark.parametrize(
    ("make", "stage"),
    [(ready_made, 0), matrix(ready_made, 3), (ready_made_optimizer, 2), matrix(own_groups, 1), (numpy_rate, 0)],
)
def test_a_resume_with_the_same_objects_carries_the_schedule_on(warm, tmp_path, make, stage):
    weights, rates = warm.run(train_with, make, stage, tmp_path, [("out", 1), ("out", 2)]).value
    assert rates == [decaying(0, 1, 2), decaying(3, 4, 5)]
    assert_close(weights, toy.plain_loop(DATA, per_step=1, optimizer=SGD, epochs=2)[0], 1e-6)


class Restless(toy.Toy):
    """Its forward changes all that a forward can."""

    def __init__(self):
        super().__init__(batch_norm=True)
        self.table = nn.Embedding(3, 5, max_norm=0.1)
        self.calls = 0
        self.sizes = []
        self.total = torch.zeros(())

    def forward(self, x, **batch):
        self.calls += 1
        self.sizes.append(len(x))
        self.total += 1
        noise = random.random() + np.random.rand() + torch.rand(())
        return super().forward(x + noise * self.table(batch["y"]), **batch)


def observe(model, optimizer, scheduler):
    tensors = {
        "weights": model.state_dict(),
        "gradients": [parameter.grad for parameter in model.parameters()],
        "total": model.total,
        "torch": torch.get_rng_state(),
        "numpy": np.random.get_state()[1:3],
    }
    plain_values = {
        "modes": [module.training for module in model.modules()],
        "attributes": (model.calls, model.sizes),
        "python": random.getstate(),
        "optimizer": optimizer.state_dict(),
        "scheduler": scheduler.state_dict(),
    }
    return copy.deepcopy((tensors, plain_values))


def before_and_after_a_refusal(folder):
    """The refusal comes after the memory probe, and from the optimizer's own trial."""
    ds_train.distributed.initialize()
    model = Restless()
    model(**DATA[0])[0].backward()
    model.table.weight.data.fill_(1)
    model.norm.eval()
    optimizer = rules.Noisy(model.parameters(), lr=0.001)
    optimizer.register_step_post_hook(lambda *_: model.sizes.append("stepped"))
    scheduler = toy.DECAY(optimizer)
    options = {"model": model, "optimizer": lambda _: optimizer, "scheduler": lambda _: scheduler}

    before = observe(model, optimizer, scheduler)
    with pytest.raises(ds_train.UserError, match="Noisy cannot run at ZeRO stage 1"):
        toy.train(folder, DATA, deepspeed_config="zero1", **options)
    return before, observe(model, optimizer, scheduler)


def test_the_probe_and_the_optimizers_trial_leave_everything_as_it_was(warm, tmp_path):
    before, after = warm.run(before_and_after_a_refusal, tmp_path).value
    torch.testing.assert_close(after[0], before[0], rtol=0, atol=0)
    assert after[1] == before[1]


def refusals(folder):
    model = toy.Toy()
    factories = {
        "not parameters of the model": lambda parameters: SGD([*parameters, nn.Parameter(torch.ones(1))]),
        "twice": lambda _: SGD([model.first.weight, model.tied.weight]),
        "nothing to train": lambda _: SGD(model.frozen.parameters()),
        "must be a torch.optim.Optimizer": lambda _: None,
        r"refuses its settings \(the argument `optimizer`\)": partial(SGD, momentum=-1),
    }
    for words, factory in factories.items():
        with pytest.raises(ds_train.UserError, match=words):
            toy.train(folder, DATA, model=model, optimizer=factory)


def test_an_optimizer_that_does_not_fit_the_model_is_refused(warm, tmp_path):
    warm.run(refusals, tmp_path).ok()
