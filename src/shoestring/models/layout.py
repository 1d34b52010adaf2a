"""Which weights each stage of a model reads, and which are clipped and updated together."""

from dataclasses import dataclass

from torch import nn
from transformers import PreTrainedModel


@dataclass(frozen=True)
class Anatomy:
    """What running a narrow copy of the model has shown. Weights outside the blocks are listed by name."""

    blocks: str | None  # the path of the list of blocks
    entry: frozenset[str]
    head: frozenset[str]
    tuple_length: int = 0  # of a block's result; 0 where it is a bare tensor
    splits: bool = False  # block by block gives the model's own gradients
    packs: bool = False  # documents that share a row cannot see each other
    # What a block keeps for backward, for each value that enters or leaves one of its matrices.
    saved_bytes_fp32: float = 8.0
    saved_bytes_half: float = 5.0


@dataclass(frozen=True)
class Stage:
    """One stop of the schedule: the entry, a block or the head."""

    reads: tuple[str, ...]  # must be on the device
    trains: tuple[str, ...]  # get a gradient here
    completes: tuple[int, ...]  # the units whose gradients are whole after its backward


@dataclass(frozen=True)
class Layout:
    units: tuple[tuple[str, ...], ...]  # the embedding, each block, the head; a tied weight is in the first only
    stages: tuple[Stage, ...]


def find_blocks(model: PreTrainedModel) -> str | None:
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
    return list(model.get_submodule(path)) if path else []


def weight_names(model: PreTrainedModel, *modules: nn.Module) -> list[tuple[str, ...]]:
    """For each module, its weights under the first name that the model has for them."""
    names = {weight: name for name, weight in model.named_parameters()}
    return [tuple(names[weight] for weight in module.parameters()) for module in modules]


def lay_out(model: PreTrainedModel, anatomy: Anatomy) -> Layout:
    entry, head = tuple(sorted(anatomy.entry)), tuple(sorted(anatomy.head))
    tokens, logits, *blocks = weight_names(
        model, model.get_input_embeddings(), model.get_output_embeddings(), *block_modules(model, anatomy.blocks)
    )
    owned: set[str] = set()
    units = []
    for names in (entry, *blocks, head):
        units.append(tuple(name for name in names if name not in owned))
        owned.update(names)
    if not anatomy.splits:
        everything = tuple(name for unit in units for name in unit)
        return Layout(
            tuple(units), (Stage(everything, everything, tuple(range(len(units)))), Stage(everything, logits, ()))
        )
    # The head is reached through the model's own forward, which also touches the entry's small tables.
    borrowed = tuple(name for name in entry if name not in tokens and name not in head)
    stages = [Stage(names, names, (index,)) for index, names in enumerate((entry, *blocks))]
    return Layout(tuple(units), (*stages, Stage(head + borrowed, head, (len(units) - 1,))))
