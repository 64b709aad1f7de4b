"""The settings that the trainer itself reads. docs/settings.md is generated from these descriptions."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, field_validator, model_validator

from ds_train.config.field_types import (
    ColumnNames,
    Names,
    NumberOrAuto,
    Options,
    ScopePairs,
    TrainingSets,
    ValidationSets,
)
from ds_train.metrics.stats import ERROR_RATES, STANDARD_METRICS

DEFAULT_OUTPUT_DIR = Path("exp")
# The words in the name of a model's own stat that say whether more or less of it is better.
_HIGHER_IS_BETTER = set("acc accuracy f1 precision recall auc bleu r2 iou".split())
_LOWER_IS_BETTER = set("loss err error errors cer wer eer der mse rmse mae nll ppl perplexity distance".split())

_Decibels = Annotated[float, Field(ge=-100, le=200)]


def _holds_nan(value: object) -> bool:
    """Return whether a value is NaN, or is a list or a mapping with a NaN anywhere in it."""
    if isinstance(value, Mapping):
        return any(map(_holds_nan, value.values()))
    if isinstance(value, list):
        return any(map(_holds_nan, value))
    return isinstance(value, float) and math.isnan(value)


class Section(BaseModel):
    """The base of each group of settings. A subclass's docstring is its heading in docs/settings.md."""

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True, protected_namespaces=())

    @field_validator("*")
    @classmethod
    def _refuse_nan(cls, value: object) -> object:
        """Reject NaN in any setting. Every comparison with NaN is false, so it would silently turn a limit off."""
        if _holds_nan(value):
            raise ValueError("NaN is not a number")
        return value


