"""A large model that reads one vector for each chunk of tokens, and guides a small model that reads every token.

The small model's row: every token, with a slot for the large model's guidance before each chunk but the first.

The config of a chunked model: both halves' own, the chunk size, and what trains.
"""

import copy
import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    DynamicCache,
    GenerationMixin,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.modeling_outputs import CausalLMOutput

from shoestring.config.settings import ModelConfig
from shoestring.errors import UserError

DEFAULT_CHUNK_TOKENS = 7


class ChunkedConfig(PreTrainedConfig):
    model_type = "shoestring_chunked"
    sub_configs: ClassVar = {"large": AutoConfig, "small": AutoConfig}
    has_no_defaults_at_init = True

    def __init__(
        self,
        large: Any = None,
        small: Any = None,
        chunk_tokens: int = DEFAULT_CHUNK_TOKENS,
        guide_loss: str = "tokens",
        frozen: Sequence[str] = (),  # of the parts "projection" and "small"
        **kwargs: Any,
    ) -> None:
        self.large, self.small = (
            AutoConfig.for_model(**half) if isinstance(half, dict) else half for half in (large, small)
        )
        self.chunk_tokens, self.guide_loss, self.frozen = chunk_tokens, guide_loss, list(frozen)
        super().__init__(**kwargs)

    def get_text_config(self, *_: Any, **__: Any) -> PreTrainedConfig:
        return self.small.get_text_config()


def join(small: PreTrainedConfig, large: PreTrainedConfig, settings: ModelConfig) -> ChunkedConfig:
    for half in (small, large):
        if isinstance(half, ChunkedConfig):
            raise UserError(f"{half.name_or_path} already has a guide. To train it further, name it with no --guide.")
        if type(half) not in MODEL_FOR_CAUSAL_LM_MAPPING:
            raise UserError(f"{half.name_or_path} needs Python code of its own, so it cannot be used with --guide.")
    dtype = small.dtype if small.dtype == large.dtype else torch.float32
    config = ChunkedConfig(large, small, settings.chunk_tokens or DEFAULT_CHUNK_TOKENS, dtype=dtype)
    # A new projection has everything to learn, so --freeze-small leaves it out.
    return _aimed(config, settings, ["small"])


def as_asked(config: PreTrainedConfig, settings: ModelConfig, is_checkpoint: bool) -> PreTrainedConfig:
    """For a model that is named with no --guide. Only a checkpoint goes on with the loss and freezing that it had."""
    asks = settings.freeze_small or settings.guide_loss != "tokens"
    if not isinstance(config, ChunkedConfig):
        if asks or settings.chunk_tokens:
            raise UserError("--chunk-tokens, --guide-loss and --freeze-small are for a chunked model. Add --guide.")
        return config
    if settings.chunk_tokens not in (None, config.chunk_tokens):
        raise UserError(f"This model was trained on chunks of {config.chunk_tokens} tokens. Drop --chunk-tokens.")
    return config if is_checkpoint and not asks else _aimed(config, settings, ["projection", "small"])


def _aimed(config: ChunkedConfig, settings: ModelConfig, freezable: list[str]) -> ChunkedConfig:
    config = copy.deepcopy(config)
    config.guide_loss = settings.guide_loss
    config.frozen = ["projection", "small"] if settings.guide_loss == "mse" else freezable * settings.freeze_small
    return config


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


_FIRST_SLOT_SCALE = 0.01  # of the large model's output; the untrained pair is then close to the small model alone


