"""Reads what a release without a record of settings has stored as if this release had stored it."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from ds_train.checkpoint.folder import RunFolder
from ds_train.checkpoint.ledger import Ledger, SettingsRecord, first_set
from ds_train.config.parsing import parse_settings
from ds_train.config.recipe import Recipe
from ds_train.config.setting_classes import listed_name
from ds_train.config.settings import Settings
from ds_train.metrics.stats import CER
from ds_train.resume.record import as_texts, values_in_effect
from ds_train.resume.state import Fingerprints
from ds_train.utils import log as logs
from ds_train.utils.errors import UserError

# config.yaml does not say which values these had.
_NOT_IN_THE_STORED_RECIPE = ("dataset_conf.noise", "dataset_conf.reverb", "deepspeed_json")
_MAY_HAVE_COME_FROM_A_JSON = ("train_conf.accum_grad", "train_conf.grad_clip")


@dataclass(frozen=True)
class FormerFingerprints:
    """The fingerprints that earlier releases would have stored for this job's data."""

    plans: tuple[str, ...] = ()
    validations: tuple[str, ...] = ()
    decoding: Callable[[int | None], str] = lambda _: ""  # given the `decode_max_utterances` of the time, if known


def with_current_fingerprints(
    stored: Fingerprints, now: Fingerprints, former: FormerFingerprints, folder: RunFolder
) -> Fingerprints:
    """Replace each fingerprint that stands for unchanged data by the one that this release gives that data."""
    if stored.plan in former.plans:
        stored = replace(stored, plan=now.plan)
    if stored.validation not in former.validations:
        return stored
    decoding = ""
    if any(CER.name in first_set(entry.scores) for entry in folder.ledger.checkpoints):
        recipe = _stored_recipe(folder)
        decoding = former.decoding(parse_settings(recipe).train_conf.decode_max_utterances if recipe else None)
    return replace(stored, validation=now.validation, decoding=decoding)


def ledger_with_current_fingerprints(folder: RunFolder, now: Fingerprints, former: FormerFingerprints) -> Ledger:
    stored = Fingerprints(validation=folder.ledger.scored_on, decoding=folder.ledger.decoded_as)
    current = with_current_fingerprints(stored, now, former, folder)
    return folder.ledger.updated(scored_on=current.validation, decoded_as=current.decoding)


def record_from_stored_recipe(
    folder: RunFolder, now: SettingsRecord, labels_of: Callable[[Recipe], dict[str, Any]]
) -> SettingsRecord:
    """Make a record of what the folder's config.yaml says. What it does not say counts as unchanged."""
    recipe = _stored_recipe(folder)
    if not recipe:
        return SettingsRecord(values=now.values, files=now.files)
    labels = labels_of(recipe)
    stored = as_texts(values_in_effect(recipe, parse_settings(recipe)) | labels)
    unknown = [*_NOT_IN_THE_STORED_RECIPE, *_MAY_HAVE_COME_FROM_A_JSON]
    # A path in config.yaml leads to the folder's own copy, which may have been repaired, or have moved since.
    assumed = {name: value for name, value in now.values.items() if listed_name(name) in unknown or name in now.files}
    return SettingsRecord(values=stored | assumed, given=tuple(labels))


def with_training_data_noted(
    record: SettingsRecord, folder: RunFolder, settings: Settings, utterances: int
) -> SettingsRecord:
    """For a run whose batches have changed: mark its data as other data, if the files or their size have changed.

    Otherwise the utterances may only have been listed in another order.
    """
    recipe = _stored_recipe(folder)
    has_other_files = recipe and parse_settings(recipe).train_data_set_list != settings.train_data_set_list
    has_other_size = folder.ledger.provenance and folder.ledger.provenance.utterances != utterances
    if not (has_other_files or has_other_size):
        return record
    return record.model_copy(update={"training_data": "other files"})


def _stored_recipe(folder: RunFolder) -> Recipe:
    """Empty if the file is lost or does not parse. The repair that follows reports that."""
    with suppress(UserError), logs.muted():
        recipe = folder.recipe()
        parse_settings(recipe)
        return recipe
    return {}