# How the loop trains, validates, saves and logs.
class TrainSettings(Section):
    """`train_conf`"""

    max_epoch: int = Field(
        default=100, ge=0, description="Train for this many epochs. Raise it to continue a finished run."
    )
    max_steps: int | None = Field(
        default=None,
        ge=1,
        description="Stop after this many optimizer steps. If it is set, `max_epoch` applies only when your own "
        "recipe sets it too.",
    )
    max_hours: float | None = Field(
        default=None,
        gt=0,
        description="Save and exit with code 0 this many hours after the command starts. Run the command again to "
        "continue.",
    )
    max_forgetting: float | None = Field(
        default=None,
        ge=0,
        allow_inf_nan=False,
        description="The most that the error rate [may rise](fine-tuning.md#limit-forgetting) on each validation "
        "set after the first, in percentage points.",
    )
    accum_grad: int = Field(
        default=1,
        ge=1,
        description="Accumulate the gradients of this many batches, counted per GPU, for each optimizer step.",
    )
    grad_clip: float = Field(default=10.0, description="Clip the gradient to this norm. 0 or less turns clipping off.")
    grad_clip_type: float = Field(
        default=2.0, gt=0, description="The order of the norm for `grad_clip`. ZeRO stages 1 to 3 support only 2."
    )
    loss_weighting: Literal["weight", "equal"] = Field(
        default="weight",
        description="How the batches of a step are averaged. `weight` uses the weight that the model returns with "
        "each loss. `equal` counts every batch the same.",
    )
    use_fp16: bool = Field(default=False, description="Train in fp16, with dynamic loss scaling.")
    use_bf16: bool = Field(default=False, description="Train with bfloat16 autocast. The weights stay in fp32.")
    fast: bool | None = Field(
        default=None,
        description="Which [faster layers](performance.md#using-faster-layers) to use. Unset: those that change only "
        "rounding. `true`: also bf16 where it is faster, and quicker dropout. `false`: the model's own layers.",
    )
    compile: bool = Field(
        default=False,
        description="Compile the model's repeated blocks with `torch.compile`. This does not work at ZeRO stage 3.",
    )
    cuda_graphs: bool = Field(
        default=False,
        description="[Replay](performance.md#replaying-cuda-graphs) the blocks of Paraformer, SenseVoice and other "
        "SANM models from CUDA graphs. This does not work at ZeRO stage 3.",
    )
    activation_checkpointing: bool = Field(
        default=False, description="Save memory by recomputing each block's activations in the backward pass."
    )
    split_on_oom: bool = Field(
        default=True,
        description="If a batch runs out of memory, run it again in two halves. This does not work at ZeRO stage 3.",
    )
    use_deepspeed: bool = Field(
        default=False,
        description="Use the JSON that `deepspeed_config` names. This key may also be at the top level of the recipe.",
    )
    deepspeed_config: str | None = Field(
        default=None, description="The path of a DeepSpeed JSON, or the name of a shipped one such as `zero2`."
    )
    use_fsdp: bool = Field(default=False, description="Use ZeRO stage 3 if no DeepSpeed JSON is given.")
    log_interval: int = Field(default=50, ge=1, description="Log every N batches, counted per GPU.")
    validate_interval: int = Field(
        default=5000,
        description="Validate every N batches, counted per GPU, as well as before each save. 0 or less turns the "
        "interval off.",
    )
    save_checkpoint_interval: int = Field(
        default=5000,
        description="Save every N batches, counted per GPU, as well as after each epoch. 0 or less turns the interval "
        "off.",
    )
    keep_nbest_models: int = Field(
        default=500, description="Keep this many of the best checkpoints, and also the newest. 0 or less keeps all."
    )
    avg_nbest_model: int = Field(
        default=10,
        ge=0,
        description="After training, average this many of the best checkpoints. 0 turns averaging off.",
    )
    avg_keep_nbest_models_type: str = Field(
        default="acc",
        description="The metric that ranks checkpoints: `acc`, `loss`, `cer`, `wer`, or any stat that the model "
        "returns. If the model has no `acc`, the loss is used instead.",
    )
    higher_is_better: bool | None = Field(
        default=None,
        description="Whether higher values are better, when checkpoints are ranked by one of the model's own stats. "
        "By default this is guessed from the stat's name.",
    )
    early_stopping_patience: int = Field(
        default=0,
        description="Stop after this many epochs without a better validation score. If checkpoints are ranked by "
        "`acc`, the score for this is the loss. 0 turns early stopping off.",
    )
    decode: bool = Field(
        default=False,
        description="Decode the validation sets and report CER and WER. This is on automatically when checkpoints are "
        "ranked by one of them, or `max_forgetting` is set.",
    )
    decode_max_utterances: int = Field(
        default=1000, description="Decode at most this many utterances of each validation set. 0 or less decodes all."
    )
    decode_batch_size: int = Field(
        default=16, ge=1, description="Decode this many utterances at once, if the model supports batches."
    )
    resume: bool | str = Field(
        default=True,
        union_mode="left_to_right",
        description="`true` resumes from the output folder's checkpoint, if it has one, and `false` refuses such a "
        "folder. A folder, file or https URL names a checkpoint to resume from when the output folder has "
        "none.",
    )
    effective_save_name_excludes: Names = Field(
        default=[], description="Leave frozen tensors whose names have these prefixes out of the `model.pt*` files."
    )
    timeout: float = Field(default=1800, gt=0, description="End the job if it makes no progress for this many seconds.")
    reset_gpu_cache: bool = Field(
        default=False,
        validation_alias=AliasChoices("reset_gpu_cache", "disable_gpu_cache"),
        description="Empty the GPU's memory cache after each validation.",
    )
    profile: bool = Field(default=False, description="Write a torch.profiler trace of a few steps to `profile/`.")
    tensorboard_all_ranks: bool = Field(
        default=False, description="Write TensorBoard curves from every rank, not only from rank 0."
    )
    hooks: list[dict[str, Any]] = Field(
        default=[],
        description="Your own hooks. Each entry has the class's dotted name in `_target_`, and the class's arguments.",
    )
    use_wandb: bool = Field(default=False, description="Also log to Weights & Biases. This needs the `wandb` extra.")
    wandb_project: str = Field(default="my_project", description="The W&B project.")
    wandb_team: str | None = Field(default=None, description="The W&B entity.")
    wandb_exp_name: str | None = Field(default=None, description="The W&B run's name.")
    wandb_token: str | None = Field(default=None, description="The W&B API key. It is never written to disk.")

    @model_validator(mode="after")
    def _one_precision(self) -> "TrainSettings":
        """Reject settings that ask for both fp16 and bf16."""
        if self.use_fp16 and self.use_bf16:
            raise ValueError("use_fp16 and use_bf16 are both true; choose one")
        return self

    @property
    def ranks_by_own_stat(self) -> bool:
        """Whether checkpoints are ranked by a stat that the model reports, rather than by a standard metric."""
        return self.avg_keep_nbest_models_type not in STANDARD_METRICS

    @property
    def own_stat_is_higher_better(self) -> bool:
        """Whether checkpoints are ranked by a stat that the model reports, and higher values of it are better."""
        return self.ranks_by_own_stat and bool(self.own_stat_direction)

    @property
    def own_stat_direction(self) -> bool | None:
        """Whether a higher ranking stat is better, from `higher_is_better` or else its name. None if neither says."""
        if self.higher_is_better is not None:
            return self.higher_is_better
        words = set(re.findall(r"[a-z]+[0-9]*", self.avg_keep_nbest_models_type.lower()))
        if words & _LOWER_IS_BETTER:
            return False
        return True if words & _HIGHER_IS_BETTER else None

    @property
    def ranks_by_error_rate(self) -> bool:
        """Whether checkpoints are ranked by CER or WER."""
        return self.avg_keep_nbest_models_type in ERROR_RATES

    @property
    def decodes(self) -> bool:
        """Whether validation decodes audio: on request, or because ranking or `max_forgetting` needs error rates."""
        return self.decode or self.ranks_by_error_rate or self.max_forgetting is not None

    @property
    def epoch_limit(self) -> int:
        """The most epochs that the run may take.

        If only `max_steps` is set, the default of `max_epoch` does not apply. The limit is then `max_steps`, since an
        epoch has at least one step.
        """
        if self.max_steps and "max_epoch" not in self.model_fields_set:
            return self.max_steps
        return self.max_epoch

    def total_steps(self, steps_per_epoch: int) -> int:
        """Return the optimizer steps of the whole run, as limited by `max_epoch` and `max_steps`."""
        by_epochs = self.epoch_limit * steps_per_epoch
        return min(by_epochs, self.max_steps or by_epochs)

    def total_epochs(self, steps_per_epoch: int) -> int:
        """Return the number of epochs in the run, including a last one that `max_steps` cuts short."""
        return math.ceil(self.total_steps(steps_per_epoch) / steps_per_epoch)

    def is_last_step(self, step: int) -> bool:
        """Return whether this many steps reach `max_steps`. Return False if that is not set."""
        return self.max_steps is not None and step >= self.max_steps


