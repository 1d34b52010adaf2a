"""Connects a rank to the others: it meets them in a store, picks an interface, and opens the process groups.

Before GPUs first talk through NCCL, a short trial checks that they can. The trial runs this module as a program.
"""

import ipaddress
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Self, cast

import psutil
import torch
import torch.distributed as dist

from shoestring.device import Device, backend_for
from shoestring.distributed.groups import COLLECTIVE_TIMEOUT, SOLO_WORK_TIMEOUT, Group, ProcessGroups
from shoestring.errors import ShoestringError, UserError
from shoestring.terminal import note

_INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
_ANY_PORT = 9
_POLL_SECONDS = 0.05
_NOTED_WAIT_SECONDS = 30.0

_TRIAL_VALUES = 2**18
_TRIAL_START_SECONDS = 30.0  # Python and torch must be imported first.
_TRIAL_SECONDS_PER_RANK = 30.0  # NCCL takes longer to start on more GPUs.
_LONGEST_TRIAL_SECONDS = 240.0

# The child must find the modules that its parent found, even if a script or a notebook changed `sys.path`.
_BOOTSTRAP = """
import json, os, runpy, sys
module = sys.argv.pop(1)
search_path, default_variables = json.loads(sys.argv.pop(1))
sys.path[:] = search_path
for name, value in default_variables.items():
    os.environ.setdefault(name, value)
runpy.run_module(module, run_name="__main__")
"""


@dataclass(frozen=True)
class RankInfo:
    """This process's place among all ranks, and among those on its machine."""

    rank: int
    size: int
    local_rank: int
    local_size: int

    @classmethod
    def from_environment(cls) -> Self:
        """Reads the variables that torchelastic sets."""
        return cls(
            rank=int(os.environ["RANK"]),
            size=int(os.environ["WORLD_SIZE"]),
            local_rank=int(os.environ.get("LOCAL_RANK", 0)),
            local_size=int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
        )


def init_distributed(place: RankInfo, store: dist.Store, device: Device) -> ProcessGroups:
    """Opens the groups of all ranks. Every rank calls it, with a store that no earlier call has used."""
    backend = backend_for(device)
    backend.prepare_process()
    backend.runtime.set_device(place.local_rank)
    try:
        if not dist.is_initialized():  # A script under torchrun may have done this, or may have trained before.
            dist.init_process_group(
                backend.process_group_backend,
                store=store,
                rank=place.rank,
                world_size=place.size,
                timeout=COLLECTIVE_TIMEOUT,
            )
        world = dist.new_group(timeout=COLLECTIVE_TIMEOUT, backend=backend.process_group_backend)
        world_patient = dist.new_group(timeout=SOLO_WORK_TIMEOUT, backend="gloo")
    except RuntimeError as error:
        if place.size == place.local_size or "connectFullMesh" not in str(error):
            raise
        raise ShoestringError(
            f"Worker {place.rank} cannot connect to the others from {os.environ.get('GLOO_SOCKET_IFNAME')}. Let the "
            "machines reach each other on every port, and name the interface between them with --interface."
        ) from error
    ranks = tuple(range(place.size))
    comm = ProcessGroups(
        world=Group(ranks, place.rank, world),
        world_patient=Group(ranks, place.rank, world_patient),
        local_rank=place.local_rank,
        local_size=place.local_size,
    )
    if backend.has_own_memory:
        avoid_broken_peer_to_peer(comm, device)
    return comm


def meet_under_torchrun(place: RankInfo, interface: str | None) -> dist.Store:
    """Waits for every rank, chooses the interface that leads to them, and returns an unused part of their store."""
    check_interface(interface)
    address = address_toward(os.environ["MASTER_ADDR"])
    store = _join_round(_torchrun_store(), place, address)
    if interface:
        _use_interface(interface)
        return store
    if ipaddress.ip_address(address).is_loopback:  # On the first machine, its own name may stand for 127.0.1.1.
        address = address_toward(store.get(f"address/{place.size - 1}").decode())
    # Left to itself, gloo listens on the address of the machine's name, which is often the loopback.
    routed_interface = interface_with(address)
    if routed_interface:
        for variable in _INTERFACE_VARIABLES:
            os.environ.setdefault(variable, routed_interface)
    return store


def use_loopback_only() -> None:
    """Keeps gloo and NCCL from listening where another machine could reach them."""
    loopback = interface_with("127.0.0.1")
    if loopback:
        _use_interface(loopback)


def check_interface(interface: str | None) -> None:
    if interface and interface not in psutil.net_if_addrs():
        raise UserError(f"This machine has no interface {interface}. It has {', '.join(psutil.net_if_addrs())}.")


def address_toward(host: str) -> str:
    """Returns the address that this machine sends to `host` from. Connecting a datagram socket sends nothing."""
    for family, kind, _, _, address in socket.getaddrinfo(host, _ANY_PORT, type=socket.SOCK_DGRAM):
        try:
            with socket.socket(family, kind) as probe:
                probe.connect(address)
                return probe.getsockname()[0]
        except OSError:  # It may be an IPv6 address on a network without IPv6.
            continue
    raise UserError(f"This machine has no route to {host}.")


def interface_with(address: str) -> str | None:
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return name
    return None


