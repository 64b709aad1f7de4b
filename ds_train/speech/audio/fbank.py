"""Kaldi's log-mel filterbank in torch, with frame stacking and CMVN. Dither draws from torch's generator."""

import math

import torch

from ds_train.utils.errors import unknown_name_error

_PREEMPHASIS = 0.97
_LOWEST_HZ = 20.0
_BYTE_DEVIATION = math.sqrt((256**2 - 1) / 12)  # the standard deviation of a uniformly random byte
_BYTES_PER_INT64 = 8


class Filterbank:
    """Turns a waveform into Kaldi's log-mel features. The loader uses it in place of FunASR's own front end."""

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
        self._fft_size = 1 << (self.frame_size - 1).bit_length()  # rounded up to a power of two
        self._window = _window(window, self.frame_size)
        self._mel_weights = _mel_weights(mels, self._fft_size, rate)

    def __call__(self, samples: torch.Tensor) -> torch.Tensor:
        """Return the (frames, mels) log-mel features of a waveform whose values are on the 16-bit scale."""
        if not self._snip_edges:
            samples = self._mirrored(samples)
        if len(samples) < self.frame_size:
            mels = self._mel_weights.shape[1]
            return samples.new_zeros(0, mels)

        frames = self._frames(samples)
        frames -= frames.mean(dim=1, keepdim=True)

        # Pre-emphasis writes straight into the FFT's zero-padded input, which saves a copy.
        padded = frames.new_zeros(len(frames), self._fft_size)
        torch.sub(frames[:, 1:], frames[:, :-1], alpha=_PREEMPHASIS, out=padded[:, 1 : self.frame_size])
        padded[:, 0] = frames[:, 0] * (1 - _PREEMPHASIS)  # as in Kaldi, the first sample is its own predecessor
        padded[:, : self.frame_size] *= self._window

        spectrum = torch.fft.rfft(padded)
        squares = torch.view_as_real(spectrum).square_()
        power = squares[..., 0] + squares[..., 1]
        mel_energies = power @ self._mel_weights
        mel_energies.clamp_min_(torch.finfo(torch.float32).eps)  # silence has no logarithm
        return mel_energies.log_()

    def _frames(self, samples: torch.Tensor) -> torch.Tensor:
        """Cut the samples into an array of (frames, frame_size), with dither if it is enabled.

        The frames share no memory, so they can be changed in place.
        """
        overlapping = samples.unfold(0, self.frame_size, self._shift)
        if self._dither:
            return _dithered(overlapping, self._dither)
        return overlapping.clone()

    def _mirrored(self, samples: torch.Tensor) -> torch.Tensor:
        """Return the samples padded by reflection at both ends, so that one frame is centred on each shift."""
        frame_count = (len(samples) + self._shift // 2) // self._shift
        start = self._shift // 2 - self.frame_size // 2
        end = start + (frame_count - 1) * self._shift + self.frame_size
        # Mirrored without end, the signal repeats with this period: once forwards, then once backwards.
        period = 2 * len(samples)
        positions = torch.arange(start, end) % period
        indices = torch.minimum(positions, period - 1 - positions)
        return samples[indices]


def _dithered(frames: torch.Tensor, deviation: float) -> torch.Tensor:
    """Return a copy of the frames with white noise added. As in Kaldi, overlapping frames get independent noise.

    Kaldi's noise is Gaussian, which would take nearly half the filterbank's time to draw. A random byte for each sample
    is white noise too, and is Gaussian in the spectrum, where each bin sums hundreds of them.
    """
    # One draw over the whole range of an int64 gives eight random bytes.
    draws = torch.empty(math.ceil(frames.numel() / _BYTES_PER_INT64), dtype=torch.int64)
    draws.random_(torch.iinfo(torch.int64).min, None)
    random_bytes = draws.view(torch.int8)[: frames.numel()]
    noise = random_bytes.view(frames.shape).float()
    return torch.add(frames, noise, alpha=deviation / _BYTE_DEVIATION, out=noise)


def stack_frames(features: torch.Tensor, count: int, stride: int) -> torch.Tensor:
    """Lower the frame rate (LFR): concatenate `count` frames around every `stride`-th frame.

    The first and the last frame are repeated at the edges.
    """
    if count == stride == 1:
        return features
    starts = torch.arange(0, len(features), stride) - (count - 1) // 2
    indices = starts[:, None] + torch.arange(count)  # (stacked frames, count)
    indices.clamp_(0, len(features) - 1)
    selected = features.index_select(0, indices.flatten())
    return selected.view(len(starts), -1)


def normalize(features: torch.Tensor, cmvn: torch.Tensor) -> torch.Tensor:
    """Apply CMVN to the features in place, and return them. `cmvn` has two rows: the shift, then the scale."""
    shift, scale = cmvn[:, : features.shape[1]]
    return features.add_(shift).mul_(scale)


def _window(name: str, size: int) -> torch.Tensor:
    """Return the weights of a Kaldi window, such as "hamming". Raise a UserError for an unknown name."""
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
        raise unknown_name_error("frontend_conf.window", name, windows)
    return windows[name].float()


def _mel_weights(mels: int, fft_size: int, rate: int) -> torch.Tensor:
    """Return the (fft bins, mels) matrix of triangular filters, evenly spaced on the mel scale."""
    low, high = _mel(torch.tensor([_LOWEST_HZ, rate / 2]))
    spacing = (high - low) / (mels + 1)
    centres = low + spacing * torch.arange(1, mels + 1)
    bin_hertz = torch.arange(fft_size // 2 + 1) * rate / fft_size
    distances = (_mel(bin_hertz)[:, None] - centres).abs()
    # A triangle is 1 at its own centre, and falls to 0 at its neighbours'.
    triangles = (1 - distances / spacing).clamp_min(0)
    return triangles.float()


def _mel(hertz: torch.Tensor) -> torch.Tensor:
    """Convert frequencies to Kaldi's mel scale."""
    return 1127 * torch.log1p(hertz.double() / 700)
