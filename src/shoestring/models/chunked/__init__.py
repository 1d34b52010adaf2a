"""The chunked model. Importing this lets transformers' Auto classes load its folders."""

from transformers import AutoConfig, AutoModelForCausalLM

from shoestring.models.chunked.model import ChunkedConfig, ChunkedForCausalLM

AutoConfig.register(ChunkedConfig.model_type, ChunkedConfig)
AutoModelForCausalLM.register(ChunkedConfig, ChunkedForCausalLM)
