"""Reads the output folder of an earlier release as if this release had written it.

Earlier releases kept no record of the settings, and computed some fingerprints differently. `migrate` makes up for both
when a run is resumed, so the code that compares runs sees only the current format.

Two more migrations need other layers. `startup/unrecorded_start.py` compares starting weights on a running engine, and
`metrics/former_normalization.py` tells whether stored error rates are still comparable.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from ds_train.checkpoint.folder import RunFolder
from ds_train.checkpoint.ledger import SettingsRecord, first_set
from ds_train.config.parsing import parse_settings
from ds_train.config.recipe import Recipe
from ds_train.config.setting_classes import listed_name
from ds_train.config.settings import Settings
from ds_train.data.corpus import Corpus
from ds_train.data.seeds import fingerprint_of
from ds_train.metrics.stats import CER
from ds_train.resume.identity import Identity, decoding_fingerprint
from ds_train.resume.record import as_texts, values_in_effect
from ds_train.resume.state import Fingerprints, RunState
from ds_train.utils import log as logs
from ds_train.utils.errors import UserError

# config.yaml does not say which values these settings had.
_NOT_IN_THE_STORED_RECIPE = ("dataset_conf.noise", "dataset_conf.reverb", "deepspeed_json")
_MAY_HAVE_COME_FROM_A_JSON = ("train_conf.accum_grad", "train_conf.grad_clip")


def migrate(folder: RunFolder, state: RunState | None, identity: Identity) -> SettingsRecord | None:
    """Convert an earlier release's fingerprints in the ledger and `state`, and return the stored run's settings.

    Nothing is written to disk. The result is None if the folder has no run yet, or if the current command has no record
    to compare it with.
    """
    migration = _Migration(folder, identity)
    scoring = migration.updated(Fingerprints(validation=folder.ledger.scored_on, decoding=folder.ledger.decoded_as))
    folder.ledger = folder.ledger.updated(scored_on=scoring.validation, decoded_as=scoring.decoding)
    if state:
        state.fingerprints = migration.updated(state.fingerprints)

    if identity.record is None or not folder.ledger.resume:
        return None
    if folder.ledger.settings:
        return folder.ledger.settings
    record = migration.record_from_recipe(identity.record)
    if state and state.fingerprints.plan != identity.fingerprints.plan and migration.has_other_training_data():
        return record.model_copy(update={"training_data": "other files"})
    return record


@dataclass(frozen=True)
class _Migration:
    """An output folder and the command that resumes it."""

    folder: RunFolder
    identity: Identity

    def updated(self, stored: Fingerprints) -> Fingerprints:
        """Return the stored fingerprints, with this release's hash for each old one that matches the current data."""
        now, loaders = self.identity.fingerprints, self.identity.loaders
        training = loaders.training
        if training and stored.plan == fingerprint_of(
            _former_fingerprint(training.corpus), training.planner.fingerprint
        ):
            stored = replace(stored, plan=now.plan)
        if loaders.validation:
            corpus = next(iter(loaders.validation.values())).corpus
            if stored.validation in (fingerprint_of(corpus.fingerprint), fingerprint_of(_former_fingerprint(corpus))):
                stored = replace(stored, validation=now.validation, decoding=self._former_decoding(corpus))
        return stored

    def record_from_recipe(self, now: SettingsRecord) -> SettingsRecord:
        """Build a record of settings from the folder's config.yaml. What the file does not say counts as unchanged."""
        if self._stored_recipe is None:
            return SettingsRecord(values=now.values, files=now.files)
        recipe, settings = self._stored_recipe
        run_defining = self.identity.run_defining_settings(recipe)
        stored = as_texts(values_in_effect(recipe, settings) | run_defining)
        unknown = [*_NOT_IN_THE_STORED_RECIPE, *_MAY_HAVE_COME_FROM_A_JSON]
        # A path in config.yaml leads to the folder's own copy of a file, which may have been repaired or moved since.
        assumed = {
            name: value for name, value in now.values.items() if listed_name(name) in unknown or name in now.files
        }
        return SettingsRecord(values=stored | assumed, given=tuple(run_defining))

    def has_other_training_data(self) -> bool:
        """Return whether the training files, or the number of utterances, differ from the stored run's.

        If neither does, a changed batch plan may only mean that the utterances are listed in another order.
        """
        provenance = self.folder.ledger.provenance
        if provenance and provenance.utterances != self.identity.utterances:
            return True
        if self._stored_recipe is None:
            return False
        _, settings = self._stored_recipe
        return settings.train_data_set_list != self.identity.settings.train_data_set_list

    def _former_decoding(self, corpus: Corpus) -> str:
        """Return the fingerprint of how the stored run decoded this set. It is empty unless both runs decode."""
        has_decoded = any(CER.name in first_set(entry.scores) for entry in self.folder.ledger.checkpoints)
        if not (has_decoded and self.identity.fingerprints.decoding):
            return ""
        settings = self._stored_recipe[1] if self._stored_recipe else self.identity.settings
        return decoding_fingerprint(corpus, settings.train_conf.decode_max_utterances, choices="")

    @cached_property
    def _stored_recipe(self) -> tuple[Recipe, Settings] | None:
        """The folder's config.yaml and its settings. None if it is lost or damaged, which the later repair reports."""
        with suppress(UserError), logs.muted():
            if recipe := self.folder.recipe():
                return recipe, parse_settings(recipe)
        return None


def _former_fingerprint(corpus: Corpus) -> str:
    """Return the fingerprint that earlier releases gave this corpus. It differs only for FunASR's chat datasets."""
    fingerprints = [getattr(dataset, "former_fingerprint", dataset.fingerprint) for dataset in corpus.datasets]
    return str(list(zip(fingerprints, corpus.repeats, strict=True)))
