"""The part of a model that one worker holds, and the whole model's tensors by name."""

from collections.abc import Collection
from pathlib import Path

import torch
from torch import Tensor

from shoestring.engine.ownership import Loan, Ownership
from shoestring.engine.parking import Bus
from shoestring.engine.tiers import Tiers
from shoestring.engine.weight import Weight
from shoestring.models.stack import Stack
from shoestring.optim import formats
from shoestring.optim.rule import Rule, state_shapes
from shoestring.parallel.crew import Crew, Group
from shoestring.planning.plan import Plan

_CPU = torch.device("cpu")


class Holdings:
    """A tensor's name is its weight's, then, for the optimizer's, a dot and the part: `lm_head.weight.mean`."""

    def __init__(
        self,
        stack: Stack,
        plan: Plan,
        crew: Crew,
        bus: Bus,
        rule: Rule | None,
        fixed: Collection[str],
        disk_folder: Path,
    ) -> None:
        self._stack, self._plan, self._crew, self._bus = stack, plan, crew, bus
        worker = crew.forward.index
        ownership = Ownership.of(stack.layout, plan.stage_starts, worker)
        self.depths, self._owners, self._loans = ownership.depths, ownership.owners, ownership.loans
        self.first_block = max(0, self.depths.start - 1)
        own_units = [
            {name: stack.weights[name].numel() for name in unit if self._owners[name] == worker}
            for unit in stack.layout.units
        ]
        self.tiers = Tiers(plan, bus, disk_folder, own_units, fixed, self.first_block)
        for name in stack.unread.keys() - self._owners.keys():
            stack.read(name)
        self.model_shapes = self._model_shapes()
        self.weights = self._take_weights()
        self.own = {name: weight for name, weight in self.weights.items() if self._owners[name] == worker}
        self.state_shapes: dict[str, Tensor] = {}
        for name in self._owners:  # only now, when the loaded copy has been freed
            if rule and name not in fixed:
                self._add_state(name, rule)

    def unit(self, index: int) -> list[Weight]:
        return [self.weights[name] for name in self._stack.layout.units[index]]

    def return_gradients(self) -> None:
        for name, owner, reader in self._active_loans():
            if reader == self._crew.forward.index:
                self._toward(owner).send(self.weights[name].summed_gradient(), owner)
                self.weights[name].gradient = None
            else:
                self.weights[name].accumulate(self._toward(owner, reader).receive(reader, self._bus.device))

    def renew_loans(self, everything: bool = False) -> None:
        for name, owner, reader in self._active_loans(everything):
            self._bus.drain()
            home = self.weights[name].stored.home()
            if owner == self._crew.forward.index:
                self._toward(reader).send(home.to(self._bus.device), reader)
            else:
                home.copy_(self._toward(reader, owner).receive(owner, self._bus.device))

    def read(self, name: str, mean_seed: int | None = None) -> Tensor:
        """The whole tensor, on the first worker. All must call it. With `mean_seed`, a weight is the replicas' mean."""
        like, (weight_name, part) = self._like(name), self._parse(name)
        if weight_name is None:
            return like
        self._bus.drain()
        line, owner, tensor = self._crew.backward, self._owners[weight_name], like
        if weight := self.own.get(weight_name):
            home = self._home(weight, part) if part or mean_seed is None else self._mean(weight, mean_seed)
            tensor = home if part == "updates" else weight.joined(home, like.shape)
        if owner and self._crew.peers.index == 0:
            if line.index == owner:
                line.send(tensor.cpu(), 0)
                line.flush()
            elif line.index == 0:
                tensor = line.receive(owner, _CPU)
        return tensor

    def write(self, name: str, whole: Tensor) -> None:
        self._bus.drain()
        weight_name, part = self._parse(name)
        if weight_name is None:
            self._like(name).copy_(whole)
        elif weight := (self.own if part else self.weights).get(weight_name):
            self._home(weight, part).copy_(whole if part == "updates" else weight.own_part(whole))

    def adopt_mean(self, seed: int) -> None:
        self._bus.drain()
        for weight in self.own.values():
            weight.stored.home().copy_(self._mean(weight, seed))
        self.renew_loans(everything=True)
        self._crew.forward.flush()
        self._crew.backward.flush()

    def own_names(self) -> list[str]:
        """Of this worker's weights and state."""
        return [*self.weights, *(name for name in self.state_shapes if self._parse(name)[0] in self.own)]

    def own_tensor(self, name: str) -> Tensor:
        """A view of where it lives. Writing to it restores it."""
        self._bus.drain()
        weight, part = self._parse(name)
        return self._home(self.weights[weight or ""], part)

    def _model_shapes(self) -> dict[str, Tensor]:
        """Each tensor of the state dict under its first name: the shape of a weight, or anything else itself."""
        tensors = self._stack.model.state_dict(keep_vars=True)
        first_names = {id(tensor): name for name, tensor in reversed(tensors.items())}
        return {
            name: torch.empty_like(tensor, device="meta") if name in self._owners else tensor.detach()
            for name, tensor in tensors.items()
            if first_names[id(tensor)] == name
        }

    def _take_weights(self) -> dict[str, Weight]:
        worker, plan, weights = self._crew.forward.index, self._plan, {}
        shards, on_loan = self._crew.peers if plan.sharded else Group(), {loan.name for loan in self._loans}
        for name, owner in self._owners.items():
            parameter = self._stack.weights[name]
            if owner == worker or name in on_loan:
                self._stack.read(name)
                weights[name] = Weight(name, parameter, self._bus, plan, shards, self.tiers.of_weight(name))
            else:  # one value stands for all: the model still runs its entry here, to work out its blocks' masks
                dtype = plan.working_dtype(parameter.dtype)
                parameter.data = torch.zeros((), dtype=dtype, device=self._bus.device).expand(parameter.shape)
        return weights

    def _add_state(self, name: str, rule: Rule) -> None:
        parts = state_shapes(rule, self._stack.weights[name].shape, self._plan.precision)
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

    def _home(self, weight: Weight, part: str) -> Tensor:
        return weight.updates if part == "updates" else (weight.state[part] if part else weight.stored).home()

    def _mean(self, weight: Weight, seed: int) -> Tensor:
        home = weight.stored.home()
        if f"{weight.name}.updates" not in self.state_shapes:  # it never trains, so the replicas agree
            return home
        mean = self._crew.peers.sum(home.to(_CPU, torch.float32, copy=True)) / len(self._crew.peers)
        if home.dtype == torch.bfloat16:
            mean = formats.round_to_bf16(mean, torch.bitwise_xor(*weight.noise(seed)).cpu())
        return mean.to(home.dtype)

    def _active_loans(self, everything: bool = False) -> list[Loan]:
        return [loan for loan in self._loans if everything or self.weights[loan.name].trains]

    def _toward(self, receiver: int, sender: int | None = None) -> Group:
        return (
            self._crew.forward
            if receiver > (self._crew.forward.index if sender is None else sender)
            else self._crew.backward
        )
