"""`ds-train demo`: generate a corpus, train on one rank, and decode with stock FunASR."""

import argparse
import importlib.util
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch

from ds_train import distributed
from ds_train.checkpoint.exports import require_writable_place
from ds_train.checkpoint.folder import RunFolder
from ds_train.hooks.events import Transcript
from ds_train.monitoring import summary
from ds_train.speech.audio import synthetic
from ds_train.speech.scoring.error_rates import character_errors, word_errors
from ds_train.utils.errors import NEEDS_FUNASR, RunError, UserError
from ds_train.utils.log import log

_SIZES = {"train": 600, "val": 40, "test": 8}
_VOWELS = ("ah", "eh", "ee", "oh", "oo")  # as words: FunASR would join single letters into an abbreviation


def run(arguments: argparse.Namespace) -> int:
    """Generate a corpus, train a tiny Paraformer on it, and print its transcripts and error rates."""
    if importlib.util.find_spec("funasr") is None:
        raise UserError(NEEDS_FUNASR)
    require_writable_place(arguments.output_dir, "Choose another place with --output-dir.")
    if not torch.accelerator.is_available():  # or DeepSpeed warns of it in each of the demo's processes
        os.environ.setdefault("DS_ACCELERATOR", "cpu")
    corpus = arguments.output_dir / "corpus"
    output = arguments.output_dir / "model"

    log.info(f"1. Generating {sum(_SIZES.values())} utterances of synthetic vowels in {corpus}")
    manifests = synthetic.write_corpus(corpus, _SIZES, _VOWELS)

    log.info("2. Training a small Paraformer at ZeRO stage 2\n")
    _train(corpus, output)
    recommended, _ = summary.recommended(RunFolder.existing(output).ledger)
    assert recommended is not None

    log.info(f"\n3. Decoding held-out files with FunASR's AutoModel and {recommended}")
    transcripts = _decode(output / recommended, manifests["test"])
    for transcript in transcripts:
        log.info(f"  {transcript.key}  reference: {transcript.reference:<18} hypothesis: {transcript.hypothesis}")
    log.info(f"Character error rate: {character_errors(transcripts).percent:.1f}%")
    log.info(f"Word error rate: {word_errors(transcripts).percent:.1f}%")
    return 0


def _train(corpus: Path, output: Path) -> None:
    """Train the demo's recipe in a child process, as a user's command would."""
    command = [
        *_launcher(),
        *("--deepspeed_config", "zero2"),
        *("--config-path", str(Path(__file__).parent)),
        *("--config-name", "demo"),
        _override("train_data_set_list", corpus / "train.jsonl"),
        _override("valid_data_set_list", corpus / "val.jsonl"),
        _override("tokenizer_conf.token_list", corpus / "tokens.txt"),
        f"++tokenizer_conf.non_linguistic_symbols=[{','.join(_VOWELS)}]",  # each is then one token
        _override("output_dir", output),
    ]
    status = subprocess.call(command)
    if status != 0:
        raise RunError(f"the demo's training ended with exit code {status}")


def _launcher() -> list[str]:
    """Return the first words of a command line that trains on one rank.

    DeepSpeed's launcher would discard the user's CUDA_VISIBLE_DEVICES when told how many GPUs to take, so it is not
    used if that is set.
    """
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return [sys.executable, "-m", "ds_train"]
    options = ["--quiet", f"--hostfile={os.devnull}", "--num_gpus=1", f"--master_port={distributed.free_port()}"]
    return [sys.executable, "-m", "deepspeed.launcher.runner", *options, "--module", "ds_train"]


def _override(key: str, path: Path) -> str:
    """Return `++key=path`, quoted so that Hydra does not read a comma or a bracket in the path as syntax."""
    escaped = str(path).replace("'", "\\'")
    return f"++{key}='{escaped}'"


def _decode(weights: Path, rows: list[dict[str, Any]]) -> list[Transcript]:
    """Transcribe the rows' audio with FunASR's own `AutoModel` and these weights. Return a `Transcript` per row."""
    from ds_train.backends.funasr.export.funasr_folder import load_as_users_do

    model = load_as_users_do(weights.parent, init_param=str(weights.resolve()))
    transcripts = []
    for row in rows:
        results = model.generate(row["source"])
        transcripts.append(Transcript(row["key"], row["target"], results[0]["text"]))
    return transcripts
