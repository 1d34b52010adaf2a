"""H3's two state-space models, each as a convolution for training and as a recurrence for decoding.

Their parameters are fp32 in every precision, and flat. As vectors they are treated like biases: fp32 moments, no
freezing by lot, and no weight decay, which would drag frequencies and time steps towards values that mean nothing.
Signals are (rows, channels, tokens).
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import initialization as init

_PREFILL_TOKENS = 64


def convolve(signal: Tensor, kernel: Tensor) -> Tensor:
    length = signal.shape[-1]
    spectrum = torch.fft.rfft(signal, 2 * length) * torch.fft.rfft(kernel[..., :length], 2 * length)
    return torch.fft.irfft(spectrum, 2 * length)[..., :length]


def _flat(count: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(count, dtype=torch.float32))


class Shift(nn.Module):
    """Mixes each channel's last `states` values."""

    def __init__(self, channels: int, states: int) -> None:
        super().__init__()
        self.states = states
        self.B, self.C, self.skip = _flat(channels * states), _flat(channels * states), _flat(channels)

    def reset_parameters(self) -> None:
        init.copy_(self.B, torch.arange(len(self.B), device=self.B.device) % self.states == 0)
        init.uniform_(self.C, -(self.states**-0.5), self.states**-0.5)
        init.normal_(self.skip)

    def forward(self, signal: Tensor) -> Tensor:
        # The kernel is cheap to work out again, and what that would keep does not shrink with the micro-batch.
        return checkpoint(self._convolved, signal, use_reentrant=False)

    def step(self, value: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        B, C = self._matrices()
        state = F.pad(state, (1, -1)) + B * value[..., None]
        return (C * state).sum(-1) + self.skip * value, state

    def state_after(self, signal: Tensor) -> Tensor:
        newest_first = signal[..., -self.states :].flip(-1)
        return convolve(F.pad(newest_first, (0, self.states - newest_first.shape[-1])), self._matrices()[0])

    def _convolved(self, signal: Tensor) -> Tensor:
        B, C = self._matrices()
        signal = signal.float()
        return convolve(signal, convolve(C.flip(-1), B).flip(-1)) + self.skip[:, None] * signal

    def _matrices(self) -> tuple[Tensor, Tensor]:
        return self.B.float().view(-1, self.states), self.C.float().view(-1, self.states)


class Diagonal(nn.Module):
    """Sums each channel's whole past through `states / 2` damped oscillators."""

    def __init__(self, channels: int, states: int) -> None:
        super().__init__()
        self.modes = states // 2
        self.log_dt, self.skip = _flat(channels), _flat(channels)
        self.inv_A_real, self.A_imag = _flat(channels * self.modes), _flat(channels * self.modes)
        self.B, self.C = _flat(channels * self.modes * 2), _flat(channels * self.modes * 2)  # real, imaginary

    def reset_parameters(self) -> None:
        places = torch.arange(len(self.B), device=self.B.device)
        init.uniform_(self.log_dt, math.log(0.001), math.log(0.1))
        init.constant_(self.inv_A_real, math.log(0.5))
        init.copy_(self.A_imag, (places[: len(self.A_imag)] % self.modes).float() * math.pi)
        init.copy_(self.B, places % 2 == 0)
        init.normal_(self.C, std=0.5**0.5)
        init.normal_(self.skip)

    def forward(self, signal: Tensor) -> Tensor:
        return checkpoint(self._convolved, signal, use_reentrant=False)

    def step(self, value: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        A, B, C = self._discrete()
        state = A * state + B * value[..., None]
        return 2 * (C * state).sum(-1).real + self.skip * value, state

    def state_after(self, signal: Tensor) -> Tensor:
        A, B, _ = self._discrete()
        powers, state = _powers(A, _PREFILL_TOKENS + 1), torch.zeros_like(A)
        for piece in signal.split(_PREFILL_TOKENS, -1):
            count = piece.shape[-1]
            added = torch.einsum("rct,cmt->rcm", piece.flip(-1).to(A.dtype), powers[..., :count])
            state = state * powers[..., count] + B * added
        return state

    def _convolved(self, signal: Tensor) -> Tensor:
        A, B, C = self._discrete()
        # A^(i*span + j) = A^(i*span) A^j, so one product stands for a table of every power, 400 MB at 768 by 2,048.
        signal, span = signal.float(), math.ceil(signal.shape[-1] ** 0.5)
        kernel = 2 * (((C * B)[..., None] * _powers(A, span, span)).mT @ _powers(A, span)).real.flatten(1)
        return convolve(signal, kernel) + self.skip[:, None] * signal

    def _discrete(self) -> tuple[Tensor, Tensor, Tensor]:
        """By the bilinear transform."""
        B, C = (torch.complex(*pairs.float().view(-1, self.modes, 2).unbind(-1)) for pairs in (self.B, self.C))
        dt = self.log_dt.float().exp()[:, None]
        half_step = dt / 2 * torch.complex(-self.inv_A_real.float().exp(), self.A_imag.float()).view(-1, self.modes)
        return (1 + half_step) / (1 - half_step), dt * B / (1 - half_step), C


def _powers(base: Tensor, count: int, stride: int = 1) -> Tensor:
    return (base.log()[..., None] * (torch.arange(count, device=base.device) * stride)).exp()
