"""Score a Whisper model's WER without any code of ours: stock transformers, Whisper's English normaliser and jiwer.

python -m benchmarks.whisper_wer MODEL MANIFEST...
"""

import json
import sys
from pathlib import Path

import jiwer
import soundfile
import soxr
import transformers

RATE = 16000
BATCH_SIZE = 20


def transcribe(model, processor, rows):
    clips = [soxr.resample(*soundfile.read(row["source"], dtype="float32"), RATE) for row in rows]
    is_long = max(map(len, clips)) > processor.feature_extractor.n_samples
    options = {"truncation": False, "padding": "longest" if is_long else "max_length", "return_attention_mask": True}
    inputs = processor.feature_extractor(clips, sampling_rate=RATE, return_tensors="pt", **options)
    tokens = model.generate(**inputs, language="en", task="transcribe", return_timestamps=is_long)
    return processor.batch_decode(tokens, skip_special_tokens=True)


def main(name, *manifests):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    processor = transformers.WhisperProcessor.from_pretrained(name)
    normalize = processor.tokenizer.normalize
    for manifest in manifests:
        rows = [json.loads(line) for line in Path(manifest).read_text(encoding="utf-8").splitlines()]
        heard = []
        for first in range(0, len(rows), BATCH_SIZE):
            heard += transcribe(model, processor, rows[first : first + BATCH_SIZE])
        said = [normalize(row["target"]) for row in rows]
        errors = jiwer.process_words(said, [normalize(text) for text in heard])
        words = errors.hits + errors.substitutions + errors.deletions
        print(f"{manifest}: WER {errors.wer:.1%} of {words:,} words, with {errors.deletions} deletions", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
