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
from shoestring.distributed.groups import ProcessGroups
from shoestring.errors import ShoestringError, UserError
from shoestring.modeling.resolve import find_model
from shoestring.report import reporter
from shoestring.run_dir import Checkpoint, RunFolder
from shoestring.terminal import note
from shoestring.training import checks, resume
from shoestring.training.resume import SavedRun, source_at, with_changes
from shoestring.training.setup import RunContext, gather_hardware, set_up
from shoestring.training.trainer import Result, Trainer, resume_command


@dataclass(frozen=True)
class Attempt:
    """What outlasts a restart of the workers."""

    began_at: float = field(default_factory=time.time)  # the time limit counts from here
    remedy: str | None = None  # for what ended the attempt before


def start_run(config: Config, comm: ProcessGroups, attempt: Attempt | None = None) -> Result:
    attempt, folder = attempt or Attempt(), RunFolder.to_create(config)
    with comm.raise_on_all_ranks():
        checks.check_momentum(config.learning)
        if comm.is_main:
            folder.check_unused()
            reporter.check(config.reporting)
    setup = _set_up_together(config, comm, None)
    setup = _validate_and_print(setup, comm, folder, attempt, steps_done=0)
    with ExitStack() as held:
        recorded = resume.first_record(config, setup)
        return _run_with_retry(setup, comm, folder, attempt, config, recorded, None, lock_into=held)


def resume_run(
    folder: RunFolder, settings: Mapping[str, Any], comm: ProcessGroups, attempt: Attempt | None = None
) -> Result:
    attempt = attempt or Attempt()
    with ExitStack() as held:
        with comm.raise_on_all_ranks():
            if comm.is_main:
                folder.recorded()  # before the lock makes a folder of a mistyped name
                held.enter_context(folder.locked())
        saved = SavedRun.read(folder, comm)
        with comm.raise_on_all_ranks():
            as_here = saved.config.replace(**resume.own_paths(comm, folder))
            config = with_changes(as_here, {**settings, "out": folder.path})
            if comm.is_main:
                saved.check_same_settings(config)
                reporter.check(config.reporting)
                if not saved.satisfies(config):
                    saved.check_resumable(folder, config)
        if comm.broadcast_object(saved.satisfies(config)):
            return _already_finished(folder, saved, comm)
        setup = _set_up_together(config, comm, saved)
        if saved.satisfies(setup.config):  # only now is it known how many steps some --epochs are
            return _already_finished(folder, saved, comm)
        recorded = _record_for_resume(saved, config, setup, comm)
        steps, learning = setup.estimate.profile.steps, setup.config.learning
        if steps < saved.steps_done:
            raise UserError(f"{folder.path} has already done {saved.steps_done} steps, which is more than {steps}.")
        estimate = resume.reuse_saved_plan(setup.estimate, saved.recorded["plan"], saved.config.placement)
        setup = _validate_and_print(replace(setup, estimate=estimate), comm, folder, attempt, saved.steps_done)
        if saved.checkpoint:
            note(f"Continuing from step {saved.steps_done}.")
        else:
            note("Nothing was saved yet, so starting from step 0.")
        if steps != saved.recorded["steps"] and learning.schedule != "constant" and not learning.schedule_steps:
            note(f"The {learning.schedule} schedule now ends at step {steps}.")
        return _run_with_retry(setup, comm, folder, attempt, config, recorded, saved.checkpoint)


def _record_for_resume(saved: SavedRun, asked: Config, setup: RunContext, comm: ProcessGroups) -> dict[str, Any]:
    """The run's recorded facts, brought up to date. Changed data is refused unless the user has accepted it."""
    with comm.raise_on_all_ranks():
        change = saved.data_change(setup)
        if change and not asked.resuming.accept_data_change:
            raise UserError(
                f"{change} To go on with the data as it now reads, from the saved weights and optimizer state, "
                f"repeat this command with --accept-data-change. Or put it back as it was, or start a new run."
            )
    recorded = saved.recorded | resume.data_record(setup)
    recorded[DEFAULTS_KEY] = recorded.get(DEFAULTS_KEY, {}) | resume.settled_defaults(asked, setup.config)
    if change:
        note(f"{change} Going on with the data as it now reads.")
        recorded |= {"data_changed_at": saved.steps_done, "before": None}
    elif "tokens_digest" not in saved.recorded:
        note("This run recorded only how many tokens it had, and those counts still hold.")
    return recorded


