"""Starting a run or resuming one, and trying again with another plan if the first fails on the real machine.

Every rank goes through the same steps, and the first one keeps the run folder. A run is a generator of its steps, which
`start_run` and `resume_run` drive to the end, and which `workers.run_steps` hands to the user.
"""

import gc
import re
import shutil
import time
from collections.abc import Generator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from shoestring.compat import is_compiler_failure
from shoestring.config import Config
from shoestring.config.file import DEFAULTS_KEY
from shoestring.distributed.groups import ProcessGroups
from shoestring.errors import ShoestringError, UserError
from shoestring.modeling.resolve import find_model
from shoestring.planner.report import PlanEstimate
from shoestring.planner.search import make_plan
from shoestring.report import reporter
from shoestring.run_dir import Checkpoint, RunFolder
from shoestring.terminal import note
from shoestring.training import checks, resume
from shoestring.training.evaluate import Evaluation
from shoestring.training.metrics import StepResult
from shoestring.training.resume import SavedRun, source_at, with_changes
from shoestring.training.setup import RunContext, gather_hardware, set_up
from shoestring.training.stopping import resume_command
from shoestring.training.trainer import Result, Trainer

_SHRINK_AFTER_OVERFLOW = 0.88

Steps = Generator[StepResult, None, Result]


@dataclass(frozen=True)
class Attempt:
    """What outlasts a restart of the workers."""

    began_at: float = field(default_factory=time.time)  # The time limit counts from here.
    remedy: str | None = None  # This is how `replan` should answer what ended the attempt before.


def start_run(config: Config, comm: ProcessGroups, attempt: Attempt | None = None) -> Result:
    return _run_to_the_end(new_run(config, comm, attempt or Attempt()))


def resume_run(
    folder: RunFolder, settings: Mapping[str, Any], comm: ProcessGroups, attempt: Attempt | None = None
) -> Result:
    """`settings` are only those that the user gave to `resume`."""
    return _run_to_the_end(resumed_run(folder, settings, comm, attempt or Attempt()))


def _run_to_the_end(steps: Steps) -> Result:
    while True:
        try:
            next(steps)
        except StopIteration as end:
            return end.value


def new_run(config: Config, comm: ProcessGroups, attempt: Attempt) -> Steps:
    folder = RunFolder.to_create(config)
    with comm.raise_on_all_ranks():
        checks.check_momentum(config.learning)
        if comm.is_main:
            folder.check_unused()
            reporter.check(config.reporting)
    context = _set_up_on_all_ranks(config, comm, None)
    context = _validate_and_print(context, comm, folder, attempt, steps_done=0)
    recorded = resume.first_record(config, context)
    with ExitStack() as locks:
        return (yield from _run_with_retry(context, comm, folder, attempt, config, recorded, None, lock_into=locks))


def resumed_run(folder: RunFolder, settings: Mapping[str, Any], comm: ProcessGroups, attempt: Attempt) -> Steps:
    with ExitStack() as locks:
        with comm.raise_on_all_ranks():
            if comm.is_main:
                # This refuses a mistyped name, of which the lock would otherwise make a folder.
                folder.recorded()
                locks.enter_context(folder.locked())
        saved = SavedRun.read(folder, comm)
        config = _config_for_resume(folder, saved, settings, comm)
        # Data that is named again must be read, to see that it is what the finished run was trained on.
        if comm.broadcast_object(saved.satisfies(config) and not settings.get("data")):
            return _already_finished(folder, saved, comm)

        context = _set_up_on_all_ranks(config, comm, saved)
        # Only now that the data is read is it known how many steps some --epochs are.
        if saved.satisfies(context.config):
            with comm.raise_on_all_ranks():
                change = saved.data_change(context)
                if change:
                    raise UserError(f"{change} {folder.path} is finished, so start a new run for this data.")
            return _already_finished(folder, saved, comm)
        if context.steps < saved.steps_done:
            raise UserError(
                f"{folder.path} has already done {saved.steps_done} steps, which is more than {context.steps}."
            )
        recorded = _record_for_resume(saved, config, context, comm)
        if recorded.get("data_changed_at"):
            context = _without_drawn_splits(context)

        estimate = resume.reuse_saved_plan(context.estimate, saved.recorded["plan"], saved.config.placement)
        context = _validate_and_print(replace(context, estimate=estimate), comm, folder, attempt, saved.steps_done)
        _say_where_it_resumes(saved, context)
        return (yield from _run_with_retry(context, comm, folder, attempt, config, recorded, saved.checkpoint))


