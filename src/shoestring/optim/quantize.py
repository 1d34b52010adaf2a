"""The compact number formats: bf16 weights and 8-bit Adam, both with stochastic rounding.

A weight takes 2 bytes. Each moment takes 1, plus an fp32 `absmax` for each group of 64 values. Rounding to nearest
would drop most of a small update, so values are rounded up or down at random, which is right on average.

One 32-bit word of noise serves all three roundings of a value: bits 0 to 15 are for the weight, bits 16 to 23 for
`exp_avg`, and bits 24 to 30 for `exp_avg_sq`.
"""

import hashlib
import math
from collections.abc import Sequence

import torch
from torch import Tensor

GROUP = 64  # This many values share a scale.
_MIN_GROUP = 16  # Below this size, the scales cost about as much as the codes save.
_MIN_ABSMAX = 1e-30  # A group of zeros must not divide by zero.


def derive_seed(*parts: object) -> int:
    """Returns the seed of one random draw, from parts such as the run's seed, the step and the draw's purpose.

    Since every draw is named in this way, no generator has a state that a checkpoint would need to save.
    """
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=7).digest()
    return int.from_bytes(digest)


def group_size(shape: Sequence[int]) -> int:
    """Groups never cross a row, so a tensor can be sharded between any two rows."""
    return math.gcd(shape[-1], GROUP) if shape else 1


def has_byte_moments(shape: Sequence[int]) -> bool:
    """Vectors, and matrices whose rows divide only into small groups, keep their moments in fp32."""
    return len(shape) > 1 and group_size(shape) >= _MIN_GROUP


def draw_noise(shape: Sequence[int], seed: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns random int32 bits for each group, (groups, 1), and for each position in a group, (group_size,).

    Their exclusive or is uniform and pairwise independent, which is all that rounding needs, at 1/64 of the draws.
    """
    size = group_size(shape)
    num_groups = math.prod(shape) // size
    generator = torch.Generator(device).manual_seed(seed)
    bits = torch.empty(size + num_groups, dtype=torch.int32, device=device).random_(generator=generator)
    return bits[size:, None], bits[:size].clone()


def stochastic_round_bf16(value: Tensor, noise: Tensor) -> Tensor:
    """Rounds fp32 values to ones that bf16 holds exactly, and returns them still in fp32.

    bf16 is the upper half of an fp32. Noise added to the lower half carries over as often as that half is large.
    """
    noisy = value.view(torch.int32) + (noise & 0xFFFF)
    upper_half = noisy & ~0xFFFF
    return upper_half.view(torch.float32)


def quantize_exp_avg(exp_avg: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Returns codes from -127 to 127, (groups, group_size), still as floats, and each group's absmax, (groups, 1).

    A code is the square root of the value's share of the absmax, which gives small values finer steps.
    """
    magnitude = exp_avg.abs()
    absmax = magnitude.amax(-1, keepdim=True).clamp_min(_MIN_ABSMAX)
    code = (magnitude / absmax).sqrt() * 127
    code = (code + _dither(noise, first_bit=16, num_bits=8)).floor()
    return code.clamp_max(127).copysign(exp_avg), absmax


def dequantize_exp_avg(code: Tensor, absmax: Tensor) -> Tensor:
    code = code.float()
    return code * code.abs() * (absmax / 127**2)


def quantize_exp_avg_sq(exp_avg_sq: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Returns codes from 1 to 255, (groups, group_size), still as floats, and each group's absmax, (groups, 1).

    A code is the fourth root of the value's share of the absmax. It is never 0, because the update divides by it.
    """
    absmax = exp_avg_sq.amax(-1, keepdim=True).clamp_min(_MIN_ABSMAX)
    code = (exp_avg_sq / absmax).sqrt().sqrt() * 255
    code = (code + _dither(noise, first_bit=24, num_bits=7)).floor()
    return code.clamp(1, 255), absmax


def dequantize_exp_avg_sq(code: Tensor, absmax: Tensor) -> Tensor:
    return (code.float() / 255).square().square() * absmax


def _dither(noise: Tensor, first_bit: int, num_bits: int) -> Tensor:
    """Returns uniform numbers strictly between 0 and 1, so that a value that is already a code stays that code."""
    levels = 2**num_bits
    level = (noise >> first_bit) & (levels - 1)
    return (level + 0.5) / levels
