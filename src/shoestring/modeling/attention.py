"""Reading a model's attention weights while it runs, whichever kernel computes them.

Choosing the fastest attention that still computes what the model defines.

Attention over packed rows, a document at a time.

On a CPU, SDPA computes every pair of tokens in a row and then masks most of them. This makes the same calls on only the
squares along the mask's diagonal, so the arithmetic is SDPA's own.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from shoestring import compat
from shoestring.models.chunked import ChunkedForCausalLM

NAME = "shoestring_documents"
_FEWEST_TOKENS = 64  # shorter documents share a call
_WIDENED_BELOW_TOKENS = 192

# Every block of a pass gets the same mask, so it is cut up once.
_squares: WeakTensorKeyDictionary = WeakTensorKeyDictionary()


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    sdpa, mask, (rows, _, tokens, _) = AttentionInterface()["sdpa"], attention_mask, query.shape
    if (
        mask is None
        or (mask.dtype, mask.shape) != (torch.bool, (rows, 1, tokens, tokens))
        or options.get("position_bias") is not None
    ):
        return sdpa(module, query, key, value, mask, **options)
    if mask not in _squares:
        _squares[mask] = [square for row in mask[:, 0] for square in _diagonal_squares(row)]
    lengths, masks = zip(*_squares[mask], strict=True)
    pieces = (tensor.transpose(1, 2).flatten(0, 1).split(lengths) for tensor in (query, key, value))
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else value.dtype
    outputs = []
    for length, square, *tensors in zip(lengths, masks, *pieces, strict=True):
        # In bf16, each new length costs kernels of its own, and a short one runs no faster.
        inner = torch.float32 if length < _WIDENED_BELOW_TOKENS else dtype
        with torch.autocast("cpu", enabled=False):
            heads_first = (tensor.transpose(0, 1)[None].to(inner) for tensor in tensors)
            outputs.append(sdpa(module, *heads_first, square, **options)[0].to(dtype))
    return torch.cat(outputs, dim=1).view(rows, tokens, *outputs[0].shape[2:]), None


def _diagonal_squares(mask: Tensor) -> list[tuple[int, Tensor | None]]:
    """Each square's side and its mask, or None where that is plainly causal."""
    sees = (mask | mask.T).view(torch.uint8)
    earliest_seen_from_here_on = sees.argmax(1).flip(0).cummin(0).values.flip(0)
    edges = [0]
    for start in (earliest_seen_from_here_on == torch.arange(len(mask))).nonzero().flatten().tolist():
        if start - edges[-1] >= _FEWEST_TOKENS:
            edges.append(start)
    squares = [mask[start:stop, start:stop] for start, stop in pairwise([*edges, len(mask)])]
    return [
        (len(each), None if torch.equal(each, torch.ones_like(each).tril()) else each.clone()[None, None])
        for each in squares
    ]


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, AttentionMaskInterface()["sdpa"])


Attention = Literal["own", "default", "flex", "documents"]
_FLEX, _FUNCTIONS = "flex_attention", AttentionInterface()
_NARROWEST_FLEX_HEAD = 16
FLEX_TILES = (32, 16)  # for heads too wide for torch's own tiles, from the fastest
_TILED_FLEX = {tile: f"shoestring_flex_attention_{tile}" for tile in FLEX_TILES}
_REPEATED_KV = "shoestring_repeated_kv"
_UNGROUPED = nn.Module()  # it stands for an attention module whose keys and values need no repeating


def choose_attention(model: PreTrainedModel) -> None:
    for part in (model.large, model.small) if isinstance(model, ChunkedForCausalLM) else (model,):
        if getattr(part.config.get_text_config(), "attn_logit_softcapping", None):
            part.set_attn_implementation("eager")  # SDPA has no soft cap, and would drop it in silence
        elif compat.unfused_gptj_attention(part):
            _route_gptj(part, "sdpa")


def builds_scores(model: PreTrainedModel) -> bool:
    """Whether attention holds a score for every pair of tokens, so that memory grows with the square of a row."""
    return _name(model) == "eager"


def dropout_rate(model: PreTrainedModel) -> float:
    text = model.config.get_text_config()
    return max(getattr(text, name, None) or 0.0 for name in ("attention_dropout", "attn_pdrop"))


def can_flex(model: PreTrainedModel) -> bool:
    """Whether `flex_attention`, which skips the parts of a packed row that are masked, can serve this model."""
    if not (_takes_any_attention(model) and (compat.supports_flex(model) or _is_routed_gptj(model))):
        return False
    return min(_head_sizes(model), default=0) >= _NARROWEST_FLEX_HEAD


def widest_head(model: PreTrainedModel) -> int:
    """The size of the widest attention head, or 0 if there is none. Gemma 4's differ from layer to layer."""
    return max(_head_sizes(model), default=0)


def _head_sizes(model: PreTrainedModel) -> list[int]:
    decoder = model if isinstance(model, ChunkedForCausalLM) else model.get_decoder()
    sizes = []
    for module in decoder.modules():
        if "Attention" in type(module).__name__:
            sizes += [getattr(module, name, None) for name in ("head_dim", "head_size", "qk_head_dim", "v_head_dim")]
    return [size for size in sizes if isinstance(size, int)]


