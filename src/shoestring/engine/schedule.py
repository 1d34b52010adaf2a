"""The layer-major schedule: each layer runs over a whole group of micro-batches before the next layer starts.

An offloaded or sharded weight is therefore fetched once a pass for the whole group, while the layer before it computes.
And a layer's gradient is complete when that layer's backward ends, so the optimizer can run in backward. The price is
that every micro-batch's activations are alive at once. The plan pays it with activation checkpointing and offloading.

The autograd graph is cut between layers. Forward detaches each layer's input, and backward calls `autograd.grad` once
for each layer and micro-batch. Layer 0 is the embedding, layer `i + 1` is block `i`, and the last layer is the head.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.profiler import record_function

from shoestring.data.dataset import IGNORE_INDEX, Batch
from shoestring.distributed.groups import Group
from shoestring.engine.kernels import Kernels, autocast
from shoestring.engine.objective import Head, MetricSums
from shoestring.engine.offload import OffloadBuffer, OffloadedTensor, Prefetchable, PrefetchWindow
from shoestring.engine.params import ParamStore
from shoestring.engine.pipeline import Pipeline
from shoestring.modeling.layered import Arguments, LayeredModel, MicroBatch, run_block
from shoestring.planner.plan import Plan

# Trimmed rows come in few widths, since kernels are cached for each shape.
_WIDTH_MULTIPLE = 16
# A micro-batch's padding is trimmed if it is more than this share of the width. Trimmed rows run uncompiled, which
# takes half as much memory again for each token, so a plan that compiles needs a larger saving.
_MIN_TRIMMED_SHARE = 0.1
_MIN_TRIMMED_SHARE_IF_COMPILED = 0.4


@dataclass
class SavedGraph:
    """What one micro-batch's forward through one layer leaves for backward.

    It holds the output's edge in the graph instead of the output, whose memory can then be freed.
    """

    layer_input: Tensor | None  # This is None if no earlier layer needs a gradient.
    output: GradientEdge | None  # This is None if nothing in or before the layer trains.
    aux_outputs: list[Tensor] = field(default_factory=list)  # These feed a loss of their own, as routers' logits do.
    aux_grads: list[tuple[GradientEdge, Tensor]] = field(default_factory=list)


@dataclass
class MicrobatchState:
    """One micro-batch on the device, and what its forward has left for its backward, by layer."""

    inputs: MicroBatch
    divisor: int = 0  # This is its part of the objective's divisor.
    dropout_seed: int | None = None
    block_arguments: list[Arguments] = field(default_factory=list)  # These are masks, rotary tables and the like.
    graphs: dict[int, SavedGraph] = field(default_factory=dict)
    offloaded_inputs: dict[int, OffloadedTensor] = field(default_factory=dict)


@dataclass
class MicrobatchGroup:
    """The micro-batches that pass through each layer together."""

    micros: list[MicrobatchState]
    first_trained_layer: int | None = None  # Backward stops at this layer. It is None in evaluation.
    slot: int = 0  # Groups that a pipeline has in flight at once differ in this, and so get separate offload buffers.
    head_inputs: list[Tensor] = field(default_factory=list)  # These are the last hidden states of each micro-batch.

    @property
    def inputs(self) -> list[MicroBatch]:
        return [micro.inputs for micro in self.micros]

    @property
    def is_training(self) -> bool:
        return self.first_trained_layer is not None

    def needs_backward(self, layer_idx: int) -> bool:
        return self.first_trained_layer is not None and layer_idx >= self.first_trained_layer


class RowSlice(NamedTuple):
    """The rows of one micro-batch, still on the host."""

    first_row: int  # This is its position in the whole step, which does not depend on the number of replicas.
    rows: Batch


class LayerSchedule:
    """Runs this rank's layers, forward and backward, and tells the prefetch window what each of them needs."""

    def __init__(
        self,
        layered: LayeredModel,
        plan: Plan,
        pipeline: Pipeline,
        params: ParamStore,
        window: PrefetchWindow,
        kernels: Kernels,
        head: Head,
    ) -> None:
        self._layered = layered
        self._plan = plan
        self._pipeline = pipeline
        self._params = params
        self._window = window
        self._kernels = kernels
        self._head = head
        self._layers = layered.layout.layers
        self._head_idx = len(self._layers) - 1
        # Each layer, slot and micro-batch keeps its buffer from step to step. The number is the buffer's size.
        self._input_buffers: dict[tuple[int, int, int], tuple[OffloadBuffer, int]] = {}

    def forward(self, group: MicrobatchGroup) -> None:
        """Runs this rank's layers up to the head, which runs in `backward` or in `predict`."""
        pipeline = self._pipeline
        if not pipeline.is_first:
            for micro in group.micros:
                self._capture_block_arguments(micro)
        activations = pipeline.receive_activations(group.inputs, group.is_training)
        for layer_idx in pipeline.layers:
            if layer_idx != self._head_idx:
                activations = self._layer_forward(layer_idx, group, activations)
        if pipeline.is_last:
            group.head_inputs = activations
        else:
            pipeline.send_activations(group.inputs, activations, group.is_training)

    def backward(self, group: MicrobatchGroup, grad_scale: float, sums: MetricSums, updating: bool) -> Iterator[int]:
        """Adds the group's metrics to `sums`, and the gradients of `grad_scale` times its loss to the weights' own.

        After each layer, it yields the index of every parameter group that no earlier layer adds a gradient to. With
        `updating`, the caller will update that group at once, so its optimizer state is prefetched too.
        """
        pipeline = self._pipeline
        self._add_aux_losses(group, grad_scale, sums)
        layers = [layer_idx for layer_idx in pipeline.layers if group.needs_backward(layer_idx)]
        if not layers:
            return
        grads = [] if pipeline.is_last else pipeline.receive_grads(group.inputs)
        for layer_idx in reversed(layers):
            self._prefetch_for_backward(layer_idx, group, updating)
            for index, micro in enumerate(group.micros):
                if layer_idx == self._head_idx:
                    grads.append(self._head_forward_backward(group.head_inputs.pop(0), micro, grad_scale, sums))
                else:
                    grads[index] = self._layer_backward(layer_idx, micro.graphs.pop(layer_idx), grads[index])
            yield from self._layers[layer_idx].completes
        if group.needs_backward(pipeline.layers.start - 1):
            pipeline.send_grads(grads)

    def predict(self, group: MicrobatchGroup) -> Iterator[tuple[Tensor, Tensor]]:
        """After `forward`, yields each chunk's summed loss and its likeliest tokens. Only the last stage has any."""
        if not self._pipeline.is_last:
            return
        self._begin_layer(self._head_idx, current=[], upcoming=[])
        for hidden, micro in zip(group.head_inputs, group.micros, strict=True):
            yield from self._head.predict(hidden, micro.inputs)

    # Forward

    def _layer_forward(self, layer_idx: int, group: MicrobatchGroup, activations: list[Tensor]) -> list[Tensor]:
        """Takes and returns each micro-batch's hidden states, (rows, tokens, width). The embedding takes none."""
        needs_backward = group.needs_backward(layer_idx)
        offloaded = self._offload_inputs(layer_idx, group, activations) if needs_backward else []
        self._begin_layer(layer_idx, current=offloaded, upcoming=self._weights_read_by(layer_idx + 1))

        input_needs_grad = group.needs_backward(layer_idx - 1)
        outputs = []
        for index, micro in enumerate(group.micros):
            self._seed_dropout(micro, layer_idx)
            layer_input = None
            with torch.set_grad_enabled(needs_backward), autocast(self._plan), record_function("compute: forward"):
                if layer_idx == 0:
                    output, micro.block_arguments, aux_outputs = self._layered.embed(micro.inputs)
                else:
                    layer_input = activations[index].detach().requires_grad_(input_needs_grad)
                    output, aux_outputs = self._block_forward(layer_idx - 1, layer_input, micro)
            micro.graphs[layer_idx] = SavedGraph(
                layer_input if input_needs_grad else None,
                get_gradient_edge(output) if output.requires_grad else None,
                aux_outputs,
            )
            outputs.append(output)
        return outputs

    def _block_forward(self, block_idx: int, hidden: Tensor, micro: MicrobatchState) -> tuple[Tensor, list[Tensor]]:
        """Returns the block's output and its auxiliary outputs."""
        needs_backward = torch.is_grad_enabled()
        # Every shape would be one more graph to compile. So a micro-batch that is narrower or much shorter than
        # planned runs uncompiled, and even so takes less memory than a full one.
        rows, width = micro.inputs.input_ids.shape
        has_planned_shape = width == self._plan.seq_len and 2 * rows > self._plan.micro_rows
        run = self._kernels.block if needs_backward and has_planned_shape else run_block
        # Activation checkpointing applies to this rank's first blocks.
        recompute = needs_backward and block_idx - self._params.first_block < self._plan.recomputed_blocks
        return self._layered.block(block_idx, hidden, micro.inputs, micro.block_arguments[block_idx], recompute, run)

    def _capture_block_arguments(self, micro: MicrobatchState) -> None:
        """A later stage of a pipeline runs the embedding only to get the masks and rotary tables of its own blocks."""
        for name in self._layers[0].reads:
            if name in self._params.weights:
                tensors = self._params.weights[name].for_compute()
                self._window.track(tensors)
                for tensor in tensors:
                    tensor.wait()
        with torch.no_grad(), autocast(self._plan):
            _, micro.block_arguments, _ = self._layered.embed(micro.inputs)

    def _seed_dropout(self, micro: MicrobatchState, layer_idx: int) -> None:
        """With a seed for each micro-batch and layer, dropout does not depend on the order in which they run."""
        if micro.dropout_seed is not None:
            generator = self._plan.backend.generator(micro.inputs.input_ids.device)
            generator.manual_seed(micro.dropout_seed + layer_idx)

    # Backward

    def _head_forward_backward(
        self, hidden: Tensor, micro: MicrobatchState, grad_scale: float, sums: MetricSums
    ) -> Tensor:
        """Returns the gradient of the last hidden states, (rows, tokens, width)."""

        def chunk_backward(loss: Tensor, chunk: Tensor) -> Tensor:
            graph = SavedGraph(chunk, get_gradient_edge(loss))
            return self._layer_backward(self._head_idx, graph, torch.full_like(loss, grad_scale))

        self._seed_dropout(micro, self._head_idx)
        return self._head.forward_backward(hidden, micro.inputs, sums, chunk_backward)

    @record_function("compute: backward")
    def _layer_backward(self, layer_idx: int, graph: SavedGraph, grad_output: Tensor) -> Tensor:
        """Accumulates the gradients of the layer's weights, and returns the gradient of its input.

        The layer at which backward stops has no such gradient. It returns `grad_output`, which is then not used.
        """
        if graph.output is None:
            return grad_output
        params = [self._params.weights[name] for name in self._layers[layer_idx].trains]
        params = [param for param in params if param.trains]
        leaves: list[Tensor] = [param.parameter for param in params]
        if graph.layer_input is not None:
            leaves.append(graph.layer_input)
        outputs, output_grads = zip((graph.output, grad_output), *graph.aux_grads, strict=True)
        grads = list(torch.autograd.grad(outputs, leaves, output_grads, allow_unused=True))
        for param in params:
            grad = grads.pop(0)  # Popping frees each gradient as soon as it has been added.
            if grad is not None:
                param.accumulate(grad)
        return grad_output if graph.layer_input is None else grads[0]

    def _add_aux_losses(self, group: MicrobatchGroup, grad_scale: float, sums: MetricSums) -> None:
        """An auxiliary loss, such as the routers' balancing loss, may span every layer.

        So it is differentiated first, as far as each layer's auxiliary outputs, and each layer's backward goes on
        from there.
        """
        for micro in group.micros:
            sources = [(graph, output) for graph in micro.graphs.values() for output in graph.aux_outputs]
            if not sources:
                continue
            leaves = [output.detach().requires_grad_() for _, output in sources]
            means = self._layered.aux_loss(leaves, micro.inputs)
            sums.add({name: mean.detach() * micro.divisor for name, mean in means.items()})
            if "loss" not in means:
                continue
            grads = torch.autograd.grad(means["loss"] * (micro.divisor * grad_scale), leaves, allow_unused=True)
            for (graph, output), grad in zip(sources, grads, strict=True):
                if output.requires_grad and grad is not None:
                    graph.aux_grads.append((get_gradient_edge(output), grad))

    # Prefetching and offloading

    def _begin_layer(self, layer_idx: int, current: Sequence[Prefetchable], upcoming: Sequence[Prefetchable]) -> None:
        """Waits for the layer's weights. `current` is what else it needs, and `upcoming` is fetched while it runs."""
        weights = self._weights_read_by(layer_idx)
        self._window.advance([*weights, *current], upcoming)
        for weight in weights:
            weight.wait()

    def _prefetch_for_backward(self, layer_idx: int, group: MicrobatchGroup, updating: bool) -> None:
        """Waits for this layer's weights and offloaded inputs, and starts to fetch those of the layer before it."""
        inputs = _offloaded_inputs(group, layer_idx)
        # Optimizer state is needed only when the layer's backward ends, so its copy hides behind that backward.
        state = self._state_updated_after(layer_idx) if updating else []

        upcoming: list[Prefetchable] = []
        next_idx = layer_idx - 1
        if next_idx in self._pipeline.layers and group.needs_backward(next_idx):
            upcoming += self._weights_read_by(next_idx)
            if updating and next_idx == 0:  # The embedding's backward is too short to hide the copy of its state.
                upcoming += self._state_updated_after(next_idx)
            upcoming += _offloaded_inputs(group, next_idx)

        self._begin_layer(layer_idx, [*state, *inputs], upcoming)
        for offloaded in inputs:
            offloaded.wait()
        # From here on the saved graphs keep the inputs alive, and each is freed with its graph.
        self._window.untrack(inputs)
        for micro in group.micros:
            micro.offloaded_inputs.pop(layer_idx, None)

    def _weights_read_by(self, layer_idx: int) -> list[Prefetchable]:
        if layer_idx not in self._pipeline.layers:
            return []
        params = [self._params.weights[name] for name in self._layers[layer_idx].reads]
        return [tensor for param in params for tensor in param.for_compute()]

    def _state_updated_after(self, layer_idx: int) -> list[Prefetchable]:
        params = [param for index in self._layers[layer_idx].completes for param in self._params.group(index)]
        return [tensor for param in params if param.trains for tensor in param.for_update()]

    def _offload_inputs(self, layer_idx: int, group: MicrobatchGroup, inputs: list[Tensor]) -> list[OffloadedTensor]:
        """Starts to copy a block's inputs to RAM or disk, if the plan says so. They stay there until backward."""
        if layer_idx == 0:
            return []
        target = self._params.input_target(layer_idx - 1)
        if target is None:
            return []
        for index, (hidden, micro) in enumerate(zip(inputs, group.micros, strict=True)):
            key = (layer_idx, group.slot, index)
            size_bytes = hidden.untyped_storage().nbytes()
            if key not in self._input_buffers or self._input_buffers[key][1] < size_bytes:
                # The buffer has room for a full micro-batch, so that it is not allocated again when one comes.
                full_tokens = self._plan.micro_rows * self._plan.seq_len
                full_bytes = size_bytes * full_tokens // micro.inputs.input_ids.numel()
                self._input_buffers[key] = (target.new_buffer(full_bytes), full_bytes)
            buffer, _ = self._input_buffers[key]
            micro.offloaded_inputs[layer_idx] = OffloadedTensor(hidden, buffer)
            micro.offloaded_inputs[layer_idx].write_back()
        return _offloaded_inputs(group, layer_idx)


