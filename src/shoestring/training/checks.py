"""Whether a run can finish, checked before any weight loads. `train` and `plan` both judge by this.

The disk that a run needs follows from how often it evaluates and saves, so those intervals are worked out here too.
"""

import math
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

_DEFAULT_EVALUATIONS = 5
_FEWEST_STEPS_APART = 25
_STEPS_PER_EVALUATED_BATCH = 3  # A forward pass is a third of a step, so evaluating takes about a tenth of the time.
_SAVE_INTERVAL_SECONDS = 15 * 60
_TRAINING_TO_SAVING = 10
_DESCRIPTION_BYTES = 64 * 2**20  # This allows for the tokenizer's files and the configs.


def eval_every(context: RunContext) -> int:
    """Returns the steps between evaluations. By default there are a few a run, or more for a loss target."""
    saving = context.config.saving
    if saving.eval_every:
        return saving.eval_every
    held_out_rows = sum(len(rows) for rows in context.held_out.values())
    affordable = _STEPS_PER_EVALUATED_BATCH * held_out_rows // context.batches.rows + 1
    if saving.stop_at_loss:
        return affordable
    return max(affordable, math.ceil(context.steps / _DEFAULT_EVALUATIONS), _FEWEST_STEPS_APART)


def most_checkpoints(saving: CheckpointConfig, evaluates: bool) -> int:
    """Returns how many can lie on the disk at once: the newest, the best, and the one that is being written."""
    if not saving.keep:
        return 0
    best = 1 if evaluates else 0
    return saving.keep + best + 1


def save_interval_seconds(saving: CheckpointConfig, last_save_seconds: float = 0.0) -> float:
    """By default it grows where saving is slow: over a slow link, one save can take longer than the usual interval."""
    return saving.save_interval or max(_SAVE_INTERVAL_SECONDS, _TRAINING_TO_SAVING * last_save_seconds)


def run_folder_bytes(estimate: PlanEstimate, config: Config, checkpoints: int, is_main: bool = True) -> int:
    """Returns the most that the folder holds. Only the first machine writes whole checkpoints and the result."""
    workload = estimate.workload
    needed_bytes = 0
    if is_main:
        needed_bytes += checkpoints * (workload.checkpoint_bytes + _DESCRIPTION_BYTES)
        needed_bytes += workload.result_bytes + _DESCRIPTION_BYTES
    # Where replicas differ, each rank also saves its own state.
    if workload.parallel_dims.replicas > 1 and config.syncing.sync != "exact":
        own_bytes = (workload.checkpoint_bytes + workload.exchange_bytes) // workload.parallel_dims.stages
        needed_bytes += checkpoints * workload.parallel_dims.local_size * own_bytes
    return needed_bytes


def disk_shortage(
    estimate: PlanEstimate, config: Config, folder: Path, checkpoints: int, is_main: bool = True
) -> str | None:
    """Describes the shortage, if there is one. The scratch file counts too, where it is on the same disk."""
    needed_bytes = run_folder_bytes(estimate, config, checkpoints, is_main)
    nearest = nearest_existing(folder)
    scratch = Path(estimate.hardware.disk_folder)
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


def further_checkpoints(context: RunContext, steps: int, present: int = 0) -> int:
    """Returns the most checkpoints that will lie on the disk at once, beyond the `present` ones."""
    saving = context.config.saving
    if not saving.keep:
        return 0
    evaluations = steps // eval_every(context) if context.held_out else 0
    by_steps = steps // saving.save_every if saving.save_every else 0
    by_time = int(steps * context.estimate.step_seconds / save_interval_seconds(saving))
    at_once = most_checkpoints(saving, evaluations > 0)
    written = 1 + evaluations + by_steps + by_time
    return max(1, min(written, at_once - present))


def check_momentum(learning: OptimizerConfig) -> None:
    if learning.nesterov and not learning.momentum:
        raise UserError("--nesterov needs a --momentum above 0.")
    if learning.momentum and learning.optimizer != "sgd":
        raise UserError("--momentum is for --optimizer sgd. AdamW's is --beta1.")


def check_workers_agree(context: RunContext, comm: ProcessGroups) -> None:
    """Every rank calls it. They must learn the same things, and save and stop at the same steps."""
    config = context.config
    estimate = context.estimate
    layout = config.workers.model_dump(include={"pipeline_stages", "shard"})
    settings = config.flat(*LEARNING_SECTIONS, "saving") | layout
    own = {flag(name): value for name, value in settings.items() if name not in PATHS} | {
        "the data": list(context.corpus.fingerprints.values()),
        "the tokenizer": context.corpus.train_tokens,
        "the model": estimate.profile.parameters,
        "the device": estimate.plan.device,
    }
    first, *others = comm.world.all_gather_object(own)
    for rank, other in enumerate(others, 1):
        differing = [name for name in first if other.get(name) != first[name]]
        if differing:
            raise UserError(
                f"Worker {rank} differs from worker 0 in {', '.join(differing)}. Give all the same command and files."
            )


def check_can_finish(context: RunContext, comm: ProcessGroups, folder: RunFolder, steps_done: int) -> None:
    if context.config.saving.stop_at_loss and not context.held_out:
        raise UserError("--stop-at-loss needs held-out data, and this run has none. Set --holdout or --eval-data.")
    learning = context.config.learning
    remaining = range(steps_done, context.steps)
    if learning.lr and remaining and not any(learning_rate(learning, step) for step in remaining):
        raise UserError("Every step left has a learning rate of 0. Check --steps, --warmup and --schedule-steps.")
    context.estimate.check_fits()
    checkpoints = further_checkpoints(context, len(remaining), len(folder.checkpoints()))
    shortage = disk_shortage(context.estimate, context.config, folder.path, checkpoints, comm.is_main)
    if shortage:
        raise UserError(shortage)
