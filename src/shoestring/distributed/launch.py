"""Starting this machine's workers, ending them all when one dies, and starting them again.

Under torchrun each of its processes supervises one worker.

What the supervisors under torchrun tell each other through its store: who is there, a death, a request to stop.

Which of this machine's interfaces the workers talk on.
"""

import ipaddress
import json
import math
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist

from shoestring.config.settings import ParallelConfig
from shoestring.distributed.groups import COLLECTIVE_TIMEOUT, RankInfo, under_torchrun
from shoestring.errors import ShoestringError, UserError
from shoestring.terminal import note

_ANY_PORT = 9


def check_interface(interface: str | None) -> None:
    if interface and interface not in psutil.net_if_addrs():
        raise UserError(f"This machine has no interface {interface}. It has {', '.join(psutil.net_if_addrs())}.")


def address_toward(host: str) -> str:
    """The address that this machine sends to `host` from. Connecting a datagram socket only looks up the route."""
    for family, kind, _, _, address in socket.getaddrinfo(host, _ANY_PORT, type=socket.SOCK_DGRAM):
        try:
            with socket.socket(family, kind) as probe:
                probe.connect(address)
                return probe.getsockname()[0]
        except OSError:  # such as an IPv6 address on a network without IPv6
            continue
    raise UserError(f"This machine has no route to {host}.")


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def interface_with(address: str) -> str | None:
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, entries in interfaces if any(entry.address == address for entry in entries)), None)


_HEARTBEAT_SECONDS = 0.25
_NOTED_WAIT_SECONDS = 30.0
_FAREWELL_SECONDS = 5.0


@dataclass
class News:
    """Of one attempt. A supervisor sets what it sees, and the circle adds what the others have seen."""

    died: bool = False
    stop_signal: int = 0
    heard_at: float = math.inf  # when another supervisor last gave a sign of life
    store_is_gone: bool = False  # with the first machine's torchrun

    @property
    def silent_seconds(self) -> float:
        return time.monotonic() - self.heard_at


class Circle:
    def __init__(self) -> None:
        self._store, self._rank, self._size = next(dist.rendezvous("env://", timeout=COLLECTIVE_TIMEOUT))
        prefix = f"shoestring/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        call = self._store.add(f"{prefix}/calls/{self._rank}", 1)  # a script may train more than once
        self.prefix = f"{prefix}/{call}"
        self._address = address_toward(os.environ["MASTER_ADDR"])
        self._store.set(f"{self.prefix}/address/{self._rank}", self._address)

    def interface(self) -> str | None:
        """The one that leads to the other machines. Ask once all are present."""
        address = self._address
        if is_loopback(address):  # to the first machine itself, its name may stand for 127.0.1.1
            address = address_toward(self._store.get(f"{self.prefix}/address/{self._size - 1}").decode())
        return interface_with(address)

    def all_present(self, occasion: str, patience_seconds: float, signals: Sequence[int]) -> bool:
        key, started, noted = f"{occasion}/present", time.monotonic(), False
        with suppress(dist.DistError):
            self._store.add(key, 1)
            while (present := self._store.add(key, 0)) < self._size:
                waited_seconds = time.monotonic() - started
                if signals or waited_seconds > patience_seconds:
                    return False
                if waited_seconds > _NOTED_WAIT_SECONDS and not noted:
                    note(f"Only {present} of {self._size} workers are here. Look for an error on the other machines.")
                    noted = True
                time.sleep(_HEARTBEAT_SECONDS)
            return True
        return False

    @contextmanager
    def spreading(self, news: News, meeting: str) -> Iterator[None]:
        """In a thread, because a call to the store has no time limit when the link has gone silent."""
        news.heard_at, ending = time.monotonic(), threading.Event()
        thread = threading.Thread(target=self._spread, args=(news, meeting, ending), daemon=True)
        thread.start()
        try:
            yield
        finally:
            ending.set()
            thread.join(_FAREWELL_SECONDS)

    def _spread(self, news: News, meeting: str, ending: threading.Event) -> None:
        store, beats, is_last = self._store, 0, False
        try:
            while not is_last:
                is_last = ending.wait(_HEARTBEAT_SECONDS)
                if news.stop_signal:
                    store.set(f"{meeting}/stop", str(news.stop_signal))
                if store.add(f"{meeting}/deaths", int(news.died)):
                    news.died = True
                if not news.stop_signal and store.check([f"{meeting}/stop"]):  # second, since a stop may cause a death
                    news.stop_signal = int(store.get(f"{meeting}/stop"))
                store.add(f"{meeting}/beats/{self._rank}", 1)
                if (heard := store.add(f"{meeting}/beats/{(self._rank + 1) % self._size}", 0)) > beats:
                    beats, news.heard_at = heard, time.monotonic()
        except dist.DistError:
            news.store_is_gone = True


