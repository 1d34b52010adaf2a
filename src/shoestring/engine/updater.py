"""Clipping units and applying the update rule to them, on the device and with no wait on the host."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.profiler import record_function

from shoestring.engine.kernels import Kernels
from shoestring.engine.parking import Window
from shoestring.engine.weight import Weight
from shoestring.optim import formats
from shoestring.optim.rule import Rule, coefficients
from shoestring.planning.plan import Plan

Unit = Sequence[Weight]


class Updater:
    """Serves one step. Hand it each unit when its gradient is whole, then call `finish`."""

    def __init__(
        self, rule: Rule, plan: Plan, kernels: Kernels, unit_count: int, lr: float, loss_scale: float, seed: int
    ) -> None:
        self._rule, self._plan, self._kernels = rule, plan, kernels
        self._lr, self._loss_scale, self._seed = lr, loss_scale, seed
        self._limit = rule.clip / math.sqrt(unit_count) if rule.clip_by == "block" else rule.clip
        self.defers = rule.clip_by == "model" or not plan.splits
        self._waiting: list[tuple[Unit, Tensor]] = []
        self._norms: list[Tensor] = []
        self._applied: list[Tensor] = []

    def take(self, unit: Unit, window: Window) -> None:
        if not (unit := [weight for weight in unit if weight.gradient is not None]):
            return
        norm = _norm(unit) / self._loss_scale
        self._norms.append(norm)
        if not self.defers:
            self._apply(unit, norm)
            return
        self._waiting.append((unit, norm))
        if self._plan.parks_gradients:
            window.adopt(weight.park_gradient() for weight in unit)

    def finish(self, window: Window) -> tuple[Tensor, Tensor]:
        """The whole gradient's norm before clipping, and the number of units that were skipped."""
        whole = torch.linalg.vector_norm(torch.stack(self._norms))
        while self._waiting:
            unit, norm = self._waiting.pop()
            following = self._waiting[-1][0] if self._waiting else ()
            window.advance(*([item for weight in each for item in weight.for_update()] for each in (unit, following)))
            self._apply(unit, whole if self._rule.clip_by == "model" else norm)
        return whole, (~torch.stack(self._applied)).sum()

    @record_function("update")
    def _apply(self, unit: Unit, norm: Tensor) -> None:
        finite = norm.isfinite()
        self._applied.append(finite)
        clipped = (self._limit / (norm + 1e-6)).clamp_max(1) if self._limit else torch.ones_like(norm)
        updates = torch.stack([weight.updates.add_(finite) for weight in unit])
        rows = coefficients(self._rule, self._lr, clipped / self._loss_scale, finite, updates)
        for weight, scalars in zip(unit, rows, strict=True):
            for parked in (weight.stored, *weight.state.values(), *filter(None, [weight.parked_gradient])):
                parked.wait()
            stored, noise = weight.stored.tensor, None
            if self._plan.precision == "compact":
                noise = formats.draw_noise(stored.shape, formats.derive_seed(self._seed, weight.name), stored.device)
            assert weight.gradient is not None
            state = {name: parked.tensor for name, parked in weight.state.items()}
            decay = self._rule.weight_decay if weight.decays else 0.0
            self._kernels.update(self._rule, decay, scalars, stored, weight.gradient, state, noise)
            weight.finish_update()


def _norm(unit: Unit) -> Tensor:
    # Row by row first: one long sum in fp32 loses digits on a CPU.
    gradients = [weight.gradient for weight in unit if weight.gradient is not None]
    rows = [torch.linalg.vector_norm(gradient, dim=-1, dtype=torch.float32).view(-1) for gradient in gradients]
    return torch.cat(rows).square().sum().sqrt()
