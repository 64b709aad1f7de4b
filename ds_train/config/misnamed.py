"""Refuses a setting that has another trainer's name or is in the wrong section.

Otherwise it would be ignored, and the intended setting would silently keep its default.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from ds_train.config.parsing import unknown_keys
from ds_train.config.recipe import Recipe, names_overlap, value_at
from ds_train.config.settings import DataSettings, Settings, TrainSettings
from ds_train.utils.errors import UserError, closest

# What transformers, Lightning, NeMo, ESPnet, WeNet, SpeechBrain and icefall call each of our settings.
_OTHER_NAMES = {
    "optim_conf.lr": "lr learning_rate base_lr max_lr peak_lr init_lr",
    "optim_conf.weight_decay": "weight_decay wd",
    "optim_conf.betas": "betas adam_beta1 adam_beta2",
    "optim_conf.eps": "adam_epsilon",
    "optim_conf.momentum": "momentum",
    "optim": "optimizer",
    "scheduler": "lr_scheduler lr_scheduler_type lr_schedule sched",
    "scheduler_conf.warmup_steps": "warmup_steps warmup num_warmup_steps lr_warmup_steps",
    "scheduler_conf.warmup_ratio": "warmup_ratio",
    "train_conf.max_epoch": "epoch epochs num_epochs n_epochs max_epochs num_train_epochs number_of_epochs",
    "train_conf.max_steps": "steps num_steps total_steps max_train_steps num_training_steps max_update max_iters",
    "train_conf.accum_grad": "gradient_accumulation_steps accumulate_grad_batches grad_accum grad_accumulation_factor",
    "train_conf.grad_clip": "max_grad_norm gradient_clip_val gradient_clipping clip_grad_norm clip_norm",
    "train_conf.use_fp16": "fp16 use_amp",
    "train_conf.use_bf16": "bf16 precision mixed_precision",
    "train_conf.activation_checkpointing": "gradient_checkpointing",
    "train_conf.compile": "torch_compile",
    "train_conf.log_interval": "logging_steps log_every_n_steps",
    "train_conf.validate_interval": "eval_steps val_check_interval valid_interval",
    "train_conf.save_checkpoint_interval": "save_steps save_interval save_every_n",
    "train_conf.keep_nbest_models": "save_total_limit save_top_k keep_last_k",
    "train_conf.avg_keep_nbest_models_type": "metric_for_best_model monitor",
    "train_conf.higher_is_better": "greater_is_better",
    "train_conf.early_stopping_patience": "patience early_stopping",
    "train_conf.resume": "resume_from_checkpoint ckpt_path",
    "train_conf.decode_batch_size": "per_device_eval_batch_size eval_batch_size",
    "train_conf.use_wandb": "report_to",
    "train_conf.deepspeed_config": "deepspeed",
    "dataset_conf.batch_size": "per_device_train_batch_size train_batch_size micro_batch_size bs "
    "batch_bins batch_frames",
    "dataset_conf.num_workers": "dataloader_num_workers workers",
    "dataset_conf.max_source_length": "max_duration max_duration_in_seconds",
    "dataset_conf.min_source_length": "min_duration min_duration_in_seconds",
    "train_data_set_list": "train_data train_file train_manifest train_set train_dataset",
    "valid_data_set_list": "valid_data val_data cv_data validation_file valid_manifest val_manifest valid_set "
    "eval_dataset val_data_set_list dev_data_set_list",
    "output_dir": "exp_dir out_dir save_dir output_folder",
    "model": "model_name_or_path model_name base_model pretrained_model",
    "freeze_param": "freeze_encoder freeze_feature_encoder freeze",
    "lora_only": "use_lora use_peft lora",
    "lora_conf": "lora_r lora_rank lora_alpha lora_dropout",
    "language": "lang",
    "seed": "random_seed manual_seed seed_everything",
    "model_conf.lsm_weight": "label_smoothing label_smoothing_factor",
    "encoder_conf.dropout_rate": "dropout",
}
_WHISPERS_KEYS = ("language", "task", "lora_conf")
_LONGEST_WORD_TAKEN_AS_TYPED = 5  # short names must match exactly: `speed` is not a misspelling of `seed`
# The W&B account is left out: a recipe may hold it for other tools, and no result depends on it.
_OUR_NAME = {
    **{name: f"dataset_conf.{name}" for name in DataSettings.model_fields},
    **{name: f"train_conf.{name}" for name in TrainSettings.model_fields if not name.startswith("wandb_")},
    **{name: name for name in (*Settings.model_fields, *_WHISPERS_KEYS)},
    **{other: ours for ours, others in _OTHER_NAMES.items() for other in others.split()},
}
# FunASR's inference reads these, so a recipe may hold them. Someone who types one for training means ours.
_KEYS_FOR_INFERENCE = ("batch_size", "fp16", "bf16")
# FunASR's components take any option and ignore unknown ones. No component reads these settings.
_NEVER_COMPONENT_OPTIONS = """
    optim optim_conf.lr optim_conf.weight_decay optim_conf.betas optim_conf.eps scheduler scheduler_conf.warmup_steps
    scheduler_conf.warmup_ratio train_conf.max_epoch train_conf.max_steps train_conf.max_hours train_conf.accum_grad
    train_conf.grad_clip train_conf.log_interval train_conf.validate_interval train_conf.save_checkpoint_interval
    train_conf.keep_nbest_models train_conf.avg_nbest_model train_conf.early_stopping_patience train_conf.resume
    train_conf.use_fp16 train_conf.use_bf16 train_conf.max_forgetting dataset_conf.batch_size dataset_conf.batch_type
    dataset_conf.num_workers train_data_set_list valid_data_set_list output_dir freeze_param init_param lora_only
