"""A worker's place among the others, and joining them."""

import os
from dataclasses import dataclass
from datetime import timedelta
from typing import Self

import torch
import torch.distributed as dist

from shoestring.errors import ShoestringError
from shoestring.parallel.crew import Crew, Group

PATIENCE = timedelta(hours=2)  # a worker may wait this long while another prepares data or saves


def under_torchrun() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) > 1 and "RANK" in os.environ


@dataclass(frozen=True)
class Seat:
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

    def join(self, on_gpu: bool) -> Crew:
        if under_torchrun():
            address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
            store: dist.Store = dist.PrefixStore(self.meeting, dist.TCPStore(*address, timeout=PATIENCE))
        else:
            store = dist.FileStore(self.meeting, self.size)
        if on_gpu:
            torch.cuda.set_device(self.local_rank)
        backend = "cpu:gloo,cuda:nccl" if on_gpu else "gloo"
        try:
            dist.init_process_group(backend, store=store, rank=self.rank, world_size=self.size, timeout=PATIENCE)
        except RuntimeError as error:
            if self.size == self.local_size or "connectFullMesh" not in str(error):
                raise
            raise ShoestringError(
                f"Worker {self.rank} cannot connect to the others from {os.environ.get('GLOO_SOCKET_IFNAME')}. Let the "
                "machines reach each other on every port, and name the interface between them with --interface."
            ) from error
        return Crew(Group(tuple(range(self.size)), self.rank), self.local_rank, self.local_size, patience=PATIENCE)
