"""Choosing the fastest attention that still computes what the model defines."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Literal

from torch import Tensor
from transformers import AttentionInterface, PreTrainedModel

from shoestring import internals
from shoestring.models import documents
from shoestring.models.chunked import ChunkedForCausalLM

Attention = Literal["own", "flex", "documents"]
_FLEX, _FUNCTIONS = "flex_attention", AttentionInterface()
_NARROWEST_FLEX_HEAD = 16


def choose_attention(model: PreTrainedModel) -> None:
    for part in (model.large, model.small) if isinstance(model, ChunkedForCausalLM) else (model,):
        if getattr(part.config.get_text_config(), "attn_logit_softcapping", None):
            part.set_attn_implementation("eager")  # SDPA has no soft cap, and would drop it in silence
        elif internals.unfused_gptj_attention(part):
            _route_gptj(part, "sdpa")


def builds_scores(model: PreTrainedModel) -> bool:
    """Whether attention holds a score for every pair of tokens, so that memory grows with the square of a row."""
    return _name(model) == "eager"


def dropout_rate(model: PreTrainedModel) -> float:
    text = model.config.get_text_config()
    return max(getattr(text, name, None) or 0.0 for name in ("attention_dropout", "attn_pdrop"))


def can_flex(model: PreTrainedModel) -> bool:
    """Whether `flex_attention`, which skips the parts of a packed row that are masked, can serve this model."""
    if not (_takes_any_attention(model) and (internals.supports_flex(model) or _is_routed_gptj(model))):
        return False
    text = model.config.get_text_config()
    return (getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads) >= _NARROWEST_FLEX_HEAD


def can_split_documents(model: PreTrainedModel) -> bool:
    """Whether `documents.py`, which does the same on a CPU, can."""
    return _takes_any_attention(model) and _name(model) == "sdpa"


def takes_ready_masks(model: PreTrainedModel) -> bool:
    """Whether its attention goes through transformers' common interface."""
    return bool(model.is_backend_compatible() or _is_routed_gptj(model))


def use_attention(model: PreTrainedModel, attention: Attention) -> None:
    if attention != "own":
        _switch(model, _FLEX if attention == "flex" else documents.NAME)


@contextmanager
def without_flex(model: PreTrainedModel) -> Iterator[None]:
    with ExitStack() as undo:
        if _name(model) == _FLEX:
            undo.callback(_switch, model, _FLEX)
            _switch(model, "sdpa")
        yield


def _switch(model: PreTrainedModel, name: str) -> None:
    if _is_routed_gptj(model):
        _route_gptj(model, name)
    else:
        model.set_attn_implementation(name)


def _name(model: PreTrainedModel) -> str:
    return internals.attention_name(
        model.get_decoder().config if _is_routed_gptj(model) else model.config.get_text_config()
    )


def _takes_any_attention(model: PreTrainedModel) -> bool:
    """Dropout would draw other masks under another."""
    return takes_ready_masks(model) and not dropout_rate(model)


def _is_routed_gptj(model: PreTrainedModel) -> bool:
    return not isinstance(model, ChunkedForCausalLM) and bool(internals.unfused_gptj_attention(model))


def _route_gptj(model: PreTrainedModel, name: str) -> None:
    """Only the decoder, which makes the masks, is told: transformers would refuse to build from such a config."""
    decoder = model.get_decoder()
    decoder.config = config = copy.copy(model.config)
    internals.name_attention(config, name)
    for module in internals.unfused_gptj_attention(model):
        internals.replace_gptj_attention(module, partial(_gptj_attention, module, name))


def _gptj_attention(
    module: Any, name: str, query: Tensor, key: Tensor, value: Tensor, mask: Any = None
) -> tuple[Tensor, None]:
    dropout = module.attn_dropout.p if module.training else 0.0
    output, _ = _FUNCTIONS[name](module, query.to(value.dtype), key.to(value.dtype), value, mask, dropout=dropout)
    return output.transpose(1, 2), None
