"""wav2vec2 and its kin, with a CTC head: HuBERT, MMS, w2v-BERT and others. WavLM has its own module."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import nn
from transformers import AutoTokenizer

from ds_train.backends.huggingface import internals
from ds_train.backends.huggingface.batches import Inputs, joined
from ds_train.backends.huggingface.ctc import mms
from ds_train.backends.huggingface.ctc.model import Ctc
from ds_train.backends.huggingface.ctc.vocabulary import Symbols
from ds_train.backends.huggingface.kind import Loss
from ds_train.backends.huggingface.kind_files import read_part
from ds_train.backends.huggingface.recipes import TransformersSettings
from ds_train.checkpoint.weights import Weights
from ds_train.config.inheriting import laid_over
from ds_train.config.recipe import Recipe
from ds_train.config.settings import Settings
from ds_train.model.passes import Pass
from ds_train.utils.errors import UserError
from ds_train.utils.patching import Patches

_ADAPTER_RATE = 1e-3
_DROPOUTS = ("attention_dropout", "activation_dropout", "hidden_dropout", "feat_proj_dropout", "final_dropout")


class TimeMasked(Ctc):
    """A CTC model that, in training, puts a learnt vector in place of random spans of its frames."""

    learning_rate = 1e-4

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self.encoder_name = self.module.base_model_prefix
        self.module.base_model.encoder.layerdrop = self.module.config.layerdrop  # where the check for stage 3 looks

    @classmethod
    def read_config(cls, folder: Path) -> Any:
        """Return the config. One for a model without a head may give no size for it."""
        config = super().read_config(folder)
        config.vocab_size = config.vocab_size or 1
        return config

    @classmethod
    def defaults(cls, recipe: Recipe) -> Recipe:
        """Return the defaults. transformers would mask two spans of every clip, which can be all of a short one."""
        return laid_over(super().defaults(recipe), {"model_conf": {"mask_time_min_masks": 0}})

    def frames(self, input_length: int) -> int:
        """Return the number of frames that the head gives for features of this length."""
        return internals.wav2vec2_frames(self.module, input_length)

    def batch(self, examples: list[Inputs]) -> Mapping[str, Any]:
        """Return the examples as one batch, padded to at least a masked span's length, as transformers requires."""
        config = self.module.config
        shortest = (config.mask_time_length + 2) * math.prod(getattr(config, "conv_stride", ()))
        no_rows = {
            name: tensor.new_zeros(0, 1 if name == "labels" else shortest, *tensor.shape[2:])
            for name, tensor in examples[0].items()
        }
        return joined([*examples, no_rows])

    def completed(self, weights: Weights) -> Weights:
        """Return the weights with the vector for masked frames, which some releases lack."""
        name = f"{self.module.base_model_prefix}.masked_spec_embed"
        return {name: torch.zeros(self.module.config.hidden_size)} | super().completed(weights)


class W2vBert(TimeMasked):
    """w2v-BERT, which takes filterbank features."""

    model_types = ("wav2vec2-bert",)
    learning_rate = 2e-5
    lora_targets = ("linear_q", "linear_v")


