"""Plans for current models at the sizes that they are published in. Only their configs are needed."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import shoestring

GIB = 2**30
GEMMA_31B = {
    "hidden_size": 5376,
    "intermediate_size": 21504,
    "num_hidden_layers": 60,
    "num_attention_heads": 32,
    "num_key_value_heads": 16,
    "num_global_key_value_heads": 4,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "sliding_window": 1024,
    "final_logit_softcapping": 30.0,
}
GEMMA_TOWER = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "head_dim": 72}
GEMMA_TOWER |= {"num_attention_heads": 16, "num_key_value_heads": 16}
# Each has its changes to the defaults of its config, and its size in billions of parameters.
PUBLISHED = {
    "qwen3_5": ({}, 9.4),
    "gemma4": ({"text_config": GEMMA_31B, "vision_config": GEMMA_TOWER}, 31.3),
    "mistral3": ({"tie_word_embeddings": False}, 24.0),
    "llama4": ({}, 108.6),
    "gpt_oss": ({"num_hidden_layers": 24, "num_local_experts": 32}, 20.9),
}

# These are as wide as Granite 4.0-H Micro, Falcon-H1 34B and Nemotron-H 8B, and have one block of each kind.
HYBRIDS = {
    "granitemoehybrid": {
        "hidden_size": 2048,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "shared_intermediate_size": 8192,
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "mamba_n_heads": 64,
        "mamba_d_head": 64,
        "mamba_d_state": 128,
        "num_hidden_layers": 2,
        "layer_types": ["mamba", "attention"],
    },
    "falcon_h1": {
        "hidden_size": 5120,
        "num_attention_heads": 20,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "intermediate_size": 21504,
        "mamba_d_ssm": 4096,
        "mamba_n_heads": 32,
        "mamba_d_head": 128,
        "mamba_n_groups": 2,
        "mamba_chunk_size": 128,
        "num_hidden_layers": 2,
    },
    "nemotron_h": {"hybrid_override_pattern": "M-*"},
}
# A model that is small enough to run, whose scan has the heads, states and chunks of a published one.
SMALL = {"hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 512}
SMALL |= {"vocab_size": 256}
SCANS = {
    "granitemoehybrid": HYBRIDS["granitemoehybrid"] | SMALL | {"mamba_n_heads": 8, "shared_intermediate_size": 512},
    "nemotron_h": HYBRIDS["nemotron_h"] | SMALL | {"mamba_num_heads": 8, "n_groups": 1, "head_dim": 64},
}


@pytest.mark.parametrize("family", PUBLISHED)
def test_a_published_model_is_planned_block_by_block(tmp_path, family):
    changes, billions = PUBLISHED[family]
    AutoConfig.for_model(family, **changes).save_pretrained(tmp_path)
    estimate = shoestring.plan(tmp_path, gpu_memory="79GiB", host_memory="1024GiB", precision="compact")
    assert estimate.profile.parameters / 1e9 == pytest.approx(billions, rel=0.01)
    assert estimate.plan.layerwise and estimate.fits

    # A weight takes two bytes, and its two moments about one each. All else must fit in the card.
    held_bytes = estimate.memory.gpu_bytes + estimate.memory.host_bytes
    state_bytes = 4 * estimate.profile.parameters
    assert 0.95 * state_bytes < held_bytes < 1.05 * state_bytes + 79 * GIB


@pytest.mark.parametrize("family", HYBRIDS)
def test_a_hybrid_of_its_real_width_is_split_and_fits_a_consumer_card(tmp_path, family):
    AutoConfig.for_model(family, **HYBRIDS[family]).save_pretrained(tmp_path)
    settings = {"seq_len": 2048, "batch_tokens": 2048, "gpu_memory": "23GiB", "host_memory": "64GiB"}
    estimate = shoestring.plan(tmp_path, **settings, precision="compact")
    assert estimate.plan.layerwise and estimate.fits


def saved_bytes(model, tokens):
    """Counts what plain transformers keeps for backward, apart from the weights."""
    storages = {}

    def keep(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda nothing: nothing):
        model(input_ids=torch.ones(1, tokens, dtype=torch.long), use_cache=False)
    weights = {weight.data_ptr() for weight in model.parameters()}
    return sum(storage.nbytes() for address, storage in storages.items() if address not in weights)


@pytest.mark.parametrize("family", SCANS)
def test_a_hybrids_rows_are_charged_what_they_keep(tmp_path, family):
    config = AutoConfig.for_model(family, **SCANS[family])
    config.save_pretrained(tmp_path)
    settings = {"device": "cpu", "precision": "exact", "compute": "fp32", "recompute": "off", "offload": "none"}

    def planned_bytes(rows):
        estimate = shoestring.plan(tmp_path, **settings, seq_len=512, batch_tokens=512 * rows, micro_batch=rows)
        return estimate.memory.host["working memory"]

    one_more_row = planned_bytes(3) - planned_bytes(2)
    # The plan adds the gradients that backward holds beside what was kept, and the allocator's slack.
    assert 1 < one_more_row / saved_bytes(AutoModelForCausalLM.from_config(config), 512) < 1.6
