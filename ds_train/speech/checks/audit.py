"""The data checks of `ds-train check`: they read every utterance, and report what would stop or harm a run."""

import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from ds_train.config.settings import Settings
from ds_train.data.bad_data import is_too_many
from ds_train.data.batches import Unreadable
from ds_train.data.corpus import Corpus
from ds_train.data.dataset import evenly_spaced
from ds_train.data.step_reader import StepReader
from ds_train.metrics.meters import MetricLogger
from ds_train.speech.audio.clips import BadUtterance
from ds_train.speech.audio.reading import FRAMES_PER_SECOND
from ds_train.speech.checks.inventory import describe_use
from ds_train.speech.checks.survey import WrongLength
from ds_train.speech.checks.vocabulary import TextLoss, Vocabulary
from ds_train.speech.dataset import SpeechDataset
from ds_train.utils import terminal
from ds_train.utils.log import log

SpeechCorpus = Corpus[SpeechDataset]

_MAX_TEXT_LOSS = 0.1
_UNREADABLE_LISTED = 10
_UTTERANCES_LOADED = 20
_FILES_PER_TASK = 256
_HISTOGRAM_BINS = 8
_HISTOGRAM_WIDTH = 40


class _Failure(NamedTuple):
    """An utterance that cannot be used. `line` is the message for the user."""

    line: str
    is_wrong_length: bool


def check_data(
    training: SpeechCorpus,
    validation: Mapping[str, SpeechCorpus],
    settings: Settings,
    vocabularies: Sequence[Vocabulary],
) -> Iterator[str]:
    """Check the audio, the texts and the overlap of all sets. Log statistics, and yield a message per problem."""
    for corpus in (training, *validation.values()):
        log.info(f"\n{corpus.name}: {corpus.size:,} utterances, {corpus.hours():.2f} hours")
        _print_files_and_columns(corpus)
        _print_duration_histogram(corpus)
        yield from _check_loading(corpus, settings.seed)
        yield from _check_audio(corpus, settings.dataset_conf.max_bad_fraction)
        for vocabulary in vocabularies:
            yield from _check_text(corpus, vocabulary)
        _print_duplicate_keys(corpus)
    yield from _check_overlap(training, validation)


def _print_files_and_columns(corpus: SpeechCorpus) -> None:
    """Log which files and columns of the corpus are used, and which are not."""
    for dataset in corpus.datasets:
        if dataset.manifests is not None:
            log.info("\n".join(f"  {line}" for line in describe_use(dataset.manifests)))


def _print_duration_histogram(corpus: SpeechCorpus) -> None:
    """Log a text histogram of the utterances' durations."""
    seconds = corpus.source_len[corpus.usable_ids()] / FRAMES_PER_SECOND
    counts, edges = np.histogram(seconds[seconds >= 0], bins=_HISTOGRAM_BINS)
    for count, low, high in zip(counts, edges, edges[1:], strict=False):
        bar = "#" * int(np.ceil(_HISTOGRAM_WIDTH * count / max(1, counts.max())))
        log.info(f"  {low:6.1f} to {high:6.1f} s {count:9,} {bar}")


def _check_loading(corpus: SpeechCorpus, seed: int) -> Iterator[str]:
    """Load a few utterances as a batch, and yield an error message if none loads.

    A dataset class may reject audio that is readable.
    """
    sample = corpus.usable_ids()[evenly_spaced(corpus.size, _UTTERANCES_LOADED)]
    failures: list[Unreadable] = []
    batch = StepReader(corpus, seed, training=False).read_batch(sample, 0, failures)
    if batch is None:
        first = failures[0]
        yield f"none of {len(sample)} sampled utterances loads. {corpus.location(first.item_id)}: {first.reason}"


def _check_audio(corpus: SpeechCorpus, max_bad_fraction: float) -> Iterator[str]:
    """Read all the audio and log the failures.

    Yield an error message if any is longer than its planned length, and one if too many files are unreadable.
    """
    failures = _find_failures(corpus)
    too_long = [failure.line for failure in failures if failure.is_wrong_length]
    if too_long:
        log.info("\n    ".join([f"  longer than planned for: {len(too_long):,}", *too_long[:_UNREADABLE_LISTED]]))
        yield f"{corpus.name}: {len(too_long):,} utterances would be skipped for a wrong length. {too_long[0]}"

    unreadable = [failure.line for failure in failures if not failure.is_wrong_length]
    log.info("\n    ".join([f"  unreadable: {len(unreadable):,}", *unreadable[:_UNREADABLE_LISTED]]))
    if is_too_many(len(unreadable), corpus.size, max_bad_fraction):
        yield f"{corpus.name}: {len(unreadable):,} unreadable utterances are over dataset_conf.max_bad_fraction"


