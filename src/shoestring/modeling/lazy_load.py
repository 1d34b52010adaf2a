"""Loads a checkpoint's tensors lazily, and matches them to a model so that none is ignored in silence.

transformers renames, casts, stacks and splits a checkpoint's tensors as it loads them. For the blocks' weights it is
given tensors that only record what is done to them. Each weight then knows how it is made from the files, and is read
when the engine has a place for it, so the whole model is never in RAM.

Every tensor must be loaded, or be a stored buffer that the model computes for itself, or belong to a separate part that
the model runs without. Any other shows that the config describes another model, and the checkpoint is refused.
"""

import copy
import pickle
import re
import zipfile
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any, Self

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from shoestring.compat import name_attention, renamer, revert_weight_names, tensor_without_values
from shoestring.errors import UserError

Reader = Callable[[], Tensor]
LazyWeights = dict[str, Reader]  # The way to read each parameter that is still on the disk, by its name.

# Masks, positions and rotary tables, which older releases of transformers saved, and Transformer Engine's notes.
_STORED_BUFFER = re.compile(
    r"(^|\.)(attn|attention)\.(bias|masked_bias|scale_attn|sin|cos)$"
    r"|(^|\.)(inv_freq|original_inv_freq|cos_cached|sin_cached|causal_mask|position_ids|_float_tensor|_extra_state)$"
)
# The keys under which configs count the blocks that predict further tokens. Those are stored after the usual ones.
_PREDICTION_BLOCK_KEYS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")


@dataclass(frozen=True)
class LazyTensor:
    """A tensor in a file. transformers reads one by indexing it."""

    read: Reader
    like: Tensor | None = None  # A meta tensor of its shape and type, where the file's header tells them.

    def __getitem__(self, index: Any) -> Tensor:
        return self.read()[index]


def load_torch_file(file: Path | IO[bytes], name: object, device: str = "cpu", mmap: bool = False) -> Any:
    """Loads a file that `torch.save` wrote, without running any code in it. `name` is for messages."""
    try:
        return torch.load(file, map_location=device, weights_only=True, mmap=mmap and zipfile.is_zipfile(file))
    except pickle.UnpicklingError as error:
        raise UserError(f"{name} holds more than tensors, and loading it would run code; or it is damaged.") from error
    except Exception as error:  # Bytes that are no pickle can fail in any way.
        raise UserError(f"{name} is damaged: {str(error).partition('. ')[0] or 'it is cut short'}.") from error


def meta_copy(model: PreTrainedModel) -> PreTrainedModel:
    """Returns a copy with no values and, unlike a loaded model, no memory of the names that its files had."""
    config = copy.deepcopy(model.config)
    name_attention(config, "eager")  # Some vision towers cannot be built under the attention that the run has chosen.
    with torch.device("meta"):
        return type(model)(config)


def to_checkpoint_keys(meta: PreTrainedModel, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns the tensors as the family publishes them. A mixture, for one, then has a tensor for each expert."""
    return revert_weight_names(meta, dict(tensors))


def destinations(meta: PreTrainedModel, published_names: Iterable[str]) -> dict[str, str]:
    """Maps each published tensor that transformers would load to the weight or buffer that it goes into."""
    rename = renamer(meta)
    places = meta.state_dict()
    found = {}
    for name in published_names:
        renamed = rename(name)
        if renamed in places:
            found[name] = renamed
        elif name in places:
            found[name] = name
    return found


def is_in_a_block(name: str) -> bool:
    return bool(re.search(r"\.\d+\.", f".{name}"))


def deferred(tensors: Mapping[str, Any], meta: PreTrainedModel) -> dict[str, Any]:
    """Returns the same tensors, with the blocks' weights replaced by ones that are not read while the model loads."""
    buffers = {name for name, _ in meta.named_buffers(remove_duplicate=False)}
    result = dict(tensors)
    for name, place in destinations(meta, tensors).items():
        tensor = tensors[name]
        has_header = isinstance(tensor, LazyTensor) and tensor.like is not None
        if has_header and is_in_a_block(place) and place not in buffers:
            result[name] = _Deferred(tensor.like, tensor.read)
    return result


def take_readers(model: nn.Module) -> dict[nn.Parameter, Reader]:
    """Turns each deferred weight into a placeholder that takes no memory, and returns the way to read its values.

    Deferred buffers are read now.
    """
    placeholders: dict[_Deferred, nn.Parameter] = {}
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            if isinstance(buffer, _Deferred):
                setattr(module, name, buffer.read())
        for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if not isinstance(weight, _Deferred):
                continue
            if weight not in placeholders:  # Tied weights share one.
                one_value_repeated = torch.zeros((), dtype=weight.dtype).expand(weight.shape)
                placeholders[weight] = nn.Parameter(one_value_repeated, weight.requires_grad)
            setattr(module, name, placeholders[weight])
    return {placeholder: partial(_read_contiguous, weight) for weight, placeholder in placeholders.items()}


def is_stored_buffer(name: str) -> bool:
    return bool(_STORED_BUFFER.search(name))


def some_of(names: Collection[str]) -> str:
    """Names one tensor, and counts the rest."""
    return min(names) if len(names) == 1 else f"{min(names)} and {len(names) - 1:,} more"


def unused_names(meta: PreTrainedModel, published_names: Collection[str]) -> list[str]:
    """Returns the tensors that `meta`, a model with no values, has no place for. Stored buffers are left out."""
    loaded = destinations(meta, published_names)
    return _without_buffers(meta, [name for name in published_names if name not in loaded])


def check_float_weights(origin: str, meta: PreTrainedModel, tensors: Mapping[str, Any]) -> None:
    """Refuses integer weights, which transformers would cast to floats with no regard to their scales."""
    integers = [
        name
        for name, tensor in tensors.items()
        if isinstance(tensor, LazyTensor) and tensor.like is not None and not tensor.like.is_floating_point()
    ]
    floats = {name for name, weight in meta.named_parameters() if weight.is_floating_point()}
    quantized = [name for name, place in destinations(meta, integers).items() if place in floats]
    if quantized:
        raise UserError(
            f"{origin} is quantized to integers in {some_of(quantized)}. Name the model that it was made from."
        )


def check_tensors_match(
    origin: str, model: PreTrainedModel, meta: PreTrainedModel, report: Mapping[str, Any], has_own_config: bool
) -> None:
    """Refuses a checkpoint that leaves a weight unfilled, or holds a tensor that the model should have used.

    `report` is transformers' account of loading `model`. It omits the tensors that a family is known not to use.
    """
    unfilled = sorted({*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])})
    if unfilled:
        raise UserError(
            f"The weights of {origin} do not match its config: {len(unfilled)} tensors, such as {unfilled[0]}, "
            "are missing or have another shape. For random weights, add --from-scratch."
        )
    # transformers unties them in silence, and the head would then belong to no layer and never train.
    untied = dict(model.named_parameters()).keys() - dict(meta.named_parameters()).keys()
    if untied:
        raise UserError(
            f"The config of {origin} ties {min(untied)} to the embeddings, but their values differ. "
            'Set "tie_word_embeddings": false in its config.json.'
        )
    unexpected = sorted(_without_buffers(meta, report["unexpected_keys"]))
    # Without a config of its own, anything that is left over shows that the one in use is another model's.
    if unexpected and not has_own_config:
        raise UserError(f"{origin} holds {len(unexpected)} tensors that its config has no place for: {unexpected[0]}.")
    misplaced = [name for name in unexpected if not _is_of_a_separate_part(meta, name)]
    if misplaced:
        raise UserError(
            f"The weights of {origin} do not match its config, which has no place for {some_of(misplaced)}. "
            "Correct its config.json or, if it is quantized or has an adapter, name the model that it was made from."
        )


