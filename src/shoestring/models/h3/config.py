"""H3's sizes, and the short names for them."""

import re
from collections.abc import Sequence

from transformers import PreTrainedConfig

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
