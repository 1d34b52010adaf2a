"""How replicas agree over a slow link: the one exchange behind `cocktail` and `trickle`.

Every replica keeps a shared copy of the weights, the same to the bit everywhere. Each step it sends a compressed slice
of how far its own weights have moved from that copy. Each worker averages one part of everybody's message and sends the
compressed mean back. What compression leaves out stays in the difference, or in the server's residual, for next time.

All of this runs on the host, in a thread, while the device computes the next step.

Packing rows of values into bits: the largest share of each row, at a few bits a value, with a scale for each 128.
"""

import math
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from shoestring.config.settings import SyncConfig
from shoestring.distributed.groups import Group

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


_PRESETS = {"cocktail": (10, 0.2, 4, 1.0), "trickle": (14, 1.0, 1, 1.4)}


@dataclass(frozen=True)
class SyncMethod:
    stride: int
    codec: Codec
    gain: float

    @classmethod
    def of(cls, syncing: SyncConfig) -> Self | None:
        if syncing.sync not in _PRESETS:
            return None
        stride, top_share, bits, gain = _PRESETS[syncing.sync]
        codec = Codec(syncing.sync_top or top_share, syncing.sync_bits or bits)
        return cls(syncing.sync_stride or stride, codec, syncing.sync_gain or gain)


class ErrorFeedbackState:
    """One weight's part in the exchange. Row p of `shared` and `residual` is the slice that starts at value p."""

    def __init__(self, values: int, stride: int, workers: int) -> None:
        part = -(-values // (stride * workers))
        self.shared, self.residual = torch.zeros(stride, workers * part), torch.zeros(stride, part)
        self.shift = torch.zeros(workers * part)  # what the weight's next update must add to the slice
        self.shift_phase = torch.tensor(-1.0)  # which slice that is; -1 for none
        self.round: Future[None] | None = None

    def wait(self) -> None:
        if self.round is not None:
            self.round.result()
            self.round = None


class CompressedSync:
    def __init__(self, method: SyncMethod, group: Group, sizes: Mapping[str, int]) -> None:
        self._method, self._group = method, group
        self._ledgers = {name: ErrorFeedbackState(values, method.stride, len(group)) for name, values in sizes.items()}
        self._thread = ThreadPoolExecutor(1)  # one, so that rounds run in the same order on every worker

    def begin(self, weight_named: Callable[[str], Tensor]) -> None:
        """From weights that are the same on every replica."""
        for name, ledger in self._ledgers.items():
            values = weight_named(name).flatten().cpu()
            ledger.shared.copy_(F.pad(values, (0, ledger.shared.numel() - len(values))).view(-1, self._method.stride).T)

    def send(self, step: int, weights: Mapping[str, Tensor]) -> None:
        """Starts a round for weights that have just been updated."""
        phase = step % self._method.stride
        slices = {
            name: weight.view(-1)[phase :: self._method.stride].to("cpu", torch.float32, copy=True)
            for name, weight in weights.items()
        }
        round = self._thread.submit(self._round, phase, slices)
        for name in slices:
            self._ledgers[name].round = round

    def take_pending_delta(self, name: str, like: Tensor) -> Tensor | None:
        """The agreed change, less this replica's own part of it, for the weight's next update to add."""
        ledger = self._ledgers[name]
        ledger.wait()
        if (phase := int(ledger.shift_phase)) < 0:
            return None
        ledger.shift_phase.fill_(-1)
        shift = torch.zeros_like(like, dtype=torch.float32)
        places = shift.view(-1)[phase :: self._method.stride]
        places.copy_(ledger.shift[: len(places)])
        return shift

    def wait(self) -> None:
        for ledger in self._ledgers.values():
            ledger.wait()

    def tensors(self) -> dict[str, Tensor]:
        """Its whole state, once every message has landed. Writing to these restores it."""
        self.wait()
        parts = ("shared", "residual", "shift", "shift_phase")
        return {f"{name}.{part}": getattr(ledger, part) for name, ledger in self._ledgers.items() for part in parts}

    def _round(self, phase: int, slices: dict[str, Tensor]) -> None:
        codec, workers = self._method.codec, len(self._group)
        ledgers = [self._ledgers[name] for name in slices]
        lengths = [ledger.residual.shape[1] for ledger in ledgers]
        widths = [codec.message_bytes(length) for length in lengths]
        requests = []
        for ledger, own, length in zip(ledgers, slices.values(), lengths, strict=True):
            moved = F.pad(own - ledger.shared[phase, : len(own)], (0, workers * length - len(own)))
            requests.append(codec.encode(moved.view(workers, length)))
            ledger.shift.copy_(codec.decode(requests[-1], length).view(-1).neg())
        replies = []
        received = self._group.all_to_all(torch.cat(requests, dim=1)).split(widths, dim=1)
        for ledger, message, length in zip(ledgers, received, lengths, strict=True):
            mean = codec.decode(message, length).mean(0) + ledger.residual[phase]
            replies.append(codec.encode(mean[None]))
            ledger.residual[phase] = mean - codec.decode(replies[-1], length)[0]
        agreed = self._group.all_gather(torch.cat(replies, dim=1)[0]).split(widths, dim=1)
        for ledger, message, length in zip(ledgers, agreed, lengths, strict=True):
            change = codec.decode(message, length).view(-1) * self._method.gain
            ledger.shared[phase] += change
            ledger.shift += change
            ledger.shift_phase.fill_(phase)