def _find_failures(corpus: SpeechCorpus) -> list[_Failure]:
    """Check the text and the audio of every usable utterance in a thread pool, and return the failures."""
    ids = corpus.usable_ids()
    threads = min(16, 2 * (os.cpu_count() or 1))
    failures = []
    with ThreadPoolExecutor(threads) as pool:
        tasks = []
        for first in range(0, len(ids), _FILES_PER_TASK):
            tasks.append(pool.submit(_verify_each, corpus, ids[first : first + _FILES_PER_TASK]))
        try:
            for task in _with_progress(tasks):
                failures += task.result()
        finally:
            pool.shutdown(cancel_futures=True)  # otherwise Ctrl-C would wait for the whole corpus
    return failures


def _verify_each(corpus: SpeechCorpus, ids: np.ndarray) -> list[_Failure]:
    """Verify the text and the audio of these utterances, and return the failures."""
    failures = []
    for item_id in ids:
        dataset, row = corpus.find(item_id)
        try:
            dataset.verify(row)
        except BadUtterance as error:
            failures.append(_Failure(f"{dataset.location(row)}: {error}", isinstance(error, WrongLength)))
    return failures


def _with_progress(tasks: list[Future]) -> Iterable[Future]:
    """Return an iterable of the same futures that shows progress: a bar on a terminal, and otherwise log lines."""
    if sys.stdout.isatty():
        return terminal.bar(iterable=tasks, desc="  reading audio", unit_scale=_FILES_PER_TASK, unit=" files")
    return MetricLogger(emit=log.info).log_every(tasks, 20, f"  reading audio in groups of {_FILES_PER_TASK} files")


def _check_text(corpus: SpeechCorpus, vocabulary: Vocabulary) -> Iterator[str]:
    """Log how much of the transcripts the tokenizer loses, and yield an error message if it is too much."""
    loss = TextLoss(vocabulary)
    for dataset in corpus.datasets:
        loss.add(dataset, range(len(dataset)))
    log.info(f"  {loss}")
    for fault in loss.other_faults():
        log.warning(fault)
    if loss.exceeds(_MAX_TEXT_LOSS):
        yield f"{corpus.name}: {loss}"


def _print_duplicate_keys(corpus: SpeechCorpus) -> None:
    """Log how many keys belong to more than one utterance, with examples."""
    counts = Counter(corpus.location(item_id).key for item_id in corpus.usable_ids())
    duplicates = [key for key, count in counts.items() if count > 1]
    line = f"  duplicate keys: {len(duplicates):,}"
    if duplicates:
        line += f", such as {', '.join(duplicates[:3])}"
    log.info(line)


def _check_overlap(training: SpeechCorpus, validation: Mapping[str, SpeechCorpus]) -> Iterator[str]:
    """Log how much audio each validation set shares with the training set, and yield an error message if any."""
    if not validation:
        return
    held_out = {name: set(_audio_identities(corpus)) for name, corpus in validation.items()}
    all_held_out = set().union(*held_out.values())
    # The training set may have millions of utterances, so it is read once and not stored.
    also_trained_on = all_held_out.intersection(_audio_identities(training))
    for name, recordings in held_out.items():
        shared = recordings & also_trained_on
        log.info(f"\noverlap of training and {name}: {len(shared):,} utterances")
        if shared:
            example_path, *_ = min(shared)
            yield f"{len(shared):,} utterances of {name} are also in the training set, such as {example_path}"


def _audio_identities(corpus: SpeechCorpus) -> Iterator[tuple[str, int, int, float]]:
    """Yield (absolute path, byte offset, channel, start time) for each utterance that has a clip.

    A clip that mixes all channels counts as channel 0.
    """
    for dataset in corpus.datasets:
        for row in range(len(dataset)):
            clip = dataset.clip(row)
            if clip is not None:
                path = os.path.abspath(clip.path)  # noqa: PTH100  (`resolve` would access the disk each time)
                yield path, clip.offset, clip.channel or 0, clip.start
