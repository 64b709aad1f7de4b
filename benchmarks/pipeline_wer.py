"""Score a model without any code of ours: the `pipeline` of stock transformers, and jiwer. Letter case is ignored.

python -m benchmarks.pipeline_wer MODEL MANIFEST
"""

import json
import sys
from pathlib import Path

import jiwer
import soundfile
import transformers


def main(name, manifest):
    pipeline = transformers.pipeline("automatic-speech-recognition", model=name)
    rows = [json.loads(line) for line in Path(manifest).read_text(encoding="utf-8").splitlines()]
    clips = (soundfile.read(row["source"], dtype="float32") for row in rows)
    hypotheses = [pipeline({"raw": samples, "sampling_rate": rate})["text"].lower() for samples, rate in clips]
    references = [row["target"].lower() for row in rows]
    print(f"{manifest}: WER {jiwer.wer(references, hypotheses):.1%}, CER {jiwer.cer(references, hypotheses):.1%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
