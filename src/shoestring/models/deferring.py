"""Loading a model with its blocks' weights left on the disk, to be read one by one as each is put in its place."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

Unread = dict[str, Callable[[], Tensor]]


def is_in_a_block(name: str) -> bool:
    return bool(re.search(r"\.\d+\.", f".{name}"))


class Deferral:
    """Gives transformers a stand-in for each such tensor: one value, repeated. It is found again by its address."""

    def __init__(self, tensors: Mapping[str, Any], blank: PreTrainedModel, dtype: torch.dtype) -> None:
        shapes = {name: weight.shape for name, weight in blank.named_parameters()}
        self.tensors, self._stored = dict(tensors), {}
        for name, stored in tensors.items():
            shape = shapes.get(name) or shapes.get(f"{blank.base_model_prefix}.{name}")
            stored_shape = stored.get_shape() if hasattr(stored, "get_shape") else getattr(stored, "shape", None)
            if is_in_a_block(name) and shape and list(shape) == list(stored_shape or ()):
                self.tensors[name] = torch.zeros((), dtype=dtype).expand(shape)
                self._stored[self.tensors[name].data_ptr()] = stored

    def unread(self, model: PreTrainedModel) -> Unread | None:
        """None if transformers has copied or converted a stand-in, which leaves zeros where a weight belongs."""
        found = {name: weight for name, weight in model.named_parameters() if weight.data_ptr() in self._stored}
        if len(found) != len(self._stored) or any(
            any(weight.stride()) for weight in found.values() if weight.numel() > 1
        ):
            return None
        return {name: _reader(self._stored[weight.data_ptr()], weight.dtype) for name, weight in found.items()}


def _reader(stored: Any, dtype: torch.dtype) -> Callable[[], Tensor]:
    return lambda: stored[...].to(dtype)
