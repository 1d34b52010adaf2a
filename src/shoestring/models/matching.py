"""Matching a checkpoint's tensors to a model, so that none is ignored in silence.

A tensor is loaded, or is a stored buffer that the model computes for itself, or belongs to a separate part that the
model runs without. Any other shows that the config describes another model, and the checkpoint is refused.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any

from transformers import PreTrainedModel

from shoestring.errors import UserError
from shoestring.models.deferring import LazyTensor
from shoestring.models.naming import destinations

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
            return len(children) <= int(step) < len(children) + _prediction_blocks(blank)
        if step not in children:
            return bool(children)
        module = children[step]
    return False


def _prediction_blocks(blank: PreTrainedModel) -> int:
    text = blank.config.get_text_config()
    return max(getattr(text, key, None) or 0 for key in _PREDICTION_BLOCK_KEYS)
