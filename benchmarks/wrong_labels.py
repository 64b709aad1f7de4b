"""Tune whisper-tiny on clean labels, on labels of which a fifth are wrong, and on those after `ds-train prepare`.

    python -m benchmarks.wrong_labels FOLDER data/train.jsonl data/val.jsonl

Each run takes one epoch with the default settings. The untuned model judges the labels.
"""

import json
import subprocess
import sys
from pathlib import Path

from benchmarks.preparing import ds_train, read_rows, with_swapped_labels, write_rows

MODEL = "openai/whisper-tiny"


def tuned_wer(output, training, validation):
    settings = [f"++model={MODEL}", "++language=en", "++train_conf.max_epoch=1"]
    ds_train("train", *settings, f"++train_data_set_list={training}", f"++output_dir={output}")
    evaluate = ["evaluate", output, validation, "--json", "--hypotheses", f"{output}.hypotheses.jsonl"]
    return json.loads(subprocess.check_output([sys.executable, "-m", "ds_train", *evaluate]))["wer"]


def main(folder, clean, validation):
    folder.mkdir(parents=True, exist_ok=True)
    swapped, wrong = with_swapped_labels(read_rows(clean), 0.2)
    noisy = write_rows(folder / "swapped.jsonl", swapped)
    ds_train("prepare", MODEL, noisy, folder / "prepared", "--language=en")
    for name, training in {"clean": clean, "wrong": noisy, "after_prepare": folder / "prepared/clean.jsonl"}.items():
        keys = {row["key"] for row in read_rows(training)}
        count = 0 if training == clean else len(keys & wrong)
        wer = tuned_wer(folder / name, training, validation)
        print(f"{name}: {len(keys)} sentences, {count} with a wrong label, WER {wer:.1f}%", flush=True)


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:]))
