"""A narrow copy of a config: the same layers wired the same way, small enough to run in a moment."""

import copy
import re
from collections.abc import Iterator

from transformers import PreTrainedConfig

VOCABULARY = 128
FIRST_PLAIN_TOKEN = 2  # special tokens move below this

_HEAD_COUNT = re.compile(r"heads?$|n_groups$")
_HEAD_WIDTH = re.compile(r"head_dim|head_size|rotary_dim|kv_channels|d_head")
_FEED_FORWARD = re.compile(r"intermediate|n_inner|ffn|d_ff|dff|ff_dim|mlp_dim")
_WIDTH = re.compile(r"hidden_size|n_embd|d_model|embed_(proj_)?dim|embedding_size|lora_rank|lru_width|d_ssm")


def shrunken(config: PreTrainedConfig) -> Iterator[PreTrainedConfig]:
    """Candidates, narrowest first. Configs tie their sizes together in many ways, so the first may not build."""
    for heads, head_width in ((2, 16), (2, None), (None, None)):
        narrow = copy.deepcopy(config)
        _shrink(narrow, heads, head_width)
        yield narrow


def _shrink(config: PreTrainedConfig, heads: int | None, head_width: int | None) -> None:
    old_heads = getattr(config, "num_attention_heads", None)
    old_width = getattr(config, "hidden_size", None) or 1
    if not isinstance(old_heads, int):
        old_heads = max(1, old_width // 64)
    head_share = min(1, heads / old_heads) if heads else 1
    width_share = min(1, head_width * old_heads / old_width) if head_width else 1
    share = head_share * width_share
    for name, value in list(vars(config).items()):
        if isinstance(value, PreTrainedConfig):
            _shrink(value, heads, head_width)
        elif "vocab_size" in name:
            setattr(config, name, _scaled(value, 0, VOCABULARY))
        elif re.search("token_(id|index)$", name):
            setattr(config, name, _scaled(value, 0, FIRST_PLAIN_TOKEN - 1))
        elif _HEAD_COUNT.search(name):
            setattr(config, name, _scaled(value, head_share, 1))
        elif _HEAD_WIDTH.search(name):
            setattr(config, name, _scaled(value, width_share, 2))
        elif _FEED_FORWARD.search(name):
            setattr(config, name, _scaled(value, share if heads else 0, 8))
        elif _WIDTH.search(name):
            setattr(config, name, _scaled(value, share, 2))


def _scaled(value: object, share: float, multiple: int) -> object:
    if isinstance(value, list):
        return [_scaled(item, share, multiple) for item in value]
    if type(value) is not int or value <= 0:
        return value
    return max(1, round(value * share / multiple)) * multiple
