"""Clipping units and applying the update rule to them, on the device and with no wait on the host."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.profiler import record_function

from shoestring.engine.kernels import Kernels
from shoestring.engine.parking import Window
from shoestring.engine.weight import Weight
from shoestring.optim.rule import Rule, coefficients
from shoestring.parallel.crew import Crew
from shoestring.parallel.exchange import Exchange
from shoestring.planning.plan import Plan

Unit = Sequence[Weight]


@dataclass(frozen=True)
class Step:
    number: int
    lr: float
    loss_scale: float
    noise_seed: int
    trained_units: int
    apart: bool  # each replica follows its own gradient
    idle: bool  # and this one has no rows


class Updater:
    """Serves one step. Hand it each unit when its gradient is whole, then call `finish`."""

    def __init__(
        self,
        rule: Rule,
        plan: Plan,
        crew: Crew,
        kernels: Kernels,
        window: Window,
        exchange: Exchange | None,
        step: Step,
    ) -> None:
        self._rule, self._plan, self._crew, self._kernels, self._window = rule, plan, crew, kernels, window
        self._exchange, self._step = exchange if step.apart else None, step
        self._limit = rule.clip / math.sqrt(max(1, step.trained_units)) if rule.clip_by == "block" else rule.clip
        self.defers = rule.clip_by == "model" or not plan.splits or len(crew.forward) > 1
        self._waiting: list[tuple[Unit, Tensor]] = []
        self._squared_norm, self._skipped = torch.zeros(2, device=plan.device)

    def take(self, unit: Unit) -> None:
        peers = self._crew.peers
        for weight in unit if len(peers) > 1 else ():  # every replica must take part, with zeros if need be
            if not self._step.apart:
                weight.add_up_gradient(peers, torch.bfloat16 if self._plan.compute == "bf16" else torch.float32)
            elif weight.gradient is None:
                weight.summed_gradient()
        if not (unit := [weight for weight in unit if weight.gradient is not None]):
            return
        squared = _squared_norm(unit) / self._step.loss_scale**2
        if self._plan.sharded:
            peers.sum(squared)
        self._squared_norm = self._squared_norm + squared
        if not self.defers:
            self._apply(unit, squared.sqrt())
            return
        self._waiting.append((unit, squared))
        if self._plan.parks_gradients:
            self._window.adopt(weight.park_gradient() for weight in unit)

    def finish(self) -> tuple[Tensor, Tensor]:
        """This worker's part of the squared gradient norm before clipping, and the units that it skipped."""
        whole = self._crew.forward.sum(self._squared_norm.clone()) if self._rule.clip_by == "model" else None
        while self._waiting:
            unit, squared = self._waiting.pop()
            following = self._waiting[-1][0] if self._waiting else ()
            self._window.advance(
                *([item for weight in each for item in weight.for_update()] for each in (unit, following))
            )
            self._apply(unit, (squared if whole is None else whole).sqrt())
        return self._squared_norm, self._skipped

    @record_function("update")
    def _apply(self, unit: Unit, norm: Tensor) -> None:
        step, exchange = self._step, self._exchange
        self._skipped = self._skipped + ~norm.isfinite()
        applies = norm.isfinite() & (not step.idle)
        clipped = (self._limit / (norm + 1e-6)).clamp_max(1) if self._limit else torch.ones_like(norm)
        updates = torch.stack([weight.updates.add_(applies) for weight in unit])
        rows = coefficients(self._rule, step.lr, clipped / step.loss_scale, applies, updates)
        for weight, scalars in zip(unit, rows, strict=True):
            for parked in weight.for_update():
                parked.wait()
            stored = weight.stored.tensor
            assert weight.gradient is not None
            self._kernels.update(
                self._rule,
                self._rule.weight_decay if weight.decays else 0.0,
                scalars,
                stored,
                weight.gradient.view_as(stored),
                {name: parked.tensor for name, parked in weight.state.items()},
                weight.noise(step.noise_seed) if self._plan.precision == "compact" else None,
                exchange.take_shift(weight.name, stored) if exchange else None,
                is_matrix=len(weight.shape) > 1,
            )
            weight.finish_update()
        if exchange:
            exchange.send(step.number, {weight.name: weight.stored.tensor for weight in unit})


def _squared_norm(unit: Unit) -> Tensor:
    # Row by row first: one long sum in fp32 loses digits on a CPU.
    gradients = [weight.gradient for weight in unit if weight.gradient is not None]
    rows = [torch.linalg.vector_norm(gradient, dim=-1, dtype=torch.float32).view(-1) for gradient in gradients]
    return torch.cat(rows).square().sum()
