"""The runs that are refused before any weight loads."""

import shutil
from pathlib import Path

from shoestring.atomic import nearest_existing
from shoestring.config import LEARNING_SECTIONS, flag
from shoestring.config.sections import Learning
from shoestring.errors import UserError
from shoestring.optim.schedule import learning_rate
from shoestring.parallel.crew import Crew
from shoestring.run import cadence
from shoestring.run.paths import PATHS
from shoestring.run.setup import Setup
from shoestring.run_folder import RunFolder
from shoestring.terminal import size

_DESCRIPTION_BYTES = 32 * 2**20  # the tokenizer and the configs


def refuse_stray_momentum(learning: Learning) -> None:
    if learning.nesterov and not learning.momentum:
        raise UserError("--nesterov needs a --momentum above 0.")
    if learning.momentum and learning.optimizer != "sgd":
        raise UserError("--momentum is for --optimizer sgd. AdamW's is --beta1.")


def refuse_disagreement(setup: Setup, crew: Crew) -> None:
    """Every worker calls it. They must learn the same things, and save and stop at the same steps."""
    config, forecast = setup.config, setup.forecast
    layout = config.workers.model_dump(include={"pipeline_stages", "shard"})
    settings = config.flat(*LEARNING_SECTIONS, "saving") | layout
    own = {flag(name): value for name, value in settings.items() if name not in PATHS} | {
        "the data": list(setup.corpus.fingerprints.values()),
        "the tokenizer": setup.corpus.train_tokens,
        "the model": forecast.work.parameters,
        "the device": forecast.plan.device,
    }
    first, *others = crew.everyone.share(own)
    for rank, other in enumerate(others, 1):
        if differing := [name for name in first if other.get(name) != first[name]]:
            raise UserError(
                f"Worker {rank} differs from worker 0 in {', '.join(differing)}. Give all the same command and files."
            )


def refuse_unless_it_can_finish(setup: Setup, crew: Crew, folder: RunFolder, steps_done: int) -> None:
    if setup.config.saving.stop_at_loss and not setup.held_out:
        raise UserError("--stop-at-loss needs held-out data, and this run has none. Set --holdout or --eval-data.")
    learning, remaining = setup.config.learning, range(steps_done, setup.forecast.work.steps)
    if learning.lr and remaining and not any(learning_rate(learning, step) for step in remaining):
        raise UserError("Every step left has a learning rate of 0. Check --steps, --warmup and --schedule-steps.")
    setup.forecast.refuse_unless_it_fits()
    _refuse_unless_disk_suffices(setup, crew, folder, len(remaining))


def _refuse_unless_disk_suffices(setup: Setup, crew: Crew, folder: RunFolder, steps: int) -> None:
    work, checkpoints = setup.forecast.work, _further_checkpoints(setup, folder, steps)
    needed_bytes = 0
    if crew.leads:
        needed_bytes += checkpoints * work.checkpoint_bytes + work.weight_bytes + (checkpoints + 1) * _DESCRIPTION_BYTES
    if work.team.replicas > 1 and setup.config.syncing.sync != "exact":  # each worker also keeps its own state
        own_bytes = (work.checkpoint_bytes + work.exchange_bytes) // work.team.stages
        needed_bytes += checkpoints * crew.local_size * own_bytes
    nearest, scratch = nearest_existing(folder.path), Path(setup.forecast.hardware.disk_folder)
    if scratch.stat().st_dev == nearest.stat().st_dev:
        needed_bytes += setup.forecast.memory.disk_bytes
    if needed_bytes > (free_bytes := shutil.disk_usage(nearest).free):
        raise UserError(
            f"{folder.path} needs {size(needed_bytes)} of disk, with the result and {checkpoints} checkpoints of "
            f"{size(work.checkpoint_bytes)}, but {size(free_bytes)} is free. Make room, or lower --keep."
        )


def _further_checkpoints(setup: Setup, folder: RunFolder, steps: int) -> int:
    """The most that will lie on the disk at once, beyond those that are there."""
    saving = setup.config.saving
    if not saving.keep:
        return 0
    evaluations = steps // cadence.eval_every(setup) if setup.held_out else 0
    by_steps = steps // saving.save_every if saving.save_every else 0
    by_time = int(steps * setup.forecast.step_seconds / cadence.save_interval_seconds(saving))
    at_once = cadence.most_checkpoints(saving, evaluations > 0)
    return max(1, min(1 + evaluations + by_steps + by_time, at_once - len(folder.checkpoints())))