class Wav2Vec2(TimeMasked):
    """A model that takes the waveform. Its convolutions are frozen, and a model with adapters trains only those."""

    model_types: ClassVar[tuple[str, ...]] = ("wav2vec2", "hubert", "unispeech", "unispeech-sat")
    switches = ("train_convolutions", "adapters_only")

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self._sample_counts: list[int] = []  # of the batch that is being run
        self.passes = [Pass("group norm without the padding", self._normalize_without_padding), *self.passes]

    @classmethod
    def base_tokenizer(cls, recipe: Recipe) -> tuple[Any, Symbols] | None:
        """Return the folder's tokenizer and symbols. For MMS, they are those of the recipe's language."""
        adapter = _adapter_of(recipe)
        if adapter is None:
            return super().base_tokenizer(recipe)
        folder = Path(recipe["model_path"])
        tokenizer = read_part("tokenizer", AutoTokenizer.from_pretrained, folder, target_lang=adapter)
        symbols = Symbols.of(tokenizer, len(mms.read_adapter(folder, adapter)["lm_head.bias"]))
        return symbols.tokenizer(like=tokenizer), symbols  # without the other languages' vocabularies

    @classmethod
    def defaults(cls, recipe: Recipe) -> Recipe:
        """Return the defaults: no dropout, which slows a short run's learning, and a higher rate for adapters."""
        config = cls.read_config(Path(recipe["model_path"]))
        has_adapters = bool(getattr(config, "adapter_attn_dim", None)) and not TransformersSettings.of(recipe).lora
        adapters_only = cls.is_on(recipe, "adapters_only", default=has_adapters)
        if adapters_only and not has_adapters:
            raise UserError("model_conf.adapters_only needs a model with adapters, such as MMS, and no LoRA")
        rate = {"lr": _ADAPTER_RATE} if adapters_only else {}
        model_conf = {"adapters_only": adapters_only, **dict.fromkeys(_DROPOUTS, 0.0)}
        return laid_over(super().defaults(recipe), {"model_conf": model_conf, "optim_conf": rate})

    def run_defining_settings(self, recipe: Recipe) -> dict[str, object]:
        """Return the settings that must not change on resume, which include the choice of MMS's adapter."""
        adapter = _adapter_of(recipe | {"model_path": self.folder})
        return super().run_defining_settings(recipe) | {"language": adapter}

    def completed(self, weights: Weights) -> Weights:
        """Return the weights with MMS's adapter for the language, and with a head for the run's symbols."""
        if adapter := _adapter_of(self.recipe):
            weights = weights | mms.read_adapter(self.folder, adapter)
        return super().completed(weights)

    def freeze(self, settings: Settings) -> None:
        """Freeze the convolutions, all but the adapters if only they train, and what `freeze_param` names."""
        if not self.is_on(self.recipe, "train_convolutions"):
            self.module.freeze_feature_encoder()
        if self.is_on(self.recipe, "adapters_only"):
            for name, parameter in self.module.base_model.named_parameters():
                parameter.requires_grad = ".adapter_layer." in name
        super().freeze(settings)

    def loss(self, forward: Callable[..., Any], /, **batch: Any) -> Loss:
        """Return the CTC loss, in which each utterance counts as if it were alone in the batch."""
        self._sample_counts = batch["attention_mask"].sum(dim=1).tolist()
        return super().loss(forward, **batch)

    def _normalize_without_padding(self, model: Any, patches: Patches) -> None:
        """Make the first layer's group norm leave out each clip's padding.

        The base models normalize over all the time of their input, and so are run without an attention mask, and give
        another result in a batch than alone. With this patch and the mask, padding changes nothing.
        """
        first = model.base_model.feature_extractor.conv_layers[0]
        if isinstance(getattr(first, "layer_norm", None), nn.GroupNorm):
            patches.wrap(first.layer_norm, "forward", partial(self._each_clip_alone, first.conv))

    def _each_clip_alone(self, conv: nn.Conv1d, normalize: Callable[..., Any], batch: torch.Tensor) -> torch.Tensor:
        """Normalize the frames that `conv` gave for each clip's own samples, and set the others to zero."""
        clips = []
        for clip, samples in zip(batch.split(1), self._sample_counts, strict=True):
            frames = (samples - conv.kernel_size[0]) // conv.stride[0] + 1
            clips.append(nn.functional.pad(normalize(clip[..., :frames]), (0, clip.shape[-1] - frames)))
        return torch.cat(clips)


def _adapter_of(recipe: Recipe) -> str | None:
    """Return the name of MMS's adapter for the recipe's language, or None for another model."""
    return mms.adapter_for(Path(recipe["model_path"]), TransformersSettings.of(recipe).language)
