"""Keeps replicas together over a slow link, by exchanging compressed weight deltas with error feedback.

This is the one exchange behind `--sync cocktail` and `--sync trickle`. Every replica keeps a shared copy of the
weights, which has the same bits everywhere. After each update it compresses a slice of its distance from that copy.
Each rank averages one part of all those messages and sends the compressed mean back, and the shared copy moves by it.

Nothing is lost to compression. What the first message leaves out is still in the replica's distance from the shared
copy, and what the reply leaves out is kept in a residual, so both are sent in a later round. The rounds run on the
host, in a thread, while the device computes the next step.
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

_VALUES_PER_SCALE = 128
_NO_PHASE = -1


@dataclass(frozen=True)
class Codec:
    """Packs the largest `top_share` of each row's values into `bits` bits each.

    With 1 bit, a value is its sign times the mean magnitude of its group of 128. With 2 to 8, it is a multiple of a
    step that the group's largest magnitude sets. With 32, it is sent as it is. A row's message is a bitmap of the kept
    values (if any are dropped), then their codes, then the groups' bf16 scales (if they are quantized).
    """

    top_share: float
    bits: int

    def encode(self, rows: Tensor) -> Tensor:
        """Turns fp32 `[rows, length]` into uint8 `[rows, message_bytes(length)]`."""
        parts = []
        values = rows
        if self.top_share < 1:
            is_kept = _largest_in_each_row(rows, self._kept_count(rows.shape[1]))
            parts.append(_pack_bits(torch.from_numpy(is_kept), 1))
            values = torch.from_numpy(rows.numpy()[is_kept]).view(len(rows), -1)
        if self.bits == 32:
            parts.append(values.contiguous().view(torch.uint8))
        else:
            codes, scales = self._quantize(values)
            parts.append(_pack_bits(codes, self.bits))
            parts.append(scales.view(torch.uint8))
        return torch.cat(parts, dim=1)

    def decode(self, message: Tensor, length: int) -> Tensor:
        """Turns uint8 `[rows, message_bytes(length)]` into fp32 `[rows, length]`, with zeros for dropped values."""
        bitmap, packed_codes, packed_scales = message.split(self._part_bytes(length), dim=1)
        if self.bits == 32:
            values = _bytes_as(packed_codes, torch.float32)
        else:
            codes = _unpack_bits(packed_codes, self.bits, self._kept_count(length))
            values = self._dequantize(codes, _bytes_as(packed_scales, torch.bfloat16))
        if self.top_share == 1:
            return values
        is_kept = _unpack_bits(bitmap, 1, length).bool()
        return torch.zeros(len(message), length).masked_scatter_(is_kept, values)

    def message_bytes(self, length: int) -> int:
        return sum(self._part_bytes(length))

    @property
    def _levels(self) -> int:
        """The number of steps on each side of zero."""
        return 2 ** (self.bits - 1) - 1

    def _kept_count(self, length: int) -> int:
        return math.ceil(length * self.top_share)

    def _part_bytes(self, length: int) -> list[int]:
        count = self._kept_count(length)
        bitmap_bytes = math.ceil(length / 8) if self.top_share < 1 else 0
        code_bytes = math.ceil(count * self.bits / 8)
        scale_bytes = 2 * math.ceil(count / _VALUES_PER_SCALE) if self.bits < 32 else 0
        return [bitmap_bytes, code_bytes, scale_bytes]

    def _quantize(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Turns `[rows, count]` into unsigned codes of the same shape, and bf16 scales `[rows, groups]`."""
        count = values.shape[1]
        magnitudes = _in_scale_groups(values.abs())
        if self.bits == 1:
            group_sizes = _in_scale_groups(torch.ones(count)).sum(-1)  # The last group may be short.
            mean_magnitudes = magnitudes.sum(-1) / group_sizes
            return values > 0, mean_magnitudes.bfloat16()
        scales = magnitudes.amax(-1).bfloat16()
        normalized = values / _scale_of_each_value(scales, count).clamp_min(1e-30)
        steps = (normalized * self._levels).round_().clamp_(-self._levels, self._levels)
        return steps.add_(self._levels), scales

    def _dequantize(self, codes: Tensor, scales: Tensor) -> Tensor:
        scale = _scale_of_each_value(scales, codes.shape[1])
        if self.bits == 1:
            signs = 2 * codes.float() - 1
            return signs * scale
        steps = codes.float() - self._levels
        return steps / self._levels * scale


