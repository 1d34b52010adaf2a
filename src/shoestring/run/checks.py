"""The runs that are refused before any weight loads."""

from shoestring.config import LEARNING_SECTIONS, flag
from shoestring.config.sections import OptimizerConfig
from shoestring.errors import UserError
from shoestring.optim.schedule import learning_rate
from shoestring.parallel.crew import ProcessGroups
from shoestring.run.disk_room import disk_shortage, further_checkpoints
from shoestring.run.paths import PATHS
from shoestring.run.setup import RunContext
from shoestring.run_folder import RunFolder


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
    learning, remaining = setup.config.learning, range(steps_done, setup.estimate.profile.steps)
    if learning.lr and remaining and not any(learning_rate(learning, step) for step in remaining):
        raise UserError("Every step left has a learning rate of 0. Check --steps, --warmup and --schedule-steps.")
    setup.estimate.check_fits()
    checkpoints = further_checkpoints(setup, len(remaining), len(folder.checkpoints()))
    if shortage := disk_shortage(setup.estimate, setup.config, folder.path, checkpoints, comm.is_main):
        raise UserError(shortage)
