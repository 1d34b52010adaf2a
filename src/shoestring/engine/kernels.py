"""The three hot functions, compiled or plain as the plan says: a block, the loss and the update."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shoestring.models.stack import run_block, summed_loss
from shoestring.optim import formats
from shoestring.optim.rule import Rule, update
from shoestring.planning.plan import UPDATE_SLICE_VALUES, Plan

_GRAPHS_PER_FUNCTION = 64  # kinds of block, masks and number formats each add one; torch's default is 8


class Kernels:
    def __init__(self, plan: Plan, label_smoothing: float) -> None:
        self._plan = plan
        self.block: Callable[..., Tensor] = run_block
        self.loss: Callable[[Tensor, Tensor], Tensor] = partial(summed_loss, label_smoothing=label_smoothing)
        self._update: Callable[..., None] = update
        if plan.compiles_blocks:
            # With torch's own random numbers, dropout draws the same masks compiled or not.
            self.block = _compiled(run_block, options={"fallback_random": True})
        if plan.compiles_update:
            loss, self._update = _compiled(summed_loss), _compiled(update)
            self.loss = lambda logits, targets: loss(_any_length(logits), _any_length(targets), label_smoothing)

    def update(
        self,
        rule: Rule,
        decay: float,
        scalars: Tensor,
        weight: Tensor,
        gradient: Tensor,
        state: dict[str, Tensor],
        noise: tuple[Tensor, Tensor] | None,
        shift: Tensor | None,
        is_matrix: bool,
    ) -> None:
        groups, group = weight.shape
        fused = self._plan.compiles_update and is_matrix and group == formats.GROUP and groups > 1
        # Uncompiled, each operation makes a temporary: in slices they stay small, and on a CPU in its cache.
        span = groups if fused else max(1, UPDATE_SLICE_VALUES[self._plan.device] // group)

        def piece(tensor: Tensor, start: int) -> Tensor:
            return _any_length(tensor.data) if fused else tensor[start : start + span]

        for start in range(0, groups, span):
            (self._update if fused else update)(
                rule,
                decay,
                scalars.clone() if fused else scalars,
                piece(weight, start),
                piece(gradient, start),
                {name: piece(tensor, start) for name, tensor in state.items()},
                noise and (piece(noise[0], start), noise[1]),
                None if shift is None else piece(shift, start),
            )


def _compiled(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, _GRAPHS_PER_FUNCTION)
    # transformers' wrapper around attention sets a context variable. Without this, torch would refuse it inside a
    # checkpoint, and run the whole block uncompiled in silence.
    if hasattr(torch._dynamo.config, "skip_fwd_side_effects_in_bwd_under_checkpoint"):
        torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
    return torch.compile(function, dynamic=False, **options)


def _any_length(tensor: Tensor) -> Tensor:
    """One graph then serves every size."""
    torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return tensor
