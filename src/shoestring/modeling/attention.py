"""Chooses the fastest attention that still computes what the model defines, and reads attention weights for pictures.

Every kernel here is registered with transformers' `AttentionInterface`, so the models themselves are not changed.
The plan picks one of three:

- "default" is the model's own, usually SDPA.
- "flex" is FlexAttention, which skips the masked parts of a packed row on a GPU.
- "documents" does the same on a CPU, where SDPA would compute every pair of tokens and then mask most of them. It calls
  SDPA on only the squares along the mask's diagonal, so the arithmetic is SDPA's own.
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
from shoestring.modeling.structure import language_models

Attention = Literal["default", "flex", "documents"]

FLEX_TILES = (32, 16)  # These serve heads that are too wide for torch's own tiles. The fastest is first.

# The names under which transformers knows each kernel.
DOCUMENTS = "shoestring_documents"
_FLEX = "flex_attention"
_TILED_FLEX = {tile: f"shoestring_flex_attention_{tile}" for tile in FLEX_TILES}
_REPEATED_KV = "shoestring_repeated_kv"
_KERNELS = AttentionInterface()

_NARROWEST_FLEX_HEAD = 16
_FEWEST_TOKENS_A_CALL = 64  # Shorter documents share a call.
_FP32_BELOW_TOKENS = 192
_UNGROUPED = nn.Module()  # It stands for an attention module whose keys and values need no repeating.

# Every block of a pass gets the same mask, so it is cut into squares only once.
_squares_by_mask: WeakTensorKeyDictionary = WeakTensorKeyDictionary()


def choose_attention(model: PreTrainedModel) -> None:
    """Sets the default attention of a model that has just been built."""
    for part in language_models(model):
        if getattr(part.config.get_text_config(), "attn_logit_softcapping", None):
            part.set_attn_implementation("eager")  # SDPA has no soft cap, and would drop it in silence.
        elif compat.unfused_gptj_attention(part):
            _route_gptj(part, "sdpa")


def use_attention(model: PreTrainedModel, attention: Attention) -> None:
    if attention == "flex":
        _switch(model, _FLEX)
    elif attention == "documents":
        _switch(model, DOCUMENTS)


def adapt_attention(model: PreTrainedModel, flex_tile: int, repeats_kv: bool) -> None:
    """Suits the attention that is in use to the device. What it computes stays the same."""
    if flex_tile:
        _switch(model, _TILED_FLEX[flex_tile])
    elif repeats_kv:
        _switch(model, _REPEATED_KV)


@contextmanager
def without_flex(model: PreTrainedModel) -> Iterator[None]:
    """Within this context, a model that runs on FlexAttention runs on SDPA."""
    with ExitStack() as undo:
        name = _kernel_name(model)
        if name == _FLEX or name in _TILED_FLEX.values():
            undo.callback(_switch, model, name)
            _switch(model, "sdpa")
        yield


def builds_scores(model: PreTrainedModel) -> bool:
    """Whether attention holds a score for every pair of tokens, so that memory grows with the square of a row."""
    return _kernel_name(model) == "eager"


def dropout_rate(model: PreTrainedModel) -> float:
    text = model.config.get_text_config()
    return max(getattr(text, name, None) or 0.0 for name in ("attention_dropout", "attn_pdrop"))


def widest_head(model: PreTrainedModel) -> int:
    """Returns the size of the widest attention head, or 0 if there is none. Gemma 4's differ from layer to layer."""
    return max(_head_sizes(model), default=0)


def can_flex(model: PreTrainedModel) -> bool:
    """Whether the "flex" attention can serve this model."""
    if not _takes_any_kernel(model):
        return False
    if not compat.supports_flex(model) and not _is_routed_gptj(model):
        return False
    return min(_head_sizes(model), default=0) >= _NARROWEST_FLEX_HEAD


def can_split_documents(model: PreTrainedModel) -> bool:
    """Whether the "documents" attention can serve this model."""
    return _takes_any_kernel(model) and _kernel_name(model) == "sdpa"


