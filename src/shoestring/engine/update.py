"""Clipping units and applying the update rule to them, on the device and with no wait on the host."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.profiler import record_function

from shoestring.distributed.compressed_sync import CompressedSync
from shoestring.distributed.groups import ProcessGroups
from shoestring.engine.kernels import Kernels, UpdateKernels
from shoestring.engine.offload import PrefetchWindow
from shoestring.engine.params import ManagedParam
from shoestring.optim.rules import UpdateArgs, UpdateRule, step_scalars
from shoestring.planner.plan import Plan

ParamGroup = Sequence[ManagedParam]


@dataclass(frozen=True)
class StepContext:
    number: int
    lr: float
    loss_scale: float
    noise_seed: int
    trained_groups: int
    local_update: bool  # each replica follows its own gradient
    idle: bool  # and this one has no rows


class OptimizerStep:
    """Serves one step. Hand it each unit when its gradient is whole, then call `finish`."""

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
        self._rule, self._plan, self._comm, self._kernels, self._window = rule, plan, comm, kernels, window
        self._exchange, self._step = exchange if step.local_update else None, step
        limit = rule.clip / math.sqrt(max(1, step.trained_groups)) if rule.clip_by == "block" else rule.clip
        self._numbers = step_scalars(step.lr, limit, step.loss_scale, step.idle, torch.device(plan.device))
        self.defers = rule.clip_by == "model" or not plan.layerwise or len(comm.pp) > 1
        self._waiting: list[tuple[ParamGroup, UpdateKernels, Tensor]] = []
        self._squares = [self._numbers.new_zeros(())]  # of each unit's gradient norm, with the loss scale in it
        self._clipped_by = self._squares.copy()

    def on_grads_ready(self, everything: ParamGroup) -> None:
        dp, unit = self._comm.dp, [weight for weight in everything if weight.trains]
        for weight in unit if len(dp) > 1 else ():  # every replica must take part, with zeros if need be
            if not self._step.local_update:
                weight.reduce_grad(dp, torch.bfloat16 if self._plan.compute == "bf16" else torch.float32)
            elif weight.gradient is None:
                weight.summed_gradient()
        if not (unit := [weight for weight in unit if weight.gradient is not None]):
            return
        kernels = self._kernels.for_group(len(unit) == len(everything) and not self._exchange)
        squared = kernels.squared_norm([weight.gradient for weight in unit if weight.gradient is not None])
        if self._plan.sharded:
            dp.all_reduce(squared)
        self._squares.append(squared)
        if not self.defers:
            self._apply(unit, kernels, squared)
            return
        self._waiting.append((unit, kernels, squared))
        if self._plan.offloads_gradients:
            self._window.track(weight.offload_gradient() for weight in unit)

    def finish(self) -> tuple[Tensor, Tensor]:
        """This worker's part of the squared gradient norm before clipping, and the units that it skipped."""
        own = torch.stack(self._squares).sum()
        whole = self._comm.pp.all_reduce(own.clone()) if self._rule.clip_by == "model" else None
        while self._waiting:
            unit, kernels, squared = self._waiting.pop()
            following = self._waiting[-1][0] if self._waiting else ()
            self._window.advance(
                *([item for weight in each for item in weight.for_update()] for each in (unit, following))
            )
            self._apply(unit, kernels, squared if whole is None else whole)
        return own / self._step.loss_scale**2, (~torch.stack(self._clipped_by).isfinite()).float().sum()

    @record_function("update")
    def _apply(self, unit: ParamGroup, kernels: UpdateKernels, squared: Tensor) -> None:
        self._clipped_by.append(squared)
        rows = kernels.coefficients(self._rule, self._numbers, squared, [weight.updates for weight in unit])
        kernels.update(self._rule, rows, map(self._operands, unit))
        for weight in unit:
            weight.finish_update()
        if self._exchange:
            self._exchange.send(self._step.number, {weight.name: weight.stored.tensor for weight in unit})

    def _operands(self, weight: ManagedParam) -> UpdateArgs:
        for parked in weight.for_update():
            parked.wait()
        assert weight.gradient is not None
        return UpdateArgs(
            weight.stored.tensor,
            weight.gradient,
            {name: parked.tensor for name, parked in weight.state.items()},
            self._rule.weight_decay if weight.decays else 0.0,
            weight.noise(self._step.noise_seed) if self._plan.precision == "compact" else None,
            self._exchange.take_pending_delta(weight.name, weight.stored.tensor) if self._exchange else None,
        )
