"""The part of a model that one worker holds, and the whole model's tensors by name."""

from collections.abc import Collection
from pathlib import Path

import torch
from torch import Tensor

from shoestring.engine.ownership import PipelinePartition, TiedParam
from shoestring.engine.parking import CopyStreams
from shoestring.engine.tiers import Placement
from shoestring.engine.weight import ManagedParam
from shoestring.models.stack import LayeredModel
from shoestring.optim import formats
from shoestring.optim.rule import UpdateRule, state_shapes
from shoestring.parallel.crew import Group, ProcessGroups
from shoestring.planning.plan import Plan

_CPU = torch.device("cpu")


class ParamStore:
    """A tensor's name is its weight's, then, for the optimizer's, a dot and the part: `lm_head.weight.mean`."""

    def __init__(
        self,
        layered: LayeredModel,
        plan: Plan,
        comm: ProcessGroups,
        streams: CopyStreams,
        rule: UpdateRule | None,
        fixed: Collection[str],
        disk_folder: Path,
    ) -> None:
        self._layered, self._plan, self._comm, self._streams = layered, plan, comm, streams
        worker = comm.pp_fwd.rank
        ownership = PipelinePartition.of(layered.layout, plan.stage_starts, worker)
        self.depths, self._owners, self._loans = ownership.depths, ownership.owners, ownership.loans
        self.first_block = max(0, self.depths.start - 1)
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

    def unit(self, index: int) -> list[ManagedParam]:
        return [self.weights[name] for name in self._layered.layout.param_groups[index]]

    def reduce_tied_grads(self) -> None:
        for name, owner, reader in self._active_loans():
            if reader == self._comm.pp_fwd.rank:
                self._toward(owner).send(self.weights[name].summed_gradient(), owner)
                self.weights[name].gradient = None
            else:
                self.weights[name].accumulate(self._toward(owner, reader).receive(reader, self._streams.device))

    def sync_tied_params(self, everything: bool = False) -> None:
        for name, owner, reader in self._active_loans(everything):
            self._streams.drain()
            home = self.weights[name].stored.home()
            if owner == self._comm.pp_fwd.rank:
                self._toward(reader).send(home.to(self._streams.device), reader)
            else:
                home.copy_(self._toward(reader, owner).receive(owner, self._streams.device))

    def full_tensor(self, name: str, mean_seed: int | None = None) -> Tensor:
        """The whole tensor, on the first worker. All must call it. With `mean_seed`, a weight is the replicas' mean."""
        like, (weight_name, part) = self._like(name), self._parse(name)
        if weight_name is None:
            return like
        self._streams.drain()
        line, owner, tensor = self._comm.pp_bwd, self._owners[weight_name], like
        if weight := self.own.get(weight_name):
            home = self._home(weight, part) if part or mean_seed is None else self._mean(weight, mean_seed)
            tensor = home if part == "updates" else weight.joined(home, like.shape)
        if owner and self._comm.dp.rank == 0:
            if line.rank == owner:
                line.send(tensor.cpu(), 0)
                line.flush()
            elif line.rank == 0:
                tensor = line.receive(owner, _CPU)
        return tensor

    def load_full_tensor(self, name: str, whole: Tensor) -> None:
        self._streams.drain()
        weight_name, part = self._parse(name)
        if weight_name is None:
            self._like(name).copy_(whole)
        elif weight := (self.own if part else self.weights).get(weight_name):
            self._home(weight, part).copy_(whole if part == "updates" else weight.shard(whole))

    def average_replicas(self, seed: int) -> None:
        self._streams.drain()
        for weight in self.own.values():
            weight.stored.home().copy_(self._mean(weight, seed))
        self.sync_tied_params(everything=True)
        self._comm.pp_fwd.flush()
        self._comm.pp_bwd.flush()

    def local_names(self) -> list[str]:
        """Of this worker's weights and state."""
        return [*self.weights, *(name for name in self.state_shapes if self._parse(name)[0] in self.own)]

    def local_tensor(self, name: str) -> Tensor:
        """A view of where it lives. Writing to it restores it."""
        self._streams.drain()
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
        worker, plan, weights = self._comm.pp_fwd.rank, self._plan, {}
        shards, on_loan = self._comm.dp if plan.sharded else Group(), {loan.name for loan in self._loans}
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
        for part, (shape, dtype) in (parts | {"updates": ((), torch.float32)}).items():
            self.state_shapes[f"{name}.{part}"] = torch.empty(shape, dtype=dtype, device="meta")
        if name in self.own:
            self.own[name].add_state(rule, self._plan, self.tiers.of_state(name))

    def _like(self, name: str) -> Tensor:
        return self.state_shapes[name] if name in self.state_shapes else self.model_shapes[name]

    def _parse(self, name: str) -> tuple[str | None, str]:
        """The weight and the part. Buffers, and weights that text never reaches, have no owner."""
        if name in self.state_shapes:
            weight, _, part = name.rpartition(".")
            return weight, part
        return name if name in self._owners else None, ""

    def _home(self, weight: ManagedParam, part: str) -> Tensor:
        return weight.updates if part == "updates" else (weight.state[part] if part else weight.stored).home()

    def _mean(self, weight: ManagedParam, seed: int) -> Tensor:
        home = weight.stored.home()
        if f"{weight.name}.updates" not in self.state_shapes:  # it never trains, so the replicas agree
            return home
        mean = self._comm.dp.all_reduce(home.to(_CPU, torch.float32, copy=True)) / len(self._comm.dp)
        if home.dtype == torch.bfloat16:
            mean = formats.stochastic_round_bf16(mean, torch.bitwise_xor(*weight.noise(seed)).cpu())
        return mean.to(home.dtype)

    def _active_loans(self, everything: bool = False) -> list[TiedParam]:
        return [loan for loan in self._loans if everything or self.weights[loan.name].trains]

    def _toward(self, receiver: int, sender: int | None = None) -> Group:
        return (
            self._comm.pp_fwd
            if receiver > (self._comm.pp_fwd.rank if sender is None else sender)
            else self._comm.pp_bwd
        )
