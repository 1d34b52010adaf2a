"""When a run evaluates, and how much disk its saves will take."""

import shutil
from pathlib import Path

from shoestring.atomic import nearest_existing
from shoestring.errors import UserError
from shoestring.run.setup import Setup
from shoestring.run_folder import RunFolder
from shoestring.terminal import size

_FEWEST_STEPS_APART = 25
_DESCRIPTION_BYTES = 32 * 2**20  # the tokenizer and the configs


def eval_every(setup: Setup) -> int:
    """By default up to five evaluations, or more for a loss target, in about a tenth of the training time at most."""
    saving, work = setup.config.saving, setup.forecast.work
    affordable = 3 * sum(map(len, setup.held_out.values())) // work.rows + 1
    default = affordable if saving.stop_at_loss else max(affordable, -(-work.steps // 5), _FEWEST_STEPS_APART)
    return saving.eval_every or default


def refuse_unless_disk_suffices(setup: Setup, folder: RunFolder, steps_done: int, leads: bool) -> None:
    saving, work = setup.config.saving, setup.forecast.work
    steps = work.steps - steps_done
    evaluations = steps // eval_every(setup) if setup.held_out else 0
    saves = 1 + evaluations + steps // (saving.save_every or steps + 1)
    saves += int(steps * setup.forecast.step_seconds / saving.save_interval)
    # The newest, the best, and the one being written before the oldest goes.
    at_once = saving.keep + bool(evaluations) + 1 if saving.keep else 0
    new_checkpoints = max(min(saves, at_once - len(folder.checkpoints())), min(1, at_once))
    needed_bytes = (
        new_checkpoints * (work.checkpoint_bytes + _DESCRIPTION_BYTES) + work.weight_bytes + _DESCRIPTION_BYTES
    )
    if not leads:
        needed_bytes = 0
    if work.team.replicas > 1 and setup.config.syncing.sync != "exact":  # each worker also keeps its own state
        own_bytes = (work.checkpoint_bytes + work.exchange_bytes) // work.team.stages
        needed_bytes += new_checkpoints * work.team.local_size * own_bytes
    nearest, scratch = nearest_existing(folder.path), Path(setup.forecast.hardware.disk_folder)
    if scratch.stat().st_dev == nearest.stat().st_dev:
        needed_bytes += setup.forecast.memory.disk_bytes
    if needed_bytes > (free_bytes := shutil.disk_usage(nearest).free):
        raise UserError(
            f"{folder.path} needs {size(needed_bytes)} of disk, with the result and {new_checkpoints} checkpoints of "
            f"{size(work.checkpoint_bytes)}, but {size(free_bytes)} is free. Make room, or lower --keep."
        )
