"""Sets torch's global flags for CUDA, alike for training and for the commands that only decode."""

import torch

from ds_train.config.settings import Settings


def set_cuda_flags(settings: Settings) -> None:
    """Set the flags of cuDNN and TF32 from the settings, and turn cuDNN's attention off.

    That plans again for each new shape, and most batches of speech have a new shape.
    """
    torch.backends.cudnn.enabled = settings.cudnn_enabled
    torch.backends.cudnn.benchmark = settings.cudnn_benchmark
    torch.backends.cudnn.deterministic = settings.cudnn_deterministic
    torch.backends.cuda.matmul.allow_tf32 = settings.enable_tf32
    torch.backends.cuda.enable_cudnn_sdp(False)