@dataclass(frozen=True)
class SyncMethod:
    """Each step exchanges every `stride`th value through `codec`, and moves by `gain` times the replicas' mean."""

    stride: int
    codec: Codec
    gain: float

    @classmethod
    def of(cls, config: SyncConfig) -> Self | None:
        """Returns the named method with the user's changes, or None if `--sync` names no compressed exchange."""
        match config.sync:
            case "cocktail":
                preset = cls(stride=10, codec=Codec(top_share=0.2, bits=4), gain=1.0)
            case "trickle":
                preset = cls(stride=14, codec=Codec(top_share=1.0, bits=1), gain=1.4)
            case _:
                return None
        codec = Codec(config.sync_top or preset.codec.top_share, config.sync_bits or preset.codec.bits)
        return cls(config.sync_stride or preset.stride, codec, config.sync_gain or preset.gain)


class ErrorFeedbackState:
    """What the exchange remembers about one parameter.

    The flattened parameter is cut into `stride` interleaved slices, and the slice that starts at value p is exchanged
    in the steps of phase p. A slice is padded and cut into one part of `part_length` values for each rank to average.
    """

    def __init__(self, numel: int, stride: int, ranks: int) -> None:
        self.part_length = math.ceil(numel / (stride * ranks))
        slice_length = ranks * self.part_length
        self.shared = torch.zeros(stride, slice_length)
        # This is what compression has left out of the replies that this rank sent.
        self.residual = torch.zeros(stride, self.part_length)
        # The parameter's next update must add this to the slice of `pending_phase`.
        self.pending_delta = torch.zeros(slice_length)
        self.pending_phase = torch.tensor(float(_NO_PHASE))
        self.in_flight: Future[None] | None = None

    def wait(self) -> None:
        """Returns once the round that holds this parameter has ended, and raises its error if it failed."""
        if self.in_flight is not None:
            self.in_flight.result()
            self.in_flight = None


class CompressedSync:
    """One rank's side of the exchange. `sizes` gives the number of values in each parameter that trains."""

    def __init__(self, method: SyncMethod, group: Group, sizes: Mapping[str, int]) -> None:
        self._method = method
        self._group = group
        self._states = {name: ErrorFeedbackState(numel, method.stride, len(group)) for name, numel in sizes.items()}
        # A single thread runs the rounds, so that they are in the same order on every rank.
        self._thread = ThreadPoolExecutor(1)

    def begin(self, weight_named: Callable[[str], Tensor]) -> None:
        """Sets the shared copy from the weights, which must still be the same on every replica."""
        for name, state in self._states.items():
            values = weight_named(name).flatten().cpu()
            padded = F.pad(values, (0, state.shared.numel() - len(values)))
            state.shared.copy_(padded.view(-1, self._method.stride).T)

    def send(self, step: int, weights: Mapping[str, Tensor]) -> None:
        """Starts a round for weights that have just been updated, and returns without waiting for it."""
        stride = self._method.stride
        phase = step % stride
        slices = {
            name: weight.view(-1)[phase::stride].to("cpu", torch.float32, copy=True) for name, weight in weights.items()
        }
        in_flight = self._thread.submit(self._run_round, phase, slices)
        for name in slices:
            self._states[name].in_flight = in_flight

    def take_pending_delta(self, name: str, like: Tensor) -> Tensor | None:
        """Returns what the parameter's next update must add, in fp32 and shaped as `like`, or None if nothing is due.

        It is the change that the replicas agreed on, less this replica's own contribution, which it already has.
        """
        state = self._states[name]
        state.wait()
        phase = int(state.pending_phase)
        if phase == _NO_PHASE:
            return None
        state.pending_phase.fill_(_NO_PHASE)
        delta = torch.zeros_like(like, dtype=torch.float32)
        exchanged = delta.view(-1)[phase :: self._method.stride]
        exchanged.copy_(state.pending_delta[: len(exchanged)])
        return delta

    def wait(self) -> None:
        """Returns once every round has ended."""
        for state in self._states.values():
            state.wait()

    def tensors(self) -> dict[str, Tensor]:
        """Returns the whole state under the names that checkpoints use. Writing to these tensors restores it."""
        self.wait()
        tensors = {}
        for name, state in self._states.items():
            tensors[f"{name}.shared"] = state.shared
            tensors[f"{name}.residual"] = state.residual
            tensors[f"{name}.shift"] = state.pending_delta
            tensors[f"{name}.shift_phase"] = state.pending_phase
        return tensors

    def _run_round(self, phase: int, slices: dict[str, Tensor]) -> None:
        """Exchanges the slices of several parameters, whose messages travel side by side in two collectives."""
        states = [self._states[name] for name in slices]
        message_bytes = [self._method.codec.message_bytes(state.part_length) for state in states]

        outgoing = [self._encode_delta(self._states[name], phase, values) for name, values in slices.items()]
        incoming = self._group.all_to_all(torch.cat(outgoing, dim=1)).split(message_bytes, dim=1)

        replies = [self._encode_mean(state, phase, messages) for state, messages in zip(states, incoming, strict=True)]
        all_replies = self._group.all_gather(torch.cat(replies)).split(message_bytes, dim=1)

        for state, messages in zip(states, all_replies, strict=True):
            change = self._method.codec.decode(messages, state.part_length).view(-1) * self._method.gain
            state.shared[phase] += change
            state.pending_delta += change
            state.pending_phase.fill_(phase)

    def _encode_delta(self, state: ErrorFeedbackState, phase: int, values: Tensor) -> Tensor:
        """Returns the distance of a slice's `values` from the shared copy, as `[ranks, bytes]`: a part for each rank.

        What is sent comes back within the mean, so it is taken off the pending delta here.
        """
        codec = self._method.codec
        delta = values - state.shared[phase, : len(values)]
        padded = F.pad(delta, (0, len(state.pending_delta) - len(values)))
        messages = codec.encode(padded.view(len(self._group), state.part_length))
        sent = codec.decode(messages, state.part_length).view(-1)
        state.pending_delta.copy_(sent.neg())
        return messages

    def _encode_mean(self, state: ErrorFeedbackState, phase: int, messages: Tensor) -> Tensor:
        """Averages every rank's message `[ranks, bytes]` for this rank's part, and returns the reply `[bytes]`."""
        codec = self._method.codec
        mean = codec.decode(messages, state.part_length).mean(0) + state.residual[phase]
        reply = codec.encode(mean[None])
        state.residual[phase] = mean - codec.decode(reply, state.part_length)[0]
        return reply[0]


