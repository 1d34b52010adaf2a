"""Runs a job on several ranks with torchelastic, either from this process or under `torchrun`.

On one machine, `launch_workers` has torchelastic start, watch and end the workers, and each of them calls
`run_worker`. Under `torchrun` this process is already a worker, and `joined_under_torchrun` connects it to the rest.

torchelastic cannot tell a user's error from a crash, and passes nothing from one attempt to the next. So each worker
leaves an `Outcome` beside torchelastic's error file, which says whether to try again and what to change.
"""

import json
import logging
import os
import re
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import psutil
import torch
import torch.distributed as dist

from shoestring import atomic
from shoestring.device import Device
from shoestring.distributed import rendezvous
from shoestring.distributed.groups import COLLECTIVE_TIMEOUT, OWN_RUN_ID, ProcessGroups, under_torchrun
from shoestring.distributed.rendezvous import RankInfo
from shoestring.errors import ShoestringError
from shoestring.terminal import note

# torchelastic is imported where it is used, since on Windows and macOS its import prints a warning.
if TYPE_CHECKING:
    from torch.distributed.elastic.multiprocessing.errors import ProcessFailure

RemedyFinder = Callable[[BaseException], str | None]  # It names the change of plan that would avoid an error.

# These files are in the folder of one attempt. The launcher makes the last two to give its workers an order.
_JOB_FILE = "job.json"
_OUTCOME_FILE = "outcome.json"
_SAVE_AND_STOP_FILE = "save-and-stop"
_EXIT_NOW_FILE = "exit-now"

_POLL_SECONDS = 0.05
_ORPHAN_SAVE_SECONDS = 30 * 60
_MAIN_RANK_GRACE = timedelta(seconds=10)
_LOST_PEER = re.compile(r"\.cc:\d+\].*(Connection (closed|reset) by peer|Broken pipe)")  # These are gloo's words.
_SILENT_PEER = re.compile(r"Timed out waiting \d+ms")
_HOW_TO_CONTINUE = "Any checkpoint so far is whole: continue with shoestring resume."


@dataclass(frozen=True)
class Job:
    """What the launcher tells its workers. `arguments` must be JSON, apart from paths, which arrive as strings."""

    arguments: dict[str, Any]
    device: Device
    is_restart: bool = False
    remedy: str | None = None


@dataclass(frozen=True)
class Outcome:
    """How one worker ended: with a result, with an error that a restart would only repeat, or with a crash."""

    result: Any = None
    error: str | None = None
    exit_status: int = 0
    remedy: str | None = None  # This is the change of plan that a crash calls for, if any.


def launch_workers(module: str, job: Job, count: int, max_restarts: int, signals: Sequence[int]) -> Any:
    """Runs `module` as the main module of `count` workers on this machine, and returns the result of rank 0.

    `signals` is the caller's growing list of requests to stop. Each attempt is one call of `elastic_launch`, because
    its own restarts would also follow a user's error or a stop.
    """
    restarts = 0
    while True:
        with tempfile.TemporaryDirectory(prefix="shoestring-") as scratch:
            folder = Path(scratch)
            (folder / _JOB_FILE).write_text(json.dumps(asdict(job), default=str))
            failures = _run_attempt(module, folder, count, signals)
            outcomes = _read_outcomes(folder)
        for outcome in outcomes:
            if outcome.result is not None:
                return outcome.result
        stop_status = 128 + signals[0] if signals else None
        _raise_first_error(outcomes, stop_status)
        if stop_status:
            raise ShoestringError.with_status("Stopped with nothing new saved.", stop_status)

        cause, traceback = _root_cause(failures)
        if restarts == max_restarts:
            raise ShoestringError(f"{traceback}{cause}. {_HOW_TO_CONTINUE}")
        restarts += 1
        note(f"{cause}. Restarting from the last checkpoint ({restarts} of {max_restarts}).")
        job = replace(job, is_restart=True, remedy=_first_remedy(outcomes))


def run_worker(work: Callable[[Job, ProcessGroups], Any], remedy_for: RemedyFinder) -> NoReturn:
    """Is the main function of a worker that `launch_workers` started. `work` returns a result that JSON can hold."""
    from torch.distributed.elastic.multiprocessing.errors import record

    folder = Path(sys.argv[1])
    launcher_pid = int(sys.argv[2])
    job = Job(**json.loads((folder / _JOB_FILE).read_bytes()))
    place = RankInfo.from_environment()
    store = dist.FileStore(str(folder / "store"))
    rendezvous.use_loopback_only()

    @record
    def join_and_work() -> None:
        with _following_launcher(launcher_pid, folder), _reporting_failure(place, store, remedy_for):
            comm = rendezvous.init_distributed(place, store, job.device)
            result = work(job, comm)
            comm.barrier()  # No rank may leave before rank 0 has written everything.
            _write_outcome(Outcome(result=result))

    exit_status = 1
    try:
        join_and_work()
        exit_status = 0
    except Exception as error:
        # The launcher reports a failure once for all workers, unless it is gone.
        if place.rank == 0 and not _is_running(launcher_pid):
            note(str(error))
    sys.stderr.flush()
    # An orderly exit would close the process groups, and so wait for ranks that may be dead.
    os._exit(exit_status)


