"""`ds_train.train` and its hooks, as docs/library.md describes them."""

import copy
import os
import signal
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from statistics import mean

import pytest
import torch
from torch.utils.data import default_collate

import ds_train
from tests.promises import regression
from tests.promises.outputs import assert_close, assert_identical, csv_rows, curve, mean_of, metrics, weights_in
from tests.promises.regression import DECAY, SGD, PlainLoop, in_groups, items, loss_of, weights_of
from tests.support.processes import run

approx = partial(pytest.approx, abs=1e-5)

# On two ranks, with batches of two, an epoch has three steps. In the last, rank 1's batch has one item.
TRAIN_SET = items(11)
VALID_SETS = {"near": items(5), "far": items(3, offset=-2.0)}
STEPS = in_groups(TRAIN_SET, 4) * 2


class Recorder(ds_train.Hook):
    """Notes each event with the step that the run had reached, and keeps the reports."""

    every_rank = True

    def __init__(self):
        self.events = []
        self.reports = defaultdict(list)
        self.progress = {}

    def _note(self, event, run, report=None):
        self.events.append((event, run.progress.step))
        self.reports[event].append(report)

    def before_train(self, run):
        self._note("before_train", run)
        self.run = {
            "is_a_run": isinstance(run, ds_train.Run),
            "model": type(run.model),
            "output_dir": run.output_dir,
            "max_epoch": run.max_epoch,
            "data_slices": run.data_slices,
        }

    def after_train(self, run, result):
        self._note("after_train", run, result)

    def before_epoch(self, run):
        self._note("before_epoch", run)

    def after_epoch(self, run, report):
        self._note("after_epoch", run, report)

    def before_step(self, run):
        self._note("before_step", run)

    def after_step(self, run, report):
        self._note("after_step", run, report)
        self.progress[run.progress.step] = copy.copy(run.progress)
        self.is_sharded = hasattr(run.model.head.weight, "ds_id")  # DeepSpeed's mark of stage 3

    def before_validation(self, run):
        self._note("before_validation", run)

    def after_validation(self, run, report):
        self._note("after_validation", run, report)

    def before_save(self, run):
        self._note("before_save", run)

    def after_save(self, run, report):
        self._note("after_save", run, report)
        assert report.shards.is_dir()

    def close(self):
        self.events.append(("close", None))

    def steps_of(self, wanted):
        return [step for event, step in self.events if event == wanted]


class Signature(ds_train.Hook):
    """Adds its name to a shared list as training begins."""

    def __init__(self, name, names, **attributes):
        self.name = name
        self.names = names
        vars(self).update(attributes)

    def before_train(self, run):
        self.names.append(self.name)


def collate_pairs(pairs):
    return default_collate([item for _, item in pairs])


@dataclass
class Rank:
    """What one rank of the program below saw."""

    result: object
    weights: dict
    recorder: Recorder
    every_other_step: Recorder
    signatures: list


def train_with_every_argument(output):
    model = regression.Model()
    recorder = Recorder()
    every_other_step = Recorder()
    every_other_step.interval = 2
    names = []
    signatures = [Signature("51", names, priority=51), Signature("default", names), Signature("49", names, priority=49)]
    result = ds_train.train(
        model=model,
        train_set=list(enumerate(TRAIN_SET)),
        valid_set={name: list(enumerate(data)) for name, data in VALID_SETS.items()},
        output_dir=output,
        optimizer=SGD,
        scheduler=DECAY,
        batch_size=2,
        batch_type="example",
        collate_fn=collate_pairs,
        shuffle=False,
        num_workers=1,
        seed=1,
        deepspeed_config="zero3",
        hooks=[recorder, every_other_step, *signatures],
        max_epoch=2,
        grad_clip=0.5,
        avg_nbest_model=2,
        log_interval=2,
        tensorboard_all_ranks=True,
    )
    return Rank(result, weights_of(model), recorder, every_other_step, names)


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    return tmp_path_factory.mktemp("train")


@pytest.fixture(scope="module")
def ranks(output):
    return run(train_with_every_argument, output, ranks=2).ok().values


@pytest.fixture(scope="module")
def recorder(ranks):
    return ranks[0].recorder


@pytest.fixture(scope="module")
def plain():
    return PlainLoop(STEPS, SGD, DECAY, clip=0.5)


def test_the_model_ends_with_the_weights_of_a_plain_loop_on_every_rank(ranks, plain):
    for rank in ranks:
        assert rank.recorder.is_sharded
        assert_close(rank.weights, plain.weights[6])


def test_the_result_names_the_file_to_use_and_its_scores(ranks, output, plain):
    result = ranks[0].result
    candidates = [plain.weights[3], plain.weights[6], mean_of(plain.weights[3], plain.weights[6])]
    best = min(candidates, key=lambda weights: loss_of(weights, VALID_SETS["near"]))
    assert isinstance(result, ds_train.RunResult)
    assert result.output_dir == output
    assert result.steps == 6
    assert result.signal is None
    assert_close(weights_in(result.weights), best)
    for name, data in VALID_SETS.items():
        assert result.scores[name]["loss"] == approx(loss_of(best, data))
    assert ranks[0].recorder.reports["after_train"] == [result]


