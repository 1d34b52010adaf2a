"""Running only a part of a model's own forward, by putting stand-ins in the place of its blocks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class _LastBlockReached(Exception):
    pass


@dataclass(frozen=True)
class Blocks:
    modules: list[nn.Module]
    tuple_length: int  # of a block's result; 0 where it is a bare tensor

    def capture_layer_inputs(self, forward: Callable[[], object]) -> tuple[Tensor, list[Arguments]]:
        """Runs what comes before the blocks. Returns the first one's input, and each one's other arguments."""
        seen: list[Tensor] = []
        arguments: list[Arguments] = []

        def record(hidden_states: Tensor, *args: Any, **kwargs: Any) -> object:
            seen.append(hidden_states)
            arguments.append((args, kwargs))
            if len(seen) == len(self.modules):
                raise _LastBlockReached
            return self._as_result(hidden_states)

        with patch_forward(self.modules, record), suppress(_LastBlockReached):
            forward()
        return seen[0], arguments

    def stub_layers(self, hidden: Tensor) -> AbstractContextManager[None]:
        """Within this, a forward applies what comes after the blocks to `hidden`."""
        return patch_forward(self.modules, lambda *_, **__: self._as_result(hidden))

    def _as_result(self, hidden: Tensor) -> object:
        return (hidden, *[None] * (self.tuple_length - 1)) if self.tuple_length else hidden


@contextmanager
def patch_forward(modules: Sequence[nn.Module], forward: Callable[..., object]) -> Iterator[None]:
    own = [vars(module).get("forward") for module in modules]
    try:
        for module in modules:
            vars(module)["forward"] = forward
        yield
    finally:
        for module, previous in zip(modules, own, strict=True):
            vars(module).pop("forward", None)
            if previous is not None:
                vars(module)["forward"] = previous
