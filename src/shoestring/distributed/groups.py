"""The groups in which the ranks of a run talk, and their collectives. In a group of one, these do nothing.

Objects travel as JSON and never as pickles, so a message from another machine cannot run code.
"""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.profiler import record_function

from shoestring.errors import ShoestringError

# A rank that keeps the others waiting this long has hung. It allows for compiling, and for a slow link.
COLLECTIVE_TIMEOUT = timedelta(minutes=20)
# This applies only where the others wait for a rank that prepares data, loads the weights or saves.
SOLO_WORK_TIMEOUT = timedelta(hours=2)
# It tells the workers that shoestring launches through torchelastic from those of `torchrun`.
OWN_RUN_ID = "shoestring-one-machine"


def under_torchrun() -> bool:
    """Says whether this process is one of several ranks that the user's own launcher started."""
    is_one_of_several = "RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1
    return is_one_of_several and os.environ.get("TORCHELASTIC_RUN_ID") != OWN_RUN_ID


@dataclass
class Group:
    """A process group that counts the bytes that this rank sends in it."""

    ranks: tuple[int, ...] = (0,)  # These are the members' global ranks.
    rank: int = 0  # This is an index into `ranks`.
    handle: Any = None  # This is torch's `ProcessGroup`. A group of one has none.
    sent_bytes: int = 0

    def __len__(self) -> int:
        return len(self.ranks)

    def count_sent(self, count_bytes: int) -> None:
        """Adds to this rank's traffic. Code that talks on `handle` itself, as FSDP does, must call it too."""
        self.sent_bytes += count_bytes

    @record_function("communication")
    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sums `tensor` over the group in place, and returns it. Every rank gets the same bits."""
        if len(self) > 1:
            self.all_reduce_async(tensor).wait()
        return tensor

    def all_reduce_async(self, tensor: Tensor) -> Any:
        """Starts summing `tensor` in place. It holds the sum once the returned work has been waited for."""
        self.count_sent(2 * tensor.nbytes * (len(self) - 1) // len(self))
        return dist.all_reduce(tensor, group=self.handle, async_op=True)

    def all_reduce_max(self, numbers: Sequence[int]) -> list[int]:
        """Returns the largest value that any rank has at each position of `numbers`."""
        return self.all_gather(torch.tensor(numbers, dtype=torch.int32)).amax(0).tolist()

    @record_function("communication")
    def all_gather(self, piece: Tensor) -> Tensor:
        """Returns every rank's `piece`, stacked as `[ranks, *piece.shape]`."""
        if len(self) == 1:
            return piece[None]
        whole = piece.new_empty((len(self), *piece.shape))
        self.count_sent(piece.nbytes * (len(self) - 1))
        all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # torch 2.13 renamed it.
        all_gather(whole.view(-1), piece.reshape(-1), group=self.handle)
        return whole

    @record_function("communication")
    def all_to_all(self, parts: Tensor) -> Tensor:
        """Sends row i of `parts` `[ranks, ...]` to rank i. In the result, row i is what rank i sent here."""
        self.count_sent(parts.nbytes * (len(self) - 1) // len(self))
        received = torch.empty_like(parts)
        dist.all_to_all_single(received, parts, group=self.handle)
        return received

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Overwrites `tensor` with that of the group's first rank, and returns it."""
        if len(self) > 1:
            dist.broadcast(tensor, self.ranks[0], group=self.handle)
        return tensor

    def all_gather_object(self, value: Any) -> list[Any]:
        """Returns every rank's `value`, which must be something that JSON can hold."""
        if len(self) == 1:
            return [value]
        text = json.dumps(value).encode()
        longest = int(self.all_gather(torch.tensor([len(text)])).max())
        padded = torch.frombuffer(bytearray(text.ljust(longest)), dtype=torch.uint8)
        return [json.loads(row.numpy().tobytes()) for row in self.all_gather(padded)]


@dataclass(frozen=True)
class ProcessGroups:
    """All the groups of one rank. Rank r holds pipeline stage `r % stages` of replica `r // stages`.

    The default is a run on one rank. `dp`, `dp_async` and `pp` are groups of one until `build_groups` is called.
    """

    world: Group = field(default_factory=Group)
    local_rank: int = 0
    local_size: int = 1  # This many ranks are on this machine.
    world_patient: Group = field(default_factory=Group)  # This is all ranks again, with `SOLO_WORK_TIMEOUT`.
    dp: Group = field(default_factory=Group)  # These ranks hold the same stage in every replica.
    dp_async: Group = field(default_factory=Group)  # These are the same ranks, for messages from another thread.
    pp: Group = field(default_factory=Group)  # These ranks hold the stages of this replica.

    @property
    def is_main(self) -> bool:
        """Rank 0 alone prints and writes the run folder."""
        return self.world.rank == 0

    @property
    def sent_bytes(self) -> int:
        return sum(group.sent_bytes for group in (self.world, self.world_patient, self.dp, self.dp_async, self.pp))

    def build_groups(self, stages: int) -> "ProcessGroups":
        """Returns a copy with the groups for pipelines of `stages` ranks. Every rank calls it."""
        size = len(self.world)
        ranks_by_stage = [list(range(stage, size, stages)) for stage in range(stages)]
        ranks_by_replica = [list(range(first, first + stages)) for first in range(0, size, stages)]
        return replace(
            self,
            dp=self._own_subgroup(ranks_by_stage),
            dp_async=self._own_subgroup(ranks_by_stage),
            pp=self._own_subgroup(ranks_by_replica),
        )

    def broadcast_object(self, value: Any) -> Any:
        """Returns the `value` of rank 0 on every rank."""
        return self.world.all_gather_object(value if self.is_main else None)[0]

    def barrier(self) -> None:
        """Returns once every rank has called it. It waits long enough for a rank that is still saving."""
        self.world_patient.all_gather_object(None)

    @contextmanager
    def raise_on_all_ranks(self) -> Iterator[None]:
        """Raises on every rank a `ShoestringError` that the body raises on any, so that none waits for it in vain.

        The ranks wait for each other at the end, and for long enough that slow work by one of them belongs in here.
        """
        own_error = None
        try:
            yield
        except ShoestringError as error:
            own_error = error
        own_report = (str(own_error), own_error.exit_status) if own_error else None
        reports = self.world_patient.all_gather_object(own_report)
        if own_error:
            raise own_error
        for rank, report in enumerate(reports):
            if report:
                message, exit_status = report
                raise ShoestringError.with_status(f"Worker {rank}: {message}" if rank else message, exit_status)

    def _own_subgroup(self, partition: list[list[int]]) -> Group:
        """Opens a group for each list of ranks, as torch requires of every rank, and returns the one that holds us."""
        ranks = next(ranks for ranks in partition if self.world.rank in ranks)
        handle = None
        if len(ranks) > 1:
            backend = dist.get_backend(self.world.handle)
            handle, _ = dist.new_subgroups_by_enumeration(partition, COLLECTIVE_TIMEOUT, backend)
        return Group(tuple(ranks), ranks.index(self.world.rank), handle)
