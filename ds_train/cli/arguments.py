"""The commands' arguments, and their help texts."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from ds_train.utils.errors import closest
from ds_train.utils.text import printable

HUBS = ("hf", "huggingface", "ms", "modelscope")  # as FunASR spells them

_COMMANDS = {
    "train": "train a FunASR recipe, or tune a released model (the default command)",
    "prepare": "cut long recordings, find wrong labels, and transcribe audio that has no text",
    "check": "check the settings and the data, without training",
    "doctor": "test this machine or cluster: versions, devices, network and a small training run",
    "demo": "train and decode a tiny model on generated speech",
    "status": "show whether a run is still going, its progress and its scores",
    "average": "average the checkpoints of an output folder",
    "export": "write a run's best weights as a folder for FunASR, transformers or another runtime",
    "evaluate": "measure a model's CER and WER on a corpus, or compare two models",
    "transcribe": "turn audio files, or folders of them, into text",
    "report": "write an HTML page about one or more runs",
}
_TRAINING_HELP = """\
examples:
  Fine-tune Whisper with your own learning rate, and export the result:

    ds-train train ++model=openai/whisper-tiny ++language=en ++output_dir=exp \\
        ++train_data_set_list=train.jsonl ++valid_data_set_list=val.jsonl \\
        ++optim_conf.lr=1e-5 ++train_conf.max_epoch=2
    ds-train export exp tuned

  Each line of train.jsonl is one recording and its transcript:

    {"source": "wav/0001.wav", "target": "what is said"}

  Train the FunASR recipe conf/my_recipe.yaml on all GPUs, at ZeRO stage 2:

    deepspeed launch/train.py --deepspeed_config ds_configs/zero2.json \\
        --config-path conf --config-name my_recipe ++output_dir=exp \\
        ++train_data_set_list=train.jsonl ++valid_data_set_list=val.jsonl

the settings that people change most (docs/settings.md lists them all):
  ++model=NAME                   the model to start from: a hub name or a folder
  ++train_data_set_list=PATH     the training data
  ++valid_data_set_list=PATH     chooses the best checkpoint; auto holds out 5%
  ++output_dir=DIR               where the run is saved (default: exp)
  ++language=CODE                the spoken language, if the model takes one
  ++optim_conf.lr=RATE           the learning rate (whisper-tiny: 4e-5)
  ++train_conf.max_epoch=N       passes over the training data (Whisper: 3)
  ++dataset_conf.batch_size=N    per GPU, or auto (Whisper: 6 utterances)
  ++train_conf.accum_grad=N      the batches per GPU in one optimizer step
  ++train_conf.use_bf16=true     train in bfloat16

To resume a run, give the same command again. To try other settings, choose a
new output_dir.
"""
_CHECKPOINT_HELP = "a weight file in the folder (default: the one that `ds-train status` recommends)"
_OUTPUT_DIR_HELP = "the output folder of a training run"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Print the usage and the error, with secrets masked, and exit with code 2."""
        super().error(printable(message))  # it quotes the arguments


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """Parse a command line. The command's name goes into `command`, and is `train` if the line names none."""
    parser = _Parser(
        prog="ds-train",
        description="Train and fine-tune the speech recognition models of FunASR and of transformers, with DeepSpeed.",
        epilog="`ds-train train --help` shows a whole example.",
    )
    commands = _add_commands(parser)

    # The deepspeed launcher puts --local_rank before everything else. LOCAL_RANK says the same.
    words = [word for word in argv if not word.startswith(("--local_rank=", "--local-rank="))]
    if not words or words[0] in ("-h", "--help"):
        return parser.parse_args(words)  # prints the usage or the help, and exits

    if words[0] in commands:
        command = words.pop(0)
    else:
        _reject_misspelt_command(parser, words[0])
        command = "train"
    # Overrides may stand between options, which argparse allows only in a parser that has no subcommands.
    if command in ("train", "check"):
        _reject_settings_as_flags(commands[command], words)
    arguments = commands[command].parse_intermixed_args(words, argparse.Namespace(command=command))
    if command in ("train", "check") and arguments.hub:
        arguments.overrides = [*arguments.overrides, f"++hub={arguments.hub}"]
    return arguments


def _reject_settings_as_flags(parser: argparse.ArgumentParser, words: list[str]) -> None:
    """Exit with the right spelling if a setting is written as a flag, such as `--learning_rate`."""
    _, unknown = parser.parse_known_intermixed_args(words)
    for flag in (word.partition("=")[0] for word in unknown if word.startswith("--")):
        from ds_train.config.misnamed import our_name_for  # too slow to import for --help

        ours = our_name_for(flag.removeprefix("--").replace("-", "_"))
        if ours:
            parser.error(f"{flag} is not an option. Write ++{ours}=VALUE.")


