"""`ds-train evaluate`: decodes a corpus with one model or two. `evaluate_output` prints the result."""

import argparse
import sys
from contextlib import redirect_stdout

from ds_train import distributed
from ds_train.cli import comparing, hypotheses, models
from ds_train.cli.comparing import Decoded
from ds_train.cli.evaluate_output import ModelResult, Result, print_json, print_text
from ds_train.cli.models import NamedModel
from ds_train.data.corpus import Corpus
from ds_train.speech.corpus.formats import find_paths
from ds_train.speech.dataset import SpeechDataset
from ds_train.speech.scoring import groups
from ds_train.speech.scoring.evaluation import Origin
from ds_train.speech.scoring.groups import Groups
from ds_train.speech.word_lists import read_terms
from ds_train.startup.process import start_process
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
        terms = read_terms(arguments.words) if arguments.words else []
        start_process(keep_freed_memory=True)
        named = models.find(names, arguments)
        models.set_columns(named, arguments.manifest, dict(arguments.column))
        first, grouped = _decode(named[0], arguments, arguments.by)
        decoded = [first, *(_decode(other, arguments, by=None)[0] for other in named[1:])]
        evaluations = comparing.on_the_same_utterances(*(each.transcripts for each in decoded))
        if not distributed.is_master():
            return 0
        corpus, costs = first.corpus, [each.cost for each in decoded]
        result = Result(
            sides=[ModelResult(*side) for side in zip(named, evaluations, costs, strict=True)],
            corpus=arguments.manifest,
            size=len(corpus.source_len),
            origins={item_id: Origin.of(corpus, item_id) for item_id in evaluations[0].transcripts},
            field=arguments.by,
            groups=grouped,
            terms=terms,
            hypotheses=arguments.hypotheses or hypotheses.default_path(named, arguments.manifest, corpus.fingerprint),
        )

    if arguments.json:
        print_json(result)
    else:
        print_text(result)
    if result.hypotheses:
        hypotheses.write(map(result.row, result.ours.transcripts), result.hypotheses)
    return 0


def _decode(named: NamedModel, arguments: argparse.Namespace, by: str | None) -> tuple[Decoded, Groups]:
    """Decode the corpus with one model. Return the result, and the utterance ids for each value of the field `by`."""
    grouped: Groups = {}

    def choose_all(corpus: Corpus[SpeechDataset]) -> list[int]:
        if by is not None:  # before decoding, since the field may be misspelt
            grouped.update(groups.group(corpus, by))
        return corpus.usable_ids().tolist()

    options = {"batch_size": arguments.batch_size, "trusts_code": arguments.trust_remote_code}
    decoded = comparing.decode(named, arguments.manifest, choose_all, **options)
    unreadable = len(decoded.corpus.source_len) - len(decoded.transcripts)
    if unreadable:
        log.warning(f"{unreadable} utterances cannot be read or used, and are not scored; `ds-train check` lists them")
    return decoded, grouped
