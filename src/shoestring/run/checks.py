"""The runs that are refused before any weight loads."""

from shoestring.config import LEARNING_SECTIONS, flag
from shoestring.config.sections import Learning
from shoestring.errors import UserError
from shoestring.optim.schedule import learning_rate
from shoestring.parallel.crew import Crew
from shoestring.run.disk_room import disk_shortage, further_checkpoints
from shoestring.run.paths import PATHS
from shoestring.run.setup import Setup
from shoestring.run_folder import RunFolder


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
    checkpoints = further_checkpoints(setup, len(remaining), len(folder.checkpoints()))
    if shortage := disk_shortage(setup.forecast, setup.config, folder.path, checkpoints, crew.leads):
        raise UserError(shortage)
