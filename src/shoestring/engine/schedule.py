"""Forward and backward for one wave: each stage runs over all its micro-batches before the next stage starts.

Cutting a step's rows into micro-batches on the device.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.profiler import record_function

from shoestring.data.dataset import IGNORE_INDEX, Batch
from shoestring.distributed.groups import Group
from shoestring.engine.kernels import Kernels, plain_loss
from shoestring.engine.offload import CopyStreams, OffloadBuffer, OffloadedTensor, Prefetchable, PrefetchWindow
from shoestring.engine.params import ParamStore
from shoestring.engine.pipeline import Pipeline
from shoestring.modeling.layered import Arguments, LayeredModel, MicroBatch, run_block
from shoestring.planner.plan import DTYPES, Plan

_WIDTH_MULTIPLE = 16  # few shapes, since kernels are cached for each
# By whether the blocks are compiled. Trimmed rows run uncompiled, which takes half as much memory again for each token.
_LEAST_TRIMMED_SHARE = {False: 0.1, True: 0.4}


def split_batch(batch: Batch, plan: Plan, replicas: Group) -> list[list[tuple[int, Batch]]]:
    """This replica's micro-batches, each with its first row's number, in the groups that pass through together.

    Those with nothing to score are left out. Every replica gets as many waves, even empty ones, to stay in step.
    """
    rows, count = len(batch.ids), len(replicas)
    first, stop = (-(-rows * index // count) for index in (replicas.rank, replicas.rank + 1))
    pieces = [(row, batch.rows(row, min(row + plan.micro_rows, stop))) for row in range(first, stop, plan.micro_rows)]
    scored = [(row, piece) for row, piece in pieces if piece.scored_tokens]
    wave_count = -(-rows // (count * plan.micro_rows * plan.microbatches_per_group))
    return [
        scored[number * plan.microbatches_per_group : (number + 1) * plan.microbatches_per_group]
        for number in range(wave_count)
    ]


def to_device(rows: Batch, device: torch.device, plan: Plan) -> MicroBatch:
    width = full_width = rows.ids.shape[1]
    if (longest := int(rows.lengths.max())) < (1 - _LEAST_TRIMMED_SHARE[plan.compiles_blocks]) * full_width:
        width = min(full_width, -(-longest // _WIDTH_MULTIPLE) * _WIDTH_MULTIPLE)
    ids, targets, positions = (array[:, :width] for array in (rows.ids, rows.targets, rows.positions))
    scored = np.flatnonzero(targets != IGNORE_INDEX)
    columns = np.arange(width)

    def upload(array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(np.array(array, order="C")).to(device)

    return MicroBatch(
        input_ids=upload(ids),
        position_ids=upload(positions) if (positions != columns).any() else None,
        attention_mask=upload(columns < rows.lengths[:, None]),
        loss_indices=upload(scored),
        labels=upload(targets.ravel()[scored]),
    )


def head_chunks(hidden: torch.Tensor, micro: MicroBatch, plan: Plan) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """The scored positions' hidden states and targets, in even pieces whose logits fit."""
    count = -(-len(micro.labels) // plan.head_tokens)
    chosen = hidden.detach().flatten(0, 1)[micro.loss_indices]
    return zip(chosen.tensor_split(count), micro.labels.tensor_split(count), strict=True)


@dataclass
class SavedGraph:
    """What one micro-batch's pass through one stage leaves for backward. It does not keep the output alive."""

    entering: Tensor | None
    output: GradientEdge | None
    aux_outputs: list[Tensor] = field(default_factory=list)
    aux_gradients: list[tuple[GradientEdge, Tensor]] = field(default_factory=list)


@dataclass
class MicrobatchGroup:
    micros: list[MicroBatch]
    seeds: list[int] = field(default_factory=list)  # of each micro-batch's dropout
    slot: int = 0  # tells apart the waves that a pipeline has under way
    flowing: list[Tensor] = field(default_factory=list)  # hidden states on the way up, their gradients on the way down
    block_arguments: list[list[Arguments]] = field(default_factory=list)
    traces: dict[int, list[SavedGraph]] = field(default_factory=dict)
    offloaded_inputs: dict[int, list[OffloadedTensor]] = field(default_factory=dict)


Sums = defaultdict[str, Tensor]


class LayerSchedule:
    def __init__(
        self,
        layered: LayeredModel,
        plan: Plan,
        pipeline: Pipeline,
        params: ParamStore,
        streams: CopyStreams,
        kernels: Kernels,
    ) -> None:
        self._layered, self._plan, self._pipeline, self._params = layered, plan, pipeline, params
        self._streams, self._kernels, self.window = streams, kernels, PrefetchWindow()
        self._stages, self._depths = layered.layout.layers, pipeline.layers
        self._head = len(self._stages) - 1
        self._shelves: dict[tuple[int, int, int], tuple[int, OffloadBuffer]] = {}  # with their sizes
        self.lowest_trained = 0  # backward goes no further down than this stage

    def forward(self, wave: MicrobatchGroup) -> None:
        """This worker's stages, but for the head. With gradients on, it leaves the traces that backward needs."""
        training, line = torch.is_grad_enabled(), self._pipeline
        if self._depths.start:
            with torch.no_grad(), self._autocast():
                wave.block_arguments = [self._enter_for_arguments(micro) for micro in wave.micros]
        wave.flowing = line.receive_activations(wave.micros, training)
        for depth in self._depths:
            if depth == self._head:
                return
            traced = training and depth >= self.lowest_trained
            if traced and depth:
                wave.offloaded_inputs[depth] = self._park_inputs(wave, depth)
            self._enter(depth, wave.offloaded_inputs.get(depth, []), self._needs(depth + 1))
            entering = [state.detach().requires_grad_(traced and depth > self.lowest_trained) for state in wave.flowing]
            wave.flowing, wave.traces[depth] = [], []
            for index in range(len(wave.micros)):
                self._reseed(wave, index, depth)
                with torch.set_grad_enabled(traced):
                    output, aux_outputs = self._run_stage(depth, entering[index] if depth else None, wave, index)
                wave.flowing.append(output)
                wanted = entering[index] if depth and entering[index].requires_grad else None
                wave.traces[depth].append(
                    SavedGraph(wanted, get_gradient_edge(output) if output.requires_grad else None, aux_outputs)
                )
        line.send_activations(wave.micros, wave.flowing, training)
        wave.flowing = []

    def backward(self, wave: MicrobatchGroup, scale: float, sums: Sums, updating: bool) -> Iterator[int]:
        """Adds the wave's loss to `sums` and its gradients to the weights. Yields each unit as its backward ends."""
        line, depths = self._pipeline, [depth for depth in self._depths if depth >= self.lowest_trained]
        self._add_aux_losses(wave, scale, sums)
        if depths and self._head not in depths:
            wave.flowing = line.receive_grads(wave.micros)
        for depth in reversed(depths):
            traces, inputs = wave.traces.pop(depth, []), wave.offloaded_inputs.pop(depth, [])
            # State is needed only when its stage ends, so it is not fetched ahead; but the entry takes no time.
            coming = [*self._needs(depth - 1, updating and depth == 1), *wave.offloaded_inputs.get(depth - 1, [])]
            self._enter(depth, [*self._needs(depth, updating), *inputs], coming if depth > depths[0] else [])
            for parked in inputs:
                parked.wait()
            self.window.untrack(inputs)
            for index, micro in enumerate(wave.micros):
                if depth == self._head:
                    self._reseed(wave, index, depth)
                    wave.flowing[index] = self._head_forward_backward(wave.flowing[index], micro, scale, sums)
                else:
                    wave.flowing[index] = self._layer_backward(depth, traces.pop(0), wave.flowing[index])
            yield from self._stages[depth].completes
        if self._depths.start > self.lowest_trained:
            line.send_grads(wave.flowing)

    def predictions(self, wave: MicrobatchGroup) -> Iterator[tuple[Tensor, Tensor]]:
        """After `forward`, for each chunk of scored positions: its summed loss and its likeliest tokens."""
        if self._head in self._depths:
            self._enter(self._head, [], [])
            for hidden, micro in zip(wave.flowing, wave.micros, strict=True):
                for chunk, targets in head_chunks(hidden, micro, self._plan):
                    with self._autocast():
                        logits = self._layered.logits(chunk)
                    yield plain_loss(logits, targets), logits.max(-1).indices  # in bf16 on a CPU, argmax is slower

    def _enter_for_arguments(self, micro: MicroBatch) -> list[Arguments]:
        """A later worker of a pipeline runs the entry only for the masks and rotary tables of its own blocks."""
        for name in self._stages[0].reads:
            if name in self._params.weights:
                self.window.track(items := self._params.weights[name].for_compute())
                items[-1].wait()
        return self._layered.embed(micro)[1]

    @record_function("compute: forward")
    def _run_stage(
        self, depth: int, hidden: Tensor | None, wave: MicrobatchGroup, index: int
    ) -> tuple[Tensor, list[Tensor]]:
        micro = wave.micros[index]
        with self._autocast():
            if hidden is None:
                hidden, block_arguments, aux_outputs = self._layered.embed(micro)
                wave.block_arguments.append(block_arguments)
                return hidden, aux_outputs
            training = torch.is_grad_enabled()
            # Every shape would be one more graph to compile. So a micro-batch that is much narrower or shorter than
            # planned runs uncompiled, and even so takes less memory than a full one.
            has_planned_width = micro.input_ids.shape[1] == self._plan.seq_len
            has_most_rows = 2 * len(micro.input_ids) > self._plan.micro_rows
            run = self._kernels.block if training and has_planned_width and has_most_rows else run_block
            recompute = training and depth - 1 - self._params.first_block < self._plan.recomputed_blocks
            return self._layered.block(depth - 1, hidden, micro, wave.block_arguments[index][depth - 1], recompute, run)

    def _add_aux_losses(self, wave: MicrobatchGroup, scale: float, sums: Sums) -> None:
        """Such a loss, like the routers', may span every block: its gradient for each is worked out ahead."""
        for index, micro in enumerate(wave.micros):
            outputs = [
                (traces[index], output) for traces in wave.traces.values() for output in traces[index].aux_outputs
            ]
            if not outputs:
                continue
            leaves = [output.detach().requires_grad_() for _, output in outputs]
            means = self._layered.aux_loss(leaves, micro)
            for name, mean in means.items():
                sums[name] += mean.detach() * len(micro.labels)
            if "loss" in means:
                gradients = torch.autograd.grad(means["loss"] * (len(micro.labels) * scale), leaves, allow_unused=True)
                for (trace, output), gradient in zip(outputs, gradients, strict=True):
                    if output.requires_grad and gradient is not None:
                        trace.aux_gradients.append((get_gradient_edge(output), gradient))

    def _head_forward_backward(self, hidden: Tensor, micro: MicroBatch, scale: float, sums: Sums) -> Tensor:
        pieces = []
        for chunk, targets in head_chunks(hidden, micro, self._plan):
            chunk = chunk.detach().requires_grad_()
            with record_function("compute: loss"), self._autocast():
                if getattr(self._layered.model.config, "guide_loss", None) == "mse":
                    loss = chunk.sum()
                else:
                    loss = self._kernels.loss(self._layered.logits(chunk), targets)
            sums["loss"] += loss.detach()
            pieces.append(
                self._layer_backward(
                    self._head, SavedGraph(chunk, get_gradient_edge(loss)), torch.full_like(loss, scale)
                )
            )
        upstream = hidden.new_zeros(hidden.shape)
        upstream.flatten(0, 1)[micro.loss_indices] = torch.cat(pieces)
        return upstream

    @record_function("compute: backward")
    def _layer_backward(self, depth: int, trace: SavedGraph, upstream: Tensor) -> Tensor:
        """Adds to the gradients of the stage's weights, and returns the gradient of its input."""
        if trace.output is None:
            return upstream
        weights = [self._params.weights[name] for name in self._stages[depth].trains]
        weights = [weight for weight in weights if weight.trains]
        wanted = [weight.parameter for weight in weights] + ([] if trace.entering is None else [trace.entering])
        outputs, gradients = zip((trace.output, upstream), *trace.aux_gradients, strict=True)
        found = list(torch.autograd.grad(outputs, wanted, gradients, allow_unused=True))
        for weight in weights:
            if (gradient := found.pop(0)) is not None:
                weight.accumulate(gradient)
        return found[0] if found else upstream

    def _needs(self, depth: int, updating: bool = False) -> list[Prefetchable]:
        if depth not in self._depths:
            return []
        stage = self._stages[depth]
        read = [item for name in stage.reads for item in self._params.weights[name].for_compute()]
        updated = [weight for unit in stage.completes if updating for weight in self._params.group(unit)]
        return [*read, *(item for weight in updated if weight.trains for item in weight.for_update())]

    def _enter(self, depth: int, now: Sequence[Prefetchable], soon: Sequence[Prefetchable]) -> None:
        weights = self._needs(depth)
        self.window.advance([*weights, *now], soon)
        for weight in weights:
            weight.wait()

    def _park_inputs(self, wave: MicrobatchGroup, depth: int) -> list[OffloadedTensor]:
        plan, parked = self._plan, []
        if tier := self._params.input_target(depth - 1):
            for index, (hidden, micro) in enumerate(zip(wave.flowing, wave.micros, strict=True)):
                key, count_bytes = (depth, wave.slot, index), hidden.untyped_storage().nbytes()
                if key not in self._shelves or self._shelves[key][0] < count_bytes:
                    full_bytes = count_bytes * plan.micro_rows * plan.seq_len // micro.input_ids.numel()
                    self._shelves[key] = full_bytes, tier.new_buffer(full_bytes)
                parked.append(OffloadedTensor(hidden, self._shelves[key][1]))
                parked[-1].write_back()
        return parked

    def _reseed(self, wave: MicrobatchGroup, index: int, depth: int) -> None:
        """Dropout then does not depend on the order in which stages and micro-batches run."""
        device = self._streams.device
        if wave.seeds:
            generator = (
                torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
            )
            generator.manual_seed(wave.seeds[index] + depth)

    def _autocast(self) -> torch.autocast:
        native = self._plan.compute == "fp32" or (self._plan.compute, self._plan.precision) == ("bf16", "compact")
        dtype = None if native else DTYPES[self._plan.compute]
        return torch.autocast(self._streams.device.type, dtype, enabled=not native, cache_enabled=False)
