"""The config of a chunked model: both halves' own, the chunk size, and what trains."""

import copy
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, PreTrainedConfig

from shoestring.config.sections import ModelConfig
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
