"""Compare the CER of funasr_onnx with that of stock FunASR, on two exports of one Paraformer. It uses nothing of ours.

python -m benchmarks.onnx_cer EXPORT ONNX_EXPORT MANIFEST
"""

import json
import sys
from pathlib import Path

import jiwer
from funasr import AutoModel
from funasr_onnx import Paraformer


def main(export, onnx_export, manifest):
    rows = [json.loads(line) for line in Path(manifest).read_text(encoding="utf-8").splitlines()]
    sources = [row["source"] for row in rows]
    references = ["".join(row["target"].split()) for row in rows]

    model = AutoModel(model=export, device="cpu", disable_update=True, disable_pbar=True, ncpu=1)
    in_torch = [result["text"] for result in model.generate(sources)]
    in_onnx = [result["preds"][0] for result in Paraformer(onnx_export, intra_op_num_threads=1)(sources)]
    for name, texts in (("torch", in_torch), ("funasr_onnx", in_onnx)):
        print(f"{name}: CER {100 * jiwer.cer(references, [''.join(text.split()) for text in texts]):.2f}%")
    differing = sum(one != other for one, other in zip(in_torch, in_onnx, strict=True))
    print(f"{differing} of {len(rows)} transcripts differ")


if __name__ == "__main__":
    main(*sys.argv[1:])
