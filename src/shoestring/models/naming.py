"""From the weights that a model computes with to the tensors that its family's checkpoints hold."""

import copy
from collections.abc import Mapping

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion


def blank_like(model: PreTrainedModel) -> PreTrainedModel:
    """With no values and, unlike a loaded model, no memory of the names that its files had."""
    with torch.device("meta"):
        return type(model)(copy.deepcopy(model.config))


def as_published(blank: PreTrainedModel, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """GPT-NeoX's head has another name there, and a mixture has a tensor for each expert."""
    # The public way is `save_pretrained`, which needs the whole model at once.
    return revert_weight_conversion(blank, dict(tensors))
