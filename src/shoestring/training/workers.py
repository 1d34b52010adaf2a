"""One of several worker processes, as the supervisor runs it: `python -m shoestring.training.workers`.

Running `train` or `resume` in this process or, with several workers, in one process each.
"""

import io
import json
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import TypeAdapter

from shoestring import atomic
from shoestring.config import Config
from shoestring.device import has_nccl, prefer_expandable_segments, restoring_allocator_limit
from shoestring.distributed.groups import ProcessGroups, RankInfo, can_exchange, under_torchrun
from shoestring.distributed.launch import SAVING_GRACE_SECONDS, supervise
from shoestring.errors import ShoestringError, UserError
from shoestring.planner.hardware import COSTS, free_host_bytes
from shoestring.planner.plan import ParallelDims, gpu_shortage, local_workers, visible_gpus
from shoestring.run_dir import RunFolder
from shoestring.terminal import note, notes, size
from shoestring.training import run
from shoestring.training.resume import with_changes
from shoestring.training.run import remedy_for
from shoestring.training.stopping import stop_requests
from shoestring.training.trainer import Result


@restoring_allocator_limit()
def train(config: Config) -> Result:
    if _runs_alone(config):
        if visible_gpus(config) > 1 and not has_nccl():
            note("Only the first GPU is used, since this build of torch has no NCCL to join them.")
        return run.start_run(config, ProcessGroups())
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
        return run.resume_run(folder, settings, ProcessGroups())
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
        result = supervise("shoestring.training.workers", job, count, config.workers, signals)
    return TypeAdapter(Result).validate_python(result)


def _refuse_unless_they_can_start(count: int, on_gpu: bool) -> None:
    """The workers make the plan, but too many of them would use up the RAM before they got that far."""
    needed_bytes = count * COSTS["cuda" if on_gpu else "cpu"].process_bytes
    free_bytes = free_host_bytes(running_workers=0)
    if needed_bytes > free_bytes:
        raise UserError(
            f"This does not fit: {count} workers need {size(needed_bytes)} of RAM before they hold any of the model, "
            f"and {size(free_bytes)} is free. Lower --workers."
        )


def main() -> None:
    orders = io.FileIO(sys.stdin.fileno(), closefd=False)  # unbuffered, so that reading the job swallows nothing more
    job, orphaned = json.loads(orders.readline()), threading.Event()
    threading.Thread(target=_heed_the_supervisor, args=(orders, orphaned), daemon=True).start()
    comm = None
    outcome: dict[str, Any]
    try:
        seat = RankInfo(**job["seat"])
        comm = seat.join(job["on_gpu"])
        if job["on_gpu"] and not can_exchange(comm.world, torch.device("cuda", seat.local_rank)):
            outcome = {"cannot_exchange": True}
        else:
            outcome = {"result": asdict(_work(job, comm))}
    except ShoestringError as error:
        outcome = {"mistake": str(error), "status": error.exit_status}
    except Exception as error:
        outcome = {"crash": traceback.format_exc(), "time": time.time(), "remedy": remedy_for(error)}
    if orphaned.is_set():
        note(outcome.get("mistake") or outcome.get("crash") or "The run has finished.")
    else:
        atomic.write_text(Path(job["outcome"]), json.dumps(outcome, default=str))
    sys.stderr.flush()
    # A failure has the others ended, so one that they share is left to the first worker, which has the report to write.
    # Closing the groups politely would wait for workers that may be dead.
    os._exit("crash" in outcome or ("mistake" in outcome and (comm is None or comm.is_main)))


def _work(job: dict[str, Any], comm: ProcessGroups) -> Result:
    if comm.local_rank == 0 and not comm.is_main:
        note(f"Joined as worker {comm.world.rank} of {len(comm.world)}. The first machine shows the progress.")
    notes.quiet = not comm.is_main
    folder = RunFolder(job["folder"])
    attempt = run.Attempt(job["began_at"], next(filter(None, comm.world.all_gather_object(job["remedy"])), None))
    if job["command"] == "resume" or comm.broadcast_object(job["again"] and folder.exists):
        result = run.resume_run(folder, job["settings"], comm, attempt)
    else:
        result = run.start_run(Config.load(**job["settings"]), comm, attempt)
    comm.world.all_gather_object(None)  # nobody leaves before the first worker has written everything
    return result


def _heed_the_supervisor(orders: io.FileIO, orphaned: threading.Event) -> None:
    """A further line asks for a stop. The end of the pipe means that the supervisor is gone."""
    if orders.readline():
        signal.raise_signal(signal.SIGTERM)  # which saves, as Ctrl-C does, but is quiet while the worker is starting
        orders.readall()
        # torchrun kills the supervisor 30 seconds after Ctrl-C, and a large model takes longer than that to save.
        orphaned.set()
        note(f"The launcher has ended. Process {os.getpid()} goes on until this step is saved.")
        time.sleep(SAVING_GRACE_SECONDS)
    os._exit(1)


if __name__ == "__main__":
    main()
