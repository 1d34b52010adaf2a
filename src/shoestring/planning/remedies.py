"""What would make a run fit."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations

from shoestring.config.sections import MemoryConfig
from shoestring.planning.cost import memory
from shoestring.planning.hardware import Hardware
from shoestring.planning.plan import Plan
from shoestring.planning.planner import fits, make_plan
from shoestring.planning.team import ParallelDims
from shoestring.planning.workload import ModelProfile
from shoestring.terminal import size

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
