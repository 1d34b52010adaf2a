"""Makes a tiny version of a model, and measures on it how much the blocks save for backward.

A tiny config has the same layers wired the same way, and runs in a moment. Sizes are recognised by their names. It is
as deep as the original, because which blocks share state depends on their places.

Most of what a block saves is proportional to the widths of its matrices, so a ratio that is measured on the tiny model
holds for the real one. A scan layer, such as Mamba's or a gated delta rule, is different: it saves states and scores
whose sizes follow from its heads and its chunk length. It is measured apart, at its real size, on the meta device.
"""

import copy
import inspect
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from shoestring.modeling.structure import ModelStructure

VOCABULARY = 128
FIRST_PLAIN_TOKEN = 2  # Special tokens move below this.
WINDOW_TOKENS = 6  # Windows shrink to this, so that a short row outgrows them.

_VOCABULARY = re.compile(r"vocab_size|_vocab$|codebook_size")
_TOKEN_ID = re.compile(r"token_(ids?|index)$|^(pad|bos|eos|unk|mask)_index$")
_HEAD_WIDTH = re.compile(r"head_?dim|head_size|rotary_dim|kv_channels|d_head|d_kv")
_HEAD_COUNT = re.compile(r"heads?(_kv|_per_layer)?$|(^|_)(n_?|o_)groups$")
_FEED_FORWARD = re.compile(r"intermediate|n_inner|ffn|d_ff|dff|ff_dim|mlp_dim|feed_forward_size")
_WIDTH = re.compile(
    r"hidden_(size|dim)|n_embd|d_model|emb(ed|edding)?_(proj_)?(dim|size)|lora_rank|lru_width|d_ssm|d_inner"
    r"|latent_size|projection_dim|output_dim|^dim$|^width$"
)
_WINDOW = re.compile(r"^(sliding_window(_size)?|(attention_)?window_size|attention_chunk_size)$")
_CHANNELS = re.compile(r"^(base|latent)_channels$")
_CHUNK = re.compile(r"^(mamba_)?chunk_size$")
_STATE = re.compile(r"state_size$|d_state$")
_EXPERT_COUNT = re.compile(r"^(moe_)?(n|num)_(local_|routed_)?experts$")
_CHOSEN_EXPERTS = re.compile(r"experts_per_tok(en)?$|^top_k_experts$|^moe_(k|top_?k)$")

# The names under which state-space layers give their number of heads and the width of one.
_SCAN_HEADS = (("mamba_n_heads", "mamba_d_head"), ("n_mamba_heads", "mamba_headdim"), ("num_heads", "head_dim"))

_MOST_HEADS = 4
_SMALL_STATE = 8
_FEWEST_CHANNELS = 32  # Image tokenizers normalise their channels in this many groups.
_USUAL_CHUNK_TOKENS = 64  # The delta rules fix theirs in the code.
_ALIGNMENT = 8  # Grouped matrix products need rows of whole 16-byte words.


@dataclass(frozen=True)
class _Target:
    """How far one attempt goes. None keeps the original's size."""

    heads: int | None
    head_width: int | None
    most_experts: int | None  # A mixture with more than this keeps only a few.


@dataclass(frozen=True)
class _Scale:
    """What a target means for one config."""

    heads: float
    head_width: float
    experts: int | None


# A moderate number of experts is kept, since the memory of a model that runs them all on every token follows it.
# Where each expert has weights of its own name, none can be left out.
_TARGETS = (
    _Target(heads=2, head_width=16, most_experts=128),
    _Target(heads=2, head_width=16, most_experts=None),
    _Target(heads=2, head_width=None, most_experts=0),
    _Target(heads=None, head_width=16, most_experts=0),
    _Target(heads=None, head_width=None, most_experts=None),
)


def tiny_configs(config: PreTrainedConfig) -> Iterator[PreTrainedConfig]:
    """Yields candidates, smallest first. Configs tie their sizes together in many ways, so some may not build."""
    for target in _TARGETS:
        tiny = copy.deepcopy(config)
        _shrink(tiny, target, outer=None)
        yield tiny


def largest_size(config: PreTrainedConfig, name: str) -> int | None:
    """Returns a size, or its largest over the layers. A config refuses to give out one that varies by layer."""
    layers = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]
    sizes: list[Any] = []
    for layer in layers:
        value = getattr(layer, name, None)
        sizes += value if isinstance(value, list | tuple) else [value]
    return max((size for size in sizes if type(size) is int and size > 0), default=None)


def chosen_experts(config: PreTrainedConfig) -> int | None:
    """Returns how many experts a token is sent to, under whichever name the config has for that."""
    return _largest_like(config, _CHOSEN_EXPERTS) or None


def _largest_like(config: PreTrainedConfig, names: re.Pattern[str]) -> int:
    return max((largest_size(config, name) or 0 for name in vars(config) if names.search(name)), default=0)


def _shrink(config: PreTrainedConfig, target: _Target, outer: _Scale | None) -> None:
    sizes = vars(config)
    before = dict(sizes)
    scale = _scale_of(config, target, outer)
    # A config whose layers differ keeps their own sizes apart, as Gemma 4 does for its wider global heads.
    layers = config.to_dict().get("per_layer_config")
    for name, value in before.items():
        if isinstance(value, PreTrainedConfig):
            _shrink(value, target, scale)
        else:
            sizes[name] = _resized(name, value, scale)
    if layers:
        config.per_layer_config = {index: _resized("", layer, scale) for index, layer in layers.items()}
    _fit_scan_heads(sizes, before)


