"""H3 (Fu et al., ICLR 2023) as a transformers model. Importing this lets the Auto classes load an H3 folder.

Most blocks replace attention with two state-space models (SSMs), a shift and a diagonal one. Each runs as a convolution
for training and as a recurrence for decoding, on signals of (rows, channels, tokens).

The SSMs' parameters are fp32 in every precision, and flat. As vectors they are treated like biases: they have fp32
moments, are never frozen at random, and get no weight decay, which would drag frequencies and time steps towards values
that mean nothing. All other parameters have their published names.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AutoConfig, AutoModelForCausalLM, GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers import initialization as init
from transformers.modeling_outputs import CausalLMOutputWithPast

from shoestring.compat import cache_argument

_PREFILL_TOKENS = 64  # A prompt enters the diagonal SSM's state in pieces of this length.
_CACHE_ARGUMENT = cache_argument()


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


@dataclass
class H3Cache:
    """For each block's mixer, the states of its two SSMs or, for attention, its keys and values."""

    states: dict[nn.Module, tuple[Tensor, ...]] = field(default_factory=dict)
    tokens: int = 0
    is_compileable = False

    def get_seq_length(self) -> int:
        return self.tokens

    def reorder_cache(self, rows: Tensor) -> None:
        self.states = {mixer: tuple(part[rows] for part in parts) for mixer, parts in self.states.items()}


class H3ForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = H3Config
    _supports_sdpa = True
    _is_stateful = True
    _tied_weights_keys: ClassVar = {"lm_head.weight": "word_embeddings.weight"}
    _keep_in_fp32_modules_strict: ClassVar = ["shift", "diagonal"]
    _input_embed_layer = "word_embeddings"

    def __init__(self, config: H3Config) -> None:
        super().__init__(config)
        width = config.hidden_size
        layers = config.num_hidden_layers
        for index in config.attention_layers:
            if not 0 <= index < layers or width % config.num_attention_heads != 0:
                raise ValueError(
                    f"attention layers count from 0 to {layers - 1}, and their heads must divide the width."
                )
        self.word_embeddings = nn.Embedding(config.vocab_size, width)
        self.layers = nn.ModuleList(Block(config, index in config.attention_layers) for index in range(layers))
        self.ln_f = nn.LayerNorm(width)
        self.lm_head = nn.Linear(width, config.vocab_size, bias=False)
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
        """Positions are ignored, so documents that share a row would see each other."""
        cache = options.get(_CACHE_ARGUMENT)
        if cache is None and use_cache:
            cache = H3Cache()
        mask = None if attention_mask is None else attention_mask.bool()
        hidden = F.dropout(self.word_embeddings(input_ids), self.config.embedding_dropout, self.training)
        for block in self.layers:
            hidden = block(hidden, mask, cache)
        if cache is not None:
            cache.tokens += input_ids.shape[1]
        logits = self.lm_head(self.ln_f(hidden[:, -logits_to_keep:]))
        loss = None if labels is None else self.loss_function(logits, labels, logits.shape[-1])
        return CausalLMOutputWithPast(loss=loss, logits=logits, **{_CACHE_ARGUMENT: cache})

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, Shift | Diagonal):
            module.reset_parameters()
        elif isinstance(module, ResidualLinear):
            init.normal_(module.weight, std=0.02 / (2 * self.config.num_hidden_layers) ** 0.5)
            init.zeros_(module.bias)
        else:
            super()._init_weights(module)

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False


class Block(nn.Module):
    def __init__(self, config: H3Config, has_attention: bool) -> None:
        super().__init__()
        width = config.hidden_size
        self.norm1 = nn.LayerNorm(width)
        self.mixer = Attention(config) if has_attention else Mixer(config)
        self.norm2 = nn.LayerNorm(width)
        self.mlp = nn.ModuleDict({"fc1": nn.Linear(width, 4 * width), "fc2": ResidualLinear(4 * width, width)})

    def forward(self, hidden: Tensor, mask: Tensor | None, cache: H3Cache | None) -> Tensor:
        """`hidden` is (rows, new tokens, width). `mask` is (rows, all tokens), and false on padding."""
        hidden = hidden + self.mixer(self.norm1(hidden), mask, cache)
        inner = F.gelu(self.mlp["fc1"](self.norm2(hidden)), approximate="tanh")
        return hidden + self.mlp["fc2"](inner)


class ResidualLinear(nn.Linear):
    """The last map of a residual branch, which starts smaller the deeper the model is."""


