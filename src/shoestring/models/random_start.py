"""Drawing a new model's weights on every core. torch draws on one, which takes minutes for billions of values."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

PIECE_VALUES = 2**20
# Of `Tensor` and of `torch.nn.init`. None depends on how many rows it is given.
_DRAWS = ("normal_", "uniform_", "kaiming_uniform_")


class ParallelInit(TorchFunctionMode):
    """A large tensor is drawn in runs of rows, each from its own seed, so the number of threads changes nothing."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", None) not in _DRAWS:
            return func(*args, **kwargs)
        options = dict(kwargs)
        tensor, *rest = args or [options.pop("tensor")]
        is_too_small = tensor.is_meta or tensor.numel() <= PIECE_VALUES or tensor.ndim < 2
        if is_too_small or options.pop("generator", None) or options.get("mode", "fan_in") != "fan_in":
            return func(*args, **kwargs)

        def draw(piece: Tensor, seed: int) -> None:
            func(piece, *rest, **options, generator=torch.Generator().manual_seed(seed))

        pieces = tensor.detach().split(max(1, PIECE_VALUES // tensor[0].numel()))
        # A generator takes only 32 bits of its seed. Counting up from one draw, no two pieces of a tensor are alike.
        first_seed = int(torch.randint(2**32, ()))
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            list(pool.map(draw, pieces, range(first_seed, first_seed + len(pieces))))
        return tensor
