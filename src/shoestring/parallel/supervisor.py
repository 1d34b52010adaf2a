"""Starting this machine's workers, ending them all when one dies, and starting them again.

Under torchrun each of its processes supervises one worker, and they tell each other of a death through torchrun's
store.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist

from shoestring.config.sections import Workers
from shoestring.errors import ShoestringError, UserError
from shoestring.parallel.crew import Crew, Group
from shoestring.terminal import note

_POLL_SECONDS = 0.05
_GRACE_SECONDS = 2.0  # for the others to say what they know before they are killed
_ROLL_CALL_SECONDS = 30.0
_PATIENCE = timedelta(hours=2)  # a worker may wait this long while another prepares data or saves


def under_torchrun() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) > 1 and "RANK" in os.environ


@dataclass(frozen=True)
class Seat:
    """A worker's place in one attempt."""

    rank: int
    size: int
    local_rank: int
    local_size: int
    meeting: str  # a file on one machine; under torchrun, a prefix in its store

    def join(self, on_gpu: bool) -> Crew:
        if under_torchrun():
            address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
            store: dist.Store = dist.PrefixStore(self.meeting, dist.TCPStore(*address, timeout=_PATIENCE))
        else:
            store = dist.FileStore(self.meeting, self.size)
        if on_gpu:
            torch.cuda.set_device(self.local_rank)
        backend = "cpu:gloo,cuda:nccl" if on_gpu else "gloo"
        dist.init_process_group(backend, store=store, rank=self.rank, world_size=self.size, timeout=_PATIENCE)
        return Crew(Group(tuple(range(self.size)), self.rank), self.local_rank, self.local_size, patience=_PATIENCE)


def supervise(module: str, job: Mapping[str, Any], local_size: int, settings: Workers, signals: list[int]) -> Any:
    """Runs `python -m module` for each worker, and returns the first one's result.

    A worker reads its job from stdin, and leaves a result, a mistake or a crash in the file that the job names.
    """
    remedy, restarts = None, 0
    with tempfile.TemporaryDirectory() as scratch:
        store, prefix = _torchrun_store() if under_torchrun() else (None, scratch)
        while True:
            meeting = f"{prefix}/{restarts}"
            again = restarts > 0 or int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)) > 0
            seats = _seats(local_size, meeting)
            files = [Path(scratch, f"{restarts}-{seat.rank}.json") for seat in seats]
            jobs = [
                {**job, "seat": vars(seat), "again": again, "remedy": remedy, "outcome": str(file)}
                for seat, file in zip(seats, files, strict=True)
            ]
            with _workers(module, jobs, _environment(settings, seats[0].local_size)) as workers:
                statuses = _watch(workers, signals, store, f"{meeting}/died")
            outcomes: list[dict[str, Any]] = [json.loads(file.read_bytes()) if file.exists() else {} for file in files]
            if "result" in outcomes[0]:
                return outcomes[0]["result"]
            stopped = signals and 128 + signals[0]
            for outcome in outcomes:
                if "mistake" in outcome:
                    raise ShoestringError.with_status(outcome["mistake"], stopped or outcome["status"])
            if stopped:
                raise ShoestringError.with_status("Stopped before the next step began.", stopped)
            cause, details = _cause(seats, statuses, outcomes)
            remedy = next((outcome["remedy"] for outcome in outcomes if outcome.get("remedy")), None)
            advice = "Any checkpoint so far is whole: continue with shoestring resume."
            if (restarts := restarts + 1) > settings.max_restarts:
                raise ShoestringError(f"{details}{cause}. {advice}")
            if store is not None and not _all_present(store, f"{meeting}/present", seats[0].size):
                raise ShoestringError(
                    f"{details}{cause}, and another machine has stopped or cannot be reached. {advice}"
                )
            if seats[0].local_rank == 0:
                note(f"{cause}. Restarting from the last checkpoint ({restarts} of {settings.max_restarts}).")


