"""The published chat templates that the trl package ships, each with a byte tokenizer that has its special tokens."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

_TRL = find_spec("trl")  # Finding the package does not import it.
FOLDER = Path(_TRL.origin).parent / "chat_templates" if _TRL else None
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja")) if FOLDER else []

_SPECIAL = re.compile(
    r"<\|[\w\"]+\|?>|<\w+\|>|<｜[\w▁]+｜>|<(?:start|end)_of_\w+>|\[/?(?:INST|TOOL_[A-Z]+|ARGS|THINK)\]|</assistant>|</s>"
)
_ORDINARY = ["<think>", "</think>", "<tool_call>", "</tool_call>"]


def published_tokenizer(name):
    """One token a byte, and one for two newlines, so that a reply can merge with the end of its prompt."""
    if not FOLDER:
        pytest.skip("trl is not installed")
    source = (FOLDER / f"{name}.jinja").read_text("utf-8")
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ"]
    core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, [("Ċ", "Ċ")]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<eos>", "<bos>", *sorted(set(_SPECIAL.findall(source)))])
    core.add_tokens([AddedToken(token, normalized=False) for token in _ORDINARY])
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>", bos_token="<bos>", chat_template=source)
