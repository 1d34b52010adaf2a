"""One trainable tensor with its optimizer state and its gradient, wherever each is kept."""

import re

import torch
from torch import Tensor, nn

from shoestring.engine.parking import Bus, Movable, Parked, Widened
from shoestring.optim.rule import Rule, state_shapes
from shoestring.planning.plan import Plan


class Weight:
    def __init__(self, name: str, parameter: nn.Parameter, bus: Bus, plan: Plan, park: bool) -> None:
        """Takes over the parameter's memory, so that the model is never held twice."""
        self.name, self.parameter, self._bus = name, parameter, bus
        self.stored = Parked.allocate(bus, parameter.shape, parameter.dtype, park)
        self.stored.home().copy_(parameter.detach())
        widen = parameter.dtype == torch.bfloat16 and plan.compute != "bf16"
        self.working: Movable = Widened(self.stored) if widen else self.stored
        parameter.data = self.working.tensor
        self.decays = parameter.ndim > 1 and not re.search(r"bias$|norm[^.]*\.weight$", name)
        self.state: dict[str, Parked] = {}
        self.updates = torch.zeros((), device=bus.device)
        self.gradient: Tensor | None = None
        self.parked_gradient: Parked | None = None
        self._owns_gradient = False
        self._gradient_shelf: Tensor | None = None

    def add_state(self, rule: Rule, plan: Plan, park: bool) -> None:
        for name, (shape, dtype) in state_shapes(rule, self.parameter.shape, plan.precision).items():
            self.state[name] = Parked.allocate(self._bus, shape, dtype, park)

    def accumulate(self, gradient: Tensor) -> None:
        """Sums in fp32. A step's only gradient is kept as it comes, which saves a pass over it."""
        if self.gradient is None and not gradient.is_sparse:
            self.gradient, self._owns_gradient = gradient.contiguous(), False
        elif gradient.is_sparse:
            self._own_gradient().index_add_(0, gradient._indices()[0], gradient._values().float())
        else:
            self._own_gradient().add_(gradient)

    def park_gradient(self) -> Parked:
        gradient = self._own_gradient()
        if self._gradient_shelf is None:
            self._gradient_shelf = self._bus.host_buffer(gradient.nbytes)
        self.parked_gradient = Parked(self._bus, gradient, self._gradient_shelf)
        self.parked_gradient.store()
        return self.parked_gradient

    def for_update(self) -> list[Movable]:
        return [self.working, *self.state.values(), *filter(None, [self.parked_gradient])]

    def finish_update(self) -> None:
        self.gradient = self.parked_gradient = None
        for parked in (self.stored, *self.state.values()):
            parked.store()
        if isinstance(self.working, Widened):
            self.working.expire()

    def _own_gradient(self) -> Tensor:
        if self.gradient is None:
            self.gradient = torch.zeros(self.parameter.shape, device=self._bus.device)
        elif not self._owns_gradient:  # autograd may hand one tensor to two weights
            self.gradient = self.gradient.to(torch.float32, copy=True)
        self._owns_gradient = True
        return self.gradient
