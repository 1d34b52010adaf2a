"""The hot functions, compiled or plain as the plan says: a block, the loss and the update."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shoestring.compat import any_length, prepare_compiler
from shoestring.modeling.layered import run_block
from shoestring.optim import quantize
from shoestring.optim.rules import CPU_SLICE_VALUES, UpdateArgs, UpdateRule, coefficients, squared_norm, update
from shoestring.planner.plan import UPDATE_SLICE_VALUES, Plan

_COMPILED_SLICE_VALUES = {"cpu": CPU_SLICE_VALUES, "cuda": math.inf}  # a GPU's graph makes no temporaries


class Kernels:
    def __init__(self, plan: Plan, label_smoothing: float) -> None:
        self._plan = plan
        self.block: Callable[..., Tensor] = run_block
        self.loss: Callable[[Tensor, Tensor], Tensor] = partial(plain_loss, label_smoothing=label_smoothing)
        self._by_tensor = self._by_unit = UpdateKernels(squared_norm, coefficients, self._update_by_tensor)
        if plan.compiles_blocks:
            # With torch's own random numbers, dropout draws the same masks compiled or not.
            self.block = _compiled(run_block, options={"fallback_random": True})
        if plan.compiles_update:
            loss, self._update_any_size = _compiled(summed_loss), _compiled(update)
            self.loss = lambda logits, targets: loss(any_length(logits), any_length(targets), label_smoothing)
            if plan.device == "cuda":
                norm, scalars, together = _compiled(squared_norm), _compiled(coefficients), _compiled(_update_together)
                self._by_unit = UpdateKernels(norm, scalars, lambda rule, rows, unit: together(rule, rows, list(unit)))

    def for_group(self, all_of_it: bool) -> "UpdateKernels":
        """A call for each tensor would leave a GPU waiting for Python on a small model, so there a unit is one graph.

        Not a partly frozen one: each pattern would be a graph of its own.
        """
        return self._by_unit if all_of_it else self._by_tensor

    def _update_by_tensor(self, rule: UpdateRule, rows: Tensor, unit: Iterable[UpdateArgs]) -> None:
        for scalars, operands in zip(rows, unit, strict=True):
            groups, group = operands.weight.shape
            if self._plan.compiles_update and operands.gradient.ndim > 1 and group == quantize.GROUP and groups > 1:
                for piece in _slices(operands, _COMPILED_SLICE_VALUES[self._plan.device]):
                    self._update_any_size(rule, scalars.clone(), piece.each_table(lambda table: any_length(table.data)))
            else:
                for piece in _slices(operands, UPDATE_SLICE_VALUES[self._plan.device]):
                    update(rule, scalars, piece)


@dataclass(frozen=True)
class UpdateKernels:
    squared_norm: Callable[[Sequence[Tensor]], Tensor]
    coefficients: Callable[[UpdateRule, Tensor, Tensor, Sequence[Tensor]], Tensor]
    update: Callable[[UpdateRule, Tensor, Iterable[UpdateArgs]], None]


def summed_loss(logits: Tensor, targets: Tensor, label_smoothing: float) -> Tensor:
    return F.cross_entropy(logits.float(), targets, reduction="sum", label_smoothing=label_smoothing)


def plain_loss(logits: Tensor, targets: Tensor, label_smoothing: float = 0.0) -> Tensor:
    """On a CPU in slices, so that the fp32 temporaries stay in its cache and leave no large holes in its heap."""
    if logits.is_cuda:
        return summed_loss(logits, targets, label_smoothing)
    rows = max(1, CPU_SLICE_VALUES // logits.shape[1])
    slices = zip(logits.split(rows), targets.split(rows), strict=True)
    return torch.stack([summed_loss(*piece, label_smoothing) for piece in slices]).sum()


def _slices(operands: UpdateArgs, most_values: float) -> Iterator[UpdateArgs]:
    """Even ones, so that the update's temporaries stay small, and on a CPU in its cache."""
    groups = len(operands.weight)
    count = min(groups, max(1, math.ceil(operands.weight.numel() / most_values)))
    for index in range(count):
        yield operands.each_table(itemgetter(slice(groups * index // count, groups * (index + 1) // count)))


def _update_together(rule: UpdateRule, rows: Tensor, unit: Sequence[UpdateArgs]) -> None:
    for index, operands in enumerate(unit):
        update(rule, rows[index], operands)


def _compiled(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    prepare_compiler()
    return torch.compile(function, dynamic=False, **options)
