"""Reads lhotse's cuts. Each supervision of a cut is one utterance."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec import structs

from ds_train.speech.corpus.formats.json_lines import first_row, read_rows
from ds_train.speech.corpus.rows.utterances import error_at, utterance_from
from ds_train.speech.corpus.source import Source, Utterance

_CUTS_OF_ONE_RECORDING = ("MonoCut", "MultiCut", "Cut")
_FIELDS = ("language", "speaker", "gender")


class LhotseSource(Source):
    """Reads lhotse's cuts. It also recognises lhotse's other manifests, in order to report that cuts are needed."""

    fingerprints_channels = False  # stored runs have a fingerprint without the channels

    def recognises(self, path: Path) -> bool:
        """Return whether the first JSON row is a cut, a recording or a supervision of lhotse."""
        row = first_row(path)
        is_cut = "supervisions" in row or row.get("type") in ("MixedCut", "PaddingCut", *_CUTS_OF_ONE_RECORDING)
        is_other_manifest = {"sources", "sampling_rate"} <= row.keys() or {"recording_id", "channel"} <= row.keys()
        return "source" not in row and (is_cut or is_other_manifest)

    def read(self, path: Path) -> Iterator[tuple[int, Utterance]]:
        """Yield (the cut's line number, utterance) for each supervision. A cut without one is recorded as dropped.

        If no text is needed, yield one utterance for each whole cut instead.
        """
        for number, cut in read_rows(path):
            try:
                parts = list(self._supervision_rows(cut))
            except ValueError as error:
                raise error_at(path, number, error) from None
            except (LookupError, TypeError, AttributeError) as error:
                raise error_at(path, number, f"not a cut as lhotse writes one ({error!r})") from None
            if not parts:
                self.notes.drop(str(cut["id"]), path, number, "the cut has no supervision")
            for row, channel in parts:
                utterance = utterance_from(row, path, number, self.options)
                clip = structs.replace(utterance.clip, channel=channel)
                yield number, structs.replace(utterance, clip=clip)

    def _supervision_rows(self, cut: dict[str, Any]) -> Iterator[tuple[dict[str, Any], int | None]]:
        """Yield (row, channel) for each supervision of the cut. The channel is the one in the audio file, or None.

        If no text is needed, yield one row for the whole cut instead.
        """
        if not self.options.needs_text and "sources" in cut:  # noise corpora list recordings and not cuts
            cut = cut | {"start": 0, "channel": cut["sources"][0]["channels"][0], "supervisions": [], "recording": cut}
        _require_plain_audio(cut)
        supervisions = cut.get("supervisions") or []
        if not self.options.needs_text:
            supervisions = [{"id": cut["id"], "start": 0, "duration": cut["duration"], "text": ""}]
        for supervision in supervisions:
            if supervision.get("text") is None:
                raise ValueError(f"supervision {supervision['id']} has no text")
            if not self.options.ignores("channel"):
                _require_channel_of_cut(cut, supervision)
            source, channel = _find_source(cut, supervision)
            start = float(cut["start"]) + float(supervision["start"])
            row = {
                **(supervision.get("custom") or {}),
                **{name: supervision.get(name) for name in _FIELDS},
                "key": supervision["id"],
                "source": source,
                "target": supervision["text"],
                "start": max(0, start),
                "end": start + float(supervision["duration"]),
            }
            yield row, channel


def _require_plain_audio(cut: dict[str, Any]) -> None:
    """Raise `ValueError` unless this is a cut of one recording that is not mixed, padded or augmented."""
    name = f"cut {cut['id']}"
    kind = cut.get("type", "MonoCut")
    if kind not in _CUTS_OF_ONE_RECORDING:
        raise ValueError(f"{name} is a {kind}, which is not read. Give the cuts from before mixing or padding.")
    if "supervisions" not in cut and "type" not in cut:
        raise ValueError("these are lhotse's recordings or supervisions. Join them with `lhotse cut simple`.")
    if not cut.get("recording"):
        raise ValueError(f"{name} has features alone, and training needs its recording")
    for transform in cut["recording"].get("transforms") or []:
        if transform["name"] != "Resample":
            raise ValueError(f"{name} has the transform {transform['name']}. Give the cuts from before augmentation.")


def _require_channel_of_cut(cut: dict[str, Any], supervision: dict[str, Any]) -> None:
    """Raise `ValueError` if a cut of one channel of a multi-channel recording has a supervision on another channel.

    The text would be paired with the audio of the other side of a call.
    """
    stated = supervision.get("channel", cut["channel"])
    if isinstance(cut["channel"], list) or cut["channel"] in (stated if isinstance(stated, list) else [stated]):
        return
    if sum(len(source["channels"]) for source in cut["recording"]["sources"]) > 1:
        raise ValueError(
            f"supervision {supervision['id']} is of channel {stated}, and its cut is of channel {cut['channel']}. "
            "Correct one of them. To read the cut's channel, set dataset_conf.columns.channel=null."
        )


def _find_source(cut: dict[str, Any], supervision: dict[str, Any]) -> tuple[str, int | None]:
    """Return the audio file of a supervision, and the channel in that file, or None to mix all.

    A recording may have a separate file for each channel.
    """
    wanted = cut["channel"]
    if isinstance(wanted, list):
        wanted = supervision.get("channel", wanted)
    if not isinstance(wanted, list):
        wanted = [wanted]

    for source in cut["recording"]["sources"]:
        channels = source["channels"]
        if wanted[0] not in channels:
            continue
        if source["type"] == "command":
            raise ValueError(f"the source of cut {cut['id']} is a command, and commands are never run")
        if source["type"] not in ("file", "url"):
            raise ValueError(f"cut {cut['id']} has a source of type {source['type']}; only files and URLs are read")
        if sorted(wanted) == sorted(channels):
            return source["source"], None
        if len(wanted) == 1:
            return source["source"], channels.index(wanted[0])
    raise ValueError(f"cut {cut['id']} needs the channels {wanted}. Give one channel, or all those of one file.")
