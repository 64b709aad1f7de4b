"""`ds-train evaluate`: decodes a corpus with one model or two. `evaluate_output` says what came of it."""

import argparse
import sys
from collections.abc import Iterable
from contextlib import redirect_stdout
from dataclasses import asdict, replace
from pathlib import Path

from ds_train import distributed, terminal
from ds_train.checkpoint import files
from ds_train.checkpoint.folder import NEWEST
from ds_train.cli import models
from ds_train.cli.evaluate_output import Result, Side, print_json, print_text
from ds_train.cli.models import NamedModel
from ds_train.data.corpus import Corpus
from ds_train.errors import UserError
from ds_train.hooks.events import Transcript
from ds_train.log import log
from ds_train.metrics.meters import MetricLogger
from ds_train.speech import groups
from ds_train.speech.decoding import gather_transcripts
from ds_train.speech.evaluation import Evaluation
from ds_train.speech.groups import Groups
from ds_train.speech.sources import find_paths
from ds_train.startup.process import start_process
from ds_train.text import json_line

Transcripts = dict[int, Transcript]


def run(arguments: argparse.Namespace) -> int:
    # A wrong path should not have to wait for a model.
    names = [models.split_name(arguments.model, arguments.checkpoint)]
    if arguments.against is not None:
        names.append(models.split_name(arguments.against))
    find_paths(arguments.manifest)

    with redirect_stdout(sys.stderr):  # the result alone goes to standard output
        start_process(keep_freed_memory=True)
        named = [models.find(*name, takes_advised=len(names) > 1) for name in names]
        if arguments.itn is not None:
            for each in named:
                each.recipe["use_itn"] = arguments.itn
        _decode_alike(named, arguments.language)
        transcripts, size, grouped = _decode(named[0], arguments, arguments.by)
        others = [_decode(other, arguments, by=None)[0] for other in named[1:]]
        evaluations = _on_the_same_utterances(transcripts, *others)
    if not distributed.is_master():
        return 0

    result = Result(
        sides=[Side(*side) for side in zip(named, evaluations, strict=True)],
        corpus=arguments.manifest,
        size=size,
        field=arguments.by,
        groups=grouped,
        hypotheses=arguments.hypotheses or _hypotheses_path(named[0], arguments.manifest),
    )
    if arguments.json:
        print_json(result)
    else:
        print_text(result)
    _write_hypotheses(evaluations, result.hypotheses)
    return 0


def _decode_alike(named: list[NamedModel], language: str | None) -> None:
    """A tuned model knows its language and its corpus's columns. Its base should not lose for want of them."""
    for one, other in zip(named, reversed(named), strict=True):
        if language:
            one.recipe["language"] = language
        if type(one.backend) is type(other.backend):
            for key in ("language", "task"):
                if other.recipe.get(key) and not one.recipe.get(key):
                    one.recipe[key] = other.recipe[key]
        columns = one.recipe["dataset_conf"].get("columns") or other.recipe["dataset_conf"].get("columns")
        if columns:
            one.recipe["dataset_conf"]["columns"] = columns


def _decode(named: NamedModel, arguments: argparse.Namespace, by: str | None) -> tuple[Transcripts, int, Groups]:
    """With the number of utterances that there were to decode, and their groups."""
    loaded = models.load(named, arguments.batch_size, trusts_code=arguments.trust_remote_code)
    corpus = Corpus([loaded.model.open_for_decoding(arguments.manifest, loaded.settings)])
    grouped = groups.group(corpus, by) if by is not None else {}  # first, since the field may be misspelt
    transcripts = gather_transcripts(loaded.decoder.transcribe_own_share(corpus, _with_progress))
    loaded.decoder.unload()
    if not transcripts:
        raise UserError(f"no utterance of {corpus.name} can be read")
    unreadable = corpus.size - len(transcripts)
    if unreadable:
        log.warning(f"{unreadable} utterances cannot be read or used, and are not scored; `ds-train check` lists them")
    return transcripts, corpus.size, grouped


def _with_progress(batches: list[list[int]]) -> Iterable[list[int]]:
    if sys.stdout.isatty() and distributed.is_master():
        return terminal.bar(iterable=batches, desc="decoding", unit="batch")
    return MetricLogger(emit=log.info).log_every(batches, 50, "decoding")


def _on_the_same_utterances(ours: Transcripts, theirs: Transcripts | None = None) -> list[Evaluation]:
    """Both are scored against the first model's references."""
    if theirs is None:
        return [Evaluation(ours)]
    shared = [item_id for item_id in ours if item_id in theirs]
    if not shared or any(ours[item_id].key != theirs[item_id].key for item_id in shared):
        raise UserError("the two models' recipes read different utterances from this corpus, so they cannot be paired")
    left_out = len(ours.keys() ^ theirs.keys())
    if left_out:
        log.warning(f"only one of the models can use {left_out:,} of the utterances, so neither is scored on those")
    return [
        Evaluation({item_id: ours[item_id] for item_id in shared}),
        Evaluation({item_id: replace(ours[item_id], hypothesis=theirs[item_id].hypothesis) for item_id in shared}),
    ]


def _hypotheses_path(named: NamedModel, corpus: Path) -> Path:
    if not named.is_local:  # a hub's folder is not ours to write in
        return Path("evaluation") / f"{corpus.stem}.{Path(named.name).name}.jsonl"
    checkpoint = Path(named.checkpoint or NEWEST).name
    return Path(named.name) / "evaluation" / f"{corpus.stem}.{checkpoint}.jsonl"


def _write_hypotheses(evaluations: list[Evaluation], path: Path) -> None:
    ours, *others = evaluations
    lines = []
    for item_id, transcript in ours.transcripts.items():
        values = asdict(transcript)
        if others:
            values["against"] = others[0].transcripts[item_id].hypothesis
        lines.append(json_line(values) + "\n")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with files.atomic_write(path) as temporary:
            temporary.write_text("".join(lines), encoding="utf-8")
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}. Choose another place with --hypotheses.") from error
