"""Write the manifests of docs/fine-tuning.md.

    python -m benchmarks.make_sentences SPEECHOCEAN762 LJSPEECH OUT

The two folders are the corpora as they are published. Of speechocean762, only its training half is read.
"""

import json
import sys
from pathlib import Path

import numpy as np
import soundfile

SPEAKERS = """
    0001 0006 0036 0053 0056 0075 0104 0135 0482 0575 0739 0960 1027 1033 1044 1092 1203 1309 1362 1407
    1419 1439 2022 2036 2061 2129 2170 2208 2242 2251 2380 2427 2450 2799 3002 3021 3046 3068 3088 3423
    3837 5195 5401 5414 5424 6010 6121 6504 7001 8002 8585 9070 9600 9606 9609 9613 9615 9619 9625 9630
""".split()
HELD_OUT = SPEAKERS[3::6]
TRAINING_UTTERANCES = 320
GENERAL_CLIPS = 32
LONG_RECORDINGS = 8


def kaldi_table(path):
    return dict(line.split(maxsplit=1) for line in path.read_text(encoding="utf-8").splitlines())


def accented_rows(corpus, speakers):
    paths, texts, speaker_of = (kaldi_table(corpus / "train" / name) for name in ("wav.scp", "text", "utt2spk"))
    keys = sorted(key for key, speaker in speaker_of.items() if speaker in speakers)
    return [
        {"key": key, "source": str(corpus / paths[key]), "target": texts[key].lower(), "speaker": speaker_of[key]}
        for key in keys
    ]


def general_rows(corpus):
    lines = (corpus / "metadata.csv").read_text(encoding="utf-8").splitlines()[:GENERAL_CLIPS]
    cells = [line.split("|") for line in lines]
    return [{"key": key, "source": str(corpus / f"wavs/{key}.wav"), "target": text} for key, _, text in cells]


def joined(rows, path):
    """Join the rows' clips into one recording. Write it to `path`, and return its manifest row."""
    clips, rates = zip(*(soundfile.read(row["source"]) for row in rows), strict=True)
    soundfile.write(path, np.concatenate(clips), rates[0])
    return {"key": path.stem, "source": str(path), "target": " ".join(row["target"] for row in rows)}


def main(speechocean, ljspeech, out):
    out.mkdir(parents=True, exist_ok=True)
    held_out = accented_rows(speechocean, HELD_OUT)
    general = general_rows(ljspeech)
    manifests = {
        "train": accented_rows(speechocean, set(SPEAKERS) - set(HELD_OUT))[::3][:TRAINING_UTTERANCES],
        "val": held_out,
        "general": general,
        "long_accented": [
            joined([row for row in held_out if row["speaker"] == speaker], out / f"long_{speaker}.wav")
            for speaker in HELD_OUT[:LONG_RECORDINGS]
        ],
        "long_general": [joined(general, out / "long_general.wav")],
    }
    for name, rows in manifests.items():
        (out / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:]))
