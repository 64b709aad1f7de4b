"""Reads every utterance of a job, and says what would stop or spoil its run."""

import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from tqdm import tqdm

from ds_train.data.audio import FRAMES_PER_SECOND, BadUtterance
from ds_train.data.bad_data import too_many
from ds_train.data.batches import WindowReader
from ds_train.data.corpus import Corpus
from ds_train.data.survey import evenly_spaced
from ds_train.funasr_compat.datasets import find, sets_of
from ds_train.funasr_compat.model import Built
from ds_train.funasr_compat.tokens import unknown_tokens
from ds_train.log import log
from ds_train.loop.job import Job
from ds_train.metrics.meters import MetricLogger

_SPOILING_UNKNOWN = 0.1
_LISTED = 10
_CHUNK = 256


def check_data(job: Job, built: Built) -> Iterator[str]:
    """Prints what it finds, and yields each problem."""
    assert job.data is not None
    for corpus in job.feeds.corpora:
        yield from _check_corpus(corpus, job, built)
    yield from _check_overlap(job.data.training, job.data.validation)


def _check_corpus(corpus: Corpus, job: Job, built: Built) -> Iterator[str]:
    log.info(f"\n{corpus.name}: {corpus.size:,} utterances, {corpus.hours(corpus.usable()):.2f} hours")
    _print_histogram(corpus.source_len[corpus.usable()] / FRAMES_PER_SECOND)
    unreadable = _unreadable(corpus)
    yield from _try_loading(corpus, job)
    log.info("\n    ".join([f"  unreadable: {len(unreadable):,}", *unreadable[:_LISTED]]))
    if too_many(len(unreadable), corpus.size, job.settings.dataset_conf.max_bad_fraction):
        yield f"{corpus.name}: {len(unreadable):,} unreadable utterances are over dataset_conf.max_bad_fraction"
    targets = (part.target(row) for part in sets_of(corpus) for row in range(len(part.source_len)))
    unknown = unknown_tokens(built.tokenizer, targets)
    log.info(f"  {unknown}")
    if unknown.rate > _SPOILING_UNKNOWN:
        yield f"{corpus.name}: {unknown}"
    keys = Counter(corpus.place(utterance).key for utterance in corpus.usable())
    repeated = [key for key, count in keys.items() if count > 1]
    log.info(f"  duplicate keys: {len(repeated):,}" + (f", such as {', '.join(repeated[:3])}" if repeated else ""))


def _try_loading(corpus: Corpus, job: Job) -> Iterator[str]:
    """Audio that can be read may still be turned down by the dataset class."""
    failures: list[tuple[int, str]] = []
    sample = corpus.usable()[evenly_spaced(corpus.size, 20)]
    if WindowReader(corpus, job.settings.seed, 0, 1, training=False).read(sample, 0, failures) is None:
        yield f"none of {len(sample)} sampled utterances loads. {corpus.place(failures[0][0])}: {failures[0][1]}"


def _print_histogram(seconds: np.ndarray) -> None:
    counts, edges = np.histogram(seconds[seconds >= 0], bins=8)
    for count, low, high in zip(counts, edges, edges[1:], strict=False):
        log.info(f"  {low:6.1f} to {high:6.1f} s {count:9,} {'#' * int(np.ceil(40 * count / max(1, counts.max())))}")


def _unreadable(corpus: Corpus) -> list[str]:
    def read(utterances: np.ndarray) -> list[str]:
        found = []
        for utterance in utterances:
            part, row = find(corpus, utterance)
            try:
                part.verify(row)
            except BadUtterance as error:
                found.append(f"{part.place(row)}: {error}")
        return found

    usable = corpus.usable()
    with ThreadPoolExecutor(min(16, 2 * (os.cpu_count() or 1))) as pool:
        chunks = [pool.submit(read, usable[first : first + _CHUNK]) for first in range(0, len(usable), _CHUNK)]
        try:
            return [line for chunk in _with_progress(chunks) for line in chunk.result()]
        finally:
            pool.shutdown(cancel_futures=True)


def _with_progress(chunks: list) -> Iterable:
    if sys.stdout.isatty():
        return tqdm(chunks, "  reading audio", unit_scale=_CHUNK, unit=" files", leave=False, file=sys.stdout)
    return MetricLogger(emit=log.info).log_every(chunks, 20, f"  reading audio, {_CHUNK} files at a time")


def _check_overlap(training: Corpus, validation: Mapping[str, Corpus]) -> Iterator[str]:
    held_out = {name: set(_recordings(corpus)) for name, corpus in validation.items()}
    # Only these are kept, because the training set may have millions.
    trained_on = set().union(*held_out.values()).intersection(_recordings(training)) if held_out else set()
    for name, recordings in held_out.items():
        shared = recordings & trained_on
        log.info(f"\noverlap of training and {name}: {len(shared):,} utterances")
        if shared:
            yield f"{len(shared):,} utterances of {name} are also in the training set, such as {min(shared)[0]}"


def _recordings(corpus: Corpus) -> Iterator[tuple[str, float]]:
    for part in sets_of(corpus):
        for source in filter(None, map(part.source, range(len(part.source_len)))):
            yield os.path.abspath(source), source.clip.start if hasattr(source, "clip") else 0.0  # noqa: PTH100