def avoid_broken_peer_to_peer(comm: ProcessGroups, device: Device) -> None:
    """Makes NCCL copy through RAM if direct copies between a machine's GPUs fail a trial. Every rank calls it.

    Some boards claim that their GPUs can reach each other's memory, and then NCCL hangs or delivers wrong values. The
    trial has its own processes, because a hung one must be killed, and because NCCL reads its settings only once.
    """
    if _trial_passes_everywhere(comm, device):
        return
    was_already_disabled = all(comm.world.all_gather_object(os.environ.get("NCCL_P2P_DISABLE") == "1"))
    if not was_already_disabled:
        if comm.local_rank == 0:
            note(
                "A trial exchange between the GPUs failed, so they will talk through RAM. "
                "Set NCCL_P2P_DISABLE=1 to skip that wait next time."
            )
        os.environ["NCCL_P2P_DISABLE"] = "1"
        if _trial_passes_everywhere(comm, device):
            return
    raise ShoestringError(
        "The GPUs cannot exchange data, even with NCCL_P2P_DISABLE=1. NCCL_DEBUG=INFO shows where NCCL stops, "
        "and --workers 1 trains on one GPU."
    )


def python_command(module: str, arguments: Sequence[str], default_variables: Mapping[str, str]) -> list[str]:
    """Returns a command like `python -m module`, with this process's `sys.path` and defaults for the environment."""
    search_path = [str(entry) for entry in sys.path if entry]
    inherited = json.dumps([search_path, default_variables])
    return [sys.executable, "-P", "-c", _BOOTSTRAP, module, inherited, *arguments]


@cache
def _torchrun_store() -> dist.Store:
    """It is opened once, since rank 0 may be its server, and a script may train more than once."""
    store, _, _ = next(dist.rendezvous("env://", timeout=COLLECTIVE_TIMEOUT))
    return dist.PrefixStore("shoestring", store)


def _join_round(store: dist.Store, place: RankInfo, address: str) -> dist.Store:
    """Posts this rank's address in a part of the store that is new for all ranks, and returns it when all have.

    torchrun keeps its store across restarts, and gloo would connect to the dead workers' addresses in it. The count of
    restarts can differ between machines, so instead rank 0 opens a numbered round that each rank can enter only once.
    """
    if place.rank == 0:
        store.add("round", 1)
    started = time.monotonic()
    entered_round = None
    has_noted_wait = False
    while True:
        number = store.add("round", 0)
        round_store = dist.PrefixStore(f"round-{number}", store)
        if number > 0 and round_store.add(f"visits/{place.rank}", 1) == 1:
            entered_round = number
            round_store.set(f"address/{place.rank}", address)
            round_store.add("present", 1)
        if entered_round == number and round_store.add("present", 0) == place.size:
            return round_store

        waited_seconds = time.monotonic() - started
        if waited_seconds > COLLECTIVE_TIMEOUT.total_seconds():
            raise ShoestringError("Not all workers have started. Look for an error on the other machines.")
        if waited_seconds > _NOTED_WAIT_SECONDS and place.local_rank == 0 and not has_noted_wait:
            note(f"Not all {place.size} workers are here yet. Look for an error on the other machines.")
            has_noted_wait = True
        time.sleep(_POLL_SECONDS)


def _use_interface(interface: str) -> None:
    for variable in _INTERFACE_VARIABLES:
        os.environ[variable] = interface


def _trial_passes_everywhere(comm: ProcessGroups, device: Device) -> bool:
    """Runs a trial among the ranks of each machine, and gives all ranks the same answer."""
    with tempfile.TemporaryDirectory() as scratch:
        first_local_rank = comm.world.rank - comm.local_rank
        shared_folder = comm.world.all_gather_object(scratch)[first_local_rank]
        passed = True
        if comm.local_size > 1:
            passed = _own_trial_passes(f"{shared_folder}/store", comm, device)
        return all(comm.world.all_gather_object(passed))


def _own_trial_passes(store_file: str, comm: ProcessGroups, device: Device) -> bool:
    command = python_command(__name__, [store_file, str(comm.local_rank), str(comm.local_size), device], {})
    seconds = _TRIAL_START_SECONDS + min(_TRIAL_SECONDS_PER_RANK * comm.local_size, _LONGEST_TRIAL_SECONDS)
    try:
        return subprocess.run(command, timeout=seconds, check=False).returncode == 0
    except subprocess.TimeoutExpired:
        return False


def _trial_sum_is_right(store_file: str, rank: int, size: int, device: Device) -> bool:
    backend = backend_for(device)
    backend.runtime.set_device(rank)
    use_loopback_only()
    store = dist.FileStore(store_file)
    dist.init_process_group(backend.process_group_backend, store=store, rank=rank, world_size=size)
    values = torch.full((_TRIAL_VALUES,), rank + 1.0, device=device)
    dist.all_reduce(values)
    expected = sum(range(1, size + 1))
    is_right = bool((values == expected).all())
    dist.destroy_process_group()
    return is_right


if __name__ == "__main__":
    _, trial_store, trial_rank, trial_size, trial_device = sys.argv
    sum_is_right = _trial_sum_is_right(trial_store, int(trial_rank), int(trial_size), cast(Device, trial_device))
    sys.exit(0 if sum_is_right else 1)
