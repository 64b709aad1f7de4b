"""Score a Whisper export as faster-whisper serves it: WER, subtitle cues, and the probability of "no speech".

    python -m benchmarks.whisper_served MODEL SENTENCES LONG_RECORDINGS NOISE_FOLDER

The manifests are JSON lines, and the noises are at 16 kHz. It needs the package faster-whisper, and no code of ours.
"""

import json
import sys
import tempfile
from pathlib import Path

import ctranslate2
import jiwer
import numpy as np
import soundfile
import soxr
import transformers
from faster_whisper import WhisperModel
from faster_whisper.audio import pad_or_trim

RATE = 16000
GREEDY = {"language": "en", "beam_size": 1, "temperature": 0}


def rows_of(manifest):
    return [json.loads(line) for line in Path(manifest).read_text(encoding="utf-8").splitlines()]


def samples_of(row):
    return soxr.resample(*soundfile.read(row["source"], dtype="float32"), RATE)


def score(model, normalize, rows, **options):
    """Return the WER on these rows, and the number of segments that the model wrote."""
    hypotheses = []
    cues = 0
    for row in rows:
        segments = list(model.transcribe(samples_of(row), **GREEDY, **options)[0])
        hypotheses.append(normalize(" ".join(segment.text for segment in segments)))
        cues += len(segments)
    return jiwer.wer([normalize(row["target"]) for row in rows], hypotheses), cues


def no_speech_probability(model, start_id, samples):
    encoded = model.encode(pad_or_trim(model.feature_extractor(samples)))
    return model.model.generate(encoded, [[start_id]], max_length=2, return_no_speech_prob=True)[0].no_speech_prob


def main(name, sentences, long_recordings, noise_folder):
    processor = transformers.WhisperProcessor.from_pretrained(name)
    with tempfile.TemporaryDirectory() as folder:
        ctranslate2.converters.TransformersConverter(name).convert(folder, quantization="int8", force=True)
        processor.tokenizer.backend_tokenizer.save(f"{folder}/tokenizer.json")
        model = WhisperModel(folder, device="cpu", compute_type="int8")

    normalize = processor.tokenizer.normalize
    print(f"sentences: WER {score(model, normalize, rows_of(sentences), without_timestamps=True)[0]:.1%}", flush=True)
    print("long recordings: WER {:.1%}, {} cues".format(*score(model, normalize, rows_of(long_recordings))), flush=True)
    noises = [soundfile.read(path, dtype="float32")[0] for path in sorted(Path(noise_folder).iterdir())]
    start_id = processor.tokenizer.convert_tokens_to_ids("<|startoftranscript|>")
    on_noise = [no_speech_probability(model, start_id, each) for each in noises]
    on_silence = no_speech_probability(model, start_id, np.zeros(5 * RATE, np.float32))
    print(f"P(no speech): {np.mean(on_noise):.2f} on noise (lowest {min(on_noise):.2f}), {on_silence:.2f} on silence")


if __name__ == "__main__":
    main(*sys.argv[1:])
