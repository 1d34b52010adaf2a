"""Opening a model's tokenizer."""

from transformers import AutoTokenizer, PreTrainedTokenizerBase


def open_tokenizer(origin: str, revision: str | None, trust_remote_code: bool) -> PreTrainedTokenizerBase:
    return AutoTokenizer.from_pretrained(origin, revision=revision, trust_remote_code=trust_remote_code)
