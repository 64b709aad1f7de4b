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
        """Every comparison with NaN is false, so it would turn a limit off in silence."""
        if _holds_nan(value):
            raise ValueError("NaN is not a number")
        return value


# How the loop trains, validates, saves and logs.
class TrainSettings(Section):
    """`train_conf`"""

    max_epoch: int = Field(default=100, ge=0, description="Epochs to train. Raise it to carry on with a finished run.")
    max_steps: int | None = Field(
        default=None,
        ge=1,
        description="End after this many optimizer steps. Then `max_epoch` counts only if your own recipe sets it.",
    )
    max_hours: float | None = Field(
        default=None, gt=0, description="Save and stop, with status 0, so long after this start. Run again to carry on."
    )
    max_forgetting: float | None = Field(
        default=None,
        ge=0,
        allow_inf_nan=False,
        description="Points of error rate that the other validation sets [may lose](fine-tuning.md#forgetting).",
    )
    accum_grad: int = Field(default=1, ge=1, description="Batches per rank in one optimizer step.")
    grad_clip: float = Field(default=10.0, description="Largest gradient norm; 0 or less turns clipping off.")
    grad_clip_type: float = Field(default=2.0, gt=0, description="Which norm. Stages 1 to 3 take only 2.")
    loss_weighting: Literal["weight", "equal"] = Field(
        default="weight", description="`weight` weighs each batch by the model's weight; `equal` takes the plain mean."
    )
    use_fp16: bool = Field(default=False, description="Half precision with dynamic loss scaling.")
    use_bf16: bool = Field(default=False, description="bfloat16 autocast over fp32 weights.")
    fast: bool = Field(
        default=False, description="Use the speed-ups that change rounding, where this hardware gains by them."
    )
    compile: bool = Field(
        default=False, description="Compile each kind of repeated block with `torch.compile`. Not at ZeRO stage 3."
    )
    activation_checkpointing: bool = Field(
        default=False, description="Recompute each block in backward, to save memory."
    )
    split_on_oom: bool = Field(
        default=True, description="Run a batch that runs out of memory again in halves. Not at ZeRO stage 3."
    )
    use_deepspeed: bool = Field(default=False, description="Read `deepspeed_config`. Also accepted at the top level.")
    deepspeed_config: str | None = Field(default=None, description="A ZeRO JSON, or a shipped name such as `zero2`.")
    use_fsdp: bool = Field(default=False, description="Without a JSON, use ZeRO stage 3.")
    log_interval: int = Field(default=50, ge=1, description="One rank's batches between log lines.")
    validate_interval: int = Field(
        default=5000, description="One rank's batches between validations; 0 or less: by epoch."
    )
    save_checkpoint_interval: int = Field(
        default=5000, description="One rank's batches between saves; 0 or less: by epoch."
    )
    keep_nbest_models: int = Field(
        default=500, description="Weight files to keep, beside the newest; 0 or less keeps all."
    )
    avg_nbest_model: int = Field(
        default=10, ge=0, description="How many of the best to average after training; 0 for none."
    )
    avg_keep_nbest_models_type: str = Field(
        default="acc",
        description="What ranks checkpoints: `acc` (or loss, if there is none), `loss`, `cer`, `wer`, or any stat.",
    )
    higher_is_better: bool | None = Field(
        default=None, description="The direction, where a stat of the model's own ranks. Unset, its name decides."
    )
    early_stopping_patience: int = Field(
        default=0, description="Stop after this many epochs without a better score. Where `acc` ranks, loss decides."
    )
    decode: bool = Field(
        default=False,
        description="Decode in validation, for CER and WER. Implied when one of them ranks, and by `max_forgetting`.",
    )
    decode_max_utterances: int = Field(
        default=1000, description="Utterances decoded per validation set; 0 or less: all."
    )
    decode_batch_size: int = Field(
        default=16, ge=1, description="Utterances decoded at once, where the model takes batches."
    )
    resume: bool | str = Field(
        default=True,
        union_mode="left_to_right",
        description="Carry on from the output folder; or a folder, file or https URL.",
    )
    effective_save_name_excludes: Names = Field(
        default=[], description="Prefixes of frozen tensors left out of `model.pt*`."
    )
    timeout: float = Field(default=1800, gt=0, description="Seconds without progress after which the job ends.")
    reset_gpu_cache: bool = Field(
        default=False,
        validation_alias=AliasChoices("reset_gpu_cache", "disable_gpu_cache"),
        description="Empty the device's memory cache after each validation.",
    )
    profile: bool = Field(default=False, description="Write a torch.profiler trace of a few steps to `profile/`.")
    tensorboard_all_ranks: bool = Field(default=False, description="Let every rank write its own TensorBoard curves.")
    hooks: list[dict[str, Any]] = Field(default=[], description="Your own hooks, each a `_target_` and its arguments.")
    use_wandb: bool = Field(default=False, description="Also log to Weights & Biases (extra `wandb`).")
    wandb_project: str = Field(default="my_project", description="The W&B project.")
    wandb_team: str | None = Field(default=None, description="The W&B entity.")
    wandb_exp_name: str | None = Field(default=None, description="The W&B run's name.")
    wandb_token: str | None = Field(default=None, description="The W&B API key. It is never written to disk.")

    @model_validator(mode="after")
    def _one_precision(self) -> "TrainSettings":
        if self.use_fp16 and self.use_bf16:
            raise ValueError("use_fp16 and use_bf16 are both true; choose one")
        return self

    @property
    def ranks_by_own_stat(self) -> bool:
        return self.avg_keep_nbest_models_type not in STANDARD_METRICS

    @property
    def own_stat_is_higher_better(self) -> bool:
        return self.ranks_by_own_stat and bool(self.own_stat_direction)

    @property
    def own_stat_direction(self) -> bool | None:
        """Whether more of the ranking stat is better, by the setting or else by its name. None if neither says."""
        if self.higher_is_better is not None:
            return self.higher_is_better
        words = set(re.findall(r"[a-z]+[0-9]*", self.avg_keep_nbest_models_type.lower()))
        if words & _LOWER_IS_BETTER:
            return False
        return True if words & _HIGHER_IS_BETTER else None

    @property
    def ranks_by_error_rate(self) -> bool:
        return self.avg_keep_nbest_models_type in ERROR_RATES

    @property
    def decodes(self) -> bool:
        """Whether validation decodes: on request, or because an error rate chooses among weights."""
        return self.decode or self.ranks_by_error_rate or self.max_forgetting is not None

    @property
    def epoch_limit(self) -> int:
        """With `max_steps`, the default of `max_epoch` is no limit. An epoch has at least one step."""
        if self.max_steps and "max_epoch" not in self.model_fields_set:
            return self.max_steps
        return self.max_epoch

    def total_steps(self, steps_per_epoch: int) -> int:
        by_epochs = self.epoch_limit * steps_per_epoch
        return min(by_epochs, self.max_steps or by_epochs)

    def total_epochs(self, steps_per_epoch: int) -> int:
        """The last may be cut short."""
        return math.ceil(self.total_steps(steps_per_epoch) / steps_per_epoch)

    def is_last_step(self, step: int) -> bool:
        return self.max_steps is not None and step >= self.max_steps


