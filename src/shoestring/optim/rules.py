"""The optimizer's arithmetic: gradient clipping and the AdamW or SGD update, with fp32 or 8-bit state.

These are pure functions of tensors, so they can be compiled, and can run on any shard or slice of a weight. None of
them makes the host wait for the device. A step whose gradient is not finite is skipped by coefficients that make the
update change nothing, instead of by a branch.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

import torch
from torch import Tensor

from shoestring.config.settings import OptimizerConfig, Precision
from shoestring.optim import quantize

# In fp32 this is just under a MiB, which stays in a CPU's cache and in malloc's heap.
CPU_SLICE_VALUES = 250_000

# A checkpoint names each tensor of optimizer state after its weight, with one of these suffixes: `lm_head.weight.mean`.
SAVED_SUFFIXES = {
    "exp_avg": "mean",
    "exp_avg_sq": "square",
    "exp_avg_absmax": "mean_top",
    "exp_avg_sq_absmax": "square_top",
    "step": "updates",
}

_CODE_DTYPES = {"exp_avg": torch.int8, "exp_avg_sq": torch.uint8}
_QUANTIZE = {"exp_avg": quantize.quantize_exp_avg, "exp_avg_sq": quantize.quantize_exp_avg_sq}
_DEQUANTIZE = {"exp_avg": quantize.dequantize_exp_avg, "exp_avg_sq": quantize.dequantize_exp_avg_sq}
_CLIP_EPS = 1e-6  # `torch.nn.utils.clip_grad_norm_` adds the same to the norm.


@dataclass(frozen=True)
class UpdateRule:
    """The optimizer's settings that stay the same for a whole run."""

    optimizer: Literal["adamw", "sgd"]
    beta1: float  # For SGD this is the momentum, and `exp_avg` is the momentum buffer.
    beta2: float
    eps: float
    nesterov: bool
    weight_decay: float
    clip: float  # This is the largest gradient norm. Zero turns clipping off.
    clip_by: Literal["block", "model"]

    @classmethod
    def of(cls, config: OptimizerConfig) -> Self:
        return cls(
            optimizer=config.optimizer,
            beta1=config.beta1 if config.optimizer == "adamw" else config.momentum,
            beta2=config.beta2,
            eps=config.eps,
            nesterov=config.nesterov,
            weight_decay=config.weight_decay,
            clip=config.clip,
            # With no clipping, no parameter group needs to wait for the norm of the others.
            clip_by=config.clip_by if config.clip else "block",
        )

    @property
    def moments(self) -> tuple[str, ...]:
        """The names of the running averages that the rule keeps for each weight."""
        if self.optimizer == "adamw":
            return ("exp_avg", "exp_avg_sq")
        return ("exp_avg",) if self.beta1 else ()


class UpdateArgs(NamedTuple):
    """One weight's tensors in an update.

    Each is a table, (groups, group_size), with a row for each quantization group, so that any run of rows can be
    updated alone. The exceptions are the scales in `state`, which are (groups, 1), and `grad`, which has any shape.
    """

    param: Tensor
    grad: Tensor
    state: dict[str, Tensor]
    weight_decay: float = 0.0
    noise: tuple[Tensor, Tensor] | None = None  # This comes from `quantize.draw_noise`, for stochastic rounding.
    pending_delta: Tensor | None = None  # Other replicas' changes are added here, to share the update's one rounding.

    def map_tables(self, function: Callable[[Tensor], Tensor]) -> "UpdateArgs":
        """Applies the function to every tensor that has a row for each group."""
        noise = None
        if self.noise is not None:
            group_bits, position_bits = self.noise
            noise = (function(group_bits), position_bits)
        return UpdateArgs(
            param=function(self.param),
            grad=function(self.grad.view_as(self.param)),
            state={name: function(table) for name, table in self.state.items()},
            weight_decay=self.weight_decay,
            noise=noise,
            pending_delta=None if self.pending_delta is None else function(self.pending_delta),
        )


