"""Reads a folder of audio or video that has subtitles or transcripts beside it, as `talk.srt` beside `talk.mp4`."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import langcodes

from ds_train.speech.audio.clips import BadUtterance, Clip, has_audio_suffix
from ds_train.speech.corpus import shards
from ds_train.speech.corpus.cue_times import fit_to_pauses
from ds_train.speech.corpus.rows.utterances import utterance_from
from ds_train.speech.corpus.source import Source, Utterance
from ds_train.speech.corpus.text_files import has_cues, join_lines, read_cues, read_transcript
from ds_train.utils.errors import UserError

_SUBTITLES = (".srt", ".vtt")
_TEXT_SUFFIXES = (*_SUBTITLES, ".txt", ".lab")  # the first that a recording has is used
_LANGUAGE = re.compile(r"[a-z]{2}(?:[-_][A-Za-z0-9]+)*")  # as in talk.en.vtt and talk.pt-BR.srt
_LOSSLESS = (".wav", ".flac")


class SidecarSource(Source):
    """Reads each cue of a recording's subtitles as an utterance, or else the whole recording with its transcript.

    A text file that cannot be used costs only its own recording, which is recorded as dropped.
    """

    def recognises(self, path: Path) -> bool:
        """Return whether the path is a recording with a text file, that file, or a folder of them with no manifest.

        If the options allow for audio without text, no text file is needed.
        """
        if path.is_dir():
            may_apply = not shards.has_manifest(path)
        else:
            may_apply = has_audio_suffix(path.name) or path.suffix.lower() in _SUBTITLES
        return may_apply and any(texts or self.options.keeps_unlabelled for _, texts in _recordings(path))

    def files(self, path: Path) -> list[Path]:
        """Return the text files, and then the audio, which also decides the times of subtitles."""
        recordings = _recordings(path)
        return [file for _, texts in recordings for file in texts] + [file for audio, _ in recordings for file in audio]

    def read(self, path: Path) -> Iterator[tuple[int, Utterance]]:
        """Yield the utterances of each recording, with line number 0. Raise a UserError for a mix of splits."""
        recordings = _recordings(path)
        if path.is_dir():
            shards.require_one_split(path, [audio[0] for audio, _ in recordings])
        for (audio, *copies), texts in recordings:
            key = str(audio.relative_to(path).with_suffix("")) if path.is_dir() else audio.stem
            if texts:
                for copy in copies:
                    self.notes.drop(key, copy, 0, "another recording of the same name takes its text")
            try:
                rows = self._rows(audio, texts, key)
            except (UserError, BadUtterance) as error:
                self._drop(key, texts[0] if texts else audio, error)
                continue
            for row in rows:
                yield 0, utterance_from(row | {"source": str(audio.absolute())}, audio, 0, self.options)

    def _rows(self, audio: Path, texts: list[Path], key: str) -> list[dict[str, Any]]:
        """Return a row, without its source, for each utterance of a recording. Raise a UserError if it has none."""
        if len(texts) > 1:
            raise UserError("the recording has several text files of one kind, as for two languages; keep one")
        if not texts:
            if not self.options.keeps_unlabelled:
                raise UserError("the audio has no text file beside it; `ds-train prepare` can transcribe it")
            return [{"key": key, "target": ""}]

        (file,) = texts
        tag = file.stem[len(audio.stem) :].removeprefix(".")
        fields = {"language": tag} if _is_language(tag) and not self.options.ignores("language") else {}
        if file.suffix.lower() not in _SUBTITLES and not has_cues(file):
            join = "\n".join if self.options.keeps_line_breaks else join_lines
            return [{"key": key, "target": join(read_transcript(file)), **fields}]
        cues = fit_to_pauses(read_cues(file), Clip(str(audio)), self.options.raw_rate)
        return [
            {"key": f"{key}_{number:04}", "target": cue.text, "start": cue.start, "end": cue.end, **fields}
            for number, cue in enumerate(cues, start=1)
        ]

    def _drop(self, key: str, file: Path, error: Exception) -> None:
        """Record a recording as dropped. The reason leaves out the file's name, so that equal faults are counted."""
        place = re.match(rf"{re.escape(str(file))}(?:, line (\d+))?: ", str(error))
        reason = " ".join(str(error)[place.end() if place else 0 :].split())
        self.notes.drop(key, file, int(place[1] or 0) if place else 0, reason.removesuffix("."))


def count_recordings_with_text(folder: Path) -> int:
    """Return how many recordings in a folder have a text file beside them."""
    return sum(bool(texts) for _, texts in _recordings(folder))


def _recordings(path: Path) -> list[tuple[list[Path], list[Path]]]:
    """Return the recordings that a path stands for, each as its audio files and its text files of the best kind.

    Several audio files, such as `talk.wav` and `talk.mp4`, are one recording if they would share a text file.
    """
    files = shards.visible_files(path, "**/*") if path.is_dir() else shards.visible_files(path.parent, "*")
    audio = defaultdict(list)
    for file in files:
        if has_audio_suffix(file.name):
            audio[file.with_suffix("")].append(file)

    in_lower_case = {str(name).lower(): name for name in audio}
    texts = defaultdict(list)
    for file in files:
        if file.suffix.lower() in _TEXT_SUFFIXES:
            name = file.with_suffix("")
            if name not in audio and (has_audio_suffix(name.name) or _is_language(name.suffix[1:])):
                name = name.with_suffix("")  # talk.mp3.srt, or talk.en.vtt
            texts[name if name in audio else in_lower_case.get(str(name).lower())].append(file)

    recordings = []
    for name, copies in audio.items():
        if path.is_dir() or path in copies or path in texts[name]:
            own_texts = [path] if path in texts[name] else _of_the_best_kind(texts[name], name)
            copies = [path] if path in copies else sorted(copies, key=lambda file: file.suffix.lower() not in _LOSSLESS)
            recordings += [(copies, own_texts)] if own_texts else [([copy], []) for copy in copies]
    return recordings


def _is_language(tag: str) -> bool:
    """Return whether a part of a file's name is a language's code."""
    return bool(_LANGUAGE.fullmatch(tag)) and langcodes.tag_is_valid(tag[:2])


def _of_the_best_kind(texts: list[Path], name: Path) -> list[Path]:
    """Return those of a recording's text files that are preferred: not empty, by suffix, and with just its name."""
    ranks = {
        file: (not file.stat().st_size, _TEXT_SUFFIXES.index(file.suffix.lower()), file.stem != name.name)
        for file in texts
    }
    return [file for file in texts if ranks[file] == min(ranks.values())]
