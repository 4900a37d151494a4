"""`log_mel` by `torch.stft`, with the mel filters of Transformers."""

from __future__ import annotations

import torch
from torch import Tensor


def log_mel(
    x: Tensor,
    rate: int,
    mels: int,
    window: int,
    hop: int,
    fft: int,
    low: float,
    high: float,
    floor: float,
) -> Tensor:
    from transformers.audio_utils import mel_filter_bank  # which takes a second to import

    filters = mel_filter_bank(fft // 2 + 1, mels, low, high, rate, "slaney", "slaney")
    taper = torch.hann_window(window, dtype=x.dtype, device=x.device)
    signals = x.reshape(-1, x.shape[-1])
    spectra = torch.stft(signals, fft, hop, window, taper, pad_mode="constant", return_complex=True)
    power = x.new_tensor(filters.T) @ torch.view_as_real(spectra).square().sum(-1)
    return power.clamp(min=floor).log().reshape(*x.shape[:-1], mels, -1)
