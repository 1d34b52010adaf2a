"""Building a transformers model from its config, with random weights or with none.

Drawing a new model's weights on every core. torch draws on one, which takes minutes for billions of values.
"""

import copy
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
)

from shoestring.modeling.attention import choose_attention
from shoestring.models.chunked import ChunkedForCausalLM

PIECE_VALUES = 2**20
# Of `Tensor` and of `torch.nn.init`. None depends on how many rows it is given.
_DRAWS = ("normal_", "uniform_", "kaiming_uniform_")


class ParallelInit(TorchFunctionMode):
    """A large tensor is drawn in runs of rows, each from its own seed, so the number of threads changes nothing."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", None) not in _DRAWS:
            return func(*args, **kwargs)
        options = dict(kwargs)
        tensor, *rest = args or [options.pop("tensor")]
        is_too_small = tensor.is_meta or tensor.numel() <= PIECE_VALUES or tensor.ndim < 2
        if is_too_small or options.pop("generator", None) or options.get("mode", "fan_in") != "fan_in":
            return func(*args, **kwargs)

        def draw(piece: Tensor, seed: int) -> None:
            func(piece, *rest, **options, generator=torch.Generator().manual_seed(seed))

        pieces = tensor.detach().split(max(1, PIECE_VALUES // tensor[0].numel()))
        # A generator takes only 32 bits of its seed. Counting up from one draw, no two pieces of a tensor are alike.
        first_seed = int(torch.randint(2**32, ()))
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            list(pool.map(draw, pieces, range(first_seed, first_seed + len(pieces))))
        return tensor


_EMBEDDING_ROW_MULTIPLE = 64  # matrix products are slow on odd sizes


def has_own_code(config: PreTrainedConfig) -> bool:
    """A config of such a class exists only if the user has already trusted that code."""
    return not type(config).__module__.startswith(("transformers.", "shoestring."))


def auto_class(config: PreTrainedConfig) -> type[AutoModelForCausalLM] | type[AutoModelForImageTextToText]:
    """The Auto class that builds the whole of a checkpoint with this config.

    For many multimodal configs `AutoModelForCausalLM` builds nothing, or the text model alone under other tensor
    names. The result of a run would then lack its base's vision tower.
    """
    if has_own_code(config):
        offered = getattr(config, "auto_map", {})
        is_multimodal = "AutoModelForImageTextToText" in offered and "AutoModelForCausalLM" not in offered
    else:
        is_multimodal = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM


def from_config(config: PreTrainedConfig, dtype: torch.dtype = torch.float32) -> PreTrainedModel:
    model = auto_class(config).from_config(for_training(config), dtype=dtype, trust_remote_code=has_own_code(config))
    choose_attention(model)
    return model


def meta_model(config: PreTrainedConfig, vocabulary: int = 0) -> PreTrainedModel:
    """The model with shapes but no values, which takes no memory."""
    with torch.device("meta"):
        model = from_config(config)
        grow_embeddings(model, vocabulary)
    return model


def for_training(config: PreTrainedConfig) -> PreTrainedConfig:
    config = copy.deepcopy(config)
    text = config.get_text_config()
    if getattr(text, "layerdrop", 0):  # a block that is skipped at random has no place in a fixed schedule
        text.layerdrop = 0.0
    # RWKV would divide its weights in place whenever it is evaluated, parked ones and those about to be saved too.
    if getattr(text, "rescale_every", 0):
        text.rescale_every = 0
    return config


def grow_embeddings(model: PreTrainedModel, vocabulary: int) -> None:
    """New tokens start as the mean of the old ones, which leaves the model's predictions nearly as they were."""
    if isinstance(model, ChunkedForCausalLM):
        grow_embeddings(model.large, vocabulary)
        model = model.small
    known = len(model.get_input_embeddings().weight)
    if vocabulary <= known:
        return
    model.resize_token_embeddings(vocabulary, _EMBEDDING_ROW_MULTIPLE, mean_resizing=False)
    with torch.no_grad():
        ends = filter(None, (model.get_input_embeddings(), model.get_output_embeddings()))
        for table in {table for end in ends for table in end.parameters()}:
            # The noise tells new tokens apart from the first step.
            table[known:] = table[:known].mean(0) + 0.01 * table[known:]
