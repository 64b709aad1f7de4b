"""Time a training epoch of Whisper with our default settings, and with transformers' Seq2SeqTrainer.

    python -m benchmarks.whisper_epoch MANIFEST [--join 1 2 4] [--clips N]

Both train on the same utterances, in fp32, with the same threads. Each runs alone, from its first step to its last.
Seq2SeqTrainer's features are computed beforehand, and ours within the epoch. `--join` makes longer clips, by joining
that many lines of the manifest into one.
"""

import argparse
import json
import tempfile
from pathlib import Path

import soundfile

import ds_train
from benchmarks.common import now, on_ranks, train_ours
from benchmarks.make_sentences import joined
from benchmarks.whisper import BASELINE, seq2seq_trainer

BASELINE_BATCH_SIZE = 8
WINDOW_SECONDS = 30


def ours(model, manifest):
    times = []

    class Clock(ds_train.Hook):
        def before_train(self, run):
            times.append(now())

        def after_step(self, run, report):
            times.append(now())

    settings = f"model={model} language=en train_data_set_list={manifest} train_conf.max_epoch=1"
    settings += " train_conf.use_bf16=false"  # as on the other side
    train_ours(None, [f"++{setting}" for setting in settings.split()], Clock())
    return times[-1] - times[0]


def theirs(model, manifest):
    import transformers

    times = []

    class Clock(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            times.append(now())

        def on_step_end(self, *_, **__):
            times.append(now())

    seq2seq_trainer(model, manifest, BASELINE_BATCH_SIZE, Clock()).train()
    return times[-1] - times[0]


def write_clips(rows, count, most, folder):
    """Join each `count` rows into a clip, and return the manifest of those that fit a window, and their lengths."""
    firsts = range(0, len(rows), count)
    clips = [joined(rows[first : first + count], folder / f"{first}.wav") for first in firsts]
    seconds = {clip["key"]: soundfile.info(clip["source"]).duration for clip in clips}
    clips = [clip for clip in clips if seconds[clip["key"]] <= WINDOW_SECONDS]
    clips = clips[:: max(1, len(clips) // most)][:most] if most else clips
    manifest = folder / "train.jsonl"
    manifest.write_text("".join(json.dumps(clip) + "\n" for clip in clips), encoding="utf-8")
    return manifest, [seconds[clip["key"]] for clip in clips]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("manifest", type=Path, help="JSON lines, with audio at 16 kHz")
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument("--join", type=int, nargs="+", default=[1])
    parser.add_argument("--clips", type=int, help="use at most this many, evenly spaced")
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()

    rows = [json.loads(line) for line in options.manifest.read_text(encoding="utf-8").splitlines()]
    for count in options.join:
        with tempfile.TemporaryDirectory() as folder:
            manifest, lengths = write_clips(rows, count, options.clips, Path(folder))
            baseline, own = (on_ranks(1, options.threads, each, options.model, manifest) for each in (theirs, ours))
        print(
            f"{len(lengths)} clips of {sum(lengths) / len(lengths):.1f} s: {BASELINE} {baseline:.1f} s, "
            f"ours {own:.1f} s, {baseline / own:.2f} times as fast",
            flush=True,
        )


if __name__ == "__main__":
    main()