def state_shapes(
    rule: UpdateRule, shape: Sequence[int], precision: Precision
) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    """Returns the shape and dtype of each tensor of one weight's optimizer state. They all start at zero."""
    if precision == "exact" or not quantize.has_byte_moments(shape):
        return dict.fromkeys(rule.moments, (tuple(shape), torch.float32))
    absmax_shape = (*shape[:-1], shape[-1] // quantize.group_size(shape))
    codes = {name: (tuple(shape), _CODE_DTYPES[name]) for name in rule.moments}
    scales = {f"{name}_absmax": (absmax_shape, torch.float32) for name in rule.moments}
    return codes | scales


def state_bytes(rule: UpdateRule, shape: Sequence[int], precision: Precision) -> int:
    tensors = state_shapes(rule, shape, precision).values()
    return sum(math.prod(tensor_shape) * dtype.itemsize for tensor_shape, dtype in tensors)


def squared_norm(grads: Sequence[Tensor]) -> Tensor:
    """Returns the sum of all the gradients' squares, as an fp32 scalar."""
    return torch.cat([_row_norms(grad) for grad in grads]).square().sum()


def squared_norm_in_slices(grads: Sequence[Tensor]) -> Tensor:
    """Returns the same on a device that would otherwise make an fp32 copy of each whole gradient."""
    return torch.cat([_row_norms_in_slices(grad) for grad in grads]).square().sum()


def step_scalars(lr: float, max_norm: float, loss_scale: float, idle: bool, device: torch.device) -> Tensor:
    """Packs the numbers that change from step to step, (4,). As floats, each new value would compile a new graph.

    A `max_norm` of zero turns clipping off. An idle replica has no rows in this step, and so makes no update.
    """
    return torch.tensor([lr, max_norm or math.inf, loss_scale, idle], device=device)


def coefficients(rule: UpdateRule, scalars: Tensor, squared_grad_norm: Tensor, steps: Sequence[Tensor]) -> Tensor:
    """Returns the five numbers that `update` needs for each weight of a parameter group, (weights, 5).

    `scalars` comes from `step_scalars`. The norm is of the gradients as they are, with the loss scale still in them.
    `steps` are the weights' own counts of updates, which this advances. They differ if weights have been frozen.
    """
    lr, max_norm, loss_scale, idle = scalars.unbind()
    grad_is_finite = squared_grad_norm.isfinite()
    should_apply = grad_is_finite & (idle == 0)
    gate = should_apply.float()  # This is 1 for an update and 0 for a skipped one.

    grad_norm = squared_grad_norm.sqrt() / loss_scale
    clip_factor = (max_norm / (grad_norm + _CLIP_EPS)).clamp_max(1)
    grad_scale = torch.where(should_apply, clip_factor / loss_scale, 0.0)

    step = torch.stack([count.add_(gate) for count in steps]).clamp_min(1)
    columns = (gate, grad_scale, gate * lr, _bias_correction(rule.beta1, step), _bias_correction(rule.beta2, step))
    return torch.stack(torch.broadcast_tensors(*columns), dim=1)


def update(rule: UpdateRule, row: Tensor, args: UpdateArgs) -> None:
    """Changes one weight and its state in place. `row` is that weight's row of `coefficients`, (5,).

    The arithmetic is in fp32, and is that of `torch.optim.AdamW` or `torch.optim.SGD`.
    """
    gate, grad_scale, lr, bias_correction1, bias_correction2 = row.unbind()
    param = args.param.float() if args.pending_delta is None else args.param + args.pending_delta
    # A skipped update has a scale of zero, which would not cancel an infinity or a NaN.
    grad = args.grad.view_as(args.param).float().nan_to_num(0.0, 0.0, 0.0) * grad_scale
    moments = {name: _load_moment(args.state, name) for name in rule.moments}

    match rule.optimizer:
        case "adamw":
            moments["exp_avg"] = moments["exp_avg"].lerp(grad, gate * (1 - rule.beta1))
            moments["exp_avg_sq"] = moments["exp_avg_sq"].lerp(grad.square(), gate * (1 - rule.beta2))
            direction = moments["exp_avg"] / ((moments["exp_avg_sq"] / bias_correction2).sqrt() + rule.eps)
            step_size = lr / bias_correction1
            if args.weight_decay:
                param = param * (1 - lr * args.weight_decay)
            param = param - direction * step_size
        case "sgd":
            direction = grad
            if args.weight_decay:
                direction = direction + param * (gate * args.weight_decay)
            if rule.beta1:
                momentum = 1 - gate * (1 - rule.beta1)  # A skipped update keeps the whole buffer.
                moments["exp_avg"] = moments["exp_avg"] * momentum + direction
                direction = direction + moments["exp_avg"] * rule.beta1 if rule.nesterov else moments["exp_avg"]
            param = param - direction * lr

    noise = None if args.noise is None else args.noise[0] ^ args.noise[1]
    if noise is not None and args.param.dtype == torch.bfloat16:
        param = quantize.stochastic_round_bf16(param, noise)
    args.param.copy_(param)
    for name, moment in moments.items():
        _store_moment(args.state, name, moment, noise)


def _bias_correction(beta: float, step: Tensor) -> Tensor:
    """Returns 1 - beta ** step, in a form that keeps its digits when beta is close to 1."""
    log_beta = math.log(beta) if beta else -math.inf
    return -torch.expm1(step * log_beta)


def _load_moment(state: dict[str, Tensor], name: str) -> Tensor:
    absmax = state.get(f"{name}_absmax")
    if absmax is None:
        return state[name]
    return _DEQUANTIZE[name](state[name], absmax)


def _store_moment(state: dict[str, Tensor], name: str, moment: Tensor, noise: Tensor | None) -> None:
    if noise is not None and f"{name}_absmax" in state:
        moment, absmax = _QUANTIZE[name](moment, noise)
        state[f"{name}_absmax"].copy_(absmax)
    state[name].copy_(moment)


def _row_norms(grad: Tensor) -> Tensor:
    """Norms are taken row by row first, because one long sum in fp32 loses digits on a CPU."""
    return torch.linalg.vector_norm(grad, dim=-1, dtype=torch.float32).view(-1)


def _row_norms_in_slices(grad: Tensor) -> Tensor:
    if grad.ndim < 2 or grad.dtype == torch.float32:
        return _row_norms(grad)
    rows = grad.flatten(0, -2)
    slice_rows = max(1, CPU_SLICE_VALUES // grad.shape[-1])
    # The slices share one result. A small result for each would stop malloc from reusing the freed copy before it.
    norms = rows.new_empty(len(rows), dtype=torch.float32)
    for piece, out in zip(rows.split(slice_rows), norms.split(slice_rows), strict=True):
        torch.linalg.vector_norm(piece, dim=-1, dtype=torch.float32, out=out)
    return norms
