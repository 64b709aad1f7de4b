"""Sets up `train_conf.cuda_graphs`: refuses what cannot work, and learns the shapes of the run's batches."""

from itertools import product

import numpy as np
import torch

from ds_train import distributed
from ds_train.data.loaders import TrainingLoader
from ds_train.data.plan import StockPlanner
from ds_train.data.seeds import derive_seed, random_state_kept, seed_all
from ds_train.data.step_reader import StepReader
from ds_train.engine import runtime
from ds_train.model.dry_run import copy_batch, imitating_the_engine
from ds_train.model.graphs.model_graphs import ModelGraphs
from ds_train.model.graphs.stacks import BlockStack
from ds_train.model.memory import is_out_of_memory
from ds_train.model.precision import Precision
from ds_train.startup.job import Job, PlannedJob
from ds_train.utils.errors import UserError
from ds_train.utils.log import announce

_MOST_BATCHES_READ = 512
_MOST_EPOCHS_READ = 4


def stacks_to_replay(job: Job) -> list[BlockStack]:
    """Return the stacks of the job's model that graphs will replay. Raise a UserError if the job cannot have graphs."""
    conf = job.settings.train_conf
    obstacles = {
        "ZeRO stage 3, which moves the weights in every step. Use stage 2": job.engine_config.stage == 3,
        "train_conf.activation_checkpointing. Choose one of the two": conf.activation_checkpointing,
        "train_conf.compile. Choose one of the two": conf.compile,
    }
    for obstacle, is_there in obstacles.items():
        if is_there:
            raise UserError(f"train_conf.cuda_graphs does not work with {obstacle}.")
    if job.find_stacks is None:
        raise UserError("train_conf.cuda_graphs works only for FunASR's SANM models, trained from a recipe.")
    stacks = job.find_stacks(job.model)
    if runtime.device().type != "cuda":
        raise UserError(
            f"train_conf.cuda_graphs needs a CUDA GPU, and this run is on the {runtime.device().type.upper()}."
        )
    return stacks


def plan_graphs(job: PlannedJob, precision: Precision, graphs: ModelGraphs) -> None:
    """Choose the graphs' buckets, by running the model around its stacks on a sample of the batches.

    Only the model knows what its stacks are given, after the frontend, the tokenizer and its own prompts. The choice is
    the same at every start and on any number of ranks, since dropout's masks depend on it. The model and the random
    state stay unchanged. All ranks must call it.
    """
    assert job.loaders.training is not None
    announce("choosing shapes for the CUDA graphs")
    device = runtime.device()
    batches = _sample_of(job.loaders.training)
    reader = StepReader(job.loaders.training.corpus, job.settings.seed, training=True)
    with (
        graphs.planning(),
        distributed.together(),
        random_state_kept(device),
        imitating_the_engine(job.model, precision, device, stand_ins=False),
    ):
        for number in range(distributed.rank(), len(batches), distributed.world_size()):
            _run_forward(job, reader, batches[number], derive_seed("graphs", number))


def capture_graphs(graphs: ModelGraphs, job: Job, bytes_for_eager: int) -> None:
    """Capture the planned graphs, once the engine has put the weights in their final place. All ranks must call it."""
    announce("capturing the CUDA graphs")
    job.model.train()
    with random_state_kept(runtime.device()), torch.enable_grad():
        graphs.capture(runtime.device(), bytes_for_eager)


def _sample_of(loader: TrainingLoader) -> list[np.ndarray]:
    """Return the item ids of the batches of the first epochs, or of a fixed random sample if there are many."""
    plans = list(loader.first_epoch_plans)
    # One epoch of a small corpus shows too few of the shapes to come. A user's own sampler may keep state.
    if sum(map(len, plans)) < _MOST_BATCHES_READ and isinstance(loader.planner, StockPlanner):
        later = product(range(1, _MOST_EPOCHS_READ), range(loader.corpus.slices))
        plans += [loader.planner.plan_training(loader.corpus, epoch, data_slice) for epoch, data_slice in later]
    ends = np.cumsum([len(plan) for plan in plans])
    chosen = np.random.default_rng(0).choice(ends[-1], min(ends[-1], _MOST_BATCHES_READ), replace=False)
    owners = np.searchsorted(ends, chosen, side="right")
    batches = (plans[owner][position - ends[owner]] for owner, position in zip(owners, chosen, strict=True))
    return list({frozenset(ids.tolist()): ids for ids in batches}.values())


def _run_forward(job: Job, reader: StepReader, ids: np.ndarray, seed: int) -> None:
    """Read a batch and run the model's forward on it. A batch that cannot be read, or does not fit, is passed over."""
    batch = reader.read_batch(ids, seed, unreadable=[])
    if batch is None:
        return
    seed_all(seed, runtime.device())
    try:
        job.model(**copy_batch(batch.inputs, runtime.device()))
    except RuntimeError as error:
        if not is_out_of_memory(error, len(ids)):
            raise
