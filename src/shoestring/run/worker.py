"""One of several worker processes, as the supervisor runs it: `python -m shoestring.run.worker`."""

import io
import json
import os
import signal
import sys
import threading
import time
import traceback
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from shoestring import atomic
from shoestring.config import Config
from shoestring.errors import ShoestringError
from shoestring.parallel.crew import ProcessGroups
from shoestring.parallel.seat import RankInfo, can_exchange
from shoestring.parallel.supervisor import SAVING_GRACE_SECONDS
from shoestring.run import launch
from shoestring.run.replanning import remedy_for
from shoestring.run.result import Result
from shoestring.run_folder import RunFolder
from shoestring.terminal import note, notes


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
    attempt = launch.Attempt(job["began_at"], next(filter(None, comm.world.all_gather_object(job["remedy"])), None))
    if job["command"] == "resume" or comm.broadcast_object(job["again"] and folder.exists):
        result = launch.resume_run(folder, job["settings"], comm, attempt)
    else:
        result = launch.start_run(Config.load(**job["settings"]), comm, attempt)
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
