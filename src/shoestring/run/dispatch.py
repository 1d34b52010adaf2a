"""Running `train` or `resume` in this process or, with several workers, in one process each."""

import json
import os
import sys
import threading
import time
import traceback
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

from shoestring import atomic
from shoestring.config import Config
from shoestring.errors import ShoestringError, UserError
from shoestring.parallel.crew import Crew
from shoestring.parallel.supervisor import Seat, supervise, under_torchrun
from shoestring.planning.hardware import prefer_expandable_segments
from shoestring.planning.team import Team, local_workers, usable_gpus
from shoestring.run import launch
from shoestring.run.replanning import remedy_for
from shoestring.run.session import Result
from shoestring.run.stopping import stop_requests
from shoestring.run_folder import RunFolder
from shoestring.terminal import notes

Command = Literal["train", "resume"]


def dispatch(command: Command, folder: RunFolder, settings: dict[str, Any]) -> Result:
    """`settings` are those that were given, with the config file's already read."""
    if command == "train" or (under_torchrun() and not folder.exists):  # only the first machine need have the folder
        config = Config.load(**settings)
    else:
        config = launch.with_changes(folder.config(), settings)
    count = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if under_torchrun() else local_workers(config)
    gpus = usable_gpus(config)
    if 0 < gpus < count:
        raise UserError(f"{count} workers need a GPU each, and this machine has {gpus}. Lower --workers.")
    if not under_torchrun():
        Team.of(config, count, count)
        if count == 1:
            return _work(command, folder, settings, Crew(), remedy=None)
        if command == "train":
            folder.refuse_if_used()
    if gpus:
        prefer_expandable_segments()
    job = {"command": command, "folder": str(folder.path), "settings": settings, "on_gpu": gpus > 0}
    with stop_requests(quiet=True) as signals:
        return Result.from_json(supervise(__name__, job, count, config.workers, signals))


def _work(command: Command, folder: RunFolder, settings: dict[str, Any], crew: Crew, remedy: str | None) -> Result:
    if command == "train":
        return launch.start(Config.load(**settings), crew, remedy)
    return launch.take_up(folder, settings, crew, remedy)


def _serve(job: dict[str, Any]) -> dict[str, Any]:
    try:
        crew, folder = Seat(**job["seat"]).join(job["on_gpu"]), RunFolder(job["folder"])
        notes.quiet = not crew.leads
        command: Command = "resume" if crew.from_leader(job["again"] and folder.exists) else job["command"]
        remedy = next(filter(None, crew.everyone.share(job["remedy"])), None)
        result = _work(command, folder, job["settings"], crew, remedy)
        crew.everyone.share(None)  # nobody leaves before the first worker has written everything
        return {"result": asdict(result)}
    except ShoestringError as error:
        return {"mistake": str(error), "status": error.exit_status}
    except Exception as error:
        return {"crash": traceback.format_exc(), "time": time.time(), "remedy": remedy_for(error)}


def _end_with_the_supervisor() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    own_job = json.loads(sys.stdin.readline())
    threading.Thread(target=_end_with_the_supervisor, daemon=True).start()
    outcome = _serve(own_job)
    atomic.write_text(Path(own_job["outcome"]), json.dumps(outcome, default=str))
    sys.stderr.flush()
    # A failure has the others ended, so one that they share is left to the first worker, which has the report to write.
    # Closing the groups politely would wait for workers that may be dead.
    os._exit("crash" in outcome or ("mistake" in outcome and own_job["seat"]["rank"] == 0))
