"""Running `train` or `resume` in this process or, with several workers, in one process each."""

import os
import time
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import TypeAdapter

from shoestring.config import Config
from shoestring.device import has_nccl, prefer_expandable_segments, restoring_allocator_limit
from shoestring.errors import UserError
from shoestring.parallel.crew import ProcessGroups
from shoestring.parallel.seat import under_torchrun
from shoestring.parallel.supervisor import supervise
from shoestring.planning.cost import PROCESS_BYTES
from shoestring.planning.hardware import free_host_bytes
from shoestring.planning.team import ParallelDims, gpu_shortage, local_workers, visible_gpus
from shoestring.run import launch
from shoestring.run.result import Result
from shoestring.run.resuming import with_changes
from shoestring.run.stopping import stop_requests
from shoestring.run_folder import RunFolder
from shoestring.terminal import note, size


@restoring_allocator_limit()
def train(config: Config) -> Result:
    if _runs_alone(config):
        if visible_gpus(config) > 1 and not has_nccl():
            note("Only the first GPU is used, since this build of torch has no NCCL to join them.")
        return launch.start_run(config, ProcessGroups())
    folder = RunFolder.to_create(config)
    if not under_torchrun():  # there, it is for the first machine to say
        folder.check_unused()
    return _on_workers("train", folder, config.flat(), config)


@restoring_allocator_limit()
def resume(folder: RunFolder, settings: Mapping[str, Any]) -> Result:
    """`settings` are only those that were given."""
    is_elsewhere = under_torchrun() and not folder.exists  # only the first machine need have the folder
    config = Config.load(**settings) if is_elsewhere else with_changes(folder.config(), settings)
    if _runs_alone(config):
        return launch.resume_run(folder, settings, ProcessGroups())
    return _on_workers("resume", folder, settings, config)


def _runs_alone(config: Config) -> bool:
    return not under_torchrun() and local_workers(config) == 1


def _on_workers(
    command: Literal["train", "resume"], folder: RunFolder, settings: Mapping[str, Any], config: Config
) -> Result:
    count = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if under_torchrun() else local_workers(config)
    option = "torchrun's --nproc-per-node" if under_torchrun() else "--workers"
    if shortage := gpu_shortage(config, count, option):
        raise UserError(shortage)
    gpus = visible_gpus(config)
    if not under_torchrun():
        ParallelDims.of(config, count, count)  # refuses a bad layout without waiting for the workers to start
        _refuse_unless_they_can_start(count, on_gpu=gpus > 0)
    if gpus:
        prefer_expandable_segments()
    job = {"command": command, "folder": folder.path, "settings": settings, "on_gpu": gpus > 0, "began_at": time.time()}
    with stop_requests(quiet=True) as signals:
        result = supervise("shoestring.run.worker", job, count, config.workers, signals)
    return TypeAdapter(Result).validate_python(result)


def _refuse_unless_they_can_start(count: int, on_gpu: bool) -> None:
    """The workers make the plan, but too many of them would use up the RAM before they got that far."""
    needed_bytes = count * PROCESS_BYTES["cuda" if on_gpu else "cpu"]
    free_bytes = free_host_bytes(running_workers=0)
    if needed_bytes > free_bytes:
        raise UserError(
            f"This does not fit: {count} workers need {size(needed_bytes)} of RAM before they hold any of the model, "
            f"and {size(free_bytes)} is free. Lower --workers."
        )
