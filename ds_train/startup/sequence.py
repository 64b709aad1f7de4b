"""The start-up sequence from a job to a trainer, which recipes, `ds_train.train` and `legacy.Trainer` all use."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

from ds_train import distributed
from ds_train.checkpoint.exports import require_writable_place
from ds_train.checkpoint.folder import RunFolder, has_ledger
from ds_train.engine import runtime
from ds_train.engine.engine import Engine
from ds_train.engine.optim.from_config import overridden_by_json
from ds_train.engine.optim.optimizers import Optimization
from ds_train.engine.optim.schedules import fitted_to_run
from ds_train.hooks.base import Hook
from ds_train.loop.blender import Blender
from ds_train.loop.rescoring import Rescorer
from ds_train.loop.trainer import Trainer
from ds_train.model.compiling import CompiledBlocks
from ds_train.model.graphs.model_graphs import ModelGraphs
from ds_train.model.passes import FOR_EVERY_MODEL, applied
from ds_train.model.precision import Precision
from ds_train.model.recompute import RECOMPUTE
from ds_train.monitoring import status
from ds_train.resume.contradictions import no_steps_left_error
from ds_train.resume.start import Start, check_resumable, find_start
from ds_train.resume.state import PendingWork
from ds_train.startup import checks
from ds_train.startup.auto_batch import with_batch_size_chosen
from ds_train.startup.graphs import capture_graphs, plan_graphs, stacks_to_replay
from ds_train.startup.hooks import make_hooks
from ds_train.startup.job import Job, PlannedJob, plan_batches
from ds_train.startup.optimizer_check import check_optimization
from ds_train.startup.overview import print_overview
from ds_train.startup.precision import choose_precision, confirm_precision
from ds_train.startup.probe import MemoryProbe
from ds_train.startup.process import give_large_blocks_back
from ds_train.startup.speed import as_the_run_began, passes_for_speed, why_bf16_is_slower
from ds_train.startup.unrecorded_start import require_same_start
from ds_train.utils import log as logs
from ds_train.utils.errors import UserError
from ds_train.utils.files import atomic_write
from ds_train.utils.log import announce, log
from ds_train.utils.patching import Patches


@contextmanager
def open_trainer(job: Job, caller_hooks: Sequence[Hook] = ()) -> Iterator[Trainer]:
    """Check the job, lock its output folder, resume it if possible, start the engine, and yield the trainer.

    Leaving the block closes the engine, unlocks the folder and removes the model passes. All ranks must call it.
    """
    train_conf = job.settings.train_conf
    with ExitStack() as cleanup:
        cleanup.callback(logs.write_to, None)

        # 1. Check the job and prepare its model. Nothing is written yet.
        hooks = make_hooks(job, caller_hooks)
        compiled, graphs = CompiledBlocks(), ModelGraphs()
        job, precision, optimization = _prepare(job, compiled, graphs, cleanup)

        # 2. Lock the output folder, and start the engine, from the folder's checkpoint if it has one.
        folder = _lock_output_folder(job, cleanup)
        with status.recording_startup_failure(folder.path):
            start = _resume(job, folder)
            engine = _start_engine(job, start, precision, optimization, graphs, cleanup)
        if train_conf.compile:
            compiled.start()

        trainer = Trainer(
            engine,
            folder,
            start.state,
            job.settings,
            job.loaders,
            hooks,
            job.decoder,
            job.assets,
            splits=job.splits_batches,
            compiled=compiled,
            graphs=graphs,
            library_weights=job.library_weights,
            provenance=job.provenance,
            record=job.record,
            rescorer=Rescorer(folder, train_conf, job.fingerprints, job.read_start),
            blender=_make_blender(job, folder),
            began=job.began,
        )

        # 3. Check that the command describes the folder's run, in the cases that need a running engine.
        with status.recording_startup_failure(folder.path):
            require_same_start(job, trainer, start.record)
            _require_same_optimizer_if_finished(job, trainer)
            _write_listings(job)
        yield trainer


def check_job(job: Job) -> tuple[PlannedJob, Precision]:
    """Run the checks of `open_trainer` without writing anything or starting the engine, for `ds-train check`.

    Return the planned job and the precision that a run would use.
    """
    with ExitStack() as cleanup:
        make_hooks(job)
        job, precision, optimization = _prepare(job, CompiledBlocks(), ModelGraphs(), cleanup)
        if job.settings.train_conf.resume is not False:
            check_resumable(job.identity)
        if job.origins and not isinstance(job.settings.train_conf.resume, str):  # that checkpoint is not read here
            job.origins.check(job.model)
        precision, _ = _run_memory_probe(job, precision, optimization)
        return job, precision


def _write_listings(job: Job) -> None:
    """Write the lists about the job's data into its output folder. All ranks must call it."""
    with distributed.together():
        for name, text in job.data.listings.items() if job.data and distributed.is_master() else ():
            with atomic_write(job.settings.output_dir / name) as temporary:
                temporary.write_text(text, encoding="utf-8")


