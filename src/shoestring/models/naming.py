"""Between the weights that a model computes with and the tensors that its family's checkpoints hold."""

import copy
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor
from transformers import PreTrainedModel

from shoestring.internals import renamer, revert_weight_names


def meta_copy(model: PreTrainedModel) -> PreTrainedModel:
    """With no values and, unlike a loaded model, no memory of the names that its files had."""
    with torch.device("meta"):
        return type(model)(copy.deepcopy(model.config))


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
