"""Loading a model with its blocks' weights left on the disk, to be read one by one as each is put in its place.

transformers renames, casts, stacks and splits a checkpoint's tensors as it loads them. It is given tensors that only
note what is done to them, and each weight then knows how it is made from the files.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from shoestring.internals import tensor_without_values
from shoestring.models.naming import destinations

Reader = Callable[[], Tensor]
LazyWeights = dict[str, Reader]


@dataclass(frozen=True)
class LazyTensor:
    """A tensor in a file. transformers reads one by indexing it."""

    read: Reader
    like: Tensor | None = None  # its shape and type, where the file tells them without being read

    def __getitem__(self, index: Any) -> Tensor:
        return self.read()[index]


class _Deferred(Tensor):
    """Raises RuntimeError at an operation that needs its values or would change them."""

    read: Reader

    def __new__(cls, like: Tensor, read: Reader) -> Self:
        made = tensor_without_values(cls, like)
        made.read = read
        return made

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        def call(value_of: Callable[[Any], Tensor], **changes: Any) -> Any:
            def swapped(item: Any) -> Any:
                if isinstance(item, list | tuple):
                    return [swapped(inner) for inner in item]
                return value_of(item) if isinstance(item, Tensor) else item

            options = {name: changes.get(name, swapped(item)) for name, item in (kwargs or {}).items()}
            return func(*swapped(args), **options)

        def result() -> Any:
            return call(lambda tensor: tensor.read() if isinstance(tensor, cls) else tensor)

        operation = func.__name__.partition(".")[0]
        if operation.endswith("_"):
            raise RuntimeError(f"{func} works in place.")
        # Some families prepare starting values in a tensor of the same shape, even for a weight that was loaded.
        if operation.endswith("_like"):
            return call(lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype))
        like = call(lambda t: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta"), device="meta")
        if isinstance(like, Tensor):
            return cls(like, result)
        return [cls(part, lambda index=index: result()[index]) for index, part in enumerate(like)]  # type: ignore[misc]


def is_in_a_block(name: str) -> bool:
    return bool(re.search(r"\.\d+\.", f".{name}"))


def deferred(tensors: Mapping[str, Any], blank: PreTrainedModel) -> dict[str, Any]:
    """The same tensors, with the blocks' weights replaced by ones that are not read while the model loads."""
    buffers = {name for name, _ in blank.named_buffers(remove_duplicate=False)}
    result = dict(tensors)
    for name, place in destinations(blank, tensors).items():
        tensor = tensors[name]
        has_header = isinstance(tensor, LazyTensor) and tensor.like is not None
        if has_header and is_in_a_block(place) and place not in buffers:
            result[name] = _Deferred(tensor.like, tensor.read)
    return result


def take_readers(model: nn.Module) -> dict[nn.Parameter, Reader]:
    """Each deferred weight becomes a plain one that takes no memory: one value, repeated. Buffers are read now."""
    stand_ins: dict[Tensor, nn.Parameter] = {}
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            if isinstance(buffer, _Deferred):
                setattr(module, name, buffer.read())
        for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if isinstance(weight, _Deferred):
                blank = nn.Parameter(torch.zeros((), dtype=weight.dtype).expand(weight.shape), weight.requires_grad)
                setattr(module, name, stand_ins.setdefault(weight, blank))
    return {stand_in: _contiguous(weight) for weight, stand_in in stand_ins.items()}


def _contiguous(weight: Any) -> Reader:
    return lambda: weight.read().contiguous()
