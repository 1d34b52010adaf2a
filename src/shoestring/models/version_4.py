"""Making what transformers 5 saved readable by version 4, and by the converters that read its keys.

This is for the results of shoestring 0.2.1 and before, which do not hold their base model's own files.
"""

from typing import Any

from transformers import PreTrainedTokenizerBase

# Other families with rotary parameters for each kind of layer are unknown to version 4, and version 5 would take the
# old keys for those of every layer.
_GEMMA_3 = ("gemma3_text", "gemma3n_text")
_BY_KIND_OF_LAYER = (*_GEMMA_3, "olmo3")


def add_config_keys(config: dict[str, Any]) -> None:
    """`config` is that of a whole model, or of one of its parts."""
    family = config.get("model_type", "")
    if "num_local_experts" in config and family.startswith("qwen"):
        config["num_experts"] = config["num_local_experts"]

    rope = dict(config.get("rope_parameters") or {})
    if family in _GEMMA_3 and rope.get("sliding_attention"):
        config["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
    if family in _BY_KIND_OF_LAYER:
        rope = dict(rope.get("full_attention") or rope)
    if "rope_theta" not in rope:
        return
    is_neox = family.startswith("gpt_neox")
    config["rotary_emb_base" if is_neox else "rope_theta"] = rope.pop("rope_theta")
    if "partial_rotary_factor" in rope:
        config["rotary_pct" if is_neox else "partial_rotary_factor"] = rope.pop("partial_rotary_factor")
    if family == "phi3" and "long_factor" in rope:  # version 4 refuses any further key
        config["rope_scaling"] = {"type": "longrope"} | {key: rope[key] for key in ("short_factor", "long_factor")}
    elif rope and rope != {"rope_type": "default"}:
        config["rope_scaling"] = rope


def add_tokenizer_keys(settings: dict[str, Any], tokenizer: PreTrainedTokenizerBase) -> None:
    """`settings` are those of tokenizer_config.json."""
    # Version 5 saves a list under a key where version 4 expects tokens by name, and fails on anything else.
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    if named := settings.pop("model_specific_special_tokens", None):
        settings["extra_special_tokens"] = named
    # Version 4 rebuilds the start of a text from this setting, whose default depends on the class.
    with_special = tokenizer("a")["input_ids"]
    without_special = tokenizer("a", add_special_tokens=False)["input_ids"]
    settings.setdefault("add_bos_token", with_special[:1] != without_special[:1])
