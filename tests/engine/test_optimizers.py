"""Any optimizer, through a resume, equals a plain loop or is refused at start-up."""

import inspect
from functools import partial

import pytest
import torch

from ds_train.engine.optim.checks import FlatteningChanges, ZeroLayout, compare_whole_with_flat
from tests.engine import rules
from tests.engine.rules import in_two_groups, plain, train_and_resume
from tests.support import toy
from tests.support.marks import matrix
from tests.support.runs import assert_close

IN_TORCH = [
    name for name, kind in inspect.getmembers(torch.optim, inspect.isclass) if torch.optim.Optimizer in kind.__mro__[1:]
]
REFUSED_AT = {"LBFGS": (0, 1, 3), "SparseAdam": (0, 1, 3), "Adafactor": (1, 3), "Muon": (1, 3)}
QUICK = {("Adafactor", 0), ("Adafactor", 1), ("ASGD", 3), ("LBFGS", 0), ("SparseAdam", 0)}


def of_torch(name, parameters):
    kind = getattr(torch.optim, name)
    if name == "LBFGS":
        return kind(parameters)
    if name == "Muon":
        return kind([parameter for parameter in parameters if parameter.ndim == 2], lr=0.01)
    return in_two_groups(kind, parameters)


def cases(names, stages, quick):
    for name in names:
        for stage in stages:
            yield (name, stage) if (name, stage) in quick else matrix(name, stage)


def check(finished, optimizer, is_refused, tolerance=2e-6):
    for outcome in finished.ok().values:
        assert isinstance(outcome, str) == is_refused, outcome
        if is_refused:
            assert f"the optimizer {type(optimizer(parameters_to_try())).__name__} " in outcome
        else:
            assert_close(outcome, plain(optimizer), tolerance)
    assert "restarts" not in finished.output
    assert "could not be tried" not in finished.output


def parameters_to_try():
    return [torch.nn.Parameter(torch.ones(2, 2)) for _ in range(4)]


@pytest.mark.parametrize(("name", "stage"), list(cases(IN_TORCH, (0, 1, 3), QUICK)))
def test_every_optimizer_in_torch_equals_a_plain_loop_or_is_refused(warm, tmp_path, name, stage):
    optimizer = partial(of_torch, name)
    finished = warm.run(train_and_resume, tmp_path, optimizer, stage, stage, ranks=2)
    tolerance = 2e-3 if name == "Muon" else 2e-6  # it computes in bf16
    check(finished, optimizer, stage in REFUSED_AT.get(name, ()), tolerance)


def wrapped(wrapper, kind, parameters):
    return wrapper(in_two_groups(kind, parameters))


def of_funasr(name, parameters):
    from funasr.optimizers import optim_classes

    return in_two_groups(optim_classes[name], parameters)


# Each with the stages that refuse it.
OF_USERS = {
    "Lion": (partial(in_two_groups, rules.Lion, beta=0.99), ()),
    "LARS": (partial(rules.Lars, lr=0.01), (1, 3)),
    "decay for matrices only": (partial(rules.DecaysMatrices, lr=0.1), (1, 3)),
    "tensors known by identity": (partial(rules.KnowsTensors, lr=0.1), (1, 3)),
    "SGD's subclass by norms": (partial(rules.NormalisedSGD, lr=0.01), (1, 3)),
    "Adagrad's subclass": (partial(in_two_groups, rules.DecayingAdagrad, initial_accumulator_value=0.5), ()),
    "LARS named Adam": (partial(rules.Adam, lr=0.01), (1, 3)),
    "elementwise named Adafactor": (partial(in_two_groups, rules.Adafactor), ()),
    "a count in each group": (partial(in_two_groups, rules.CountsInGroups), (3,)),
    "wrapped Adam": (partial(wrapped, rules.Wrapper, torch.optim.Adam), ()),
    "wrapped LARS": (partial(wrapped, rules.Wrapper, rules.Lars), (1, 3)),
    "odd state": (partial(in_two_groups, rules.OddState), (1, 3)),
    "FunASR's fairseq_adam": (partial(of_funasr, "fairseq_adam"), ()),
    "FunASR's sgd": (partial(of_funasr, "sgd"), ()),
}
QUICK_OF_USERS = {("Lion", 1), ("LARS", 1), ("odd state", 0), ("a count in each group", 1), ("Adagrad's subclass", 3)}


@pytest.mark.parametrize(("name", "stage"), list(cases(OF_USERS, (0, 1, 3), QUICK_OF_USERS)))
def test_a_users_optimizer_is_refused_only_where_flattening_changes_it(warm, tmp_path, name, stage):
    optimizer, refused_at = OF_USERS[name]
    check(warm.run(train_and_resume, tmp_path, optimizer, stage, stage, ranks=2), optimizer, stage in refused_at)


@pytest.mark.matrix
def test_a_count_of_calls_is_refused_where_zero_calls_once_for_each_group(warm, tmp_path):
    optimizer = partial(in_two_groups, rules.CountsCalls)
    assert "cannot run at ZeRO stage 1" in warm.run(train_and_resume, tmp_path / "two", optimizer, 1).value
    optimizer = partial(rules.CountsCalls, lr=0.01)
    assert_close(warm.run(train_and_resume, tmp_path / "one", optimizer, 1).value, plain(optimizer, epochs=1), 2e-6)