class GroupSettings(Section):
    """An entry of `optim_groups`: a pattern of parameter names, and optimizer options for those parameters."""

    model_config = ConfigDict(extra="allow")  # any other option of the optimizer

    match: str = Field(min_length=1)
    lr: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    weight_decay: float | None = Field(default=None, ge=0, allow_inf_nan=False)

    @property
    def options(self) -> dict[str, Any]:
        """The optimizer options that this group sets."""
        return self.model_dump(exclude={"match"}, exclude_none=True)


class ReverbSettings(Section):
    """The settings of `dataset_conf.reverb`."""

    model_config = ConfigDict(extra="forbid")

    source: Path
    probability: float = Field(default=0.5, ge=0, le=1)


class NoiseSettings(ReverbSettings):
    """The settings of `dataset_conf.noise`."""

    snr_db: tuple[_Decibels, _Decibels] = (5, 20)

    @field_validator("snr_db")
    @classmethod
    def _lowest_first(cls, snr_db: tuple[float, float]) -> tuple[float, float]:
        """Reject a range of signal-to-noise ratios whose first value is the higher one."""
        if snr_db[0] > snr_db[1]:
            raise ValueError("give the lowest first")
        return snr_db


# How utterances are filtered, batched and loaded.
class DataSettings(Section):
    """`dataset_conf`"""

    index_ds: str = Field(default="IndexDSJsonl", description="The class that reads manifests.")
    columns: ColumnNames = Field(
        default={},
        description="The names of the corpus's columns, if they are not recognized: `{source: ..., target: ...}`. For "
        "a table without a header, give their numbers. You can also name `key`, `start`, `end`, `duration`, `channel` "
        "and `language`. `start: null` ignores times, and `channel: null` mixes the channels.",
    )
    remeasure: bool = Field(default=False, description="Ignore the lengths in manifests, and measure the audio.")
    noise: NoiseSettings | None = Field(
        default=None,
        description="Mix recorded noise into training audio: `{source: PATH, probability: 0.5, snr_db: [5, 20]}`.",
    )
    reverb: ReverbSettings | None = Field(
        default=None,
        description="Add reverberation to training audio, from recorded impulse responses: `{source: PATH, "
        "probability: 0.5}`.",
    )
    new_tokens: list[str] | str | None = Field(
        default=None, description="[Words to add](fine-tuning.md#add-new-words) to the vocabulary: a list, or a file."
    )
    batch_sampler: str = Field(
        default="BatchSampler",
        description="How utterances are grouped into batches: the name of one of FunASR's samplers, or of your own "
        "class.",
    )
    batch_type: str = Field(
        default="example",
        description="The unit of `batch_size`. `example` counts utterances. `token` and `length` count frames, "
        "including padding.",
    )
    batch_size: NumberOrAuto = Field(
        default=1,
        description="The size of one batch, in the unit of `batch_type`. `auto` finds the largest that fits in memory.",
    )
    batch_size_sample_max: int = Field(
        default=200,
        ge=1,
        description="The most utterances in one batch, when `BatchSampler` sorts by length (see `sort_size`).",
    )
    sort_size: int = Field(
        default=-1,
        description="When `batch_size` counts frames, `BatchSampler` sorts by length within buffers of this many "
        "utterances. 0 or less turns sorting off.",
    )
    shuffle: bool = Field(default=True, description="Shuffle the training set each epoch.")
    drop_last: bool = Field(
        default=False,
        description="Drop the last batch if it is not full. This applies only with `batch_type: example`.",
    )
    pack: bool = Field(
        default=False,
        description="Whisper only, and on by default for it: [join utterances](whisper.md#packing) into 30 s windows.",
    )
    data_split_num: int = Field(
        default=1,
        ge=1,
        le=100_000,
        description="Cut each epoch into this many slices, which are shuffled and batched separately.",
    )
    min_source_length: float = Field(
        default=0, description="Leave out utterances with fewer frames than this. A frame is 10 ms."
    )
    max_source_length: float = Field(default=2048, description="Leave out utterances with more frames than this.")
    min_target_length: float = Field(
        default=0, description="Leave out utterances whose transcript is shorter than this."
    )
    max_target_length: float = Field(
        default=2048, description="Leave out utterances whose transcript is longer than this."
    )
    max_token_length: float | None = Field(
        default=None,
        description="Leave out utterances whose frames plus tokens exceed this (2200 if unset). With `BatchSampler`, "
        "also leave out those whose frames alone exceed it (if unset, 2048 when `batch_size` counts "
        "frames).",
    )
    length_scale_source: float = Field(
        default=1.0,
        gt=0,
        description="Divide the frames by this before `BatchSampler` compares them with `max_token_length`. This "
        "applies only with `batch_type: example`.",
    )
    max_bad_fraction: float = Field(
        default=0.05, ge=0, le=1, description="Stop if more than this fraction of the utterances cannot be read."
    )
    num_workers: int = Field(default=4, ge=0, le=1024, description="The number of data loader processes per GPU.")
    prefetch_factor: int = Field(
        default=2, ge=1, le=10_000, description="The number of optimizer steps that each loader process reads ahead."
    )
    pin_memory: bool = Field(default=True, description="Put batches in pinned memory, for faster copies to the GPU.")


