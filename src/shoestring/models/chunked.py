"""The chunked model: a large model reads one vector for each chunk of tokens, and guides a small one that reads all.

The large model's input for a chunk is the mean of its tokens' embeddings. Its output is projected to the small model's
width, and put into that model's row as a slot before the next chunk. Importing this module lets transformers' Auto
classes load a chunked model's folder. `chunked_training.py` has what only training needs.
"""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    DynamicCache,
    GenerationMixin,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.modeling_outputs import CausalLMOutput

DEFAULT_CHUNK_TOKENS = 7
# A new projection scales the large model's output by this, so that the untrained pair is close to the small model.
_FIRST_SLOT_SCALE = 0.01


class ChunkedConfig(PreTrainedConfig):
    """Both halves' own configs, the chunk size, and what trains. `frozen` may name "projection" and "small"."""

    model_type = "shoestring_chunked"
    sub_configs: ClassVar = {"large": AutoConfig, "small": AutoConfig}
    has_no_defaults_at_init = True

    def __init__(
        self,
        large: Any = None,
        small: Any = None,
        chunk_tokens: int = DEFAULT_CHUNK_TOKENS,
        guide_loss: str = "tokens",
        frozen: Sequence[str] = (),
        **kwargs: Any,
    ) -> None:
        self.large = AutoConfig.for_model(**large) if isinstance(large, dict) else large
        self.small = AutoConfig.for_model(**small) if isinstance(small, dict) else small
        self.chunk_tokens = chunk_tokens
        self.guide_loss = guide_loss
        self.frozen = list(frozen)
        super().__init__(**kwargs)

    def get_text_config(self, *_: Any, **__: Any) -> PreTrainedConfig:
        return self.small.get_text_config()


@dataclass
class ChunkedCache:
    """Both halves' KV caches, and the tokens that they were filled from."""

    ids: Tensor | None = None
    large: DynamicCache = field(default_factory=DynamicCache)
    small: DynamicCache = field(default_factory=DynamicCache)

    def advance(self, ids: Tensor) -> int:
        """Returns how many of these tokens it holds. It starts afresh if they changed, as when beams trade places."""
        cached = self.ids
        self.ids = ids
        if cached is not None and cached.shape[1] < ids.shape[1] and torch.equal(cached, ids[:, : cached.shape[1]]):
            return cached.shape[1]
        self.large = DynamicCache()
        self.small = DynamicCache()
        return 0


class ChunkedForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = ChunkedConfig
    _supports_sdpa = True

    def __init__(
        self, config: ChunkedConfig, large: PreTrainedModel | None = None, small: PreTrainedModel | None = None
    ) -> None:
        """Halves that are not given start from random weights."""
        super().__init__(config)
        dtype = torch.get_default_dtype() if small is None else small.dtype
        if large is None:
            large = AutoModelForCausalLM.from_config(config.large, dtype=dtype)
        if small is None:
            small = AutoModelForCausalLM.from_config(config.small, dtype=dtype)
        config.large = large.config
        config.small = small.config
        large_width = large.get_input_embeddings().weight.shape[1]
        small_width = small.get_input_embeddings().weight.shape[1]

        self.large = large.base_model  # It predicts no tokens, so it needs no head.
        self.projection = nn.Linear(large_width, small_width, bias=False, dtype=dtype)
        self.small = small
        self.post_init()
        self._freeze()

    @classmethod
    def from_pretrained(cls, *args: Any, **kwargs: Any) -> Self | tuple[Self, Any]:
        loaded = super().from_pretrained(*args, **kwargs)
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        model._freeze()  # Loading makes every parameter anew.
        return loaded

    @property
    def joined_models(self) -> tuple[PreTrainedModel, PreTrainedModel]:
        """The halves, each of which has its own attention and its own embeddings."""
        return self.large, self.small

    def init_weights(self) -> None:
        """Draws only the projection, since the halves come with their weights."""
        nn.init.normal_(self.projection.weight, std=_FIRST_SLOT_SCALE * self.projection.in_features**-0.5)

    def get_input_embeddings(self) -> nn.Module:
        return self.small.get_input_embeddings()

    def get_output_embeddings(self) -> nn.Module:
        return self.small.get_output_embeddings()

    def chunks(self, ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """Returns the large model's input, from (rows, tokens) to (rows, chunks, large width)."""
        return _chunk_means(self.large.get_input_embeddings()(ids), self.config.chunk_tokens, attention_mask)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        memory: ChunkedCache | None = None,
        logits_to_keep: int = 0,
        **_: Any,
    ) -> CausalLMOutput:
        """`input_ids` is always the whole text. With a `memory`, only the tokens that are new to it get logits."""
        if attention_mask is not None and (attention_mask[:, 1:] > attention_mask[:, :-1]).any():
            raise ValueError("Chunks are counted from the start of a row, so padding must be on the right.")
        size = self.config.chunk_tokens
        tokens = input_ids.shape[1]
        cached_tokens = memory.advance(input_ids) if memory else 0
        embeddings = self.get_input_embeddings()(input_ids[:, cached_tokens:])

        # The large model reads a chunk once a token follows it.
        start = _slots_before(cached_tokens, size) * size
        stop = _slots_before(tokens, size) * size
        slots = embeddings[:, :0]
        if stop > start:
            caching = _cache_inputs(self.large, memory.large if memory else None)
            guidance = self.large(inputs_embeds=self.chunks(input_ids[:, start:stop]), **caching)
            slots = self.projection(guidance.last_hidden_state)

        row = WovenRow.of(size, cached_tokens, tokens, input_ids.device)
        inputs = row.model_inputs(self.config.small, embeddings.dtype)
        inputs |= _cache_inputs(self.small, memory.small if memory else None)
        inputs["inputs_embeds"] = row.weave(embeddings, slots)
        places = row.token_places[-logits_to_keep:]
        if "logits_to_keep" in inspect.signature(self.small.forward).parameters:
            logits = self.small(**inputs, logits_to_keep=places).logits
        else:
            logits = self.small(**inputs).logits[:, places]
        loss = None if labels is None else self.small.loss_function(logits, labels, logits.shape[-1])
        return CausalLMOutput(loss=loss, logits=logits)

    def generate(self, *args: Any, use_cache: bool = True, **kwargs: Any) -> Any:
        # transformers has no cache for two models that step at different rates, so it is told to keep none.
        return super().generate(*args, **kwargs, use_cache=False, memory=ChunkedCache() if use_cache else None)

    def _freeze(self) -> None:
        for part in self.config.frozen:
            self.get_submodule(part).requires_grad_(False)


