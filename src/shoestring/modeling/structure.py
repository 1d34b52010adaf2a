"""How a model divides into layers, and its parameters into groups.

The layers are the embedding, each transformer block, and the head. The schedule visits them in that order. A parameter
group holds the parameters that are clipped and updated together, as soon as their gradients are whole.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import nn
from transformers import PreTrainedModel

ParamNames = tuple[str, ...]


@dataclass(frozen=True)
class ModelStructure:
    """What probing a tiny version of the model has shown. Parameters outside the blocks are listed by name."""

    blocks: str | None  # The path of the list of blocks.
    embed_params: frozenset[str]  # They act before the blocks.
    head: frozenset[str]  # They act after the blocks.
    bridge: frozenset[str] = frozenset()  # They act between two runs of blocks, in a model that joins several.

    tuple_length: int = 0  # The length of a block's result, or 0 where that is a bare tensor.
    layerwise: bool = False  # Running it a layer at a time gives the model's own gradients.
    supports_packing: bool = False  # Documents that share a row cannot see each other.
    takes_ready_masks: bool = True  # The head can be reached with an attention mask that is already made.
    token_types: str | None = None  # The argument by which a multimodal model must be told that all is text.
    is_causal: bool = False  # If no tiny model could show this, the real one is checked before it trains.

    # The bytes that a block saves for backward, for each value that enters or leaves one of its matrices.
    saved_bytes_fp32: float = 8.0
    saved_bytes_half: float = 5.0
    # The bytes that a scan layer, such as Mamba's, saves for each token. It pads a row to whole chunks.
    scan_bytes_fp32: float = 0.0
    scan_bytes_half: float = 0.0
    scan_chunk_tokens: int = 0  # This is 0 where there is no such layer.


@dataclass(frozen=True)
class Layer:
    """The embedding, a block or the head, as the schedule sees it."""

    reads: ParamNames  # These must be on the device while it runs.
    trains: ParamNames  # These get a gradient from it.
    completes: tuple[int, ...]  # The gradients of these parameter groups are whole after its backward.


@dataclass(frozen=True)
class LayerLayout:
    """There is a group for the embedding, each block and the head. A tied parameter is in the first that uses it."""

    param_groups: tuple[ParamNames, ...]
    layers: tuple[Layer, ...]


def layerwise_layout(trained: Sequence[ParamNames], also_read: Mapping[int, ParamNames]) -> LayerLayout:
    """`trained` has each layer's own parameters. `also_read` has those of other layers that it needs, by its index."""
    layers = []
    for layer_idx, names in enumerate(trained):
        reads = dict.fromkeys(names + also_read.get(layer_idx, ()))
        layers.append(Layer(reads=tuple(reads), trains=names, completes=(layer_idx,)))
    return LayerLayout(_param_groups(trained), tuple(layers))


def whole_layout(trained: Sequence[ParamNames], output_params: ParamNames) -> LayerLayout:
    """A model that cannot be split has two layers: all of it up to the output projection, and that projection."""
    groups = _param_groups(trained)
    everything = tuple(name for group in groups for name in group)
    body = Layer(reads=everything, trains=everything, completes=tuple(range(len(groups))))
    head = Layer(reads=everything, trains=output_params, completes=())
    return LayerLayout(groups, (body, head))


def find_blocks(model: PreTrainedModel) -> str | None:
    """Returns the path of the list of transformer blocks, if the model has one."""
    num_layers = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    decoder_modules = set(model.get_decoder().modules())
    candidates = {}
    for path, module in model.named_modules():
        if isinstance(module, nn.ModuleList) and len(module) == num_layers:
            # Size alone does not decide: a vision tower may be as deep as the language model and, when tiny, as large.
            candidates[path] = (module in decoder_modules, sum(param.numel() for param in module.parameters()))
    return max(candidates, key=candidates.__getitem__, default=None)


def block_modules(model: PreTrainedModel, path: str | None) -> list[nn.Module]:
    return list(model.get_submodule(path)) if path else []


def language_models(model: PreTrainedModel) -> tuple[PreTrainedModel, ...]:
    """Returns the model itself or, for one that joins several transformers models, those that it lists."""
    return getattr(model, "joined_models", (model,))


def param_names(model: PreTrainedModel, *modules: nn.Module) -> list[ParamNames]:
    """Returns each module's parameters, under the first name that the model has for them."""
    names = {param: name for name, param in model.named_parameters()}
    return [tuple(names[param] for param in module.parameters()) for module in modules]


def _param_groups(trained: Sequence[ParamNames]) -> tuple[ParamNames, ...]:
    groups = []
    seen: set[str] = set()
    for names in trained:
        groups.append(tuple(name for name in names if name not in seen))
        seen.update(names)
    return tuple(groups)
