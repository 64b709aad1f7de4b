"""Describes the current command in the terms in which a run is stored, so that the two can be compared."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ds_train.checkpoint.ledger import SettingsRecord
from ds_train.config.recipe import Recipe
from ds_train.config.settings import Settings
from ds_train.data.corpus import Corpus
from ds_train.data.loaders import Loaders
from ds_train.data.seeds import fingerprint_of
from ds_train.resume.state import Fingerprints


@dataclass(frozen=True)
class Identity:
    """The settings and the data of the run that the current command describes."""

    settings: Settings
    loaders: Loaders
    fingerprints: Fingerprints
    record: SettingsRecord | None  # None if the caller's own loop decides what is trained
    run_defining_settings: Callable[[Recipe], dict[str, Any]]  # the method of `SpeechModel`
    utterances: int  # in the training data; 0 if they are not counted


def decoding_fingerprint(corpus: Corpus, max_utterances: int, choices: str) -> str:
    """Hash which utterances of a validation set are decoded, together with the decoder's own fingerprint, `choices`."""
    # A subset is taken by position, so it depends on the order of the utterances.
    subset = (max_utterances, corpus.fingerprint) if 0 < max_utterances < corpus.size else None
    return fingerprint_of(subset, choices)
