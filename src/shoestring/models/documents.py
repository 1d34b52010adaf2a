"""Attention over packed rows, a document at a time.

On a CPU, SDPA computes every pair of tokens in a row and then masks most of them. This makes the same calls on only the
squares along the mask's diagonal, so the arithmetic is SDPA's own.
"""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary
from transformers import AttentionInterface, AttentionMaskInterface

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
