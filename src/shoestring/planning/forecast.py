"""A plan with its costs, in words and figures."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

from shoestring.config.sections import MemoryConfig
from shoestring.errors import UserError
from shoestring.planning.cost import MemoryEstimate, memory, reusable_bytes
from shoestring.planning.hardware import Hardware
from shoestring.planning.plan import Plan
from shoestring.planning.planner import fits, shortfall_bytes
from shoestring.planning.remedies import suggestions
from shoestring.planning.speed import measured_speed
from shoestring.planning.timing import step_seconds
from shoestring.planning.workload import ModelProfile
from shoestring.terminal import duration, size


@dataclass(frozen=True)
class PlanEstimate:
    profile: ModelProfile
    hardware: Hardware
    placement: MemoryConfig
    plan: Plan
    # `train` checks for these itself. `plan` adds them here, so that the two give the same answer.
    shortages: tuple[str, ...] = ()  # of GPUs, or of disk for the run folder, each as a message
    run_folder_bytes: int = 0

    @property
    def fits(self) -> bool:
        return not self.shortages and fits(self.profile, self.plan, self.hardware)

    @property
    def memory(self) -> MemoryEstimate:
        return memory(self.profile, self.plan)

    @property
    def reusable_bytes(self) -> int:
        return reusable_bytes(self.profile, self.plan, self.hardware.host_budget_bytes)

    @cached_property
    def step_seconds(self) -> float:
        return step_seconds(self.profile, self.plan, measured_speed(self.hardware, self.plan.compute))

    def as_json(self) -> dict[str, Any]:
        return {
            "fits": self.fits,
            "gpu_bytes": self.memory.gpu_bytes,
            "host_bytes": self.memory.host_bytes,
            "disk_bytes": self.memory.disk_bytes,
            "checkpoint_bytes": self.profile.checkpoint_bytes,
            "run_folder_bytes": self.run_folder_bytes,
            "parameters": self.profile.parameters,
            "batch_tokens": self.profile.rows * self.profile.seq_len,
            "steps": self.profile.steps,
            "step_seconds": self.step_seconds,
            "refusal": None if self.fits else self.refusal(),
            **self.plan.as_saved(),
        }

    def lines(self) -> list[str]:
        profile, plan, hardware = self.profile, self.plan, self.hardware
        millions = profile.parameters / 1e6
        parameters = f"{millions / 1000:.2f}B" if round(millions) >= 1000 else f"{millions:.3g}M"
        assumed = "" if hardware.present else ", if it is as fast as a current 24 GB card"
        assumed += ", plus any wait for the network" * (
            profile.parallel_dims.replicas * profile.parallel_dims.stages > 1
        )
        rows = {
            "Model": f"{profile.family}, {parameters} parameters, {profile.blocks} blocks",
            "Device": f"{hardware.name}; {plan.precision} precision, {plan.asked_compute} compute",
            "Workers": self._team(),
            "Freezes": profile.passes < 3 and f"{3 - profile.passes:.0%} of the parameters",
            "Plan": "; ".join(self._choices()),
            "GPU": self.memory.gpu and _tier(self.memory.gpu, hardware.gpu_budget_bytes),
            "RAM": _tier(self.memory.host, hardware.host_budget_bytes),
            "Disk": self.memory.disk
            and f"{_tier(self.memory.disk, hardware.disk_budget_bytes)}; in {hardware.disk_folder}",
            "Saves": f"{size(profile.checkpoint_bytes)} a checkpoint, {size(profile.weight_bytes)} for the result",
            "Time": f"{profile.steps:,} steps of {profile.rows} × {profile.seq_len:,} tokens, "
            f"about {duration(profile.steps * self.step_seconds)}{assumed}",
        }
        return [f"{label:10}{text}" for label, text in rows.items() if text]

    def check_fits(self) -> None:
        if not self.fits:
            raise UserError(self.refusal())

    def refusal(self) -> str:
        if fits(self.profile, self.plan, self.hardware):
            return " ".join(["This does not fit.", *self.shortages])
        return " ".join([self._memory_refusal(), *self.shortages])

    def _memory_refusal(self) -> str:
        gpu_bytes, host_bytes, disk_bytes = shortfall_bytes(self.profile, self.plan, self.hardware)
        lacks = [
            f"{size(needed)} of {tier}, {size(short)} more than the {size(needed - short)} allowed"
            for tier, needed, short in (
                ("GPU memory", self.memory.gpu_bytes, gpu_bytes),
                ("RAM", self.memory.host_bytes, host_bytes),
                (f"disk in {self.hardware.disk_folder}", self.memory.disk_bytes, disk_bytes),
            )
            if short
        ]
        changes = ", or ".join(suggestions(self.profile, self.hardware, self.placement, self.plan))
        advice = f"It would fit with {changes}." if changes else "It takes more memory, or a smaller model."
        return f"This does not fit: it needs {', and '.join(lacks)}. {advice}"

    def _team(self) -> str:
        parallel_dims, starts = self.profile.parallel_dims, [1, *self.plan.stage_starts[1:], self.profile.blocks + 1]
        parts = [f"{parallel_dims.replicas} replicas, {'sharded' if parallel_dims.sharded else 'each whole'}"] * (
            parallel_dims.replicas > 1
        )
        blocks = " + ".join(str(stop - start) for start, stop in pairwise(starts))
        return "; ".join(parts + [f"a pipeline of {blocks} blocks"] * (parallel_dims.stages > 1))

    def _choices(self) -> Iterator[str]:
        profile, plan = self.profile, self.plan
        if not plan.layerwise:
            yield "whole model at once, since it cannot be split into blocks"
        yield f"{plan.micro_rows} of {profile.replica_rows} rows at a time"
        if not profile.structure.supports_packing:
            yield "one example a row, since this model would let packed ones see each other"
        if plan.recomputed_blocks:
            yield f"recomputes {plan.recomputed_blocks} of {profile.blocks} blocks"
        parked = [
            what if count >= whole else f"{what} ({count / whole:.0%})"
            for what, count, whole in (
                ("block inputs", plan.offloaded_inputs, profile.blocks),
                ("optimizer state", plan.offloaded_states, len(profile.units)),
                ("gradients", plan.offloads_gradients, 1),
                ("weights", plan.offloaded_weights, len(profile.units)),
            )
            if count
        ]
        yield f"parks the {', '.join(parked)}" if parked else "parks nothing"
        compiled = [
            what
            for what, is_compiled in (
                ("the blocks", plan.compiles_blocks),
                ("attention", plan.attention == "flex" and not plan.compiles_blocks),
                ("the update", plan.compiles_update),
            )
            if is_compiled
        ]
        if compiled:
            yield f"compiles {' and '.join(compiled)}"
        elif self.placement.compile != "off" and not self.hardware.has_compiler:
            needs = "Triton, a C compiler and a card of 2018 or later" if plan.device == "cuda" else "a C++ compiler"
            yield f"compiles nothing, since that needs {needs}"


def _tier(parts: dict[str, int], budget_bytes: int) -> str:
    listing = ", ".join(f"{name} {size(count_bytes)}" for name, count_bytes in parts.items())
    return f"{size(sum(parts.values()))} of {size(budget_bytes)}: {listing}"
