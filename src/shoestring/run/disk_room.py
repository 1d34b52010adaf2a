"""Whether the disk has room for a run folder. `train` and `plan` both judge by it."""

import shutil
from pathlib import Path

from shoestring.atomic import nearest_existing
from shoestring.config import Config
from shoestring.planning.forecast import PlanEstimate
from shoestring.run import cadence
from shoestring.run.setup import RunContext
from shoestring.terminal import size

_DESCRIPTION_BYTES = 64 * 2**20  # the tokenizer's files and the configs


def run_folder_bytes(estimate: PlanEstimate, config: Config, checkpoints: int, is_main: bool = True) -> int:
    """The most that the folder holds. Only the machine that leads writes whole checkpoints and the result."""
    profile = estimate.profile
    needed_bytes = 0
    if is_main:
        needed_bytes += checkpoints * (profile.checkpoint_bytes + _DESCRIPTION_BYTES)
        needed_bytes += profile.weight_bytes + _DESCRIPTION_BYTES
    if profile.parallel_dims.replicas > 1 and config.syncing.sync != "exact":  # each worker also keeps its own state
        own_bytes = (profile.checkpoint_bytes + profile.exchange_bytes) // profile.parallel_dims.stages
        needed_bytes += checkpoints * profile.parallel_dims.local_size * own_bytes
    return needed_bytes


def disk_shortage(
    estimate: PlanEstimate, config: Config, folder: Path, checkpoints: int, is_main: bool = True
) -> str | None:
    """Describes the shortage, if there is one. The scratch file counts too, where it is on the same disk."""
    needed_bytes = run_folder_bytes(estimate, config, checkpoints, is_main)
    nearest, scratch = nearest_existing(folder), Path(estimate.hardware.disk_folder)
    if scratch.stat().st_dev == nearest.stat().st_dev:
        needed_bytes += estimate.memory.disk_bytes
    free_bytes = shutil.disk_usage(nearest).free
    if needed_bytes <= free_bytes:
        return None
    return (
        f"The run folder needs {size(needed_bytes)} of disk in {nearest}, with the result and "
        f"{checkpoints} checkpoints of {size(estimate.profile.checkpoint_bytes)}, but {size(free_bytes)} is free. "
        "Make room, lower --keep, or put --out on a larger disk."
    )


def further_checkpoints(setup: RunContext, steps: int, present: int = 0) -> int:
    """The most that will lie on the disk at once, beyond those that are there."""
    saving = setup.config.saving
    if not saving.keep:
        return 0
    evaluations = steps // cadence.eval_every(setup) if setup.held_out else 0
    by_steps = steps // saving.save_every if saving.save_every else 0
    by_time = int(steps * setup.estimate.step_seconds / cadence.save_interval_seconds(saving))
    at_once = cadence.most_checkpoints(saving, evaluations > 0)
    return max(1, min(1 + evaluations + by_steps + by_time, at_once - present))