def _prepare(
    job: Job, compiled: CompiledBlocks, graphs: ModelGraphs, cleanup: ExitStack
) -> tuple[PlannedJob, Precision, Optimization]:
    """Check the job, prepare its model, plan its batches and print the overview.

    Return the planned job, its precision and its final optimizer settings. Nothing is written to the output folder.
    """
    with distributed.together():
        if not has_ledger(job.settings.output_dir):
            require_writable_place(job.settings.output_dir, "Choose another output_dir.")
    checks.check_engine(job)
    job = as_the_run_began(job)
    if job.engine_config.stage == 3:
        give_large_blocks_back()
    with distributed.together():
        precision = choose_precision(job.settings.train_conf, job.engine_config, why_bf16_is_slower(job))
    if job.weights_may_differ:
        distributed.synchronize_params(job.model)
    _apply_passes(job, compiled, graphs, cleanup)
    if job.settings.dataset_conf.batch_size == "auto":
        announce("finding the batch size")
        job, precision = with_batch_size_chosen(job, precision)
    job = plan_batches(job)
    checks.check_data(job)
    with distributed.together():
        optimization = job.optimization
        if job.total_steps is not None:
            optimization = fitted_to_run(optimization, job.total_steps)
        optimization = overridden_by_json(optimization, job.engine_config, job.total_steps)
        forecast = check_optimization(job, optimization)
    print_overview(job, precision, forecast)
    return job, precision, optimization


def _resume(job: PlannedJob, folder: RunFolder) -> Start:
    """Load the checkpoint to resume from, if any, and return it with the state that the training loop starts in.

    Raise a UserError if a tensor is left random by mistake. A new run from trained weights starts with a validation.
    """
    train_conf = job.settings.train_conf
    start = find_start(folder, job.model, job.identity)
    state = start.state
    lacks_start = job.record and job.record.start.is_missing
    if lacks_start and train_conf.max_forgetting is not None and state.limit_reached(train_conf) is None:
        raise UserError("train_conf.max_forgetting needs the starting weights after training, and they are not found")
    state.auto_batch_size = job.auto_batch_size
    state.fast_by_default = job.fast_by_default
    _check_origins(job, start)
    if start.saved is None and job.origins and job.origins.starts_trained:
        state.due = PendingWork(validation=True)  # score the trained weights before the first step
    return start


def _start_engine(
    job: PlannedJob,
    start: Start,
    precision: Precision,
    optimization: Optimization,
    graphs: ModelGraphs,
    cleanup: ExitStack,
) -> Engine:
    """Return the engine, with any saved optimizer state restored. It is closed with `cleanup`.

    If there are steps left, the memory probe runs first, and any CUDA graphs are captured afterwards.
    """
    has_steps_left = start.state.has_steps_left(job.settings.train_conf)
    has_graphs = has_steps_left and job.settings.train_conf.cuda_graphs
    gradient_order: list[str] = []
    if has_steps_left:
        precision, gradient_order = _run_memory_probe(job, precision, optimization)
    if has_graphs:
        bytes_for_eager = runtime.peak_memory()  # read now, because DeepSpeed resets it
        plan_graphs(job, precision, graphs)
    announce("starting the engine")
    engine = Engine(job.model, job.engine_config, precision, optimization, start.saved, gradient_order)
    cleanup.callback(engine.close)
    if has_graphs:
        capture_graphs(graphs, job, bytes_for_eager)
    return engine


