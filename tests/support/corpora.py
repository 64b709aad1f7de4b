"""Writes one corpus in each format. A writer takes a folder and the rows of a JSONL, and gives the path to train on."""

import csv
import gzip
import io
import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import soundfile

from tests.support.runs import write_lines


def copied(rows, folder):
    """The names of the audio files, which are now in the folder."""
    folder.mkdir(parents=True, exist_ok=True)
    return [Path(shutil.copy(row["source"], folder)).name for row in rows]


def write_table(path, header, lines, **options):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, **options).writerows([header, *lines])
    return path


def write_tar(path, members, mode="w"):
    with tarfile.open(path, mode) as archive:
        for name, content in members:
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return path


def write_parquet(path, rows, **options):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path, **options)
    return path


def gzipped(path):
    packed = path.with_name(f"{path.name}.gz")
    packed.write_bytes(gzip.compress(path.read_bytes()))
    path.unlink()
    return packed


def audio_bytes(row):
    return Path(row["source"]).read_bytes()


def as_flac(row):
    file = io.BytesIO()
    soundfile.write(file, *soundfile.read(row["source"], dtype="int16"), format="FLAC")
    return file.getvalue()


def in_shards(rows, size=3):
    """Forty rows make more than ten, so that their order as text is not their order as numbers."""
    return enumerate(rows[first : first + size] for first in range(0, len(rows), size))


def one_recording(rows, path):
    """The utterances with noise between them, in the second of two channels. Gives each one's start and duration."""
    noise = np.random.default_rng(0).integers(-9000, 9000, 4000, np.int16)
    parts = []
    spans = []
    for row in rows:
        samples, rate = soundfile.read(row["source"], dtype="int16")
        parts.append(noise)
        spans.append((sum(map(len, parts)) / rate, len(samples) / rate))
        parts.append(samples)
    speech = np.concatenate(parts)
    soundfile.write(path, speech, rate)
    soundfile.write(path.with_stem("stereo"), np.stack([speech[::-1], speech], axis=1), rate)
    return spans


def table(folder, rows):
    lines = [(row["target"], "Ann", row["source"]) for row in rows]
    return write_table(folder / "a.csv", ["Transcript", "Speaker", "File Name"], lines)


def common_voice(folder, rows):
    lines = [("c1", name, row["target"], 2, "") for name, row in zip(copied(rows, folder / "clips"), rows, strict=True)]
    return write_table(
        folder / "train.tsv", ["client_id", "path", "sentence", "up_votes", "age"], lines, delimiter="\t"
    )


def audio_folder(folder, rows):
    lines = [(f"data/{name}", row["target"]) for name, row in zip(copied(rows, folder / "data"), rows, strict=True)]
    return write_table(folder / "metadata.csv", ["file_name", "transcription"], lines).parent


def audio_folder_jsonl(folder, rows):
    lines = [{"file_name": name, "text": row["target"]} for name, row in zip(copied(rows, folder), rows, strict=True)]
    return write_lines(folder / "metadata.jsonl", lines).parent


def nemo(folder, rows):
    lines = [
        {"audio_filepath": row["source"], "duration": soundfile.info(row["source"]).duration, "text": row["target"]}
        for row in rows
    ]
    return write_lines(folder / "a.json", lines)


def nemo_spans(folder, rows):
    lines = [
        {"audio_filepath": "long.wav", "offset": offset, "duration": duration, "text": row["target"]}
        for row, (offset, duration) in zip(rows, one_recording(rows, folder / "long.wav"), strict=True)
    ]
    return write_lines(folder / "a.json", lines)


def wenet_list(folder, rows):
    (folder / "data/train").mkdir(parents=True)
    names = copied(rows, folder / "wav")
    lines = [
        {"key": row["key"], "wav": f"wav/{name}", "txt": row["target"]} for name, row in zip(names, rows, strict=True)
    ]
    return write_lines(folder / "data/train/data.list", lines)


def wenet_shards(folder, rows):
    (folder / "data/shards").mkdir(parents=True)
    names = []
    for number, shard in in_shards(rows):
        members = []
        for row in shard:
            members += [(f"a/s.{row['key']}.txt", row["target"].encode()), (f"a/s.{row['key']}.wav", audio_bytes(row))]
        names.append(f"data/shards/shards_{number:09d}.tar")
        write_tar(folder / names[-1], members)
    (folder / "data/data.list").write_text("\n".join(names))
    return folder / "data/data.list"


def webdataset(folder, rows):
    for number, shard in in_shards(rows):
        members = []
        for row in shard:
            described = json.dumps({"text": row["target"], "start": 31.5, "end": 33.0})
            members += [(f"{row['key']}.audio.flac", as_flac(row)), (f"{row['key']}.json", described.encode())]
        write_tar(folder / f"shard-{number}.tar", members)
    return folder / "shard-*.tar"


def lhotse_cut(path, supervisions, start=0.0, channels=(0,), **more):
    source = {"type": "file", "channels": list(channels), "source": str(path)}
    recording = {"id": "r", "sources": [source], "sampling_rate": 16000}
    cut = {"id": "c", "start": start, "duration": 99.0, "channel": channels[-1], "supervisions": supervisions}
    return cut | {"recording": recording, "type": "MonoCut"} | more


