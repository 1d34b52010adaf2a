"""The parameters that one rank holds, with their gradients and optimizer state.

`param_specs` decides once, from the plan, how each parameter is stored: a `ParamSpec`. A `ManagedParam` keeps one
parameter as its spec says. The `ParamStore` has all of this rank's, and reads and writes whole tensors by name for
checkpoints, wherever their pieces are.

The model's own `nn.Parameter` is always a view. It looks at the last of up to three tensors, each made from the one
before: what is stored, the shards gathered (`ShardedParams`), and the values in the dtype of the compute
(`ComputeParam`).
"""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor, nn

from shoestring.compat import sparse_rows
from shoestring.config.settings import Precision
from shoestring.device import backend_for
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
from shoestring.engine.sharding import Shard, ShardedParams, ShardLayout, share_streams
from shoestring.modeling.layered import LayeredModel
from shoestring.optim import quantize
from shoestring.optim.rules import CPU_SLICE_VALUES, SAVED_SUFFIXES, UpdateRule, state_shapes
from shoestring.planner.plan import Plan, select_offloaded

Location = Literal["device", "host", "disk"]

_NOT_DECAYED = re.compile(r"bias$|norm[^.]*\.weight$")
_STATE_OF_SUFFIX = {suffix: state for state, suffix in SAVED_SUFFIXES.items()}


@dataclass(frozen=True)
class ParamSpec:
    """How one parameter is kept for the whole run. The parameters of one layer may differ in every field."""

    storage_dtype: torch.dtype
    compute_dtype: torch.dtype  # The model sees it in this, and replicas sum its gradient in this.
    precision: Precision  # If compact, it has 8-bit Adam state, and updates are rounded stochastically.
    trained: bool  # It has optimizer state. The freeze schedule may still leave it out of some steps.
    sharded: bool
    location: Location
    state_location: Location


def param_specs(
    layered: LayeredModel, plan: Plan, own: Collection[str], trained: Collection[str]
) -> dict[str, ParamSpec]:
    """Returns the spec of every parameter that text reaches. Only those that this rank updates can be offloaded."""

    def locations(names: Collection[str], offloaded: int, on_disk: int) -> Mapping[str, Location]:
        sizes = [
            {name: layered.weights[name].numel() for name in group if name in names}
            for group in layered.layout.param_groups
        ]
        chosen: dict[str, Location] = dict.fromkeys(select_offloaded(sizes, offloaded), "host")
        chosen.update(dict.fromkeys(select_offloaded(sizes, on_disk), "disk"))
        return chosen

    weight_locations = locations(own, plan.offloaded_weights, plan.weights_on_disk)
    state_locations = locations(set(own) & set(trained), plan.offloaded_states, plan.states_on_disk)
    specs = {}
    for group in layered.layout.param_groups:
        for name in group:
            storage_dtype = layered.weights[name].dtype
            specs[name] = ParamSpec(
                storage_dtype=storage_dtype,
                compute_dtype=plan.working_dtype(storage_dtype),
                precision=plan.precision,
                trained=name in trained,
                sharded=plan.sharded,
                location=weight_locations.get(name, "device"),
                state_location=state_locations.get(name, "device"),
            )
    return specs


class ComputeParam:
    """A `Prefetchable` copy of a parameter in the dtype of the compute. It has memory only while it is in use."""

    def __init__(self, source: Prefetchable, values: Tensor, dtype: torch.dtype) -> None:
        """`values` has the parameter's shape, and can be read once `source` has been waited for."""
        self._source = source
        self._values = values
        self.tensor = torch.empty(values.shape, dtype=dtype, device=values.device)
        self._writable = alias(self.tensor, dtype).view(values.shape)
        self.release()

    def prefetch(self) -> None:
        """Does nothing, since the conversion runs on the compute stream and could overlap with nothing."""

    def wait(self) -> None:
        storage = self._writable.untyped_storage()
        if storage.size() == 0:
            storage.resize_(self._writable.nbytes)
            self._source.wait()
            self._writable.copy_(self._values)

    def release(self) -> None:
        self._writable.untyped_storage().resize_(0)