def _offloaded_inputs(group: MicrobatchGroup, layer_idx: int) -> list[OffloadedTensor]:
    return [micro.offloaded_inputs[layer_idx] for micro in group.micros if layer_idx in micro.offloaded_inputs]


def split_batch(batch: Batch, plan: Plan, replicas: Group) -> list[list[RowSlice]]:
    """Cuts this replica's share of a step's rows into micro-batches, and returns them in groups.

    Micro-batches with no loss tokens are left out. Every replica gets the same number of groups, even if some are
    empty, because all must take part in each layer's collectives.
    """
    num_rows = len(batch.ids)
    first = _ceil_div(num_rows * replicas.rank, len(replicas))
    stop = _ceil_div(num_rows * (replicas.rank + 1), len(replicas))
    slices = []
    for row in range(first, stop, plan.micro_rows):
        rows = batch.rows(row, min(row + plan.micro_rows, stop))
        if rows.scored_tokens:
            slices.append(RowSlice(row, rows))

    group_size = plan.microbatches_per_group
    num_groups = _ceil_div(num_rows, len(replicas) * plan.micro_rows * group_size)
    return [slices[index * group_size : (index + 1) * group_size] for index in range(num_groups)]


def to_device(rows: Batch, device: torch.device, plan: Plan) -> MicroBatch:
    """Uploads a micro-batch, without its trailing padding if there is enough of that."""
    width = rows.ids.shape[1]
    longest = int(rows.lengths.max())
    min_trimmed_share = _MIN_TRIMMED_SHARE_IF_COMPILED if plan.compiles_blocks else _MIN_TRIMMED_SHARE
    if longest < (1 - min_trimmed_share) * width:
        width = min(width, _ceil_div(longest, _WIDTH_MULTIPLE) * _WIDTH_MULTIPLE)

    columns = np.arange(width)
    positions = rows.positions[:, :width]
    is_packed = (positions != columns).any()
    targets = rows.targets[:, :width].ravel()
    loss_indices = np.flatnonzero(targets != IGNORE_INDEX)

    def upload(array: np.ndarray) -> Tensor:
        return torch.from_numpy(np.array(array, order="C")).to(device)

    return MicroBatch(
        input_ids=upload(rows.ids[:, :width]),
        position_ids=upload(positions) if is_packed else None,
        attention_mask=upload(columns < rows.lengths[:, None]),
        loss_indices=upload(loss_indices),
        labels=upload(targets[loss_indices]),
    )


def _ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
