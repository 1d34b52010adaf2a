"""Sources to records, to tokens and masks, to a cache, to the batch of any step."""

from shoestring.data.batch import IGNORE_INDEX, Batch
from shoestring.data.chat import encode_chat
from shoestring.data.corpus import Corpus, evaluation_rows, prepare, prepare_evaluation
from shoestring.data.finding import absolute
from shoestring.data.rows import BatchSampler, PackedDataset
from shoestring.data.tokens import encode_text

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
