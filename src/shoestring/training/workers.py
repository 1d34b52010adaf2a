"""Decides where a run's steps are taken: in this process alone, on workers that it launches, or under `torchrun`.

On every rank the work is the same call into `run.py`. This module is also the main module of the launched workers.
"""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any, Literal

import psutil
from pydantic import TypeAdapter

from shoestring.config import Config
from shoestring.device import Device, has_nccl, restoring_allocator_limit
from shoestring.distributed import launch
from shoestring.distributed.groups import ProcessGroups, under_torchrun
from shoestring.distributed.rendezvous import RankInfo, check_interface
from shoestring.errors import UserError
from shoestring.planner.hardware import COSTS, free_host_bytes
from shoestring.planner.plan import ParallelDims, gpu_shortage, local_workers, visible_gpus
from shoestring.run_dir import RunFolder
from shoestring.terminal import note, notes, size
from shoestring.training import run
from shoestring.training.resume import with_changes
from shoestring.training.run import remedy_for
from shoestring.training.stopping import stop_requests
from shoestring.training.trainer import Result

Command = Literal["train", "resume"]


@restoring_allocator_limit()
def train(config: Config) -> Result:
    """Starts a new run on as many ranks as the config or `torchrun` asks for."""
    if under_torchrun():
        return _run_under_torchrun("train", RunFolder.to_create(config), config.flat(), config)
    if local_workers(config) > 1:
        folder = RunFolder.to_create(config)
        folder.check_unused()
        return _run_on_workers("train", folder, config.flat(), config)
    if visible_gpus(config) > 1 and not has_nccl():
        note("Only the first GPU is used, since this build of torch has no NCCL to join them.")
    return run.start_run(config, ProcessGroups())


@restoring_allocator_limit()
def resume(folder: RunFolder, settings: Mapping[str, Any]) -> Result:
    """Continues a run. `settings` are only those that the user gave this time."""
    config = config_to_resume(folder, settings)
    if under_torchrun():
        return _run_under_torchrun("resume", folder, settings, config)
    if local_workers(config) > 1:
        return _run_on_workers("resume", folder, settings, config)
    return run.resume_run(folder, settings, ProcessGroups())


def run_steps(config: Config, resume_with: Mapping[str, Any] | None = None) -> run.Steps:
    """Trains in this process, and yields each step. Closing the generator saves a checkpoint and model/.

    Given `resume_with`, it goes on with the run that `config` names as its folder, under those settings.
    """
    if not under_torchrun() and (config.workers.workers or 1) > 1:
        raise UserError(
            "`steps` trains in the calling process, so it takes one worker. "
            "For several, use `train`, or start the script with torchrun."
        )
    folder = RunFolder.to_create(config)
    with restoring_allocator_limit(), joined_ranks(config) as comm:
        attempt = _current_attempt(comm)
        if resume_with is not None:
            return (yield from run.resumed_run(folder, resume_with, comm, attempt))
        if _continues_after_restart(comm, folder):
            return (yield from run.resumed_run(folder, config.flat(), comm, attempt))
        return (yield from run.new_run(config, comm, attempt))


def config_to_resume(folder: RunFolder, settings: Mapping[str, Any]) -> Config:
    """Returns enough of the config to start the ranks. Under `torchrun`, only the first machine has the run folder."""
    if under_torchrun() and not folder.exists:
        return Config.load(**settings)
    return with_changes(folder.config(), settings)


@contextmanager
def joined_ranks(config: Config) -> Iterator[ProcessGroups]:
    """Yields the groups of a run in this process: those of all ranks under `torchrun`, and otherwise of one."""
    if not under_torchrun():
        yield ProcessGroups()
        return
    _check_enough_gpus(config, RankInfo.from_environment().local_size, "torchrun's --nproc-per-node")
    with launch.joined_under_torchrun(_device(config), config.workers.interface, remedy_for) as comm:
        if comm.local_rank == 0 and not comm.is_main:
            note(f"Joined as worker {comm.world.rank} of {len(comm.world)}. The first machine shows the progress.")
        with _quiet_unless_main(comm):
            yield comm