class ManagedParam:
    """One parameter with its gradient and optimizer state.

    `stored` and each tensor of `state` are this rank's shard, of (rows, columns): see `ShardLayout`. `gradient` has
    the parameter's shape, until a reduce-scatter leaves only the shard of it.
    """

    def __init__(
        self,
        name: str,
        parameter: nn.Parameter,
        spec: ParamSpec,
        layout: ShardLayout,
        shard: Shard,
        sharded_with: ShardedParams | None,
        streams: CopyStreams,
    ) -> None:
        """Turns `parameter` into a view, which frees its own memory, so that the model is never held twice."""
        self.name = name
        self.parameter = parameter
        self.spec = spec
        self.layout = layout
        self.stored = shard.local
        self.sharded_with = sharded_with
        self.shape = parameter.shape
        self.decays = parameter.ndim > 1 and not _NOT_DECAYED.search(name)
        self._streams = streams
        self._widens_in_kernel = backend_for(streams.device).widens_in_kernel

        # These are made from what is stored, in this order, and go stale when it is updated.
        self._copies: list[Prefetchable] = [sharded_with] if sharded_with else []
        if spec.compute_dtype == spec.storage_dtype:
            parameter.data = shard.whole
        else:
            converted = ComputeParam(sharded_with or self.stored, shard.whole, spec.compute_dtype)
            self._copies.append(converted)
            parameter.data = converted.tensor

        self.state: dict[str, OffloadedTensor] = {}
        self.step_count = torch.zeros((), device=streams.device)  # It counts the updates that were applied.
        self.gradient: Tensor | None = None
        self._owns_gradient = False  # The gradient is in fp32, and nothing else uses its memory.
        self._offloaded_gradient: OffloadedTensor | None = None
        self._gradient_buffer: OffloadBuffer | None = None

    @property
    def trains(self) -> bool:
        """Says whether it is trained at this step."""
        return self.parameter.requires_grad

    def add_state(self, rule: UpdateRule, target: OffloadTarget | None) -> None:
        """Allocates its optimizer state, as zeros."""
        for name, (shape, dtype) in state_shapes(rule, self.shape, self.spec.precision).items():
            shard_shape = self.layout.shard_shape(torch.Size(shape))
            self.state[name] = OffloadedTensor.allocate(shard_shape, dtype, self._streams.device, target)
            self.state[name].release()

    def for_compute(self) -> list[Prefetchable]:
        """Returns what must be on the device for the model to read the parameter."""
        return [self.stored, *self._copies]

    def for_update(self) -> list[OffloadedTensor]:
        """Returns what must be on the device for the optimizer to update it."""
        needed = [self.stored, *self.state.values()]
        if self._offloaded_gradient is not None:
            needed.append(self._offloaded_gradient)
        return needed

    def accumulate(self, gradient: Tensor) -> None:
        """Adds to the gradient, in fp32. A step's only gradient is kept as it comes, which saves a pass over it."""
        if gradient.is_sparse:
            rows, values = sparse_rows(gradient)
            self.summed_gradient().index_add_(0, rows, values.float())
        elif self.gradient is None:
            self.set_gradient(gradient.contiguous())
        elif not self._widens_in_kernel:
            # The addition makes an fp32 copy of its operand. That of a slice stays in the cache.
            totals = self.summed_gradient().view(-1).split(CPU_SLICE_VALUES)
            parts = gradient.ravel().split(CPU_SLICE_VALUES)
            for total, part in zip(totals, parts, strict=True):
                total.add_(part)
        elif self._owns_gradient:
            self.gradient.add_(gradient)
        else:
            # `addcmul` with an fp32 one sums two bf16 gradients into fp32 in one kernel.
            one = torch.ones(1, device=gradient.device)
            self.gradient = torch.addcmul(self.gradient, gradient, one).view(self.shape)
            self._owns_gradient = True

    def summed_gradient(self) -> Tensor:
        """Returns the gradient in fp32 and in memory of its own. It is zeros if there has been none."""
        if self.gradient is None:
            self.gradient = torch.zeros(self.shape, device=self._streams.device)
        elif not self._owns_gradient:
            self.gradient = self.gradient.to(torch.float32, copy=True)
        self._owns_gradient = True
        return self.gradient

    def set_gradient(self, gradient: Tensor) -> None:
        """Keeps a tensor whose memory may be shared: autograd can hand one tensor to two parameters."""
        self.gradient = gradient
        self._owns_gradient = False

    def take_gradient(self) -> Tensor:
        """Gives up the gradient, so that the taker can free it. It is zeros if there has been none."""
        gradient = self.summed_gradient() if self.gradient is None else self.gradient
        self.gradient = None
        return gradient

    def offload_gradient(self) -> OffloadedTensor:
        """Starts copying the gradient to RAM, where it can wait for the update once it is released."""
        gradient = self.summed_gradient()
        if self._gradient_buffer is None:
            self._gradient_buffer = self._streams.new_buffer(gradient.nbytes)
        self._offloaded_gradient = OffloadedTensor(gradient, self._gradient_buffer)
        self._offloaded_gradient.write_back()
        return self._offloaded_gradient

    def rounding_noise(self, seed: int) -> tuple[Tensor, Tensor]:
        """Returns random bits for each of the shard's rows, (rows, 1), and for each column, (columns,).

        They are drawn for the whole parameter, so that a shard rounds as the whole would.
        """
        own_seed = quantize.derive_seed(seed, self.name)
        row_bits, column_bits = quantize.draw_noise(self.shape, own_seed, self._streams.device)
        if self.spec.sharded:
            row_bits = self.layout.shard(row_bits)
        return row_bits, column_bits

    def finish_update(self) -> None:
        """Frees the gradient and the stale copies, and starts writing back what is offloaded."""
        self.gradient = None
        self._offloaded_gradient = None
        for updated in (self.stored, *self.state.values()):
            updated.write_back()
        for copy in self._copies:
            copy.release()