@contextmanager
def joined_under_torchrun(device: Device, interface: str | None, remedy_for: RemedyFinder) -> Iterator[ProcessGroups]:
    """Connects this process to the other ranks that `torchrun` started, and disconnects it at the end."""
    _write_outcome(Outcome())  # A script may have caught the error of an earlier call, which then no longer counts.
    place = RankInfo.from_environment()
    script_uses_distributed = dist.is_initialized()
    launcher_pid = os.getppid() if dist.is_torchelastic_launched() else None
    with _following_launcher(launcher_pid), _explaining_lost_peers():
        with _reporting_failure(place, None, remedy_for):
            _raise_first_error(_outcomes_before_restart())
            store = rendezvous.meet_under_torchrun(place, interface)
        with _reporting_failure(place, store, remedy_for):
            comm = rendezvous.init_distributed(place, store, device)
            if comm.is_main and torchrun_restarts():
                most = os.environ["TORCHELASTIC_MAX_RESTARTS"]
                note(f"A worker died. Restarting from the last checkpoint ({torchrun_restarts()} of {most}).")
            with suppress(GeneratorExit):  # The caller has left a loop over the steps, which is no failure.
                yield comm
            comm.barrier()
    if not script_uses_distributed:
        dist.destroy_process_group()


def torchrun_restarts() -> int:
    """Returns how often `torchrun` has restarted this machine's workers after one of them failed."""
    return int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)) if under_torchrun() else 0


def remedy_before_restart() -> str | None:
    """Returns the change of plan that a worker on this machine asked for before `torchrun` restarted it."""
    return _first_remedy(_outcomes_before_restart())


def _run_attempt(module: str, folder: Path, count: int, signals: Sequence[int]) -> list["ProcessFailure"]:
    """Returns once no worker is left, with the failures that torchelastic saw.

    In the main thread torchelastic would take over the signal handlers for good, and kill the workers 30 seconds after
    Ctrl-C, perhaps in the middle of a save. In another thread it leaves signals alone, so it is run in one.
    """
    attempt: futures.Future[list[ProcessFailure]] = futures.Future()

    def run_agent() -> None:
        try:
            attempt.set_result(_elastic_launch(module, folder, count))
        except Exception as error:
            attempt.set_exception(error)

    threading.Thread(target=run_agent, daemon=True).start()
    try:
        while not attempt.done():
            if signals:
                (folder / _SAVE_AND_STOP_FILE).touch()
            futures.wait([attempt], _POLL_SECONDS)
    except BaseException:  # A second Ctrl-C arrives here.
        (folder / _EXIT_NOW_FILE).touch()
        futures.wait([attempt])
        raise
    return attempt.result()


