"""A signal is heard within one batch in every phase, and the same command then ends as the uninterrupted run does."""

import os
import signal
import time
from collections import Counter

import pytest

import ds_train
from ds_train import legacy
from tests.support import toy
from tests.support.marks import matrix
from tests.support.processes import cli, command_line, run
from tests.support.runs import assert_close, json_lines, ledger, metrics, recipe, scalars, write_lines

BATCHES = 5  # in the training set, and in each of the two validation sets
# For each phase: a function that runs once for each of its batches or files, and how much passes before the call
# that sends the signal, as whole validation sets and then single calls.
# The run validates both sets at its start, after each of two epochs, and for the average.
PHASES = {
    "building the model": ("ds_train.backends.funasr.backend.build_parts", 0, 0),
    "checking that the largest batch fits": ("ds_train.startup.probe.try_batch", 0, 0),
    "starting the engine": ("deepspeed.initialize", 0, 0),
    "the first validation": ("validation", 0, 0),
    "training": ("ds_train.loop.trainer.run_step", 0, 1),
    "validation": ("validation", 2, 0),
    "validation of the second set": ("validation", 3, 0),
    "decoding": ("ds_train.backends.funasr.transcriber.FunasrTranscriber.transcribe", 2, 0),
    "saving": ("ds_train.engine.engine.write_shards", 0, 0),
    "the last validation": ("validation", 4, 0),
    "averaging": ("ds_train.checkpoint.averaging.load_weights", 0, 3),
    "scoring the average": ("validation", 6, 0),
}
START_UP = ("building the model", "checking that the largest batch fits", "starting the engine")


def signalled_in(phase, *arguments):
    """Run the command, with a signal in that phase. Each later call of the phase's function prints a mark.

    The last rank signals itself. In start-up all ranks do, as a launcher would.
    """
    from pkgutil import resolve_name

    target, sets_before, calls_before = PHASES[phase]
    counts_forwards = target == "validation"
    if counts_forwards:
        target = "ds_train.loop.batch_runner.BatchRunner.forward"
    owner_name, _, name = target.rpartition(".")
    owner = resolve_name(owner_name)
    original = getattr(owner, name)
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    is_last_rank = int(os.environ.get("RANK", 0)) == ranks - 1
    signals = is_last_rank or phase in (*START_UP, "averaging")  # only rank 0 averages
    calls_per_set = BATCHES // ranks  # on the last rank
    if "zero3" in str(arguments) and counts_forwards:
        calls_per_set += 1  # a dummy batch
    nth = sets_before * calls_per_set + calls_before + 1
    calls = 0

    def counted(*args, **kwargs):
        nonlocal calls
        if not (counts_forwards and args[0].engine.model.training):
            calls += 1
            if signals and calls == nth:
                os.kill(os.getpid(), signal.SIGTERM)
                time.sleep(0.2)
            elif signals and calls > nth:
                print("WENT ON")
        return original(*args, **kwargs)

    setattr(owner, name, counted)
    command_line(*arguments)


@pytest.fixture(scope="module")
def command(tmp_path_factory, corpus):
    """Return a function that gives the arguments of a run, for an output folder and a ZeRO stage."""
    start = tmp_path_factory.mktemp("start")
    few = write_lines(tmp_path_factory.mktemp("few") / "few.jsonl", json_lines(corpus / "val.jsonl")[:BATCHES])
    small = ("++encoder_conf.num_blocks=1", "++decoder_conf.num_blocks=1", "++dataset_conf.batch_size=1")
    cli(*recipe(corpus, start, *small, "++train_conf.max_epoch=1", name="paraformer", train=few, val=few)).ok()
    options = (
        f"++init_param={start}/model.pt",
        f"++valid_data_set_list={{a:{few},b:{few}}}",
        "++train_conf.decode=true",
        "++train_conf.decode_batch_size=1",
    )

    def arguments(output, stage):
        stage = f"--deepspeed_config=zero{stage}"
        return recipe(corpus, output, *small, *options, stage, name="paraformer", train=few)

    return arguments


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory, command):
    folders = {}

    def of(ranks, stage):
        if (ranks, stage) not in folders:
            folders[ranks, stage] = tmp_path_factory.mktemp("whole")
            cli(*command(folders[ranks, stage], stage), ranks=ranks).ok()
        return folders[ranks, stage]

    return of


def timeless(output):
    return [{key: x for key, x in row.items() if "second" not in key} for row in json_lines(output / "metrics.jsonl")]


