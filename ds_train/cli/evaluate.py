"""`ds-train evaluate`: decodes a corpus with one model or two. `evaluate_output` prints the result."""

import argparse
import sys
from collections.abc import Iterable
from contextlib import redirect_stdout
from dataclasses import replace

from ds_train import distributed
from ds_train.cli import hypotheses, models
from ds_train.cli.evaluate_output import ModelResult, Result, print_json, print_text
from ds_train.cli.models import NamedModel
from ds_train.data.corpus import Corpus
from ds_train.metrics.meters import MetricLogger
from ds_train.speech.corpus.formats import find_paths
from ds_train.speech.dataset import SpeechDataset
from ds_train.speech.scoring import groups
from ds_train.speech.scoring.decoding import Transcripts, gather_transcripts
from ds_train.speech.scoring.evaluation import Evaluation, Origin
from ds_train.speech.scoring.groups import Groups
from ds_train.startup.process import start_process
from ds_train.utils import terminal
from ds_train.utils.errors import UserError
from ds_train.utils.log import log


def run(arguments: argparse.Namespace) -> int:
    """Decode the corpus with one model or two, print the error rates, save the hypotheses, and return the exit code."""
    # A wrong path should not have to wait for a model.
    names = [models.split_name(arguments.model, arguments.checkpoint)]
    if arguments.against is not None:
        names.append(models.split_name(arguments.against))
    find_paths(arguments.manifest)
    if arguments.hypotheses:
        hypotheses.check_path(arguments.hypotheses, arguments.manifest)

    with redirect_stdout(sys.stderr):  # the result alone goes to standard output
        start_process(keep_freed_memory=True)
        named = models.find(names, arguments)
        models.set_columns(named, arguments.manifest, dict(arguments.column))
        transcripts, corpus, grouped = _decode(named[0], arguments, arguments.by)
        others = [_decode(other, arguments, by=None)[0] for other in named[1:]]
        evaluations = _on_the_same_utterances(transcripts, *others)
        if not distributed.is_master():
            return 0
        result = Result(
            sides=[ModelResult(*side) for side in zip(named, evaluations, strict=True)],
            corpus=arguments.manifest,
            size=len(corpus.source_len),
            origins={item_id: Origin.of(corpus, item_id) for item_id in evaluations[0].transcripts},
            field=arguments.by,
            groups=grouped,
            hypotheses=arguments.hypotheses or hypotheses.default_path(named, arguments.manifest, corpus.fingerprint),
        )

    if arguments.json:
        print_json(result)
    else:
        print_text(result)
    if result.hypotheses:
        hypotheses.write(map(result.row, result.ours.transcripts), result.hypotheses)
    return 0


def _decode(
    named: NamedModel, arguments: argparse.Namespace, by: str | None
) -> tuple[Transcripts, Corpus[SpeechDataset], Groups]:
    """Load one model and decode the corpus with it.

    Return its transcripts by utterance id, the corpus as this model reads it, and the ids for each value of the field
    `by`.
    """
    loaded = models.load(named, arguments.batch_size, trusts_code=arguments.trust_remote_code)
    corpus = Corpus([loaded.model.open_for_decoding(arguments.manifest, loaded.settings)])
    grouped = groups.group(corpus, by) if by is not None else {}  # first, since the field may be misspelt
    transcripts = gather_transcripts(loaded.decoder.transcribe_own_share(corpus, _with_progress))
    loaded.decoder.unload()
    if not transcripts:
        raise UserError(f"no utterance of {corpus.name} can be read")
    unreadable = len(corpus.source_len) - len(transcripts)
    if unreadable:
        log.warning(f"{unreadable} utterances cannot be read or used, and are not scored; `ds-train check` lists them")
    return transcripts, corpus, grouped


def _with_progress(batches: list[list[int]]) -> Iterable[list[int]]:
    """Wrap the batches so that going through them shows a progress bar, or log lines if there is no terminal."""
    if sys.stdout.isatty() and distributed.is_master():
        return terminal.bar(iterable=batches, desc="decoding", unit="batch")
    return MetricLogger(emit=log.info).log_every(batches, 50, "decoding")


def _on_the_same_utterances(ours: Transcripts, theirs: Transcripts | None = None) -> list[Evaluation]:
    """Return each model's evaluation on the utterances that both could decode, against the first's references."""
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
