"""Classifies every setting by what changing it means for a run that already has checkpoints."""

from enum import Enum
from fnmatch import fnmatchcase


class SettingClass(Enum):
    """What happens when a run is started again with another value of a setting."""

    DEFINES_THE_RUN = "defines the run"  # the start is refused
    REMAINING_STEPS = "remaining steps"  # the value applies from now on, and is refused if no step is left
    FREE = "free"  # it does not change what a step learns


# These settings are not compared as text, since files move and one thing has many spellings. A resumed run compares
# the contents instead: the starting weights, the token list and the training utterances.
_STARTING_WEIGHTS = "model model_path model_revision hub init_param init_token_list scope_map excludes".split()
_TOKEN_LIST = "tokenizer_conf.token_list token_list token_lists dataset_conf.new_tokens".split()
_TRAINING_DATA = "train_data_set_list dataset_conf.index_ds dataset_conf.columns dataset_conf.remeasure".split()
COMPARED_BY_CONTENT = frozenset([*_STARTING_WEIGHTS, *_TOKEN_LIST, *_TRAINING_DATA])

_DEFINES_THE_RUN = """
    language task lora_conf.lora_alpha lora_conf.r frontend normalize
""".split()
_REMAINING_STEPS = """
    seed dataset optim optim_conf optim_groups scheduler scheduler_conf freeze_param lora_only lora_bias lora_conf
    lora_conf.lora_dropout lora_conf.target_modules specaug frontend_conf.dither seg_dicts deepspeed_json
    train_conf.accum_grad train_conf.grad_clip train_conf.grad_clip_type train_conf.loss_weighting
    train_conf.use_fp16 train_conf.use_bf16 train_conf.fast
    dataset_conf.noise dataset_conf.reverb dataset_conf.batch_sampler dataset_conf.batch_type dataset_conf.batch_size
    dataset_conf.batch_size_sample_max dataset_conf.sort_size dataset_conf.shuffle dataset_conf.drop_last
    dataset_conf.data_split_num dataset_conf.min_source_length dataset_conf.max_source_length
    dataset_conf.min_target_length dataset_conf.max_target_length dataset_conf.max_token_length
    dataset_conf.length_scale_source dataset_conf.pack
""".split()
# The limits on a run's length are free: they decide how many steps remain.
_FREE = """
    output_dir valid_data_set_list ignore_init_mismatch device backend enable_tf32 cudnn_enabled cudnn_benchmark
    cudnn_deterministic trust_remote_code remote_code model_conf.hub
    train_conf.max_epoch train_conf.max_steps train_conf.max_hours train_conf.early_stopping_patience
    train_conf.max_forgetting train_conf.resume train_conf.compile train_conf.activation_checkpointing
    train_conf.cuda_graphs train_conf.split_on_oom train_conf.use_deepspeed train_conf.deepspeed_config
    train_conf.use_fsdp train_conf.log_interval train_conf.validate_interval train_conf.save_checkpoint_interval
    train_conf.keep_nbest_models train_conf.avg_nbest_model train_conf.avg_keep_nbest_models_type
    train_conf.higher_is_better train_conf.decode train_conf.decode_max_utterances train_conf.decode_batch_size
    train_conf.effective_save_name_excludes train_conf.timeout train_conf.reset_gpu_cache train_conf.profile
    train_conf.tensorboard_all_ranks train_conf.hooks train_conf.use_wandb train_conf.wandb_project
    train_conf.wandb_team train_conf.wandb_exp_name train_conf.wandb_token
    dataset_conf.max_bad_fraction dataset_conf.num_workers dataset_conf.prefetch_factor dataset_conf.pin_memory
    dataset_conf.persistent_workers dataset_conf.retry
""".split()

CLASS_OF_SETTING = {
    **dict.fromkeys([*_STARTING_WEIGHTS, *_TOKEN_LIST, *_DEFINES_THE_RUN], SettingClass.DEFINES_THE_RUN),
    **dict.fromkeys([*_TRAINING_DATA, *_REMAINING_STEPS], SettingClass.REMAINING_STEPS),
    **dict.fromkeys(_FREE, SettingClass.FREE),
}

# FunASR's classes and the user's own take options that we cannot list. The first pattern that matches decides.
_CLASS_OF_PATTERN = {
    "train_conf.*": SettingClass.FREE,  # nothing reads a key that is not listed above
    "frontend_conf.*": SettingClass.DEFINES_THE_RUN,
    "*_conf.attention_heads": SettingClass.DEFINES_THE_RUN,  # no tensor's shape would show a change
    "*_conf*.lora_alpha": SettingClass.DEFINES_THE_RUN,
    "*_conf.init_param_path": SettingClass.DEFINES_THE_RUN,
    "tokenizer_conf.bpemodel": SettingClass.DEFINES_THE_RUN,
    "*_conf.*": SettingClass.REMAINING_STEPS,
    "*encoder": SettingClass.REMAINING_STEPS,
    "*decoder": SettingClass.REMAINING_STEPS,
    "predictor": SettingClass.REMAINING_STEPS,
    "tokenizer": SettingClass.REMAINING_STEPS,
}


def listed_name(name: str) -> str | None:
    """Return the entry of `CLASS_OF_SETTING` that a dotted name is or belongs to, or None.

    For example, `optim_conf.lr` belongs to `optim_conf`.
    """
    while name and name not in CLASS_OF_SETTING:
        name = name.rpartition(".")[0]
    return name or None


def class_of(name: str) -> SettingClass:
    """Return the `SettingClass` of a dotted name, which says whether a resumed run may change it.

    A key that configures nothing is free to change.
    """
    listed = listed_name(name)
    if listed:
        return CLASS_OF_SETTING[listed]
    matches = (kind for pattern, kind in _CLASS_OF_PATTERN.items() if fnmatchcase(name, pattern))
    return next(matches, SettingClass.FREE)
