"""H3 as a transformers model. Outside the state-space models, weights have their published names.

H3's two state-space models, each as a convolution for training and as a recurrence for decoding.

Their parameters are fp32 in every precision, and flat. As vectors they are treated like biases: fp32 moments, no
freezing by lot, and no weight decay, which would drag frequencies and time steps towards values that mean nothing.
Signals are (rows, channels, tokens).

H3's sizes, and the short names for them.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers import initialization as init
from transformers.modeling_outputs import CausalLMOutputWithPast

from shoestring.compat import cache_argument
from shoestring.errors import UserError

TOKENIZER = "openai-community/gpt2"
SIZES = {  # width, layers, heads, attention layers
    "125m": (768, 12, 12, (6,)),
    "355m": (1024, 24, 16, (8, 16)),
    "1.3b": (2048, 24, 16, (8, 16)),
    "2.7b": (2560, 32, 20, (8, 16, 24)),
}
_OWN_SIZE = r"h3:width=([1-9]\d{0,4}),layers=([1-9]\d{0,2}),heads=([1-9]\d{0,2})(?:,attention=(\d+(?:\+\d+)*)?)?"


class H3Config(PreTrainedConfig):
    model_type = "h3"

    vocab_size: int = 50264
    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    attention_layers: Sequence[int] = ()
    state_size: int = 64
    embedding_dropout: float = 0.1
    bos_token_id: int | None = 50256
    eos_token_id: int | list[int] | None = 50256
    pad_token_id: int | None = None
    tie_word_embeddings: bool = True


def sized(width: int, layers: int, heads: int, attention: Sequence[int]) -> H3Config:
    return H3Config(
        hidden_size=width, num_hidden_layers=layers, num_attention_heads=heads, attention_layers=list(attention)
    )


def named(name: str) -> H3Config | None:
    """The config that a name such as h3-125m stands for."""
    name = name.lower().replace(" ", "")
    if not re.fullmatch(r"h3(-[\d.]+[mb]|:.*)?", name):
        return None
    if name[3:] in SIZES:
        return sized(*SIZES[name[3:]])
    if not (match := re.fullmatch(_OWN_SIZE, name)):
        known = ", ".join(f"h3-{size}" for size in SIZES)
        raise UserError(f"{name} is not a size of H3. Name {known}, or h3:width=256,layers=6,heads=4,attention=1+4.")
    return sized(int(match[1]), int(match[2]), int(match[3]), [int(n) for n in re.findall(r"\d+", match[4] or "")])


_PREFILL_TOKENS = 64


def convolve(signal: Tensor, kernel: Tensor) -> Tensor:
    length = signal.shape[-1]
    spectrum = torch.fft.rfft(signal, 2 * length) * torch.fft.rfft(kernel[..., :length], 2 * length)
    return torch.fft.irfft(spectrum, 2 * length)[..., :length]


def _flat(count: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(count, dtype=torch.float32))


class Shift(nn.Module):
    """Mixes each channel's last `states` values."""

    def __init__(self, channels: int, states: int) -> None:
        super().__init__()
        self.states = states
        self.B, self.C, self.skip = _flat(channels * states), _flat(channels * states), _flat(channels)

    def reset_parameters(self) -> None:
        init.copy_(self.B, torch.arange(len(self.B), device=self.B.device) % self.states == 0)
        init.uniform_(self.C, -(self.states**-0.5), self.states**-0.5)
        init.normal_(self.skip)

    def forward(self, signal: Tensor) -> Tensor:
        # The kernel is cheap to work out again, and what that would keep does not shrink with the micro-batch.
        return checkpoint(self._convolved, signal, use_reentrant=False)

    def step(self, value: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        B, C = self._matrices()
        state = F.pad(state, (1, -1)) + B * value[..., None]
        return (C * state).sum(-1) + self.skip * value, state

    def state_after(self, signal: Tensor) -> Tensor:
        newest_first = signal[..., -self.states :].flip(-1)
        return convolve(F.pad(newest_first, (0, self.states - newest_first.shape[-1])), self._matrices()[0])

    def _convolved(self, signal: Tensor) -> Tensor:
        B, C = self._matrices()
        signal = signal.float()
        return convolve(signal, convolve(C.flip(-1), B).flip(-1)) + self.skip[:, None] * signal

    def _matrices(self) -> tuple[Tensor, Tensor]:
        return self.B.float().view(-1, self.states), self.C.float().view(-1, self.states)


class Diagonal(nn.Module):
    """Sums each channel's whole past through `states / 2` damped oscillators."""

    def __init__(self, channels: int, states: int) -> None:
        super().__init__()
        self.modes = states // 2
        self.log_dt, self.skip = _flat(channels), _flat(channels)
        self.inv_A_real, self.A_imag = _flat(channels * self.modes), _flat(channels * self.modes)
        self.B, self.C = _flat(channels * self.modes * 2), _flat(channels * self.modes * 2)  # real, imaginary

    def reset_parameters(self) -> None:
        places = torch.arange(len(self.B), device=self.B.device)
        init.uniform_(self.log_dt, math.log(0.001), math.log(0.1))
        init.constant_(self.inv_A_real, math.log(0.5))
        init.copy_(self.A_imag, (places[: len(self.A_imag)] % self.modes).float() * math.pi)
        init.copy_(self.B, places % 2 == 0)
        init.normal_(self.C, std=0.5**0.5)
        init.normal_(self.skip)

    def forward(self, signal: Tensor) -> Tensor:
        return checkpoint(self._convolved, signal, use_reentrant=False)

    def step(self, value: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        A, B, C = self._discrete()
        state = A * state + B * value[..., None]
        return 2 * (C * state).sum(-1).real + self.skip * value, state

    def state_after(self, signal: Tensor) -> Tensor:
        A, B, _ = self._discrete()
        powers, state = _powers(A, _PREFILL_TOKENS + 1), torch.zeros_like(A)
        for piece in signal.split(_PREFILL_TOKENS, -1):
            count = piece.shape[-1]
            added = torch.einsum("rct,cmt->rcm", piece.flip(-1).to(A.dtype), powers[..., :count])
            state = state * powers[..., count] + B * added
        return state

    def _convolved(self, signal: Tensor) -> Tensor:
        A, B, C = self._discrete()
        # A^(i*span + j) = A^(i*span) A^j, so one product stands for a table of every power, 400 MB at 768 by 2,048.
        signal, span = signal.float(), math.ceil(signal.shape[-1] ** 0.5)
        kernel = 2 * (((C * B)[..., None] * _powers(A, span, span)).mT @ _powers(A, span)).real.flatten(1)
        return convolve(signal, kernel) + self.skip[:, None] * signal

    def _discrete(self) -> tuple[Tensor, Tensor, Tensor]:
        """By the bilinear transform."""
        B, C = (torch.complex(*pairs.float().view(-1, self.modes, 2).unbind(-1)) for pairs in (self.B, self.C))
        dt = self.log_dt.float().exp()[:, None]
        half_step = dt / 2 * torch.complex(-self.inv_A_real.float().exp(), self.A_imag.float()).view(-1, self.modes)
        return (1 + half_step) / (1 - half_step), dt * B / (1 - half_step), C


def _powers(base: Tensor, count: int, stride: int = 1) -> Tensor:
    return (base.log()[..., None] * (torch.arange(count, device=base.device) * stride)).exp()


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
