"""A migration: refuses another base model for the run of an earlier release, which did not hash its weights.

It is not in `resume/migration.py` because it needs a running engine.
"""

import math
from pathlib import Path

from ds_train import distributed
from ds_train.checkpoint.ledger import SettingsRecord, first_set
from ds_train.loop.trainer import Trainer
from ds_train.resume.contradictions import another_run_error
from ds_train.startup.job import PlannedJob
from ds_train.utils.log import log

_SAME_LOSS = 0.02  # another precision or number of ranks changes a loss by less than this fraction
_SAME_SMALL_LOSS = 0.005  # or by less than this much


def require_same_start(job: PlannedJob, trainer: Trainer, stored: SettingsRecord | None) -> None:
    """Raise a UserError if a run that an earlier release began is resumed with other starting weights.

    They are compared by their validation loss if possible, and otherwise by name. `stored` holds the run's settings.
    All ranks must call it.
    """
    ledger = trainer.folder.ledger
    if ledger.settings or stored is None or not (job.record and job.record.start.fingerprint):
        return
    given = job.record.start.name
    then = _comparable_start_loss(job, trainer, stored)
    with distributed.together():
        if then is None and not _has_the_stored_name(job, trainer, given):
            base = ledger.provenance.base if ledger.provenance else None
            change = f"it started from {base or 'random weights'}, and {given} has another name"
            if base:
                change += " (if you only renamed it, give it the old name again)"
            raise another_run_error(trainer.folder.path, [change])
    if then is None:
        return

    log.info("checking that the starting weights are those that the run began with")
    now = _loss_of_the_start(job, trainer)
    with distributed.together():
        if not math.isclose(then, now, rel_tol=_SAME_LOSS, abs_tol=_SAME_SMALL_LOSS):
            change = f"its starting weights had a loss of {then:.4f}, and those of {given} have {now:.4f}"
            raise another_run_error(trainer.folder.path, [change])


def _comparable_start_loss(job: PlannedJob, trainer: Trainer, stored: SettingsRecord) -> float | None:
    """Return the stored validation loss of the starting weights, or None if there is none that can be compared."""
    assert job.record is not None
    ledger = trainer.folder.ledger
    for name in {*stored.values, *job.record.values}:
        if name.startswith(("model_conf.", "seed")) and stored.values.get(name) != job.record.values.get(name):
            return None
    if not job.loaders.validation:
        return None
    is_same_set = ledger.scored_on == job.fingerprints.validation
    return first_set(ledger.start_scores if is_same_set else trainer.state.start_scores).get("loss")


def _has_the_stored_name(job: PlannedJob, trainer: Trainer, given: str) -> bool:
    """Return whether the base model's name, ignoring its folder, is the ledger's. Return True if one is unknown."""
    then = trainer.folder.ledger.provenance
    if then is None or job.provenance is None or job.provenance.base is None:
        return True
    names = {Path(job.provenance.base).name, *Path(given).expanduser().resolve().parts[-2:]}
    return then.base is not None and Path(then.base).name in names


def _loss_of_the_start(job: PlannedJob, trainer: Trainer) -> float:
    """Return the validation loss of the starting weights, and then restore the resumed ones. All ranks must call it."""
    assert job.read_start is not None
    engine = trainer.engine
    with distributed.together():
        start = job.read_start()
    resumed = engine.gather_weights(on_every_rank=True)
    engine.load_for_validation(start)
    loss = trainer.validator.loss_on_first_set()
    engine.load_for_validation(resumed)
    return loss
