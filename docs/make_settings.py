"""Prints docs/settings.md, from the typed settings. `make docs` writes it, and a test keeps it current."""

import json

from ds_train.config.setting_classes import class_of
from ds_train.config.settings import DataSettings, Settings, TrainSettings

INTRODUCTION = """\
# Settings

A recipe is a YAML file in FunASR's format, read by Hydra. Override any key on the command line with `++key=value`.
Keys that are not listed here (`model`, `encoder_conf` and so on) are passed to FunASR's own classes.
[Whisper](whisper.md#settings) and the [other models of transformers](transformers.md#settings) have other defaults, and
a few keys of their own.

If a key is unknown but clearly means one of these settings, you get an error with the right name. This catches
misspellings, keys in the wrong section, and other trainers' names such as `learning_rate` or `epochs`. Such a key is
accepted if the recipe refers to it with `${...}`, if your `remote_code` mentions it, or if it is in a YAML file and the
right name is set too. Any other unknown key gives a warning.

The column "Class" says what happens if you change the setting when you [resume](checkpoints.md#resuming):

| Class | If you change it |
|---|---|
| defines the run | The command is refused. Use a new `output_dir`. |
| remaining steps | The new value applies from now on. The command is refused if the run has no steps left. |
| free | The change is always accepted. |

Options of FunASR's own classes apply to the remaining steps. The exceptions, which define the run, are `frontend_conf`
(except `dither`), `attention_heads`, `lora_alpha`, `init_param_path` and `bpemodel`.

These FunASR settings are accepted and ignored, because ds_train does not need them: `find_unused_parameters`,
`use_ddp`, `avg_checkpoint_interval`, `best_model_criterion` and `val_scheduler_criterion`. `disable_gpu_cache` is the
old name of `reset_gpu_cache`.

## The ZeRO JSON

The JSON is used when `--deepspeed_config` is given, or when `use_deepspeed` is true and `deepspeed_config` is set.
The shipped names are `zero0` to `zero3`, `zero2_offload` and `zero3_offload`; they set only sharding and offload.
Without a JSON the stage is 0, or 3 with `use_fsdp`.

| In the JSON | What happens |
|---|---|
| A value that is `"auto"` or absent | The recipe's value is used. |
| `gradient_accumulation_steps`, `gradient_clipping`, precision, `optimizer`, `scheduler` | The JSON overrides the recipe. A warning names each value that is overridden. |
| NaN or infinity, also as a string | Refused. `Infinity` is accepted where it means no limit, as in `gradient_clipping`. |
| `train_batch_size`, `train_micro_batch_size_per_gpu` | Ignored. `dataset_conf.batch_size` sets the batch size. |
| `bf16.enabled` | The weights are in bf16, with fp32 master copies for the optimizer. Frozen weights are rounded to bf16. A model that cannot run on bf16 weights falls back to autocast. |
| `fp16` | Its loss scaling options apply at every stage. `hysteresis` and `min_loss_scale` apply at stages 1 to 3 only. |
| `optimizer` | torch's class of that name is used, so that no compiler is needed. `Adam` decays weights as DeepSpeed's does: decoupled, and not at all by default. |
| `optimizer.params` | It accepts the class's arguments, and DeepSpeed's `adam_w_mode` and `bias_correction`. `torch_adam`, `set_grad_none` and `fp32_optimizer_states` are ignored. Any other key is refused, and so are the types Lamb, Lion, Muon and MuAdam. |
| `scheduler` | DeepSpeed's class of that name is used, or else torch's. `total_num_steps` is by default the length of the run. |
| Bucket sizes, `sub_group_size` | The default is 1/32 of the model, but at least 262,144 and at most 50M elements. Buckets are capped at the model's size, and `reduce_bucket_size` applies at stage 0 too. |
| `stage3_max_live_parameters`, `stage3_max_reuse_distance`, `stage3_param_persistence_threshold` | The defaults are, in this order: two buckets, one bucket, and the size up to which all small tensors together fill one bucket. With DeepSpeed's own defaults, a whole speech model would stay gathered on every GPU. |
| `overlap_comm` | Off unless the JSON turns it on. `ds-train doctor` tests it. |
| NVMe or partial offload, hpZ, MiCS, ZenFlow, quantised weights | Refused. |
| Any other section | Ignored with a warning, except DeepSpeed's communication, logging and profiling options. |
"""


def render():
    """Return the text of docs/settings.md."""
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