def _current_attempt(comm: ProcessGroups) -> run.Attempt:
    """Returns what a run in this process takes over from before a restart by `torchrun`. Every rank calls it."""
    remedies = comm.world.all_gather_object(launch.remedy_before_restart())
    remedy = next((remedy for remedy in remedies if remedy), None)
    torchrun = psutil.Process().parent() if launch.torchrun_restarts() else None
    began_at = torchrun.create_time() if torchrun else time.time()
    return run.Attempt(began_at, remedy)


def _continues_after_restart(comm: ProcessGroups, folder: RunFolder) -> bool:
    """Says whether `torchrun` has restarted a new run that had already made its folder. Every rank calls it."""
    was_restarted = any(comm.world.all_gather_object(launch.torchrun_restarts() > 0))
    return comm.broadcast_object(was_restarted and folder.exists)


def _run_under_torchrun(command: Command, folder: RunFolder, settings: Mapping[str, Any], config: Config) -> Result:
    from torch.distributed.elastic.multiprocessing.errors import record

    @record
    def join_and_run() -> Result:
        with joined_ranks(config) as comm:
            attempt = _current_attempt(comm)
            if command == "resume" or _continues_after_restart(comm, folder):
                return run.resume_run(folder, settings, comm, attempt)
            return run.start_run(config, comm, attempt)

    result = join_and_run()
    assert result is not None  # `record` gives None only if the function calls `sys.exit(0)`.
    return result


def _run_on_workers(command: Command, folder: RunFolder, settings: Mapping[str, Any], config: Config) -> Result:
    # These mistakes are refused without waiting for the workers to start.
    count = local_workers(config)
    _check_enough_gpus(config, count, "--workers")
    ParallelDims.of(config, count, count)
    _check_ram_to_start(count, _device(config))
    check_interface(config.workers.interface)

    arguments = {"command": command, "folder": folder.path, "settings": dict(settings), "began_at": time.time()}
    job = launch.Job(arguments, _device(config))
    with stop_requests(quiet=True) as signals:
        result = launch.launch_workers(__name__, job, count, config.workers.max_restarts, signals)
    return TypeAdapter(Result).validate_python(result)


def _run_job(job: launch.Job, comm: ProcessGroups) -> dict[str, Any]:
    """Is what each worker of `_run_on_workers` does."""
    folder = RunFolder(job.arguments["folder"])
    settings = job.arguments["settings"]
    attempt = run.Attempt(job.arguments["began_at"], job.remedy)
    with _quiet_unless_main(comm):
        # A new run that failed before it had made its folder starts again instead.
        continues = comm.broadcast_object(job.is_restart and folder.exists)
        if job.arguments["command"] == "resume" or continues:
            return asdict(run.resume_run(folder, settings, comm, attempt))
        return asdict(run.start_run(Config.load(**settings), comm, attempt))


@contextmanager
def _quiet_unless_main(comm: ProcessGroups) -> Iterator[None]:
    was_quiet = notes.quiet
    notes.quiet = was_quiet or not comm.is_main
    try:
        yield
    finally:
        notes.quiet = was_quiet


def _device(config: Config) -> Device:
    return "cuda" if visible_gpus(config) else "cpu"


def _check_enough_gpus(config: Config, local_size: int, option: str) -> None:
    shortage = gpu_shortage(config, local_size, option)
    if shortage:
        raise UserError(shortage)


def _check_ram_to_start(count: int, device: Device) -> None:
    """The workers make the plan, but too many of them would use up the RAM before they got that far."""
    needed_bytes = count * COSTS[device].process_bytes
    free_bytes = free_host_bytes(running_workers=0)
    if needed_bytes > free_bytes:
        raise UserError(
            f"This does not fit: {count} workers need {size(needed_bytes)} of RAM before they hold any of the model, "
            f"and {size(free_bytes)} is free. Lower --workers."
        )


if __name__ == "__main__":
    launch.run_worker(_run_job, remedy_for)
