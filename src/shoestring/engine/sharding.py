"""Data parallelism: sharding parameters with FSDP2, and summing gradients over the replicas behind the compute.

The schedule differentiates with `autograd.grad`, through stubbed and compiled layers, so FSDP's hooks could not follow
the model's own modules. Instead each `ShardedParams` gives `fully_shard` a small module that only holds parameters. Its
local shards are the tensors that the engine updates and offloads, and the model's parameters are views of what it
gathers. FSDP makes every all-gather and reduce-scatter, with its own buffers, streams and events.

Replicas that are not sharded sum a parameter group's gradients in one `BucketAllReduce`.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.profiler import record_function

from shoestring.device import backend_for
from shoestring.distributed.groups import Group
from shoestring.engine.offload import OffloadedTensor
from shoestring.optim import quantize


class ShardLayout:
    """How a parameter is divided among the ranks of a group.

    The parameter is read as a table with one row for each of its quantization groups, and rows of zeros are added
    until the ranks can take equal runs. No cut then falls between values that share a scale or rounding noise. The
    methods also take the tensors that go with the parameter, which have a row or a single value for each of its rows.
    """

    def __init__(self, shape: torch.Size, ranks: Group) -> None:
        self.ranks = ranks
        self._rows = shape.numel() // quantize.group_size(shape)
        self._shard_rows = -(-self._rows // len(ranks))

    def shard_shape(self, shape: torch.Size) -> tuple[int, int]:
        """Returns the (rows, columns) of one rank's shard of a tensor of this shape."""
        return self._shard_rows, shape.numel() // self._rows

    def table(self, whole: Tensor) -> Tensor:
        """Returns the tensor as a padded table of (ranks * shard rows, columns)."""
        table = whole.reshape(self._rows, -1)
        padding = self._shard_rows * len(self.ranks) - self._rows
        return F.pad(table, (0, 0, 0, padding)) if padding else table

    def shard(self, whole: Tensor) -> Tensor:
        """Returns this rank's (shard rows, columns) of the tensor."""
        return self.table(whole).narrow(0, self.ranks.rank * self._shard_rows, self._shard_rows)

    def unshard(self, shard: Tensor, shape: torch.Size) -> Tensor:
        """Joins the ranks' shards in RAM, for a checkpoint. Every rank must call it."""
        table = self.ranks.all_gather(shard.cpu()).flatten(0, 1) if len(self.ranks) > 1 else shard
        return table[: self._rows].view(shape)


class Reduction(Protocol):
    """A sum of gradients over the replicas that may still be running."""

    def finish_reduction(self) -> dict[str, Tensor]:
        """Makes later compute wait for the sums, and returns them by the parameters' names."""


class Shard(NamedTuple):
    """One parameter of a `ShardedParams`."""

    local: OffloadedTensor  # This rank's (shard rows, columns).
    whole: Tensor  # It has the parameter's shape, and is made a view of the gathered values.


class ShardedParams:
    """Parameters that FSDP gathers in one all-gather and whose gradients it sums in one reduce-scatter.

    It is a `Prefetchable` and a `Reduction`. All ranks must make the same calls in the same order.
    """

    def __init__(self, shards: Mapping[str, Shard], ranks: Group, reduce_dtype: torch.dtype) -> None:
        """The shards have one dtype, and must not have been released yet."""
        self._shards = shards
        self._ranks = ranks
        self._reduce_dtype = reduce_dtype
        self._table_of = {name: index for index, name in enumerate(shards)}
        local_tensors = [shard.local.tensor for shard in shards.values()]
        self._device = local_tensors[0].device
        self._shard_bytes = sum(tensor.nbytes for tensor in local_tensors)
        self.module = _fully_shard(local_tensors, ranks, reduce_dtype)
        self._sharded_tables = list(self.module.parameters())

        # FSDP rounds the `.grad` of a shard to the shard's own type, which may be bf16. This hook is handed the
        # reduce-scatter's output before that happens.
        self._outputs: list[Tensor] = []
        self.module.set_all_reduce_hook(self._outputs.append)

        self._all_gather: Any = None
        self._is_gathered = False
        self._reducing: tuple[list[str], Tensor] | None = None

    def prefetch(self) -> None:
        # To wait for the disk here would hold up the layer that is about to run.
        if not any(shard.local.is_on_disk for shard in self._shards.values()):
            self._start_all_gather()

    def wait(self) -> None:
        self._start_all_gather()
        self._finish_all_gather()

    def release(self) -> None:
        self._finish_all_gather()
        self.module.reshard()
        self._is_gathered = False

    @record_function("communication")
    def start_reduction(self, tables: Iterable[tuple[str, Tensor]]) -> None:
        """Starts the reduce-scatter of some parameters' gradients, each a padded table of (all rows, columns).

        Every other `ShardedParams` must have finished its reduction, since they share FSDP's buffer for it.
        """
        self.wait()
        gathered = list(self.module.parameters())
        names = []
        for name, table in tables:
            parameter = gathered[self._table_of[name]]
            parameter.grad_dtype = self._reduce_dtype
            parameter.grad = table.to(self._reduce_dtype)
            names.append(name)
            del table  # FSDP frees each gradient once it has copied it.

        # FSDP reduces whatever gradients it finds when a backward pass leaves the module.
        with torch.enable_grad():
            output = self.module(torch.zeros((), device=self._device, requires_grad=True))
        self.module.set_is_last_backward(False)
        output.backward(retain_graph=True)
        self._reducing = sorted(names, key=self._table_of.__getitem__), output

    @record_function("communication")
    def finish_reduction(self) -> dict[str, Tensor]:
        """Returns this rank's (shard rows, columns) of each summed gradient."""
        assert self._reducing is not None
        names, output = self._reducing
        self._reducing = None

        # This pass finds no gradients. As the last, it makes FSDP wait for the reduce-scatter and free its input.
        self._finish_all_gather()
        self.module.set_is_last_backward(True)
        output.backward()
        for table in self._sharded_tables:
            table.grad = None

        # This memory belongs to FSDP's reduce-scatter stream, and the update reads it on the compute stream. That needs
        # no `record_stream`, since FSDP makes its stream wait for the compute before it allocates there again.
        sums = self._outputs.pop()
        # gloo has no reduce-scatter of its own: it makes an all-reduce, which sends twice as much.
        passes = 2 if backend_for(self._device).process_group_backend == "gloo" else 1
        self._ranks.count_sent(passes * sums.nbytes * (len(self._ranks) - 1))
        return _split(sums, {name: self._shards[name].local.tensor.shape for name in names})

    def _start_all_gather(self) -> None:
        if self._is_gathered or self._all_gather is not None:
            return
        for shard in self._shards.values():
            shard.local.wait()
        # FSDP copies the shards on the compute stream before it returns, so they may be released at any time after.
        self._all_gather = self.module.unshard(async_op=True)
        self._ranks.count_sent(self._shard_bytes * (len(self._ranks) - 1))

    def _finish_all_gather(self) -> None:
        if self._all_gather is None:
            return
        with record_function("communication"):
            self._all_gather.wait()
        self._all_gather = None
        self._is_gathered = True
        # FSDP frees and refills one storage for each table, so the views that autograd has saved stay valid too.
        for shard, table in zip(self._shards.values(), self.module.parameters(), strict=True):
            shard.whole.data = table.detach().view(-1)[: shard.whole.numel()].view(shard.whole.shape)