""".split()
_ALSO_OPTIONS_OF_COMPONENTS = "freeze use_lora lora use_amp fp16 bf16 precision steps patience".split()
_TRAINERS_SECTIONS = ("train_conf", "dataset_conf", "optim_conf", "scheduler_conf", "lora_conf")


def refuse_misnamed_settings(recipe: Recipe, overrides: Sequence[str], is_read: Callable[[str], bool]) -> None:
    """Raise a `UserError` for the first key that nothing reads, and that plainly means one of our settings.

    Args:
        recipe: The user's recipe, with the overrides applied.
        overrides: The command line's overrides. A key in the YAML file is accepted if our name is set as well.
        is_read: Says whether something else, such as the user's own code, reads a dotted name.
    """
    typed = [override.lstrip("+~").partition("=")[0] for override in overrides]
    suspects = [
        *unknown_keys(recipe, _WHISPERS_KEYS),
        *(key for key in _KEYS_FOR_INFERENCE if key in typed and recipe.get(key)),
    ]
    for key in suspects:
        is_typed = _is_on_command_line(key, typed)
        for name, ours in _intended_settings(key, value_at(recipe, key) if is_typed else None):
            if (is_typed or value_at(recipe, ours) is None) and not is_read(name):
                raise UserError(f"{name} is not a setting. Did you mean {ours}?")
    for name, ours in _misplaced_in_components(recipe):
        if (_is_on_command_line(name, typed) or value_at(recipe, ours) is None) and not is_read(name):
            raise UserError(f"{name} is not a setting. Did you mean {ours}?")


def refuse_misnamed_keywords(keywords: Mapping[str, Any]) -> None:
    """Raise a UserError for an unknown keyword of `ds_train.train` that stands for a setting, such as `epochs`."""
    for key in unknown_keys({"train_conf": keywords}):
        for _, ours in _intended_settings(key, None):
            section, _, name = ours.rpartition(".")
            advice = f"Did you mean {name}?" if section == "train_conf" else "docs/library.md lists the arguments."
            raise UserError(f"{key.removeprefix('train_conf.')} is not an argument of train. {advice}")


def our_name_for(key: str) -> str | None:
    """Return our dotted name for a key such as `learning_rate`, even if it is slightly misspelled, or None.

    Only the last part of a dotted key counts.
    """
    name = key.rpartition(".")[2]
    match = closest(name, _OUR_NAME, cutoff=1.0 if len(name) <= _LONGEST_WORD_TAKEN_AS_TYPED else 0.87)
    return _OUR_NAME[match] if match else None


def _intended_settings(key: str, value: Any) -> Iterator[tuple[str, str]]:
    """Yield (name, our setting) for an unknown key, or the keys below it, that stand for one of our settings."""
    ours = our_name_for(key)
    if ours and ours != key:
        yield key, ours
    elif isinstance(value, Mapping) and key.rpartition("_")[2] != "conf":  # as in NeMo's trainer.max_epochs
        for inner, inner_value in value.items():
            yield from _intended_settings(f"{key}.{inner}", inner_value)


def _misplaced_in_components(recipe: Recipe) -> Iterator[tuple[str, str]]:
    """Yield (name, our setting) for each trainer setting that is in a model's section, such as `model_conf.lr`."""
    for section, options in recipe.items():
        is_component = str(section).rpartition("_")[2] == "conf" and section not in _TRAINERS_SECTIONS
        if not (is_component and isinstance(options, Mapping)):
            continue
        for key in options:
            ours = _OUR_NAME.get(key)
            if ours in _NEVER_COMPONENT_OPTIONS and key not in _ALSO_OPTIONS_OF_COMPONENTS:
                yield f"{section}.{key}", ours


def _is_on_command_line(key: str, typed: Sequence[str]) -> bool:
    """Return whether a command-line override sets this key, a section that holds it, or a key below it."""
    return any(names_overlap(key, each) for each in typed)