class ParamStore:
    """This rank's parameters, and every tensor of the model and the optimizer by its name in a checkpoint.

    A tensor of optimizer state is named by its parameter and a suffix, such as `lm_head.weight.mean`.
    """

    def __init__(
        self,
        layered: LayeredModel,
        plan: Plan,
        comm: ProcessGroups,
        pipeline: Pipeline,
        streams: CopyStreams,
        rule: UpdateRule | None,
        never_trained: Collection[str],
        disk_folder: Path,
    ) -> None:
        """Takes over the model's parameters. With no rule there is no optimizer state."""
        self._layered = layered
        self._plan = plan
        self._comm = comm
        self._pipeline = pipeline
        self._streams = streams
        self._targets: dict[Location, OffloadTarget | None] = {
            "device": None,
            "host": streams,
            "disk": Disk(streams, disk_folder) if plan.uses_disk else None,
        }
        self.first_block = max(0, pipeline.layers.start - 1)

        own = {name for name, owner in pipeline.owners.items() if owner == pipeline.stage}
        trained = pipeline.owners.keys() - set(never_trained) if rule else set()
        self.specs = param_specs(layered, plan, own, trained)

        for name in layered.lazy_weights.keys() - self.specs.keys():
            layered.read(name)
        self.model_shapes = self._model_shapes()
        # These are the parameters that this rank reads. It updates all but those tied to another stage's.
        self.weights = self._take_params(own | {tied.name for tied in pipeline.tied})
        self.own = {name: weight for name, weight in self.weights.items() if name in own}

        # The state comes last, when the memory of the model as it was loaded is free again.
        self.state_shapes: dict[str, Tensor] = {}
        for name, spec in self.specs.items():
            if rule and spec.trained:
                self._add_state(name, rule)

    def group(self, index: int) -> list[ManagedParam]:
        """Returns the parameters of one parameter group."""
        return [self.weights[name] for name in self._layered.layout.param_groups[index]]

    def input_target(self, block: int) -> OffloadTarget | None:
        """Returns where a block's input waits for the backward pass, or None if it stays on the device."""
        index = block - self.first_block
        if index < self._plan.inputs_on_disk:
            return self._targets["disk"]
        if index < self._plan.offloaded_inputs:
            return self._targets["host"]
        return None

    def full_tensor(self, name: str, mean_seed: int | None = None) -> Tensor:
        """Returns the whole tensor on the first rank. Every rank must call it.

        With `mean_seed`, a parameter is the mean of the replicas', rounded with that seed.
        """
        tensor = self._described(name)
        param_name, state_name = self._parse(name)
        if param_name is None:
            return tensor
        self._streams.synchronize()
        if param_name in self.own:
            weight = self.own[param_name]
            if state_name is None and mean_seed is not None:
                local = self._mean_of_replicas(weight, mean_seed)
            else:
                local = _backing_tensor(weight, state_name)
            tensor = local if state_name == "step" else weight.layout.unshard(local, tensor.shape)
        if self._comm.dp.rank == 0:
            tensor = self._pipeline.send_to_first_stage(tensor, self._pipeline.owners[param_name])
        return tensor

    def load_full_tensor(self, name: str, whole: Tensor) -> None:
        """Keeps this rank's part of the whole tensor, if it has one."""
        self._streams.synchronize()
        param_name, state_name = self._parse(name)
        if param_name is None:
            self._described(name).copy_(whole)
            return
        held = self.weights if state_name is None else self.own
        if param_name in held:
            weight = held[param_name]
            local = whole if state_name == "step" else weight.layout.shard(whole)
            _backing_tensor(weight, state_name).copy_(local)

    def local_names(self) -> list[str]:
        """Returns the names of this rank's parameters and optimizer state."""
        own_state = [name for name in self.state_shapes if self._parse(name)[0] in self.own]
        return [*self.weights, *own_state]

    def local_tensor(self, name: str) -> Tensor:
        """Returns a view of this rank's (rows, columns) of the tensor. Writing to it changes the tensor."""
        self._streams.synchronize()
        param_name, state_name = self._parse(name)
        assert param_name is not None
        return _backing_tensor(self.weights[param_name], state_name)

    def average_replicas(self, seed: int) -> None:
        """Sets the parameters that this rank updates to the mean of the replicas'."""
        self._streams.synchronize()
        for weight in self.own.values():
            weight.stored.backing_tensor().copy_(self._mean_of_replicas(weight, seed))

    def _model_shapes(self) -> dict[str, Tensor]:
        """Returns the state dict with each tensor under its first name only, and meta tensors for the parameters."""
        shapes = {}
        seen = set()
        for name, tensor in self._layered.model.state_dict(keep_vars=True).items():
            if id(tensor) in seen:
                continue
            seen.add(id(tensor))
            if name in self.specs:
                shapes[name] = torch.empty_like(tensor, dtype=self.specs[name].storage_dtype, device="meta")
            else:
                shapes[name] = tensor.detach()
        return shapes

    def _take_params(self, needed: Collection[str]) -> dict[str, ManagedParam]:
        weights = {}
        for names in self._gathered_together(needed):
            weights.update(self._take_together(names))
        share_streams([weight.sharded_with for weight in weights.values() if weight.sharded_with])

        # Every stage runs the embedding, to work out its own blocks' masks. One zero stands for each other parameter.
        for name, spec in self.specs.items():
            if name not in needed:
                parameter = self._layered.weights[name]
                zero = torch.zeros((), dtype=spec.compute_dtype, device=self._streams.device)
                parameter.data = zero.expand(parameter.shape)
        return {name: weights[name] for name in self.specs if name in needed}

    def _gathered_together(self, needed: Collection[str]) -> list[list[str]]:
        """Divides the parameters into those that share an all-gather. One that is not sharded stands alone.

        Most groups stay whole. But a head that reads a small table of the embedding's group must not gather all of it.
        """
        readers = defaultdict(list)
        for layer_idx, layer in enumerate(self._layered.layout.layers):
            for name in layer.reads:
                readers[name].append(layer_idx)

        together: dict[object, list[str]] = defaultdict(list)
        for group_idx, group in enumerate(self._layered.layout.param_groups):
            for name in group:
                spec = self.specs[name]
                key = (group_idx, tuple(readers[name]), spec.storage_dtype, spec.compute_dtype)
                if name in needed:
                    together[key if spec.sharded else name].append(name)
        return list(together.values())

    def _take_together(self, names: Sequence[str]) -> dict[str, ManagedParam]:
        common = self.specs[names[0]]
        ranks = self._comm.dp if common.sharded else Group()
        layouts = {name: ShardLayout(self._layered.weights[name].shape, ranks) for name in names}
        shards = {name: self._store(name, layouts[name]) for name in names}
        sharded_with = ShardedParams(shards, ranks, common.compute_dtype) if common.sharded else None

        weights = {}
        for name in names:
            parameter = self._layered.weights[name]
            spec = self.specs[name]
            weights[name] = ManagedParam(
                name, parameter, spec, layouts[name], shards[name], sharded_with, self._streams
            )
            weights[name].stored.release()
        return weights

    def _store(self, name: str, layout: ShardLayout) -> Shard:
        """Copies this rank's shard of a parameter to where its spec says."""
        spec = self.specs[name]
        device = self._streams.device
        self._layered.read(name)
        parameter = self._layered.weights[name]
        shard_shape = layout.shard_shape(parameter.shape)
        local = OffloadedTensor.allocate(shard_shape, spec.storage_dtype, device, self._targets[spec.location])
        local.backing_tensor().copy_(layout.shard(parameter.detach()))
        if not spec.sharded:
            return Shard(local, local.tensor.view(parameter.shape))

        # Until the first all-gather there is only a shape and a dtype, and reading it is an error.
        parameter.data = torch.empty(parameter.shape, dtype=spec.storage_dtype, device=device)
        parameter.untyped_storage().resize_(0)
        is_converted = spec.compute_dtype != spec.storage_dtype
        return Shard(local, parameter.data if is_converted else parameter)

    def _add_state(self, name: str, rule: UpdateRule) -> None:
        spec = self.specs[name]
        shapes = state_shapes(rule, self._layered.weights[name].shape, spec.precision)
        shapes["step"] = ((), torch.float32)
        for state_name, (shape, dtype) in shapes.items():
            self.state_shapes[f"{name}.{SAVED_SUFFIXES[state_name]}"] = torch.empty(shape, dtype=dtype, device="meta")
        if name in self.own:
            self.own[name].add_state(rule, self._targets[spec.state_location])

    def _described(self, name: str) -> Tensor:
        """Returns a meta tensor like the named one, or the tensor itself if the engine does not manage it."""
        return self.state_shapes[name] if name in self.state_shapes else self.model_shapes[name]

    def _parse(self, name: str) -> tuple[str | None, str | None]:
        """Returns the names of the parameter and of the state. Buffers and unused parameters have neither."""
        if name in self.state_shapes:
            param_name, _, suffix = name.rpartition(".")
            return param_name, _STATE_OF_SUFFIX[suffix]
        if name in self.specs:
            return name, None
        return None, None

    def _mean_of_replicas(self, weight: ManagedParam, seed: int) -> Tensor:
        own = weight.stored.backing_tensor()
        if not weight.spec.trained:
            return own
        total = self._comm.dp.all_reduce(own.to("cpu", torch.float32, copy=True))
        mean = total / len(self._comm.dp)
        if own.dtype == torch.bfloat16:
            row_bits, column_bits = weight.rounding_noise(seed)
            mean = quantize.stochastic_round_bf16(mean, (row_bits ^ column_bits).cpu())
        return mean.to(own.dtype)


def _backing_tensor(weight: ManagedParam, state_name: str | None) -> Tensor:
    if state_name is None:
        return weight.stored.backing_tensor()
    if state_name == "step":
        return weight.step_count
    return weight.state[state_name].backing_tensor()
