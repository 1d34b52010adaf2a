"""The schedule: each stage runs over all micro-batches of a wave before the next stage starts.

In a step's last wave a unit's gradient is whole when its backward ends, so it is applied at once and freed. With one
wave no whole-model gradient ever exists. With one micro-batch a wave this is ordinary gradient accumulation.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import zip_longest

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.profiler import record_function

from shoestring.data.batch import Batch
from shoestring.engine.feed import head_chunks, to_device, waves
from shoestring.engine.kernels import Kernels
from shoestring.engine.parking import Bus, Movable, Parked, Window
from shoestring.engine.updater import Updater
from shoestring.engine.weight import Weight
from shoestring.models.stack import MicroBatch, Stack, run_block, summed_loss
from shoestring.optim.formats import derive_seed
from shoestring.optim.rule import Rule
from shoestring.planning.plan import DTYPES, Plan


@dataclass(frozen=True)
class Outcome:
    loss: float
    grad_norm: float
    skipped_units: int


@dataclass
class _Trace:
    """What one micro-batch's pass through one stage leaves for backward. It does not keep the output alive."""

    entering: Tensor | None
    output: GradientEdge
    router_logits: list[Tensor]
    router_gradients: list[Tensor] = field(default_factory=list)


_Tape = list[tuple[list[_Trace], list[Parked]]]  # for each stage, its traces and its parked inputs


