"""A few validation utterances, as the model first heard them and as it hears them now."""

from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, TypeAdapter, ValidationError

from ds_train.utils import files
from ds_train.utils.text import json_line

_FILE_NAME = ".examples.json"


class Example(BaseModel):
    """One utterance."""

    key: str
    reference: str
    hypotheses: dict[int, str]  # by step: the first and the latest


Examples = dict[str, list[Example]]  # by validation set

_ADAPTER = TypeAdapter(Examples)


def read_examples(folder: Path) -> Examples:
    """Empty for a run that does not decode, or whose release kept none."""
    with suppress(OSError, ValidationError):
        return _ADAPTER.validate_json((folder / _FILE_NAME).read_bytes())
    return {}


def add_examples(folder: Path, set_name: str, newest: list[Example]) -> None:
    examples = read_examples(folder)
    earlier = {(each.key, each.reference): each.hypotheses for each in examples.get(set_name, [])}
    examples[set_name] = [_with_the_first(each, earlier.get((each.key, each.reference), {})) for each in newest]
    with files.atomic_write(folder / _FILE_NAME) as temporary:
        temporary.write_text(json_line(_ADAPTER.dump_python(examples)), encoding="utf-8")


def _with_the_first(example: Example, earlier: dict[int, str]) -> Example:
    """A run that has gone back to an earlier step has left the later ones behind."""
    if not earlier or min(earlier) >= min(example.hypotheses):
        return example
    first_step = min(earlier)
    return example.model_copy(update={"hypotheses": {first_step: earlier[first_step], **example.hypotheses}})
