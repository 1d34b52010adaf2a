"""The part of a model that one worker holds, and the whole model's tensors by name."""

from bisect import bisect_right
from collections.abc import Collection
from pathlib import Path

import torch
from torch import Tensor

from shoestring.engine.disk import Disk
from shoestring.engine.parking import Bus, Tier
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
        layout, starts, place = stack.layout, plan.stage_starts, crew.forward.index
        self.depths = range(starts[place], [*starts, len(layout.stages)][place + 1])
        shards = crew.peers if plan.sharded else Group()
        self._owners = {
            name: bisect_right(starts, depth) - 1
            for depth, stage in enumerate(layout.stages)
            for unit in stage.completes
            for name in layout.units[unit]
        }
        # A weight that one worker updates and a later one reads, such as a tied head: (name, owner, reader).
        readers = {
            (name, bisect_right(starts, depth) - 1) for depth, stage in enumerate(layout.stages) for name in stage.reads
        }
        self._loans = sorted(
            (name, self._owners[name], reader) for name, reader in readers if reader != self._owners[name]
        )
        borrowed = {name for name, _, reader in self._loans if reader == place}
        for name in stack.unread.keys() - self._owners.keys():
            stack.read(name)
        # Each tensor of the state dict under its first name: the shape of a weight, or anything else itself.
        tensors = stack.model.state_dict(keep_vars=True)
        first_names = {id(tensor): name for name, tensor in reversed(tensors.items())}
        self.model_shapes = {
            name: torch.empty_like(tensor, device="meta") if name in self._owners else tensor.detach()
            for name, tensor in tensors.items()
            if first_names[id(tensor)] == name
        }
        self.weights: dict[str, Weight] = {}
        unit_of = {name: index for index, names in enumerate(layout.units) for name in names}
        self._disk = Disk(bus, disk_folder) if plan.uses_disk else None

        def tier(name: str, parked: int, on_disk: int) -> Tier | None:
            return None if name in borrowed else self.tier(unit_of[name], parked, on_disk)

        for name, owner in self._owners.items():
            parameter = stack.weights[name]
            if owner == place or name in borrowed:
                stack.read(name)
                self.weights[name] = Weight(
                    name, parameter, bus, plan, shards, tier(name, plan.parked_weights, plan.weights_on_disk)
                )
            else:  # one value stands for all: the model still runs its entry here, to work out its blocks' masks
                dtype = plan.working_dtype(parameter.dtype)
                parameter.data = torch.zeros((), dtype=dtype, device=bus.device).expand(parameter.shape)
        self.own = {name: weight for name, weight in self.weights.items() if name not in borrowed}
        self.state_shapes: dict[str, Tensor] = {}
        # Only now, when the loaded copy has been freed.
        for name in self._owners:
            if rule and name not in fixed:
                parts = state_shapes(rule, stack.weights[name].shape, plan.precision) | {"updates": ((), torch.float32)}
                for part, (shape, dtype) in parts.items():
                    self.state_shapes[f"{name}.{part}"] = torch.empty(shape, dtype=dtype, device="meta")
                if name in self.own:
                    self.own[name].add_state(rule, plan, tier(name, plan.parked_states, plan.states_on_disk))

    def counts(self, index: int, count: int) -> bool:
        """Whether a unit is among the first `count`, which a plan counts from where this worker's part begins."""
        return index - max(0, self.depths.start - 1) < count

    def tier(self, index: int, parked: int, on_disk: int) -> Tier | None:
        return self._disk if self.counts(index, on_disk) else self._bus if self.counts(index, parked) else None

    def unit(self, index: int) -> list[Weight]:
        """Its weights that train now."""
        weights = (self.weights[name] for name in self._stack.layout.units[index])
        return [weight for weight in weights if weight.parameter.requires_grad]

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

    def _active_loans(self, everything: bool = False) -> list[tuple[str, int, int]]:
        own = (loan for loan in self._loans if self._crew.forward.index in loan[1:])
        return [loan for loan in own if everything or self._stack.weights[loan[0]].requires_grad]

    def _toward(self, receiver: int, sender: int | None = None) -> Group:
        return (
            self._crew.forward
            if receiver > (self._crew.forward.index if sender is None else sender)
            else self._crew.backward
        )
