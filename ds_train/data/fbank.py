"""Kaldi's log-mel filterbank in torch, with frame stacking and CMVN. Dither draws from torch's generator."""

import math

import torch

from ds_train.errors import unknown_name

_PREEMPHASIS = 0.97
_LOWEST_HZ = 20.0
_BYTE_DEVIATION = math.sqrt((256**2 - 1) / 12)


class Filterbank:
    def __init__(
        self,
        rate: int = 16000,
        mels: int = 80,
        window: str = "hamming",
        frame_ms: float = 25,
        shift_ms: float = 10,
        dither: float = 1.0,
        snip_edges: bool = True,
    ) -> None:
        self._snip_edges = snip_edges
        self.frame_size = int(rate * frame_ms * 0.001)
        self._shift = int(rate * shift_ms * 0.001)
        self._dither = dither
        self._fft_size = 1 << (self.frame_size - 1).bit_length()
        self._window = _window(window, self.frame_size)
        self._mel_weights = _mel_weights(mels, self._fft_size, rate)

    def __call__(self, samples: torch.Tensor) -> torch.Tensor:
        """(samples,) on the 16-bit scale -> (frames, mels)."""
        samples = samples if self._snip_edges else self._mirrored(samples)
        if len(samples) < self.frame_size:
            return samples.new_zeros(0, self._mel_weights.shape[1])
        frames = samples.unfold(0, self.frame_size, self._shift)
        frames = _dithered(frames, self._dither) if self._dither else frames.clone()
        frames -= frames.mean(dim=1, keepdim=True)
        padded = frames.new_zeros(len(frames), self._fft_size)
        torch.sub(frames[:, 1:], frames[:, :-1], alpha=_PREEMPHASIS, out=padded[:, 1 : self.frame_size])
        padded[:, 0] = frames[:, 0] * (1 - _PREEMPHASIS)
        padded[:, : self.frame_size] *= self._window
        squares = torch.view_as_real(torch.fft.rfft(padded)).square_()
        power = squares[..., 0] + squares[..., 1]
        return (power @ self._mel_weights).clamp_min_(torch.finfo(torch.float32).eps).log_()

    def _mirrored(self, samples: torch.Tensor) -> torch.Tensor:
        """Extended at both ends, so that there is one frame centred on each shift."""
        frames = (len(samples) + self._shift // 2) // self._shift
        first = self._shift // 2 - self.frame_size // 2
        places = torch.arange(first, first + (frames - 1) * self._shift + self.frame_size) % (2 * len(samples))
        return samples[torch.minimum(places, 2 * len(samples) - 1 - places)]


def _dithered(frames: torch.Tensor, deviation: float) -> torch.Tensor:
    """As in Kaldi, overlapping frames get independent noise.

    Kaldi's is Gaussian, which would take nearly half the filterbank's time to draw. A random byte for each sample is
    white noise too, and Gaussian in the spectrum, where each bin sums hundreds of them.
    """
    words = torch.empty(-(-frames.numel() // 8), dtype=torch.int64).random_(-(2**63), None)
    noise = words.view(torch.int8)[: frames.numel()].view(frames.shape).float()
    return torch.add(frames, noise, alpha=deviation / _BYTE_DEVIATION, out=noise)


def stack_frames(features: torch.Tensor, count: int, stride: int) -> torch.Tensor:
    """Low frame rate: join `count` frames around every `stride`-th, repeating the frames at the edges."""
    if count == stride == 1:
        return features
    starts = torch.arange(0, len(features), stride) - (count - 1) // 2
    rows = (starts[:, None] + torch.arange(count)).clamp_(0, len(features) - 1)
    return features.index_select(0, rows.flatten()).view(len(starts), -1)


def normalize(features: torch.Tensor, cmvn: torch.Tensor) -> torch.Tensor:
    """`cmvn` has two rows: the shift, then the scale."""
    shift, scale = cmvn[:, : features.shape[1]]
    return features.add_(shift).mul_(scale)


def _window(name: str, size: int) -> torch.Tensor:
    phase = torch.arange(size, dtype=torch.float64) * 2 * math.pi / (size - 1)
    hanning = 0.5 - 0.5 * phase.cos()
    windows = {
        "hamming": 0.54 - 0.46 * phase.cos(),
        "hanning": hanning,
        "povey": hanning**0.85,
        "blackman": 0.42 - 0.5 * phase.cos() + 0.08 * (2 * phase).cos(),
        "rectangular": torch.ones_like(phase),
    }
    if name not in windows:
        raise unknown_name("frontend_conf.window", name, windows)
    return windows[name].float()


def _mel_weights(mels: int, fft_size: int, rate: int) -> torch.Tensor:
    """(fft bins, mels): triangles that are evenly spaced on the mel scale."""

    def mel(hertz: torch.Tensor) -> torch.Tensor:
        return 1127 * torch.log1p(hertz.double() / 700)

    low, high = mel(torch.tensor([_LOWEST_HZ, rate / 2]))
    spacing = (high - low) / (mels + 1)
    centres = low + spacing * torch.arange(1, mels + 1)
    bins = mel(torch.arange(fft_size // 2 + 1) * rate / fft_size)
    return (1 - (bins[:, None] - centres).abs() / spacing).clamp_min(0).float()
