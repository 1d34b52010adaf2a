"""A large model that reads one vector for each chunk of tokens, and guides a small model that reads every token."""

import inspect
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, DynamicCache, GenerationMixin, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

from shoestring.models.chunked.config import ChunkedConfig
from shoestring.models.chunked.slots import Row, chunk_means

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
