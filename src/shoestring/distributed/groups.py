"""A worker's place among the others, and joining them.

The workers of a run and the groups that they talk in. With one worker every exchange does nothing.
"""

import json
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor
from torch.profiler import record_function

from shoestring.errors import ShoestringError


@dataclass
class Group:
    ranks: tuple[int, ...] = (0,)
    rank: int = 0  # this worker's place in it
    handle: Any = None
    sent_bytes: int = 0

    def __len__(self) -> int:
        return len(self.ranks)

    @record_function("communication")
    def all_reduce(self, tensor: Tensor) -> Tensor:
        """In place. Every member gets the same bits."""
        if len(self) > 1:
            self.sent_bytes += 2 * tensor.nbytes * (len(self) - 1) // len(self)
            dist.all_reduce(tensor, group=self.handle)
        return tensor

    def all_reduce_async(self, tensor: Tensor) -> Any:
        """Starts summing `tensor` in place. It holds the sum once the returned work has been waited for."""
        self.count_sent(2 * tensor.nbytes * (len(self) - 1) // len(self))
        return dist.all_reduce(tensor, group=self.handle, async_op=True)

    def count_sent(self, count_bytes: int) -> None:
        """Adds to this rank's traffic. Code that talks on `handle` itself, as FSDP does, must call it too."""
        self.sent_bytes += count_bytes

    def all_reduce_max(self, numbers: Sequence[int]) -> list[int]:
        return self.all_gather(torch.tensor(numbers, dtype=torch.int32)).amax(0).tolist()

    def all_gather_async(self, whole: Tensor, piece: Tensor) -> Any:
        self.sent_bytes += piece.nbytes * (len(self) - 1)
        all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # renamed in torch 2.13
        return all_gather(whole.view(-1), piece.reshape(-1), group=self.handle, async_op=True)

    @record_function("communication")
    def all_gather(self, piece: Tensor) -> Tensor:
        """Every member's piece, stacked."""
        if len(self) == 1:
            return piece[None]
        whole = piece.new_empty((len(self), *piece.shape))
        self.all_gather_async(whole, piece).wait()
        return whole

    @record_function("communication")
    def all_to_all(self, parts: Tensor) -> Tensor:
        """Sends row i to member i, and returns the rows that came, in the members' order."""
        self.sent_bytes += parts.nbytes * (len(self) - 1) // len(self)
        received = torch.empty_like(parts)
        dist.all_to_all_single(received, parts, group=self.handle)
        return received

    def broadcast(self, tensor: Tensor) -> Tensor:
        """From the first member, in place."""
        if len(self) > 1:
            dist.broadcast(tensor, self.ranks[0], group=self.handle)
        return tensor

    def all_gather_object(self, value: Any) -> list[Any]:
        """Every member's value. They travel as JSON, never as a pickle."""
        if len(self) == 1:
            return [value]
        text = json.dumps(value).encode()
        longest = int(self.all_gather(torch.tensor([len(text)])).max())
        texts = self.all_gather(torch.frombuffer(bytearray(text.ljust(longest)), dtype=torch.uint8))
        return [json.loads(row.numpy().tobytes()) for row in texts]


@dataclass(frozen=True)
class ProcessGroups:
    """Worker `rank` holds stage `rank % stages` of replica `rank // stages`."""

    world: Group = field(default_factory=Group)
    local_rank: int = 0
    local_size: int = 1  # workers on this machine
    dp: Group = field(default_factory=Group)  # this stage in every replica
    dp_async: Group = field(default_factory=Group)  # the same workers, for messages that overlap the compute
    pp: Group = field(default_factory=Group)  # this replica's stages
    patience: timedelta | None = None

    @property
    def is_main(self) -> bool:
        """The first worker alone prints and writes the run folder."""
        return self.world.rank == 0

    @property
    def sent_bytes(self) -> int:
        return sum(getattr(self, name).sent_bytes for name in ("world", "dp", "dp_async", "pp"))

    def build_groups(self, stages: int) -> "ProcessGroups":
        size, rank = len(self.world), self.world.rank

        def own_group(members: list[range]) -> Group:
            ranks = next(tuple(each) for each in members if rank in each)
            handle = (
                dist.new_subgroups_by_enumeration(list(map(list, members)), self.patience)[0]
                if len(ranks) > 1
                else None
            )
            return Group(ranks, ranks.index(rank), handle)

        across = [range(stage, size, stages) for stage in range(stages)]
        along = [range(first, first + stages) for first in range(0, size, stages)]
        return replace(
            self,
            dp=own_group(across),
            dp_async=own_group(across),
            pp=own_group(along),
        )

    def broadcast_object(self, value: Any) -> Any:
        return self.world.all_gather_object(value if self.is_main else None)[0]

    @contextmanager
    def raise_on_all_ranks(self) -> Iterator[None]:
        """A mistake that any worker finds in here is raised on all, so that none waits for it or tries again."""
        failure = None
        try:
            yield
        except ShoestringError as error:
            failure = error
        for rank, found in enumerate(self.world.all_gather_object(failure and (str(failure), failure.exit_status))):
            if found and failure:
                raise failure
            if found:
                raise ShoestringError.with_status(f"Worker {rank}: {found[0]}" if rank else found[0], found[1])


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