def prediction_blocks(meta: PreTrainedModel) -> int:
    """Counts the multi-token prediction blocks that the config declares."""
    text = meta.config.get_text_config()
    return max(getattr(text, key, None) or 0 for key in _PREDICTION_BLOCK_KEYS)


class _Deferred(Tensor):
    """A tensor that has a shape but no values, and knows how to read them.

    An operation on it gives another such tensor. One that needs its values or would change them raises RuntimeError.
    """

    read: Reader

    def __new__(cls, like: Tensor, read: Reader) -> Self:
        made = tensor_without_values(cls, like)
        made.read = read
        return made

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        def call_with(convert: Callable[[Tensor], Tensor], **overrides: Any) -> Any:
            options = {name: overrides.get(name, _map_tensors(convert, item)) for name, item in (kwargs or {}).items()}
            return func(*_map_tensors(convert, args), **options)

        def compute() -> Any:
            return call_with(lambda tensor: tensor.read() if isinstance(tensor, cls) else tensor)

        def compute_part(index: int) -> Tensor:
            return compute()[index]

        def on_meta(tensor: Tensor) -> Tensor:
            return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

        operation = func.__name__.partition(".")[0]
        if operation.endswith("_"):
            raise RuntimeError(f"{func} works in place.")
        # Some families prepare starting values in a tensor of the same shape, even for a weight that was loaded.
        if operation.endswith("_like"):
            return call_with(lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype))
        like = call_with(on_meta, device="meta")
        if isinstance(like, Tensor):
            return cls(like, compute)
        return [cls(part, partial(compute_part, index)) for index, part in enumerate(like)]


def _map_tensors(convert: Callable[[Tensor], Tensor], item: Any) -> Any:
    if isinstance(item, list | tuple):
        return [_map_tensors(convert, inner) for inner in item]
    return convert(item) if isinstance(item, Tensor) else item


def _read_contiguous(weight: _Deferred) -> Tensor:
    return weight.read().contiguous()


def _without_buffers(meta: PreTrainedModel, names: Collection[str]) -> list[str]:
    buffers = {name for name, _ in meta.named_buffers(remove_duplicate=False)}
    return [
        name
        for name in names
        if not is_stored_buffer(name) and name not in buffers and f"{meta.base_model_prefix}.{name}" not in buffers
    ]


def _is_of_a_separate_part(meta: PreTrainedModel, name: str) -> bool:
    """Whether the model's own output cannot depend on this tensor, as with a value head or a vision tower.

    That is not so of a tensor inside a block or a layer that the model has, or of one more of its blocks.
    """
    module: Any = meta
    steps = name.split(".")
    if steps[0] not in dict(meta.named_children()):
        module = meta.base_model  # Older checkpoints leave out its prefix.
    for step in steps:
        children = dict(module.named_children())
        if step.isdigit():
            return len(children) <= int(step) < len(children) + prediction_blocks(meta)
        if step not in children:
            return bool(children)
        module = children[step]
    return False