class GroupSettings(Section):
    """An entry of `optim_groups`"""

    model_config = ConfigDict(extra="allow")  # any other option of the optimizer

    match: str = Field(min_length=1)
    lr: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    weight_decay: float | None = Field(default=None, ge=0, allow_inf_nan=False)

    @property
    def options(self) -> dict[str, Any]:
        return self.model_dump(exclude={"match"}, exclude_none=True)


class ReverbSettings(Section):
    """`dataset_conf.reverb`"""

    model_config = ConfigDict(extra="forbid")

    source: Path
    probability: float = Field(default=0.5, ge=0, le=1)


class NoiseSettings(ReverbSettings):
    """`dataset_conf.noise`"""

    snr_db: tuple[_Decibels, _Decibels] = (5, 20)

    @field_validator("snr_db")
    @classmethod
    def _lowest_first(cls, snr_db: tuple[float, float]) -> tuple[float, float]:
        if snr_db[0] > snr_db[1]:
            raise ValueError("give the lowest first")
        return snr_db


# How utterances are filtered, batched and loaded.
class DataSettings(Section):
    """`dataset_conf`"""

    index_ds: str = Field(default="IndexDSJsonl", description="The manifest reader.")
    columns: ColumnNames = Field(
        default={},
        description="The corpus's columns, where their names are unusual: `{source: ..., target: ...}`. Also `key`, "
        "`start`, `end`, `duration`, `channel` and `language`. `start: null` ignores times, and `channel: null` mixes "
        "the channels.",
    )
    remeasure: bool = Field(default=False, description="Ignore the lengths in manifests, and measure the audio.")
    noise: NoiseSettings | None = Field(
        default=None,
        description="Mix recorded noise into training audio: `{source: PATH, probability: 0.5, snr_db: [5, 20]}`.",
    )
    reverb: ReverbSettings | None = Field(
        default=None, description="Give training audio a room's echo: `{source: PATH, probability: 0.5}`."
    )
    new_tokens: list[str] | str | None = Field(
        default=None, description="[Words to add](fine-tuning.md#new-words) to the vocabulary: a list, or a file."
    )
    batch_sampler: str = Field(
        default="BatchSampler", description="The batching rule: a stock name, or your own class."
    )
    batch_type: str = Field(
        default="example", description="`example` counts utterances; `token` or `length`, padded frames."
    )
    batch_size: NumberOrAuto = Field(
        default=1, description="The budget of one batch. `auto` finds the largest that fits in memory."
    )
    batch_size_sample_max: int = Field(
        default=200, ge=1, description="Most utterances in a sorted `BatchSampler` batch."
    )
    sort_size: int = Field(
        default=-1, description="`BatchSampler` sorts by length within buffers of this many utterances."
    )
    shuffle: bool = Field(default=True, description="Shuffle the training set each epoch.")
    drop_last: bool = Field(
        default=False, description="With `batch_type: example`, drop a last batch that is not full."
    )
    data_split_num: int = Field(default=1, ge=1, le=100_000, description="Cut each epoch into this many slices.")
    min_source_length: float = Field(default=0, description="Leave out clips with fewer 10 ms frames.")
    max_source_length: float = Field(default=2048, description="Leave out clips with more frames.")
    min_target_length: float = Field(default=0, description="Leave out shorter transcripts.")
    max_target_length: float = Field(default=2048, description="Leave out longer transcripts.")
    max_token_length: float | None = Field(
        default=None,
        description="Most frames plus tokens (2200). `BatchSampler` by frames also limits frames to it (2048).",
    )
    length_scale_source: float = Field(
        default=1.0, gt=0, description="Divides frames for that limit, by `example` only."
    )
    max_bad_fraction: float = Field(
        default=0.05, ge=0, le=1, description="Stop when more than this share is unreadable."
    )
    num_workers: int = Field(default=4, ge=0, le=1024, description="Loader processes per rank.")
    prefetch_factor: int = Field(default=2, ge=1, le=10_000, description="Steps that each loader process reads ahead.")
    pin_memory: bool = Field(default=True, description="Pin batches for faster copies to an accelerator.")


