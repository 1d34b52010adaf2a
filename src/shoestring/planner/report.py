"""A plan with its costs, in words and figures.

What would make a run fit.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations, pairwise
from typing import Any

from shoestring.config.settings import MemoryConfig
from shoestring.errors import UserError
from shoestring.planner.hardware import Hardware, measured_speed
from shoestring.planner.memory import MemoryEstimate, memory, reusable_bytes
from shoestring.planner.plan import ParallelDims, Plan
from shoestring.planner.profile import ModelProfile
from shoestring.planner.search import fits, make_plan, shortfall_bytes
from shoestring.planner.timing import step_seconds
from shoestring.terminal import duration, size

_SHORTEST_USEFUL_ROW = 128
_DEFAULTS = {
    "offload": "auto",
    "recompute": "auto",
    "micro_batch": None,
    "precision": "compact",
    "clip_by": "block",
}


def suggestions(profile: ModelProfile, hardware: Hardware, placement: MemoryConfig, plan: Plan) -> Iterator[str]:
    def helps(profile: ModelProfile, placement: MemoryConfig = placement) -> bool:
        return fits(profile, make_plan(profile, hardware, placement, plan.asked_compute), hardware)

    asked = placement.model_dump() | {"precision": profile.precision, "clip_by": profile.rule and profile.rule.clip_by}
    costly = [name for name, default in _DEFAULTS.items() if asked[name] not in (default, None)]
    for count in range(1, len(costly) + 1):  # the fewest that must go back to their defaults
        enough = [names for names in combinations(costly, count) if helps(*_with_defaults(profile, placement, names))]
        yield from (" and ".join(map(_default_in_words, names)) for names in enough)
        if enough:
            break
    disk_bytes = memory(profile, plan).disk_bytes
    if disk_bytes > hardware.disk_budget_bytes and fits(profile, plan, replace(hardware, disk_budget_bytes=disk_bytes)):
        yield f"a --disk-folder that has {size(disk_bytes)} free"
    # Every worker takes RAM for a program of its own. The flag counts replicas only on one machine with no pipeline.
    if profile.parallel_dims.stages == 1 and profile.parallel_dims.local_size == profile.parallel_dims.replicas:
        workers = profile.parallel_dims.local_size // 2
        while workers and not helps(_with_workers(profile, workers)):
            workers //= 2
        if workers:
            yield f"--workers {workers}"
    tokens = profile.rows * profile.seq_len
    while (tokens := tokens // 2) >= _SHORTEST_USEFUL_ROW:
        seq_len = min(tokens, profile.seq_len)
        if helps(replace(profile, rows=tokens // seq_len, seq_len=seq_len)):
            flags = {"--seq-len": seq_len < profile.seq_len, "--batch-tokens": profile.rule is not None}
            yield " ".join(f"{flag} {tokens // seq_len * seq_len}" for flag, needed in flags.items() if needed)
            break
    if (
        profile.rule
        and profile.rule.moments
        and helps(replace(profile, rule=replace(profile.rule, optimizer="sgd", beta1=0)))
    ):
        yield "--optimizer sgd, which keeps no state"


def _with_workers(profile: ModelProfile, workers: int) -> ModelProfile:
    several = workers > 1
    parallel_dims = ParallelDims(
        replicas=workers, sharded=profile.parallel_dims.sharded and several, local_size=workers
    )
    return replace(profile, parallel_dims=parallel_dims, exchanges=profile.exchanges and several)


def _with_defaults(
    profile: ModelProfile, placement: MemoryConfig, names: tuple[str, ...]
) -> tuple[ModelProfile, MemoryConfig]:
    if "precision" in names:
        profile = replace(profile, precision="compact")
    if "clip_by" in names and profile.rule:
        profile = replace(profile, rule=replace(profile.rule, clip_by="block"))
    return profile, placement.model_copy(
        update={name: _DEFAULTS[name] for name in names if name in MemoryConfig.model_fields}
    )


def _default_in_words(name: str) -> str:
    return (
        f"--{name.replace('_', '-')} {'left to the planner' if name in MemoryConfig.model_fields else _DEFAULTS[name]}"
    )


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