SAVING_GRACE_SECONDS = 30 * 60  # for a stop that outlasts its launcher
_GRACE_SECONDS = 2.0  # for the others to say what they know before they are killed
_POLL_SECONDS = 0.05
_ROLL_CALL_SECONDS = 30.0
_NOTED_SILENCE_SECONDS = 60.0
_LONGEST_SILENCE_SECONDS = 15 * 60  # about when TCP itself gives up on what it has sent
_LOST_PEER = re.compile("Connection (closed|reset) by peer.*$")  # gloo's words, in a traceback's last line
_ADVICE = "Any checkpoint so far is whole: continue with shoestring resume."


def supervise(
    module: str, job: Mapping[str, Any], local_size: int, settings: ParallelConfig, signals: list[int]
) -> Any:
    """Runs `python -m module` for each worker, and returns the first one's result.

    A worker reads its job from stdin, and leaves its outcome in the file that the job names: a result, a mistake, a
    crash, or word that the GPUs cannot exchange data.
    """
    check_interface(settings.interface)
    circle = Circle() if under_torchrun() else None
    if circle and not circle.all_present(circle.prefix, COLLECTIVE_TIMEOUT.total_seconds(), signals):
        raise ShoestringError("Stopped before all workers had started.")
    environment, remedy, restarts = _environment(settings.interface, local_size, circle), None, 0
    with tempfile.TemporaryDirectory() as scratch:
        attempt = 0
        while True:
            attempt += 1
            meeting, news = f"{circle.prefix if circle else scratch}/{attempt}", News()
            seats = RankInfo.for_this_process(local_size, meeting)
            files = [Path(scratch, f"{attempt}-{seat.rank}.json") for seat in seats]
            again = restarts > 0 or int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)) > 0
            jobs = [
                {**job, "seat": vars(seat), "again": again, "remedy": remedy, "outcome": file}
                for seat, file in zip(seats, files, strict=True)
            ]
            spreading = circle.spreading(news, meeting) if circle else nullcontext()
            with spreading, _workers(module, jobs, environment) as workers:
                statuses = _watch(workers, signals, news)
            outcomes: list[dict[str, Any]] = [json.loads(file.read_bytes()) if file.exists() else {} for file in files]
            if "result" in outcomes[0]:
                return outcomes[0]["result"]
            _raise_unless_a_restart_may_help(outcomes, news)
            if any("cannot_exchange" in outcome for outcome in outcomes):
                environment = _without_peer_to_peer(environment, announce=seats[0].local_rank == 0)
                continue
            cause, details = _cause(seats, statuses, outcomes)
            if (restarts := restarts + 1) > settings.max_restarts:
                raise ShoestringError(f"{details}{cause}. {_ADVICE}")
            if circle and (news.store_is_gone or not circle.all_present(meeting, _ROLL_CALL_SECONDS, signals)):
                raise ShoestringError(f"{cause}, and another machine has stopped or cannot be reached. {_ADVICE}")
            remedy = next((outcome["remedy"] for outcome in outcomes if outcome.get("remedy")), None)
            if seats[0].local_rank == 0:
                note(f"{cause}. Restarting from the last checkpoint ({restarts} of {settings.max_restarts}).")


