"""`ds-train evaluate`."""

import argparse
import json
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
from ds_train.log import log, printable, quietly
from ds_train.loop.decoding import Decoding, from_all_ranks
from ds_train.metrics.error_rates import Transcript, character_errors, word_errors
from ds_train.metrics.meters import MetricLogger

_WORST = 10
_NO_LENGTH_LIMITS = {"max_source_length": 1e9, "max_target_length": 1e9, "max_token_length": 1e9}


def run(arguments: argparse.Namespace) -> int:
    with redirect_stdout(sys.stderr):  # the result alone goes to standard output
        rows, total = _transcribe(arguments)
    if not distributed.is_master():
        return 0
    name = f"{arguments.manifest.stem}.{Path(arguments.checkpoint or NEWEST).name}.jsonl"
    path = arguments.hypotheses or arguments.model_dir / "evaluation" / name
    worst = sorted(
        (row for row in rows if character_errors([row]).total), key=lambda row: -character_errors([row]).total
    )
    rates = {"cer": character_errors(rows), "wer": word_errors(rows)}
    if arguments.json:
        result = {name: errors.percent for name, errors in rates.items()}
        details = {f"{name}_counts": asdict(errors) for name, errors in rates.items()}
        counts = {"utterances": len(rows), "unreadable": total - len(rows), "hypotheses": str(path)}
        print(
            printable(
                json.dumps(
                    result | details | counts | {"worst": [asdict(row) for row in worst[:_WORST]]}, ensure_ascii=False
                )
            )
        )
    else:
        log.info(f"{len(rows):,} utterances of {arguments.manifest}")
        for name, errors in rates.items():
            log.info(
                f"{name.upper()} {errors.percent:.2f}% of {errors.length:,}: {errors.substitutions:,} substitutions, "
                f"{errors.deletions:,} deletions, {errors.insertions:,} insertions"
            )
        for number, row in enumerate(worst[:_WORST]):
            heading = "worst utterances:\n" * (number == 0)
            log.info(f"{heading}  {row.key}\n    reference:  {row.reference}\n    hypothesis: {row.hypothesis}")
        log.info(f"hypotheses: {path}")
    _write(rows, path)
    return 0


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
        with files.replacing(path) as temporary:
            lines = (json.dumps(asdict(row), ensure_ascii=False) + "\n" for row in rows)
            temporary.write_text("".join(lines), encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}. Choose another place with --hypotheses.") from error