class Attention(nn.Module):
    def __init__(self, config: H3Config) -> None:
        super().__init__()
        width = config.hidden_size
        self.heads = config.num_attention_heads
        self.Wqkv = nn.Linear(width, 3 * width)
        self.out_proj = ResidualLinear(width, width)

    def forward(self, hidden: Tensor, mask: Tensor | None, cache: H3Cache | None) -> Tensor:
        # Each of the three is (rows, heads, tokens, head size).
        query, key, value = self.Wqkv(hidden).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        if cache is not None:
            if self in cache.states:
                past_key, past_value = cache.states[self]
                key = torch.cat([past_key, key], dim=2)
                value = torch.cat([past_value, value], dim=2)
            cache.states[self] = key, value

        new_tokens = query.shape[2]
        all_tokens = key.shape[2]
        visible = None
        if mask is not None or new_tokens < all_tokens:
            visible = torch.ones(new_tokens, all_tokens, dtype=torch.bool, device=hidden.device)
            visible = visible.tril(all_tokens - new_tokens)
            if mask is not None:
                visible = visible & mask[:, None, None]
        mixed = F.scaled_dot_product_attention(query, key, value, visible, is_causal=visible is None)
        return self.out_proj(mixed.transpose(1, 2).flatten(2))


class Mixer(nn.Module):
    """The H3 layer, which computes query * diagonal(shift(key) * value) for each channel."""

    def __init__(self, config: H3Config) -> None:
        super().__init__()
        width = config.hidden_size
        self.q_proj = nn.Linear(width, width)
        self.k_proj = nn.Linear(width, width)
        self.v_proj = nn.Linear(width, width)
        self.output_linear = nn.Linear(width, width)
        self.shift = Shift(width, config.state_size)
        self.diagonal = Diagonal(width, config.state_size)

    def forward(self, hidden: Tensor, mask: Tensor | None, cache: H3Cache | None) -> Tensor:
        query = self.q_proj(hidden).mT
        key = self.k_proj(hidden).mT
        value = self.v_proj(hidden).mT
        if mask is not None:
            new_mask = mask[:, None, -hidden.shape[1] :]
            key = key * new_mask
            value = value * new_mask
        if cache is not None and self in cache.states:
            mixed = self._decode(key, value, cache)
        else:
            product = self.shift(key) * value
            mixed = self.diagonal(product)
            if cache is not None:
                cache.states[self] = self.shift.state_after(key.float()), self.diagonal.state_after(product)
        return self.output_linear((query * mixed).mT.to(hidden.dtype))

    def _decode(self, key: Tensor, value: Tensor, cache: H3Cache) -> Tensor:
        """Runs both SSMs as recurrences, from their cached states."""
        shift_state, diagonal_state = cache.states[self]
        outputs = []
        for one_key, one_value in zip(key.unbind(-1), value.unbind(-1), strict=True):
            shifted, shift_state = self.shift.step(one_key, shift_state)
            output, diagonal_state = self.diagonal.step(shifted * one_value, diagonal_state)
            outputs.append(output)
        cache.states[self] = shift_state, diagonal_state
        return torch.stack(outputs, -1)