def takes_ready_masks(model: PreTrainedModel) -> bool:
    """Whether its attention goes through transformers' common interface, which passes a 4D mask on as it is."""
    return bool(model.is_backend_compatible()) or _is_routed_gptj(model)


@contextmanager
def capture_attention(model: PreTrainedModel, blocks: Sequence[nn.Module]) -> Iterator[dict[nn.Module, Tensor]]:
    """Collects weights of (heads, queries, keys) for the first row that passes each block, if it has attention."""
    capture = _AttentionCapture()
    with ExitStack() as hooks:
        for block in blocks:
            hooks.enter_context(block.register_forward_pre_hook(capture.enter_block))
            # The last block's stub ends in an exception, after which an ordinary hook would not be called.
            hooks.enter_context(block.register_forward_hook(capture.leave_block, always_call=True))
        # Nothing can look into compiled code.
        with without_flex(model), torch.compiler.set_stance("force_eager"), capture:
            yield capture.weights


def _switch(model: PreTrainedModel, name: str) -> None:
    if _is_routed_gptj(model):
        _route_gptj(model, name)
    else:
        model.set_attn_implementation(name)


def _kernel_name(model: PreTrainedModel) -> str:
    config = model.get_decoder().config if _is_routed_gptj(model) else model.config.get_text_config()
    return compat.attention_name(config)


def _takes_any_kernel(model: PreTrainedModel) -> bool:
    """Whether the model computes the same under an attention function other than its own.

    Dropout would draw other masks. And a sparse model may mask for transformers' own functions only: under any other,
    MiniMax-M3 passes no mask, and expects the function to apply its indexer's choice of keys.
    """
    has_indexer = any(name.endswith("indexer") for name, _ in model.named_modules())
    return takes_ready_masks(model) and dropout_rate(model) == 0 and not has_indexer


def _head_sizes(model: PreTrainedModel) -> list[int]:
    sizes = []
    for part in language_models(model):
        for module in part.get_decoder().modules():
            if "Attention" in type(module).__name__:
                for name in ("head_dim", "head_size", "qk_head_dim", "v_head_dim"):
                    sizes.append(getattr(module, name, None))
    return [size for size in sizes if isinstance(size, int)]


def _is_routed_gptj(model: PreTrainedModel) -> bool:
    return len(language_models(model)) == 1 and bool(compat.unfused_gptj_attention(model))


def _route_gptj(model: PreTrainedModel, name: str) -> None:
    """Sends GPT-J's attention to a registered kernel, in the releases of transformers where it has only its own.

    Only the decoder, which makes the masks, gets a config that says so. transformers would refuse to build from it.
    """
    decoder = model.get_decoder()
    decoder.config = copy.copy(model.config)
    compat.name_attention(decoder.config, name)
    for module in compat.unfused_gptj_attention(model):
        compat.replace_gptj_attention(module, partial(_gptj_attention, module, name))


def _gptj_attention(
    module: Any, name: str, query: Tensor, key: Tensor, value: Tensor, mask: Any = None
) -> tuple[Tensor, None]:
    """The inputs and the output are all (rows, heads, tokens, head size)."""
    dropout = module.attn_dropout.p if module.training else 0.0
    output, _ = _KERNELS[name](module, query.to(value.dtype), key.to(value.dtype), value, mask, dropout=dropout)
    return output.transpose(1, 2), None