# All that the trainer reads of a recipe, with the two sections above inside it.
class Settings(Section):
    """Top level"""

    output_dir: Path = Field(default=DEFAULT_OUTPUT_DIR, description="The folder for checkpoints, logs and metrics.")
    seed: int = Field(
        default=0,
        ge=0,
        description="The seed for the initial weights, the order of the data, and the randomness in each batch, such "
        "as dropout.",
    )
    train_data_set_list: TrainingSets = Field(
        default={},
        description="The training data, in [any supported format](data.md#formats). To mix several corpora, give "
        "`{path: repeat factor, ...}`.",
    )
    valid_data_set_list: ValidationSets = Field(
        default={},
        description="The validation data, in the same formats, or `auto` to "
        "[hold out a part of the training data](data.md#hold-out-a-validation-set). For several sets, give "
        "`{name: path, ...}`. Checkpoints are ranked on the first.",
    )
    dataset: str = Field(default="AudioDataset", description="FunASR's dataset class.")
    optim: str = Field(default="adam", description="The optimizer, by its name in FunASR.")
    optim_conf: Options = Field(default={}, description="The optimizer's arguments, such as `lr`.")
    optim_groups: list[GroupSettings] = Field(
        default=[],
        description="Different optimizer options "
        "[for some modules](fine-tuning.md#set-the-learning-rate-and-run-length): `[{match: encoder, lr: 1e-5}, ...]`.",
    )
    scheduler: str | None = Field(
        default="warmuplr",
        description="The learning rate schedule: `linear`, `cosine`, or a scheduler's name in FunASR. `null` keeps "
        "the rate constant.",
    )
    scheduler_conf: Options = Field(
        default={},
        description="The scheduler's arguments. In place of `warmup_steps` you can give `warmup_ratio`, a fraction of "
        "the run.",
    )
    init_param: str | None = Field(default=None, description="A file of weights to start from.")
    init_token_list: Path | None = Field(
        default=None,
        description="The token list that `init_param` was trained with. It is needed only if it is not beside that "
        "file.",
    )
    scope_map: ScopePairs = Field(
        default=[],
        description="Rename tensors when loading `init_param`. Give pairs of prefixes: the one in the file, then the "
        "one in the model. `None` is the empty prefix.",
    )
    excludes: Names = Field(default=[], description="Do not load tensors with these prefixes from `init_param`.")
    ignore_init_mismatch: bool = Field(
        default=True,
        description="Skip a tensor in `init_param` whose shape differs from the model's. `false` makes that an error.",
    )
    freeze_param: Names = Field(default=[], description="Do not train these modules or parameters.")
    lora_only: bool = Field(
        default=False, description="Train only the LoRA tensors and, as FunASR does, Paraformer's CIF predictor."
    )
    lora_bias: Literal["none", "all", "lora_only"] = Field(
        default="none",
        description="Which biases are also trained with `lora_only`: `none`, `all`, or `lora_only` for those of the "
        "LoRA layers.",
    )
    device: str | None = Field(
        default=None,
        description="`cpu` trains without a GPU. In a single process, a name such as `cuda:1` chooses the GPU.",
    )
    backend: str | None = Field(
        default=None,
        description="The `torch.distributed` back end, such as `nccl` or `gloo`. By default it is chosen for the "
        "device.",
    )
    enable_tf32: bool = Field(default=True, description="Allow TF32 matrix products on CUDA.")
    cudnn_enabled: bool = Field(default=True, description="Sets `torch.backends.cudnn.enabled`.")
    cudnn_benchmark: bool = Field(default=False, description="Sets `torch.backends.cudnn.benchmark`.")
    cudnn_deterministic: bool = Field(default=True, description="Sets `torch.backends.cudnn.deterministic`.")
    trust_remote_code: bool = Field(
        default=False, description="Import the file `remote_code`, so that the recipe can use its classes."
    )
    remote_code: str = Field(default="model", description="The Python file with your own classes.")
    train_conf: TrainSettings = Field(default=TrainSettings(), description="See below.")
    dataset_conf: DataSettings = Field(default=DataSettings(), description="See below.")