class WithTable(toy.Toy):
    def __init__(self, sparse):
        super().__init__()
        self.table = torch.nn.Embedding(3, 5, sparse=sparse)

    def forward(self, x, y, route):
        return super().forward(x + self.table(y), y)


def test_a_sparse_embedding_trains_as_a_dense_one(warm, tmp_path):
    actual, _ = warm.run(toy.train, tmp_path, toy.batches(3), model=WithTable(sparse=True)).value
    assert_close(actual, toy.plain_loop(toy.batches(3), per_step=1, model=WithTable(sparse=False))[0], 1e-6)


def test_the_trial_tells_rules_apart_on_tensors_too_large_to_copy():
    def is_refused(kind):
        shapes = [(3000, 700), (700,), (700, 700), (700, 700), (8, 700, 15), ()]
        optimizer = kind([torch.nn.Parameter(torch.empty(shape)) for shape in shapes], lr=0.0)
        try:
            compare_whole_with_flat(optimizer, ZeroLayout(3, 8, False, 10**4), torch.device("cpu"))
        except FlatteningChanges:
            return True
        return False

    elementwise = [partial(rules.Lion, beta=0.99), rules.Adafactor, rules.DecayingAdagrad, torch.optim.RAdam]
    assert not any(map(is_refused, [*elementwise, partial(torch.optim.AdamW, fused=True)]))
    assert all(map(is_refused, [rules.Lars, rules.DecaysMatrices, rules.CountsCalls, torch.optim.Adafactor]))


def some_of(kind, parameters):
    return kind(parameters[1::2], lr=0.01)


@pytest.mark.parametrize("stages", [matrix((0, 0)), matrix((1, 1)), matrix((2, 2)), (3, 3), matrix((3, 0))], ids=str)
def test_an_optimizer_over_some_of_the_trainable_tensors_resumes(warm, tmp_path, stages):
    optimizer = partial(some_of, torch.optim.Adam)
    check(warm.run(train_and_resume, tmp_path, optimizer, *stages, ranks=2), optimizer, is_refused=False)


EXACT = {
    "Adafactor": partial(of_torch, "Adafactor"),
    "odd state": OF_USERS["odd state"][0],
    "a count in each group": OF_USERS["a count in each group"][0],
    "a format of its own": partial(wrapped, rules.OwnFormat, torch.optim.Adam),
    "noise": partial(rules.Noisy, lr=0.1),
}


def whole_and_resumed(folder, optimizer, json):
    resumed = train_and_resume(folder, optimizer, 0, 0, json=json)
    config = next(folder.glob(f"rank{torch.distributed.get_rank()}/*.json"))
    options = {"optimizer": optimizer, "deepspeed_config": config, "grad_clip": 0, "max_epoch": 2}
    return toy.train(folder / "whole", toy.batches(8), **options)[0], resumed


@pytest.mark.matrix
@pytest.mark.parametrize("json", [{}, {"bf16": {"enabled": True}}], ids=["fp32", "bf16 weights"])
@pytest.mark.parametrize("name", EXACT)
def test_at_stage_0_any_state_comes_back_bit_for_bit_and_the_ranks_agree(warm, tmp_path, name, json):
    finished = warm.run(whole_and_resumed, tmp_path, EXACT[name], json, ranks=2).ok()
    for whole, resumed in finished.values:
        assert_close(resumed, whole)
        assert_close(resumed, finished.value[0])


@pytest.mark.matrix
@pytest.mark.parametrize("name", ["ASGD", "NAdam", "Rprop"])
def test_each_groups_state_carries_over_from_stage_to_stage(warm, tmp_path, name):
    optimizer = partial(of_torch, name)
    finished = warm.run(train_and_resume, tmp_path, optimizer, 0, 2, 3, 0, ranks=2)
    assert_close(finished.value, plain(optimizer, epochs=4), 5e-6)


def with_two_optimizers(folder, stage, first, second):
    config = toy.zero_json(folder, stage)
    for epochs, optimizer in enumerate((first, second), start=1):
        toy.train(folder / "out", toy.batches(2), optimizer=optimizer, deepspeed_config=config, max_epoch=epochs)


@pytest.mark.parametrize(
    ("stage", "first", "second", "words"),
    [
        (0, torch.optim.Adam, partial(torch.optim.Adam, amsgrad=True), "max_exp_avg_sq"),
        matrix(0, *[partial(rules.HoldsAnObject, lr=0.1)] * 2, "a value of type object"),
        matrix(1, *[EXACT["a format of its own"]] * 2, "a form of its own"),
    ],
)
def test_state_that_cannot_come_back_restarts_with_a_warning(warm, tmp_path, stage, first, second, words):
    output = warm.run(with_two_optimizers, tmp_path, stage, first, second).ok().output
    assert "the optimizer restarts" in output
    assert words in output
