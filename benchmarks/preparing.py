"""Measure how well `ds-train prepare` cuts long recordings and finds wrong labels.

    python -m benchmarks.preparing sentences FOLDER data/val.jsonl    # untuned whisper-tiny
    python -m benchmarks.preparing digits FOLDER                      # a small Paraformer; needs DS_TRAIN_FSDD

Each recording joins 20 sentences. Its transcript has no punctuation, starts with a title that nobody reads, and lacks
one sentence. A span is exact if its text is that of the clips whose middle it covers. In the clips, a tenth of the
labels are swapped. The digits are written as Chinese numerals without spaces, and the model is trained on them first.
"""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import soundfile

from benchmarks import make_digits
from benchmarks.common import RECIPES, make_corpus

RATE = 16000
SENTENCES_IN_A_RECORDING = 20
PAUSES = (0.2, 0.9)  # the seconds that are added between sentences
NUMERALS = str.maketrans("0123456789", "零一二三四五六七八九")


def ds_train(*arguments):
    subprocess.run([sys.executable, "-m", "ds_train", *map(str, arguments)], check=True, stdout=sys.stderr)


def read_rows(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def with_swapped_labels(rows, share):
    """Return the rows with this share of their labels passed on among themselves, and the keys that are now wrong."""
    chosen = random.Random(0).sample(range(len(rows)), round(share * len(rows)))
    labels = {number: rows[other]["target"] for number, other in zip(chosen, chosen[1:] + chosen[:1], strict=True)}
    swapped = [row | {"target": labels.get(number, row["target"])} for number, row in enumerate(rows)]
    return swapped, {new["key"] for new, old in zip(swapped, rows, strict=True) if new != old}


def write_recording(path, sentences, space, rng):
    """Join sentences, each a list of (text, samples). Return each clip's text and middle, and the sentences but one."""
    parts, middles = [], []
    for sentence in sentences:
        for text, samples in sentence:
            middles.append((text, (sum(map(len, parts)) + len(samples) / 2) / RATE))
            parts.append(samples)
        parts.append(np.zeros(round(rng.uniform(*PAUSES) * RATE), "float32"))
    soundfile.write(path, np.concatenate(parts), RATE)
    missing = rng.randrange(1, len(sentences) - 1)
    return middles, [space.join(text for text, _ in each) for each in sentences[:missing] + sentences[missing + 1 :]]


def count_words(text, space):
    return len(text.split(space) if space else text)


def measure_cutting(model, folder, sentences, title, space):
    (folder / "long").mkdir(parents=True, exist_ok=True)
    rng = random.Random(0)
    middles, lines = {}, {}
    for first in range(0, len(sentences), SENTENCES_IN_A_RECORDING):
        path = folder / f"long/{first}.wav"
        some = sentences[first : first + SENTENCES_IN_A_RECORDING]
        middles[path], lines[path] = write_recording(path, some, space, rng)
    total = sum(count_words(line, space) for each in lines.values() for line in each)

    for layout, separator in {"one line": space, "a sentence on each line": "\n"}.items():
        for path, each in lines.items():
            path.with_suffix(".txt").write_text(separator.join([title, *each]), encoding="utf-8")
        ds_train("prepare", *model, folder / "long", folder / "cut")
        kept = exact = 0
        for span in read_rows(folder / "cut/clean.jsonl"):
            clips = middles[Path(span["source"])]
            said = space.join(text for text, time in clips if span["start"] < time < span["end"])
            kept += count_words(span["target"], space)
            exact += count_words(said, space) * (said == span["target"])
        print(f"{layout}: {kept / total:.1%} of {total} words kept, {exact / kept:.1%} of those exact", flush=True)


def measure_judging(model, folder, rows):
    swapped, wrong = with_swapped_labels(rows, 0.1)
    ds_train("prepare", *model, write_rows(folder / "swapped.jsonl", swapped), folder / "judged")
    rejected = {row["key"] for row in read_rows(folder / "judged/rejected.jsonl")}
    print(
        f"labels: {len(rejected & wrong)} of {len(wrong)} wrong ones rejected, "
        f"and {len(rejected - wrong)} of {len(rows) - len(wrong)} right ones"
    )


def on_sentences(folder, manifest):
    model = ["openai/whisper-tiny", "--language=en"]
    rows = read_rows(Path(manifest))
    sentences = [[(row["target"], soundfile.read(row["source"], dtype="float32")[0])] for row in rows]
    measure_cutting(model, folder, sentences, "Reading practice, lesson four", " ")
    measure_judging(model, folder, rows)


def on_digits(folder):
    corpus = folder / "corpus"
    data = make_corpus(corpus, train=2000, val=400)
    for path in corpus.glob("*.jsonl"):
        write_rows(path, [row | {"target": row["target"].translate(NUMERALS)} for row in read_rows(path)])
    (corpus / "tokens.txt").write_text((corpus / "tokens.txt").read_text().translate(NUMERALS), encoding="utf-8")
    ds_train("--config-path", RECIPES, "--config-name", "digits_paraformer", *data, f"++output_dir={folder / 'model'}")

    rng = random.Random(0)
    speakers = make_digits.clips_by_speaker(Path(os.environ["DS_TRAIN_FSDD"]), make_digits.TAKES["val"])
    gap = np.zeros(RATE // 10, "float32")
    sentences = [
        [(digit.translate(NUMERALS), np.append(clip, gap)) for digit, clip in rng.choices(clips, k=rng.randint(4, 10))]
        for clips in speakers.values()
        for _ in range(2 * SENTENCES_IN_A_RECORDING)
    ]
    measure_cutting([folder / "model"], folder, sentences, "二零二四年第三课", "")
    measure_judging([folder / "model"], folder, read_rows(corpus / "val.jsonl"))


if __name__ == "__main__":
    {"sentences": on_sentences, "digits": on_digits}[sys.argv[1]](Path(sys.argv[2]).resolve(), *sys.argv[3:])
