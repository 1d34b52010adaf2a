"""shoestring preview: exactly what will be learned, without loading any weights."""

import json
import os
from collections.abc import Sequence
from typing import Any

from shoestring.config import Config
from shoestring.data import Corpus, prepare
from shoestring.models.source import find_model, load_tokenizer
from shoestring.terminal import show

Name = str | os.PathLike[str]


def preview(model: Name | None = None, data: Name | Sequence[Name] | None = None, **settings: Any) -> Corpus:
    """The data as `train` would see it. `summary()` describes it, and `examples()` gives every example's tokens."""
    named: dict[str, Any] = {key: value for key, value in (("model", model), ("data", data)) if value is not None}
    config = Config.load(**settings | named)
    source = find_model(config.job.model, config.model)
    return prepare(
        config.job.data, load_tokenizer(source), config.data, seed=config.job.seed, context_tokens=source.context_tokens
    )


def display(corpus: Corpus, as_json: bool) -> None:
    if as_json:
        for place, ids, scored in corpus.examples():
            show(json.dumps({"source": place, "ids": ids.tolist(), "scored": scored.tolist()}))
        return
    show("\n".join(corpus.summary()))
    for place, text in corpus.samples(3, 200):
        show(f"\n{place}\n{text}")
    for place, text in corpus.samples(1, 200, "eval"):
        show(f"\n{place}, held out\n{text}")
    for place, text in corpus.samples(1, 200, "test"):
        show(f"\n{place}, kept for the final test\n{text}")
