"""The small model's row: every token, with a slot for the large model's guidance before each chunk but the first."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from transformers import PreTrainedConfig


@dataclass(frozen=True)
class Row:
    """The items from some token on. A slot counts as a part of the chunk after it, and shares its first position."""

    chunk_tokens: int
    positions: Tensor  # of every item from the start of the text, which a cache still holds
    is_slot: Tensor  # likewise
    first_token: int
    tokens: int

    @classmethod
    def of(cls, chunk_tokens: int, first_token: int, tokens: int, device: torch.device) -> Self:
        # With a slot before chunk 0 too, the pattern would repeat every K + 1 items.
        items = torch.arange(1, _items_before(tokens, chunk_tokens) + 1, device=device)
        chunk, place = items // (chunk_tokens + 1), items % (chunk_tokens + 1)
        return cls(chunk_tokens, chunk * chunk_tokens + (place - 1).clamp_min(0), place == 0, first_token, tokens)

    @property
    def token_places(self) -> Tensor:
        tokens = torch.arange(self.first_token, self.tokens, device=self.positions.device)
        return tokens + tokens // self.chunk_tokens - self._first_item

    @property
    def _first_item(self) -> int:
        return _items_before(self.first_token, self.chunk_tokens)

    def weave(self, tokens: Tensor, slots: Tensor) -> Tensor:
        """Both are (rows, count, width). Slots that no token follows are left out."""
        order = self.is_slot[self._first_item :].argsort(stable=True).argsort()
        return torch.cat([tokens, slots.to(tokens.dtype)], dim=1).index_select(1, order)

    def arguments(self, config: PreTrainedConfig, dtype: torch.dtype, hide_slots: bool = False) -> dict[str, Any]:
        """What a model needs beside the woven embeddings."""
        first, items = self._first_item, torch.arange(len(self.positions), device=self.positions.device)
        group = items if hide_slots else self.positions // self.chunk_tokens
        visible = (items <= items[first:, None]) & (~self.is_slot | (group == group[first:, None]))

        def mask(window: int | None) -> Tensor:
            near = visible & (self.positions > self.positions[first:, None] - window) if window else visible
            return torch.zeros_like(near, dtype=dtype).masked_fill(~near, -torch.inf)[None, None]

        # transformers takes a ready-made mask as it is, so a sliding window has to be in it.
        text = config.get_text_config()
        window, kinds = getattr(text, "sliding_window", None), getattr(text, "layer_types", None)
        masks: Any = mask(None if kinds else window)
        if kinds and "sliding_attention" in kinds:
            masks = {"full_attention": masks, "sliding_attention": mask(window)}
        return {"attention_mask": masks, "position_ids": self.positions[None, first:]}


def chunk_means(embeddings: Tensor, chunk_tokens: int, real: Tensor | None = None) -> Tensor:
    """(rows, tokens, width) to (rows, chunks, width). A chunk that is all padding is zero."""
    weights = torch.ones_like(embeddings[..., :1]) if real is None else real[..., None].to(embeddings.dtype)

    def sums(values: Tensor) -> Tensor:
        padded = torch.nn.functional.pad(values, (0, 0, 0, -values.shape[1] % chunk_tokens))
        return padded.unflatten(1, (-1, chunk_tokens)).sum(2, dtype=torch.promote_types(values.dtype, torch.float32))

    return (sums(embeddings * weights) / sums(weights).clamp_min(1)).to(embeddings.dtype)


def _items_before(token: int, chunk_tokens: int) -> int:
    """Without the token's own slot."""
    return token + max(0, token - 1) // chunk_tokens
