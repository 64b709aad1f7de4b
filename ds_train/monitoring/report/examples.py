"""Stores a few validation utterances for the report, each with the model's first and latest hypothesis."""

from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, TypeAdapter, ValidationError

from ds_train.utils import files
from ds_train.utils.text import json_line

_FILE_NAME = ".examples.json"


class Example(BaseModel):
    """One utterance, with its reference and the model's hypotheses."""

    key: str
    reference: str
    hypotheses: dict[int, str]  # by step: the first and the latest


Examples = dict[str, list[Example]]  # by validation set

_ADAPTER = TypeAdapter(Examples)


def read_examples(folder: Path) -> Examples:
    """Return the stored examples by validation set. There are none if the run does not decode, or is too old."""
    with suppress(OSError, ValidationError):
        return _ADAPTER.validate_json((folder / _FILE_NAME).read_bytes())
    return {}


def add_examples(folder: Path, set_name: str, newest: list[Example]) -> None:
    """Replace a validation set's stored examples by `newest`, keeping each utterance's first hypothesis too."""
    examples = read_examples(folder)
    earlier = {(each.key, each.reference): each.hypotheses for each in examples.get(set_name, [])}
    examples[set_name] = [_with_first_hypothesis(each, earlier.get((each.key, each.reference), {})) for each in newest]
    with files.atomic_write(folder / _FILE_NAME) as temporary:
        temporary.write_text(json_line(_ADAPTER.dump_python(examples)), encoding="utf-8")


def _with_first_hypothesis(example: Example, earlier: dict[int, str]) -> Example:
    """Return the example with the oldest of the `earlier` hypotheses, which are keyed by step, added.

    The example is unchanged unless that step is before its own. It may not be, after resuming from an older checkpoint.
    """
    if not earlier or min(earlier) >= min(example.hypotheses):
        return example
    first_step = min(earlier)
    return example.model_copy(update={"hypotheses": {first_step: earlier[first_step], **example.hypotheses}})