def _config_for_resume(folder: RunFolder, saved: SavedRun, settings: Mapping[str, Any], comm: ProcessGroups) -> Config:
    """Returns the run's settings with this machine's paths and the user's changes, unless those are refused."""
    with comm.raise_on_all_ranks():
        on_this_machine = saved.config.replace(**resume.own_paths(comm, folder))
        config = with_changes(on_this_machine, {**settings, "out": folder.path})
        if comm.is_main:
            saved.check_same_settings(config)
            reporter.check(config.reporting)
            if not saved.satisfies(config):
                saved.check_resumable(folder, config)
    return config


def _record_for_resume(saved: SavedRun, asked: Config, context: RunContext, comm: ProcessGroups) -> dict[str, Any]:
    """Returns the run's recorded facts, brought up to date. Changed data is refused unless the user accepts it."""
    with comm.raise_on_all_ranks():
        change = saved.data_change(context)
        if change and not asked.resuming.accept_data_change:
            raise UserError(
                f"{change} To go on with the data as it now reads, from the saved weights and optimizer state, "
                f"repeat this command with --accept-data-change. Or put it back as it was, or start a new run."
            )
    recorded = saved.recorded | resume.data_record(context)
    recorded[DEFAULTS_KEY] = recorded.get(DEFAULTS_KEY, {}) | resume.settled_defaults(asked, context.config)
    if change:
        note(f"{change} Going on with the data as it now reads.")
        recorded |= {"data_changed_at": saved.steps_done, "before": None}
    elif "tokens_digest" not in saved.recorded:
        note("This run recorded only how many tokens it had, and those counts still hold.")
    return recorded


def _without_drawn_splits(context: RunContext) -> RunContext:
    """Rows that are drawn from changed data may have been trained on before the change, so they are not scored."""
    data = context.config.data
    if context.held_out and not data.eval_data:
        note(
            "Nothing is scored as held out, since steps before the data changed may have trained on those rows. "
            "For a score, name other data with --eval-data."
        )
        context = replace(context, held_out={})
    if not data.test_data:
        context = replace(context, test={})
    return context


def _say_where_it_resumes(saved: SavedRun, context: RunContext) -> None:
    if saved.checkpoint:
        note(f"Continuing from step {saved.steps_done}.")
    else:
        note("Nothing was saved yet, so starting from step 0.")
    learning = context.config.learning
    schedule_follows_length = learning.schedule != "constant" and not learning.schedule_steps
    if schedule_follows_length and context.steps != saved.recorded["steps"]:
        note(f"The {learning.schedule} schedule now ends at step {context.steps}.")


def _set_up_on_all_ranks(config: Config, comm: ProcessGroups, saved: SavedRun | None) -> RunContext:
    hardware, parallel_dims = gather_hardware(config, comm)
    # There is one plan for all. Reports may run the model, which takes every rank.
    config = config.replace(**comm.broadcast_object(config.flat("placement", "reporting")))
    with comm.raise_on_all_ranks():
        if saved:
            source = source_at(saved.checkpoint, config, saved.recorded)
        else:
            source = find_model(config.job.model, config.model)
        context = set_up(config, source, hardware, parallel_dims, resuming=saved is not None)
    checks.check_workers_agree(context, comm)
    return context


def _already_finished(folder: RunFolder, saved: SavedRun, comm: ProcessGroups) -> Result:
    recorded = saved.recorded
    step = recorded["result_step"]
    note(f"{folder.path} is already finished, at step {step}. To train it further, add a higher --steps or --epochs.")
    return Result(
        run=folder.path,
        model=folder.model_folder,
        step=step,
        finished=True,
        before=Evaluation.from_json(recorded["before"]),
        after=Evaluation.from_json(recorded.get("after")),
        test=Evaluation.from_json(recorded.get("test")),
        is_main=comm.is_main,
        model_step=recorded.get("model_step", step),
    )


