"""Export a run in each of the formats, in fp32 and in int8, and print its error rates, size and speed in each runtime.

    python -m benchmarks.runtimes RUN CORPUS FORMAT...

Every figure is one that `ds-train evaluate` gives. All runtimes, torch too, decode one utterance at a time.
"""

import json
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path


def ds_train(*arguments):
    command = [sys.executable, "-m", "ds_train", *map(str, arguments)]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def print_row(result):
    rates = f"{result['cer']:.2f} | {result['wer']:.2f}"
    cost = f"{result['size_bytes'] / 2**20:.1f} | {result['speed']:.1f}"
    print(f"| {result['runtime']} | {result['precision']} | {rates} | {cost} |", flush=True)


def main(run, corpus, *formats):
    print("| Runtime | Precision | CER % | WER % | Size, MB | Times real time |\n|---|---|---|---|---|---|")
    for number, (kind, quantizing) in enumerate(product(formats, ([], ["--quantize=int8"]))):
        with tempfile.TemporaryDirectory() as folder:
            export = Path(folder, "export")
            ds_train("export", run, export, "--format", kind, *quantizing, "--no-verify")
            options = ["--json", "--batch-size=1", "--hypotheses", Path(folder, "hypotheses.jsonl")]
            against = ["--against", run] if number == 0 else []
            result = json.loads(ds_train("evaluate", export, corpus, *options, *against))
        if against:
            print_row(result["against"])
        print_row(result)


if __name__ == "__main__":
    main(*sys.argv[1:])
