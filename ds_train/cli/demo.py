"""`ds-train demo`: generate a corpus, train through the deepspeed launcher, and decode with stock FunASR."""

import argparse
import importlib.util
import subprocess
import sys
from pathlib import Path

from ds_train import distributed
from ds_train.checkpoint.folder import RunFolder
from ds_train.data import synthetic
from ds_train.errors import NEEDS_FUNASR, RunError, UserError
from ds_train.log import log
from ds_train.metrics.error_rates import Transcript, character_errors

_SIZES = {"train": 600, "val": 40, "test": 8}


def run(arguments: argparse.Namespace) -> int:
    if importlib.util.find_spec("funasr") is None:
        raise UserError(NEEDS_FUNASR)
    corpus, output = arguments.output_dir / "corpus", arguments.output_dir / "model"
    log.info(f"1. Generating {sum(_SIZES.values())} utterances of synthetic vowels in {corpus}")
    held_out = synthetic.write_corpus(corpus, _SIZES)["test"]
    log.info("2. Training a small Paraformer at ZeRO stage 2\n")
    _train(corpus, output)
    average = RunFolder.existing(output).ledger.average
    assert average is not None
    log.info(f"\n3. Decoding held-out files with FunASR's AutoModel and {average.name}")
    from ds_train.funasr_compat.exporting import load_as_users_do

    model = load_as_users_do(output, init_param=str((output / average.name).resolve()))
    rows = [Transcript(row["key"], row["target"], model.generate(row["source"])[0]["text"]) for row in held_out]
    for row in rows:
        heard = " ".join(row.hypothesis.replace(" ", "").lower())  # FunASR writes a run of letters as an abbreviation
        log.info(f"  {row.key}  said: {row.reference:<16} heard: {heard}")
    log.info(f"Character error rate: {character_errors(rows).percent:.1f}%")
    return 0


def _train(corpus: Path, output: Path) -> None:
    paths = {
        "train_data_set_list": corpus / "train.jsonl",
        "valid_data_set_list": corpus / "val.jsonl",
        "tokenizer_conf.token_list": corpus / "tokens.txt",
        "output_dir": output,
    }
    launcher = [
        "-m",
        "deepspeed.launcher.runner",
        "--quiet",
        "--num_gpus=1",
        f"--master_port={distributed.free_port()}",
    ]
    recipe = ["--deepspeed_config", "zero2", "--config-path", str(Path(__file__).parent), "--config-name", "demo"]
    quoted = [f"++{key}='" + str(path).replace("'", "\\'") + "'" for key, path in paths.items()]
    status = subprocess.call([sys.executable, *launcher, "--module", "ds_train", *recipe, *quoted])
    if status:
        raise RunError(f"the demo's training ended with status {status}")
