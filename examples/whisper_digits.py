"""Teach Whisper's encoder a task that no recipe has: telling which digit is spoken, with a classifier on top.

    python examples/whisper_digits.py RECORDINGS [--output-dir DIR]

RECORDINGS is the recordings folder of the Free Spoken Digit Dataset. One speaker is held out for validation.
Any launcher works in place of python. To tune Whisper to transcribe, no code is needed: see docs/fine-tuning.md.
"""

import argparse
from functools import partial
from pathlib import Path

import soundfile
import soxr
import torch
from transformers import WhisperFeatureExtractor, WhisperModel

import ds_train

NAME = "openai/whisper-tiny"
SECONDS = 2  # a digit needs little of Whisper's 30 s


class DigitClassifier(torch.nn.Module):
    """A Hugging Face model under the contract: (loss, stats, weight)."""

    def __init__(self):
        super().__init__()
        self.encoder = WhisperModel.from_pretrained(NAME).encoder
        self.encoder.config.max_source_positions = 50 * SECONDS
        positions = self.encoder.embed_positions.weight[: 50 * SECONDS]
        self.encoder.embed_positions = torch.nn.Embedding.from_pretrained(positions.clone())
        self.head = torch.nn.Linear(self.encoder.config.d_model, 10)

    def forward(self, features, digits):
        logits = self.head(self.encoder(features).last_hidden_state.mean(dim=1))
        accuracy = (logits.argmax(-1) == digits).float().mean()
        return torch.nn.functional.cross_entropy(logits, digits), {"acc": accuracy}, len(digits)


def collate(extractor, paths):
    clips = [soxr.resample(*soundfile.read(path, dtype="float32"), 16000) for path in paths]
    features = extractor(clips, sampling_rate=16000, max_length=16000 * SECONDS, return_tensors="pt").input_features
    return {"features": features, "digits": torch.tensor([int(path.name[0]) for path in paths])}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("recordings", type=Path)
    parser.add_argument("--output-dir", default="outputs/whisper_digits")
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)
    arguments = parser.parse_args()

    paths = sorted(arguments.recordings.glob("*.wav"))
    ds_train.train(
        DigitClassifier(),
        [path for path in paths if "_nicolas_" not in path.name],
        [path for path in paths if "_nicolas_" in path.name],
        output_dir=arguments.output_dir,
        optimizer=partial(torch.optim.AdamW, lr=1e-4),
        batch_size=16,
        collate_fn=partial(collate, WhisperFeatureExtractor.from_pretrained(NAME)),
        max_epoch=1,
    )


if __name__ == "__main__":
    main()
