"""Every use of a private name of torch or transformers. tests/test_internals.py fails when one of them changes.

Imports are made where they are needed, so that such a change breaks one feature and not every command.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

_GRAPHS_PER_FUNCTION = 64  # Kinds of block, masks and number formats each add one. torch's default is 8.


def sparse_rows(gradient: Tensor) -> tuple[Tensor, Tensor]:
    """Returns an embedding's row numbers (tokens,) and their gradients (tokens, width), with repeats.

    The public way first sums the repeats, in bf16.
    """
    return gradient._indices()[0], gradient._values()


def prepare_compiler() -> None:
    """Lifts the limits at which torch would stop compiling without saying so."""
    config = torch._dynamo.config
    config.recompile_limit = max(config.recompile_limit, _GRAPHS_PER_FUNCTION)
    # transformers' wrapper around attention sets a context variable. Without this, torch would refuse it under
    # activation checkpointing, and run the whole block uncompiled.
    if hasattr(config, "skip_fwd_side_effects_in_bwd_under_checkpoint"):
        config.skip_fwd_side_effects_in_bwd_under_checkpoint = True


def any_length(tensor: Tensor) -> Tensor:
    """Marks the tensor so that one compiled graph serves every size of its first dimension."""
    torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return tensor


def is_compiler_failure(error: BaseException) -> bool:
    from torch._dynamo.exc import TorchDynamoException

    return isinstance(error, TorchDynamoException)


def start_tracing_marks(on_gpu: bool) -> None:
    """Traces only `record_function` marks and the GPU's kernels. The public profiler cannot leave out operators."""
    wanted = torch.autograd.profiler.profile(use_kineto=True, use_device="cuda" if on_gpu else None)
    arguments: Any = wanted.config(), wanted.kineto_activities
    torch.autograd._prepare_profiler(*arguments)
    torch.autograd._enable_profiler(*arguments, {torch._C._profiler.RecordScope.USER_SCOPE})  # type: ignore[call-arg]


def stop_tracing() -> Any:
    return torch.autograd._disable_profiler()


def tensor_without_values(kind: Any, like: Tensor) -> Any:
    """Returns a tensor with no storage, of a subclass whose `__torch_dispatch__` takes every operation."""
    return Tensor._make_wrapper_subclass(kind, like.shape, like.stride(), dtype=like.dtype)


def revert_weight_names(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns the tensors as checkpoints name them. The public way, `save_pretrained`, needs the whole model."""
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(model, tensors)


def renamer(model: Any) -> Callable[[str], str]:
    """Returns the function by which `from_pretrained` turns a checkpoint's tensor names into this model's."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    places = model.state_dict()
    return lambda name: rename_source_key(name, renamings, converters, model.base_model_prefix, places)[0]


def cache_argument() -> str:
    """Returns the name under which `generate` passes a cache, which changed during version 5."""
    from transformers.generation.utils import ALL_CACHE_NAMES

    return ALL_CACHE_NAMES[0]


def fp32_modules(model: Any) -> set[str]:
    """Returns the names of the modules that transformers keeps in fp32, whatever type is asked for."""
    return set(model._keep_in_fp32_modules_strict or ())


def attention_name(config: Any) -> str:
    return config._attn_implementation


def name_attention(config: Any, name: str) -> None:
    """Sets the attention implementation, without transformers' check that the model supports it."""
    config._attn_implementation = name


def supports_flex(model: Any) -> bool:
    return bool(model._supports_flex_attn)


def unfused_gptj_attention(model: nn.Module) -> list[nn.Module]:
    """Returns GPT-J's attention modules, which have only eager attention in older releases of transformers 5."""
    return [module for module in model.modules() if hasattr(module, "_attn") and hasattr(module, "scale_attn")]


def replace_gptj_attention(module: Any, attend: Any) -> None:
    module._attn = attend
