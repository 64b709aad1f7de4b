"""Verifies an export before it appears: the same audio is transcribed in the export's runtime and in torch."""

import argparse
from dataclasses import replace
from functools import partial
from pathlib import Path

from ds_train.backends.base import Exported
from ds_train.checkpoint.exports import recipe_in
from ds_train.cli import comparing, models
from ds_train.cli.comparing import Decoded
from ds_train.cli.models import NamedModel
from ds_train.config.parsing import parse_settings
from ds_train.metrics.normalization import words
from ds_train.metrics.stats import ERROR_RATES
from ds_train.monitoring.model_card import Verification
from ds_train.speech.corpus.formats import find_paths
from ds_train.speech.scoring.decoding import sample_ids
from ds_train.speech.scoring.evaluation import FEWEST_UTTERANCES, WORSE, Difference, Evaluation
from ds_train.startup import held_out
from ds_train.startup.process import start_process
from ds_train.utils.errors import UserError, one_line
from ds_train.utils.log import announce, log, log_table, muted
from ds_train.utils.text import counted

_MOST_POINTS_LOST = 2
_MOST_PERCENT_WRONG_IN_TORCH = 75
_SAMPLE = 100
_SAMPLE_OF_THE_SAME_WEIGHTS = 16  # the model's own library either gives the same text, or has a gross fault
_NOT_VERIFIED = "the export is not verified, and could not be compared with the run on speech"
_HOW_TO_CHECK = "To check it on other speech, run: ds-train evaluate EXPORT CORPUS --against RUN"


def verify(
    run: Path, checkpoint: str, export: Path, exported: Exported, arguments: argparse.Namespace
) -> Verification | None:
    """Print both error rates and return them, or warn of what could not be checked and return None.

    Raise a UserError if the export is clearly worse than torch, or if the corpus of `--verify` cannot be used.
    """
    with muted():  # `export` itself warns if tuning made the model worse
        in_torch = models.find_one(str(run), checkpoint)
    in_runtime = replace(models.find_one(str(export)), name="the export")
    in_runtime.recipe["dataset_conf"] = in_torch.recipe["dataset_conf"]
    try:
        if exported.why_not_run:
            raise UserError(exported.why_not_run)
        corpus = arguments.verify or _validation_set(run)
        start_process(keep_freed_memory=True)  # only now, so that writing an export needs no free GPU
        models.set_columns([in_torch], corpus, {})
        announce(f"verifying the export on {corpus}")
        expected = _decode_sample(in_torch, corpus, arguments, like_a_runtime=in_runtime.is_served)
    except Exception as error:  # a run whose model cannot transcribe, or whose audio is gone, can still be exported
        if arguments.verify:
            raise
        advice = "" if exported.why_not_run else f"\n  {_HOW_TO_CHECK}"
        log.warning(f"{_NOT_VERIFIED}: {one_line(error)}{advice}")
        return None

    ids = list(expected.transcripts)
    found = comparing.decode(in_runtime, corpus, lambda _: ids, trusts_code=arguments.trust_remote_code)
    theirs, ours = comparing.on_the_same_utterances(expected.transcripts, found.transcripts)
    rate = comparing.primary_metric([in_torch], theirs)
    label = f"{in_runtime.runtime} ({in_runtime.precision})" if in_runtime.is_served else "the export"
    verification = Verification(len(ours.transcripts), {label: _rates(ours), "torch": _rates(theirs)})
    log_table(verification.table())
    _judge(ours, theirs, rate, label, arguments)
    return verification


def _validation_set(run: Path) -> Path:
    """Return the path of the first of the run's validation sets that is still there, or raise a UserError."""
    stored = recipe_in(run).get("valid_data_set_list")
    problem = UserError("the run has no validation set")
    for path in parse_settings({"valid_data_set_list": stored}).valid_data_set_list.values() if stored else ():
        if held_out.is_auto(path):
            return run / held_out.FILE_NAME
        beside_the_run = run.parent / path
        place = beside_the_run if beside_the_run.exists() and not path.exists() else path
        try:
            find_paths(place)
            return place
        except UserError as error:
            problem = error
    raise problem


def _decode_sample(named: NamedModel, path: Path, arguments: argparse.Namespace, *, like_a_runtime: bool) -> Decoded:
    """Decode evenly spaced utterances of a corpus. Raise a UserError if they have no text to score against.

    A runtime gets one utterance at a time. Torch then does too, because a batch's padding changes some models' text.
    """
    size = _SAMPLE if arguments.verify or like_a_runtime else _SAMPLE_OF_THE_SAME_WEIGHTS
    choose = partial(sample_ids, limit=size)
    batch_size = 1 if like_a_runtime else None
    decoded = comparing.decode(named, path, choose, batch_size=batch_size, trusts_code=arguments.trust_remote_code)
    if not any(words(each.reference) for each in decoded.transcripts.values()):
        raise UserError(f"the references of {path} are empty, so they give no error rate")
    return decoded


def _rates(evaluation: Evaluation) -> dict[str, float]:
    """Return the CER and the WER in percent."""
    return {rate: evaluation.total(rate).percent or 0.0 for rate in ERROR_RATES}


def _judge(ours: Evaluation, theirs: Evaluation, rate: str, label: str, arguments: argparse.Namespace) -> None:
    """Say what the export loses against torch. Raise a UserError for a large and certain loss that is not accepted.

    A loss in the other error rate than `rate` also counts. For example, lost spaces raise only WER.
    """
    changes = ours.differences_from(theirs)
    if not _is_large_loss(changes[rate]):
        rate = next((each for each in changes if _is_large_loss(changes[each])), rate)
    change = changes[rate]
    pairs = zip(ours.transcripts.values(), theirs.transcripts.values(), strict=True)
    differing = sum(words(one.hypothesis) != words(other.hypothesis) for one, other in pairs)
    log.info(f"\n{differing:,} of {counted(change.utterances, 'transcript')} differ: {_described(change, rate)}")

    loss = f"{label} is worse than torch by {change.points:.2f} points of {rate.upper()}"
    if _is_large_loss(change) and not arguments.accept_loss:
        advice = "Try it without --quantize. " if arguments.quantize else ""
        raise UserError(f"{loss}, so nothing was exported.\n  {advice}To export it all the same, add --accept-loss.")
    if _is_large_loss(change):
        log.warning(loss)
    elif differing and (theirs.total(rate).percent or 0) > _MOST_PERCENT_WRONG_IN_TORCH:
        log.warning(f"the run itself gets most of this text wrong, so it cannot show a loss.\n  {_HOW_TO_CHECK}")
    elif change.points > _MOST_POINTS_LOST:
        log.warning(f"{loss}, which may be chance.\n  {_HOW_TO_CHECK}")
    elif change.utterances < FEWEST_UTTERANCES:
        log.warning(f"under {FEWEST_UTTERANCES} utterances are too few to show a loss.\n  {_HOW_TO_CHECK}")


def _is_large_loss(change: Difference) -> bool:
    """Return whether a loss is over the limit, and its interval leaves out zero."""
    return change.points > _MOST_POINTS_LOST and change.verdict == WORSE


def _described(change: Difference, rate: str) -> str:
    return f"{rate.upper()} {change.points:+.2f} points (95% interval {change.low:+.2f} to {change.high:+.2f})"