def _validate_and_print(
    context: RunContext, comm: ProcessGroups, folder: RunFolder, attempt: Attempt, steps_done: int
) -> RunContext:
    """Refuses a run that could not finish, and prints its data and plan. Returns the context with that plan."""
    context = replace(context, estimate=replan(attempt.remedy, context.estimate))
    with comm.raise_on_all_ranks():
        checks.check_can_finish(context, comm, folder, steps_done)
    note("\n".join([*context.corpus.summary(), *context.estimate.lines()]))
    if context.config.placement.device == "auto" and not torch.backends.cuda.is_built() and shutil.which("nvidia-smi"):
        note("This machine has an NVIDIA driver, but this torch runs only on CPUs. For the GPU, install a CUDA build.")
    return context


def _run_with_retry(
    context: RunContext,
    comm: ProcessGroups,
    folder: RunFolder,
    attempt: Attempt,
    asked: Config,
    recorded: dict[str, Any],
    checkpoint: Checkpoint | None,
    lock_into: ExitStack | None = None,
) -> Steps:
    """Runs a Trainer, and another with a new plan if that one runs out of memory or fails to compile.

    A new run's folder is made, and locked into `lock_into`, only once the weights have loaded, so that a mistake
    leaves nothing behind.
    """
    comm = comm.build_groups(context.estimate.workload.parallel_dims.stages)
    while True:
        trainer = None
        try:
            trainer = Trainer(context, comm, folder, recorded, checkpoint, attempt.began_at)
            with comm.raise_on_all_ranks():
                if lock_into and comm.is_main:
                    lock_into.enter_context(folder.locked())
                    folder.check_unused()
            lock_into = None
            resume.remember_own_paths(asked, comm, folder)
            return (yield from trainer.steps())
        except OSError as error:
            raise ShoestringError(
                f"Could not write to {folder.path}: {error.strerror or error}. Its checkpoints are whole. "
                f"Once that is mended: {resume_command(folder)}"
            ) from error
        except Exception as error:
            remedy = remedy_for(error)
            # Several workers are all started again instead, and are given the remedy.
            if remedy is None or len(comm.world) > 1:
                raise

        # A step that fails halfway has updated some layers and not others, so the weights are loaded again.
        del trainer
        gc.collect()
        context.estimate.plan.backend.empty_cache()
        checkpoint = folder.newest_intact()
        source = source_at(checkpoint, context.config, recorded)
        context = replace(context, estimate=replan(remedy, context.estimate), source=source)
        note("\n".join(context.estimate.lines()))


def remedy_for(error: BaseException) -> str | None:
    """Names the change of plan that may avoid this error, if there is one."""
    # cuBLAS and Triton take memory outside torch's allocator, and fail with types of their own.
    if isinstance(error, torch.OutOfMemoryError) or re.search("out of memory|ALLOC_FAILED", str(error)):
        return "smaller"
    if is_compiler_failure(error):
        note(f"Compiling failed: {str(error).strip().splitlines()[0]}")
        return "uncompiled"
    return None


def replan(remedy: str | None, estimate: PlanEstimate) -> PlanEstimate:
    match remedy:
        case "smaller":
            note("The GPU ran out of memory, so the plan is now smaller.")
            return smaller(estimate)
        case "uncompiled":
            if not estimate.plan.uses_compiler:
                raise ShoestringError("The model compiles a part of itself, and that failed. Install a C compiler.")
            note("The run goes on without compiling.")
            placement = estimate.placement.model_copy(update={"compile": "off"})
            plan = make_plan(estimate.workload, estimate.hardware, placement, estimate.plan.asked_compute)
            estimate = replace(estimate, placement=placement, plan=plan)
            estimate.check_fits()
    return estimate


def smaller(estimate: PlanEstimate) -> PlanEstimate:
    """Plans again for less GPU memory than the plan that overflowed was expected to take."""
    planned_bytes = estimate.memory.gpu_bytes
    tighter = replace(estimate.hardware, gpu_budget_bytes=int(planned_bytes * _SHRINK_AFTER_OVERFLOW))
    reduced = replace(
        estimate, plan=make_plan(estimate.workload, tighter, estimate.placement, estimate.plan.asked_compute)
    )
    if not reduced.fits or reduced.memory.gpu_bytes >= planned_bytes:
        raise ShoestringError(
            "The GPU ran out of memory, and no smaller plan fits. Free some, or lower --seq-len or --batch-tokens."
        )
    return reduced
