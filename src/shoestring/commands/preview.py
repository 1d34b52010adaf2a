"""shoestring preview: exactly what will be learned, without loading any weights."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from shoestring.config import Config
from shoestring.data.corpus import Corpus, prepare
from shoestring.generation import IncrementalDetokenizer
from shoestring.modeling.resolve import find_model, load_tokenizer
from shoestring.models.chunked import ChunkedConfig
from shoestring.terminal import note, show

Name = str | os.PathLike[str]
_SHOWN_EXAMPLES, _SHOWN_TOKENS = 3, 200


@dataclass(frozen=True)
class ChunkedCorpus(Corpus):
    chunk_tokens: int

    def in_chunks(self, ids: Sequence[int]) -> str:
        """On one line. A character whose tokens straddle a boundary is shown after it."""
        text, spelling = "", IncrementalDetokenizer(self.template.tokenizer)
        for position, token in enumerate(ids[:_SHOWN_TOKENS]):
            piece, spelling = spelling.add(token)
            text += "│" * (position > 0 and position % self.chunk_tokens == 0) + piece
        return text.replace("\n", "\\n") + "…" * (len(ids) > _SHOWN_TOKENS)


def preview(model: Name | None = None, data: Name | Sequence[Name] | None = None, **settings: Any) -> Corpus:
    """The data as `train` would see it. `summary()` describes it, and `examples()` gives every example's tokens."""
    named: dict[str, Any] = {key: value for key, value in (("model", model), ("data", data)) if value is not None}
    config = Config.load(**settings | named)
    source = find_model(config.job.model, config.model)
    corpus = prepare(
        config.job.data, load_tokenizer(source), config.data, seed=config.job.seed, context_tokens=source.context_tokens
    )
    if isinstance(source.config, ChunkedConfig):
        return ChunkedCorpus(**vars(corpus), chunk_tokens=source.config.chunk_tokens)
    return corpus


def display(corpus: Corpus, as_json: bool) -> None:
    if as_json:
        note("\n".join(corpus.sources_summary(with_splits=True)))
        for place, ids, scored in corpus.examples():
            line = {"source": place, "ids": ids.tolist(), "scored": scored.tolist()}
            if isinstance(corpus, ChunkedCorpus):
                line["chunk_starts"] = list(range(0, len(ids), corpus.chunk_tokens))
            show(json.dumps(line))
        return
    show("\n".join(corpus.summary()))
    for place, text in corpus.samples(_SHOWN_EXAMPLES, _SHOWN_TOKENS):
        show(f"\n{place}\n{text}")
    for place, text in corpus.samples(1, _SHOWN_TOKENS, "eval"):
        show(f"\n{place}, held out\n{text}")
    for place, text in corpus.samples(1, _SHOWN_TOKENS, "test"):
        show(f"\n{place}, kept for the final test\n{text}")
    if isinstance(corpus, ChunkedCorpus):
        for place, ids, _ in islice(corpus.examples(), _SHOWN_EXAMPLES):
            show(f"\n{place}, in the guide's chunks of {corpus.chunk_tokens} tokens\n{corpus.in_chunks(ids.tolist())}")
