"""Changing a plan: for a resume, and when it has failed on the real machine."""

import re
from dataclasses import replace
from typing import Any

import torch

from shoestring.config.sections import Placement
from shoestring.errors import ShoestringError
from shoestring.internals import is_compiler_failure
from shoestring.planning.forecast import Forecast
from shoestring.planning.kernel_choice import kernel_options
from shoestring.planning.plan import Plan
from shoestring.planning.planner import make_plan
from shoestring.terminal import note

_SHRINK_AFTER_OVERFLOW = 0.88


def like_before(forecast: Forecast, saved_plan: dict[str, Any], saved_placement: Placement) -> Forecast:
    """Keeps the saved plan while it fits and its kernels run here.

    Failing that, it keeps the size of the micro-batch, which dropout follows.
    """
    plan = replace(Plan(**saved_plan), stage_starts=tuple(saved_plan["stage_starts"]))
    fresh = forecast.plan
    if any(getattr(plan, name) != getattr(fresh, name) for name in ("device", "replicas", "sharded", "stage_starts")):
        return forecast
    placement, budgets = forecast.placement, {"gpu_memory", "host_memory"}
    same_wishes = placement.model_dump(exclude=budgets) == saved_placement.model_dump(exclude=budgets)
    can_run = plan in kernel_options(forecast.work, plan, forecast.hardware)
    if same_wishes and can_run and replace(forecast, plan=plan).fits:
        return replace(forecast, plan=plan)
    same_rows = placement.model_copy(update={"micro_batch": placement.micro_batch or plan.micro_rows})
    similar = replace(forecast, plan=make_plan(forecast.work, forecast.hardware, same_rows, plan.asked_compute))
    return similar if similar.fits else forecast


def remedy_for(error: BaseException) -> str | None:
    # cuBLAS and Triton take memory outside torch's allocator, and fail with types of their own.
    if isinstance(error, torch.OutOfMemoryError) or re.search("out of memory|ALLOC_FAILED", str(error)):
        return "smaller"
    if is_compiler_failure(error):
        note(f"Compiling failed: {str(error).strip().splitlines()[0]}")
        return "uncompiled"
    return None


def applied(remedy: str | None, forecast: Forecast) -> Forecast:
    match remedy:
        case "smaller":
            note("The GPU ran out of memory, so the plan is now smaller.")
            return smaller(forecast)
        case "uncompiled":
            if not forecast.plan.uses_compiler:
                raise ShoestringError("The model compiles a part of itself, and that failed. Install a C compiler.")
            note("The run goes on without compiling.")
            placement = forecast.placement.model_copy(update={"compile": "off"})
            plan = make_plan(forecast.work, forecast.hardware, placement, forecast.plan.asked_compute)
            forecast = replace(forecast, placement=placement, plan=plan)
            forecast.refuse_unless_it_fits()
    return forecast


def smaller(forecast: Forecast) -> Forecast:
    planned_bytes = forecast.memory.gpu_bytes
    tighter = replace(forecast.hardware, gpu_budget_bytes=int(planned_bytes * _SHRINK_AFTER_OVERFLOW))
    reduced = replace(forecast, plan=make_plan(forecast.work, tighter, forecast.placement, forecast.plan.asked_compute))
    if not reduced.fits or reduced.memory.gpu_bytes >= planned_bytes:
        raise ShoestringError(
            "The GPU ran out of memory, and no smaller plan fits. Free some, or lower --seq-len or --batch-tokens."
        )
    return reduced
