"""Pipeline parallelism: which stage holds what, the 1F1B order, the messages between stages, and tied weights.

A stage is a run of consecutive layers on one rank. Activations go to the next stage and their gradients come back.
Without pipelining there is one stage, which has no neighbours, so the engine runs the same code and nothing is sent.

`torch.distributed.pipelining` is not used, because it fixes the shapes at the first step and runs its own backward.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.profiler import record_function

from shoestring.distributed.groups import Group
from shoestring.engine.offload import CopyStreams
from shoestring.modeling.layered import MicroBatch
from shoestring.modeling.structure import LayerLayout

if TYPE_CHECKING:
    from shoestring.engine.params import ManagedParam

_ACTIVATION_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_HEADER_LENGTH = 10  # the dtype, the number of dimensions, and up to eight sizes

# The shape of a micro-batch, (rows, tokens), and whether the model is training. Its activations' shape follows.
_BatchKey = tuple[torch.Size, bool]


class TiedParam(NamedTuple):
    """A weight that one stage updates and a later stage also reads, such as an embedding that is also the head."""

    name: str
    owner: int
    reader: int


class _Message(NamedTuple):
    tensor: Tensor
    peer: int  # the stage at the other end


class _TensorSpec(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype


class Pipeline:
    """This rank's stage of one replica of the model.

    Sends are queued, and go out in one `batch_isend_irecv` with the next receive. Two neighbours that send to each
    other at the same moment, as they do all through 1F1B, therefore cannot deadlock.
    """

    def __init__(self, layout: LayerLayout, stage_starts: Sequence[int], group: Group, streams: CopyStreams) -> None:
        self._group = group
        self._streams = streams
        self.stage = group.rank
        self.is_first = self.stage == 0
        self.is_last = self.stage == len(group) - 1
        # This many forwards run before this stage's first backward, to fill the stages after it.
        self.num_warmup = len(group) - 1 - self.stage

        boundaries = [*stage_starts, len(layout.layers)]
        self.layers = range(boundaries[self.stage], boundaries[self.stage + 1])
        # This stage updates the parameter groups whose gradients its layers complete.
        self.param_groups = [index for layer_idx in self.layers for index in layout.layers[layer_idx].completes]
        # This is the stage that updates each weight. Buffers, and weights that text never reaches, have none.
        self.owners = _owners(layout, stage_starts)
        all_tied = _tied_params(layout, stage_starts, self.owners)
        self.tied = [tied for tied in all_tied if self.stage in (tied.owner, tied.reader)]

        self._queued_headers: list[_Message] = []
        self._queued_sends: list[_Message] = []
        self._input_specs: dict[_BatchKey, _TensorSpec] = {}
        self._output_specs: dict[_BatchKey, _TensorSpec] = {}

    def connect(self) -> None:
        """Runs the group's first collective. NCCL needs every rank in that one, and a message involves only two."""
        self._group.all_reduce(torch.zeros(1, device=self._streams.device))

    def order_1f1b(self, num_groups: int) -> Iterator[tuple[Literal["forward", "backward"], int]]:
        """Yields this stage's passes over a step's micro-batch groups, each with the index of its group.

        After the warm-up, one forward alternates with one backward, so a stage holds the activations of at most
        `num_warmup + 1` groups. With three stages and four groups:

            stage 0:  F0 F1 F2       B0 F3 B1    B2    B3
            stage 1:     F0 F1    B0 F2 B1 F3 B2    B3
            stage 2:        F0 B0 F1 B1 F2 B2 F3 B3
        """
        for tick in range(num_groups + self.num_warmup):
            if tick < num_groups:
                yield "forward", tick
            if tick >= self.num_warmup:
                yield "backward", tick - self.num_warmup

    def send_activations(self, micros: Sequence[MicroBatch], activations: Sequence[Tensor], training: bool) -> None:
        """Queues each micro-batch's hidden states for the next stage.

        They are mostly (rows, tokens, width), but a model may change their shape or dtype from layer to layer. So the
        first micro-batch of each shape is preceded by a header, which stays on the CPU and waits for no device.
        """
        for micro, activation in zip(micros, activations, strict=True):
            key = (micro.input_ids.shape, training)
            spec = _TensorSpec(activation.shape, activation.dtype)
            if key not in self._output_specs:
                self._output_specs[key] = spec
                self._queued_headers.append(_Message(_encode_header(spec), self.stage + 1))
            assert spec == self._output_specs[key], "the next stage expects a tensor of another shape or dtype"
            self._queue(activation, self.stage + 1)

    def receive_activations(self, micros: Sequence[MicroBatch], training: bool) -> list[Tensor]:
        """Sends what is queued, and returns each micro-batch's hidden states. The first stage receives none."""
        if self.is_first:
            self.flush()
            return []
        keys = [(micro.input_ids.shape, training) for micro in micros]
        headers = {key: torch.empty(_HEADER_LENGTH, dtype=torch.int64) for key in keys if key not in self._input_specs}
        self._exchange(self._queued_headers, [_Message(header, self.stage - 1) for header in headers.values()])
        self._queued_headers = []
        for key, header in headers.items():
            self._input_specs[key] = _decode_header(header)
        return self._receive([self._input_specs[key] for key in keys], self.stage - 1)

    def send_grads(self, grads: Sequence[Tensor]) -> None:
        """Queues the gradients of this stage's inputs for the previous stage."""
        for grad in grads:
            self._queue(grad, self.stage - 1)

    def receive_grads(self, micros: Sequence[MicroBatch]) -> list[Tensor]:
        """Sends what is queued, and returns the gradients of this stage's outputs, which are shaped alike."""
        specs = [self._output_specs[micro.input_ids.shape, True] for micro in micros]
        return self._receive(specs, self.stage + 1)

    def flush(self) -> None:
        """Sends what is queued."""
        self._receive([], self.stage)

    def reduce_tied_grads(self, params: Mapping[str, ManagedParam]) -> None:
        """Adds each reader's part of a tied weight's gradient to the owner's, after the step's last backward."""
        self.flush()
        for name, owner, reader in self.tied:
            param = params[name]
            if not param.trains:
                continue
            if self.stage == reader:
                self._exchange([_Message(param.summed_gradient(), owner)], [])
                param.gradient = None
            else:
                (grad,) = self._receive([_TensorSpec(param.shape, torch.float32)], reader)
                param.accumulate(grad)

    def sync_tied_params(self, params: Mapping[str, ManagedParam], include_frozen: bool = False) -> None:
        """Copies each tied weight from its owner, which has changed it, to its readers."""
        for name, owner, reader in self.tied:
            param = params[name]
            if not (param.trains or include_frozen):
                continue
            self._streams.synchronize()
            stored = param.stored.backing_tensor()
            if self.stage == owner:
                self._exchange([_Message(stored.to(self._streams.device), reader)], [])
            else:
                (updated,) = self._receive([_TensorSpec(stored.shape, stored.dtype)], owner)
                stored.copy_(updated)

    def send_to_first_stage(self, tensor: Tensor, owner: int) -> Tensor:
        """Returns the owner's tensor on the first stage, through the CPU. Other stages pass one of its shape."""
        if owner == 0:
            return tensor
        if self.stage == owner:
            self._exchange([_Message(tensor.cpu().contiguous(), 0)], [])
        elif self.is_first:
            tensor = torch.empty(tensor.shape, dtype=tensor.dtype)
            self._exchange([], [_Message(tensor, owner)])
        return tensor

    def _queue(self, tensor: Tensor, peer: int) -> None:
        self._queued_sends.append(_Message(tensor.detach().contiguous(), peer))

    def _receive(self, specs: Sequence[_TensorSpec], peer: int) -> list[Tensor]:
        """Sends what is queued while it receives one tensor for each spec."""
        self._exchange(self._queued_headers, [])
        self._queued_headers = []
        tensors = [torch.empty(spec.shape, dtype=spec.dtype, device=self._streams.device) for spec in specs]
        self._exchange(self._queued_sends, [_Message(tensor, peer) for tensor in tensors])
        self._queued_sends = []
        return tensors

    def _exchange(self, sends: Sequence[_Message], receives: Sequence[_Message]) -> None:
        """Runs the messages as one batch. On a GPU, later compute waits for them and the host does not."""
        ranks, handle = self._group.ranks, self._group.handle
        operations = [dist.P2POp(dist.isend, tensor, ranks[peer], handle) for tensor, peer in sends]
        operations += [dist.P2POp(dist.irecv, tensor, ranks[peer], handle) for tensor, peer in receives]
        if not operations:
            return
        self._group.sent_bytes += sum(message.tensor.nbytes for message in sends)
        with record_function("communication"):
            for work in dist.batch_isend_irecv(operations):
                work.wait()