@dataclass
class Memory:
    """Both halves' caches, and the tokens that they were filled from."""

    ids: Tensor | None = None
    large: DynamicCache = field(default_factory=DynamicCache)
    small: DynamicCache = field(default_factory=DynamicCache)

    def advance(self, ids: Tensor) -> int:
        """How many of these tokens it holds. It starts afresh if they changed, as when beams trade places."""
        known, self.ids = self.ids, ids
        if known is not None and known.shape[1] < ids.shape[1] and torch.equal(known, ids[:, : known.shape[1]]):
            return known.shape[1]
        self.large, self.small = DynamicCache(), DynamicCache()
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
        large = large or AutoModelForCausalLM.from_config(config.large, dtype=dtype)
        small = small or AutoModelForCausalLM.from_config(config.small, dtype=dtype)
        config.large, config.small = large.config, small.config
        widths = (half.get_input_embeddings().weight.shape[1] for half in (large, small))
        self.large = large.base_model  # without its head
        self.projection = nn.Linear(next(widths), next(widths), bias=False, dtype=dtype)
        self.small = small
        self.post_init()
        self._freeze()

    @classmethod
    def from_pretrained(cls, *args: Any, **kwargs: Any) -> Self | tuple[Self, Any]:
        loaded = super().from_pretrained(*args, **kwargs)
        (loaded[0] if isinstance(loaded, tuple) else loaded)._freeze()  # loading makes every parameter anew
        return loaded

    def _freeze(self) -> None:
        for part in self.config.frozen:
            self.get_submodule(part).requires_grad_(False)

    def init_weights(self) -> None:
        """The halves come with theirs."""
        nn.init.normal_(self.projection.weight, std=_FIRST_SLOT_SCALE * self.projection.in_features**-0.5)

    def get_input_embeddings(self) -> nn.Module:
        return self.small.get_input_embeddings()

    def get_output_embeddings(self) -> nn.Module:
        return self.small.get_output_embeddings()

    def chunks(self, ids: Tensor, real: Tensor | None = None) -> Tensor:
        """The large model's input."""
        return chunk_means(self.large.get_input_embeddings()(ids), self.config.chunk_tokens, real)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        memory: Memory | None = None,
        logits_to_keep: int = 0,
        **_: Any,
    ) -> CausalLMOutput:
        """`input_ids` is always the whole text. With a `memory`, only the tokens that are new to it get logits."""
        if attention_mask is not None and (attention_mask[:, 1:] > attention_mask[:, :-1]).any():
            raise ValueError("Chunks are counted from the start of a row, so padding must be on the right.")
        size, known = self.config.chunk_tokens, memory.advance(input_ids) if memory else 0
        # The large model reads a chunk once a token follows it.
        start, stop = (max(0, count - 1) // size * size for count in (known, input_ids.shape[1]))
        tokens = self.get_input_embeddings()(input_ids[:, known:])
        slots = tokens[:, :0]
        if stop > start:
            chunks = self.chunks(input_ids[:, start:stop])
            guidance = self.large(inputs_embeds=chunks, **_caching(self.large, memory and memory.large))
            slots = self.projection(guidance.last_hidden_state)
        row = Row.of(size, known, input_ids.shape[1], input_ids.device)
        places = row.token_places[-logits_to_keep:]
        takes_places = "logits_to_keep" in inspect.signature(self.small.forward).parameters
        logits = self.small(
            inputs_embeds=row.weave(tokens, slots),
            **row.arguments(self.config.small, tokens.dtype),
            **_caching(self.small, memory and memory.small),
            **({"logits_to_keep": places} if takes_places else {}),
        ).logits
        logits = logits if takes_places else logits[:, places]
        loss = None if labels is None else self.small.loss_function(logits, labels, logits.shape[-1])
        return CausalLMOutput(loss=loss, logits=logits)

    def generate(self, *args: Any, use_cache: bool = True, **kwargs: Any) -> Any:
        # transformers has no cache for two models that step at different rates, so it is told to keep none.
        return super().generate(*args, **kwargs, use_cache=False, memory=Memory() if use_cache else None)


def _caching(half: PreTrainedModel, cache: DynamicCache | None) -> dict[str, Any]:
    name = "cache" if "cache" in inspect.signature(half.forward).parameters else "past_key_values"
    return {"use_cache": False} if cache is None else {"use_cache": True, name: cache}
