"""The user's programs behind stored_runs.tar.gz. They began the runs, and the tests start them again.

A checkpoint knows a hook by the name of its class, so these names must stay.
"""

import copy
import json
import os
import signal
from pathlib import Path

import torch

import ds_train
from tests.promises import regression, tones

TRAIN_SET = regression.items(16)
VALID_SET = regression.items(4, offset=-2.0)
STEPS_PER_EPOCH = 4
LIBRARY_STOP = 10
RECIPE_STOP = 6


class Remembering(ds_train.Hook):
    """Keeps its state in a dict, and notes what it had as training began."""

    def __init__(self, **state):
        self.state = state
        self.state_at_start = None

    def before_train(self, run):
        self.state_at_start = copy.deepcopy(self.state)

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = copy.deepcopy(state)


class Diary(Remembering):
    """Runs on rank 0. Its state holds every kind of JSON value."""

    def __init__(self, stat):
        super().__init__(values=[])
        self.stat = stat

    def after_step(self, run, report):
        self.state["values"].append(report.stats[self.stat])
        self.state["last"] = {"step": run.progress.step, "applied": report.applied, "note": "第一", "nothing": None}


class ItemsSeen(Remembering):
    """Its state differs between the ranks: the numbers of the items in each of this rank's batches."""

    every_rank = True

    def __init__(self):
        super().__init__(batches=[])

    def after_step(self, run, report):
        self.state["batches"].append(run.model.last_numbers)


class FirstWeights(ds_train.Hook):
    """The weights that the first step of this process computed with."""

    every_rank = True

    def __init__(self):
        self.weights = {}

    def after_step(self, run, report):
        for prefix, layer in run.model.named_children():
            for name, tensor in layer.last_used.items():
                self.weights.setdefault(f"{prefix}.{name}", tensor)


class Stop(ds_train.Hook):
    """Signals its own process as a step begins."""

    every_rank = True

    def __init__(self, step, name):
        self.step = step
        self.number = getattr(signal, name)

    def before_step(self, run):
        if run.progress.step + 1 == self.step:
            os.kill(os.getpid(), self.number)


def train_regression(stage, *more_hooks):
    """Validation gets worse with every epoch, so the first is the best, and the fourth ends the run."""
    model = regression.Model()
    hooks = {"losses": Diary("loss"), "numbers": Diary("mean_number"), "items": ItemsSeen()}
    first = FirstWeights()
    try:
        result = ds_train.train(
            model,
            TRAIN_SET,
            VALID_SET,
            output_dir=f"stage{stage}",
            optimizer=regression.ADAM,
            scheduler=regression.DECAY,
            batch_size=2,
            seed=5,
            deepspeed_config=f"zero{stage}",
            hooks=[*hooks.values(), first, *more_hooks],
            max_epoch=10,
            early_stopping_patience=3,
            keep_nbest_models=2,
            avg_nbest_model=2,
            effective_save_name_excludes=["frozen"],
            log_interval=1,
            tensorboard_all_ranks=True,
        )
    except SystemExit:
        result = None
    return {
        "result": result,
        "first_weights": first.weights,
        "last_weights": regression.weights_of(model),
        "first_states": {name: hook.state_at_start for name, hook in hooks.items()},
        "last_states": {name: hook.state for name, hook in hooks.items()},
    }


class Snapshots(Remembering):
    """For a recipe. Writes the weights and its own state to the current folder, as training begins and ends."""

    def __init__(self):
        super().__init__(losses=[])

    def before_train(self, run):
        self._write(run, "first.pt")

    def after_step(self, run, report):
        self.state["losses"].append(report.stats["loss"])

    def after_train(self, run, result):
        self._write(run, "last.pt")

    def _write(self, run, name):
        torch.save({"weights": regression.weights_of(run.model), "state": self.state}, name)


class Batches(ds_train.Hook):
    """For a recipe. Writes the transcripts of each training batch to batches.json."""

    def before_train(self, run):
        self.batches = []
        run.model.register_forward_pre_hook(self._note, with_kwargs=True)

    def _note(self, model, args, inputs):
        if model.training:
            labels = inputs["text"].tolist()
            self.batches.append(["".join(tones.TOKENS[label] for label in row if label >= 0) for row in labels])

    def after_train(self, run, result):
        Path("batches.json").write_text(json.dumps(self.batches))


def recipe_command(*more_hooks, output="recipe"):
    """Each hook is a class of this module, with its arguments in Hydra's syntax."""
    hooks = ",".join(f"{{_target_:{__name__}.{hook}}}" for hook in ["Snapshots", *more_hooks])
    return (*tones.RECIPE, f"++output_dir={output}", "++init_param=initial.pt", f"++train_conf.hooks=[{hooks}]")
