"""The runs that are refused before any weight loads.

Whether the disk has room for a run folder. `train` and `plan` both judge by it.

How often a run evaluates and saves, unless it is told.
"""

import shutil
from pathlib import Path

from shoestring.atomic import nearest_existing
from shoestring.config import LEARNING_SECTIONS, Config, flag
from shoestring.config.settings import CheckpointConfig, OptimizerConfig
from shoestring.distributed.groups import ProcessGroups
from shoestring.errors import UserError
from shoestring.optim.schedule import learning_rate
from shoestring.planner.report import PlanEstimate
from shoestring.run_dir import RunFolder
from shoestring.terminal import size
from shoestring.training.resume import PATHS
from shoestring.training.setup import RunContext

_FEWEST_STEPS_APART = 25
_SAVE_INTERVAL_SECONDS = 15 * 60
_TRAINING_TO_SAVING = 10


def eval_every(setup: RunContext) -> int:
    """By default up to five evaluations, or more for a loss target, in about a tenth of the training time at most."""
    saving, workload = setup.config.saving, setup.estimate.workload
    affordable = 3 * sum(map(len, setup.held_out.values())) // workload.batch.rows + 1
    default = affordable if saving.stop_at_loss else max(affordable, -(-workload.steps // 5), _FEWEST_STEPS_APART)
    return saving.eval_every or default


def most_checkpoints(saving: CheckpointConfig, evaluates: bool) -> int:
    """On the disk at once: the newest, the best, and the one being written before the oldest goes."""
    return saving.keep + evaluates + 1 if saving.keep else 0


def save_interval_seconds(saving: CheckpointConfig, last_save_seconds: float = 0.0) -> float:
    """By default it grows where saving is slow: over a slow link, one save can take longer than the usual interval."""
    return saving.save_interval or max(_SAVE_INTERVAL_SECONDS, _TRAINING_TO_SAVING * last_save_seconds)


_DESCRIPTION_BYTES = 64 * 2**20  # the tokenizer's files and the configs


def run_folder_bytes(estimate: PlanEstimate, config: Config, checkpoints: int, is_main: bool = True) -> int:
    """The most that the folder holds. Only the machine that leads writes whole checkpoints and the result."""
    workload = estimate.workload
    needed_bytes = 0
    if is_main:
        needed_bytes += checkpoints * (workload.checkpoint_bytes + _DESCRIPTION_BYTES)
        needed_bytes += workload.result_bytes + _DESCRIPTION_BYTES
    if workload.parallel_dims.replicas > 1 and config.syncing.sync != "exact":  # each worker also keeps its own state
        own_bytes = (workload.checkpoint_bytes + workload.exchange_bytes) // workload.parallel_dims.stages
        needed_bytes += checkpoints * workload.parallel_dims.local_size * own_bytes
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
        f"{checkpoints} checkpoints of {size(estimate.workload.checkpoint_bytes)}, but {size(free_bytes)} is free. "
        "Make room, lower --keep, or put --out on a larger disk."
    )


def further_checkpoints(setup: RunContext, steps: int, present: int = 0) -> int:
    """The most that will lie on the disk at once, beyond those that are there."""
    saving = setup.config.saving
    if not saving.keep:
        return 0
    evaluations = steps // eval_every(setup) if setup.held_out else 0
    by_steps = steps // saving.save_every if saving.save_every else 0
    by_time = int(steps * setup.estimate.step_seconds / save_interval_seconds(saving))
    at_once = most_checkpoints(saving, evaluations > 0)
    return max(1, min(1 + evaluations + by_steps + by_time, at_once - present))


def check_momentum(learning: OptimizerConfig) -> None:
    if learning.nesterov and not learning.momentum:
        raise UserError("--nesterov needs a --momentum above 0.")
    if learning.momentum and learning.optimizer != "sgd":
        raise UserError("--momentum is for --optimizer sgd. AdamW's is --beta1.")


def check_workers_agree(setup: RunContext, comm: ProcessGroups) -> None:
    """Every worker calls it. They must learn the same things, and save and stop at the same steps."""
    config, estimate = setup.config, setup.estimate
    layout = config.workers.model_dump(include={"pipeline_stages", "shard"})
    settings = config.flat(*LEARNING_SECTIONS, "saving") | layout
    own = {flag(name): value for name, value in settings.items() if name not in PATHS} | {
        "the data": list(setup.corpus.fingerprints.values()),
        "the tokenizer": setup.corpus.train_tokens,
        "the model": estimate.profile.parameters,
        "the device": estimate.plan.device,
    }
    first, *others = comm.world.all_gather_object(own)
    for rank, other in enumerate(others, 1):
        if differing := [name for name in first if other.get(name) != first[name]]:
            raise UserError(
                f"Worker {rank} differs from worker 0 in {', '.join(differing)}. Give all the same command and files."
            )


def check_can_finish(setup: RunContext, comm: ProcessGroups, folder: RunFolder, steps_done: int) -> None:
    if setup.config.saving.stop_at_loss and not setup.held_out:
        raise UserError("--stop-at-loss needs held-out data, and this run has none. Set --holdout or --eval-data.")
    learning, remaining = setup.config.learning, range(steps_done, setup.estimate.workload.steps)
    if learning.lr and remaining and not any(learning_rate(learning, step) for step in remaining):
        raise UserError("Every step left has a learning rate of 0. Check --steps, --warmup and --schedule-steps.")
    setup.estimate.check_fits()
    checkpoints = further_checkpoints(setup, len(remaining), len(folder.checkpoints()))
    if shortage := disk_shortage(setup.estimate, setup.config, folder.path, checkpoints, comm.is_main):
        raise UserError(shortage)
