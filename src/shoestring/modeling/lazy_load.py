"""Matching a checkpoint's tensors to a model, so that none is ignored in silence.

A tensor is loaded, or is a stored buffer that the model computes for itself, or belongs to a separate part that the
model runs without. Any other shows that the config describes another model, and the checkpoint is refused.

Loading a model with its blocks' weights left on the disk, to be read one by one as each is put in its place.

transformers renames, casts, stacks and splits a checkpoint's tensors as it loads them. It is given tensors that only
note what is done to them, and each weight then knows how it is made from the files.

Between the weights that a model computes with and the tensors that its family's checkpoints hold.
"""

import copy
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from shoestring.compat import name_attention, renamer, revert_weight_names, tensor_without_values
from shoestring.errors import UserError


def meta_copy(model: PreTrainedModel) -> PreTrainedModel:
    """With no values and, unlike a loaded model, no memory of the names that its files had."""
    config = copy.deepcopy(model.config)
    name_attention(config, "eager")  # Some vision towers cannot be built under the attention that the run has chosen.
    with torch.device("meta"):
        return type(model)(config)


def to_checkpoint_keys(blank: PreTrainedModel, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """GPT-NeoX's head has another name there, and a mixture has a tensor for each expert."""
    return revert_weight_names(blank, dict(tensors))


def destinations(blank: PreTrainedModel, published_names: Iterable[str]) -> dict[str, str]:
    """For each published tensor that transformers would load, the name of a weight or buffer that it goes into."""
    rename = renamer(blank)
    places = blank.state_dict()
    found = {}
    for name in published_names:
        renamed = rename(name)
        if renamed in places:
            found[name] = renamed
        elif name in places:
            found[name] = name
    return found


Reader = Callable[[], Tensor]
LazyWeights = dict[str, Reader]


@dataclass(frozen=True)
class LazyTensor:
    """A tensor in a file. transformers reads one by indexing it."""

    read: Reader
    like: Tensor | None = None  # its shape and type, where the file tells them without being read

    def __getitem__(self, index: Any) -> Tensor:
        return self.read()[index]


class _Deferred(Tensor):
    """Raises RuntimeError at an operation that needs its values or would change them."""

    read: Reader

    def __new__(cls, like: Tensor, read: Reader) -> Self:
        made = tensor_without_values(cls, like)
        made.read = read
        return made

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        def call(value_of: Callable[[Any], Tensor], **changes: Any) -> Any:
            def swapped(item: Any) -> Any:
                if isinstance(item, list | tuple):
                    return [swapped(inner) for inner in item]
                return value_of(item) if isinstance(item, Tensor) else item

            options = {name: changes.get(name, swapped(item)) for name, item in (kwargs or {}).items()}
            return func(*swapped(args), **options)

        def result() -> Any:
            return call(lambda tensor: tensor.read() if isinstance(tensor, cls) else tensor)

        operation = func.__name__.partition(".")[0]
        if operation.endswith("_"):
            raise RuntimeError(f"{func} works in place.")
        # Some families prepare starting values in a tensor of the same shape, even for a weight that was loaded.
        if operation.endswith("_like"):
            return call(lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype))
        like = call(lambda t: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta"), device="meta")
        if isinstance(like, Tensor):
            return cls(like, result)
        return [cls(part, lambda index=index: result()[index]) for index, part in enumerate(like)]  # type: ignore[misc]


def is_in_a_block(name: str) -> bool:
    return bool(re.search(r"\.\d+\.", f".{name}"))


def deferred(tensors: Mapping[str, Any], blank: PreTrainedModel) -> dict[str, Any]:
    """The same tensors, with the blocks' weights replaced by ones that are not read while the model loads."""
    buffers = {name for name, _ in blank.named_buffers(remove_duplicate=False)}
    result = dict(tensors)
    for name, place in destinations(blank, tensors).items():
        tensor = tensors[name]
        has_header = isinstance(tensor, LazyTensor) and tensor.like is not None
        if has_header and is_in_a_block(place) and place not in buffers:
            result[name] = _Deferred(tensor.like, tensor.read)
    return result


def take_readers(model: nn.Module) -> dict[nn.Parameter, Reader]:
    """Each deferred weight becomes a plain one that takes no memory: one value, repeated. Buffers are read now."""
    stand_ins: dict[Tensor, nn.Parameter] = {}
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            if isinstance(buffer, _Deferred):
                setattr(module, name, buffer.read())
        for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if isinstance(weight, _Deferred):
                blank = nn.Parameter(torch.zeros((), dtype=weight.dtype).expand(weight.shape), weight.requires_grad)
                setattr(module, name, stand_ins.setdefault(weight, blank))
    return {stand_in: _contiguous(weight) for weight, stand_in in stand_ins.items()}


def _contiguous(weight: Any) -> Reader:
    return lambda: weight.read().contiguous()


# Masks, positions and rotary tables, which older releases of transformers saved, and Transformer Engine's notes.
_STORED_BUFFER = re.compile(
    r"(^|\.)(attn|attention)\.(bias|masked_bias|scale_attn|sin|cos)$"
    r"|(^|\.)(inv_freq|original_inv_freq|cos_cached|sin_cached|causal_mask|position_ids|_float_tensor|_extra_state)$"
)
# The keys under which configs count the blocks that predict further tokens. Those are stored after the usual ones.
_PREDICTION_BLOCK_KEYS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")


def is_stored_buffer(name: str) -> bool:
    return bool(_STORED_BUFFER.search(name))


def some_of(names: Collection[str]) -> str:
    """Names one tensor, and counts the rest."""
    return min(names) if len(names) == 1 else f"{min(names)} and {len(names) - 1:,} more"


def unused_names(blank: PreTrainedModel, published_names: Collection[str]) -> list[str]:
    """Those that `blank`, a model with no values, has no place for. Stored buffers are not among them."""
    loaded = destinations(blank, published_names)
    return _without_buffers(blank, [name for name in published_names if name not in loaded])


def check_float_weights(origin: str, blank: PreTrainedModel, tensors: Mapping[str, Any]) -> None:
    """transformers would cast them to floats, with no regard to the scales that they stand for."""
    integers = [
        name
        for name, tensor in tensors.items()
        if isinstance(tensor, LazyTensor) and tensor.like is not None and not tensor.like.is_floating_point()
    ]
    floats = {name for name, weight in blank.named_parameters() if weight.is_floating_point()}
    quantized = [name for name, place in destinations(blank, integers).items() if place in floats]
    if quantized:
        raise UserError(
            f"{origin} is quantized to integers in {some_of(quantized)}. Name the model that it was made from."
        )


def check_tensors_match(
    origin: str, model: PreTrainedModel, blank: PreTrainedModel, report: Mapping[str, Any], has_own_config: bool
) -> None:
    """`report` is transformers' account of loading `model`. It omits the tensors that a family is known not to use."""
    unfilled = sorted({*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])})
    if unfilled:
        raise UserError(
            f"The weights of {origin} do not match its config: {len(unfilled)} tensors, such as {unfilled[0]}, "
            "are missing or have another shape. For random weights, add --from-scratch."
        )
    # transformers unties them in silence, and the head would then belong to no stage and never train.
    untied = dict(model.named_parameters()).keys() - dict(blank.named_parameters()).keys()
    if untied:
        raise UserError(
            f"The config of {origin} ties {min(untied)} to the embeddings, but their values differ. "
            'Set "tie_word_embeddings": false in its config.json.'
        )
    unexpected = sorted(_without_buffers(blank, report["unexpected_keys"]))
    # Without a config of its own, anything that is left over shows that the one in use is another model's.
    if unexpected and not has_own_config:
        raise UserError(f"{origin} holds {len(unexpected)} tensors that its config has no place for: {unexpected[0]}.")
    misplaced = [name for name in unexpected if not _is_of_a_separate_part(blank, name)]
    if misplaced:
        raise UserError(
            f"The weights of {origin} do not match its config, which has no place for {some_of(misplaced)}. "
            "Correct its config.json or, if it is quantized or has an adapter, name the model that it was made from."
        )


def _without_buffers(blank: PreTrainedModel, names: Collection[str]) -> list[str]:
    buffers = {name for name, _ in blank.named_buffers(remove_duplicate=False)}
    return [
        name
        for name in names
        if not is_stored_buffer(name) and name not in buffers and f"{blank.base_model_prefix}.{name}" not in buffers
    ]


def _is_of_a_separate_part(blank: PreTrainedModel, name: str) -> bool:
    """Whether the model's own output cannot depend on this tensor, as with a value head or a vision tower.

    That is not so of a tensor inside a block or a layer that the model has, or of one more of its blocks.
    """
    module: Any = blank
    steps = name.split(".")
    if steps[0] not in dict(blank.named_children()):
        module = blank.base_model  # older checkpoints leave out its prefix
    for step in steps:
        children = dict(module.named_children())
        if step.isdigit():
            return len(children) <= int(step) < len(children) + prediction_blocks(blank)
        if step not in children:
            return bool(children)
        module = children[step]
    return False


def prediction_blocks(blank: PreTrainedModel) -> int:
    text = blank.config.get_text_config()
    return max(getattr(text, key, None) or 0 for key in _PREDICTION_BLOCK_KEYS)
