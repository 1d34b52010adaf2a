"""H3 (Fu et al., ICLR 2023). Importing this lets transformers' Auto classes load an H3 folder."""

from transformers import AutoConfig, AutoModelForCausalLM

from shoestring.models.h3.model import H3Config, H3ForCausalLM

AutoConfig.register(H3Config.model_type, H3Config)
AutoModelForCausalLM.register(H3Config, H3ForCausalLM)

__all__ = ["H3Config", "H3ForCausalLM"]
