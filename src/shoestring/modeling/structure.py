"""Which weights each stage of a model reads, and which are clipped and updated together."""

from dataclasses import dataclass

from torch import nn
from transformers import PreTrainedModel

from shoestring.models.chunked import ChunkedForCausalLM


@dataclass(frozen=True)
class ModelStructure:
    """What running a narrow copy of the model has shown. Weights outside the blocks are listed by name."""

    blocks: str | None  # the path of the list of blocks
    embed_params: frozenset[str]
    head: frozenset[str]
    tuple_length: int = 0  # of a block's result; 0 where it is a bare tensor
    layerwise: bool = False  # block by block gives the model's own gradients
    supports_packing: bool = False  # documents that share a row cannot see each other
    takes_ready_masks: bool = True  # the head can be reached with a mask that is already made
    token_types: str | None = None  # the argument by which a multimodal model must be told that all is text
    is_causal: bool = False  # False until a narrow copy has shown it; the real model is then asked before it trains
    # What a block keeps for backward, for each value that enters or leaves one of its matrices.
    saved_bytes_fp32: float = 8.0
    saved_bytes_half: float = 5.0
    # What a scan layer, such as Mamba's, keeps of one token. It pads a row to whole chunks.
    scan_bytes_fp32: float = 0.0
    scan_bytes_half: float = 0.0
    scan_chunk_tokens: int = 0  # 0 where there is no such layer
    # In a chunked model `entry` is the large half's, and `blocks`, `tuple_length` and `head` are the small half's.
    bridge: frozenset[str] = frozenset()  # the large half's last norm, the projection and the small half's entry
    guide_tuple_length: int = 0


@dataclass(frozen=True)
class Layer:
    """One stop of the schedule: the entry, a block or the head."""

    reads: tuple[str, ...]  # must be on the device
    trains: tuple[str, ...]  # get a gradient here
    completes: tuple[int, ...]  # the units whose gradients are whole after its backward


@dataclass(frozen=True)
class LayerLayout:
    param_groups: tuple[tuple[str, ...], ...]  # the embedding, each block, the head; a tied weight is in the first only
    layers: tuple[Layer, ...]


def find_blocks(model: PreTrainedModel) -> str | None:
    if isinstance(model, ChunkedForCausalLM):
        return find_blocks(model.large) and find_blocks(model.small)
    depth = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    sizes = {
        path: sum(weight.numel() for weight in module.parameters())
        for path, module in model.named_modules()
        if isinstance(module, nn.ModuleList) and len(module) == depth
    }
    # A vision tower may be as deep as the language model and, once both are narrowed, as large.
    decoder = set(model.get_decoder().modules())
    return max(sizes, key=lambda path: (model.get_submodule(path) in decoder, sizes[path]), default=None)


def block_modules(model: PreTrainedModel, path: str | None) -> list[nn.Module]:
    """A chunked model's row is its large blocks, the projection for the bridge, and its small blocks."""
    if path and isinstance(model, ChunkedForCausalLM):
        large = block_modules(model.large, find_blocks(model.large))
        return [*large, model.projection, *block_modules(model.small, path)]
    return list(model.get_submodule(path)) if path else []


def token_shares(model: PreTrainedModel, path: str | None) -> list[float]:
    """For each of `block_modules`, the hidden states that it computes for one token."""
    blocks = block_modules(model, path)
    if not isinstance(model, ChunkedForCausalLM):
        return [1.0] * len(blocks)
    return [1 / model.config.chunk_tokens + (index > blocks.index(model.projection)) for index in range(len(blocks))]


def weight_names(model: PreTrainedModel, *modules: nn.Module) -> list[tuple[str, ...]]:
    """For each module, its weights under the first name that the model has for them."""
    names = {weight: name for name, weight in model.named_parameters()}
    return [tuple(names[weight] for weight in module.parameters()) for module in modules]


def lay_out(model: PreTrainedModel, structure: ModelStructure) -> LayerLayout:
    entry, head = tuple(sorted(structure.embed_params)), tuple(sorted(structure.head))
    tokens, logits, *blocks = weight_names(
        model, model.get_input_embeddings(), model.get_output_embeddings(), *block_modules(model, structure.blocks)
    )
    if structure.bridge:
        bridge = block_modules(model, structure.blocks).index(model.projection)
        blocks[bridge] = tuple(sorted(structure.bridge))
    owned: set[str] = set()
    units = []
    for names in (entry, *blocks, head):
        units.append(tuple(name for name in names if name not in owned))
        owned.update(names)
    if not structure.layerwise:
        everything = tuple(name for unit in units for name in unit)
        return LayerLayout(
            tuple(units), (Layer(everything, everything, tuple(range(len(units)))), Layer(everything, logits, ()))
        )
    # What follows the blocks is reached through the model's own forward, which also touches the entry's small tables.
    borrowed = {len(units) - 1: tuple(name for name in entry if name not in tokens)}
    if structure.bridge:
        (guide_tokens,) = weight_names(model, model.large.get_input_embeddings())
        small = tuple(name for name in blocks[bridge] if name.startswith("small.") and name not in tokens)
        large = tuple(name for name in entry if name not in guide_tokens)
        borrowed = {0: small, bridge + 1: large, len(units) - 1: small}
    stages = (
        Layer(tuple(dict.fromkeys(names + borrowed.get(index, ()))), names, (index,))
        for index, names in enumerate((entry, *blocks, head))
    )
    return LayerLayout(tuple(units), tuple(stages))
