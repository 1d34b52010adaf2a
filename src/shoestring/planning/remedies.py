"""What would make a run fit."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations

from shoestring.config.sections import Placement
from shoestring.planning.cost import memory
from shoestring.planning.hardware import Hardware
from shoestring.planning.plan import Plan
from shoestring.planning.planner import fits, make_plan
from shoestring.planning.team import Team
from shoestring.planning.workload import Workload
from shoestring.terminal import size

_SHORTEST_USEFUL_ROW = 128
_DEFAULTS = {
    "offload": "auto",
    "recompute": "auto",
    "micro_batch": None,
    "precision": "compact",
    "clip_by": "block",
}


def remedies(work: Workload, hardware: Hardware, placement: Placement, plan: Plan) -> Iterator[str]:
    def helps(work: Workload, placement: Placement = placement) -> bool:
        return fits(work, make_plan(work, hardware, placement, plan.asked_compute), hardware)

    asked = placement.model_dump() | {"precision": work.precision, "clip_by": work.rule and work.rule.clip_by}
    costly = [name for name, default in _DEFAULTS.items() if asked[name] not in (default, None)]
    for count in range(1, len(costly) + 1):  # the fewest that must go back to their defaults
        enough = [names for names in combinations(costly, count) if helps(*_with_defaults(work, placement, names))]
        yield from (" and ".join(map(_default_in_words, names)) for names in enough)
        if enough:
            break
    disk_bytes = memory(work, plan).disk_bytes
    if disk_bytes > hardware.disk_budget_bytes and fits(work, plan, replace(hardware, disk_budget_bytes=disk_bytes)):
        yield f"a --disk-folder that has {size(disk_bytes)} free"
    # Every worker takes RAM for a program of its own. The flag counts replicas only on one machine with no pipeline.
    if work.team.stages == 1 and work.team.local_size == work.team.replicas:
        workers = work.team.local_size // 2
        while workers and not helps(_with_workers(work, workers)):
            workers //= 2
        if workers:
            yield f"--workers {workers}"
    tokens = work.rows * work.seq_len
    while (tokens := tokens // 2) >= _SHORTEST_USEFUL_ROW:
        seq_len = min(tokens, work.seq_len)
        if helps(replace(work, rows=tokens // seq_len, seq_len=seq_len)):
            flags = {"--seq-len": seq_len < work.seq_len, "--batch-tokens": work.rule is not None}
            yield " ".join(f"{flag} {tokens // seq_len * seq_len}" for flag, needed in flags.items() if needed)
            break
    if work.rule and work.rule.moments and helps(replace(work, rule=replace(work.rule, optimizer="sgd", beta1=0))):
        yield "--optimizer sgd, which keeps no state"


def _with_workers(work: Workload, workers: int) -> Workload:
    several = workers > 1
    team = Team(replicas=workers, sharded=work.team.sharded and several, local_size=workers)
    return replace(work, team=team, exchanges=work.exchanges and several)


def _with_defaults(work: Workload, placement: Placement, names: tuple[str, ...]) -> tuple[Workload, Placement]:
    if "precision" in names:
        work = replace(work, precision="compact")
    if "clip_by" in names and work.rule:
        work = replace(work, rule=replace(work.rule, clip_by="block"))
    return work, placement.model_copy(
        update={name: _DEFAULTS[name] for name in names if name in Placement.model_fields}
    )


def _default_in_words(name: str) -> str:
    return f"--{name.replace('_', '-')} {'left to the planner' if name in Placement.model_fields else _DEFAULTS[name]}"
