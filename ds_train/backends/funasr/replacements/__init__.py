"""Faster versions of FunASR's functions.

`EXACT` passes give the same results bit for bit. `FAST` passes differ by rounding. In this package, a `stock`
argument is the FunASR function that is being replaced.
"""

from ds_train.backends.funasr.replacements import (
    attention,
    lora,
    losses,
    masks,
    nano,
    paraformer,
    sanm,
    sense_voice,
    spec_augment,
)
from ds_train.model.passes import Pass

EXACT = (
    Pass("masks and positions", masks.replace_all),
    Pass("attention masks made once", attention.share_masks),
    Pass("LoRA's padding", lora.replace_all),
    Pass("SpecAugment", spec_augment.replace_all),
    Pass("Paraformer's sampler and CIF", paraformer.replace_all),
    Pass("SenseVoice's tags", sense_voice.replace_all),  # before "losses", because it checks for an unpatched CTC
    Pass("losses and stats", losses.replace_all),
)
FAST = (
    Pass("fused attention", attention.fuse),
    Pass("lean SANM blocks", sanm.replace_all),
    Pass("label smoothing without a dense target", losses.smooth_labels_sparsely),
    Pass("logits only at the labels", nano.replace_all),
)
