"""H3 as a transformers model. Outside the state-space models, weights have their published names."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedModel
from transformers import initialization as init
from transformers.modeling_outputs import CausalLMOutputWithPast

from shoestring.internals import cache_argument
from shoestring.models.h3.config import H3Config
from shoestring.models.h3.ssm import Diagonal, Shift

_CACHE_ARGUMENT = cache_argument()


@dataclass
class H3Cache:
    """For each mixer, the states of its two recurrences, or its keys and values."""

    states: dict[nn.Module, tuple[Tensor, ...]] = field(default_factory=dict)
    tokens: int = 0
    is_compileable = False

    def get_seq_length(self) -> int:
        return self.tokens

    def reorder_cache(self, rows: Tensor) -> None:
        self.states = {mixer: tuple(part[rows] for part in parts) for mixer, parts in self.states.items()}


class Closing(nn.Linear):
    """The last map of a residual branch, which starts smaller the deeper the model is."""


class Mixer(nn.Module):
    def __init__(self, config: H3Config) -> None:
        super().__init__()
        width = config.hidden_size
        self.q_proj, self.k_proj, self.v_proj, self.output_linear = (nn.Linear(width, width) for _ in range(4))
        self.shift, self.diagonal = Shift(width, config.state_size), Diagonal(width, config.state_size)

    def forward(self, hidden: Tensor, real: Tensor | None, cache: H3Cache | None) -> Tensor:
        query, key, value = (project(hidden).mT for project in (self.q_proj, self.k_proj, self.v_proj))
        if real is not None:
            key, value = (each * real[:, None, -hidden.shape[1] :] for each in (key, value))
        if cache is not None and self in cache.states:
            (recent, summed), outputs = cache.states[self], []
            for one_key, one_value in zip(key.unbind(-1), value.unbind(-1), strict=True):
                shifted, recent = self.shift.step(one_key, recent)
                output, summed = self.diagonal.step(shifted * one_value, summed)
                outputs.append(output)
            mixed, cache.states[self] = torch.stack(outputs, -1), (recent, summed)
        else:
            product = self.shift(key) * value
            mixed = self.diagonal(product)
            if cache is not None:
                cache.states[self] = self.shift.state_after(key.float()), self.diagonal.state_after(product)
        return self.output_linear((query * mixed).mT.to(hidden.dtype))


class Attention(nn.Module):
    def __init__(self, config: H3Config) -> None:
        super().__init__()
        width, self.heads = config.hidden_size, config.num_attention_heads
        self.Wqkv, self.out_proj = nn.Linear(width, 3 * width), Closing(width, width)

    def forward(self, hidden: Tensor, real: Tensor | None, cache: H3Cache | None) -> Tensor:
        query, key, value = self.Wqkv(hidden).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        if cache is not None:
            if self in cache.states:
                key, value = (torch.cat(pair, 2) for pair in zip(cache.states[self], (key, value), strict=True))
            cache.states[self] = key, value
        new, seen, mask = query.shape[2], key.shape[2], None
        if real is not None or new < seen:
            mask = torch.ones(new, seen, dtype=torch.bool, device=hidden.device).tril(seen - new)
            mask = mask if real is None else mask & real[:, None, None]
        mixed = F.scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None)
        return self.out_proj(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, config: H3Config, attends: bool) -> None:
        super().__init__()
        width = config.hidden_size
        self.norm1, self.mixer = nn.LayerNorm(width), Attention(config) if attends else Mixer(config)
        self.norm2 = nn.LayerNorm(width)
        self.mlp = nn.ModuleDict({"fc1": nn.Linear(width, 4 * width), "fc2": Closing(4 * width, width)})

    def forward(self, hidden: Tensor, real: Tensor | None, cache: H3Cache | None) -> Tensor:
        hidden = hidden + self.mixer(self.norm1(hidden), real, cache)
        return hidden + self.mlp["fc2"](F.gelu(self.mlp["fc1"](self.norm2(hidden)), approximate="tanh"))


class H3ForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = H3Config
    _supports_sdpa = True
    _is_stateful = True
    _tied_weights_keys: ClassVar = {"lm_head.weight": "word_embeddings.weight"}
    _keep_in_fp32_modules_strict: ClassVar = ["shift", "diagonal"]
    _input_embed_layer = "word_embeddings"

    def __init__(self, config: H3Config) -> None:
        super().__init__(config)
        width, depth, attending = config.hidden_size, config.num_hidden_layers, config.attention_layers
        if any(not 0 <= index < depth or width % config.num_attention_heads for index in attending):
            raise ValueError(f"attention layers count from 0 to {depth - 1}, and their heads must divide the width.")
        self.word_embeddings = nn.Embedding(config.vocab_size, width)
        self.layers = nn.ModuleList(Block(config, index in attending) for index in range(depth))
        self.ln_f, self.lm_head = nn.LayerNorm(width), nn.Linear(width, config.vocab_size, bias=False)
        self.post_init()

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool = False,
        logits_to_keep: int = 0,
        **options: Any,
    ) -> CausalLMOutputWithPast:
        """Positions are ignored, so documents that share a row see each other."""
        cache = options.get(_CACHE_ARGUMENT) or (H3Cache() if use_cache else None)
        real = None if attention_mask is None else attention_mask.bool()
        hidden = F.dropout(self.word_embeddings(input_ids), self.config.embedding_dropout, self.training)
        for block in self.layers:
            hidden = block(hidden, real, cache)
        if cache is not None:
            cache.tokens += input_ids.shape[1]
        logits = self.lm_head(self.ln_f(hidden[:, -logits_to_keep:]))
        loss = None if labels is None else self.loss_function(logits, labels, logits.shape[-1])
        return CausalLMOutputWithPast(loss=loss, logits=logits, **{_CACHE_ARGUMENT: cache})

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, Shift | Diagonal):
            module.reset_parameters()
        elif isinstance(module, Closing):
            init.normal_(module.weight, std=0.02 / (2 * self.config.num_hidden_layers) ** 0.5)
            init.zeros_(module.bias)
        else:
            super()._init_weights(module)

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False
