"""Reads a base model's licence from its model card, and spells it as Hugging Face's cards must."""

import re
from contextlib import suppress
from pathlib import Path

import yaml

from ds_train.checkpoint.exports import MODEL_CARD
from ds_train.checkpoint.folder import RunFolder
from ds_train.utils.errors import UserError
from ds_train.utils.text import read_text

_FRONT_MATTER = re.compile(r"\s*---\s*\n(.*?)\n---", re.DOTALL)
_OTHER_SPELLINGS = {"apache-license-2.0": "apache-2.0", "mit-license": "mit"}  # ModelScope's
# The hub accepts only the names on its list. These are those that speech models have, and any other goes under `other`.
_ON_THE_HUBS_LIST = re.compile(
    r"apache-2\.0|mit|bsd(-[23]-clause)?|cc0-1\.0|cc-by(-nc)?(-sa|-nd)?-4\.0|[al]?gpl-3\.0|gpl-2\.0|mpl-2\.0|openrail"
)
_LONGEST_NAME = 60


def stated_in(folder: Path) -> str | None:
    """Return the licence that a model folder's card states, or that a run's folder has from its own base model."""
    with suppress(UserError):
        provenance = RunFolder(folder).ledger.provenance
        if provenance:
            return provenance.base_license
    with suppress(UserError, yaml.YAMLError):
        found = _FRONT_MATTER.match(read_text(folder / MODEL_CARD))
        card = yaml.safe_load(found[1]) if found else None
        if isinstance(card, dict):
            return _as_name(card.get("license_name") or card.get("license"))
    return None


def card_fields(name: str | None) -> dict[str, str]:
    """Return the fields of a model card for a licence, or none if it is not known."""
    if name is None:
        return {}
    if name == "other" or _ON_THE_HUBS_LIST.fullmatch(name):
        return {"license": name}
    return {"license": "other", "license_name": name}


def _as_name(stated: object) -> str | None:
    """Return a licence in lower case with hyphens. A model that has several gets them all in one name."""
    text = " and ".join(map(str, stated)) if isinstance(stated, list) else str(stated or "")
    name = "-".join(re.findall(r"[a-z0-9.]+", text.lower()))
    if name in ("", "unknown"):
        return None
    return "other" if "/" in text or len(name) > _LONGEST_NAME else _OTHER_SPELLINGS.get(name, name)