def _require_same_optimizer_if_finished(job: Job, trainer: Trainer) -> None:
    """Raise a UserError if the caller's optimizer or scheduler has new options, but the run has no steps left."""
    limit = trainer.state.limit_reached(job.settings.train_conf)
    with distributed.together():
        changes = trainer.engine.changed_optimizer_options
        if job.has_callers_optimizer and limit and changes and trainer.folder.ledger.resume:
            raise no_steps_left_error(trainer.folder.path, changes, limit)


def _make_blender(job: PlannedJob, folder: RunFolder) -> Blender | None:
    """Return the `Blender` that applies `max_forgetting` after training, or None if that is not set."""
    if job.read_start is None or job.settings.train_conf.max_forgetting is None:
        return None
    choices = "".join(job.decoding_choices(loader.corpus) for loader in job.loaders.validation.values())
    alike = job.decoder is not None and job.decoder.decodes_start_alike()
    conf = job.settings.train_conf
    return Blender(folder, conf, job.loaders, job.read_start, job.blend_metric, choices, decodes_start_alike=alike)


def _apply_passes(job: Job, compiled: CompiledBlocks, graphs: ModelGraphs, cleanup: ExitStack) -> None:
    """Apply the model passes (temporary changes such as fast layers and compiling), until `cleanup` closes.

    Later passes wrap earlier ones. The engine adds the outermost, for precision.
    """
    train_conf = job.settings.train_conf
    device = runtime.device()
    if names := cleanup.enter_context(applied(job.model, passes_for_speed(job), device)):
        log.info(f"fast: {'; '.join(dict.fromkeys(names))}")
    cleanup.enter_context(applied(job.model, [*FOR_EVERY_MODEL, *job.passes], device))
    if train_conf.cuda_graphs:
        with distributed.together():
            graphs.wrap(stacks_to_replay(job), cleanup.enter_context(Patches()))
    if train_conf.compile:
        cleanup.enter_context(applied(job.model, [compiled.model_pass], device))
    if train_conf.activation_checkpointing:
        cleanup.enter_context(applied(job.model, [RECOMPUTE], device))


def _lock_output_folder(job: Job, cleanup: ExitStack) -> RunFolder:
    """Lock the output folder until `cleanup` closes, and return it with rank 0's ledger.

    Raise a UserError if some rank cannot see the folder. All ranks must call it.
    """
    with distributed.together():
        folder = RunFolder(job.settings.output_dir)
        if distributed.is_master():
            cleanup.enter_context(folder.locked(for_training=True))
    folder.ledger = distributed.from_master(folder.ledger)
    checks.require_shared_disk(folder.path)
    return folder


def _check_origins(job: Job, start: Start) -> None:
    """Raise a UserError if a tensor is left random by mistake, once all weights are loaded. All ranks must call it."""
    if job.origins is None:
        return
    if start.saved is not None:
        job.origins.note_checkpoint(job.model, start.saved.weights, str(start.source))
    with distributed.together():
        job.origins.check(job.model)


def _run_memory_probe(job: PlannedJob, precision: Precision, optimization: Optimization) -> tuple[Precision, list[str]]:
    """Check that the largest batch fits in memory, and return the confirmed precision and rank 0's gradient order.

    The order is a list of parameter names. A model that cannot run on bf16 weights gets bf16 autocast here. Nothing is
    checked if the caller supplies the batches. All ranks must call it.
    """
    if job.loaders.training is None:
        return precision, []
    announce("checking that the largest batch fits")
    probe = MemoryProbe(job, optimization)
    precision = confirm_precision(precision, partial(probe.try_all, job.loaders.training.first_epoch_plans))
    for warning in max(distributed.all_gather_object(probe.warnings), key=len):
        log.warning(warning)
    return precision, distributed.from_master(probe.gradient_order)
