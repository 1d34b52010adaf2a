"""One tensor of the model with its optimizer state and its gradient, wherever each is kept."""

import re
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.profiler import record_function

from shoestring.engine.parking import CopyStreams, OffloadBuffer, OffloadedTensor, OffloadTarget, Prefetchable, alias
from shoestring.internals import sparse_rows
from shoestring.optim import formats
from shoestring.optim.rule import CPU_SLICE_VALUES, UpdateRule, state_shapes
from shoestring.parallel.crew import Group
from shoestring.planning.plan import Plan


class ManagedParam:
    """What is stored is a table of the tensor's groups of values. Each of `shards` holds an equal run of rows."""

    def __init__(
        self,
        name: str,
        parameter: nn.Parameter,
        streams: CopyStreams,
        plan: Plan,
        shards: Group,
        tier: OffloadTarget | None,
    ) -> None:
        """Takes over the parameter's memory, so that the model is never held twice."""
        self.name, self.parameter, self._streams, self._shards = name, parameter, streams, shards
        self.shape = parameter.shape
        self.decays = parameter.ndim > 1 and not re.search(r"bias$|norm[^.]*\.weight$", name)
        self._all_groups = parameter.numel() // formats.group_size(self.shape)
        self._own_groups = -(-self._all_groups // len(shards))
        self.stored = self._allocate(self.shape, parameter.dtype, tier)
        self.stored.home().copy_(self.shard(parameter.detach()))
        dtype = plan.working_dtype(parameter.dtype)
        self._copy = UnshardedParam(self.stored, dtype, shards) if len(shards) > 1 or dtype != parameter.dtype else None
        parameter.data = (self._copy or self.stored).tensor.view(-1)[: parameter.numel()].view(self.shape)
        for item in self.for_compute():
            item.drop()
        self.state: dict[str, OffloadedTensor] = {}
        self.updates = torch.zeros((), device=streams.device)
        self.gradient: Tensor | None = None
        self._owns_gradient = False
        self._parked_gradient: OffloadedTensor | None = None
        self._gradient_shelf: OffloadBuffer | None = None

    def add_state(self, rule: UpdateRule, plan: Plan, tier: OffloadTarget | None) -> None:
        for name, (shape, dtype) in state_shapes(rule, self.shape, plan.precision).items():
            self.state[name] = self._allocate(torch.Size(shape), dtype, tier)
            self.state[name].drop()

    @property
    def trains(self) -> bool:
        """At this step."""
        return self.parameter.requires_grad

    def shard(self, whole: Tensor) -> Tensor:
        """Of a tensor that has a row, or a scale, for each of the weight's groups."""
        return self._in_parts(whole)[self._shards.rank]

    def joined(self, part: Tensor, shape: torch.Size) -> Tensor:
        """The reverse, with the other workers' help."""
        parts = self._shards.all_gather(part.cpu()) if len(self._shards) > 1 else part[None]
        return parts.flatten(0, 1)[: self._all_groups].view(shape)

    def noise(self, seed: int) -> tuple[Tensor, Tensor]:
        """Drawn for the whole tensor, so that a shard rounds as the whole would."""
        groups, places = formats.draw_noise(self.shape, formats.derive_seed(seed, self.name), self._streams.device)
        return self.shard(groups) if len(self._shards) > 1 else groups, places

    def for_compute(self) -> list[Prefetchable]:
        return [self.stored, *filter(None, [self._copy])]

    def for_update(self) -> list[OffloadedTensor]:
        return [self.stored, *self.state.values(), *filter(None, [self._parked_gradient])]

    def accumulate(self, gradient: Tensor) -> None:
        """Sums in fp32. A step's only gradient is kept as it comes, which saves a pass over it."""
        if gradient.is_sparse:
            rows, values = sparse_rows(gradient)
            self.summed_gradient().index_add_(0, rows, values.float())
        elif self.gradient is None:
            self.gradient, self._owns_gradient = gradient.contiguous(), False
        elif not gradient.is_cuda:  # which is widened in a copy: of a slice, that stays in the cache
            sums, parts = (flat.split(CPU_SLICE_VALUES) for flat in (self.summed_gradient().view(-1), gradient.ravel()))
            for total, part in zip(sums, parts, strict=True):
                total.add_(part)
        elif self._owns_gradient:
            self.summed_gradient().add_(gradient)
        else:  # the factor widens both as they are read, which a CPU would do in two copies
            one = torch.ones(1, device=gradient.device)
            self.gradient, self._owns_gradient = torch.addcmul(self.gradient, gradient, one).view(self.shape), True

    def summed_gradient(self) -> Tensor:
        """In fp32 and in memory of its own; zeros if there has been none."""
        if self.gradient is None:
            self.gradient = torch.zeros(self.shape, device=self._streams.device)
        elif not self._owns_gradient:  # autograd may hand one tensor to two weights
            self.gradient = self.gradient.to(torch.float32, copy=True)
        self._owns_gradient = True
        return self.gradient

    def reduce_grad(self, replicas: Group, wire_dtype: torch.dtype) -> None:
        """Over the replicas. Of a sharded weight, each keeps only its own part."""
        gradient = (self.summed_gradient() if self.gradient is None else self.gradient).to(wire_dtype, copy=True)
        self._owns_gradient = False
        if len(self._shards) > 1:  # all-to-all: half the traffic of gloo's reduce-scatter, and the sum is in fp32
            self.gradient = replicas.all_to_all(self._in_parts(gradient)).sum(0, dtype=torch.float32)
        else:
            self.gradient = replicas.all_reduce(gradient)

    def offload_gradient(self) -> OffloadedTensor:
        gradient = self.summed_gradient()
        if self._gradient_shelf is None:
            self._gradient_shelf = self._streams.shelf(gradient.nbytes)
        self._parked_gradient = OffloadedTensor(gradient, self._gradient_shelf)
        self._parked_gradient.store()
        return self._parked_gradient

    def finish_update(self) -> None:
        self.gradient = self._parked_gradient = None
        for parked in (self.stored, *self.state.values()):
            parked.store()
        if self._copy:
            self._copy.drop()

    def _allocate(self, shape: torch.Size, dtype: torch.dtype, tier: OffloadTarget | None) -> OffloadedTensor:
        return OffloadedTensor.allocate(
            (self._own_groups, shape.numel() // self._all_groups), dtype, self._streams.device, tier
        )

    def _in_parts(self, whole: Tensor) -> Tensor:
        table = whole.reshape(self._all_groups, -1)
        if spare := self._own_groups * len(self._shards) - self._all_groups:
            table = F.pad(table, (0, 0, 0, spare))
        return table.view(len(self._shards), self._own_groups, -1)


class UnshardedParam:
    """A weight as the model needs it, where a shard or a narrower type is stored. It exists only while in use."""

    def __init__(self, stored: OffloadedTensor, dtype: torch.dtype, shards: Group) -> None:
        self._stored, self._shards = stored, shards
        self.tensor = stored.tensor.new_empty(len(shards) * stored.tensor.numel(), dtype=dtype)
        self._values = alias(self.tensor, dtype)
        self._gathering: tuple[Any, Tensor] | None = None

    def fetch(self) -> None:
        if len(self._shards) > 1 and not self._stored.moves:  # a parked shard has yet to arrive
            self._start()

    def wait(self) -> None:
        self._start()
        self._finish()

    def drop(self) -> None:
        self._finish()
        self._values.untyped_storage().resize_(0)

    def _start(self) -> None:
        if self._values.untyped_storage().size():
            return
        self._values.untyped_storage().resize_(self._values.nbytes)
        self._stored.wait()
        stored = self._stored.tensor
        if len(self._shards) == 1:
            self._values.copy_(stored.view(-1))
            return
        whole = (
            self._values if stored.dtype == self._values.dtype else torch.empty_like(self._values, dtype=stored.dtype)
        )
        self._gathering = self._shards.all_gather_async(whole, stored), whole

    def _finish(self) -> None:
        if self._gathering:
            (work, whole), self._gathering = self._gathering, None
            with record_function("communication"):
                work.wait()
            if whole is not self._values:
                self._values.copy_(whole)
