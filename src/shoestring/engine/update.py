"""The optimizer step: reducing each parameter group's gradient over the replicas, clipping it and applying it.

This is the optimizer in backward. A group is updated as soon as its gradient is whole, and the gradient is then freed.
Two things delay that:

- With several replicas, a group's gradient is reduced while the next layer's backward runs, and is applied after it.
- Clipping by the whole model's norm, a pipeline, and a model that runs whole all hold every update until `finish`.

Everything stays on the device, and the host never waits to learn a norm or whether a gradient was finite.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.profiler import record_function

from shoestring.distributed.compressed_sync import CompressedSync
from shoestring.distributed.groups import ProcessGroups
from shoestring.engine.kernels import Kernels, UpdateKernels
from shoestring.engine.offload import OffloadedTensor, PrefetchWindow
from shoestring.engine.params import ManagedParam
from shoestring.engine.sharding import BucketAllReduce, Reduction, ShardedParams
from shoestring.optim.rules import UpdateArgs, UpdateRule, step_scalars
from shoestring.planner.plan import Plan

ParamGroup = Sequence[ManagedParam]


@dataclass(frozen=True)
class StepContext:
    """What the update needs to know about one step."""

    number: int
    lr: float
    loss_scale: float
    noise_seed: int
    trained_groups: int  # This many parameter groups, on any rank, have something to train.
    local_update: bool  # Each replica follows its own gradient.
    idle: bool  # The update is local and this replica has no rows, so it must change nothing.


class _Reducing(NamedTuple):
    """A parameter group whose gradient is being summed over the replicas."""

    group: ParamGroup
    reductions: list[Reduction]


class _Ready(NamedTuple):
    """The parameters of a group that have a gradient, which is whole."""

    weights: ParamGroup
    kernels: UpdateKernels
    squared_norm: Tensor  # It is a scalar, and includes the loss scale.


class OptimizerStep:
    """One step's update. Hand it each parameter group when its backward ends, on every rank, then call `finish`."""

    def __init__(
        self,
        rule: UpdateRule,
        plan: Plan,
        comm: ProcessGroups,
        kernels: Kernels,
        window: PrefetchWindow,
        exchange: CompressedSync | None,
        step: StepContext,
    ) -> None:
        self._rule = rule
        self._plan = plan
        self._comm = comm
        self._kernels = kernels
        self._window = window
        self._exchange = exchange if step.local_update else None
        self._step = step

        clip_limit = rule.clip
        if rule.clip_by == "block":
            clip_limit /= math.sqrt(max(1, step.trained_groups))
        self._scalars = step_scalars(step.lr, clip_limit, step.loss_scale, step.idle, torch.device(plan.device))

        self._reduces = len(comm.dp) > 1 and not step.local_update
        self._holds_updates = rule.clip_by == "model" or not plan.layerwise or len(comm.pp) > 1
        # If true, no group is updated within its own layer, and this object prefetches the optimizer state itself.
        self.defers = self._reduces or self._holds_updates

        self._reducing: _Reducing | None = None
        self._held: list[_Ready] = []
        self._squared_norms = [self._scalars.new_zeros(())]  # There is one for each group.
        self._clipped_by = [self._scalars.new_zeros(())]  # These are the squared norms that the updates used.

    def on_grads_ready(self, group: ParamGroup) -> None:
        """Takes a group whose gradient is whole. Except in a pipeline, the window still holds its layer."""
        if self._reduces:
            # The previous group goes first. Its norm needs a collective, which would queue behind this reduction.
            self._finish_reduction()
            self._start_reduction(group)
            return
        if self._step.local_update:
            # The replicas must exchange the same parameters, whichever of them their own rows reached.
            for weight in group:
                if weight.trains and weight.gradient is None:
                    weight.summed_gradient()
        self._apply_or_hold(group)

    def finish(self) -> tuple[Tensor, Tensor]:
        """Applies what is left. Returns this stage's squared gradient norm before clipping, and its skipped groups."""
        if self._reducing is not None:
            self._window.advance(())
            self._finish_reduction()

        stage_squared_norm = torch.stack(self._squared_norms).sum()
        model_squared_norm = None
        if self._rule.clip_by == "model":
            model_squared_norm = self._comm.pp.all_reduce(stage_squared_norm.clone())

        while self._held:
            ready = self._held.pop()
            following = self._held[-1].weights if self._held else ()
            self._window.advance(_for_update(ready.weights), _for_update(following))
            self._apply(ready, ready.squared_norm if model_squared_norm is None else model_squared_norm)

        skipped = ~torch.stack(self._clipped_by).isfinite()
        return stage_squared_norm / self._step.loss_scale**2, skipped.float().sum()

    def _start_reduction(self, group: ParamGroup) -> None:
        """Every replica takes part with every trained parameter, with zeros where its own rows gave no gradient."""
        trained = [weight for weight in group if weight.trains]
        if not trained:
            return
        sharded: dict[ShardedParams, list[ManagedParam]] = defaultdict(list)
        replicated = []
        for weight in trained:
            if weight.sharded_with:
                sharded[weight.sharded_with].append(weight)
            else:
                replicated.append(weight)

        reductions: list[Reduction] = []
        for sharded_params, weights in sharded.items():
            if reductions:  # FSDP runs one reduce-scatter at a time. Few groups have a second.
                _collect(reductions.pop(), group)
            tables = ((weight.name, weight.layout.table(weight.take_gradient())) for weight in weights)
            sharded_params.start_reduction(tables)
            reductions.append(sharded_params)
        if replicated:
            reductions.append(self._start_all_reduce(replicated))

        self._reducing = _Reducing(group, reductions)
        if not self._holds_updates:
            self._window.request(_for_update(trained))

    def _start_all_reduce(self, weights: ParamGroup) -> BucketAllReduce:
        shapes = {weight.name: weight.shape for weight in weights}
        gradients = ((weight.name, weight.take_gradient()) for weight in weights)
        widest = max((weight.spec.compute_dtype for weight in weights), key=lambda dtype: dtype.itemsize)
        return BucketAllReduce(shapes, gradients, self._comm.dp, widest, self._scalars.device)

    def _finish_reduction(self) -> None:
        if self._reducing is None:
            return
        group, reductions = self._reducing
        self._reducing = None
        for reduction in reductions:
            _collect(reduction, group)
        self._apply_or_hold(group)

    def _apply_or_hold(self, group: ParamGroup) -> None:
        weights = [weight for weight in group if weight.trains and weight.gradient is not None]
        if not weights:
            return
        kernels = self._kernels.for_group(len(weights) == len(group) and not self._exchange)
        ready = _Ready(weights, kernels, self._squared_norm(weights, kernels))
        self._squared_norms.append(ready.squared_norm)
        if not self._holds_updates:
            self._apply(ready, ready.squared_norm)
            return
        self._held.append(ready)
        if self._plan.offloads_gradients:
            self._window.track(weight.offload_gradient() for weight in weights)

    def _squared_norm(self, weights: ParamGroup, kernels: UpdateKernels) -> Tensor:
        """Returns the squared norm of the whole gradient, the same on every replica that shares it."""
        shards = [_gradient(weight) for weight in weights if weight.spec.sharded]
        wholes = [_gradient(weight) for weight in weights if not weight.spec.sharded]
        if not shards:
            return kernels.squared_norm(wholes)
        total = self._comm.dp.all_reduce(kernels.squared_norm(shards))
        if wholes:
            total += kernels.squared_norm(wholes)
        return total

    @record_function("update")
    def _apply(self, ready: _Ready, clipped_by: Tensor) -> None:
        """Updates the parameters, with their gradient clipped as if `clipped_by` were its squared norm."""
        weights, kernels, _ = ready
        self._clipped_by.append(clipped_by)
        step_counts = [weight.step_count for weight in weights]
        coefficients = kernels.coefficients(self._rule, self._scalars, clipped_by, step_counts)
        # The arguments are made one at a time, so that an update need not wait for the later parameters' state.
        kernels.update(self._rule, coefficients, map(self._update_args, weights))
        for weight in weights:
            weight.finish_update()
        if self._exchange:
            self._exchange.send(self._step.number, {weight.name: weight.stored.tensor for weight in weights})

    def _update_args(self, weight: ManagedParam) -> UpdateArgs:
        for needed in weight.for_update():
            needed.wait()
        state = {name: offloaded.tensor for name, offloaded in weight.state.items()}
        weight_decay = self._rule.weight_decay if weight.decays else 0.0
        noise = None
        if weight.spec.precision == "compact":
            noise = weight.rounding_noise(self._step.noise_seed)
        pending_delta = None
        if self._exchange:
            pending_delta = self._exchange.take_pending_delta(weight.name, weight.stored.tensor)
        return UpdateArgs(weight.stored.tensor, _gradient(weight), state, weight_decay, noise, pending_delta)


def _collect(reduction: Reduction, group: ParamGroup) -> None:
    """Waits for a reduction, and gives each of its parameters the summed gradient."""
    sums = reduction.finish_reduction()
    for weight in group:
        if weight.name in sums:
            weight.set_gradient(sums[weight.name])


def _for_update(weights: ParamGroup) -> list[OffloadedTensor]:
    return [needed for weight in weights for needed in weight.for_update()]


def _gradient(weight: ManagedParam) -> Tensor:
    assert weight.gradient is not None
    return weight.gradient