def _document_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Runs SDPA a document at a time, from (rows, heads, tokens, head size) to (rows, tokens, heads, head size)."""
    sdpa = _KERNELS["sdpa"]
    rows, _, tokens, _ = query.shape
    if (
        attention_mask is None
        or attention_mask.dtype != torch.bool
        or attention_mask.shape != (rows, 1, tokens, tokens)
        or options.get("position_bias") is not None
    ):
        return sdpa(module, query, key, value, attention_mask, **options)

    if attention_mask not in _squares_by_mask:
        _squares_by_mask[attention_mask] = [square for row in attention_mask[:, 0] for square in _diagonal_squares(row)]
    squares = _squares_by_mask[attention_mask]
    lengths = [length for length, _ in squares]
    # Each document's piece is (its tokens, heads, head size).
    queries, keys, values = (tensor.transpose(1, 2).flatten(0, 1).split(lengths) for tensor in (query, key, value))

    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else value.dtype
    outputs = []
    for (length, mask), *pieces in zip(squares, queries, keys, values, strict=True):
        # In bf16, each new length costs kernels of its own, and a short one runs no faster.
        compute_dtype = torch.float32 if length < _FP32_BELOW_TOKENS else dtype
        with torch.autocast("cpu", enabled=False):
            heads_first = [piece.transpose(0, 1)[None].to(compute_dtype) for piece in pieces]
            output, _ = sdpa(module, *heads_first, mask, **options)
            outputs.append(output.to(dtype))
    joined = torch.cat(outputs, dim=1)
    return joined.view(rows, tokens, *joined.shape[2:]), None


def _diagonal_squares(mask: Tensor) -> list[tuple[int, Tensor | None]]:
    """Cuts a mask of (tokens, tokens) wherever no token on one side sees a token on the other.

    Returns each square's side and its mask of (1, 1, side, side), or None where that is plainly causal.
    """
    linked = (mask | mask.T).view(torch.uint8)
    first_link = linked.argmax(1)
    first_link_from_here_on = first_link.flip(0).cummin(0).values.flip(0)
    can_start_square = first_link_from_here_on == torch.arange(len(mask))

    starts = [0]
    for start in can_start_square.nonzero().flatten().tolist():
        if start - starts[-1] >= _FEWEST_TOKENS_A_CALL:
            starts.append(start)

    squares = []
    for start, stop in pairwise([*starts, len(mask)]):
        square = mask[start:stop, start:stop]
        is_causal = torch.equal(square, torch.ones_like(square).tril())
        squares.append((stop - start, None if is_causal else square.clone()[None, None]))
    return squares


def _tiled_flex_attention(tile: int, module: nn.Module, *tensors: Any, **options: Any) -> Any:
    """Runs FlexAttention with smaller tiles and less prefetching, which take less of the GPU's shared memory."""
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
    return _KERNELS[_FLEX](module, *tensors, **options)


def _repeated_kv_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> Any:
    """Runs SDPA with a key and a value for each query head, which its memory-efficient kernel needs.

    `query` is (rows, heads, tokens, head size). `key` and `value` may have fewer heads.
    """
    group_size = query.shape[1] // key.shape[1]
    if group_size > 1:
        key = key.repeat_interleave(group_size, dim=1)
        value = value.repeat_interleave(group_size, dim=1)
    if options.get("is_causal") is None:
        options["is_causal"] = getattr(module, "is_causal", True)
    return _KERNELS["sdpa"](_UNGROUPED, query, key, value, attention_mask, **options)


class _AttentionCapture(TorchFunctionMode):
    """Watches torch's functions inside a block, to get its attention weights from SDPA or from eager attention."""

    def __init__(self) -> None:
        super().__init__()
        self.weights: dict[nn.Module, Tensor] = {}
        self._block: nn.Module | None = None

    def enter_block(self, block: nn.Module, _inputs: object) -> None:
        self._block = block

    def leave_block(self, *_: object) -> None:
        self._block = None

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if self._block is None or self._block in self.weights:
            return result
        if func is F.scaled_dot_product_attention:
            # The fused kernel does not return its weights, but they are its output if the values are the identity.
            query, key, value, *rest = args
            identity = torch.eye(key.shape[-2]).to(value).expand(*value.shape[:-1], -1)
            self.weights[self._block] = func(query, key, identity, *rest, **kwargs)[0].float().cpu()
        elif func in (F.softmax, torch.softmax) and result.ndim == 4:
            self.weights[self._block] = result[0].float().cpu()
        return result


def _register(name: str, kernel: Callable[..., Any], masks_like: str) -> None:
    AttentionInterface.register(name, kernel)
    AttentionMaskInterface.register(name, AttentionMaskInterface()[masks_like])


_register(DOCUMENTS, _document_attention, masks_like="sdpa")
_register(_REPEATED_KV, _repeated_kv_attention, masks_like="sdpa")
for _tile, _name in _TILED_FLEX.items():
    _register(_name, partial(_tiled_flex_attention, _tile), masks_like=_FLEX)
