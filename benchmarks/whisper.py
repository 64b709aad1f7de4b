"""Compare our unpacked tuning of Whisper with transformers' Seq2SeqTrainer: the loss of each step, and the speed.

    python -m benchmarks.whisper MANIFEST

Both get the manifest's batches in order, fused AdamW, the same schedule and clipping, and the same threads. They take
turns, a step each. Seq2SeqTrainer's features are computed beforehand, and ours within the step.
"""

import argparse
import json
import tempfile
from contextlib import suppress
from pathlib import Path

import soundfile
import torch

import ds_train
from benchmarks.common import spread, train_ours
from benchmarks.released import Enough
from benchmarks.turns import take_turns

BASELINE = "Seq2SeqTrainer"
RATE = 3e-5
WARMUP_STEPS = 2


class Steps(ds_train.Hook):
    """Records each step's loss in a file, and ends the turn."""

    def __init__(self, turns, losses):
        self._turns = turns
        self._losses = losses

    def after_step(self, run, report):
        self.end_turn(report.stats["loss"])

    def end_turn(self, loss):
        with self._losses.open("a") as file:
            print(loss, file=file)
        if not self._turns.hand_over():
            raise Enough


def ours(turns, _, options, losses):
    settings = f"""model={options.model} language=en train_data_set_list={options.manifest}
        dataset_conf={{batch_size:{options.batch_size},pack:false,shuffle:false,num_workers:0}} train_conf.max_epoch=1
        optim_conf.lr={RATE} scheduler_conf.warmup_steps={WARMUP_STEPS}"""
    with suppress(Enough):
        settings += " train_conf.use_bf16=false"  # as on the other side
        train_ours(None, [f"++{setting}" for setting in settings.split()], Steps(turns, losses))


def seq2seq_trainer(name, manifest, batch_size, callback):
    """Return transformers' trainer for one epoch of the manifest, in order, with the features computed already."""
    import transformers

    processor = transformers.WhisperProcessor.from_pretrained(name, language="en", task="transcribe")
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    model.model.encoder.embed_positions.requires_grad_(False)  # a table of sines, which loading leaves trainable
    model.config.use_cache = False

    def item(row):
        samples, rate = soundfile.read(row["source"], dtype="float32")
        features = processor.feature_extractor(samples, sampling_rate=rate, return_tensors="pt").input_features[0]
        return features, torch.tensor(processor.tokenizer(f" {row['target']}").input_ids[1:])

    def collate(items):
        features, labels = zip(*items, strict=True)
        labels = torch.nn.utils.rnn.pad_sequence(labels, batch_first=True, padding_value=-100)
        return {"input_features": torch.stack(features), "labels": labels}

    arguments = transformers.Seq2SeqTrainingArguments(
        per_device_train_batch_size=batch_size,
        train_sampling_strategy="sequential",
        num_train_epochs=1,
        optim="adamw_torch_fused",
        learning_rate=RATE,
        warmup_steps=WARMUP_STEPS,
        logging_steps=1,
        save_strategy="no",
        remove_unused_columns=False,
    )
    items = [item(json.loads(line)) for line in manifest.read_text(encoding="utf-8").splitlines()]
    return transformers.Seq2SeqTrainer(model, arguments, collate, items, callbacks=[callback])


def theirs(turns, _, options, losses, keeps_freed_memory=False):
    import transformers

    from ds_train.startup.process import make_allocator_keep_freed_memory

    if keeps_freed_memory:
        make_allocator_keep_freed_memory()
    steps = Steps(turns, losses)

    class EachStep(transformers.TrainerCallback):
        def on_log(self, *_, logs, **__):
            steps.end_turn(logs["loss"])

    with suppress(Enough):
        seq2seq_trainer(options.model, options.manifest, options.batch_size, EachStep()).train()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("manifest", type=lambda path: Path(path).resolve(), help="JSON lines, with audio at 16 kHz")
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder) / str(number) for number in range(3)]
        cases = {
            BASELINE: (theirs, files[0]),
            f"{BASELINE}, with our allocator setting": (theirs, files[1], True),
            "ours": (ours, files[2]),
        }
        seconds = take_turns(cases, None, options, 1, options)
        losses = [[float(line) for line in file.read_text().split()] for file in files]

    print(f"over {len(losses[0])} steps, the loss goes from {losses[0][0]:.6f} to {losses[0][-1]:.6f}")
    for (name, turns), own_losses in zip(seconds.items(), losses, strict=True):
        speeds = [baseline / each for baseline, each in zip(seconds[BASELINE], turns, strict=True)]
        difference = max(abs(own - baseline) for own, baseline in zip(own_losses, losses[0], strict=True))
        print(f"{name}: {spread(turns, 2)} s a step, {spread(speeds, 2)} times as fast, loss within {difference:.1e}")


if __name__ == "__main__":
    main()
