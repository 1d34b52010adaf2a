"""A plan with its costs, in words and figures, and the changes that would make a refused run fit."""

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
from shoestring.planner.profile import ModelProfile, Workload
from shoestring.planner.search import fits, make_plan, shortfall_bytes
from shoestring.planner.timing import step_seconds
from shoestring.terminal import duration, size

_SHORTEST_USEFUL_ROW = 128
# These settings can cost memory when they are not at their defaults. Each has the words that suggest its default.
_BACK_TO_DEFAULT = {
    "offload": "--offload left to the planner",
    "recompute": "--recompute left to the planner",
    "micro_batch": "--micro-batch left to the planner",
    "precision": "--precision compact",
    "clip_by": "--clip-by block",
}
_PLACEMENT_DEFAULTS = {"offload": "auto", "recompute": "auto", "micro_batch": None}


@dataclass(frozen=True, repr=False)
class PlanEstimate:
    workload: Workload
    hardware: Hardware
    placement: MemoryConfig
    plan: Plan
    # `train` checks for these itself. `plan` adds them here, so that the two give the same answer.
    shortages: tuple[str, ...] = ()  # Each is a message about too few GPUs, or too little disk for the run folder.
    run_folder_bytes: int = 0

    def __repr__(self) -> str:
        return "\n".join([*self.lines(), "It fits." if self.fits else self.refusal()])

    @property
    def profile(self) -> ModelProfile:
        return self.workload.model

    @property
    def fits(self) -> bool:
        return not self.shortages and fits(self.workload, self.plan, self.hardware)

    @property
    def memory(self) -> MemoryEstimate:
        return memory(self.workload, self.plan)

    @property
    def reusable_bytes(self) -> int:
        return reusable_bytes(self.workload, self.plan, self.hardware.host_budget_bytes)

    @cached_property
    def step_seconds(self) -> float:
        return step_seconds(self.workload, self.plan, measured_speed(self.hardware, self.plan.compute))

    def as_json(self) -> dict[str, Any]:
        return {
            "fits": self.fits,
            "gpu_bytes": self.memory.gpu_bytes,
            "host_bytes": self.memory.host_bytes,
            "disk_bytes": self.memory.disk_bytes,
            "checkpoint_bytes": self.workload.checkpoint_bytes,
            "run_folder_bytes": self.run_folder_bytes,
            "parameters": self.profile.parameters,
            "batch_tokens": self.workload.batch.tokens,
            "steps": self.workload.steps,
            "step_seconds": self.step_seconds,
            "refusal": None if self.fits else self.refusal(),
            **self.plan.as_saved(),
        }

    def lines(self) -> list[str]:
        """Returns the table that `plan` prints, and that `train` prints before it starts."""
        workload, model, plan, hardware, needed = self.workload, self.profile, self.plan, self.hardware, self.memory
        rows = {
            "Model": f"{model.family}, {_count_in_words(model.parameters)} parameters, {model.blocks} blocks",
            "Device": f"{hardware.name}; {plan.precision} precision, {plan.asked_compute} compute",
        }
        if workload.parallel_dims.world_size > 1:
            rows["Workers"] = "; ".join(self._parallelism())
        if workload.trained_share < 1:
            rows["Freezes"] = f"{1 - workload.trained_share:.0%} of the parameters"
        rows["Plan"] = "; ".join(self._choices())
        if needed.gpu:
            rows["GPU"] = _tier_in_words(needed.gpu, hardware.gpu_budget_bytes)
        rows["RAM"] = _tier_in_words(needed.host, hardware.host_budget_bytes)
        if needed.disk:
            rows["Disk"] = f"{_tier_in_words(needed.disk, hardware.disk_budget_bytes)}; in {hardware.disk_folder}"
        rows["Saves"] = f"{size(workload.checkpoint_bytes)} a checkpoint, {size(workload.result_bytes)} for the result"
        rows["Time"] = self._time()
        return [f"{label:10}{text}" for label, text in rows.items()]

    def check_fits(self) -> None:
        if not self.fits:
            raise UserError(self.refusal())

    def refusal(self) -> str:
        if fits(self.workload, self.plan, self.hardware):
            return " ".join(["This does not fit.", *self.shortages])
        return " ".join([self._memory_refusal(), *self.shortages])

    def _memory_refusal(self) -> str:
        needed = self.memory
        shortfall = shortfall_bytes(self.workload, self.plan, self.hardware)
        tiers = [
            ("GPU memory", needed.gpu_bytes, shortfall.gpu),
            ("RAM", needed.host_bytes, shortfall.host),
            (f"disk in {self.hardware.disk_folder}", needed.disk_bytes, shortfall.disk),
        ]
        lacks = []
        for tier, needed_bytes, short_bytes in tiers:
            if short_bytes:
                allowed = size(needed_bytes - short_bytes)
                lacks.append(f"{size(needed_bytes)} of {tier}, {size(short_bytes)} more than the {allowed} allowed")
        changes = ", or ".join(self._suggestions())
        advice = f"It would fit with {changes}." if changes else "It takes more memory, or a smaller model."
        return f"This does not fit: it needs {', and '.join(lacks)}. {advice}"

    def _suggestions(self) -> Iterator[str]:
        """Yields changes that would each make the run fit. Every one has been tried by planning again."""
        workload = self.workload
        yield from self._with_defaults()

        disk_bytes = self.memory.disk_bytes
        larger_disk = replace(self.hardware, disk_budget_bytes=disk_bytes)
        if disk_bytes > self.hardware.disk_budget_bytes and fits(workload, self.plan, larger_disk):
            yield f"a --disk-folder that has {size(disk_bytes)} free"

        yield from self._with_fewer_workers()
        yield from self._with_fewer_tokens()

        if workload.rule and workload.keeps_state:
            plain_sgd = replace(workload.rule, optimizer="sgd", beta1=0)
            if self._would_fit(replace(workload, rule=plain_sgd), self.placement):
                yield "--optimizer sgd, which keeps no state"

    def _with_defaults(self) -> list[str]:
        """Returns each smallest set of settings whose defaults would make the run fit."""
        changed = [name for name, default in _PLACEMENT_DEFAULTS.items() if getattr(self.placement, name) != default]
        if self.workload.precision != "compact":
            changed.append("precision")
        if self.workload.clips_by_model:
            changed.append("clip_by")
        for count in range(1, len(changed) + 1):
            enough = [names for names in combinations(changed, count) if self._would_fit_with_defaults(names)]
            if enough:
                return [" and ".join(_BACK_TO_DEFAULT[name] for name in names) for names in enough]
        return []

    def _would_fit_with_defaults(self, names: tuple[str, ...]) -> bool:
        workload = self.workload
        if "precision" in names:
            workload = replace(workload, precision="compact")
        if "clip_by" in names and workload.rule:
            workload = replace(workload, rule=replace(workload.rule, clip_by="block"))
        defaults = {name: default for name, default in _PLACEMENT_DEFAULTS.items() if name in names}
        return self._would_fit(workload, self.placement.model_copy(update=defaults))

    def _with_fewer_workers(self) -> list[str]:
        """Fewer can help, because every worker takes RAM for a program of its own."""
        dims = self.workload.parallel_dims
        if dims.stages > 1 or dims.local_size != dims.replicas:  # The flag then does not count the replicas.
            return []
        workers = dims.local_size // 2
        while workers:
            fewer = ParallelDims(replicas=workers, sharded=dims.sharded and workers > 1, local_size=workers)
            if self._would_fit(replace(self.workload, parallel_dims=fewer), self.placement):
                return [f"--workers {workers}"]
            workers //= 2
        return []

    def _with_fewer_tokens(self) -> list[str]:
        """Halves the step until it fits. Rows become shorter only when there is one left."""
        batch = self.workload.batch
        tokens = batch.tokens // 2
        while tokens >= _SHORTEST_USEFUL_ROW:
            seq_len = min(tokens, batch.seq_len)
            smaller = replace(batch, rows=tokens // seq_len, seq_len=seq_len)
            if self._would_fit(replace(self.workload, batch=smaller), self.placement):
                flags = []
                if smaller.seq_len < batch.seq_len:
                    flags.append(f"--seq-len {smaller.seq_len}")
                if self.workload.trains:
                    flags.append(f"--batch-tokens {smaller.tokens}")
                return [" ".join(flags)]
            tokens //= 2
        return []

    def _would_fit(self, workload: Workload, placement: MemoryConfig) -> bool:
        plan = make_plan(workload, self.hardware, placement, self.plan.asked_compute)
        return fits(workload, plan, self.hardware)

    def _parallelism(self) -> Iterator[str]:
        dims = self.workload.parallel_dims
        if dims.replicas > 1:
            yield f"{dims.replicas} replicas, {'sharded' if dims.sharded else 'each whole'}"
        if dims.stages > 1:
            first_blocks = [1, *self.plan.stage_starts[1:], self.profile.blocks + 1]
            counts = " + ".join(str(stop - start) for start, stop in pairwise(first_blocks))
            yield f"a pipeline of {counts} blocks"

    def _choices(self) -> Iterator[str]:
        model, plan = self.profile, self.plan
        if not plan.layerwise:
            yield "whole model at once, since it cannot be split into blocks"
        yield f"{plan.micro_rows} of {self.workload.replica_rows} rows at a time"
        if not model.structure.supports_packing:
            yield "one example a row, since this model would let packed ones see each other"
        if plan.recomputed_blocks:
            yield f"recomputes {plan.recomputed_blocks} of {model.blocks} blocks"

        offloaded_shares = {
            "block inputs": plan.offloaded_inputs / model.blocks,
            "optimizer state": plan.offloaded_states / len(model.shapes),
            "gradients": 1 if plan.offloads_gradients else 0,
            "weights": plan.offloaded_weights / len(model.shapes),
        }
        offloaded = []
        for what, share in offloaded_shares.items():
            if share >= 1:
                offloaded.append(what)
            elif share > 0:
                offloaded.append(f"{what} ({share:.0%})")
        yield f"offloads the {', '.join(offloaded)}" if offloaded else "offloads nothing"

        compiled = []
        if plan.compiles_blocks:
            compiled.append("the blocks")
        elif plan.attention == "flex":
            compiled.append("attention")
        if plan.compiles_update:
            compiled.append("the update")
        if compiled:
            yield f"compiles {' and '.join(compiled)}"
        elif self.placement.compile != "off" and not self.hardware.has_compiler:
            yield f"compiles nothing, since that needs {plan.backend.compiler_needs}"

    def _time(self) -> str:
        steps, batch = self.workload.steps, self.workload.batch
        run_time = duration(steps * self.step_seconds)
        text = f"{steps:,} steps of {batch.rows} × {batch.seq_len:,} tokens, about {run_time}"
        if not self.hardware.present:
            text += ", if it is as fast as a current 24 GB card"
        if self.workload.parallel_dims.world_size > 1:
            text += ", plus any wait for the network"
        return text


def _count_in_words(count: int) -> str:
    millions = count / 1e6
    return f"{millions / 1000:.2f}B" if round(millions) >= 1000 else f"{millions:.3g}M"


def _tier_in_words(parts: dict[str, int], budget_bytes: int) -> str:
    listing = ", ".join(f"{name} {size(count_bytes)}" for name, count_bytes in parts.items())
    return f"{size(sum(parts.values()))} of {size(budget_bytes)}: {listing}"
