"""Sources to records, to tokens and masks, to a cache, to the batch of any step."""

from shoestring.data.chat_template import encode_chat
from shoestring.data.corpus import Corpus, evaluation_rows, prepare, prepare_evaluation
from shoestring.data.dataset import IGNORE_INDEX, Batch, BatchSampler, PackedDataset
from shoestring.data.resolve import absolute
from shoestring.data.text import encode_text

__all__ = [
    "IGNORE_INDEX",
    "Batch",
    "BatchSampler",
    "Corpus",
    "PackedDataset",
    "absolute",
    "encode_chat",
    "encode_text",
    "evaluation_rows",
    "prepare",
    "prepare_evaluation",
]