# All that the trainer reads of a recipe, with the two sections above inside it.
class Settings(Section):
    """Top level"""

    output_dir: Path = Field(default=DEFAULT_OUTPUT_DIR, description="The output folder.")
    seed: int = Field(
        default=0, ge=0, description="Seeds the initial weights, the batch plan and each batch's randomness."
    )
    train_data_set_list: TrainingSets = Field(
        default={}, description="A corpus in [any format](data.md#formats); or `{path: repeat factor, ...}`."
    )
    valid_data_set_list: ValidationSets = Field(
        default={}, description="The same for validation; or `{name: path, ...}`, of which the first ranks."
    )
    dataset: str = Field(default="AudioDataset", description="FunASR's dataset class.")
    optim: str = Field(default="adam", description="FunASR's name of the optimizer.")
    optim_conf: Options = Field(default={}, description="Its arguments.")
    optim_groups: list[GroupSettings] = Field(
        default=[],
        description="Its options [by module](fine-tuning.md#rates-and-length): `[{match: encoder, lr: 1e-5}, ...]`.",
    )
    scheduler: str | None = Field(
        default="warmuplr", description="`linear`, `cosine`, or FunASR's name of one; `null` for a constant rate."
    )
    scheduler_conf: Options = Field(
        default={}, description="Its arguments. `warmup_ratio`, a share of the run, may stand for `warmup_steps`."
    )
    init_param: str | None = Field(default=None, description="A file of weights to start from.")
    init_token_list: Path | None = Field(
        default=None, description="The token list of `init_param`, if it is not beside it."
    )
    scope_map: ScopePairs = Field(
        default=[], description="Pairs of prefixes: the file's, then the model's. `None` is the empty prefix."
    )
    excludes: Names = Field(default=[], description="Prefixes of tensors that are not loaded from `init_param`.")
    ignore_init_mismatch: bool = Field(
        default=True, description="Skip a tensor of another shape; `false` makes it an error."
    )
    freeze_param: Names = Field(default=[], description="Modules or parameters that are not trained.")
    lora_only: bool = Field(default=False, description="Train only the LoRA tensors (and CIF, as FunASR does).")
    lora_bias: Literal["none", "all", "lora_only"] = Field(
        default="none", description="Which biases train with `lora_only`."
    )
    device: str | None = Field(
        default=None, description="`cpu` keeps the run off the GPUs; `cuda:1` chooses one for a single process."
    )
    backend: str | None = Field(default=None, description="The process group's back end; by default the device's own.")
    enable_tf32: bool = Field(default=True, description="Allow TF32 matrix products on CUDA.")
    cudnn_enabled: bool = Field(default=True, description="`torch.backends.cudnn.enabled`.")
    cudnn_benchmark: bool = Field(default=False, description="`torch.backends.cudnn.benchmark`.")
    cudnn_deterministic: bool = Field(default=True, description="`torch.backends.cudnn.deterministic`.")
    trust_remote_code: bool = Field(
        default=False, description="Import `remote_code`, so that its classes are registered."
    )
    remote_code: str = Field(default="model", description="The Python file with your own classes.")
    train_conf: TrainSettings = Field(default=TrainSettings(), description="See below.")
    dataset_conf: DataSettings = Field(default=DataSettings(), description="See below.")