def _stage_of(layer_idx: int, stage_starts: Sequence[int]) -> int:
    return bisect_right(stage_starts, layer_idx) - 1


def _owners(layout: LayerLayout, stage_starts: Sequence[int]) -> dict[str, int]:
    """A weight belongs to the stage whose backward completes its gradient."""
    owners = {}
    for layer_idx, layer in enumerate(layout.layers):
        for group_idx in layer.completes:
            for name in layout.param_groups[group_idx]:
                owners[name] = _stage_of(layer_idx, stage_starts)
    return owners


def _tied_params(layout: LayerLayout, stage_starts: Sequence[int], owners: Mapping[str, int]) -> list[TiedParam]:
    """They are sorted, so that all stages exchange them in the same order."""
    tied: set[TiedParam] = set()
    for layer_idx, layer in enumerate(layout.layers):
        reader = _stage_of(layer_idx, stage_starts)
        tied.update(TiedParam(name, owners[name], reader) for name in layer.reads if owners[name] != reader)
    return sorted(tied)


def _encode_header(spec: _TensorSpec) -> Tensor:
    numbers = [_ACTIVATION_DTYPES.index(spec.dtype), len(spec.shape), *spec.shape]
    padding = [0] * (_HEADER_LENGTH - len(numbers))
    return torch.tensor(numbers + padding)


def _decode_header(header: Tensor) -> _TensorSpec:
    dtype_index, ndim, *sizes = header.tolist()
    return _TensorSpec(torch.Size(sizes[:ndim]), _ACTIVATION_DTYPES[dtype_index])
