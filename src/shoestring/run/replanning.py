"""Changing a plan: for a resume, and when it has failed on the real machine."""

import re
from dataclasses import replace
from typing import Any

import torch

from shoestring.config.sections import MemoryConfig
from shoestring.errors import ShoestringError
from shoestring.internals import is_compiler_failure
from shoestring.planning.forecast import PlanEstimate
from shoestring.planning.kernel_choice import kernel_options
from shoestring.planning.plan import Plan
from shoestring.planning.planner import make_plan
from shoestring.terminal import note

_SHRINK_AFTER_OVERFLOW = 0.88


def reuse_saved_plan(estimate: PlanEstimate, saved_plan: dict[str, Any], saved_placement: MemoryConfig) -> PlanEstimate:
    """Keeps the saved plan while it fits and its kernels run here.

    Failing that, it keeps the size of the micro-batch, which dropout follows.
    """
    plan = Plan.from_saved(saved_plan)
    fresh = estimate.plan
    if any(getattr(plan, name) != getattr(fresh, name) for name in ("device", "replicas", "sharded", "stage_starts")):
        return estimate
    placement, budgets = estimate.placement, {"gpu_memory", "host_memory"}
    same_wishes = placement.model_dump(exclude=budgets) == saved_placement.model_dump(exclude=budgets)
    can_run = plan in kernel_options(estimate.profile, plan, estimate.hardware)
    if same_wishes and can_run and replace(estimate, plan=plan).fits:
        return replace(estimate, plan=plan)
    same_rows = placement.model_copy(update={"micro_batch": placement.micro_batch or plan.micro_rows})
    similar = replace(estimate, plan=make_plan(estimate.profile, estimate.hardware, same_rows, plan.asked_compute))
    return similar if similar.fits else estimate


def remedy_for(error: BaseException) -> str | None:
    # cuBLAS and Triton take memory outside torch's allocator, and fail with types of their own.
    if isinstance(error, torch.OutOfMemoryError) or re.search("out of memory|ALLOC_FAILED", str(error)):
        return "smaller"
    if is_compiler_failure(error):
        note(f"Compiling failed: {str(error).strip().splitlines()[0]}")
        return "uncompiled"
    return None


def replan(remedy: str | None, estimate: PlanEstimate) -> PlanEstimate:
    match remedy:
        case "smaller":
            note("The GPU ran out of memory, so the plan is now smaller.")
            return smaller(estimate)
        case "uncompiled":
            if not estimate.plan.uses_compiler:
                raise ShoestringError("The model compiles a part of itself, and that failed. Install a C compiler.")
            note("The run goes on without compiling.")
            placement = estimate.placement.model_copy(update={"compile": "off"})
            plan = make_plan(estimate.profile, estimate.hardware, placement, estimate.plan.asked_compute)
            estimate = replace(estimate, placement=placement, plan=plan)
            estimate.check_fits()
    return estimate


def smaller(estimate: PlanEstimate) -> PlanEstimate:
    planned_bytes = estimate.memory.gpu_bytes
    tighter = replace(estimate.hardware, gpu_budget_bytes=int(planned_bytes * _SHRINK_AFTER_OVERFLOW))
    reduced = replace(
        estimate, plan=make_plan(estimate.profile, tighter, estimate.placement, estimate.plan.asked_compute)
    )
    if not reduced.fits or reduced.memory.gpu_bytes >= planned_bytes:
        raise ShoestringError(
            "The GPU ran out of memory, and no smaller plan fits. Free some, or lower --seq-len or --batch-tokens."
        )
    return reduced
