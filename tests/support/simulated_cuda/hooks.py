"""For a run on the simulated device: `++train_conf.hooks=[{_target_:tests.support.simulated_cuda.hooks.Count}]`."""

import json

import torch

import ds_train
from tests.support.simulated_cuda import counting


class Count(ds_train.Hook):
    """Each rank writes device{rank}.json: one step's launches, syncs and collectives, and the run's peak of memory."""

    every_rank = True

    def __init__(self, step=3):
        self.step = step
        self.events = {}

    def before_step(self, run):
        if run.progress.step + 1 == self.step:
            counting.start()

    def after_step(self, run, report):
        if run.progress.step == self.step:
            self.events = counting.stop()

    def after_train(self, run, result):
        figures = counting.summary(self.events)
        figures["peak_bytes"] = torch.cuda.max_memory_allocated()
        path = run.output_dir / f"device{ds_train.distributed.rank()}.json"
        path.write_text(json.dumps(figures))