def _set_up_together(config: Config, comm: ProcessGroups, saved: SavedRun | None) -> RunContext:
    hardware, parallel_dims = gather_hardware(config, comm)
    # There is one plan for all. Reports may run the model, which takes every worker.
    config = config.replace(**comm.broadcast_object(config.flat("placement", "reporting")))
    with comm.raise_on_all_ranks():
        if saved:
            source = source_at(saved.checkpoint, config, saved.recorded)
        else:
            source = find_model(config.job.model, config.model)
        setup = set_up(config, source, hardware, parallel_dims, resuming=saved is not None)
    checks.check_workers_agree(setup, comm)
    return setup


def _already_finished(folder: RunFolder, saved: SavedRun, comm: ProcessGroups) -> Result:
    step = saved.recorded["result_step"]
    note(f"{folder.path} is already finished, at step {step}. To train it further, add a higher --steps or --epochs.")
    model_step = saved.recorded.get("model_step", step)
    return Result(folder.path, folder.model_folder, step, finished=True, is_main=comm.is_main, model_step=model_step)


def _validate_and_print(
    setup: RunContext, comm: ProcessGroups, folder: RunFolder, attempt: Attempt, steps_done: int
) -> RunContext:
    """Returns the setup with the plan that it has printed."""
    setup = replace(setup, estimate=resume.replan(attempt.remedy, setup.estimate))
    with comm.raise_on_all_ranks():
        checks.check_can_finish(setup, comm, folder, steps_done)
    note("\n".join([*setup.corpus.summary(), *setup.estimate.lines()]))
    if setup.config.placement.device == "auto" and not torch.backends.cuda.is_built() and shutil.which("nvidia-smi"):
        note("This machine has an NVIDIA driver, but this torch runs only on CPUs. For the GPU, install a CUDA build.")
    return setup


def _run_with_retry(
    setup: RunContext,
    comm: ProcessGroups,
    folder: RunFolder,
    attempt: Attempt,
    asked: Config,
    recorded: dict[str, Any],
    checkpoint: Checkpoint | None,
    lock_into: ExitStack | None = None,
) -> Result:
    """A new run's folder is made and locked only once the weights have loaded, so that a mistake leaves nothing."""
    comm = comm.build_groups(setup.estimate.profile.parallel_dims.stages)
    while True:
        try:
            session = Trainer(setup, comm, folder, recorded, checkpoint, attempt.began_at)
            with comm.raise_on_all_ranks():
                if lock_into and comm.is_main:
                    lock_into.enter_context(folder.locked())
                    folder.check_unused()
            lock_into = None
            resume.remember_own_paths(asked, comm, folder)
            return session.run()
        except OSError as error:
            raise ShoestringError(
                f"Could not write to {folder.path}: {error.strerror or error}. Its checkpoints are whole. "
                f"Once that is mended: {resume_command(folder)}"
            ) from error
        except Exception as error:
            remedy = resume.remedy_for(error)
            if remedy is None or len(comm.world) > 1:  # several workers are started again, with the remedy
                raise
        # A step that fails halfway has updated some units and not others, so the weights are loaded again.
        session = None  # type: ignore[assignment]
        gc.collect()
        torch.cuda.empty_cache()
        checkpoint, estimate = folder.newest_intact(), resume.replan(remedy, setup.estimate)
        source = source_at(checkpoint, setup.config, recorded)
        setup = replace(setup, estimate=estimate, source=source)
        note("\n".join(estimate.lines()))
