"""A worker's place among the others, and joining them."""

import os
import threading
from dataclasses import dataclass
from datetime import timedelta
from typing import Self

import torch
import torch.distributed as dist

from shoestring.errors import ShoestringError
from shoestring.parallel.crew import Group, ProcessGroups

COLLECTIVE_TIMEOUT = timedelta(hours=2)  # a worker may wait this long while another prepares data or saves
_TRIAL_SECONDS_A_WORKER = 30.0  # the trial includes NCCL's start, which takes longer on more GPUs
_LONGEST_TRIAL_SECONDS = 240.0
_TRIAL_VALUES = 2**18


def under_torchrun() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) > 1 and "RANK" in os.environ


@dataclass(frozen=True)
class RankInfo:
    """It holds for one attempt."""

    rank: int
    size: int
    local_rank: int
    local_size: int
    meeting: str  # a file on one machine; under torchrun, a prefix in its store

    @classmethod
    def for_this_process(cls, local_size: int, meeting: str) -> list[Self]:
        """All of them or, under torchrun, the one that it gave out."""
        if not under_torchrun():
            return [cls(rank, local_size, rank, local_size, meeting) for rank in range(local_size)]
        rank, size, local_rank = (int(os.environ.get(name, 0)) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
        return [cls(rank, size, local_rank, local_size, meeting)]

    def join(self, on_gpu: bool) -> ProcessGroups:
        if under_torchrun():
            address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
            store: dist.Store = dist.PrefixStore(self.meeting, dist.TCPStore(*address, timeout=COLLECTIVE_TIMEOUT))
        else:
            store = dist.FileStore(self.meeting, self.size)
        if on_gpu:
            torch.cuda.set_device(self.local_rank)
        backend = "cpu:gloo,cuda:nccl" if on_gpu else "gloo"
        try:
            dist.init_process_group(
                backend, store=store, rank=self.rank, world_size=self.size, timeout=COLLECTIVE_TIMEOUT
            )
        except RuntimeError as error:
            if self.size == self.local_size or "connectFullMesh" not in str(error):
                raise
            raise ShoestringError(
                f"Worker {self.rank} cannot connect to the others from {os.environ.get('GLOO_SOCKET_IFNAME')}. Let the "
                "machines reach each other on every port, and name the interface between them with --interface."
            ) from error
        return ProcessGroups(
            Group(tuple(range(self.size)), self.rank), self.local_rank, self.local_size, patience=COLLECTIVE_TIMEOUT
        )


def can_exchange(world: Group, device: torch.device) -> bool:
    """Tries one small sum over all the workers' devices. Every worker calls this, and gets the same answer.

    Some boards claim that their GPUs can reach each other's memory, and then NCCL hangs or delivers wrong values.
    After a failure the process must end, because the trial may still be running.
    """
    succeeded = threading.Event()

    def trial() -> None:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        own = torch.full((_TRIAL_VALUES,), world.rank + 1.0, device=device)
        expected = sum(range(1, len(world) + 1))
        if (world.all_reduce(own) == expected).all():
            succeeded.set()

    world.all_gather_object(None)  # this goes over gloo, and starts every worker's clock at the same time
    thread = threading.Thread(target=trial, daemon=True)
    thread.start()
    thread.join(min(_TRIAL_SECONDS_A_WORKER * len(world), _LONGEST_TRIAL_SECONDS))
    return all(world.all_gather_object(succeeded.is_set()))