def _elastic_launch(module: str, folder: Path, count: int) -> list["ProcessFailure"]:
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    # Failures are reported by `launch_workers`, in one line.
    logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.CRITICAL)
    # Without this, torchelastic would open a TCP store for the workers, which listens on every interface.
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=count,
        max_restarts=0,
        run_id=OWN_RUN_ID,
        rdzv_backend="c10d",
        rdzv_endpoint=str(folder / "rendezvous"),
        # Every keep-alive makes the file longer, and there is no other machine to read them.
        rdzv_configs={"store_type": "file", "keep_alive_interval": 3600},
        local_addr="127.0.0.1",
        logs_specs=DefaultLogsSpecs(str(folder)),
    )
    # The entry point is a command. A function would be spawned, which runs the caller's script again in each worker.
    threads = max(1, torch.get_num_threads() // count)
    defaults = {"OMP_NUM_THREADS": str(threads)}
    program, *arguments = rendezvous.python_command(module, [str(folder), str(os.getpid())], defaults)
    try:
        elastic_launch(config, program)(*arguments)
    except ChildFailedError as error:
        return list(error.failures.values())
    return []


def _root_cause(failures: Sequence["ProcessFailure"]) -> tuple[str, str]:
    """Returns a sentence about the failure that led to the others, and its traceback if it has one."""

    def recorded_traceback(failure: "ProcessFailure") -> str:
        recorded: Any = failure.message  # `record` leaves a dict. Without one, torchelastic makes up a string.
        return recorded["extraInfo"]["py_callstack"] if isinstance(recorded, dict) else ""

    def blame_order(failure: "ProcessFailure") -> tuple[bool, int, bool]:
        traceback = recorded_traceback(failure)
        ended_by_torchelastic = failure.exitcode == -signal.SIGTERM and not traceback
        only_lost_peer = _LOST_PEER.search(traceback) is not None
        return ended_by_torchelastic or only_lost_peer, failure.timestamp, bool(traceback)

    first = min(failures, key=blame_order)
    traceback = recorded_traceback(first)
    if _SILENT_PEER.search(traceback):
        return _silent_peer_cause(), ""
    if _LOST_PEER.search(traceback):
        return "Another worker died", ""
    if traceback:
        last_line = traceback.strip().splitlines()[-1]
        return f"Worker {first.local_rank} failed: {last_line[:200].rstrip('.')}", traceback
    if first.exitcode < 0:
        return f"Worker {first.local_rank} was killed by {first.signal_name()}", ""
    return f"Worker {first.local_rank} ended with status {first.exitcode}", ""


def _silent_peer_cause() -> str:
    return f"Another worker has not answered for {COLLECTIVE_TIMEOUT.seconds // 60} minutes"


@contextmanager
def _explaining_lost_peers() -> Iterator[None]:
    """Replaces the traceback of a rank whose only fault is that it lost another."""
    try:
        yield
    except RuntimeError as error:
        if _SILENT_PEER.search(str(error)):
            cause = _silent_peer_cause()
        elif _LOST_PEER.search(str(error)) or isinstance(error, dist.DistNetworkError):
            cause = "Another worker died, or another machine has stopped or cannot be reached"
        else:
            raise
        raise ShoestringError(f"{cause}. {_HOW_TO_CONTINUE}") from error


@contextmanager
def _reporting_failure(place: RankInfo, store: dist.Store | None, remedy_for: RemedyFinder) -> Iterator[None]:
    """Writes this worker's outcome if the body fails."""
    try:
        yield
    except ShoestringError as error:
        _write_outcome(Outcome(error=str(error), exit_status=error.exit_status))
        if store is not None:
            _let_main_rank_leave_first(place, store)
        raise
    except Exception as error:
        _write_outcome(Outcome(remedy=remedy_for(error)))
        raise


def _let_main_rank_leave_first(place: RankInfo, store: dist.Store) -> None:
    """torchelastic ends all workers when one fails, but after an error that they share, rank 0 writes the report."""
    with suppress(RuntimeError):  # The store has gone with its machine, or rank 0 does not share the error.
        if place.rank == 0:
            store.set("main_rank_left", "")
        elif place.rank < place.local_size:
            store.wait(["main_rank_left"], _MAIN_RANK_GRACE)


@contextmanager
def _following_launcher(launcher_pid: int | None, folder: Path | None = None) -> Iterator[None]:
    """Obeys the orders that appear in `folder`, and saves and stops if the launcher dies, so that no orphan is left."""
    ended = threading.Event()

    def follow() -> None:
        has_asked_to_stop = False
        deadline = None
        while not ended.wait(_POLL_SECONDS):
            if deadline is None and launcher_pid and not _is_running(launcher_pid):
                deadline = time.monotonic() + _ORPHAN_SAVE_SECONDS
                note(f"The launcher has ended. Process {os.getpid()} goes on until this step is saved.")
            is_overdue = deadline is not None and time.monotonic() > deadline
            if is_overdue or has_order(_EXIT_NOW_FILE):
                os._exit(1)
            must_stop = deadline is not None or has_order(_SAVE_AND_STOP_FILE)
            if must_stop and not has_asked_to_stop:
                has_asked_to_stop = True
                # The training loop takes this as a request to save. Before it has begun, the process just ends.
                signal.raise_signal(signal.SIGTERM)

    def has_order(name: str) -> bool:
        return folder is not None and (folder / name).exists()

    threading.Thread(target=follow, daemon=True).start()
    try:
        yield
    finally:
        ended.set()


def _is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _own_log_folder() -> Path | None:
    """Returns torchelastic's folder for this worker, `.../attempt_N/LOCAL_RANK`, unless it keeps none."""
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE")
    return Path(error_file).parent if error_file else None


def _write_outcome(outcome: Outcome) -> None:
    folder = _own_log_folder()
    if folder is not None:
        folder.mkdir(parents=True, exist_ok=True)  # Old temporary files may be cleared during a long run.
        atomic.write_text(folder / _OUTCOME_FILE, json.dumps(asdict(outcome), default=str))


def _read_outcomes(folder: Path) -> list[Outcome]:
    """Returns the outcomes that are anywhere under `folder`, with that of local rank 0 first."""
    return [Outcome(**json.loads(file.read_bytes())) for file in sorted(folder.rglob(_OUTCOME_FILE))]


def _outcomes_before_restart() -> list[Outcome]:
    folder = _own_log_folder()
    if folder is None or not torchrun_restarts():
        return []
    return _read_outcomes(folder.parents[1] / f"attempt_{torchrun_restarts() - 1}")


def _raise_first_error(outcomes: Sequence[Outcome], exit_status: int | None = None) -> None:
    for outcome in outcomes:
        if outcome.error is not None:
            raise ShoestringError.with_status(outcome.error, exit_status or outcome.exit_status)


def _first_remedy(outcomes: Sequence[Outcome]) -> str | None:
    return next((outcome.remedy for outcome in outcomes if outcome.remedy), None)
