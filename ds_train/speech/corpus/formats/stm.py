"""Reads NIST's STM files, as in TED-LIUM. Each line has a recording, channel, speaker, start, end and text."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from msgspec import structs

from ds_train.speech.audio.clips import has_audio_suffix
from ds_train.speech.corpus import shards
from ds_train.speech.corpus.rows.channels import HOW_TO_MIX
from ds_train.speech.corpus.rows.utterances import error_at, utterance_from
from ds_train.speech.corpus.source import Source, Utterance
from ds_train.utils.text import read_lines

_LINE = re.compile(r"(\S+)\s+(\S+)\s+(\S+)\s+([\d.,]+)\s+([\d.,]+)(?:\s+<[^<>]*>(?=\s|$))?(\s.*|)")
_NOT_A_WORD = re.compile(r"<(?:sil|unk)>|\{[A-Z]+\}|(?<=\S)\(\d\)")  # TED-LIUM's pauses, noises and pronunciations
_COMMENT = ";;"
_NOT_A_TRANSCRIPT = "ignore_time_segment_in_scoring"
_CHANNELS = {"a": 0, "b": 1, "1": 0, "2": 1}


class StmSource(Source):
    """Reads an STM file, or a folder of them. The audio is in the same folder, below it, or in a folder beside it."""

    def recognises(self, path: Path) -> bool:
        """Return whether the path is an STM file, or a folder that has some and no manifest."""
        return bool(not (path.is_dir() and shards.has_manifest(path)) and self.files(path))

    def files(self, path: Path) -> list[Path]:
        """Return the STM files."""
        files = shards.visible_files(path, "**/*") if path.is_dir() else [path]
        return [file for file in files if file.suffix.lower() == ".stm"]

    def read(self, path: Path) -> Iterator[tuple[int, Utterance]]:
        """Yield each segment that has a transcript. Raise a UserError if a folder holds several splits."""
        files = self.files(path)
        if path.is_dir():
            shards.require_one_split(path, files)
        recordings = {folder: _recordings_near(folder) for folder in {file.parent for file in files}}
        for file in files:
            for number, utterance in self._read_file(file, recordings[file.parent]):
                yield (0 if path.is_dir() else number), utterance

    def _read_file(self, file: Path, recordings: dict[str, list[Path]]) -> Iterator[tuple[int, Utterance]]:
        """Yield the segments of one file with their line numbers."""
        segments = list(_parse(file))
        channels = _CHANNELS | ({"0": 0, "1": 1} if any(cells[1] == "0" for _, cells in segments) else {})
        for number, (recording, channel, speaker, start, end, text) in segments:
            text = " ".join(_NOT_A_WORD.sub("", text).split())
            if text.lower() in ("", _NOT_A_TRANSCRIPT):
                continue
            source, *namesakes = recordings.get(recording, [file.with_name(recording)])
            if namesakes:
                raise error_at(
                    file,
                    number,
                    f"{source} and {namesakes[0]} could each be its audio. Put this file beside the right one.",
                )
            row = {
                "key": f"{recording}-{channel}-{start}",
                "source": str(source.absolute()),
                "target": text,
                "speaker": speaker,
            }
            span = {"start": start.replace(",", "."), "end": end.replace(",", ".")}
            utterance = utterance_from(row | span, file, number, self.options)
            if not self.options.ignores("channel"):
                if channel.lower() not in channels:
                    raise error_at(file, number, f"the channel must be A, B, 1 or 2, not {channel[:40]}. {HOW_TO_MIX}")
                clip = structs.replace(utterance.clip, channel=channels[channel.lower()])
                utterance = structs.replace(utterance, clip=clip)
            yield number, utterance


def _parse(file: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield the number and the six fields of each line that is not a comment. A label such as `<o,f0>` is left out."""
    for number, line in read_lines(file):
        if line.startswith(_COMMENT):
            continue
        match = _LINE.fullmatch(line)
        if match is None:
            raise error_at(
                file, number, f"expected: recording channel speaker start end text. {_COMMENT} starts a comment."
            )
        yield number, [field.strip() for field in match.groups()]


def _recordings_near(folder: Path) -> dict[str, list[Path]]:
    """Return the nearest audio file in, below or beside a folder, under its name with and without the suffix.

    Files of that same name in other folders that are just as near follow it.
    """
    above = folder.absolute().parent
    recordings: dict[str, list[Path]] = {}
    for place, pattern in ((above, "*/*"), (above, "*"), (folder, "**/*"), (folder, "*")):  # the nearest comes last
        by_name = defaultdict(list)
        for file in shards.visible_files(place, pattern):
            if has_audio_suffix(file.name):
                by_name[file.name].append(file)
        recordings |= {key: same for name, same in by_name.items() for key in (Path(name).stem, name)}
    return recordings
