"""`ds-train prepare`: turns raw recordings into a clean corpus. `speech.preparing` does the work."""

import argparse
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path

from ds_train import distributed
from ds_train.checkpoint.exports import require_writable_place
from ds_train.cli import models
from ds_train.cli.models import LoadedModel, NamedModel
from ds_train.speech.checks.inventory import require_named_columns_in, unused_files
from ds_train.speech.checks.survey import check_sample
from ds_train.speech.corpus import languages
from ds_train.speech.corpus.formats import find_paths
from ds_train.speech.corpus.index import ManifestIndex
from ds_train.speech.corpus.source import ReadOptions
from ds_train.speech.preparing import outputs, summary
from ds_train.speech.preparing.listening import Listener
from ds_train.speech.preparing.outputs import CLEAN, REJECTED, REVIEW
from ds_train.speech.preparing.pipeline import Prepared, prepare
from ds_train.speech.preparing.review import review_page
from ds_train.startup.process import start_process
from ds_train.utils.errors import UserError
from ds_train.utils.log import announce, log, log_table
from ds_train.utils.text import counted, json_line

_PROBLEMS_PRINTED = 10
_TEXT_SUFFIXES = (".srt", ".vtt", ".txt", ".lab", ".ass", ".ssa", ".sbv", ".textgrid", ".doc", ".docx", ".rtf", ".pdf")


def run(arguments: argparse.Namespace) -> int:
    """Prepare the source, write the manifests and the review page, print the totals, and return the exit code."""
    # A wrong path should not have to wait for the model.
    name = models.split_name(arguments.model, arguments.checkpoint)
    find_paths(arguments.source)
    folder = arguments.dest.expanduser()
    require_writable_place(folder, "Choose another folder.")

    with redirect_stdout(sys.stderr):  # the result alone goes to standard output
        start_process(keep_freed_memory=True)
        journal = outputs.open_folder(folder)
        (named,) = models.find([name], arguments)
        columns = dict(arguments.column)
        relabels = "target" in columns and columns["target"] is None
        if relabels:
            del columns["target"]
        models.set_columns([named], arguments.source, columns)
        loaded = models.load(named, arguments.batch_size, trusts_code=arguments.trust_remote_code)
        with distributed.together():
            index = _open_source(arguments.source, loaded, folder, relabels=relabels)
            require_named_columns_in([index], columns)
            folder.mkdir(parents=True, exist_ok=True)
        _warn_of_unused_texts(index)
        _warn_of_other_languages(index, arguments.language)

        window = named.backend.window_seconds(named.folder)
        prepared = prepare(index, Listener(loaded.transcriber, _identity(named), window, journal))
        if not distributed.is_master():
            return 0
        texts = {
            CLEAN: outputs.as_manifest(line for line in prepared.lines if not line.verdict.reason),
            REJECTED: outputs.as_manifest(line for line in prepared.lines if line.verdict.reason),
            REVIEW: review_page(prepared, str(arguments.source), named.label),
        }
        outputs.write(folder, texts, journal)
        if arguments.json:
            _warn(prepared)

    if arguments.json:
        paths = {f"{Path(name).stem}_file": str(folder / name) for name in texts}
        print(json_line(summary.as_json(prepared) | paths))
    else:
        _print_summary(prepared, folder)
    return 0


def _open_source(path: Path, loaded: LoadedModel, folder: Path, *, relabels: bool) -> ManifestIndex:
    """Index the source, and measure its audio. With `relabels`, its texts are ignored."""
    announce("reading the data")
    options = ReadOptions.of(loaded.settings.dataset_conf, loaded.transcriber.rate)
    options = replace(options, remeasure=True, keeps_unlabelled=True, keeps_line_breaks=True, needs_text=not relabels)
    index = ManifestIndex(path, options)
    if {(folder / name).resolve() for name in (CLEAN, REJECTED)} & {each.resolve() for each in index.manifest_paths}:
        raise UserError(f"{path} would be replaced by the result. Choose another folder to write into.")
    if index[0].chat:
        raise UserError(f"{path} holds chats, whose prompts would be lost. Give a corpus of audio files and texts.")
    check_sample(index, max_bad_fraction=None)
    return index


def _warn_of_unused_texts(index: ManifestIndex) -> None:
    """Warn if the model will write labels, while the folder has text files that may have been meant for that."""
    unused = [file for file in unused_files(index, index.files()) if file.suffix.lower() in _TEXT_SUFFIXES]
    if unused and index.options.needs_text and not all(index[row].text for row in range(len(index))):
        log.warning(
            f"the model will label audio that has no text, and {counted(len(unused), 'text file')} will not be used, "
            f"such as {unused[0]}. A .srt, .vtt, .txt or .lab file needs the name and the folder of its recording."
        )


def _warn_of_other_languages(index: ManifestIndex, language: str | None) -> None:
    """Warn if the source states another language than the command line, since the source's is used."""
    if not language:
        return
    stated = {languages.stated_in(index.fields(row)) for row in range(len(index))}
    if others := sorted(each for each in stated if each and languages.code_of(each) != languages.code_of(language)):
        log.warning(
            f"{index.path} states the language {others[0][:40]} for some audio, which is used in place of {language}. "
            "To ignore it, add --column language=null."
        )


def _identity(named: NamedModel) -> object:
    """Return what a model's hypotheses depend on: its weight files and its decoding settings."""
    stats = {file.name: file.stat() for file in named.folder.glob("*model*") if file.is_file()}
    weights = [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()]
    return str(named.folder.resolve()), named.weight_file, sorted(weights), sorted(named.decoding_settings.items())


def _warn(prepared: Prepared) -> None:
    """Log the first files that cannot be used, and each sign that the result should not be trusted."""
    problems = [line.problem for line in prepared.lines if line.problem]
    for problem in problems[:_PROBLEMS_PRINTED]:
        log.warning(problem)
    if len(problems) > _PROBLEMS_PRINTED:
        log.warning(f"{len(problems) - _PROBLEMS_PRINTED:,} more cannot be used; {REJECTED} lists all")
    for warning in summary.warnings(prepared):
        log.warning(warning)


def _print_summary(prepared: Prepared, folder: Path) -> None:
    """Print the totals, the warnings, and what to do next."""
    log_table(summary.totals_table(prepared.lines))
    if prepared.typical_cer is not None:
        log.info(f"the model's CER on the typical labelled clip is {prepared.typical_cer:.0f}%")
    _warn(prepared)
    log.info(f"\nto listen to the doubtful lines, open {folder / REVIEW}")
    if not all(line.verdict.reason for line in prepared.lines):
        log.info(f"to train, give ++train_data_set_list={folder / CLEAN} ++valid_data_set_list=auto")