def _scale_of(config: PreTrainedConfig, target: _Target, outer: _Scale | None) -> _Scale:
    """A config with no width of its own follows the one around it or, if it is the outermost, its text model."""
    width = largest_size(config, "hidden_size")
    if width is None:
        if outer is not None:
            return outer
        config = config.get_text_config(decoder=True)
        width = largest_size(config, "hidden_size") or 1
    heads = largest_size(config, "num_attention_heads") or largest_size(config, "num_heads") or max(1, width // 64)

    head_share = min(1, target.heads / heads) if target.heads else 1
    # Halving keeps the sums and ratios that hold between the parts of a head.
    halvings = math.floor(math.log2(width / heads / target.head_width)) if target.head_width else 0

    chosen = chosen_experts(config)
    experts = None
    if chosen and target.most_experts is not None and _largest_like(config, _EXPERT_COUNT) > target.most_experts:
        experts = max(4, 2 * chosen)
    return _Scale(head_share, 0.5 ** max(0, halvings), experts)


def _resized(name: str, value: Any, scale: _Scale) -> Any:
    if isinstance(value, dict):
        return {key: _resized(str(key), item, scale) for key, item in value.items()}
    if name == "mrope_section" and value:
        return _rotary_sections(value, scale.head_width)
    if name in ("short_factor", "long_factor") and value:  # These hold one factor for each rotary frequency.
        return value[: round(len(value) * scale.head_width)]
    if isinstance(value, list | tuple):
        return type(value)(_resized(name, item, scale) for item in value)
    if type(value) is not int or value <= 0:
        return value
    return _size(name, value, scale)


def _size(name: str, value: int, scale: _Scale) -> int:
    share = scale.heads * scale.head_width
    if _VOCABULARY.search(name):
        return VOCABULARY
    if _TOKEN_ID.search(name):
        return FIRST_PLAIN_TOKEN - 1
    if _HEAD_WIDTH.search(name):
        return _rounded(value * scale.head_width, 2)
    if _HEAD_COUNT.search(name):
        return _head_count(value, scale.heads)
    if _FEED_FORWARD.search(name) and value > _ALIGNMENT:
        # Where the heads keep their number, it is the feed-forward layers that make the model small.
        return _rounded(value * share if scale.heads < 1 else 0, _ALIGNMENT)
    if _WIDTH.search(name) and value > _ALIGNMENT:
        return value if share == 1 else _rounded(value * share, _ALIGNMENT)
    if _WINDOW.search(name):
        return min(value, WINDOW_TOKENS)
    if _CHANNELS.search(name):
        return min(value, _FEWEST_CHANNELS)
    if _CHUNK.search(name) or _STATE.search(name):
        return min(value, _SMALL_STATE)
    if scale.experts:
        if _EXPERT_COUNT.search(name):
            return min(value, scale.experts)
        if name == "n_group":
            return min(value, 2)
        if name == "topk_group":
            return 1
    return value


def _rounded(size: float, multiple: int) -> int:
    return max(1, round(size / multiple)) * multiple


def _head_count(count: int, share: float) -> int:
    """Powers of two divide one another, as the numbers of query and key heads must."""
    if share == 1:
        return count
    nearest_power = 2 ** round(math.log2(max(1, count * share)))
    return min(nearest_power, _MOST_HEADS)


def _rotary_sections(sections: list[int], share: float) -> list[int]:
    """A multimodal model divides its rotary frequencies among time, height and width. They must still add up."""
    first = [int(section * share) for section in sections[:-1]]
    return [*first, round(sum(sections) * share) - sum(first)]


def _fit_scan_heads(sizes: dict[str, Any], before: dict[str, Any]) -> None:
    """The heads of a state-space layer must fill its inner width exactly, which rounding each size may have broken."""
    for count, head_width in _SCAN_HEADS:
        if type(before.get(count)) is not int or type(before.get(head_width)) is not int:
            continue
        if before[count] * before[head_width] == _scan_width(before):
            sizes[head_width] = _scan_width(sizes) // sizes[count]


def _scan_width(sizes: dict[str, Any]) -> int:
    expansion = sizes.get("mamba_expand") or sizes.get("expand") or 0
    return sizes.get("mamba_d_ssm") or int(expansion * sizes.get("hidden_size", 0))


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
    around_matrices = sum(sum(shape) for shape in shapes)
    repeated_inputs = max(0, len(shapes) - 4)
    further_norms = norms - 2
    kept = around_matrices + width * (further_norms - repeated_inputs)
    made_in_backward = sum(max(shape) for shape in shapes if max(shape) > width)
    return max(width, kept), made_in_backward


def measure(
    structure: ModelStructure, tiny: PreTrainedModel, blocks: Sequence[nn.Module], real: PreTrainedModel, ids: Tensor
) -> ModelStructure:
    """Adds the figures for memory to `structure`. `real` has no values. `tiny`, with its `blocks`, ends in bf16."""
    # A scan that needs its values cannot run so. It is then measured on the tiny model, with everything else.
    with suppress(RuntimeError, TypeError):
        structure = _with_scans(structure, real)

    values = ids.numel() * sum(matrix_widths(tiny, block, structure) for block in blocks or [tiny])
    apart = scan_layers(tiny) if structure.scan_chunk_tokens else []

    def bytes_per_value() -> float:
        with _saving(tiny, apart) as sizes:
            tiny(input_ids=ids, use_cache=False)
        return sum(sizes.values()) / values

    fp32 = half = bytes_per_value()
    with suppress(RuntimeError):  # Not every operation has a bf16 kernel for these sizes.
        tiny.bfloat16()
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
