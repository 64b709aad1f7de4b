"""Prints docs/settings.md, from the typed settings. `make docs` writes it, and a test keeps it current."""

import json

from ds_train.config.setting_classes import class_of
from ds_train.config.settings import DataSettings, Settings, TrainSettings

INTRODUCTION = """\
# Settings

A recipe is FunASR's YAML, read by Hydra. Override any key with `++key=value`. Keys that are not listed here
(`model`, `encoder_conf` and so on) go to FunASR's own classes. [Whisper](whisper.md#settings) has other defaults,
and a few keys of its own.

A key that nothing reads, and that plainly means one of these settings, is an error that gives the right name. That covers
a misspelling, the wrong section, and other trainers' names such as `learning_rate` or `epochs`. Such a key is let through
if the recipe refers to it with `${...}` or your `remote_code` mentions it, and in a YAML file that also sets the right
name. Any other unknown key is a warning.

The column "Class" says what a change means when you [resume](checkpoints.md#resuming). The options of FunASR's own classes
apply to the remaining steps, except those that define the run: `frontend_conf` (but for `dither`), `attention_heads`,
`lora_alpha`, `init_param_path` and `bpemodel`.

`find_unused_parameters`, `use_ddp`, `avg_checkpoint_interval`, `best_model_criterion` and
`val_scheduler_criterion` are accepted and need no effect. `disable_gpu_cache` is `reset_gpu_cache`'s old name.

## The ZeRO JSON

The JSON is used when `--deepspeed_config` is given, or when `use_deepspeed` is true and `deepspeed_config` is set.
The shipped names are `zero0` to `zero3`, `zero2_offload` and `zero3_offload`; they choose sharding only.
Without a JSON the stage is 0, or 3 with `use_fsdp`.

| In the JSON | What happens |
|---|---|
| A value that is `"auto"` or absent | It comes from the recipe. |
| `gradient_accumulation_steps`, `gradient_clipping`, precision, `optimizer`, `scheduler` | The JSON wins. A warning names each value of the recipe that is dropped. |
| NaN or infinity, also as a string | Refused. `Infinity` is taken where it means no limit, as in `gradient_clipping`. |
| `train_batch_size`, `train_micro_batch_size_per_gpu` | Ignored: the recipe sizes batches. |
| `bf16.enabled` | Weights are held in bf16, over fp32 masters; frozen weights are rounded. A model that cannot run so gets autocast. |
| `fp16` | Its scaling options apply at every stage. `hysteresis` and `min_loss_scale` apply at stages 1 to 3 only. |
| `optimizer` | torch's class of that name, so that no compiler is needed. `Adam` decays weights as DeepSpeed's does: decoupled, and not at all by default. |
| `optimizer.params` | The class's arguments, and DeepSpeed's `adam_w_mode` and `bias_correction`. `torch_adam`, `set_grad_none` and `fp32_optimizer_states` need no effect. Any other key is refused, and so are the types Lamb, Lion, Muon and MuAdam. |
| `scheduler` | DeepSpeed's class of that name, or torch's. `total_num_steps` is by default the length of the run. |
| Bucket sizes, `sub_group_size` | By default a 32nd of the model, from 262,144 to 50M elements. Buckets are capped at the model's size, and `reduce_bucket_size` applies at stage 0 too. |
| `stage3_max_live_parameters`, `stage3_max_reuse_distance`, `stage3_param_persistence_threshold` | By default two buckets, one bucket, and the size up to which all small tensors fill one bucket. DeepSpeed's own would keep a speech model whole. |
| `overlap_comm` | Off unless the JSON turns it on. `ds-train doctor` tries it. |
| NVMe or partial offload, hpZ, MiCS, ZenFlow, quantised weights | Refused. |
| Any other section | Ignored with a warning, but for DeepSpeed's communication, logging and profiling options. |
"""


def render():
    parts = [INTRODUCTION]
    for prefix, section in (("", Settings), ("train_conf.", TrainSettings), ("dataset_conf.", DataSettings)):
        defaults = section().model_dump(mode="json", warnings=False)
        rows = [
            f"| `{name}` | `{json.dumps(defaults[name])}` | {field.description} | {class_of(prefix + name).value} |"
            for name, field in section.model_fields.items()
            if name not in ("train_conf", "dataset_conf")
        ]
        header = ["| Key | Default | Meaning | Class |", "|---|---|---|---|"]
        parts.append("\n".join([f"## {section.__doc__}", "", *header, *rows, ""]))
    return "\n".join(parts)


if __name__ == "__main__":
    print(render(), end="")
