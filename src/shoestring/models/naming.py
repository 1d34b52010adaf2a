"""From the weights that a model computes with to the tensors that its family's checkpoints hold."""

import copy
from collections.abc import Mapping

import torch
from torch import Tensor
from transformers import PreTrainedModel

from shoestring.internals import revert_weight_names


def blank_like(model: PreTrainedModel) -> PreTrainedModel:
    """With no values and, unlike a loaded model, no memory of the names that its files had."""
    with torch.device("meta"):
        return type(model)(copy.deepcopy(model.config))


def as_published(blank: PreTrainedModel, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """GPT-NeoX's head has another name there, and a mixture has a tensor for each expert."""
    return revert_weight_names(blank, dict(tensors))
