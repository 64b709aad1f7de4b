"""How long a piece of a recording a FunASR model is given at once."""

import json
from contextlib import suppress
from pathlib import Path

from ds_train.backends.funasr.model_folder import CONFIGURATION
from ds_train.checkpoint.folder import RunFolder
from ds_train.checkpoint.ledger import DamagedLedger
from ds_train.text import read_text

KEY = "window_seconds"  # in an export's configuration.json, since an export has no ledger
_USUAL_SECONDS = 20.0
_FEWEST_SECONDS = 2.0


def window_seconds(folder: Path) -> float:
    """A model that has only ever heard short utterances does badly on long ones."""
    with suppress(DamagedLedger):  # the model does not depend on it
        provenance = RunFolder(folder).ledger.provenance
        if provenance and (provenance.base is None or provenance.base_window_seconds):
            longest = max(provenance.longest_seconds, provenance.base_window_seconds or _FEWEST_SECONDS)
            return min(longest, _USUAL_SECONDS)
    if (folder / CONFIGURATION).is_file():
        return json.loads(read_text(folder / CONFIGURATION)).get(KEY, _USUAL_SECONDS)
    return _USUAL_SECONDS
