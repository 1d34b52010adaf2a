"""The compact number formats: 2 bytes for a weight and a little over 1 for each moment.

Rounding to nearest would drop most of an update, so values are rounded up or down at random, right on average.
"""

import hashlib
import math
from collections.abc import Sequence

import torch
from torch import Tensor

GROUP = 64  # values that share a scale
_SMALLEST_GROUP = 16  # below this the scales cost about as much as they save
_TINY = 1e-30


def derive_seed(*parts: object) -> int:
    """Every random draw is named by the run's seed, the step and its purpose, so no generator has state to save."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())


def group_size(shape: Sequence[int]) -> int:
    """Groups never cross a row, so a tensor can be cut between any two rows."""
    return math.gcd(shape[-1], GROUP) if shape else 1


def has_byte_moments(shape: Sequence[int]) -> bool:
    return len(shape) > 1 and group_size(shape) >= _SMALLEST_GROUP


def draw_noise(shape: Sequence[int], seed: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Random bits for each group and for each place in a group.

    Their exclusive or is uniform and pairwise independent, which is all that rounding needs, at 1/64 of the draws.
    """
    group = group_size(shape)
    generator = torch.Generator(device).manual_seed(seed)
    bits = torch.empty(math.prod(shape) // group + group, dtype=torch.int32, device=device).random_(generator=generator)
    return bits[group:, None], bits[:group].clone()


def stochastic_round_bf16(value: Tensor, noise: Tensor) -> Tensor:
    """fp32 values that bf16 holds exactly. Uses bits 0 to 15 of the noise."""
    return ((value.view(torch.int32) + (noise & 0xFFFF)) & -0x10000).view(torch.float32)


def quantize_exp_avg(mean: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """A code from -127 to 127, the square root of the share of the group's largest value, and that value."""
    magnitude = mean.abs()
    top = magnitude.amax(-1, keepdim=True).clamp_min(_TINY)
    code = ((magnitude / top).sqrt() * 127 + _dither(noise, 16, 8)).floor().clamp_max(127)
    return code.copysign(mean), top


def dequantize_exp_avg(code: Tensor, top: Tensor) -> Tensor:
    code = code.float()
    return code * code.abs() * (top / 127**2)


def quantize_exp_avg_sq(square: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """A fourth root, from 1 to 255. It is never 0, because the update divides by it."""
    top = square.amax(-1, keepdim=True).clamp_min(_TINY)
    return ((square / top).sqrt().sqrt() * 255 + _dither(noise, 24, 7)).floor().clamp(1, 255), top


def dequantize_exp_avg_sq(code: Tensor, top: Tensor) -> Tensor:
    return (code.float() / 255).square().square() * top


def _dither(noise: Tensor, first_bit: int, bits: int) -> Tensor:
    """Strictly between 0 and 1, so that a value that is already a code stays that code."""
    return ((noise >> first_bit & 2**bits - 1) + 0.5) / 2**bits