QUICK = ("averaging",)
CASES = [
    *(pytest.param(phase, 1, 0) if phase in QUICK else matrix(phase, 1, 0) for phase in PHASES),
    *(pytest.param(phase, 2, 2) if phase == "decoding" else matrix(phase, 2, 2) for phase in PHASES),
    *(matrix(phase, 2, 3) for phase in ("the first validation", "validation", "scoring the average")),
]


@pytest.mark.parametrize(("phase", "ranks", "stage"), CASES)
def test_a_signal_in_each_phase(tmp_path, command, uninterrupted, phase, ranks, stage):
    whole = uninterrupted(ranks, stage)
    stopped = run(signalled_in, phase, *command(tmp_path, stage), ranks=ranks)
    assert stopped.statuses == [143] * ranks, stopped.output
    assert "Traceback" not in stopped.output
    assert stopped.output.count("WENT ON") <= (phase == "saving"), "one more step may be taken, and saved"
    assert not list(tmp_path.glob(".staging*"))

    steps_per_epoch = metrics(whole, "train")[-1]["step"] // 2
    if phase in ("validation", "validation of the second set", "decoding"):
        assert ledger(tmp_path)["resume"][0]["step"] == steps_per_epoch
    if phase in ("the last validation", "averaging", "scoring the average"):
        assert ledger(tmp_path)["resume"][0]["step"] == 2 * steps_per_epoch
        assert ledger(tmp_path)["average"] is None

    cli(*command(tmp_path, stage), ranks=ranks).ok()
    for name in ("model.pt", "model.pt.best", "model.pt.avg2"):
        assert_close(tmp_path / name, whole / name)
    for key in ("checkpoints", "average", "start_scores"):
        assert ledger(tmp_path)[key] == ledger(whole)[key]
    assert timeless(tmp_path) == timeless(whole)
    assert (tmp_path / "metrics.csv").read_text() == (whole / "metrics.csv").read_text()
    assert Counter(scalars(tmp_path / "tensorboard")) == Counter(scalars(whole / "tensorboard"))


def waiting_for_a_rank_that_never_comes(*arguments):
    if os.fork() == 0:
        time.sleep(2)
        os.kill(os.getppid(), signal.SIGUSR1)
        os._exit(0)
    command_line(*arguments)


@pytest.mark.matrix
def test_a_signal_is_heard_while_the_ranks_look_for_each_other(tmp_path, corpus):
    env = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_PORT": str(ds_train.distributed.free_port())}
    assert run(waiting_for_a_rank_that_never_comes, *recipe(corpus, tmp_path), env=env).statuses == [143]


class SignalsAtTheEnd(ds_train.Hook):
    def after_train(self, run, result):
        os.kill(os.getpid(), signal.SIGTERM)


def test_a_signal_after_the_last_work_still_ends_the_script(tmp_path):
    assert run(toy.train, tmp_path, toy.batches(2), hooks=[SignalsAtTheEnd()]).statuses == [143]
    assert "already finished" in run(toy.train, tmp_path, toy.batches(2)).ok().output


class ValidatesOtherWeights(ds_train.Hook):
    """As a hook does that keeps a moving average."""

    def __init__(self, signals):
        self.signals = signals

    def before_validation(self, run):
        self.own = run.model.head.weight.detach().clone()
        run.model.head.weight.data.zero_()
        if self.signals:
            os.kill(os.getpid(), signal.SIGTERM)

    def after_validation(self, run, report):
        run.model.head.weight.data.copy_(self.own)


def test_weights_that_a_hook_has_swapped_in_for_validation_are_not_saved(tmp_path):
    data = toy.batches(3)
    assert run(toy.train, tmp_path, data, data, max_epoch=2, hooks=[ValidatesOtherWeights(True)]).statuses == [143]
    final, _ = run(toy.train, tmp_path, data, data, max_epoch=2, hooks=[ValidatesOtherWeights(False)]).value
    assert_close(final, toy.plain_loop(data, per_step=1, epochs=2)[0], 1e-6)


class SignalsInValidation(toy.Toy):
    def forward(self, **batch):
        if not self.training:
            print("validating")
            os.kill(os.getpid(), signal.SIGTERM)
        return super().forward(**batch)


def legacy_epoch(output):
    model = SignalsInValidation()
    optimizer = toy.SGD(model.parameters())
    trainer = legacy.Trainer(output_dir=output)
    trainer.train_epoch(model, optimizer, dataloader_train=toy.batches(3))
    trainer.validate_epoch(model, toy.batches(5))


def test_the_legacy_trainer_saves_and_exits_within_a_validation(tmp_path):
    finished = run(legacy_epoch, tmp_path)
    assert finished.statuses == [143]
    assert finished.output.count("validating") == 1
    assert ledger(tmp_path)["resume"][0]["step"] == 3