def can_split_documents(model: PreTrainedModel) -> bool:
    """Whether `documents.py`, which does the same on a CPU, can."""
    return _takes_any_attention(model) and _name(model) == "sdpa"


def takes_ready_masks(model: PreTrainedModel) -> bool:
    """Whether its attention goes through transformers' common interface."""
    return bool(model.is_backend_compatible() or _is_routed_gptj(model))


def use_attention(model: PreTrainedModel, attention: Attention) -> None:
    if attention in ("flex", "documents"):
        _switch(model, _FLEX if attention == "flex" else NAME)


def adapt_attention(model: PreTrainedModel, flex_tile: int, repeats_kv: bool) -> None:
    """Suits the attention that is in use to the device. What it computes stays the same."""
    if flex_tile:
        _switch(model, _TILED_FLEX[flex_tile])
    elif repeats_kv:
        _switch(model, _REPEATED_KV)


@contextmanager
def without_flex(model: PreTrainedModel) -> Iterator[None]:
    with ExitStack() as undo:
        name = _name(model)
        if name == _FLEX or name in _TILED_FLEX.values():
            undo.callback(_switch, model, name)
            _switch(model, "sdpa")
        yield


def _switch(model: PreTrainedModel, name: str) -> None:
    if _is_routed_gptj(model):
        _route_gptj(model, name)
    else:
        model.set_attn_implementation(name)


def _name(model: PreTrainedModel) -> str:
    return compat.attention_name(
        model.get_decoder().config if _is_routed_gptj(model) else model.config.get_text_config()
    )


def _takes_any_attention(model: PreTrainedModel) -> bool:
    """Whether the model computes the same under an attention function other than its own.

    Dropout would draw other masks. And a sparse model may mask for transformers' own functions only: under any other,
    MiniMax-M3 passes no mask, and expects the function to apply its indexer's choice of keys.
    """
    has_indexer = any(name.endswith("indexer") for name, _ in model.named_modules())
    return takes_ready_masks(model) and not dropout_rate(model) and not has_indexer


def _is_routed_gptj(model: PreTrainedModel) -> bool:
    return not isinstance(model, ChunkedForCausalLM) and bool(compat.unfused_gptj_attention(model))


def _route_gptj(model: PreTrainedModel, name: str) -> None:
    """Only the decoder, which makes the masks, is told: transformers would refuse to build from such a config."""
    decoder = model.get_decoder()
    decoder.config = config = copy.copy(model.config)
    compat.name_attention(config, name)
    for module in compat.unfused_gptj_attention(model):
        compat.replace_gptj_attention(module, partial(_gptj_attention, module, name))


def _gptj_attention(
    module: Any, name: str, query: Tensor, key: Tensor, value: Tensor, mask: Any = None
) -> tuple[Tensor, None]:
    dropout = module.attn_dropout.p if module.training else 0.0
    output, _ = _FUNCTIONS[name](module, query.to(value.dtype), key.to(value.dtype), value, mask, dropout=dropout)
    return output.transpose(1, 2), None


def _tiled_flex_attention(tile: int, module: nn.Module, *tensors: Any, **options: Any) -> Any:
    """Smaller tiles and fewer stages of prefetching take less of the GPU's shared memory."""
    options["kernel_options"] = {
        "fwd_BLOCK_M": tile,
        "fwd_BLOCK_N": tile,
        "fwd_num_stages": 2,
        "bwd_BLOCK_M1": tile,
        "bwd_BLOCK_N1": tile,
        "bwd_BLOCK_M2": tile,
        "bwd_BLOCK_N2": tile,
        "bwd_num_stages": 1,
        "num_warps": 4,
        # A short row would go to the kernel for decoding, which needs all its queries in one tile.
        "FORCE_USE_FLEX_ATTENTION": True,
    }
    return _FUNCTIONS[_FLEX](module, *tensors, **options)


def _repeated_kv_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> Any:
    """SDPA with a key and a value for each query head, which its memory-efficient kernel needs.

    `query` is (rows, heads, tokens, head size). `key` and `value` may have fewer heads.
    """
    group_size = query.shape[1] // key.shape[1]
    if group_size > 1:
        key = key.repeat_interleave(group_size, dim=1)
        value = value.repeat_interleave(group_size, dim=1)
    if options.get("is_causal") is None:
        options["is_causal"] = getattr(module, "is_causal", True)
    return _FUNCTIONS["sdpa"](_UNGROUPED, query, key, value, attention_mask, **options)


AttentionInterface.register(_REPEATED_KV, _repeated_kv_attention)
AttentionMaskInterface.register(_REPEATED_KV, AttentionMaskInterface()["sdpa"])
for _tile, _tiled_name in _TILED_FLEX.items():
    AttentionInterface.register(_tiled_name, partial(_tiled_flex_attention, _tile))
    AttentionMaskInterface.register(_tiled_name, AttentionMaskInterface()[_FLEX])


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
