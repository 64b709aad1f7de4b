"""Another experiment in a used output folder is refused, and the same experiment never is."""

import random
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR, MultiStepLR, SequentialLR

import ds_train
from ds_train.data.torch_dataset import TorchDataset
from tests.promises.runs_of_2428c73 import COMMANDS, unpacked
from tests.support.processes import cli, run


class Line(nn.Linear):
    def __init__(self):
        super().__init__(64, 64)

    def forward(self, x, y):
        return nn.functional.mse_loss(super().forward(x), y), {}, len(y)


class Jittered:
    def __init__(self, items):
        self.items = items

    def __len__(self):
        return len(self.items)

    def __getitem__(self, row):
        return self.items[row] | {"x": self.items[row]["x"] + torch.randn(64)}


class FlippedByItsOwnGenerator(Jittered):
    def __getitem__(self, row):
        return self.items[row % 8] | {"x": self.items[row % 8]["x"] * random.SystemRandom().choice([1, -1])}

    def __len__(self):
        return 32


def items(seed=0):
    return [{"x": x, "y": -x} for x in torch.randn(8, 64, generator=torch.Generator().manual_seed(seed))]


def drawn(seed, scale=1.0, noise=0.0):
    torch.manual_seed(seed)
    model = Line()
    model.weight.data = model.weight.data * scale + noise * torch.randn(64, 64)
    return model


def outcome(folder, model, data=None, lr=0.1, decay=0.9, **options):
    try:
        return ds_train.train(
            model,
            data or items(),
            output_dir=folder,
            batch_size=4,
            optimizer=lambda parameters: torch.optim.SGD([{"params": [], "lr": 0}, {"params": parameters}], lr=lr),
            **{"max_epoch": 1, "scheduler": partial(LambdaLR, lr_lambda=lambda step: decay**step)} | options,
        ).steps
    except ds_train.UserError as error:
        return str(error)


def with_a_gate_bias(model):
    model.bias.data[16:32] = 1
    return model


def in_two_phases(optimizer, milestone):
    return SequentialLR(optimizer, [MultiStepLR(optimizer, [1]), MultiStepLR(optimizer, [milestone])], [2])


def reloaded(model, other):
    model.load_state_dict(other.state_dict())
    return model


def second_calls(folder):
    trained = drawn(0)
    state_after_drawing = torch.get_rng_state()
    again = partial(outcome, folder / "plain")
    again(trained)
    loaded = reloaded(drawn(0), trained)
    small_change = drawn(0)
    small_change.bias.data += 1
    one_label = items()
    one_label[5]["y"] = one_label[5]["x"] + 1
    outcome(folder / "jittered", drawn(0), Jittered(items()))
    outcome(folder / "flipped", drawn(0), FlippedByItsOwnGenerator(items()), max_steps=2)
    outcome(folder / "nested", drawn(0), scheduler=partial(in_two_phases, milestone=5))
    outcome(folder / "partly constant", with_a_gate_bias(drawn(0)))
    seeded_later = drawn(1)
    torch.set_rng_state(state_after_drawing)
    return {
        "seeded after the model is built": again(seeded_later),
        "partly constant": outcome(folder / "partly constant", with_a_gate_bias(drawn(1))),
        "its own generator": outcome(folder / "flipped", drawn(0), FlippedByItsOwnGenerator(items()), max_steps=2),
        "another milestone": outcome(folder / "nested", drawn(0), scheduler=partial(in_two_phases, milestone=50)),
        "the same": again(drawn(0)),
        "another draw": again(drawn(1)),
        "the trained model": again(trained),
        "the trained weights": again(loaded),
        "another order": again(drawn(0), items()[::-1]),
        "augmented at random": outcome(folder / "jittered", drawn(1), Jittered(items())),
        "another base": again(drawn(1, scale=2)),
        "another base in the trained model": again(reloaded(trained, drawn(1, scale=2))),
        "a tuned copy of the base": again(drawn(0, noise=0.005), max_epoch=2),
        "one changed tensor": again(small_change),
        "another rate": again(drawn(0), lr=0.2),
        "another schedule": again(drawn(0), decay=0.5),
        "other items": again(drawn(0), items(seed=1)),
        "one corrected label": again(drawn(0), one_label),
        "another rate, and more steps": again(drawn(0), lr=0.2, max_epoch=2),
        "a model without its base, and more steps": again(drawn(1, scale=2), lr=0.2, max_epoch=3),
    }


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return run(second_calls, tmp_path_factory.mktemp("library")).value


@pytest.mark.parametrize(
    "case",
    [
        "the same",
        "another draw",
        "the trained model",
        "the trained weights",
        "another order",
        "augmented at random",
        "its own generator",
        "partly constant",
        "seeded after the model is built",
    ],
)
def test_the_library_finds_its_own_run_finished(outcomes, case):
    assert outcomes[case] == 2


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("another base", "started from other weights"),
        ("another base in the trained model", "started from other weights"),
        ("another milestone", "the scheduler's schedulers was"),
        ("a tuned copy of the base", "started from other weights"),
        ("one changed tensor", "such as in bias"),
        ("another rate", "parameter group 1's lr was 0.1 and is now 0.2"),
        ("another schedule", "the sum of the scheduled rates was 0.171 and is now 0.075"),
        ("other items", "the training data"),
        ("one corrected label", "the training data"),
    ],
)
def test_the_library_refuses_another_experiment(outcomes, case, words):
    assert words in outcomes[case]


def test_the_library_applies_another_rate_to_further_steps(outcomes):
    assert outcomes["another rate, and more steps"] == 4


def test_a_script_that_resumes_need_not_load_its_base_model(outcomes):
    assert outcomes["a model without its base, and more steps"] == 6


@dataclass
class Example:
    value: object


@pytest.mark.parametrize(
    ("one", "other", "is_same"),
    [
        (Example(1), Example(2), False),
        (b"one", b"two", False),
        (np.array(["one"]), np.array(["two"]), False),
        (np.arange(4.0)[::-1], np.arange(4.0), False),
        (torch.tensor([np.nan, 1]), torch.tensor([np.nan, 2]), False),
        (Path("a.wav"), Path("b.wav"), False),
        ("/job1/a.wav", "/job2/a.wav", True),
        (torch.tensor([0.3]), torch.tensor([0.3 + 1e-7]), True),
    ],
)
def test_items_of_any_kind_are_told_apart(one, other, is_same):
    datasets = [TorchDataset("train", [item], list) for item in (one, other)]
    for dataset in datasets:
        dataset.add_items_to_fingerprint()
    assert (datasets[0].contents_fingerprint == datasets[1].contents_fingerprint) == is_same


@pytest.fixture
def earlier(tmp_path):
    return unpacked(tmp_path)


def test_a_run_of_an_earlier_release_refuses_other_weights_under_the_same_name(earlier):
    (earlier / "expected/tar.pt").replace(earlier / "initial.pt")
    ledger = (earlier / "tar/ledger.json").read_text()
    cli(*COMMANDS["tar"], cwd=earlier).refused("holds another run", "had a loss of 5.4335")
    assert (earlier / "tar/ledger.json").read_text() == ledger


def test_it_takes_the_same_weights_under_another_name_unless_only_the_name_can_tell(earlier):
    (earlier / "initial.pt").rename(earlier / "moved.pt")
    moved = (*COMMANDS["tar"], "++init_param=moved.pt")
    cli(*moved, "++model_conf.ctc_weight=0.9", cwd=earlier).refused("it started from initial.pt")
    assert "resuming from" in cli(*moved, cwd=earlier).ok().output
