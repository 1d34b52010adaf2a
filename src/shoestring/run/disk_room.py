"""Whether the disk has room for a run folder. `train` and `plan` both judge by it."""

import shutil
from pathlib import Path

from shoestring.atomic import nearest_existing
from shoestring.config import Config
from shoestring.planning.forecast import Forecast
from shoestring.run import cadence
from shoestring.run.setup import Setup
from shoestring.terminal import size

_DESCRIPTION_BYTES = 64 * 2**20  # the tokenizer's files and the configs


def run_folder_bytes(forecast: Forecast, config: Config, checkpoints: int, leads: bool = True) -> int:
    """The most that the folder holds. Only the machine that leads writes whole checkpoints and the result."""
    work = forecast.work
    needed_bytes = 0
    if leads:
        needed_bytes += checkpoints * (work.checkpoint_bytes + _DESCRIPTION_BYTES)
        needed_bytes += work.weight_bytes + _DESCRIPTION_BYTES
    if work.team.replicas > 1 and config.syncing.sync != "exact":  # each worker also keeps its own state
        own_bytes = (work.checkpoint_bytes + work.exchange_bytes) // work.team.stages
        needed_bytes += checkpoints * work.team.local_size * own_bytes
    return needed_bytes


def disk_shortage(forecast: Forecast, config: Config, folder: Path, checkpoints: int, leads: bool = True) -> str | None:
    """Describes the shortage, if there is one. The scratch file counts too, where it is on the same disk."""
    needed_bytes = run_folder_bytes(forecast, config, checkpoints, leads)
    nearest, scratch = nearest_existing(folder), Path(forecast.hardware.disk_folder)
    if scratch.stat().st_dev == nearest.stat().st_dev:
        needed_bytes += forecast.memory.disk_bytes
    free_bytes = shutil.disk_usage(nearest).free
    if needed_bytes <= free_bytes:
        return None
    return (
        f"The run folder needs {size(needed_bytes)} of disk in {nearest}, with the result and "
        f"{checkpoints} checkpoints of {size(forecast.work.checkpoint_bytes)}, but {size(free_bytes)} is free. "
        "Make room, lower --keep, or put --out on a larger disk."
    )


def further_checkpoints(setup: Setup, steps: int, present: int = 0) -> int:
    """The most that will lie on the disk at once, beyond those that are there."""
    saving = setup.config.saving
    if not saving.keep:
        return 0
    evaluations = steps // cadence.eval_every(setup) if setup.held_out else 0
    by_steps = steps // saving.save_every if saving.save_every else 0
    by_time = int(steps * setup.forecast.step_seconds / cadence.save_interval_seconds(saving))
    at_once = cadence.most_checkpoints(saving, evaluations > 0)
    return max(1, min(1 + evaluations + by_steps + by_time, at_once - present))