def test_each_event_comes_at_its_step(recorder):
    assert recorder.events[0] == ("before_train", 0)
    assert recorder.steps_of("before_epoch") == [0, 3]
    assert recorder.steps_of("before_step") == [0, 1, 2, 3, 4, 5]
    assert recorder.steps_of("after_step") == [1, 2, 3, 4, 5, 6]
    assert recorder.steps_of("before_validation") == [3, 6]
    assert recorder.steps_of("after_validation") == [3, 3, 6, 6]
    assert recorder.steps_of("after_epoch") == [3, 6]
    assert recorder.steps_of("before_save") == [3, 6]
    assert recorder.events[-2:] == [("after_train", 6), ("close", None)]


def test_interval_thins_the_step_events_alone(ranks):
    thinned = ranks[0].every_other_step
    assert thinned.steps_of("before_step") == [1, 3, 5]
    assert thinned.steps_of("after_step") == [2, 4, 6]
    assert thinned.steps_of("after_epoch") == [3, 6]


def test_hooks_run_by_priority_and_on_rank_0_alone(ranks):
    assert ranks[0].signatures == ["49", "default", "51"]
    assert ranks[1].signatures == []


def test_the_run_and_its_progress(recorder, output):
    assert recorder.run["is_a_run"]
    assert recorder.run["model"] is regression.Model
    assert recorder.run["output_dir"] == output
    assert recorder.run["max_epoch"] == 2
    assert recorder.run["data_slices"] == 1
    progress = recorder.progress[5]
    assert progress.step == 5
    assert progress.epoch == 1
    assert progress.epoch_number == 2
    assert progress.data_slice == 0
    assert progress.step_in_epoch == 2
    assert progress.batches_done == 4


def test_step_reports(recorder, plain):
    reports = recorder.reports["after_step"]
    for step, report in enumerate(reports, start=1):
        assert isinstance(report, ds_train.StepReport)
        assert report.stats["loss"] == approx(plain.loss[step])
        assert report.stats["one"] == approx(1)
        assert report.lr == approx(0.1 * 0.9 ** (step - 1))
        assert report.grad_norm == approx(plain.grad_norm[step])
        assert report.loss_scale == 1
        assert report.applied
        assert report.audio_seconds == 0
        assert report.slice_batches == 6
        for phase in ("data_load", "forward_time", "backward_time", "optim_time"):
            assert 0 <= report.seconds[phase] <= report.seconds["total_time"]
    assert [report.utterances for report in reports] == [4, 4, 3, 4, 4, 3]
    assert [report.is_logged for report in reports] == [False, True, True, False, True, True]


def test_stats_are_of_all_ranks_of_one_rank_and_of_the_slice(ranks):
    first, second = (rank.recorder.reports["after_step"][2] for rank in ranks)
    assert first.stats["mean_number"] == approx(mean([8, 9, 10]))
    assert first.rank_stats["mean_number"] == approx(mean([8, 9]))
    assert second.rank_stats["mean_number"] == approx(10)
    assert first.slice_stats["mean_number"] == approx(mean(range(11)))


def test_validation_reports(recorder, plain):
    last_reports = recorder.reports["after_validation"][-2:]
    for report, (name, data) in zip(last_reports, VALID_SETS.items(), strict=True):
        assert isinstance(report, ds_train.ValidationReport)
        assert report.set_name == name
        assert report.stats["loss"] == approx(loss_of(plain.weights[6], data))
        assert report.utterances == len(data)
        assert list(report.examples) == []


def test_epoch_reports(recorder, plain):
    report = recorder.reports["after_epoch"][0]
    assert isinstance(report, ds_train.EpochReport)
    assert report.train["loss"] == approx((4 * plain.loss[1] + 4 * plain.loss[2] + 3 * plain.loss[3]) / 11)
    assert report.validation["far"]["loss"] == approx(loss_of(plain.weights[3], VALID_SETS["far"]))


def test_save_reports(recorder, plain):
    reports = recorder.reports["after_save"]
    assert [report.step for report in reports] == [3, 6]
    for report in reports:
        assert isinstance(report, ds_train.SaveReport)
        assert_close(weights_in(report.weights), plain.weights[report.step])
        assert any(report.shards.iterdir())
        assert report.is_best
        assert report.pause_seconds >= 0


@pytest.mark.usefixtures("ranks")
def test_the_built_in_hooks_write_their_files(output, plain):
    logged = {step: plain.loss[step] for step in (2, 3, 5, 6)}
    assert {row["step"]: row["loss"] for row in metrics(output, "train")} == approx(logged)
    assert dict(curve(output / "tensorboard", "loss/train")) == approx(logged)
    assert dict(curve(output / "tensorboard/rank1", "rank1_loss/train")).keys() == logged.keys()
    assert [row["epoch"] for row in csv_rows(output / "metrics.csv")] == ["1", "2"]
    assert (output / "train.log").read_text(encoding="utf-8")


