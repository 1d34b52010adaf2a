"""Packing rows of values into bits: the largest share of each row, at a few bits a value, with a scale for each 128."""

import math
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

_SCALE_GROUP = 128


@dataclass(frozen=True)
class Codec:
    top_share: float  # below 1, a bitmap says which values were kept
    bits: int  # 1 is a sign times the group's mean size; 32 is the value itself

    def encode(self, rows: Tensor) -> Tensor:
        """A row of bytes for each row of values."""
        parts = []
        if self.top_share < 1:
            kept = np.zeros(rows.shape, bool)
            count = self._kept(rows.shape[1])
            np.put_along_axis(kept, np.argpartition(rows.abs().numpy(), -count)[:, -count:], True, axis=1)
            parts.append(_pack(torch.from_numpy(kept), 1))
            rows = torch.from_numpy(rows.numpy()[kept]).view(len(rows), count)
        if self.bits == 32:
            return torch.cat([*parts, rows.contiguous().view(torch.uint8)], dim=1)
        sizes = _grouped(rows.abs())
        scales = (
            sizes.sum(-1) / _grouped(torch.ones(rows.shape[1])).sum(-1) if self.bits == 1 else sizes.amax(-1)
        ).bfloat16()
        if self.bits == 1:
            codes = rows > 0
        else:
            steps = rows / _spread(scales, rows.shape[1]).clamp_min(1e-30) * self._levels
            codes = steps.round_().clamp_(-self._levels, self._levels).add_(self._levels)
        return torch.cat([*parts, _pack(codes, self.bits), scales.view(torch.uint8)], dim=1)

    def decode(self, message: Tensor, length: int) -> Tensor:
        count = self._kept(length)
        bitmap, codes, scales = message.split(self._part_bytes(length), dim=1)
        if self.bits == 32:
            values = codes.clone(memory_format=torch.contiguous_format).view(-1).view(torch.float32).view(-1, count)
        else:
            steps = _unpack(codes, self.bits, count).float()
            steps = 2 * steps - 1 if self.bits == 1 else (steps - self._levels) / self._levels
            scales = scales.clone(memory_format=torch.contiguous_format).view(-1).view(torch.bfloat16)
            values = steps * _spread(scales.view(len(message), -1), count)
        if self.top_share == 1:
            return values
        return torch.zeros(len(message), length).masked_scatter_(_unpack(bitmap, 1, length).bool(), values)

    def message_bytes(self, length: int) -> int:
        return sum(self._part_bytes(length))

    @property
    def _levels(self) -> int:
        return 2 ** (self.bits - 1) - 1

    def _kept(self, length: int) -> int:
        return math.ceil(length * self.top_share)

    def _part_bytes(self, length: int) -> list[int]:
        count = self._kept(length)
        return [
            math.ceil(length / 8) * (self.top_share < 1),
            math.ceil(count * self.bits / 8),
            2 * math.ceil(count / _SCALE_GROUP) * (self.bits < 32),
        ]


def _grouped(values: Tensor) -> Tensor:
    return F.pad(values, (0, -values.shape[-1] % _SCALE_GROUP)).unflatten(-1, (-1, _SCALE_GROUP))


def _spread(scales: Tensor, count: int) -> Tensor:
    return scales.float()[..., None].expand(-1, -1, _SCALE_GROUP).flatten(1)[:, :count]


def _pack(codes: Tensor, bits: int) -> Tensor:
    """As bit planes: every code's lowest bit, then the next."""
    array = codes.to(torch.uint8).numpy()
    return torch.from_numpy(np.packbits(np.concatenate([array >> bit & 1 for bit in range(bits)], axis=1), axis=1))


def _unpack(packed: Tensor, bits: int, count: int) -> Tensor:
    planes = np.unpackbits(packed.numpy(), axis=1, count=bits * count).reshape(len(packed), bits, count)
    return torch.from_numpy(np.bitwise_or.reduce(planes << np.arange(bits, dtype=np.uint8)[:, None], axis=1))
