"""Applies `valid_data_set_list=auto` to a run: splits its training sets, and lists what is held out."""

from collections.abc import Mapping
from pathlib import Path

from msgspec import structs

from ds_train.backends.base import SpeechModel
from ds_train.checkpoint.exports import recipe_in
from ds_train.checkpoint.folder import RunFolder
from ds_train.config.parsing import parse_settings
from ds_train.config.settings import Settings
from ds_train.data.corpus import Corpus
from ds_train.speech.corpus.holding_out import Split, hold_out
from ds_train.speech.corpus.index import ManifestIndex
from ds_train.speech.corpus.writing import as_row
from ds_train.speech.dataset import SpeechDataset
from ds_train.utils.errors import UserError
from ds_train.utils.log import log
from ds_train.utils.text import counted, json_line

FILE_NAME = "held_out.jsonl"


def is_auto(path: Path) -> bool:
    """Return whether a validation set is to be held out of the training data. A file called `auto` is read as usual."""
    return str(path).lower() == "auto" and not path.is_file()


def split_training_sets(model: SpeechModel, settings: Settings) -> Mapping[Path, Split]:
    """Return the split of each training set, or nothing if no validation set is `auto`."""
    if not _holds_out(settings):
        return {}
    _refuse_run_that_saw_everything(settings)
    indexes = [ManifestIndex(path, model.read_options(settings)) for path in settings.train_data_set_list]
    splits = dict(zip(settings.train_data_set_list, hold_out(indexes), strict=True))
    for path, split in splits.items():
        if split.groups_held_out:
            held_out = f"{split.groups_held_out:,} of {counted(split.groups, split.unit)}"
            log.info(f"held out {held_out} of {path} for validation: {counted(len(split.validation), 'utterance')}")
        if split.unit == "minute":
            log.warning(
                f"{path} has too few recordings to hold a whole one out. So validation uses other parts of the "
                "recordings that are trained on, and its scores will be better than those on new ones."
            )
    return splits


def as_manifest(corpus: Corpus[SpeechDataset]) -> str:
    """Return the held-out utterances as JSON lines, on which `ds-train evaluate` can score a model."""
    lines = []
    for index in (dataset.manifests for dataset in corpus.datasets if dataset.manifests):
        lines += [json_line(as_row(structs.replace(index[row], clip=index.clip(row)))) for row in range(len(index))]
    return "".join(f"{line}\n" for line in lines)


def _holds_out(settings: Settings) -> bool:
    """Return whether one of the validation sets is `auto`."""
    return any(map(is_auto, settings.valid_data_set_list.values()))


def _refuse_run_that_saw_everything(settings: Settings) -> None:
    """Raise a UserError if the run would be resumed, and has so far been trained without holding anything out."""
    if settings.train_conf.resume is False or not RunFolder(settings.output_dir).ledger.resume:
        return
    stored = recipe_in(settings.output_dir)
    if stored and not _holds_out(parse_settings({"valid_data_set_list": stored.get("valid_data_set_list")})):
        raise UserError(
            f"the run in {settings.output_dir} has trained on the utterances that valid_data_set_list=auto would hold "
            "out, so their scores would mean nothing. Choose a new output_dir."
        )