class Engine:
    def __init__(self, stack: Stack, plan: Plan, rule: Rule | None = None, seed: int = 0) -> None:
        """Takes over the stack's weights and puts them where the plan says. With no rule it can only evaluate."""
        self.stack, self.plan, self._rule, self._seed = stack, plan, rule, seed
        self.device = (
            torch.device("cuda", torch.cuda.current_device()) if plan.device == "cuda" else torch.device("cpu")
        )
        self._bus, self._window, self._kernels = (
            Bus(self.device),
            Window(),
            Kernels(plan, rule.label_smoothing if rule else 0),
        )
        self._stages = stack.layout.stages
        self._units = [
            [Weight(name, stack.weights[name], self._bus, plan, index < plan.parked_weights) for name in names]
            for index, names in enumerate(stack.layout.units)
        ]
        self._weights = {weight.name: weight for unit in self._units for weight in unit}
        # Only now, when the loaded copy has been freed.
        if rule:
            for index, unit in enumerate(self._units):
                for weight in unit:
                    weight.add_state(rule, plan, index < plan.parked_states)
        stack.place(self.device, plan.flex_attention)
        self._shelves: dict[tuple[int, int], Tensor] = {}

    def step(self, batch: Batch, step: int, lr: float, loss_scale: float = 1.0) -> Outcome:
        """One whole optimizer step."""
        assert self._rule is not None
        unit_count, noise_seed = sum(map(bool, self._units)), derive_seed(self._seed, step, "rounding")
        updater = Updater(self._rule, self.plan, self._kernels, unit_count, lr, loss_scale, noise_seed)
        groups, scale = waves(batch, self.plan), loss_scale / batch.scored_tokens
        loss = torch.zeros((), device=self.device)
        with self._mode(training=True):
            for number, wave in enumerate(groups):
                micros = [to_device(rows, self.device) for rows in wave]
                first = number * self.plan.wave_size
                seeds = [derive_seed(self._seed, step, "dropout", first + index) for index in range(len(wave))]
                loss += self._learn(micros, seeds, scale, updater if wave is groups[-1] else None)
            norm, skipped = updater.finish(self._window)
        total, grad_norm, skipped_units = torch.stack([loss, norm, skipped.float()]).tolist()
        return Outcome(total / batch.scored_tokens, grad_norm, int(skipped_units))

    def score(self, batch: Batch) -> tuple[float, np.ndarray]:
        """Forward only: the summed loss, and the likeliest token at each scored position."""
        losses, guesses = [], []
        with self._mode(training=False):
            for wave in waves(batch, self.plan):
                micros = [to_device(rows, self.device) for rows in wave]
                outputs = self._forward(micros)
                self._enter(len(self._stages) - 1, [], [])
                for hidden, micro in zip(outputs, micros, strict=True):
                    for chunk, targets in head_chunks(hidden, micro, self.plan):
                        with self._autocast():
                            logits = self.stack.logits(chunk)
                        losses.append(summed_loss(logits, targets))
                        guesses.append(logits.argmax(-1))
        if not losses:
            return 0.0, np.empty(0, np.int64)
        return torch.stack(losses).cpu().double().sum().item(), torch.cat(guesses).cpu().numpy()

    def model_tensors(self) -> dict[str, Tensor]:
        """The model's state dict as views of where each tensor lives: no copies, valid until the next step."""
        self._bus.drain()
        homes = {weight.parameter: weight.stored.home() for weight in self._weights.values()}
        return {
            name: homes.get(tensor, tensor.detach())
            for name, tensor in self.stack.model.state_dict(keep_vars=True).items()
        }

    def optimizer_tensors(self) -> dict[str, Tensor]:
        """Likewise. Writing to them restores the state."""
        self._bus.drain()
        tensors = {f"{name}.updates": weight.updates for name, weight in self._weights.items()}
        for name, weight in self._weights.items():
            tensors |= {f"{name}.{part}": parked.home() for part, parked in weight.state.items()}
        return tensors

    def _learn(self, micros: list[MicroBatch], seeds: list[int], scale: float, updater: Updater | None) -> Tensor:
        """Forward and backward for one wave. Returns its summed loss."""
        tape: _Tape = []
        flowing = self._forward(micros, seeds, tape)
        loss = self._balance_routers(micros, tape, scale)
        tape.append(([], []))
        updating = updater is not None and not updater.defers
        for depth in reversed(range(len(self._stages))):
            coming = [*self._needs(depth - 1, updating), *tape[depth - 1][1]] if depth else []
            traces, inputs = tape.pop()
            self._enter(depth, [*self._needs(depth, updating), *inputs], coming)
            for parked in inputs:
                parked.wait()
            self._window.forget(inputs)
            for index, micro in enumerate(micros):
                if depth == len(self._stages) - 1:
                    self._reseed(seeds[index], depth)
                    flowing[index] = self._score_and_differentiate(flowing[index], micro, scale, loss)
                else:
                    flowing[index] = self._differentiate(depth, traces.pop(0), flowing[index])
            if updater:
                for unit in self._stages[depth].completes:
                    updater.take(self._units[unit], self._window)
        return loss

    def _forward(self, micros: list[MicroBatch], seeds: Sequence[int] = (), tape: _Tape | None = None) -> list[Tensor]:
        """Every stage but the head. Returns the last hidden states."""
        hidden: list[Tensor] = []
        for depth in range(len(self._stages) - 1):
            parks = tape is not None and 0 < depth <= self.plan.parked_inputs
            inputs = [self._shelve(state, depth, index) for index, state in enumerate(hidden) if parks]
            self._enter(depth, inputs, self._needs(depth + 1, updating=False))
            entering = [state.detach().requires_grad_(tape is not None) for state in hidden]
            hidden, traces = [], []
            for index, (state, micro) in enumerate(zip_longest(entering, micros)):
                if tape is not None:
                    self._reseed(seeds[index], depth)
                output, router_logits = self._run_stage(depth, state, micro, training=tape is not None)
                hidden.append(output)
                if tape is not None:
                    traces.append(_Trace(state, get_gradient_edge(output), router_logits))
            if tape is not None:
                tape.append((traces, inputs))
        return hidden

    @record_function("compute: forward")
    def _run_stage(
        self, depth: int, hidden: Tensor | None, micro: MicroBatch, training: bool
    ) -> tuple[Tensor, list[Tensor]]:
        with self._autocast():
            if hidden is None:
                return self.stack.enter(micro)
            # Only the planned shape is compiled: a step's odd end would cost more to compile than to run.
            planned = training and micro.ids.shape == (self.plan.micro_rows, self.plan.seq_len)
            recompute = training and depth <= self.plan.recomputed_blocks
            return self.stack.block(depth - 1, hidden, micro, recompute, self._kernels.block if planned else run_block)

    def _balance_routers(self, micros: list[MicroBatch], tape: _Tape, scale: float) -> Tensor:
        """The router loss spans every block, so its gradient for each block's logits is worked out ahead."""
        total = torch.zeros((), device=self.device)
        for index, micro in enumerate(micros):
            traces = [stage_traces[index] for stage_traces, _ in tape]
            if logits := [each.detach().requires_grad_() for trace in traces for each in trace.router_logits]:
                loss = self.stack.side_loss(logits, micro)["loss"] * len(micro.targets)
                gradients = iter(torch.autograd.grad(loss * scale, logits))
                for trace in traces:
                    trace.router_gradients = [next(gradients) for _ in trace.router_logits]
                total += loss.detach()
        return total

    def _score_and_differentiate(self, hidden: Tensor, micro: MicroBatch, scale: float, total_loss: Tensor) -> Tensor:
        pieces = []
        for chunk, targets in head_chunks(hidden, micro, self.plan):
            chunk = chunk.detach().requires_grad_()
            with record_function("compute: loss"), self._autocast():
                loss = self.stack.loss(chunk, targets, self._kernels.loss)
            total_loss += loss.detach()
            pieces.append(
                self._differentiate(-1, _Trace(chunk, get_gradient_edge(loss), []), torch.full_like(loss, scale))
            )
        upstream = hidden.new_zeros(hidden.shape)
        upstream.flatten(0, 1)[micro.scored] = torch.cat(pieces)
        return upstream

    @record_function("compute: backward")
    def _differentiate(self, depth: int, trace: _Trace, upstream: Tensor) -> Tensor:
        """Adds to the gradients of the stage's weights, and returns the gradient of its input."""
        weights = [self._weights[name] for name in self._stages[depth].trains]
        wanted = [weight.parameter for weight in weights] + ([] if trace.entering is None else [trace.entering])
        outputs = [trace.output, *map(get_gradient_edge, trace.router_logits)]
        found = list(torch.autograd.grad(outputs, wanted, [upstream, *trace.router_gradients], allow_unused=True))
        for weight in weights:
            if (gradient := found.pop(0)) is not None:
                weight.accumulate(gradient)
        return found[0] if found else upstream

    def _needs(self, depth: int, updating: bool) -> list[Movable]:
        stage = self._stages[depth]
        updated = [weight for unit in stage.completes if updating for weight in self._units[unit]]
        return [
            *(self._weights[name].working for name in stage.reads),
            *(item for w in updated for item in w.for_update()),
        ]

    def _enter(self, depth: int, now: Sequence[Movable], soon: Sequence[Movable]) -> None:
        weights = self._needs(depth, updating=False)
        self._window.advance([*weights, *now], soon)
        for weight in weights:
            weight.wait()

    def _shelve(self, hidden: Tensor, depth: int, index: int) -> Parked:
        count_bytes = hidden.untyped_storage().nbytes()
        if len(self._shelves.get((depth, index), ())) < count_bytes:
            full_size = self.plan.micro_rows * self.plan.seq_len * hidden[0, 0].nbytes
            self._shelves[depth, index] = self._bus.host_buffer(max(count_bytes, full_size))
        parked = Parked(self._bus, hidden, self._shelves[depth, index])
        parked.store()
        return parked

    def _reseed(self, micro_seed: int, depth: int) -> None:
        """Dropout then does not depend on the order in which stages and micro-batches run."""
        cuda = self.device.type == "cuda"
        generator = torch.cuda.default_generators[self.device.index] if cuda else torch.default_generator
        generator.manual_seed(micro_seed + depth)

    def _autocast(self) -> torch.autocast:
        native = self.plan.compute == "fp32" or (self.plan.compute, self.plan.precision) == ("bf16", "compact")
        dtype = None if native else DTYPES[self.plan.compute]
        return torch.autocast(self.device.type, dtype, enabled=not native, cache_enabled=False)

    @contextmanager
    def _mode(self, training: bool) -> Iterator[None]:
        if self.stack.model.training != training:
            self.stack.model.train(training)
        devices = [self.device] if self.device.type == "cuda" else []
        with torch.random.fork_rng(devices), torch.set_grad_enabled(training):
            yield
        self._window.clear()
