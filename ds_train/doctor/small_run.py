"""Trains the doctor's small model for a few steps with the real trainer."""

from contextlib import closing
from itertools import islice
from operator import itemgetter
from pathlib import Path
from typing import Any

from ds_train.checkpoint.weights import Weights
from ds_train.config.engine_config import load_engine_config
from ds_train.config.parsing import parse_settings
from ds_train.data.corpus import Corpus
from ds_train.data.plan import StockPlanner
from ds_train.data.torch_dataset import TorchDataset
from ds_train.doctor.small_model import Batch, SmallModel, make_optimizer
from ds_train.engine.optim.optimizers import Optimization
from ds_train.startup.job import Data, Job, plan_batches
from ds_train.startup.sequence import open_trainer
from ds_train.utils.signals import exiting_on_a_signal

ACCUM_GRAD = 2
STEPS = 2


def make_job(model: SmallModel, batches: list[Batch], zero_json: Path, output_dir: Path) -> Job:
    """Return a `Job` that trains the doctor's small model on these batches, in order, with this DeepSpeed JSON."""
    recipe: dict[str, Any] = {
        "output_dir": output_dir,
        "train_conf": {"max_epoch": 1, "accum_grad": ACCUM_GRAD, "grad_clip": 0},  # clipping would hide a wrong scale
        "dataset_conf": {"batch_type": "example", "batch_size": 1, "shuffle": False, "num_workers": 0},
    }
    settings = parse_settings(recipe)
    corpus = Corpus([TorchDataset("train", batches, itemgetter(0))])  # each item is a whole batch
    return Job(
        model=model,
        settings=settings,
        engine_config=load_engine_config(settings, str(zero_json)),
        optimization=Optimization(make_optimizer, None),
        data=Data(corpus, {}, StockPlanner(settings.dataset_conf, settings.seed)),
    )


def take_steps(job: Job, *, save: bool) -> Weights:
    """Resume if there is a checkpoint, take `STEPS` steps, save if asked, and return this rank's view of the weights.

    The job needs more batches than the steps use, because the end of an epoch always saves. All ranks must call it.
    """
    loader = plan_batches(job).loaders.training
    assert loader is not None
    # Exit at once on a signal. The trainer would save a checkpoint first, which a self-test does not need.
    with open_trainer(job) as trainer, trainer.running(), exiting_on_a_signal():
        steps = loader.steps(max_epoch=1, batches_done=trainer.state.progress.batches_done)
        with closing(steps):
            trainer.train(islice(steps, STEPS))
        if save:
            trainer.save(scores={})
            trainer.saver.wait()
        return trainer.last_weights()
