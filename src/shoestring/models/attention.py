"""Choosing the fastest attention that still computes what the model defines."""

from functools import partial
from typing import Literal

import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from shoestring.models import documents
from shoestring.models.chunked import ChunkedForCausalLM

Attention = Literal["own", "flex", "documents"]


def choose_attention(model: PreTrainedModel) -> None:
    for part in (model.large, model.small) if isinstance(model, ChunkedForCausalLM) else (model,):
        if _soft_caps(part):  # SDPA has no soft cap, and would drop it in silence
            part.set_attn_implementation("eager")
    for module in _unfused_gptj_attention(model):
        module._attn = partial(_fused_gptj_attention, module)  # type: ignore[assignment]


def builds_scores(model: PreTrainedModel) -> bool:
    """Whether attention holds a score for every pair of tokens, so that memory grows with the square of a row."""
    return model.config.get_text_config()._attn_implementation == "eager" and not _unfused_gptj_attention(model)


def dropout_rate(model: PreTrainedModel) -> float:
    text = model.config.get_text_config()
    return max(getattr(text, name, None) or 0.0 for name in ("attention_dropout", "attn_pdrop"))


def can_flex(model: PreTrainedModel) -> bool:
    """Whether `flex_attention`, which skips the parts of a packed row that are masked, can serve this model."""
    return bool(model._supports_flex_attn and model.is_backend_compatible() and not dropout_rate(model))


def can_split_documents(model: PreTrainedModel) -> bool:
    """Whether `documents.py`, which does the same on a CPU, can. Dropout would draw other masks under it."""
    is_sdpa = model.config.get_text_config()._attn_implementation == "sdpa"
    return bool(is_sdpa and model.is_backend_compatible() and not dropout_rate(model))


def use_attention(model: PreTrainedModel, attention: Attention) -> None:
    if attention != "own":
        model.set_attn_implementation("flex_attention" if attention == "flex" else documents.NAME)


def _soft_caps(model: PreTrainedModel) -> bool:
    return bool(getattr(model.config.get_text_config(), "attn_logit_softcapping", None))


def _unfused_gptj_attention(model: PreTrainedModel) -> list[nn.Module]:
    """GPT-J has only eager attention in the older releases of transformers 5."""
    return [module for module in model.modules() if hasattr(module, "_attn") and hasattr(module, "scale_attn")]


def _fused_gptj_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None
) -> tuple[Tensor, None]:
    dropout = module.get_submodule("attn_dropout").p if module.training else 0.0
    query, key = query.to(value.dtype), key.to(value.dtype)
    return F.scaled_dot_product_attention(query, key, value, mask, dropout), None  # type: ignore[arg-type]