def _reject_misspelt_command(parser: argparse.ArgumentParser, word: str) -> None:
    """Exit with a suggestion if the word is close to a command's name."""
    if not word.isalpha():  # an option or an override
        return
    match = closest(word, _COMMANDS, cutoff=0.6)
    if match:
        parser.error(f"{word} is not a command. Did you mean {match}?")


def _add_commands(parser: argparse.ArgumentParser) -> dict[str, argparse.ArgumentParser]:
    """Add each command with its arguments, and return their parsers by name."""
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    commands = {}
    for name, summary in _COMMANDS.items():
        commands[name] = subparsers.add_parser(name, help=summary, description=summary)
    _add_training_arguments(commands["train"])
    _add_training_arguments(commands["check"])
    commands["train"].epilog = _TRAINING_HELP
    commands["train"].formatter_class = argparse.RawDescriptionHelpFormatter
    commands["check"].epilog = "It takes the same arguments as `ds-train train`, whose --help has examples."
    _add_doctor_arguments(commands["doctor"])
    commands["demo"].add_argument(
        "--output-dir", type=Path, default=Path("demo_output"), help="where to write (default: %(default)s)"
    )
    _add_folder_arguments(commands)
    _add_prepare_arguments(commands["prepare"])
    _add_evaluate_arguments(commands["evaluate"])
    _add_transcribe_arguments(commands["transcribe"])
    return commands


def _add_training_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments that `train` and `check` share: the recipe, its overrides and the DeepSpeed JSON."""
    parser.add_argument(
        "overrides", nargs="*", metavar="++KEY=VALUE", help="a setting, which overrides the recipe's value"
    )
    parser.add_argument("--config-path", "-cp", metavar="DIR", help="the folder of a YAML recipe, if you have one")
    parser.add_argument("--config-name", "-cn", metavar="NAME", help="the recipe's file name, without .yaml")
    parser.add_argument(
        "--deepspeed_config",
        "--deepspeed-config",
        metavar="FILE",
        help="a DeepSpeed JSON file, or the name of one in ds_configs/, such as zero2",
    )
    parser.add_argument("--hub", choices=HUBS, help="where to fetch a model by its name; the same as ++hub")
    parser.add_argument("--deepspeed", action="store_true", help="ignored, because DeepSpeed is always used")
    parser.add_argument("--local_rank", "--local-rank", type=int, help="ignored; launchers add it")


def _add_doctor_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of the `doctor` command to its parser."""
    parser.add_argument("folder", type=Path, nargs="?", help="a folder that all ranks must see and be able to write in")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.add_argument(
        "--timeout",
        type=_positive,
        default=30,
        metavar="SECONDS",
        help="how long to wait for another rank, for NCCL or gloo, or for the folder (default: %(default)s)",
    )
    parser.add_argument("--no-speed", action="store_true", help="on a GPU, do not time compiling and CUDA graphs")


def _add_folder_arguments(commands: dict[str, argparse.ArgumentParser]) -> None:
    """Add the arguments of the commands that work on an output folder: status, average, export and report."""
    status = commands["status"]
    status.add_argument("output_dir", type=Path, help=_OUTPUT_DIR_HELP)
    status.add_argument("--json", action="store_true", help="print the result as JSON")

    average = commands["average"]
    average.add_argument("output_dir", type=Path, help=_OUTPUT_DIR_HELP)
    average.add_argument(
        "--n", type=_positive, help="how many checkpoints to average (default: the run's avg_nbest_model)"
    )
    average.add_argument("--by", choices=["best", "last"], default="best", help="which ones to take (default: best)")

    export = commands["export"]
    export.add_argument("output_dir", type=Path, help=_OUTPUT_DIR_HELP)
    export.add_argument("dest", type=Path, help="the folder to write, which must be new or empty")
    export.add_argument(
        "--checkpoint",
        metavar="NAME",
        help=_CHECKPOINT_HELP,
    )
    export.add_argument(
        "--format",
        choices=["funasr", "onnx", "sherpa", "ct2"],
        help="ct2 is for faster-whisper, and sherpa for sherpa-onnx (default: the format of the model's own library)",
    )
    export.add_argument("--quantize", choices=["int8"], help="store the weights in 8 bits (onnx, sherpa and ct2)")
    verifying = export.add_mutually_exclusive_group()
    verifying.add_argument(
        "--verify",
        type=Path,
        metavar="CORPUS",
        help="the speech on which to compare the export with torch (default: the run's validation set)",
    )
    verifying.add_argument("--no-verify", action="store_true", help="do not compare the export with torch on speech")
    export.add_argument("--accept-loss", action="store_true", help="export it even if it is clearly worse than torch")
    export.add_argument("--merge-lora", action="store_true", help="merge the LoRA adapters into the base weights")
    export.add_argument("--trust-remote-code", action="store_true", help="import the folder's own model code")

    report = commands["report"]
    report.add_argument("output_dirs", type=Path, nargs="+", metavar="output_dir", help=_OUTPUT_DIR_HELP)
    report.add_argument(
        "--output", "-o", type=Path, metavar="FILE", help="the file to write (default: report.html in the first folder)"
    )


