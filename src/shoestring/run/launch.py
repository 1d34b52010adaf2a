"""Starting a run or taking it up again. Every worker goes through the same steps, and the first keeps the folder."""

import gc
import shutil
import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from shoestring.config import Config
from shoestring.config.file import DEFAULTS_KEY
from shoestring.errors import ShoestringError, UserError
from shoestring.models.source import find_model
from shoestring.parallel.crew import Crew
from shoestring.report import reporter
from shoestring.run import checks, paths, record, replanning
from shoestring.run.result import Result
from shoestring.run.resuming import SavedRun, source_at, with_changes
from shoestring.run.session import Session
from shoestring.run.setup import Setup, set_up, survey
from shoestring.run.stopping import resume_command
from shoestring.run_folder import Checkpoint, RunFolder
from shoestring.terminal import note


@dataclass(frozen=True)
class Attempt:
    """What outlasts a restart of the workers."""

    began_at: float = field(default_factory=time.time)  # the time limit counts from here
    remedy: str | None = None  # for what ended the attempt before


def start(config: Config, crew: Crew, attempt: Attempt | None = None) -> Result:
    attempt, folder = attempt or Attempt(), RunFolder.to_create(config)
    with crew.together():
        checks.refuse_stray_momentum(config.learning)
        if crew.leads:
            folder.refuse_if_used()
            reporter.check(config.reporting)
    setup = _set_up_together(config, crew, None)
    setup = _announce(setup, crew, folder, attempt, steps_done=0)
    with ExitStack() as held:
        recorded = record.first_record(config, setup)
        return _see_through(setup, crew, folder, attempt, config, recorded, None, lock_into=held)


def take_up(folder: RunFolder, settings: Mapping[str, Any], crew: Crew, attempt: Attempt | None = None) -> Result:
    attempt = attempt or Attempt()
    with ExitStack() as held:
        with crew.together():
            if crew.leads:
                folder.recorded()  # before the lock makes a folder of a mistyped name
                held.enter_context(folder.locked())
        saved = SavedRun.read(folder, crew)
        with crew.together():
            as_here = saved.config.replace(**paths.own_paths(crew, folder))
            config = with_changes(as_here, {**settings, "out": folder.path})
            if crew.leads:
                saved.refuse_changed_settings(config)
                reporter.check(config.reporting)
                if not saved.satisfies(config):
                    saved.refuse_dead_ends(folder, config)
        if crew.from_leader(saved.satisfies(config)):
            return _already_finished(folder, saved, crew)
        setup = _set_up_together(config, crew, saved)
        if saved.satisfies(setup.config):  # only now is it known how many steps some --epochs are
            return _already_finished(folder, saved, crew)
        recorded = _record_for_resume(saved, config, setup, crew)
        steps, learning = setup.forecast.work.steps, setup.config.learning
        if steps < saved.steps_done:
            raise UserError(f"{folder.path} has already done {saved.steps_done} steps, which is more than {steps}.")
        forecast = replanning.like_before(setup.forecast, saved.recorded["plan"], saved.config.placement)
        setup = _announce(replace(setup, forecast=forecast), crew, folder, attempt, saved.steps_done)
        if saved.checkpoint:
            note(f"Continuing from step {saved.steps_done}.")
        else:
            note("Nothing was saved yet, so starting from step 0.")
        if steps != saved.recorded["steps"] and learning.schedule != "constant" and not learning.schedule_steps:
            note(f"The {learning.schedule} schedule now ends at step {steps}.")
        return _see_through(setup, crew, folder, attempt, config, recorded, saved.checkpoint)


def _record_for_resume(saved: SavedRun, asked: Config, setup: Setup, crew: Crew) -> dict[str, Any]:
    """The run's recorded facts, brought up to date. Changed data is refused unless the user has accepted it."""
    with crew.together():
        change = saved.data_change(setup)
        if change and not asked.resuming.accept_data_change:
            raise UserError(
                f"{change} To go on with the data as it now reads, from the saved weights and optimizer state, "
                f"repeat this command with --accept-data-change. Or put it back as it was, or start a new run."
            )
    recorded = saved.recorded | record.data_record(setup)
    recorded[DEFAULTS_KEY] = recorded.get(DEFAULTS_KEY, {}) | record.settled_defaults(asked, setup.config)
    if change:
        note(f"{change} Going on with the data as it now reads.")
        recorded |= {"data_changed_at": saved.steps_done, "before": None}
    elif "tokens_digest" not in saved.recorded:
        note("This run recorded only how many tokens it had, and those counts still hold.")
    return recorded


def _set_up_together(config: Config, crew: Crew, saved: SavedRun | None) -> Setup:
    hardware, team = survey(config, crew)
    # There is one plan for all. Reports may run the model, which takes every worker.
    config = config.replace(**crew.from_leader(config.flat("placement", "reporting")))
    with crew.together():
        if saved:
            source = source_at(saved.checkpoint, config, saved.recorded)
        else:
            source = find_model(config.job.model, config.model)
        setup = set_up(config, source, hardware, team, resuming=saved is not None)
    checks.refuse_disagreement(setup, crew)
    return setup


def _already_finished(folder: RunFolder, saved: SavedRun, crew: Crew) -> Result:
    step = saved.recorded["result_step"]
    note(f"{folder.path} is already finished, at step {step}. To train it further, add a higher --steps or --epochs.")
    model_step = saved.recorded.get("model_step", step)
    return Result(folder.path, folder.model_folder, step, finished=True, leads=crew.leads, model_step=model_step)


def _announce(setup: Setup, crew: Crew, folder: RunFolder, attempt: Attempt, steps_done: int) -> Setup:
    """Returns the setup with the plan that it has printed."""
    setup = replace(setup, forecast=replanning.applied(attempt.remedy, setup.forecast))
    with crew.together():
        checks.refuse_unless_it_can_finish(setup, crew, folder, steps_done)
    note("\n".join([*setup.corpus.summary(), *setup.forecast.lines()]))
    if setup.config.placement.device == "auto" and not torch.backends.cuda.is_built() and shutil.which("nvidia-smi"):
        note("This machine has an NVIDIA driver, but this torch runs only on CPUs. For the GPU, install a CUDA build.")
    return setup


def _see_through(
    setup: Setup,
    crew: Crew,
    folder: RunFolder,
    attempt: Attempt,
    asked: Config,
    recorded: dict[str, Any],
    checkpoint: Checkpoint | None,
    lock_into: ExitStack | None = None,
) -> Result:
    """A new run's folder is made and locked only once the weights have loaded, so that a mistake leaves nothing."""
    crew = crew.arranged(setup.forecast.work.team.stages)
    while True:
        try:
            session = Session(setup, crew, folder, recorded, checkpoint, attempt.began_at)
            with crew.together():
                if lock_into and crew.leads:
                    lock_into.enter_context(folder.locked())
                    folder.refuse_if_used()
            lock_into = None
            paths.remember_own_paths(asked, crew, folder)
            return session.run()
        except OSError as error:
            raise ShoestringError(
                f"Could not write to {folder.path}: {error.strerror or error}. Its checkpoints are whole. "
                f"Once that is mended: {resume_command(folder)}"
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
        source = source_at(checkpoint, setup.config, recorded)
        setup = replace(setup, forecast=forecast, source=source)
        note("\n".join(forecast.lines()))
