"""How much a model's blocks keep of each token for backward.

Most of it is proportional to the widths of a block's matrices, so a ratio that is measured on a narrow copy holds for
the real model. A scan layer, such as Mamba's or a gated delta rule, is different: it keeps states and scores whose
sizes follow from its heads and its chunk length. It is measured apart, at its real size, on tensors without values.
"""

import copy
import inspect
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from shoestring.models.layout import ModelStructure, block_modules
from shoestring.models.shrink import chosen_experts, largest_size

_USUAL_CHUNK_TOKENS = 64  # The delta rules fix theirs in the code.


def hidden_width(model: PreTrainedModel) -> int:
    stated = largest_size(model.config.get_text_config(), "hidden_size")
    return stated or model.get_input_embeddings().weight.shape[1]


def scan_layers(module: nn.Module) -> list[nn.Module]:
    """Finds the innermost modules that have both a short convolution and a rate of decay."""
    has_decay = any(name.endswith("A_log") for name, _ in module.named_parameters())
    has_convolution = any("conv1d" in name for name, _ in module.named_parameters())
    if not (has_decay and has_convolution):
        return []
    inner = [layer for child in module.children() for layer in scan_layers(child)]
    return inner or [module]


def matrix_widths(model: PreTrainedModel, block: nn.Module, structure: ModelStructure) -> int:
    """Counts the values that enter and leave the block's matrices for one token.

    A scan layer that is measured apart counts as one square matrix.
    """
    scans = scan_layers(block) if structure.scan_chunk_tokens else []
    apart = {weight for layer in scans for weight in layer.parameters()}
    experts = chosen_experts(model.config.get_text_config()) or 1
    total = 2 * hidden_width(model) * len(scans)
    for weight in block.parameters():
        if weight.ndim > 1 and weight not in apart:
            uses = experts if weight.ndim == 3 else 1
            total += uses * sum(weight.shape[-2:])
    return total


def compiled_widths(block: nn.Module, width: int) -> tuple[int, int]:
    """Counts the values that a compiled block keeps of one token for backward, and the further ones it makes there.

    It keeps what enters and leaves its matrices and norms, once: a block has four distinct inputs to its matrices.
    """
    shapes = [weight.shape for weight in block.parameters() if weight.ndim == 2]
    norms = sum(weight.ndim == 1 and name.endswith("weight") for name, weight in block.named_parameters())
    kept = sum(map(sum, shapes)) + width * (norms - 2 - max(0, len(shapes) - 4))
    return max(width, kept), sum(max(shape) for shape in shapes if max(shape) > width)


def measure(structure: ModelStructure, narrow: PreTrainedModel, real: PreTrainedModel, ids: Tensor) -> ModelStructure:
    """Adds the figures for memory to `structure`. `real` has no values, and `narrow` is left in bf16."""
    # A scan that needs its values cannot run so. It is then measured on the narrow copy, with everything else.
    with suppress(RuntimeError, TypeError):
        structure = _with_scans(structure, real)

    blocks = block_modules(narrow, structure.blocks) or [narrow]
    values = ids.numel() * sum(matrix_widths(narrow, block, structure) for block in blocks)
    apart = scan_layers(narrow) if structure.scan_chunk_tokens else []

    def bytes_per_value() -> float:
        with _saving(narrow, apart) as sizes:
            narrow(input_ids=ids, use_cache=False)
        return sum(sizes.values()) / values

    fp32 = half = bytes_per_value()
    with suppress(RuntimeError):  # Not every operation has a bf16 kernel for these sizes.
        narrow.bfloat16()
        half = bytes_per_value()
    return replace(structure, saved_bytes_fp32=fp32, saved_bytes_half=half)


def _with_scans(structure: ModelStructure, real: PreTrainedModel) -> ModelStructure:
    layers = scan_layers(real)
    if not layers:
        return structure
    layer = copy.deepcopy(max(layers, key=lambda layer: sum(weight.numel() for weight in layer.parameters())))
    chunk_tokens = getattr(layer, "chunk_size", None) or _USUAL_CHUNK_TOKENS
    tokens = 2 * chunk_tokens
    # After the hidden states, a layer takes only masks and caches, which training does not use.
    _, *others = inspect.signature(layer.forward).parameters.values()
    unused = {
        other.name: None
        for other in others
        if other.default is other.empty and other.kind is other.POSITIONAL_OR_KEYWORD
    }

    def bytes_per_token(dtype: torch.dtype) -> float:
        hidden = torch.empty(1, tokens, hidden_width(real), dtype=dtype, device="meta", requires_grad=True)
        with _saving(layer.to(dtype)) as sizes:
            layer(hidden, **unused)
        return sum(sizes.values()) / tokens

    return replace(
        structure,
        scan_bytes_fp32=bytes_per_token(torch.float32),
        scan_bytes_half=bytes_per_token(torch.bfloat16),
        scan_chunk_tokens=chunk_tokens,
    )


@contextmanager
def _saving(module: nn.Module, apart: Sequence[nn.Module] = ()) -> Iterator[dict[torch.UntypedStorage, int]]:
    """Collects the size of each storage that autograd saves, but for weights and for what is saved within `apart`."""
    weights = {tensor.untyped_storage() for tensor in (*module.parameters(), *module.buffers())}
    sizes: dict[torch.UntypedStorage, int] = {}
    entered: list[nn.Module] = []

    def remember(tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        if not entered and storage not in weights:
            sizes[storage] = storage.nbytes()

    with ExitStack() as hooks:
        for layer in apart:
            hooks.enter_context(layer.register_forward_pre_hook(lambda layer, _: entered.append(layer)))
            hooks.enter_context(layer.register_forward_hook(lambda *_: entered.clear()))
        hooks.enter_context(torch.autograd.graph.saved_tensors_hooks(remember, lambda nothing: nothing))
        yield sizes
