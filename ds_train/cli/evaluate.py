"""`ds-train evaluate`."""

import argparse
import heapq
import sys
from collections.abc import Iterable
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path

from ds_train import distributed
from ds_train.checkpoint import files
from ds_train.checkpoint.folder import NEWEST
from ds_train.config.recipe import parse_settings
from ds_train.data.corpus import Corpus
from ds_train.data.manifest import list_manifests
from ds_train.errors import UserError
from ds_train.log import log, quietly
from ds_train.loop.decoding import Decoding, from_all_ranks
from ds_train.metrics.error_rates import Errors, Transcript, character_errors, word_errors
from ds_train.metrics.meters import MetricLogger
from ds_train.text import json_line

_WORST = 10
_NO_LENGTH_LIMITS = {"max_source_length": 1e9, "max_target_length": 1e9, "max_token_length": 1e9}


def run(arguments: argparse.Namespace) -> int:
    with redirect_stdout(sys.stderr):  # the result alone goes to standard output
        rows, total = _transcribe(arguments)
    if not distributed.is_master():
        return 0
    name = f"{arguments.manifest.stem}.{Path(arguments.checkpoint or NEWEST).name}.jsonl"
    path = arguments.hypotheses or arguments.model_dir / "evaluation" / name
    by_row = [character_errors([row]) for row in rows]
    wrong = [(errors.total, row) for errors, row in zip(by_row, rows, strict=True) if errors.total]
    worst = [row for _, row in heapq.nlargest(_WORST, wrong, key=lambda pair: pair[0])]
    rates = {"cer": sum(by_row, Errors()), "wer": word_errors(rows)}
    if arguments.json:
        _print_json(rates, worst, {"utterances": len(rows), "unreadable": total - len(rows), "hypotheses": str(path)})
    else:
        log.info(f"{len(rows):,} utterances of {arguments.manifest}")
        _print_text(rates, worst)
        log.info(f"hypotheses: {path}")
    _write(rows, path)
    return 0


def _print_json(rates: dict[str, Errors], worst: list[Transcript], facts: dict[str, object]) -> None:
    percentages = {name: errors.percent for name, errors in rates.items()}
    counts = {f"{name}_counts": asdict(errors) for name, errors in rates.items()}
    print(json_line({**percentages, **counts, **facts, "worst": [asdict(row) for row in worst]}))


def _print_text(rates: dict[str, Errors], worst: list[Transcript]) -> None:
    for name, errors in rates.items():
        log.info(
            f"{name.upper()} {errors.percent:.2f}% of {errors.length:,}: {errors.substitutions:,} substitutions, "
            f"{errors.deletions:,} deletions, {errors.insertions:,} insertions"
        )
    if worst:
        log.info("worst utterances:")
    for row in worst:
        log.info(f"  {row.key}\n    reference:  {row.reference}\n    hypothesis: {row.hypothesis}")


def _transcribe(arguments: argparse.Namespace) -> tuple[list[Transcript], int]:
    if not arguments.model_dir.is_dir():
        raise UserError(f"model folder not found: {arguments.model_dir}")
    list_manifests(arguments.manifest)
    with quietly():
        from ds_train.engine import runtime
        from ds_train.engine.whole_weights import whole_weights
    from ds_train.funasr_compat import model_folder, registry
    from ds_train.funasr_compat.datasets import FunasrSet
    from ds_train.funasr_compat.model import build_model
    from ds_train.funasr_compat.transcriber import FunasrTranscriber

    runtime.start()
    recipe = model_folder.read_folder(arguments.model_dir)
    recipe["dataset_conf"] = (recipe.get("dataset_conf") or {}) | _NO_LENGTH_LIMITS
    if arguments.trust_remote_code:
        registry.import_remote_code(recipe)
    settings, built = parse_settings(recipe), build_model(recipe)
    size = arguments.batch_size or settings.train_conf.decode_batch_size
    decoding = Decoding(FunasrTranscriber(built, runtime.device(), size), size, 0, settings.seed)
    weights = whole_weights(arguments.model_dir, arguments.checkpoint or Path(recipe["init_param"]).name)
    decoding.transcriber.load(weights)
    if missing := [name for name, _ in built.model.named_parameters() if name not in weights]:
        raise UserError(f"the weights lack {len(missing)} of the model's tensors, such as {missing[0]}")
    corpus = Corpus([FunasrSet(arguments.manifest, built, settings, training=False)])
    rows = from_all_ranks(decoding.transcribe(corpus, _with_progress))
    if not rows:
        raise UserError(f"no utterance of {arguments.manifest} can be read")
    if len(rows) < corpus.size:
        log.warning(
            f"{corpus.size - len(rows)} utterances cannot be read, and are not scored; `ds-train check` lists them"
        )
    return rows, corpus.size


def _with_progress(batches: list[list[int]]) -> Iterable[list[int]]:
    return MetricLogger(emit=log.info).log_every(batches, 50, "decoding")


def _write(rows: list[Transcript], path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with files.atomic_write(path) as temporary:
            temporary.write_text("".join(json_line(asdict(row)) + "\n" for row in rows), encoding="utf-8")
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}. Choose another place with --hypotheses.") from error