def _environment(interface: str | None, local_size: int, circle: Circle | None) -> dict[str, str]:
    def talking_on(interface: str | None) -> dict[str, str]:
        return dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), interface) if interface else {}

    # Left to itself, gloo listens on the address of the machine's own name, which is often the loopback.
    defaults = talking_on(circle.interface() if circle else None)
    defaults["OMP_NUM_THREADS"] = str(max(1, torch.get_num_threads() // local_size))
    chosen = talking_on(interface if circle else interface_with("127.0.0.1"))
    return defaults | os.environ | chosen | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}


def _without_peer_to_peer(environment: dict[str, str], announce: bool) -> dict[str, str]:
    """NCCL reads its settings once, so this takes new workers. It is not counted as a restart."""
    if environment.get("NCCL_P2P_DISABLE") == "1":
        raise ShoestringError(
            "The GPUs cannot exchange data, even with NCCL_P2P_DISABLE=1. NCCL_DEBUG=INFO shows where NCCL stops, "
            "and --workers 1 trains on one GPU."
        )
    if announce:
        note(
            "A trial exchange between the GPUs failed, so they will talk through RAM. "
            "Set NCCL_P2P_DISABLE=1 to skip that wait next time."
        )
    return environment | {"NCCL_P2P_DISABLE": "1"}


@contextmanager
def _workers(
    module: str, jobs: Sequence[Mapping[str, Any]], environment: dict[str, str]
) -> Iterator[list[subprocess.Popen[bytes]]]:
    with ExitStack() as running:
        workers = []
        for job in jobs:
            # In a session of its own, it hears of Ctrl-C only through its stdin.
            command = [sys.executable, "-P", "-m", module]
            worker = subprocess.Popen(
                command, bufsize=0, stdin=subprocess.PIPE, env=environment, start_new_session=True
            )
            running.enter_context(worker)
            running.callback(worker.kill)
            _tell(worker, json.dumps(job, default=str))
            workers.append(worker)
        yield workers


def _tell(worker: subprocess.Popen[bytes], line: str = "") -> None:
    assert worker.stdin
    with suppress(OSError):  # it has died, which the watch will see
        worker.stdin.write(f"{line}\n".encode())


def _watch(workers: list[subprocess.Popen[bytes]], signals: list[int], news: News) -> list[int | None]:
    """Until all have ended or one has died, here or on another machine. Returns their exit statuses so far."""
    deadline, asked_to_stop, was_silent = math.inf, False, False
    while True:
        statuses = [worker.poll() for worker in workers]
        if signals:
            news.stop_signal = signals[0]
        if any(statuses):
            news.died = True
        if None not in statuses or time.monotonic() > deadline:
            return statuses
        if news.stop_signal and not asked_to_stop:
            asked_to_stop = True
            for worker in workers:
                _tell(worker)
        is_cut_off = news.store_is_gone or news.silent_seconds > _LONGEST_SILENCE_SECONDS
        if news.died or is_cut_off:
            is_saving = asked_to_stop and not news.died
            deadline = min(deadline, time.monotonic() + (SAVING_GRACE_SECONDS if is_saving else _GRACE_SECONDS))
        is_silent = news.silent_seconds > _NOTED_SILENCE_SECONDS
        if is_silent and not was_silent and not asked_to_stop:
            note(f"Another machine does not answer. Waiting up to {_LONGEST_SILENCE_SECONDS // 60} minutes for it.")
        was_silent = is_silent
        time.sleep(_POLL_SECONDS)


def _raise_unless_a_restart_may_help(outcomes: list[dict[str, Any]], news: News) -> None:
    stopped = news.stop_signal and 128 + news.stop_signal
    for outcome in outcomes:
        if "mistake" in outcome:
            raise ShoestringError.with_status(outcome["mistake"], stopped or outcome["status"])
    if stopped:
        raise ShoestringError.with_status("Stopped with nothing new saved.", stopped)
    if news.silent_seconds > _LONGEST_SILENCE_SECONDS:
        raise ShoestringError(
            f"Another machine has not answered for {_LONGEST_SILENCE_SECONDS // 60} minutes. {_ADVICE}"
        )


def _cause(seats: list[RankInfo], statuses: list[int | None], outcomes: list[dict[str, Any]]) -> tuple[str, str]:
    """The first failure and its traceback. The others only lost their connection to it."""
    crashes = []
    for seat, status, outcome in zip(seats, statuses, outcomes, strict=True):
        if status and not outcome:
            how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"ended with status {status}"
            return f"Worker {seat.rank} {how}", ""
        if "crash" in outcome and not _LOST_PEER.search(outcome["crash"]):
            crashes.append((outcome["time"], seat.rank, outcome["crash"]))
    if not crashes:
        return "Another worker died", ""
    _, rank, traceback = min(crashes)
    return f"Worker {rank} failed: {traceback.strip().splitlines()[-1][:200].rstrip('.')}", traceback
