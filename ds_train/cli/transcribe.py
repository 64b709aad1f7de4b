"""`ds-train transcribe`: turns audio files into text."""

import argparse
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TextIO

from tqdm import tqdm

from ds_train import distributed
from ds_train.cli import models
from ds_train.speech.audio.clips import exists, has_audio_suffix, is_url
from ds_train.speech.corpus.shards import visible_files
from ds_train.speech.scoring.transcribing import FileTranscriber, FileTranscript
from ds_train.startup.process import start_process
from ds_train.utils import terminal
from ds_train.utils.errors import UserError
from ds_train.utils.log import log
from ds_train.utils.text import json_line, printable

_PROGRESS = "transcribing: {n:,.0f} s of audio in {elapsed}{postfix}"


def run(arguments: argparse.Namespace) -> int:
    """Transcribe each audio file, print a line for it, and return 0. Raise a UserError at the end if any failed."""
    # A wrong path should not have to wait for the model.
    name = models.split_name(arguments.model, arguments.checkpoint)
    sources = [source for given in arguments.audio for source in _find_audio(given)]

    results = sys.stdout
    with redirect_stdout(sys.stderr):  # the transcripts alone go to standard output
        start_process(keep_freed_memory=True)
        (named,) = models.find([name], arguments)
        if not distributed.is_master():
            return 0
        loaded = models.load(named, arguments.batch_size, trusts_code=arguments.trust_remote_code)
        window = arguments.window or named.backend.window_seconds(named.folder)
        log.info(f"transcribing with {named.label}; audio that is longer than {window:,.0f} s is split")

        failures = 0
        with terminal.bar(bar_format=_PROGRESS) as bar:
            transcripts = FileTranscriber(loaded.decoder, window, bar.update).transcribe(sources)
            for done, result in enumerate(transcripts, start=1):
                bar.set_postfix_str(f"{done:,} of {len(sources):,} files", refresh=False)
                if result.failure:
                    failures += 1
                    log.warning(result.failure)
                else:
                    line = _as_json(result, named.weight_file) if arguments.json else _as_text(result)
                    _write(line, results, wraps=not arguments.json)
    if failures:
        raise UserError(f"{failures:,} of the {len(sources):,} files could not be transcribed")
    return 0


def _find_audio(given: str) -> list[str]:
    """Return the audio files that an argument stands for: a file, a URL, or all those under a folder."""
    path = Path(given).expanduser()
    if path.is_dir():
        found = [str(file) for file in visible_files(path, "**/*") if has_audio_suffix(file.name)]
        if not found:
            raise UserError(f"there is no audio file in {given}, or in any folder within it")
        return found
    if is_url(given):
        return [given]
    if not exists(str(path)):
        raise UserError(f"audio file not found: {given}")
    return [str(path)]


def _as_text(result: FileTranscript) -> str:
    """Format a file's name and transcript as one line, with a tab between them."""
    source = " ".join(result.source.replace("\t", " ").splitlines())  # a line is a file
    return printable(f"{source}\t{result.text}")


def _as_json(result: FileTranscript, checkpoint: str) -> str:
    """Format a file's name, transcript and duration, and the checkpoint used, as one line of JSON."""
    values = {
        "source": result.source,
        "text": result.text,
        "seconds": round(result.seconds, 3),
        "checkpoint": checkpoint,
    }
    return json_line(values)


def _write(line: str, stream: TextIO, *, wraps: bool) -> None:
    """Print a line of output without breaking the progress bar.

    Unlike with a log message, a failure to write it is an error.
    """
    if wraps and stream.isatty():
        line = terminal.wrapped(line, terminal.width())
    with tqdm.external_write_mode():
        print(line, file=stream, flush=True)
