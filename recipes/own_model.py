"""The least that a new architecture needs, shown on a stack of gated convolutions. Import it, then train:

ConvConfig(vocab_size=50257).save_pretrained("conv")
shoestring.train("conv", "corpus/", out="runs/conv", from_scratch=True, tokenizer="openai-community/gpt2")
"""

import torch.nn.functional as F
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

REACH_TOKENS = 4


class ConvConfig(PreTrainedConfig):
    model_type = "gated_conv"

    vocab_size: int = 256
    hidden_size: int = 128
    num_hidden_layers: int = 4


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.mix = nn.LayerNorm(width), nn.Conv1d(width, 2 * width, REACH_TOKENS)

    def forward(self, hidden):
        earlier = F.pad(self.norm(hidden).mT, (REACH_TOKENS - 1, 0))
        return hidden + F.glu(self.mix(earlier).mT)


class ConvForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = ConvConfig

    def __init__(self, config):
        super().__init__(config)
        width = config.hidden_size
        self.embed_tokens = nn.Embedding(config.vocab_size, width)
        self.layers = nn.ModuleList(Block(width) for _ in range(config.num_hidden_layers))
        self.norm, self.lm_head = nn.LayerNorm(width), nn.Linear(width, config.vocab_size, bias=False)
        self.post_init()

    def forward(self, input_ids, **_options):
        hidden = self.embed_tokens(input_ids)
        for block in self.layers:
            hidden = block(hidden)
        return CausalLMOutputWithPast(logits=self.lm_head(self.norm(hidden)))

    def prepare_inputs_for_generation(self, input_ids, attention_mask=None, **_options):
        return {"input_ids": input_ids}  # it keeps no cache, so it reads the whole text for each new token


AutoConfig.register(ConvConfig.model_type, ConvConfig)
AutoModelForCausalLM.register(ConvConfig, ConvForCausalLM)
