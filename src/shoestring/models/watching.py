"""Reading a model's attention weights while it runs, whichever kernel computes them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from shoestring.models.attention import without_flex


class _Watcher(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.block: nn.Module | None = None
        self.weights: dict[nn.Module, Tensor] = {}

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if self.block is None or self.block in self.weights:
            return result
        if func is F.scaled_dot_product_attention:
            # The fused kernel keeps its weights to itself, but gives them back if the values are the identity.
            query, key, value, *rest = args
            identity = torch.eye(key.shape[-2]).to(value).expand(*value.shape[:-1], -1)
            self.weights[self.block] = func(query, key, identity, *rest, **kwargs or {})[0].float().cpu()
        elif func in (F.softmax, torch.softmax) and result.ndim == 4:
            self.weights[self.block] = result[0].float().cpu()
        return result


@contextmanager
def capture_attention(model: PreTrainedModel, blocks: Sequence[nn.Module]) -> Iterator[dict[nn.Module, Tensor]]:
    """Collects (heads, queries, keys) for the first row that passes each of these blocks, if it has attention."""
    watcher = _Watcher()
    with ExitStack() as undo:
        for block in blocks:
            undo.enter_context(block.register_forward_pre_hook(lambda block, _: setattr(watcher, "block", block)))
            # The last block's stand-in ends in an exception.
            undo.enter_context(
                block.register_forward_hook(lambda *_: setattr(watcher, "block", None), always_call=True)
            )
        # Nothing can look into compiled code.
        with without_flex(model), torch.compiler.set_stance("force_eager"), watcher:
            yield watcher.weights