@dataclass(frozen=True)
class WovenRow:
    """The small model's row from `first_token` on. Its items are the tokens, and a slot before each later chunk.

    A slot counts as a part of the chunk after it, shares that chunk's first position, and is seen only from there.
    """

    chunk_tokens: int
    positions: Tensor  # (items,), from the start of the text, since a cache still holds the earlier ones
    is_slot: Tensor  # (items,), likewise
    first_token: int
    tokens: int

    @classmethod
    def of(cls, chunk_tokens: int, first_token: int, tokens: int, device: torch.device) -> Self:
        # Counting from 1 is as if the first chunk had a slot too, so that every chunk has the same number of items.
        items = torch.arange(1, tokens + _slots_before(tokens, chunk_tokens) + 1, device=device)
        chunk = items // (chunk_tokens + 1)
        place_in_chunk = items % (chunk_tokens + 1)
        positions = chunk * chunk_tokens + (place_in_chunk - 1).clamp_min(0)
        return cls(chunk_tokens, positions, place_in_chunk == 0, first_token, tokens)

    @property
    def token_places(self) -> Tensor:
        """The index of each token among the row's items."""
        tokens = torch.arange(self.first_token, self.tokens, device=self.positions.device)
        return tokens + tokens // self.chunk_tokens - self._first_item

    def weave(self, tokens: Tensor, slots: Tensor) -> Tensor:
        """Interleaves two tensors of (rows, count, width). Slots that no token follows are left out."""
        tokens_then_slots = torch.cat([tokens, slots.to(tokens.dtype)], dim=1)
        destinations = self.is_slot[self._first_item :].argsort(stable=True)
        return tokens_then_slots.index_select(1, destinations.argsort())

    def model_inputs(self, config: PreTrainedConfig, dtype: torch.dtype, hide_slots: bool = False) -> dict[str, Any]:
        """Returns the positions and the additive mask of (1, 1, new items, all items) that go with the woven row."""
        first = self._first_item
        items = torch.arange(len(self.positions), device=self.positions.device)
        # A slot is visible within its group, which is its chunk or, to hide it, only itself.
        group = items if hide_slots else self.positions // self.chunk_tokens
        is_earlier = items <= items[first:, None]
        is_in_group = group == group[first:, None]
        visible = is_earlier & (~self.is_slot | is_in_group)

        def mask(window: int | None) -> Tensor:
            seen = visible
            if window:
                seen = visible & (self.positions > self.positions[first:, None] - window)
            return torch.zeros_like(seen, dtype=dtype).masked_fill(~seen, -torch.inf)[None, None]

        # transformers takes a ready-made mask as it is, so a sliding window has to be in it.
        text = config.get_text_config()
        window = getattr(text, "sliding_window", None)
        layer_types = getattr(text, "layer_types", None)
        masks: Tensor | dict[str, Tensor]
        if not layer_types:
            masks = mask(window)
        elif "sliding_attention" in layer_types:
            masks = {"full_attention": mask(None), "sliding_attention": mask(window)}
        else:
            masks = mask(None)
        return {"attention_mask": masks, "position_ids": self.positions[None, first:]}

    @property
    def _first_item(self) -> int:
        return self.first_token + _slots_before(self.first_token, self.chunk_tokens)


def _slots_before(token: int, chunk_tokens: int) -> int:
    """Counts the slots among the tokens before this one. Its own slot, if it starts a chunk, is not counted."""
    return max(0, token - 1) // chunk_tokens


def _chunk_means(embeddings: Tensor, chunk_tokens: int, attention_mask: Tensor | None) -> Tensor:
    """Averages (rows, tokens, width) to (rows, chunks, width). A chunk that is all padding is zero."""
    if attention_mask is None:
        weights = torch.ones_like(embeddings[..., :1])
    else:
        weights = attention_mask[..., None].to(embeddings.dtype)

    def chunk_sums(values: Tensor) -> Tensor:
        padded = F.pad(values, (0, 0, 0, -values.shape[1] % chunk_tokens))
        return padded.unflatten(1, (-1, chunk_tokens)).sum(2, dtype=torch.promote_types(values.dtype, torch.float32))

    means = chunk_sums(embeddings * weights) / chunk_sums(weights).clamp_min(1)
    return means.to(embeddings.dtype)


def _cache_inputs(half: PreTrainedModel, cache: DynamicCache | None) -> dict[str, Any]:
    if cache is None:
        return {"use_cache": False}
    argument = "cache" if "cache" in inspect.signature(half.forward).parameters else "past_key_values"
    return {"use_cache": True, argument: cache}


AutoConfig.register(ChunkedConfig.model_type, ChunkedConfig)
AutoModelForCausalLM.register(ChunkedConfig, ChunkedForCausalLM)
