"""The hot functions, compiled or plain as the plan says, and the autocast that they run under."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from shoestring.compat import any_length, prepare_compiler
from shoestring.modeling.layered import run_block
from shoestring.optim import quantize
from shoestring.optim.rules import UpdateArgs, UpdateRule, coefficients, squared_norm, squared_norm_in_slices, update
from shoestring.planner.plan import DTYPES, Plan


@dataclass(frozen=True)
class UpdateKernels:
    """The three steps of one parameter group's update. `optim.rules` defines each of them."""

    squared_norm: Callable[[Sequence[Tensor]], Tensor]
    coefficients: Callable[[UpdateRule, Tensor, Tensor, Sequence[Tensor]], Tensor]
    update: Callable[[UpdateRule, Tensor, Iterable[UpdateArgs]], None]


class Kernels:
    """Holds one engine's versions of a block's forward and of the update."""

    def __init__(self, plan: Plan) -> None:
        self._backend = plan.backend

        self.block: Callable[..., Tensor] = run_block
        if plan.compiles_blocks:
            # With torch's own random numbers, dropout draws the same masks whether it is compiled or not.
            self.block = compile_static(run_block, options={"fallback_random": True})

        self._compiled_update = compile_static(update) if plan.compiles_update else None
        norm = squared_norm if self._backend.widens_in_kernel else squared_norm_in_slices
        self._per_tensor = UpdateKernels(norm, coefficients, self._update_each_tensor)
        self._fused = _fused_kernels() if plan.fuses_group_update else None

    def for_group(self, trains_whole: bool) -> UpdateKernels:
        """Returns kernels that take the parameter group as one graph, if the plan asks for that.

        On a small model, a call for each tensor would leave a GPU waiting for Python. A partly frozen group still
        goes tensor by tensor, since each pattern of frozen weights would be one more graph to compile.
        """
        if self._fused and trains_whole:
            return self._fused
        return self._per_tensor

    def _update_each_tensor(self, rule: UpdateRule, group_coefficients: Tensor, group: Iterable[UpdateArgs]) -> None:
        for row, args in zip(group_coefficients, group, strict=True):
            if self._compiled_update and _has_usual_layout(args):
                for piece in _slices(args, self._backend.compiled_update_slice_values):
                    # Views are passed as tensors of their own, so that one graph serves every slice of every weight.
                    self._compiled_update(rule, row.clone(), piece.map_tables(lambda table: any_length(table.data)))
            else:
                for piece in _slices(args, self._backend.update_slice_values):
                    update(rule, row, piece)


def autocast(plan: Plan) -> torch.autocast:
    """The cache of cast weights is off, since it would keep copies of weights that have been offloaded or updated."""
    dtype = DTYPES[plan.compute] if plan.autocasts else None
    return torch.autocast(plan.device, dtype, enabled=plan.autocasts, cache_enabled=False)


def compile_static(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Compiles for fixed shapes, except along dimensions that the caller marks with `any_length`."""
    prepare_compiler()
    return torch.compile(function, dynamic=False, **options)


def _fused_kernels() -> UpdateKernels:
    compiled = compile_static(_update_together)

    def update_group(rule: UpdateRule, group_coefficients: Tensor, group: Iterable[UpdateArgs]) -> None:
        compiled(rule, group_coefficients, list(group))

    return UpdateKernels(compile_static(squared_norm), compile_static(coefficients), update_group)


def _update_together(rule: UpdateRule, group_coefficients: Tensor, group: Sequence[UpdateArgs]) -> None:
    for index, args in enumerate(group):
        update(rule, group_coefficients[index], args)


def _has_usual_layout(args: UpdateArgs) -> bool:
    """Matrices with full-sized quantization groups all share one graph. The others are too small to be worth one."""
    num_groups, group_size = args.param.shape
    return args.grad.ndim > 1 and group_size == quantize.GROUP and num_groups > 1


def _slices(args: UpdateArgs, max_values: float) -> Iterator[UpdateArgs]:
    """Cuts a weight's update into even slices, so that its temporaries stay small, and on a CPU stay in cache."""
    num_groups = len(args.param)
    num_slices = max(1, math.ceil(args.param.numel() / max_values))
    num_slices = min(num_slices, num_groups)
    for index in range(num_slices):
        start = num_groups * index // num_slices
        stop = num_groups * (index + 1) // num_slices
        yield args.map_tables(itemgetter(slice(start, stop)))
