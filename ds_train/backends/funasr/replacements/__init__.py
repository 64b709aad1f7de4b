"""Faster forms of FunASR's functions. `EXACT` give its bits, and `FAST` differ by rounding and random draws."""

from ds_train.backends.funasr.replacements import attention, losses, masks, paraformer, sanm, sense_voice, spec_augment
from ds_train.model.passes import Pass

EXACT = (
    Pass("masks and positions", masks.replace_all),
    Pass("attention masks made once", attention.share_masks),
    Pass("SpecAugment", spec_augment.replace_all),
    Pass("Paraformer's sampler and CIF", paraformer.replace_all),
    Pass("SenseVoice's tags", sense_voice.replace_all),  # it asks whether the CTC is still FunASR's
    Pass("losses and stats", losses.replace_all),
)
FAST = (
    Pass("fused attention", attention.fuse),
    Pass("lean SANM blocks", sanm.replace_all),
    Pass("label smoothing without a dense target", losses.smooth_labels_sparsely),
)
