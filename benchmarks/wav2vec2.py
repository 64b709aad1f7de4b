"""Time a training epoch of wav2vec2 with our default settings, and with transformers' Trainer.

    python -m benchmarks.wav2vec2 MANIFEST [--clips N]

Both train on the same utterances, in fp32, with the same threads and frozen convolutions, in batches of like length.
They take turns, each with an epoch at a time. Trainer's features are computed beforehand, and ours within the epoch.
It runs with the model's own rates of dropout and of dropped layers, and again with ours.
"""

import argparse
import json
import tempfile
from contextlib import suppress
from pathlib import Path

import soundfile

import ds_train
from benchmarks.common import spread, train_ours
from benchmarks.released import Enough
from benchmarks.turns import take_turns

BASELINE = "Trainer, with the model's own dropout"
OUR_RATES = {"layerdrop": 0.0} | {
    f"{part}_dropout": 0.0 for part in ("attention", "activation", "hidden", "feat_proj", "final")
}


def ours(turns, _, options):
    class EachEpoch(ds_train.Hook):
        def before_train(self, run):
            turns.hand_over()

        def after_epoch(self, run, report):
            if not turns.hand_over():
                raise Enough

    settings = f"""model={options.model} train_data_set_list={options.manifest} train_conf.use_bf16=false
        dataset_conf.batch_size={options.batch_size} train_conf.max_epoch={options.rounds}"""
    with suppress(Enough):
        train_ours(None, [f"++{setting}" for setting in settings.split()], EachEpoch())


def theirs(turns, _, options, config):
    import transformers

    processor = transformers.AutoProcessor.from_pretrained(options.model)
    model = transformers.AutoModelForCTC.from_pretrained(options.model, ctc_loss_reduction="mean", **config)
    model.freeze_feature_encoder()

    def item(row):
        samples, rate = soundfile.read(row["source"], dtype="float32")
        values = processor(samples, sampling_rate=rate).input_values[0]
        return {"input_values": values, "labels": processor.tokenizer(row["target"].upper()).input_ids}

    def collate(items):
        batch = processor.pad([{"input_values": each["input_values"]} for each in items], return_tensors="pt")
        labels = processor.pad(labels=[{"input_ids": each["labels"]} for each in items], return_tensors="pt")
        return {**batch, "labels": labels.input_ids.masked_fill(labels.attention_mask == 0, -100)}

    class EachEpoch(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            turns.hand_over()

        def on_epoch_end(self, *_, **__):
            if not turns.hand_over():
                raise Enough

    arguments = transformers.TrainingArguments(
        per_device_train_batch_size=options.batch_size,
        train_sampling_strategy="group_by_length",
        num_train_epochs=options.rounds,
        optim="adamw_torch_fused",
        save_strategy="no",
    )
    items = [item(json.loads(line)) for line in options.manifest.read_text(encoding="utf-8").splitlines()]
    with suppress(Enough):
        trainer = transformers.Trainer(
            model, arguments, collate, items, callbacks=[EachEpoch()], processing_class=processor.feature_extractor
        )
        trainer.train()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("manifest", type=Path, help="JSON lines, with audio at 16 kHz and absolute paths")
    parser.add_argument("--model", default="facebook/wav2vec2-base-960h")
    parser.add_argument("--clips", type=int, help="use at most this many, evenly spaced")
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()

    lines = options.manifest.read_text(encoding="utf-8").splitlines(keepends=True)
    lines = lines[:: max(1, len(lines) // options.clips)][: options.clips] if options.clips else lines
    cases = {BASELINE: (theirs, {}), "Trainer, with our dropout": (theirs, OUR_RATES), "ours": (ours,)}
    with tempfile.TemporaryDirectory() as folder:
        options.manifest = Path(folder) / "train.jsonl"
        options.manifest.write_text("".join(lines), encoding="utf-8")
        seconds = take_turns(cases, None, options, 1, options)
    for name, turns in seconds.items():
        speeds = [theirs / own for theirs, own in zip(turns, seconds["ours"], strict=True)]
        print(f"{name}: {spread(turns, 1)} s for {len(lines)} clips; ours is {spread(speeds, 2)} times as fast")


if __name__ == "__main__":
    main()
