"""`ds-train check`: everything that start-up checks, and what takes too long for that."""

import argparse
import os
import shutil
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import numpy as np
from tqdm import tqdm

from ds_train.checkpoint.ledger import KEPT_RESUME_POINTS
from ds_train.cli.train import start
from ds_train.data.audio import FRAMES_PER_SECOND, BadUtterance
from ds_train.data.bad_data import too_many
from ds_train.data.batches import WindowReader
from ds_train.data.survey import evenly_spaced
from ds_train.errors import UserError
from ds_train.log import log
from ds_train.metrics.memory import size
from ds_train.metrics.meters import MetricLogger

if TYPE_CHECKING:
    from ds_train.data.corpus import Corpus
    from ds_train.funasr_compat.datasets import FunasrSet
    from ds_train.funasr_compat.model import Built
    from ds_train.loop.job import Job

_SPOILING_UNKNOWN = 0.1
_LISTED = 10
_CHUNK = 256


def run(arguments: argparse.Namespace) -> int:
    recipe = start(arguments)
    from ds_train.build import job_from_recipe, rehearse

    job, built = job_from_recipe(recipe, arguments.deepspeed_config)
    rehearse(job)
    problems = [problem for corpus in job.feeds.corpora for problem in _check_corpus(corpus, job, built)]
    problems += [*_check_overlap(job), *_check_disk(job)]
    _print_memory(job)
    if problems:
        raise UserError(
            "\n  ".join([f"{len(problems)} problem{'s' * (len(problems) > 1)} would stop or spoil the run:", *problems])
        )
    log.info("\nnothing found that would stop or spoil the run")
    return 0


def _sets(corpus: "Corpus") -> "list[FunasrSet]":
    return list(corpus.sets)  # type: ignore[arg-type]


def _check_corpus(corpus: "Corpus", job: "Job", built: "Built") -> Iterator[str]:
    from ds_train.funasr_compat.tokens import unknown_tokens

    log.info(f"\n{corpus.name}: {corpus.size:,} utterances, {corpus.hours(corpus.usable()):.2f} hours")
    _print_histogram(corpus.source_len[corpus.usable()] / FRAMES_PER_SECOND)
    unreadable = _unreadable(corpus)
    yield from _try_loading(corpus, job)
    log.info("\n    ".join([f"  unreadable: {len(unreadable):,}", *unreadable[:_LISTED]]))
    if too_many(len(unreadable), corpus.size, job.settings.dataset_conf.max_bad_fraction):
        yield f"{corpus.name}: {len(unreadable):,} unreadable utterances are over dataset_conf.max_bad_fraction"
    targets = (part.target(row) for part in _sets(corpus) for row in range(len(part.source_len)))
    unknown = unknown_tokens(built.tokenizer, targets)
    log.info(f"  {unknown}")
    if unknown.rate > _SPOILING_UNKNOWN:
        yield f"{corpus.name}: {unknown}"
    keys = Counter(corpus.place(utterance).key for utterance in corpus.usable())
    repeated = [key for key, count in keys.items() if count > 1]
    log.info(f"  duplicate keys: {len(repeated):,}" + (f", such as {', '.join(repeated[:3])}" if repeated else ""))


def _try_loading(corpus: "Corpus", job: "Job") -> Iterator[str]:
    """Audio that can be read may still be turned down by the dataset class."""
    failures: list[tuple[int, str]] = []
    sample = corpus.usable()[evenly_spaced(corpus.size, 20)]
    if WindowReader(corpus, job.settings.seed, 0, 1, training=False).read(sample, 0, failures) is None:
        yield f"none of {len(sample)} sampled utterances loads. {corpus.place(failures[0][0])}: {failures[0][1]}"


def _print_histogram(seconds: np.ndarray) -> None:
    counts, edges = np.histogram(seconds[seconds >= 0], bins=8)
    for count, low, high in zip(counts, edges, edges[1:], strict=False):
        log.info(f"  {low:6.1f} to {high:6.1f} s {count:9,} {'#' * int(np.ceil(40 * count / max(1, counts.max())))}")


def _unreadable(corpus: "Corpus") -> list[str]:
    def read(utterances: np.ndarray) -> list[str]:
        found = []
        for utterance in utterances:
            part, row = corpus.find(utterance)
            try:
                part.verify(row)  # type: ignore[attr-defined]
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


def _check_overlap(job: "Job") -> Iterator[str]:
    assert job.data is not None
    for name, corpus in job.data.validation.items():
        held_out = set(_recordings(corpus))
        shared = held_out.intersection(_recordings(job.data.training))
        log.info(f"\noverlap of training and {name}: {len(shared):,} utterances")
        if shared:
            yield f"{len(shared):,} utterances of {name} are also in the training set, such as {min(shared)[0]}"


def _recordings(corpus: "Corpus") -> Iterator[tuple[str, float]]:
    for part in _sets(corpus):
        for source in filter(None, map(part.source, range(len(part.source_len)))):
            yield os.path.abspath(source), source.clip.start if hasattr(source, "clip") else 0.0  # noqa: PTH100


def _check_disk(job: "Job") -> Iterator[str]:
    train, feed = job.settings.train_conf, job.feeds.training
    assert feed is not None
    weights = 4 * sum(parameter.numel() for parameter in job.model.parameters())
    trained = 4 * sum(parameter.numel() for parameter in job.model.parameters() if parameter.requires_grad)
    interval = train.save_checkpoint_interval
    saves = train.max_epoch * (1 + (feed.steps_per_epoch * job.engine.accum_grad // interval if interval > 0 else 0))
    kept = min(saves, train.keep_nbest_models + 1) if train.keep_nbest_models > 0 else saves
    # Beside those: model.pt, the best and the average, and one save in the making.
    needed = (kept + 6) * weights + (KEPT_RESUME_POINTS + 1) * (weights + 3 * trained)
    output = job.settings.output_dir.resolve()
    used = sum(path.stat().st_size for path in [*output.glob("model.pt*"), *output.glob("ds_state/*/*")])
    free = shutil.disk_usage(next(path for path in (output, *output.parents) if path.exists())).free
    log.info(f"disk: up to {size(needed)} needed for {kept} checkpoints, {size(free)} free")
    if needed > free + used:
        yield f"the checkpoints need {size(needed)}, and {size(free)} are free. Lower train_conf.keep_nbest_models."


def _print_memory(job: "Job") -> None:
    from ds_train.engine.trial import model_state_bytes

    log.info("memory per rank for weights, gradients and Adam's state; activations come on top:")
    for stage in range(4):
        cells = [
            f"{size(sum(model_state_bytes(job.model, job.engine, stage, ranks))):>9} on {ranks}" for ranks in (1, 2, 8)
        ]
        log.info(f"  stage {stage}: {', '.join(cells)} ranks")
