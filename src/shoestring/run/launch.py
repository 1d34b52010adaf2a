"""Starting a run or taking it up again. Every worker goes through the same steps, and the first keeps the folder."""

import gc
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from shoestring.config import Config
from shoestring.errors import ShoestringError, UserError
from shoestring.models.source import Source, find_model
from shoestring.optim.schedule import learning_rate
from shoestring.parallel.crew import Crew
from shoestring.report import reporter
from shoestring.run import record, replanning
from shoestring.run.cadence import refuse_unless_disk_suffices
from shoestring.run.session import Result, Session
from shoestring.run.setup import Setup, agree, set_up
from shoestring.run_folder import Checkpoint, RunFolder
from shoestring.terminal import note

_AUTO = (("precision", "auto"), ("compute", "auto"))


def start(config: Config, crew: Crew, remedy: str | None = None) -> Result:
    folder = new_run_folder(config)
    with crew.together():
        if crew.leads:
            folder.refuse_if_used()
            reporter.check(config.reporting)
        setup = set_up(config, find_model(config.job.model, config.model), len(crew.everyone), crew.local_size)
    setup = agree(setup, crew)
    setup = replace(setup, forecast=replanning.applied(remedy, setup.forecast))
    _announce(setup, crew, folder, steps_done=0)
    with ExitStack() as held:
        return _see_through(setup, crew, folder, record.first_record(setup), None, unlocked=held)


def new_run_folder(config: Config) -> RunFolder:
    if not config.job.out:
        raise UserError("Name a folder for the run with --out.")
    return RunFolder(config.job.out)


def take_up(folder: RunFolder, settings: dict[str, Any], crew: Crew, remedy: str | None = None) -> Result:
    with ExitStack() as held:
        found = None
        with crew.together():
            if crew.leads:
                folder.recorded()
                held.enter_context(folder.locked())
                found = _inspect(folder, settings)
        saved_settings, recorded, manifest = crew.from_leader(found)
        saved = Config.load(**saved_settings)
        config = with_changes(saved, settings | {"out": folder.path})
        checkpoint = manifest and Checkpoint(folder.checkpoint_path(manifest["step"]), manifest)
        if is_done(recorded, saved, config):
            return _already_finished(folder, recorded)
        with crew.together():
            if crew.leads:
                _refuse_dead_ends(folder, recorded, config, checkpoint)
        with crew.together():
            setup = set_up(config, _source(config, recorded, checkpoint), len(crew.everyone), crew.local_size)
            record.refuse_changed_data(recorded, setup)
        setup = agree(setup, crew)
        steps, steps_done = setup.forecast.work.steps, checkpoint.step if checkpoint else 0
        if is_done(recorded, saved, setup.config):
            return _already_finished(folder, recorded)
        if steps < steps_done:
            raise UserError(f"{folder.path} has already done {steps_done} steps, which is more than {steps}.")
        forecast = replanning.like_before(setup.forecast, recorded["plan"], saved.placement)
        setup = replace(setup, forecast=replanning.applied(remedy, forecast))
        _announce(setup, crew, folder, steps_done)
        note(f"Continuing from step {steps_done}." if checkpoint else "Nothing was saved yet, so starting from step 0.")
        if steps != recorded["steps"] and config.learning.schedule != "constant" and not config.learning.schedule_steps:
            note(f"The {config.learning.schedule} schedule now ends at step {steps}.")
        return _see_through(
            setup, crew, folder, recorded | {"data_fingerprints": setup.corpus.fingerprints}, checkpoint
        )


def with_changes(saved: Config, settings: dict[str, Any]) -> Config:
    # The run's own choice stands for "auto".
    given = {
        name: value
        for name, value in Config.given(**settings).items()
        if value is not None and (name, value) not in _AUTO
    }
    if "epochs" in given:
        given.setdefault("steps", None)
    return record.portable(saved.replace(**given))


def is_done(recorded: dict[str, Any], saved: Config, config: Config) -> bool:
    """Finished, and asked for nothing more."""
    same_target = (
        config.saving.stop_at_loss == saved.saving.stop_at_loss or recorded["result_step"] == recorded["steps"]
    )
    return recorded["finished"] and same_target and config.learning.steps == recorded["steps"]