def share_streams(everything: Sequence[ShardedParams]) -> None:
    """Gives them one set of FSDP's streams. The allocator keeps memory for each stream, so many would waste it.

    Each root replaces the shared streams in its first forward, so the set is stable only from the second step. What
    the first step leaves cached on the old streams is given back when the allocator runs short.
    """
    if everything:
        from torch.distributed.fsdp import share_comm_ctx

        share_comm_ctx([params.module for params in everything])


class BucketAllReduce:
    """A `Reduction` of whole gradients, which are copied into one bucket and summed in one asynchronous all-reduce."""

    def __init__(
        self,
        shapes: Mapping[str, torch.Size],
        gradients: Iterable[tuple[str, Tensor]],
        ranks: Group,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        bucket = torch.empty(sum(shape.numel() for shape in shapes.values()), dtype=dtype, device=device)
        self._sums = _split(bucket, shapes)
        for name, gradient in gradients:
            self._sums[name].copy_(gradient)
        self._work = ranks.all_reduce_async(bucket)

    @record_function("communication")
    def finish_reduction(self) -> dict[str, Tensor]:
        self._work.wait()
        return self._sums


class _Tables(nn.Module):
    """The module that FSDP manages. Its forward pass computes nothing, and exists so that FSDP's hooks run."""

    def __init__(self, tables: Iterable[Tensor]) -> None:
        super().__init__()
        self.tables = nn.ParameterList(tables)

    def forward(self, scalar: Tensor) -> Tensor:
        return scalar.clone()


def _fully_shard(local_tensors: Sequence[Tensor], ranks: Group, reduce_dtype: torch.dtype) -> Any:
    """Returns an FSDP root whose local shards are these very tensors, each of (shard rows, columns)."""
    # These are slow to import, and some builds of torch lack them.
    from torch.distributed import fsdp
    from torch.distributed import tensor as dtensor
    from torch.distributed.device_mesh import DeviceMesh

    mesh = DeviceMesh.from_group(ranks.handle, local_tensors[0].device.type)
    shards = [dtensor.DTensor.from_local(local, mesh, [dtensor.Shard(0)]) for local in local_tensors]
    module: Any = fsdp.fully_shard(
        _Tables(torch.empty(shard.shape, dtype=shard.dtype, device="meta") for shard in shards),
        mesh=mesh,
        mp_policy=fsdp.MixedPrecisionPolicy(reduce_dtype=reduce_dtype),
        reshard_after_forward=False,
    )
    module.load_state_dict({f"tables.{index}": shard for index, shard in enumerate(shards)}, assign=True)

    # The prefetch window alone decides when the parameters are gathered and freed.
    module.set_reshard_after_backward(False)
    module.set_unshard_in_backward(False)
    # The loss is already divided by all the ranks' tokens, so the gradients are summed and not averaged.
    module.set_gradient_divide_factor(1.0)
    module.set_force_sum_reduction_for_comms(True)
    return module


def _split(flat: Tensor, shapes: Mapping[str, torch.Size]) -> dict[str, Tensor]:
    """Cuts a flat tensor into consecutive pieces of these shapes, which share its memory."""
    pieces = flat.split([shape.numel() for shape in shapes.values()])
    # With `.data` they do not count as views, for each of which a compiled update would also check the base.
    return {name: piece.view(shape).data for (name, shape), piece in zip(shapes.items(), pieces, strict=True)}
