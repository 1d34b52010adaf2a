"""The one update: AdamW or SGD, on weights and moments in either precision."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

import torch
from torch import Tensor

from shoestring.config.settings import OptimizerConfig, Precision
from shoestring.optim import quantize

CPU_SLICE_VALUES = 250_000  # in fp32 just under a MiB, which stays in the cache and in the heap
# A checkpoint names each tensor of optimizer state after its weight, with one of these suffixes: `lm_head.weight.mean`.
SAVED_SUFFIXES = {
    "exp_avg": "mean",
    "exp_avg_sq": "square",
    "exp_avg_absmax": "mean_top",
    "exp_avg_sq_absmax": "square_top",
    "step": "updates",
}
_MOMENT_FORMATS = {
    "exp_avg": (torch.int8, quantize.quantize_exp_avg, quantize.dequantize_exp_avg),
    "exp_avg_sq": (torch.uint8, quantize.quantize_exp_avg_sq, quantize.dequantize_exp_avg_sq),
}


@dataclass(frozen=True)
class UpdateRule:
    optimizer: Literal["adamw", "sgd"]
    beta1: float  # SGD's momentum
    beta2: float
    eps: float
    nesterov: bool
    weight_decay: float
    clip: float
    clip_by: Literal["block", "model"]

    @classmethod
    def of(cls, learning: OptimizerConfig) -> Self:
        return cls(
            learning.optimizer,
            learning.beta1 if learning.optimizer == "adamw" else learning.momentum,
            learning.beta2,
            learning.eps,
            learning.nesterov,
            learning.weight_decay,
            learning.clip,
            learning.clip_by if learning.clip else "block",  # with nothing to clip, no unit need wait for the others
        )

    @property
    def moments(self) -> tuple[str, ...]:
        return ("exp_avg", "exp_avg_sq") if self.optimizer == "adamw" else ("exp_avg",) if self.beta1 else ()


def state_shapes(
    rule: UpdateRule, shape: Sequence[int], precision: Precision
) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    """The optimizer's tensors for one weight. All start at zero."""
    if precision == "exact" or not quantize.has_byte_moments(shape):
        return dict.fromkeys(rule.moments, (tuple(shape), torch.float32))
    scales = (*shape[:-1], shape[-1] // quantize.group_size(shape))
    codes = {name: (tuple(shape), _MOMENT_FORMATS[name][0]) for name in rule.moments}
    return codes | {f"{name}_absmax": (scales, torch.float32) for name in rule.moments}


def state_bytes(rule: UpdateRule, shape: Sequence[int], precision: Precision) -> int:
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in state_shapes(rule, shape, precision).values())


def squared_norm(gradients: Sequence[Tensor]) -> Tensor:
    # Row by row first: one long sum in fp32 loses digits on a CPU.
    return torch.cat([_row_norms(gradient) for gradient in gradients]).square().sum()


def _row_norms(gradient: Tensor) -> Tensor:
    if gradient.is_cuda or gradient.ndim < 2 or gradient.dtype == torch.float32:
        return torch.linalg.vector_norm(gradient, dim=-1, dtype=torch.float32).view(-1)
    # A CPU widens in a copy, so it takes slices. Results of their own would pin each freed copy's place in the heap.
    rows, span = gradient.flatten(0, -2), max(1, CPU_SLICE_VALUES // gradient.shape[-1])
    norms = torch.empty(len(rows), dtype=torch.float32)
    for piece, out in zip(rows.split(span), norms.split(span), strict=True):
        torch.linalg.vector_norm(piece, dim=-1, dtype=torch.float32, out=out)
    return norms


def step_scalars(lr: float, max_norm: float, loss_scale: float, idle: bool, device: torch.device) -> Tensor:
    """As a tensor, because a compiled function would be compiled again for each new value of a float."""
    return torch.tensor([lr, max_norm or math.inf, loss_scale, idle], device=device)


def coefficients(rule: UpdateRule, numbers: Tensor, squared: Tensor, counters: Sequence[Tensor]) -> Tensor:
    """A row of scalars for each weight of a unit, which is clipped by the `squared` norm. Counts the update.

    Where the gradient is not finite they make the update the identity, so that the host never waits to be told.
    """
    lr, limit, loss_scale, idle = numbers.unbind()
    applies = squared.isfinite() & (idle == 0)
    live, clipped = applies.float(), (limit / (squared.sqrt() / loss_scale + 1e-6)).clamp_max(1)
    updates = torch.stack([counter.add_(live) for counter in counters]).clamp_min(1)
    corrections = [-torch.expm1(updates * (math.log(beta) if beta else -math.inf)) for beta in (rule.beta1, rule.beta2)]
    scalars = (live, (clipped / loss_scale).where(applies, 0.0), live * lr, *corrections)
    return torch.stack(torch.broadcast_tensors(*scalars), dim=1)


class UpdateArgs(NamedTuple):
    """One weight's part in an update. Tensors are tables of (groups, values); the gradient may have any shape."""

    weight: Tensor
    gradient: Tensor
    state: dict[str, Tensor]
    decay: float = 0.0
    noise: tuple[Tensor, Tensor] | None = None  # for the compact precision
    shift: Tensor | None = None  # from other replicas; it shares the update's one rounding

    def each_table(self, change: Callable[[Tensor], Tensor]) -> "UpdateArgs":
        return UpdateArgs(
            change(self.weight),
            change(self.gradient.view_as(self.weight)),
            {name: change(table) for name, table in self.state.items()},
            self.decay,
            self.noise and (change(self.noise[0]), self.noise[1]),
            None if self.shift is None else change(self.shift),
        )


def update(rule: UpdateRule, scalars: Tensor, operands: UpdateArgs) -> None:
    """Changes the weight and its state in place."""
    weight, gradient, state, decay, noise, shift = operands
    live, gradient_scale, lr, mean_correction, square_correction = scalars.unbind()
    bits = None if noise is None else noise[0] ^ noise[1]
    value = weight.float() if shift is None else weight + shift
    gradient = gradient.view_as(weight).float().nan_to_num(0.0, 0.0, 0.0) * gradient_scale
    moments = {name: _read(state, name) for name in rule.moments}
    match rule.optimizer:
        case "adamw":
            moments["exp_avg"] = moments["exp_avg"].lerp(gradient, live * (1 - rule.beta1))
            moments["exp_avg_sq"] = moments["exp_avg_sq"].lerp(gradient.square(), live * (1 - rule.beta2))
            change = moments["exp_avg"] / ((moments["exp_avg_sq"] / square_correction).sqrt() + rule.eps)
            value = (value * (1 - lr * decay) if decay else value) - change * (lr / mean_correction)
        case "sgd":
            change = gradient + value * (live * decay) if decay else gradient
            if rule.beta1:
                moments["exp_avg"] = moments["exp_avg"] * (1 - live * (1 - rule.beta1)) + change
                change = change + moments["exp_avg"] * rule.beta1 if rule.nesterov else moments["exp_avg"]
            value = value - change * lr
    weight.copy_(
        quantize.stochastic_round_bf16(value, bits) if bits is not None and weight.dtype == torch.bfloat16 else value
    )
    for name, moment in moments.items():
        if bits is not None and f"{name}_absmax" in state:
            moment, top = _MOMENT_FORMATS[name][1](moment, bits)
            state[f"{name}_absmax"].copy_(top)
        state[name].copy_(moment)


def _read(state: dict[str, Tensor], name: str) -> Tensor:
    top = state.get(f"{name}_absmax")
    return state[name] if top is None else _MOMENT_FORMATS[name][2](state[name], top)