def train(*data, model=regression.Model, hooks=(), **options):
    """Trains in the current folder, which is a new one unless the test names it. Returns the weights and the events."""
    model = model()
    recorder = Recorder()
    options = {"output_dir": "out", "max_epoch": 1} | options
    ds_train.train(model, *data, hooks=[recorder, *hooks], **options)
    return weights_of(model), recorder


def test_the_defaults_are_batches_of_32_and_adam_at_a_constant_rate():
    data = items(70)
    weights, _ = run(train, data, shuffle=False).value
    assert_close(weights, PlainLoop(in_groups(data, 32), partial(torch.optim.Adam, lr=1e-3)).weights[3])


def test_the_data_is_shuffled_by_the_seed_which_is_0_by_default():
    def order(**options):
        _, recorder = run(train, items(8), batch_size=1, **options).value
        return [round(report.stats["mean_number"]) for report in recorder.reports["after_step"]]

    by_default = order()
    assert by_default != sorted(by_default)
    assert by_default == order(seed=0)
    assert by_default != order(seed=1)


class WithLengths(list):
    lengths = (10, 10, 10, 10, 20, 20, 40)


def test_batch_type_length_fills_a_budget_from_the_datasets_lengths():
    _, recorder = run(train, WithLengths(items(7)), batch_type="length", batch_size=40).value
    assert sorted(report.utterances for report in recorder.reports["after_step"]) == [1, 2, 4]


def test_a_stat_named_acc_ranks_the_checkpoints(tmp_path):
    _, recorder = run(train, items(4), items(4), model=regression.ModelWithAcc, output_dir=tmp_path, max_epoch=2).value
    assert [report.is_best for report in recorder.reports["after_save"]] == [True, False]
    assert_identical(weights_in(tmp_path / "model.pt.best"), weights_in(tmp_path / "model.pt.ep1"))


def test_accumulated_batches_count_alike_with_equal_loss_weighting():
    data = items(3)
    options = {"batch_size": 2, "accum_grad": 2, "loss_weighting": "equal", "shuffle": False, "optimizer": SGD}
    weights, _ = run(train, data, **options).value
    last_item_twice = [*data, data[-1]]
    assert_close(weights, PlainLoop([last_item_twice], SGD).weights[1])


@pytest.mark.parametrize(
    ("options", "is_sharded"),
    [
        *(({"deepspeed_config": name}, False) for name in ("zero0", "zero1", "zero2", "zero2_offload")),
        ({"deepspeed_config": "zero3_offload"}, True),
        ({"use_fsdp": True}, True),
        ({"fast": True, "find_unused_parameters": True}, False),
    ],
    ids=str,
)
def test_shipped_configurations_and_funasrs_switches_train_as_a_plain_loop(options, is_sharded):
    data = items(4)
    weights, recorder = run(train, data, batch_size=1, shuffle=False, optimizer=SGD, ranks=2, **options).value
    tolerance = 0.02 if "fast" in options else 1e-6  # `fast` may change the rounding
    assert_close(weights, PlainLoop(in_groups(data, 2), SGD).weights[2], tolerance)
    assert recorder.is_sharded == is_sharded


def test_use_bf16_rounds_the_loss_a_little():
    _, recorder = run(train, items(4), use_bf16=True).value
    exact = PlainLoop([items(4)], SGD).loss[1]
    assert 1e-6 < abs(recorder.reports["after_step"][0].stats["loss"] - exact) < 0.05 * exact


def test_profile_writes_a_trace(tmp_path):
    run(train, items(30), batch_size=1, output_dir=tmp_path, profile=True).ok()
    assert any((tmp_path / "profile").iterdir())


class SignalAtStep2(ds_train.Hook):
    def __init__(self):
        self.steps = 0

    def before_step(self, run):
        self.steps += 1
        if self.steps == 2:
            os.kill(os.getpid(), signal.SIGTERM)

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


def test_a_signal_exits_after_a_save_from_which_the_run_and_its_hook_carry_on(tmp_path):
    data = items(8)
    options = {"output_dir": str(tmp_path), "batch_size": 2, "shuffle": False, "optimizer": SGD}
    assert run(train, data, hooks=[SignalAtStep2()], **options).statuses == [143]
    # A hook that had lost its count would send the signal again.
    weights, recorder = run(train, data, hooks=[SignalAtStep2()], **options).value
    assert recorder.steps_of("after_step") == [3, 4]
    assert_close(weights, PlainLoop(in_groups(data, 2), SGD).weights[4])


def misspell_a_setting():
    with pytest.raises(ds_train.UserError, match="max_epochs"):
        train(items(2), max_epochs=1)


def test_a_mistake_raises_user_error_which_is_a_run_error():
    assert issubclass(ds_train.UserError, ds_train.RunError)
    run(misspell_a_setting).ok()


class Failing(Recorder):
    def after_step(self, run, report):
        raise ZeroDivisionError


def fail_in_a_hook():
    hook = Failing()
    with pytest.raises(ZeroDivisionError):
        train(items(2), hooks=[hook])
    return hook.events


def test_close_is_called_after_an_error():
    assert run(fail_in_a_hook).value[-1] == ("close", None)
