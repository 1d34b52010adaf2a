"""Checkpoints whose weights are published in a quantized format."""

from transformers import PreTrainedConfig

from shoestring.errors import UserError


def check_quantization(config: PreTrainedConfig, origin: str, commit: str | None) -> None:
    if getattr(config, "quantization_config", None):
        raise UserError(f"{origin} is quantized. Tuning every parameter needs the original model: name that one.")