def _torchrun_store() -> tuple[dist.Store, str]:
    store, rank, _ = next(dist.rendezvous("env://", timeout=_PATIENCE))
    prefix = f"shoestring/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    return store, f"{prefix}/{store.add(f'{prefix}/calls/{rank}', 1)}"  # a script may train more than once


def _seats(local_size: int, meeting: str) -> list[Seat]:
    if not under_torchrun():
        return [Seat(rank, local_size, rank, local_size, meeting) for rank in range(local_size)]
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return [Seat(rank, size, int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1)), meeting)]


def _environment(settings: Workers, local_size: int) -> dict[str, str]:
    interface = settings.interface
    if interface and interface not in psutil.net_if_addrs():
        raise UserError(f"This machine has no interface {interface}. It has {', '.join(psutil.net_if_addrs())}.")
    if not under_torchrun():
        interface = "lo0" if sys.platform == "darwin" else "lo"
    chosen = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), interface) if interface else {}
    threads = {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // local_size))}
    return threads | os.environ | chosen | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}


@contextmanager
def _workers(
    module: str, jobs: Sequence[Mapping[str, Any]], environment: dict[str, str]
) -> Iterator[list[subprocess.Popen[str]]]:
    with ExitStack() as running:
        workers = []
        for job in jobs:
            # In a session of its own, it hears of Ctrl-C only from here. When its stdin ends, so does it.
            command = [sys.executable, "-P", "-m", module]
            worker = subprocess.Popen(
                command, stdin=subprocess.PIPE, env=environment, text=True, start_new_session=True
            )
            running.enter_context(worker)
            running.callback(worker.kill)
            print(json.dumps(job, default=str), file=worker.stdin, flush=True)
            workers.append(worker)
        yield workers


def _watch(
    workers: list[subprocess.Popen[str]], signals: list[int], store: dist.Store | None, key: str
) -> list[int | None]:
    """Until all have ended or one has died, here or on another machine. Returns their exit statuses so far."""
    deadline, forwarded = None, False
    while True:
        statuses = [worker.poll() for worker in workers]
        if store is not None and any(statuses) and deadline is None:
            with suppress(dist.DistError):  # the machine that holds the store may be gone
                store.set(key, "")
        if None not in statuses or (deadline is not None and time.monotonic() > deadline):
            return statuses
        if deadline is None and (any(statuses) or _announced(store, key)):
            deadline = time.monotonic() + _GRACE_SECONDS
        if signals and not forwarded:
            forwarded = True
            for worker in workers:
                worker.terminate()  # which saves, as Ctrl-C does, but is quiet while a worker is still starting
        time.sleep(_POLL_SECONDS)


def _announced(store: dist.Store | None, key: str) -> bool:
    try:
        return store is not None and store.check([key])
    except dist.DistError:  # the machine that holds the store is gone
        return True


def _all_present(store: dist.Store, key: str, count: int) -> bool:
    deadline = time.monotonic() + _ROLL_CALL_SECONDS
    with suppress(dist.DistError):
        store.add(key, 1)
        while time.monotonic() < deadline:
            if store.add(key, 0) >= count:
                return True
            time.sleep(_POLL_SECONDS)
    return False


def _cause(seats: list[Seat], statuses: list[int | None], outcomes: list[dict[str, Any]]) -> tuple[str, str]:
    """The first failure and its traceback. The others only lost their connection to it."""
    for seat, status, outcome in zip(seats, statuses, outcomes, strict=True):
        if status and not outcome:
            how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"ended with status {status}"
            return f"Worker {seat.rank} {how}", ""
    crashes = [
        (outcome["time"], seat.rank, outcome["crash"]) for seat, outcome in zip(seats, outcomes, strict=True) if outcome
    ]
    if not crashes:
        return "Another worker died", ""
    _, rank, traceback = min(crashes)
    return f"Worker {rank} failed: {traceback.strip().splitlines()[-1][:200].rstrip('.')}", traceback
