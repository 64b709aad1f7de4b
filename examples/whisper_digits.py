"""Fine-tune openai/whisper-tiny on spoken digits, and print its word error rate before and after.

    python examples/whisper_digits.py RECORDINGS [--output-dir DIR]

RECORDINGS is the recordings folder of the Free Spoken Digit Dataset. One speaker is held out for the test.
Needs transformers and jiwer. Any launcher works in place of python.
"""

import argparse
import random
from functools import partial
from pathlib import Path

import jiwer
import soundfile
import soxr
import torch
import transformers
from transformers import WhisperForConditionalGeneration, WhisperProcessor
from transformers.models.whisper.english_normalizer import BasicTextNormalizer

import ds_train

NAME = "openai/whisper-tiny"
WORDS = "zero one two three four five six seven eight nine".split()
SECONDS = 3  # Whisper pads to 30 s. A digit needs a tenth of that, which trains ten times as fast.


class Whisper(torch.nn.Module):
    """A Hugging Face model under the contract: (loss, stats, weight)."""

    def __init__(self):
        super().__init__()
        self.model = WhisperForConditionalGeneration.from_pretrained(NAME)

    def shorten_window(self):
        encoder, positions = self.model.model.encoder, SECONDS * 50
        encoder.embed_positions = torch.nn.Embedding.from_pretrained(encoder.embed_positions.weight[:positions].clone())
        self.model.config.max_source_positions = encoder.max_source_positions = positions

    def forward(self, features, labels):
        output, counted = self.model(input_features=features, labels=labels, use_cache=False), labels != -100
        return output.loss, {"acc": (output.logits.argmax(-1) == labels)[counted].float().mean()}, counted.sum()


def collate(processor, paths, seconds=SECONDS):
    clips = [soxr.resample(*soundfile.read(path, dtype="float32"), 16000) for path in paths]
    features = processor.feature_extractor(clips, sampling_rate=16000, max_length=16000 * seconds, return_tensors="pt")
    text = processor.tokenizer([f" {word(path)}" for path in paths], padding=True, return_tensors="pt")
    labels = text.input_ids.masked_fill(text.attention_mask == 0, -100)[:, 1:]  # the model adds the start token
    return {"features": features.input_features, "labels": labels}


def word(path):
    return WORDS[int(path.name[0])]


def error_rate(whisper, processor, paths, seconds):
    """Case and punctuation do not count, and "7" counts as "seven"."""
    model, heard = whisper.model.eval(), []
    for first in range(0, len(paths), 10):
        features = collate(processor, paths[first : first + 10], seconds)["features"].to(model.device)
        tokens = model.generate(features, language="en", task="transcribe", max_new_tokens=6)
        heard += processor.batch_decode(tokens, skip_special_tokens=True)
    spelt = [
        " ".join(
            WORDS[int(part)] if part in "0123456789" and len(part) == 1 else part
            for part in BasicTextNormalizer()(text).split()
        )
        for text in heard
    ]
    return 100 * jiwer.wer([word(path) for path in paths], spelt)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("recordings", type=Path)
    parser.add_argument("--output-dir", default="outputs/whisper_digits")
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    ds_train.distributed.print_on_master_only()
    transformers.logging.set_verbosity_error()

    paths = sorted(arguments.recordings.glob("*.wav"))
    random.Random(0).shuffle(paths)
    test = [path for path in paths if "_nicolas_" in path.name][:100]
    others = [path for path in paths if "_nicolas_" not in path.name]
    processor = WhisperProcessor.from_pretrained(NAME, language="en", task="transcribe")
    whisper = Whisper()
    print(f"word error rate before: {error_rate(whisper, processor, test, seconds=30):.1f}%")

    whisper.shorten_window()
    result = ds_train.train(
        whisper,
        others[:800],
        others[800:900],
        output_dir=arguments.output_dir,
        optimizer=partial(torch.optim.AdamW, lr=5e-5, fused=True),
        scheduler=partial(torch.optim.lr_scheduler.LinearLR, start_factor=1.0, end_factor=0.1, total_iters=100),
        batch_size=16,
        collate_fn=partial(collate, processor),
        max_epoch=2,
        grad_clip=1.0,
        avg_nbest_model=2,
    )
    whisper.load_state_dict(torch.load(result.weights, weights_only=True)["state_dict"])
    print(f"word error rate after: {error_rate(whisper, processor, test, SECONDS):.1f}%")


if __name__ == "__main__":
    main()