def lhotse(folder, rows):
    spans = one_recording(rows, folder / "long.wav")
    supervisions = [
        {"id": row["key"], "start": start - 0.125, "duration": duration, "channel": 1, "text": row["target"]}
        for row, (start, duration) in zip(rows, spans, strict=True)
    ]
    cuts = [lhotse_cut(folder / "stereo.wav", some, 0.125, (0, 1)) for _, some in in_shards(supervisions)]
    return gzipped(write_lines(folder / "cuts.jsonl", cuts))


def kaldi_archive(folder, rows, only_wav=False):
    """Half as Kaldi writes audio, and half as kaldiio does."""
    entries = []
    with (folder / "wav.ark").open("wb") as archive:
        for number, row in enumerate(rows):
            archive.write(f"{row['key']} ".encode())
            entries.append(f"{row['key']} wav.ark:{archive.tell()}\n")
            flac = as_flac(row)
            archive.write(
                audio_bytes(row) if only_wav or number % 2 else b"AUDIO\3" + len(flac).to_bytes(3, "little") + flac
            )
    (folder / "wav.scp").write_text("".join(entries))
    (folder / "text").write_text("".join(f"{row['key']} {row['target']}\n" for row in rows))
    gzipped(folder / "text")
    return folder


def parquet(folder, rows):
    """The first row of each file has only a path."""
    (folder / "data").mkdir()
    (folder / "dataset_infos.json").write_text('{"default": {}}')
    total = len(rows[::15])
    for number, shard in in_shards(rows, 15):
        lines = [
            {
                "file": "/gone.wav",
                "audio": {"bytes": audio_bytes(row), "path": None},
                "text": row["target"],
                "tags": [1],
            }
            for row in shard
        ]
        lines[0]["audio"] = {"bytes": None, "path": shard[0]["source"]}
        write_parquet(folder / f"data/train-{number:05d}-of-{total:05d}.parquet", lines, row_group_size=4)
    return folder


def jsonl_shards(folder, rows):
    for number, shard in in_shards(rows):
        gzipped(write_lines(folder / f"part{number}.jsonl", shard))
    return folder


def lj_speech(folder, rows):
    (folder / "wavs").mkdir()
    for row in rows:
        shutil.copy(row["source"], folder / f"wavs/{row['key']}.wav")
    (folder / "metadata.csv").write_text("".join(f'{row["key"]}|"Raw, {row["key"]}|{row["target"]}\n' for row in rows))
    return folder


def librispeech(folder, rows):
    for number, shard in in_shards(rows):
        chapter = folder / f"dev-clean/{number}/7"
        chapter.mkdir(parents=True)
        lines = {f"{number}-7-{position:04}": row for position, row in enumerate(shard)}
        for key, row in lines.items():
            (chapter / f"{key}.flac").write_bytes(as_flac(row))
        (chapter / f"{number}-7.trans.txt").write_text("".join(f"{k} {row['target']}\n" for k, row in lines.items()))
    return folder / "dev-clean"


def aishell(folder, rows):
    """One transcript serves the splits."""
    (folder / "transcript").mkdir()
    lines = ["T0 12\n"]
    for number, shard in in_shards(rows):
        (folder / f"wav/train/S{number:04}").mkdir(parents=True)
        for position, row in enumerate(shard):
            shutil.copy(row["source"], folder / f"wav/train/S{number:04}/B{number}W{position}.wav")
            lines.append(f"B{number}W{position}  {row['target']}\n")
    (folder / "wav/test/S9").mkdir(parents=True)
    shutil.copy(rows[0]["source"], folder / "wav/test/S9/T0.wav")
    (folder / "transcript/all.txt").write_text("".join(reversed(lines)))
    return folder / "wav/train"


def fleurs(folder, rows):
    names = copied(rows, folder / "audio/dev")
    lines = [f"7\t{name}\t{row['target']}\tother\to t |\t16000\tMALE\n" for name, row in zip(names, rows, strict=True)]
    (folder / "dev.tsv").write_text("".join(lines))
    return folder / "dev.tsv"


def stm(folder, rows):
    (folder / "sph").mkdir()
    (folder / "stm").mkdir()
    lines = [";; a comment", "stereo A gap 0 0.25 ignore_time_segment_in_scoring"]
    for row, (start, duration) in zip(rows, one_recording(rows, folder / "sph/long.wav"), strict=True):
        lines.append(f"stereo B Ann {start} {start + duration} <o,f0,female> {row['target']}")
    (folder / "stm/talk.stm").write_text("\n".join(lines))
    return folder / "stm"


def speechbrain(folder, rows):
    entries = {}
    for row, (start, duration) in zip(rows, one_recording(rows, folder / "long.wav"), strict=True):
        span = {"start": round(start * 16000), "stop": round((start + duration) * 16000)}
        entries[row["key"]] = {"wav": {"file": "{data_root}/long.wav"} | span, "words": row["target"], "spk_id": "Ann"}
    (folder / "train.json").write_text(json.dumps(entries, indent=2))
    return folder / "train.json"


def texts_beside_audio(folder, rows):
    for number, row in enumerate(rows):
        shutil.copy(row["source"], folder / f"{number}.wav")
        (folder / f"{number}{['.txt', '.lab'][number % 2]}").write_text(row["target"] + "\n")
    return folder


WRITERS = [
    *(table, common_voice, audio_folder, audio_folder_jsonl, nemo, nemo_spans, wenet_list, wenet_shards),
    *(webdataset, lhotse, kaldi_archive, parquet, jsonl_shards),
    *(lj_speech, librispeech, aishell, fleurs, stm, speechbrain, texts_beside_audio),
]