def _inspect(
    folder: RunFolder, settings: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any] | None]:
    """The run's settings, its record and its newest whole checkpoint's manifest, unless `settings` contradict them."""
    recorded, saved = folder.recorded(), folder.config()
    config, checkpoint = with_changes(saved, settings), folder.newest_intact()
    record.refuse_changed_settings(record.fixed_settings(saved), config)
    if checkpoint:
        record.refuse_changed_settings(checkpoint.manifest["settings"], config)
    reporter.check(config.reporting)
    recorded["finished"] &= folder.model_folder.is_dir()
    return saved.flat(), recorded, checkpoint.manifest if checkpoint else None


def _refuse_dead_ends(
    folder: RunFolder, recorded: dict[str, Any], config: Config, checkpoint: Checkpoint | None
) -> None:
    if not checkpoint and folder.checkpoint_folders():
        raise UserError(
            f"No checkpoint of {folder.path} is whole. Restore one, or move checkpoints/ away to start over."
        )
    if not checkpoint and folder.model_folder.exists():
        raise UserError(f"{folder.path} kept no checkpoint to continue from. Start a new run with it as the model.")
    target, reached = config.saving.stop_at_loss, checkpoint.eval_loss if checkpoint else None
    if recorded["finished"] and target and reached is not None and reached < target:
        raise UserError(f"{folder.path} has reached a held-out loss of {reached:.4f}. To go on, lower --stop-at-loss.")


def _already_finished(folder: RunFolder, recorded: dict[str, Any]) -> Result:
    step = recorded["result_step"]
    note(f"{folder.path} is already finished, at step {step}. To train it further, add a higher --steps or --epochs.")
    return Result(folder.path, folder.model_folder, step, finished=True)


def _source(config: Config, recorded: dict[str, Any], checkpoint: Checkpoint | None) -> Source:
    """The checkpoint or, on a machine that does not have it, the base model."""
    if checkpoint is None or not Path(checkpoint.path).is_dir():
        return find_model(config.job.model, config.model.model_copy(update={"revision": recorded["model_revision"]}))
    kept = {name: getattr(config.model, name) for name in ("router_loss", "trust_remote_code")}
    return find_model(str(checkpoint.path), type(config.model)(**kept))


def _announce(setup: Setup, crew: Crew, folder: RunFolder, steps_done: int) -> None:
    with crew.together():
        if setup.config.saving.stop_at_loss and not setup.held_out:
            raise UserError("--stop-at-loss needs held-out data, and this run has none. Set --holdout or --eval-data.")
        learning = setup.config.learning
        remaining = range(steps_done, setup.forecast.work.steps)
        if learning.lr and remaining and not any(learning_rate(learning, step) for step in remaining):
            raise UserError("Every step left has a learning rate of 0. Check --steps, --warmup and --schedule-steps.")
        setup.forecast.refuse_unless_it_fits()
        refuse_unless_disk_suffices(setup, folder, steps_done, crew.leads)
    note("\n".join([*setup.corpus.summary(), *setup.forecast.lines()]))


def _see_through(
    setup: Setup,
    crew: Crew,
    folder: RunFolder,
    recorded: dict[str, Any],
    checkpoint: Checkpoint | None,
    unlocked: ExitStack | None = None,
) -> Result:
    """A new run's folder is `unlocked` and is made only once the weights have loaded, so a mistake leaves nothing."""
    crew = crew.arranged(setup.forecast.work.team.stages)
    while True:
        try:
            session = Session(setup, crew, folder, recorded, checkpoint)
            with crew.together():
                if unlocked and crew.leads:
                    unlocked.enter_context(folder.locked())
                    folder.refuse_if_used()
            unlocked = None
            return session.run()
        except OSError as error:
            raise ShoestringError(
                f"Could not write to {folder.path}: {error.strerror or error}. Its checkpoints are whole. "
                f"Once that is mended: {folder.command('resume')}"
            ) from error
        except Exception as error:
            remedy = replanning.remedy_for(error)
            if remedy is None or len(crew.everyone) > 1:  # several workers are started again, with the remedy
                raise
        # A step that fails halfway has updated some units and not others, so the weights are loaded again.
        session = None  # type: ignore[assignment]
        gc.collect()
        torch.cuda.empty_cache()
        checkpoint, forecast = folder.newest_intact(), replanning.applied(remedy, setup.forecast)
        setup = replace(setup, forecast=forecast, source=_source(setup.config, recorded, checkpoint))
        note("\n".join(forecast.lines()))