def _column(text: str) -> tuple[str, str | None]:
    """Parse `--column ROLE=NAME` into (role, name of the corpus's column). The name "null" becomes None."""
    role, _, name = text.partition("=")
    if not name:
        raise argparse.ArgumentTypeError("write ROLE=NAME, as in target=clean or start=null")
    return role, None if name == "null" else name


def _add_column_argument(parser: argparse.ArgumentParser, more_help: str = "") -> None:
    """Add `--column`, which stands for `dataset_conf.columns`."""
    parser.add_argument(
        "--column",
        action="append",
        type=_column,
        default=[],
        metavar="ROLE=NAME",
        help="which column to use, by name or number: target=clean reads the transcripts from `clean`, and start=null "
        f"ignores times{more_help}",
    )


def _add_prepare_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of the `prepare` command to its parser."""
    _add_model_arguments(parser)
    parser.add_argument(
        "source", type=Path, help="a recording, a folder of recordings with or without texts, or a corpus in any format"
    )
    parser.add_argument("dest", type=Path, help="the folder for clean.jsonl, rejected.jsonl and review.html")
    _add_column_argument(parser, "; target=null ignores all texts, so that the model writes new ones")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.epilog = (
        "A long recording is cut into spans, each with its words of the transcript. A labelled clip is rejected if its "
        "label is probably wrong. Audio without text is transcribed. To carry on after a stop, give the same command."
    )


def _add_evaluate_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of the `evaluate` command to its parser."""
    _add_model_arguments(parser)
    parser.add_argument(
        "manifest", type=Path, metavar="corpus", help="recordings with their transcripts, in any training format"
    )
    parser.add_argument("--against", metavar="MODEL", help="another model, to say whether this one is better")
    _add_column_argument(parser)
    parser.add_argument(
        "--words",
        type=Path,
        metavar="FILE",
        help="your own terms, one on each line, to count their recall and false alarms",
    )
    parser.add_argument("--by", metavar="FIELD", help="split the rates by a field, such as speaker, or by duration")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.add_argument(
        "--hypotheses",
        type=Path,
        metavar="FILE",
        help="where to save all transcripts (default: a file in ./evaluation/)",
    )


def _add_transcribe_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of the `transcribe` command to its parser."""
    _add_model_arguments(parser)
    parser.add_argument("audio", nargs="+", help="files, or folders of them")
    output = parser.add_mutually_exclusive_group()
    output.add_argument(
        "--format",
        choices=["text", "json", "srt", "vtt"],
        default="text",
        help="srt and vtt are subtitles (default: text)",
    )
    output.add_argument("--json", dest="format", action="store_const", const="json", help="the same as --format json")
    parser.add_argument(
        "--output-dir", type=Path, metavar="DIR", help="write one file for each recording, and print none"
    )
    parser.add_argument(
        "--window", type=_positive, metavar="SECONDS", help="split audio that is longer than this, at its pauses"
    )


def _add_model_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments that choose a model and how it decodes."""
    parser.add_argument(
        "model", help="a run's folder, a checkpoint file, an export, or a hub name such as openai/whisper-tiny"
    )
    parser.add_argument(
        "--checkpoint",
        metavar="NAME",
        help=_CHECKPOINT_HELP,
    )
    parser.add_argument("--hub", choices=HUBS, help="where to fetch a model by its name (default: the run's hub)")
    parser.add_argument("--language", help="the spoken language, unless a corpus states it (default: as in training)")
    parser.add_argument(
        "--itn",
        action=argparse.BooleanOptionalAction,
        help="SenseVoice and Fun-ASR-Nano: write punctuation and digits (default: as in training)",
    )
    parser.add_argument(
        "--batch-size", type=_positive, help="utterances decoded at once (default: the recipe's decode_batch_size)"
    )
    parser.add_argument("--trust-remote-code", action="store_true", help="import the folder's own model code")


def _positive(text: str) -> int:
    """Parse a whole number of at least 1."""
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not {text}")
    return int(text)