def _largest_in_each_row(rows: Tensor, count: int) -> np.ndarray:
    """Returns a mask, shaped as `rows`, of the `count` values of largest magnitude in each row."""
    largest = np.argpartition(rows.abs().numpy(), -count)[:, -count:]
    mask = np.zeros(rows.shape, bool)
    np.put_along_axis(mask, largest, True, axis=1)
    return mask


def _in_scale_groups(values: Tensor) -> Tensor:
    """Turns `[..., count]` into `[..., groups, 128]`, padded with zeros."""
    padding = -values.shape[-1] % _VALUES_PER_SCALE
    return F.pad(values, (0, padding)).unflatten(-1, (-1, _VALUES_PER_SCALE))


def _scale_of_each_value(scales: Tensor, count: int) -> Tensor:
    """Turns `[rows, groups]` into fp32 `[rows, count]`."""
    repeated = scales.float()[..., None].expand(-1, -1, _VALUES_PER_SCALE)
    return repeated.flatten(1)[:, :count]


def _bytes_as(packed: Tensor, dtype: torch.dtype) -> Tensor:
    """Reads uint8 `[rows, bytes]` as rows of `dtype`. It is copied, since a part of a message may be misaligned."""
    aligned = packed.clone(memory_format=torch.contiguous_format)
    return aligned.view(-1).view(dtype).view(len(packed), -1)


def _pack_bits(codes: Tensor, bits: int) -> Tensor:
    """Packs `[rows, count]` into bytes as bit planes: the lowest bit of every code in a row, then the next bit."""
    array = codes.to(torch.uint8).numpy()
    planes = [(array >> bit) & 1 for bit in range(bits)]
    return torch.from_numpy(np.packbits(np.concatenate(planes, axis=1), axis=1))


def _unpack_bits(packed: Tensor, bits: int, count: int) -> Tensor:
    """Undoes `_pack_bits`, and returns uint8 `[rows, count]`."""
    planes = np.unpackbits(packed.numpy(), axis=1, count=bits * count).reshape(len(packed), bits, count)
    shifts = np.arange(bits, dtype=np.uint8)[:, None]
    return torch.from_numpy(np.bitwise_or.reduce(planes << shifts, axis=1))
