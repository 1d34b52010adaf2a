"""Builds a transformers model from its config, with random weights or on the meta device."""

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
from shoestring.modeling.structure import language_models

PIECE_VALUES = 2**20  # A thread draws about this many random values at a time.
# These functions of `Tensor` and `torch.nn.init` draw from a distribution that does not depend on the number of rows.
_DRAWING_FUNCTIONS = ("normal_", "uniform_", "kaiming_uniform_")
_EMBEDDING_ROW_MULTIPLE = 64  # Matrix products are slow on odd sizes.


def from_config(config: PreTrainedConfig, dtype: torch.dtype = torch.float32) -> PreTrainedModel:
    """Returns the model with random weights."""
    model = auto_class(config).from_config(for_training(config), dtype=dtype, trust_remote_code=has_own_code(config))
    choose_attention(model)
    return model


def meta_model(config: PreTrainedConfig, vocabulary: int = 0) -> PreTrainedModel:
    """Returns the model with shapes but no values, which takes no memory."""
    with torch.device("meta"):
        model = from_config(config)
        grow_embeddings(model, vocabulary)
    return model


def has_own_code(config: PreTrainedConfig) -> bool:
    """Whether the model comes with its own Python code. Such a config exists only if the user has trusted that."""
    return not type(config).__module__.startswith(("transformers.", "shoestring."))


def auto_class(config: PreTrainedConfig) -> type[AutoModelForCausalLM] | type[AutoModelForImageTextToText]:
    """Returns the Auto class that builds the whole of a checkpoint with this config.

    For many multimodal configs `AutoModelForCausalLM` builds nothing, or the text model alone under other tensor
    names. The result of a run would then lack its base's vision tower.
    """
    if has_own_code(config):
        offered = getattr(config, "auto_map", {})
        is_multimodal = "AutoModelForImageTextToText" in offered and "AutoModelForCausalLM" not in offered
    else:
        is_multimodal = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM


def for_training(config: PreTrainedConfig) -> PreTrainedConfig:
    """Returns a copy of the config without the options that the engine cannot follow."""
    config = copy.deepcopy(config)
    text = config.get_text_config()
    # A block that is skipped at random has no place in a fixed schedule.
    if getattr(text, "layerdrop", 0):
        text.layerdrop = 0.0
    # RWKV would divide its weights in place whenever it is evaluated, offloaded ones and those about to be saved too.
    if getattr(text, "rescale_every", 0):
        text.rescale_every = 0
    return config


def grow_embeddings(model: PreTrainedModel, vocabulary: int) -> None:
    """Makes room for `vocabulary` tokens. New ones start as the mean of the old, which barely changes predictions."""
    for part in language_models(model):
        old_rows = len(part.get_input_embeddings().weight)
        if vocabulary <= old_rows:
            continue
        part.resize_token_embeddings(vocabulary, _EMBEDDING_ROW_MULTIPLE, mean_resizing=False)
        tables = set(part.get_input_embeddings().parameters())
        if part.get_output_embeddings() is not None:
            tables.update(part.get_output_embeddings().parameters())
        with torch.no_grad():
            for table in tables:
                noise = 0.01 * table[old_rows:]  # It tells the new tokens apart from the first step.
                table[old_rows:] = table[:old_rows].mean(0) + noise


class ParallelInit(TorchFunctionMode):
    """Draws random weights on every core. torch draws on one, which takes minutes for billions of values.

    A large tensor is drawn in runs of rows, each from its own seed, so the number of threads changes nothing.
    """

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", None) not in _DRAWING_FUNCTIONS:
            return func(*args, **kwargs)
        options = dict(kwargs)
        tensor = args[0] if args else options.pop("tensor")
        is_large = not tensor.is_meta and tensor.ndim >= 2 and tensor.numel() > PIECE_VALUES
        has_own_generator = options.pop("generator", None) is not None
        depends_on_rows = options.get("mode", "fan_in") != "fan_in"
        if not is_large or has_own_generator or depends_on_rows:
            return func(*args, **kwargs)

        def draw(piece: Tensor, seed: int) -> None:
            func(piece, *args[1:], **options, generator=torch.Generator().manual_seed(seed))

        rows_per_piece = max(1, PIECE_VALUES // tensor[0].numel())
        pieces = tensor.detach().split(rows_per_piece)
        # A generator takes only 32 bits of its seed. Counting up from one draw, no two pieces of a tensor are alike.
        first_seed = int(torch.randint(2**32, ()))
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            list(pool.map(draw, pieces, range(first_seed, first_seed + len(pieces))))
        return tensor
