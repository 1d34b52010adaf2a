"""Tiny random models and a tokenizer built on the spot, so that no test downloads anything."""

import copy

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

SPECIAL = ["<eos>", "<|im_start|>", "<|im_end|>"]
VOCABULARY = 256 + len(SPECIAL)
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

_LLAMA = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
_NO_GROUPS = {key: value for key, value in _LLAMA.items() if key != "num_key_value_heads"}
_GPT = {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 256, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
_WINDOW = {"head_dim": 8, "sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
_ROUTED = {"num_experts_per_tok": 2, "router_aux_loss_coef": 0.1, "output_router_logits": True}
FAMILIES = {
    "gpt2": _GPT,
    "gptj": _GPT | {"rotary_dim": 4},
    "gpt_neo": {
        "hidden_size": 32,
        "num_layers": 2,
        "num_heads": 4,
        "attention_types": [[["global", "local"], 1]],
        "window_size": 8,
    },
    "gpt_neox": _NO_GROUPS,
    "opt": {
        "hidden_size": 32,
        "ffn_dim": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "word_embed_proj_dim": 16,
        "dropout": 0.0,
    },
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
    "falcon": {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4},
    "llama": _LLAMA,
    "mistral": _LLAMA | {"sliding_window": 8},
    "qwen2": _LLAMA | {"tie_word_embeddings": True},
    "qwen3": _LLAMA | {"head_dim": 16},
    "phi": _LLAMA,
    "phi3": _LLAMA,
    "gemma2": _LLAMA | _WINDOW | {"attn_logit_softcapping": 0.01, "query_pre_attn_scalar": 8},
    "gemma3_text": _LLAMA | _WINDOW,
    "olmo2": _LLAMA,
    "granite": _LLAMA | {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "logits_scaling": 2.0},
    "cohere": _LLAMA,
    "mixtral": _LLAMA | _ROUTED | {"num_local_experts": 4},
    "qwen3_moe": _LLAMA | _ROUTED | {"num_experts": 4, "moe_intermediate_size": 16, "head_dim": 8},
    # Its blocks share keys, values and a second embedding, so it cannot be split.
    "gemma3n_text": _LLAMA
    | _WINDOW
    | {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "activation_sparsity_pattern": [0.0] * 4,
        "hidden_size_per_layer_input": 8,
        "vocab_size_per_layer_input": VOCABULARY,
        "laurel_rank": 4,
        # With the usual 0.02 its gradients move by 1e-5 when the oracle merely sums its examples in another order.
        "initializer_range": 0.1,
    },
    "gpt_oss": _LLAMA | _WINDOW | {"num_local_experts": 4, "num_experts_per_tok": 2},
    # These four are published with a vision tower, and the sizes here are their text model's.
    "mistral3": _LLAMA | {"model_type": "mistral", "head_dim": 8},
    "qwen3_5": _LLAMA
    | {
        "head_dim": 32,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
    },
    # As in the dense models, the global layers have wider heads and fewer keys, which also serve as values.
    "gemma4": _LLAMA
    | _WINDOW
    | {
        "global_head_dim": 16,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "hidden_size_per_layer_input": 0,
        "final_logit_softcapping": 30.0,
        "pad_token_id": 0,
    },
    "llama4": _LLAMA | {"head_dim": 8, "intermediate_size_mlp": 64, "num_local_experts": 4, "no_rope_layers": [1, 0]},
}
_VISION = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_IMAGES = {"image_size": 16, "patch_size": 4}
_QWEN_VISION = {"hidden_size": 16, "intermediate_size": 32, "depth": 1, "num_heads": 2, "patch_size": 4}
TOWERS = {
    "mistral3": _VISION | _IMAGES | {"model_type": "pixtral", "head_dim": 8},
    "qwen3_5": _QWEN_VISION | {"out_hidden_size": 32, "num_position_embeddings": 16},
    "gemma4": _VISION | {"num_key_value_heads": 2, "head_dim": 8, "patch_size": 4, "position_embedding_size": 16},
    "llama4": _VISION | _IMAGES | {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16},
    "qwen3_vl": _QWEN_VISION | {"out_hidden_size": 32, "num_position_embeddings": 16, "deepstack_visual_indexes": [0]},
    "qwen2_5_vl": _QWEN_VISION | {"out_hidden_size": 32, "fullatt_block_indexes": [0]},
}
# These are too like the ones above to join every test.
_THREE_AXES = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
_RELATIVES = {"qwen3_vl": _LLAMA | _THREE_AXES | {"head_dim": 8}, "qwen2_5_vl": _LLAMA | _THREE_AXES}


def tiny_tokenizer(chat_template=CHATML):
    """One token a byte, after the three special ones."""
    pieces = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(SPECIAL)
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token=SPECIAL[0], chat_template=chat_template)


def tiny_config(family="llama", **changes):
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": None, "eos_token_id": 0, "pad_token_id": None}
    sizes = copy.deepcopy(tokens | (FAMILIES | _RELATIVES)[family] | changes)
    if family in TOWERS:
        return AutoConfig.for_model(family, text_config=sizes, vision_config=dict(TOWERS[family]))
    return AutoConfig.for_model(family, **sizes)


def save_tiny_model(folder, family="llama", edit=None, chat_template=CHATML, **changes):
    """Write a random model and the byte tokenizer to `folder`. `edit` may alter the model first."""
    torch.manual_seed(0)
    auto_class = AutoModelForImageTextToText if family in TOWERS else AutoModelForCausalLM
    model = auto_class.from_config(tiny_config(family, **changes))
    if edit:
        with torch.no_grad():
            edit(model)
    model.save_pretrained(folder)
    tiny_tokenizer(chat_template).save_pretrained(folder)
    return folder
