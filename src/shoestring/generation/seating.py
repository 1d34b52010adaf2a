"""Where a model runs while it writes, and in which type."""

from dataclasses import dataclass

import torch
from transformers import PreTrainedModel

from shoestring.config import Config
from shoestring.errors import UserError
from shoestring.models.build import meta_model
from shoestring.models.deferring import LazyWeights
from shoestring.models.load import load_model, streams
from shoestring.models.source import ModelSource
from shoestring.planning.hardware import detect
from shoestring.planning.plan import DTYPES
from shoestring.terminal import note, progress_bar, size

_GPU_HEADROOM = 1.15  # over the weights, for the cache and the activations


@dataclass(frozen=True)
class InferencePlacement:
    device: str
    dtype: torch.dtype
    share: float  # of the device's budget

    def fits_beside(self, other: "InferencePlacement") -> bool:
        return self.device != other.device or self.share + other.share < 1


def choose_placement(source: ModelSource, config: Config) -> InferencePlacement:
    """Unless asked, no weight is rounded. Half precision is widened where a CPU would only emulate it."""
    if config.numbers.compute == "fp8":
        raise UserError("--compute fp8 is for training. Use bf16 here.")
    asked = DTYPES.get(config.numbers.compute)
    dtype = asked or source.config.dtype or torch.float32
    hardware, parameters = detect(config.placement), meta_model(source.config).num_parameters()
    weight_bytes, ram_bytes = parameters * dtype.itemsize, hardware.host_budget_bytes
    gpu_share = weight_bytes * _GPU_HEADROOM / max(1, hardware.gpu_budget_bytes)
    if gpu_share < 1 and (streams(source) or weight_bytes <= ram_bytes):
        return InferencePlacement("cuda", dtype, gpu_share)
    can_halve = dtype == torch.float32
    if weight_bytes > ram_bytes:
        remedy = " --compute bf16 would halve that." * can_halve
        raise UserError(f"{source.name} needs {size(weight_bytes)} of RAM, and {size(ram_bytes)} is free.{remedy}")
    if hardware.device == "cuda":
        remedy = " With --compute bf16 it would fit." * (can_halve and gpu_share < 2)
        note(f"{source.name} is too large for the GPU, so it runs on the CPU.{remedy}")
        hardware = detect(config.placement.model_copy(update={"device": "cpu"}))
    is_native = dtype == torch.bfloat16 and hardware.has_bf16
    if not (asked or is_native) and parameters * torch.float32.itemsize < ram_bytes / 2:
        dtype = torch.float32
    return InferencePlacement("cpu", dtype, parameters * dtype.itemsize / ram_bytes)


def load_for_inference(source: ModelSource, seat: InferencePlacement, vocabulary: int, seed: int) -> PreTrainedModel:
    """The blocks go to the device a tensor at a time, so a model for the GPU need not fit in RAM."""
    lazy_weights: LazyWeights = {}
    model = load_model(source, seat.dtype, vocabulary, seed, lazy_weights)
    with progress_bar("Loading", len(lazy_weights)) as advance:
        for name, read in lazy_weights.items():
            model.get_parameter(name).data = read().to(seat.device)
            advance(1)
    return model.to(seat.device).eval()
