"""Starting a run or taking it up again, and replanning when a plan fails on the real machine."""

import gc
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch._dynamo.exc import TorchDynamoException

from shoestring.config import Config
from shoestring.errors import ShoestringError, UserError
from shoestring.models.source import Source, find_model
from shoestring.planning.forecast import Forecast
from shoestring.planning.plan import Plan
from shoestring.planning.planner import make_plan
from shoestring.report import reporter
from shoestring.run import record
from shoestring.run.cadence import refuse_unless_disk_suffices
from shoestring.run.session import Result, Session
from shoestring.run.setup import Setup, set_up
from shoestring.run_folder import Checkpoint, RunFolder
from shoestring.terminal import note

_SHRINK_AFTER_OVERFLOW = 0.88
_AUTO = (("precision", "auto"), ("compute", "auto"))


def start(config: Config) -> Result:
    if not config.job.out:
        raise UserError("Name a folder for the run with --out.")
    folder = RunFolder(config.job.out)
    folder.refuse_if_used()
    reporter.check(config.reporting)
    setup = set_up(config, find_model(config.job.model, config.model))
    _announce(setup, folder, steps_done=0)
    with ExitStack() as held:
        return _see_through(setup, folder, record.first_record(setup), None, unlocked=held)


def take_up(folder: RunFolder, settings: dict[str, Any]) -> Result | None:
    """None if the run is finished and `settings` do not extend it."""
    folder.recorded()
    with folder.locked():
        recorded, saved = folder.recorded(), Config.load(folder.config_file)
        config = _with_changes(saved, settings)
        checkpoint = next(reversed(folder.checkpoints(report=True)), None)
        record.refuse_changed_settings(record.fixed_settings(saved), config)
        if checkpoint:
            record.refuse_changed_settings(checkpoint.manifest["settings"], config)
        finished = recorded["finished"] and folder.model_folder.is_dir()
        same_target = (
            config.saving.stop_at_loss == saved.saving.stop_at_loss or recorded["result_step"] == saved.learning.steps
        )
        if finished and same_target and config.learning.steps == saved.learning.steps:
            return None
        if finished and not checkpoint:
            raise UserError(f"{folder.path} kept no checkpoint to continue from. Start a new run with it as the model.")
        reporter.check(config.reporting)
        setup = set_up(config, _source(config, recorded, checkpoint))
        record.refuse_changed_data(recorded, setup)
        steps, steps_done = setup.forecast.work.steps, checkpoint.step if checkpoint else 0
        if finished and same_target and steps == saved.learning.steps:
            return None
        if steps < steps_done:
            raise UserError(f"{folder.path} has already done {steps_done} steps, which is more than {steps}.")
        setup = replace(setup, forecast=_like_before(setup.forecast, Plan(**recorded["plan"]), saved))
        _announce(setup, folder, steps_done)
        note(
            f"Continuing from step {steps_done}." if checkpoint else "No checkpoint is whole, so starting from step 0."
        )
        if steps != saved.learning.steps and config.learning.schedule != "constant":
            note(f"The {config.learning.schedule} schedule now ends at step {steps}.")
        return _see_through(setup, folder, recorded | {"data_fingerprints": setup.corpus.fingerprints}, checkpoint)


def _with_changes(saved: Config, settings: dict[str, Any]) -> Config:
    given = Config.given(**settings)
    if "epochs" in given:
        given.setdefault("steps", None)
    # The run's own choice stands for "auto".
    return record.portable(
        saved.replace(**{name: value for name, value in given.items() if (name, value) not in _AUTO})
    )


def _source(config: Config, recorded: dict[str, Any], checkpoint: Checkpoint | None) -> Source:
    if checkpoint is None:
        pinned = config.model.model_copy(update={"revision": recorded["model_revision"]})
        return find_model(config.job.model, pinned)
    kept = {name: getattr(config.model, name) for name in ("router_loss", "trust_remote_code")}
    return find_model(str(checkpoint.path), type(config.model)(**kept))


def _like_before(forecast: Forecast, plan: Plan, saved: Config) -> Forecast:
    """The saved plan while it fits; failing that, one with its micro-batch, which dropout follows."""
    placement, budgets = forecast.placement, {"gpu_memory", "host_memory"}
    same_wishes = placement.model_dump(exclude=budgets) == saved.placement.model_dump(exclude=budgets)
    if same_wishes and plan.device == forecast.plan.device and replace(forecast, plan=plan).fits:
        return replace(forecast, plan=plan)
    same_rows = placement.model_copy(update={"micro_batch": placement.micro_batch or plan.micro_rows})
    similar = replace(forecast, plan=make_plan(forecast.work, forecast.hardware, same_rows, plan.compute))
    return similar if similar.fits and plan.device == forecast.plan.device else forecast


def _announce(setup: Setup, folder: RunFolder, steps_done: int) -> None:
    if setup.config.saving.stop_at_loss and not setup.held_out:
        raise UserError("--stop-at-loss needs held-out data, and this run has none. Set --holdout or --eval-data.")
    setup.forecast.refuse_unless_it_fits()
    refuse_unless_disk_suffices(setup, folder, steps_done)
    note("\n".join([*setup.corpus.summary(), *setup.forecast.lines()]))


def _see_through(
    setup: Setup,
    folder: RunFolder,
    recorded: dict[str, Any],
    checkpoint: Checkpoint | None,
    unlocked: ExitStack | None = None,
) -> Result:
    """A new run's folder is `unlocked` and is made only once the weights have loaded, so a mistake leaves nothing."""
    while True:
        try:
            session = Session(setup, folder, recorded, checkpoint)
            if unlocked:
                unlocked.enter_context(folder.locked())
                folder.refuse_if_used()
                unlocked = None
            return session.run()
        except torch.OutOfMemoryError:
            forecast = smaller(setup.forecast)
            note("The GPU ran out of memory, so the plan is now smaller.")
        except TorchDynamoException as error:
            if not setup.forecast.plan.compiles_update:
                raise
            forecast = _uncompiled(setup.forecast)
            note(f"Compiling failed, so this run goes on without it: {str(error).strip().splitlines()[0]}")
        except OSError as error:
            raise ShoestringError(
                f"Could not write to {folder.path}: {error.strerror or error}. Its checkpoints are whole. "
                f"Once that is mended: {folder.command('resume')}"
            ) from error
        # A step that fails halfway has updated some units and not others, so the weights are loaded again.
        session = None  # type: ignore[assignment]
        gc.collect()
        torch.cuda.empty_cache()
        checkpoint = next(reversed(folder.checkpoints()), None)
        setup = replace(setup, forecast=forecast, source=_source(setup.config, recorded, checkpoint))
        note("\n".join(forecast.lines()))


def smaller(forecast: Forecast) -> Forecast:
    planned_bytes = forecast.memory.gpu_bytes
    tighter = replace(forecast.hardware, gpu_budget_bytes=int(planned_bytes * _SHRINK_AFTER_OVERFLOW))
    reduced = replace(forecast, plan=make_plan(forecast.work, tighter, forecast.placement, forecast.plan.compute))
    if not reduced.fits or reduced.memory.gpu_bytes >= planned_bytes:
        raise ShoestringError(
            "The GPU ran out of memory, and no smaller plan fits. Free some, or lower --seq-len or --batch-tokens."
        )
    return reduced


def _uncompiled(forecast: Forecast) -> Forecast:
    placement = forecast.placement.model_copy(update={"compile": "off"})
    plan = make_plan(forecast.work, forecast.hardware, placement, forecast.plan.compute)
    plain = replace(forecast, placement=placement, plan=plan)
    plain.refuse_unless_it_fits()
    return plain
