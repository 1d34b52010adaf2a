"""The part of a model that one worker holds, and the whole model's tensors by name.

One tensor of the model with its optimizer state and its gradient, wherever each is kept.

Where a plan keeps each weight, each weight's state and each block's input: on the device, in RAM or on disk.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.profiler import record_function

from shoestring.compat import sparse_rows
from shoestring.distributed.groups import Group, ProcessGroups
from shoestring.engine.offload import (
    CopyStreams,
    Disk,
    OffloadBuffer,
    OffloadedTensor,
    OffloadTarget,
    Prefetchable,
    alias,
)
from shoestring.engine.pipeline import Pipeline
from shoestring.modeling.layered import LayeredModel
from shoestring.optim import quantize
from shoestring.optim.rules import CPU_SLICE_VALUES, SAVED_SUFFIXES, UpdateRule, state_shapes
from shoestring.planner.plan import Plan, select_offloaded


class Placement:
    def __init__(
        self,
        plan: Plan,
        streams: CopyStreams,
        disk_folder: Path,
        own_units: Sequence[Mapping[str, int]],
        fixed: Collection[str],
        first_block: int,
    ) -> None:
        """`own_units` has the sizes of this worker's weights. A tier of None is the device."""
        self._plan, self._streams, self._first_block = plan, streams, first_block
        self._disk = Disk(streams, disk_folder) if plan.uses_disk else None
        trained = [{name: size for name, size in unit.items() if name not in fixed} for unit in own_units]
        self.of_weight = self._by_name(own_units, plan.offloaded_weights, plan.weights_on_disk).get
        self.of_state = self._by_name(trained, plan.offloaded_states, plan.states_on_disk).get

    def of_input(self, block: int) -> OffloadTarget | None:
        index = block - self._first_block
        return (
            self._disk
            if index < self._plan.inputs_on_disk
            else self._streams
            if index < self._plan.offloaded_inputs
            else None
        )

    def _by_name(
        self, units: Sequence[Mapping[str, int]], parked: int, on_disk: int
    ) -> dict[str, OffloadTarget | None]:
        return dict.fromkeys(select_offloaded(units, parked), self._streams) | dict.fromkeys(
            select_offloaded(units, on_disk), self._disk
        )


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
        self._all_groups = parameter.numel() // quantize.group_size(self.shape)
        self._own_groups = -(-self._all_groups // len(shards))
        self.stored = self._allocate(self.shape, parameter.dtype, tier)
        self.stored.backing_tensor().copy_(self.shard(parameter.detach()))
        dtype = plan.working_dtype(parameter.dtype)
        self._copy = UnshardedParam(self.stored, dtype, shards) if len(shards) > 1 or dtype != parameter.dtype else None
        parameter.data = (self._copy or self.stored).tensor.view(-1)[: parameter.numel()].view(self.shape)
        for item in self.for_compute():
            item.release()
        self.state: dict[str, OffloadedTensor] = {}
        self.updates = torch.zeros((), device=streams.device)
        self.gradient: Tensor | None = None
        self._owns_gradient = False
        self._parked_gradient: OffloadedTensor | None = None
        self._gradient_shelf: OffloadBuffer | None = None

    def add_state(self, rule: UpdateRule, plan: Plan, tier: OffloadTarget | None) -> None:
        for name, (shape, dtype) in state_shapes(rule, self.shape, plan.precision).items():
            self.state[name] = self._allocate(torch.Size(shape), dtype, tier)
            self.state[name].release()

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
        groups, places = quantize.draw_noise(self.shape, quantize.derive_seed(seed, self.name), self._streams.device)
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
            self._gradient_shelf = self._streams.new_buffer(gradient.nbytes)
        self._parked_gradient = OffloadedTensor(gradient, self._gradient_shelf)
        self._parked_gradient.write_back()
        return self._parked_gradient

    def finish_update(self) -> None:
        self.gradient = self._parked_gradient = None
        for parked in (self.stored, *self.state.values()):
            parked.write_back()
        if self._copy:
            self._copy.release()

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

    def prefetch(self) -> None:
        if len(self._shards) > 1 and not self._stored.moves:  # a parked shard has yet to arrive
            self._start()

    def wait(self) -> None:
        self._start()
        self._finish()

    def release(self) -> None:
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


_CPU = torch.device("cpu")


class ParamStore:
    """A tensor's name is its weight's, then, for the optimizer's, a dot and the part: `lm_head.weight.mean`."""

    def __init__(
        self,
        layered: LayeredModel,
        plan: Plan,
        comm: ProcessGroups,
        pipeline: Pipeline,
        streams: CopyStreams,
        rule: UpdateRule | None,
        fixed: Collection[str],
        disk_folder: Path,
    ) -> None:
        self._layered, self._plan, self._comm, self._streams = layered, plan, comm, streams
        self._pipeline, worker, self._owners = pipeline, pipeline.stage, pipeline.owners
        self.first_block = max(0, pipeline.layers.start - 1)
        own_units = [
            {name: layered.weights[name].numel() for name in unit if self._owners[name] == worker}
            for unit in layered.layout.param_groups
        ]
        self.tiers = Placement(plan, streams, disk_folder, own_units, fixed, self.first_block)
        for name in layered.lazy_weights.keys() - self._owners.keys():
            layered.read(name)
        self.model_shapes = self._model_shapes()
        self.weights = self._take_weights()
        self.own = {name: weight for name, weight in self.weights.items() if self._owners[name] == worker}
        self.state_shapes: dict[str, Tensor] = {}
        for name in self._owners:  # only now, when the loaded copy has been freed
            if rule and name not in fixed:
                self._add_state(name, rule)

    def input_target(self, block: int) -> OffloadTarget | None:
        return self.tiers.of_input(block)

    def group(self, index: int) -> list[ManagedParam]:
        return [self.weights[name] for name in self._layered.layout.param_groups[index]]

    def full_tensor(self, name: str, mean_seed: int | None = None) -> Tensor:
        """The whole tensor, on the first worker. All must call it. With `mean_seed`, a weight is the replicas' mean."""
        like, (weight_name, part) = self._like(name), self._parse(name)
        if weight_name is None:
            return like
        self._streams.synchronize()
        owner, tensor = self._owners[weight_name], like
        if weight := self.own.get(weight_name):
            home = self._home(weight, part) if part or mean_seed is None else self._mean(weight, mean_seed)
            tensor = home if part == "step" else weight.joined(home, like.shape)
        if self._comm.dp.rank == 0:
            tensor = self._pipeline.send_to_first_stage(tensor, owner)
        return tensor

    def load_full_tensor(self, name: str, whole: Tensor) -> None:
        self._streams.synchronize()
        weight_name, part = self._parse(name)
        if weight_name is None:
            self._like(name).copy_(whole)
        elif weight := (self.own if part else self.weights).get(weight_name):
            self._home(weight, part).copy_(whole if part == "step" else weight.shard(whole))

    def average_replicas(self, seed: int) -> None:
        self._streams.synchronize()
        for weight in self.own.values():
            weight.stored.backing_tensor().copy_(self._mean(weight, seed))

    def local_names(self) -> list[str]:
        """Of this worker's weights and state."""
        return [*self.weights, *(name for name in self.state_shapes if self._parse(name)[0] in self.own)]

    def local_tensor(self, name: str) -> Tensor:
        """A view of where it lives. Writing to it restores it."""
        self._streams.synchronize()
        weight, part = self._parse(name)
        return self._home(self.weights[weight or ""], part)

    def _model_shapes(self) -> dict[str, Tensor]:
        """Each tensor of the state dict under its first name: the shape of a weight, or anything else itself."""
        tensors = self._layered.model.state_dict(keep_vars=True)
        first_names = {id(tensor): name for name, tensor in reversed(tensors.items())}
        return {
            name: torch.empty_like(tensor, device="meta") if name in self._owners else tensor.detach()
            for name, tensor in tensors.items()
            if first_names[id(tensor)] == name
        }

    def _take_weights(self) -> dict[str, ManagedParam]:
        worker, plan, weights = self._pipeline.stage, self._plan, {}
        shards, on_loan = self._comm.dp if plan.sharded else Group(), {loan.name for loan in self._pipeline.tied}
        for name, owner in self._owners.items():
            parameter = self._layered.weights[name]
            if owner == worker or name in on_loan:
                self._layered.read(name)
                weights[name] = ManagedParam(name, parameter, self._streams, plan, shards, self.tiers.of_weight(name))
            else:  # one value stands for all: the model still runs its entry here, to work out its blocks' masks
                dtype = plan.working_dtype(parameter.dtype)
                parameter.data = torch.zeros((), dtype=dtype, device=self._streams.device).expand(parameter.shape)
        return weights

    def _add_state(self, name: str, rule: UpdateRule) -> None:
        parts = state_shapes(rule, self._layered.weights[name].shape, self._plan.precision)
        for part, (shape, dtype) in (parts | {"step": ((), torch.float32)}).items():
            self.state_shapes[f"{name}.{SAVED_SUFFIXES[part]}"] = torch.empty(shape, dtype=dtype, device="meta")
        if name in self.own:
            self.own[name].add_state(rule, self._plan, self.tiers.of_state(name))

    def _like(self, name: str) -> Tensor:
        return self.state_shapes[name] if name in self.state_shapes else self.model_shapes[name]

    def _parse(self, name: str) -> tuple[str | None, str]:
        """The weight and the part. Buffers, and weights that text never reaches, have no owner."""
        if name in self.state_shapes:
            weight, _, suffix = name.rpartition(".")
            return weight, next(part for part, saved in SAVED_SUFFIXES.items() if saved == suffix)
        return name if name in self._owners else None, ""

    def _home(self, weight: ManagedParam, part: str) -> Tensor:
        return weight.updates if part == "step" else (weight.state[part] if part else weight.stored).backing_tensor()

    def _mean(self, weight: ManagedParam, seed: int) -> Tensor:
        home = weight.stored.backing_tensor()
        if f"{weight.name}.{SAVED_SUFFIXES['step']}" not in self.state_shapes:  # it never trains, so the replicas agree
            return home
        mean = self._comm.dp.all_reduce(home.to(_CPU, torch.float32, copy=True)) / len(self._comm.dp)
        if home.dtype == torch.bfloat16:
            mean = quantize.stochastic_round_bf16(mean, torch.bitwise_xor(*weight.noise(seed)).cpu())
        return mean.to(home.dtype)
