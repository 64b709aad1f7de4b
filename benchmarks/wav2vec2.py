"""Time the training steps of wav2vec2 with our default settings, and with transformers' Trainer.

    python -m benchmarks.wav2vec2 MANIFEST [--clips N]

Both get the same batches of utterances of like length, in fp32, with the same threads and frozen convolutions. They
take turns, a step each. Trainer's features are computed beforehand, and ours within the step. Trainer runs with the
model's own rates of dropout and of dropped layers, and again with ours.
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
    class EachStep(ds_train.Hook):
        def after_step(self, run, report):
            if not turns.hand_over():
                raise Enough

    settings = f"""model={options.model} train_data_set_list={options.manifest} train_conf.use_bf16=false
        dataset_conf={{batch_size:{options.batch_size},shuffle:false,num_workers:0}} train_conf.max_epoch=1"""
    with suppress(Enough):
        train_ours(None, [f"++{setting}" for setting in settings.split()], EachStep())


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

    class EachStep(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            if not turns.hand_over():
                raise Enough

    arguments = transformers.TrainingArguments(
        per_device_train_batch_size=options.batch_size,
        train_sampling_strategy="sequential",  # the manifest is sorted, which pads less than `group_by_length`
        num_train_epochs=1,
        optim="adamw_torch_fused",
        save_strategy="no",
    )
    items = [item(json.loads(line)) for line in options.manifest.read_text(encoding="utf-8").splitlines()]
    with suppress(Enough):
        trainer = transformers.Trainer(
            model, arguments, collate, items, callbacks=[EachStep()], processing_class=processor.feature_extractor
        )
        trainer.train()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("manifest", type=Path, help="JSON lines, with audio at 16 kHz and absolute paths")
    parser.add_argument("--model", default="facebook/wav2vec2-base-960h")
    parser.add_argument("--clips", type=int, help="use at most this many, evenly spaced")
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()

    lines = options.manifest.read_text(encoding="utf-8").splitlines(keepends=True)
    lines.sort(key=lambda line: soundfile.info(json.loads(line)["source"]).duration)
    lines = lines[:: max(1, len(lines) // options.clips)][: options.clips] if options.clips else lines
    options.rounds = len(lines) // options.batch_size - 1  # the first step warms up
    cases = {BASELINE: (theirs, {}), "Trainer, with our dropout": (theirs, OUR_RATES), "ours": (ours,)}
    with tempfile.TemporaryDirectory() as folder:
        options.manifest = Path(folder) / "train.jsonl"
        options.manifest.write_text("".join(lines), encoding="utf-8")
        seconds = take_turns(cases, None, options, 1, options)
    for name, turns in seconds.items():
        speeds = [theirs / own for theirs, own in zip(turns, seconds["ours"], strict=True)]
        overall = sum(turns) / sum(seconds["ours"])
        print(f"{name}: {sum(turns):.1f} s; ours is {overall:.2f} times as fast, and by step {spread(speeds, 2)}")


if __name__ == "__main__":
    main()