class Shift(nn.Module):
    """The shift SSM, which mixes each channel's last `states` values. Its state is (rows, channels, states)."""

    def __init__(self, channels: int, states: int) -> None:
        super().__init__()
        self.states = states
        self.B = _flat_parameter(channels * states)
        self.C = _flat_parameter(channels * states)
        self.skip = _flat_parameter(channels)

    def reset_parameters(self) -> None:
        is_first_state = torch.arange(len(self.B), device=self.B.device) % self.states == 0
        init.copy_(self.B, is_first_state)
        init.uniform_(self.C, -(self.states**-0.5), self.states**-0.5)
        init.normal_(self.skip)

    def forward(self, signal: Tensor) -> Tensor:
        # The kernel is cheap to compute again, and what it would save for backward does not shrink with the batch.
        return checkpoint(self._convolved, signal, use_reentrant=False)

    def step(self, value: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Takes one token's (rows, channels). Returns its output and the next state."""
        B, C = self._matrices()
        state = F.pad(state, (1, -1)) + B * value[..., None]
        return (C * state).sum(-1) + self.skip * value, state

    def state_after(self, signal: Tensor) -> Tensor:
        B, _ = self._matrices()
        newest_first = signal[..., -self.states :].flip(-1)
        return _convolve(F.pad(newest_first, (0, self.states - newest_first.shape[-1])), B)

    def _convolved(self, signal: Tensor) -> Tensor:
        B, C = self._matrices()
        signal = signal.float()
        kernel = _convolve(C.flip(-1), B).flip(-1)
        return _convolve(signal, kernel) + self.skip[:, None] * signal

    def _matrices(self) -> tuple[Tensor, Tensor]:
        """Returns B and C as (channels, states)."""
        return self.B.float().view(-1, self.states), self.C.float().view(-1, self.states)


class Diagonal(nn.Module):
    """The diagonal SSM, which sums each channel's whole past through `states / 2` damped oscillators, its modes.

    Its state is complex, and is (rows, channels, modes).
    """

    def __init__(self, channels: int, states: int) -> None:
        super().__init__()
        self.modes = states // 2
        self.log_dt = _flat_parameter(channels)
        self.skip = _flat_parameter(channels)
        self.inv_A_real = _flat_parameter(channels * self.modes)
        self.A_imag = _flat_parameter(channels * self.modes)
        # These two hold pairs of a real and an imaginary part.
        self.B = _flat_parameter(channels * self.modes * 2)
        self.C = _flat_parameter(channels * self.modes * 2)

    def reset_parameters(self) -> None:
        mode = torch.arange(len(self.A_imag), device=self.B.device) % self.modes
        is_real_part = torch.arange(len(self.B), device=self.B.device) % 2 == 0
        init.uniform_(self.log_dt, math.log(0.001), math.log(0.1))
        init.constant_(self.inv_A_real, math.log(0.5))
        init.copy_(self.A_imag, mode.float() * math.pi)
        init.copy_(self.B, is_real_part)
        init.normal_(self.C, std=0.5**0.5)
        init.normal_(self.skip)

    def forward(self, signal: Tensor) -> Tensor:
        return checkpoint(self._convolved, signal, use_reentrant=False)

    def step(self, value: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Takes one token's (rows, channels). Returns its output and the next state."""
        A, B, C = self._discretized()
        state = A * state + B * value[..., None]
        return 2 * (C * state).sum(-1).real + self.skip * value, state

    def state_after(self, signal: Tensor) -> Tensor:
        A, B, _ = self._discretized()
        powers = _powers(A, _PREFILL_TOKENS + 1)
        state = torch.zeros_like(A)
        for piece in signal.split(_PREFILL_TOKENS, -1):
            count = piece.shape[-1]
            added = torch.einsum("rct,cmt->rcm", piece.flip(-1).to(A.dtype), powers[..., :count])
            state = state * powers[..., count] + B * added
        return state

    def _convolved(self, signal: Tensor) -> Tensor:
        A, B, C = self._discretized()
        signal = signal.float()
        # The kernel at token t is the sum over modes of C B A^t. A table of every power would take 400 MB at 768
        # channels and 2,048 tokens. But A^(i * span + j) = A^(i * span) A^j, so one matrix product stands for it.
        span = math.ceil(signal.shape[-1] ** 0.5)
        coarse = (C * B)[..., None] * _powers(A, span, stride=span)
        kernel = 2 * (coarse.mT @ _powers(A, span)).real.flatten(1)
        return _convolve(signal, kernel) + self.skip[:, None] * signal

    def _discretized(self) -> tuple[Tensor, Tensor, Tensor]:
        """Returns complex A, B and C of (channels, modes), discretized by the bilinear transform."""
        B = torch.complex(*self.B.float().view(-1, self.modes, 2).unbind(-1))
        C = torch.complex(*self.C.float().view(-1, self.modes, 2).unbind(-1))
        dt = self.log_dt.float().exp()[:, None]
        A = torch.complex(-self.inv_A_real.float().exp(), self.A_imag.float()).view(-1, self.modes)
        half_step = dt / 2 * A
        return (1 + half_step) / (1 - half_step), dt * B / (1 - half_step), C


def _convolve(signal: Tensor, kernel: Tensor) -> Tensor:
    """Returns the causal convolution along the last dimension, by FFT."""
    length = signal.shape[-1]
    spectrum = torch.fft.rfft(signal, 2 * length) * torch.fft.rfft(kernel[..., :length], 2 * length)
    return torch.fft.irfft(spectrum, 2 * length)[..., :length]


def _powers(base: Tensor, count: int, stride: int = 1) -> Tensor:
    """Returns `base` to the powers 0, stride, 2 * stride and so on, along a new last dimension."""
    return (base.log()[..., None] * (torch.arange(count, device=base.device) * stride)).exp()


def _flat_parameter(count: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(count, dtype=torch.float32))


AutoConfig.register(H3Config.model_type, H3Config)
AutoModelForCausalLM.register(H3Config, H3ForCausalLM)
