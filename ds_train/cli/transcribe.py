"""`ds-train transcribe`: turns audio files into text."""

import argparse
import sys
import time
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import TextIO

from tqdm import tqdm

from ds_train import distributed
from ds_train.checkpoint.exports import require_writable_place
from ds_train.cli import models
from ds_train.speech.audio.clips import default_key, exists, has_audio_suffix, is_url
from ds_train.speech.corpus.shards import visible_files
from ds_train.speech.scoring import subtitles
from ds_train.speech.scoring.transcribing import FileTranscriber, FileTranscript
from ds_train.startup.process import start_process
from ds_train.utils import files, terminal
from ds_train.utils.errors import UserError
from ds_train.utils.log import log
from ds_train.utils.text import counted, json_line, printable

_PROGRESS = "transcribing: {n:,.0f} s of audio in {elapsed}{postfix}"
_SECONDS_BETWEEN_LOG_LINES = 30
_SUBTITLES = {"srt": subtitles.as_srt, "vtt": subtitles.as_vtt}


class _Progress:
    """Shows the files done by all ranks and the audio done by this one: in a bar, or without a terminal in the log."""

    def __init__(self, bar: tqdm, total_files: int) -> None:
        self._bar = bar
        self._total_files = total_files
        self._files = 0
        self._seconds = 0.0
        self._logged = time.monotonic()

    def add_file(self) -> None:
        """Count one finished file."""
        self._files += 1
        self.add_seconds(0)

    def add_seconds(self, seconds: float) -> None:
        """Count transcribed audio, and show the progress."""
        self._seconds += seconds
        files_done = f"{self._files:,} of {counted(self._total_files, 'file')}"
        self._bar.set_postfix_str(files_done, refresh=False)
        self._bar.update(seconds)
        if self._bar.disable and time.monotonic() - self._logged > _SECONDS_BETWEEN_LOG_LINES:
            log.info(f"transcribed {self._seconds:,.0f} s of audio, {files_done}")
            self._logged = time.monotonic()


def run(arguments: argparse.Namespace) -> int:
    """Transcribe each file, print or write its text, and return the exit code. Ranks share the files among them."""
    # A wrong path should not have to wait for the model.
    name = models.split_name(arguments.model, arguments.checkpoint)
    found = [(given, source) for given in arguments.audio for source in _find_audio(given)]
    sources = [source for _, source in found]
    as_subtitles = arguments.format in _SUBTITLES
    destinations = _destinations(found, arguments.output_dir, arguments.format) if arguments.output_dir else {}
    if as_subtitles and len(sources) > 1 and not destinations:
        raise UserError(f"each of the {len(sources):,} recordings needs its own subtitle file. Add --output-dir DIR.")

    stdout = sys.stdout
    with redirect_stdout(sys.stderr):  # the transcripts alone go to standard output
        start_process(keep_freed_memory=True)
        (named,) = models.find([name], arguments)
        loaded = models.load(named, arguments.batch_size, trusts_code=arguments.trust_remote_code)
        window = arguments.window or named.backend.window_seconds(named.folder)
        log.info(f"transcribing with {named.label}; audio that is longer than {window:,.0f} s is split")

        failures = silent = 0
        for result in _transcribe_on_all_ranks(sources, loaded, window, as_subtitles):
            if result.failure:
                failures += 1
                log.warning(result.failure)
                continue
            silent += not result.cues
            if distributed.is_master():
                _deliver(result, arguments.format, named.weight_file, destinations.get(result.source), stdout)
        if silent:
            log.info(f"no speech was found in {counted(silent, 'file')}")
        if destinations:
            log.info(f"wrote {counted(len(sources) - failures, 'file')} into {arguments.output_dir}")
    if failures:
        raise UserError(f"{failures:,} of the {len(sources):,} files could not be transcribed")
    return 0


def _transcribe_on_all_ranks(
    sources: list[str], loaded: models.LoadedModel, window: float, as_subtitles: bool
) -> Iterator[FileTranscript]:
    """Yield every file's transcript in order, on every rank, and show the progress. All ranks must call it."""
    ranks = distributed.world_size()
    with terminal.bar(bar_format=_PROGRESS, disable=None if distributed.is_master() else True) as bar:
        progress = _Progress(bar, len(sources))
        transcriber = FileTranscriber(
            loaded.transcriber, loaded.settings.seed, window, progress.add_seconds, as_subtitles=as_subtitles
        )
        own = transcriber.transcribe(sources[distributed.rank() :: ranks])
        for _ in range(0, len(sources), ranks):
            for transcript in filter(None, distributed.all_gather_object(next(own, None))):
                yield transcript
                progress.add_file()


def _destinations(found: list[tuple[str, str]], folder: Path, kind: str) -> dict[str, Path]:
    """Return the file to write for each recording, given with the argument that named it. A folder's tree is kept.

    Raise a UserError if a file exists already, or if two recordings would get the same one.
    """
    require_writable_place(folder, "Choose another --output-dir.")
    sources_by_path: dict[Path, str] = {}
    for given, source in found:
        root = Path(given).expanduser()
        stem = Path(source).relative_to(root).with_suffix("") if root.is_dir() else default_key(source)
        path = folder / f"{stem}.{'txt' if kind == 'text' else kind}"
        if sources_by_path.setdefault(path, source) != source:
            raise UserError(
                f"{sources_by_path[path]} and {source} would both be written to {path}. Rename one of them."
            )
        if path.exists():
            raise UserError(f"{path} exists, and would be replaced. Move it, or choose another --output-dir.")
    return {source: path for path, source in sources_by_path.items()}


def _deliver(result: FileTranscript, kind: str, checkpoint: str, path: Path | None, stdout: TextIO) -> None:
    """Write a recording's transcript to its own file, or print it if `path` is None."""
    if path:
        _write_file(_formatted(result, kind, checkpoint), path)
    elif kind == "text":
        _write(_as_text(result), stdout, wraps=True)
    else:
        _write(_formatted(result, kind, checkpoint).removesuffix("\n"), stdout, wraps=False)


def _formatted(result: FileTranscript, kind: str, checkpoint: str) -> str:
    """Return the contents of a recording's output file, as plain text, JSON or subtitles."""
    if kind == "json":
        return _as_json(result, checkpoint) + "\n"
    return printable(_SUBTITLES[kind](result.cues) if kind in _SUBTITLES else result.text + "\n")


def _write_file(text: str, path: Path) -> None:
    """Write an output file, and any folders above it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with files.atomic_write(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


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
