"""Train a digit recipe with and without noise, and report its CER on clean and on noisy validation audio.

    python -m benchmarks.noise FOLDER_OF_NOISE

Every fourth recording is kept from training, and mixed into the validation audio here. Stock AutoModel decodes the
average, and jiwer scores.
"""

import argparse
import json
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jiwer
import numpy as np
import soundfile
import soxr

import ds_train
from benchmarks.common import make_corpus, on_ranks, train_ours

VALIDATION_SNR_DB = (0, 15)


def with_noise(rows, recordings, folder):
    generator = np.random.default_rng(0)
    noisy_rows = []
    for row in rows:
        speech, rate = soundfile.read(row["source"])
        noise, noise_rate = soundfile.read(generator.choice(recordings), always_2d=True)
        noise = soxr.resample(noise.mean(axis=1), noise_rate, rate)
        noise = np.resize(np.roll(noise, generator.integers(len(noise))), len(speech))
        gain = speech.std() / noise.std() / 10 ** (generator.uniform(*VALIDATION_SNR_DB) / 20)
        path = folder / f"noisy_{row['key']}.wav"
        soundfile.write(path, speech + gain * noise, rate, "FLOAT")
        noisy_rows.append(row | {"source": str(path)})
    return noisy_rows


def train_and_score(recipe, overrides, sets):
    from funasr import AutoModel

    train_ours(recipe, overrides, ds_train.Hook())
    model = AutoModel(model="out", init_param="out/model.pt.avg3", disable_update=True, disable_pbar=True, ncpu=1)
    scores = []
    for name, rows in sets.items():
        heard = ["".join(result["text"] for result in model.generate(row["source"])) for row in rows]
        cer = jiwer.cer([row["target"] for row in rows], [text.replace(" ", "") for text in heard])
        scores.append(f"{100 * cer:.2f}% {name}")
    return ", ".join(scores)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("noise", type=Path)
    parser.add_argument("--recipe", default="digits_paraformer")
    parser.add_argument("--jobs", type=int, default=min(2, os.cpu_count()), help="runs at a time, of one thread each")
    options = parser.parse_args()
    recordings = sorted(str(path.resolve()) for path in options.noise.iterdir())
    held_out = recordings[3::4]

    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(options.jobs) as pool:
        folder = Path(name)
        data = make_corpus(folder, 2000, 203)
        rows = [json.loads(line) for line in (folder / "val.jsonl").read_text().splitlines()]
        sets = {"clean": rows, "noisy": with_noise(rows, held_out, folder)}
        (folder / "noise.list").write_text("\n".join(path for path in recordings if path not in held_out))
        cases = {"without noise": data, "with noise": [*data, f"++dataset_conf.noise.source={folder / 'noise.list'}"]}
        runs = [pool.submit(on_ranks, 1, 1, train_and_score, options.recipe, each, sets) for each in cases.values()]
        for case, run in zip(cases, runs, strict=True):
            print(f"trained {case}: CER {run.result()}", flush=True)


if __name__ == "__main__":
    main()
