"""`ds-train evaluate`."""

import argparse
import heapq
import sys
from collections.abc import Iterable
from contextlib import redirect_stdout
from dataclasses import asdict, dataclass
from pathlib import Path

from ds_train import backends, distributed
from ds_train.backends.names import names_whisper
from ds_train.checkpoint import files
from ds_train.checkpoint.folder import NEWEST
from ds_train.config.parsing import parse_settings
from ds_train.data.corpus import Corpus
from ds_train.errors import UserError
from ds_train.hooks.events import Transcript
from ds_train.log import log
from ds_train.metrics.meters import MetricLogger
from ds_train.speech.decoding import SpeechDecoder, gather_transcripts
from ds_train.speech.error_rates import Errors, character_errors, word_errors
from ds_train.speech.sources import find_paths
from ds_train.startup.process import start_process
from ds_train.text import json_line

_WORST_SHOWN = 10
_NO_LENGTH_LIMITS = {"max_source_length": 1e9, "max_target_length": 1e9, "max_token_length": 1e9}


@dataclass(frozen=True)
class _Result:
    errors: dict[str, Errors]  # "cer" and "wer"
    worst: list[Transcript]
    utterances: int
    unreadable: int
    hypotheses: Path


def run(arguments: argparse.Namespace) -> int:
    if not (Path(arguments.model_dir).is_dir() or names_whisper({"model": arguments.model_dir})):
        raise UserError(f"model folder not found: {arguments.model_dir}")
    find_paths(arguments.manifest)  # a wrong path should not have to wait for the model

    with redirect_stdout(sys.stderr):  # the result alone goes to standard output
        start_process(keep_freed_memory=True)
        decoder, corpus = _open_model_and_corpus(arguments)
        transcripts = _transcribe(decoder, corpus)
    if not distributed.is_master():
        return 0

    result = _score(transcripts, corpus.size, _hypotheses_path(arguments))
    if arguments.json:
        _print_json(result)
    else:
        _print_text(result, arguments.manifest)
    _write_hypotheses(transcripts, result.hypotheses)
    return 0


def _open_model_and_corpus(arguments: argparse.Namespace) -> tuple[SpeechDecoder, Corpus]:
    from ds_train.engine import runtime  # it imports DeepSpeed, which prints unless `start_process` was first

    backend = backends.for_model(arguments.model_dir)
    folder = backend.find_model(arguments.model_dir)
    recipe = backend.read_model_folder(folder)
    if arguments.language:
        recipe["language"] = arguments.language
    recipe["dataset_conf"] = (recipe.get("dataset_conf") or {}) | _NO_LENGTH_LIMITS
    if arguments.trust_remote_code:
        backend.import_remote_code(recipe)
    elif "remote_code" in recipe:
        log.warning(f"the model was trained with {recipe['remote_code']}, which only --trust-remote-code imports")
    settings = parse_settings(recipe)
    model = backend.build_model(recipe)

    batch_size = arguments.batch_size or settings.train_conf.decode_batch_size
    decoder = SpeechDecoder(model.as_transcriber(runtime.device(), batch_size), settings.seed)
    weights = backend.read_weights(folder, arguments.checkpoint or Path(recipe["init_param"]).name)
    decoder.load(weights.items())
    missing = [name for name, _ in model.module.named_parameters() if name not in weights]
    if missing:
        raise UserError(f"the weights lack {len(missing)} of the model's tensors, such as {missing[0]}")

    return decoder, Corpus([model.open_for_decoding(arguments.manifest, settings)])


def _transcribe(decoder: SpeechDecoder, corpus: Corpus) -> list[Transcript]:
    transcripts = gather_transcripts(decoder.transcribe_own_share(corpus, _with_progress))
    if not transcripts:
        raise UserError(f"no utterance of {corpus.name} can be read")
    unreadable = corpus.size - len(transcripts)
    if unreadable:
        log.warning(f"{unreadable} utterances cannot be read or used, and are not scored; `ds-train check` lists them")
    return transcripts


def _with_progress(batches: list[list[int]]) -> Iterable[list[int]]:
    return MetricLogger(emit=log.info).log_every(batches, 50, "decoding")


def _score(transcripts: list[Transcript], total: int, hypotheses: Path) -> _Result:
    errors_of_each = [character_errors([transcript]) for transcript in transcripts]
    wrong = [number for number, errors in enumerate(errors_of_each) if errors.total > 0]
    worst = heapq.nlargest(_WORST_SHOWN, wrong, key=lambda number: errors_of_each[number].total)
    return _Result(
        errors={"cer": sum(errors_of_each, Errors()), "wer": word_errors(transcripts)},
        worst=[transcripts[number] for number in worst],
        utterances=len(transcripts),
        unreadable=total - len(transcripts),
        hypotheses=hypotheses,
    )


def _print_json(result: _Result) -> None:
    values = {
        **{name: errors.percent for name, errors in result.errors.items()},
        **{f"{name}_counts": asdict(errors) for name, errors in result.errors.items()},
        "utterances": result.utterances,
        "unreadable": result.unreadable,
        "hypotheses": str(result.hypotheses),
        "worst": [asdict(transcript) for transcript in result.worst],
    }
    print(json_line(values))


def _print_text(result: _Result, manifest: Path) -> None:
    log.info(f"{result.utterances:,} utterances of {manifest}")
    for name, errors in result.errors.items():
        log.info(
            f"{name.upper()} {errors.percent:.2f}% of {errors.length:,}: {errors.substitutions:,} substitutions, "
            f"{errors.deletions:,} deletions, {errors.insertions:,} insertions"
        )
    if result.worst:
        log.info("worst utterances:")
    for transcript in result.worst:
        log.info(f"  {transcript.key}\n    reference:  {transcript.reference}\n    hypothesis: {transcript.hypothesis}")
    log.info(f"hypotheses: {result.hypotheses}")


def _hypotheses_path(arguments: argparse.Namespace) -> Path:
    if arguments.hypotheses:
        return arguments.hypotheses
    folder = Path(arguments.model_dir)
    if not folder.is_dir():  # a hub's model, whose folder is not ours to write in
        return Path("evaluation") / f"{arguments.manifest.stem}.{folder.name}.jsonl"
    checkpoint = Path(arguments.checkpoint or NEWEST).name
    return folder / "evaluation" / f"{arguments.manifest.stem}.{checkpoint}.jsonl"


def _write_hypotheses(transcripts: list[Transcript], path: Path) -> None:
    text = "".join(json_line(asdict(transcript)) + "\n" for transcript in transcripts)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with files.atomic_write(path) as temporary:
            temporary.write_text(text, encoding="utf-8")
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}. Choose another place with --hypotheses.") from error
