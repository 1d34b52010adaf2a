"""A few held-out examples, with the model's likeliest token beside each token of the reference."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice, pairwise
from typing import Any, Literal

import numpy as np

from shoestring.config.outputs import ReportConfig
from shoestring.data import IGNORE_INDEX, Batch, PackedDataset
from shoestring.engine.engine import Engine
from shoestring.generation.spelling import IncrementalDetokenizer
from shoestring.report.heat_maps import HeatMap, attention_maps

_MOST_SOURCES, _EXAMPLES_A_SOURCE = 4, 4
_COMPUTED_TOKENS = 512  # for each source, but never less than a row
_CONTEXT_TOKENS, _SHOWN_TOKENS = 48, 120  # before the first scored token, and from it on


@dataclass(frozen=True)
class Piece:
    """A token, or the few that spell one character."""

    text: str
    guess: str
    verdict: Literal["context", "right", "wrong"]


@dataclass(frozen=True)
class Prediction:
    source: str
    pieces: list[Piece]
    attention: Sequence[HeatMap] = ()


def predict(
    engine: Engine, tokenizer: Any, rows_by_source: Mapping[str, PackedDataset], reporting: ReportConfig | None = None
) -> list[Prediction]:
    predictions = []
    for source, rows in islice(rows_by_source.items(), _MOST_SOURCES):
        batch = rows.batch(0, min(len(rows), _EXAMPLES_A_SOURCE, max(1, _COMPUTED_TOKENS // rows.seq_len)))
        guesses = np.full_like(batch.targets, IGNORE_INDEX)
        guesses[batch.targets != IGNORE_INDEX] = engine.eval_step(batch)[1]
        for ids, guessed in islice(_examples(batch, guesses), _EXAMPLES_A_SOURCE):
            predictions.append(Prediction(source, _pieces(tokenizer, ids, guessed)))
    if predictions and reporting:
        predictions[0] = replace(predictions[0], attention=attention_maps(engine, tokenizer, rows_by_source, reporting))
    return predictions


def _examples(batch: Batch, guesses: np.ndarray) -> Iterator[tuple[list[int], list[int]]]:
    """Each example's tokens, and the guess that was made for each."""
    for ids, positions, length, guessed in zip(batch.ids, batch.positions, batch.lengths, guesses, strict=True):
        for start, stop in pairwise([*np.flatnonzero(positions[:length] == 0), length]):
            yield ids[start:stop].tolist(), [IGNORE_INDEX, *guessed[start : stop - 1].tolist()]


def _pieces(tokenizer: Any, ids: list[int], guesses: list[int]) -> list[Piece]:
    first_scored = int(np.argmax(np.array(guesses) != IGNORE_INDEX))
    start, stop = max(0, first_scored - _CONTEXT_TOKENS), min(len(ids), first_scored + _SHOWN_TOKENS)
    pieces, spelling, opened = [], IncrementalDetokenizer(tokenizer), start
    for index in range(start, stop):
        before = spelling.before
        text, spelling = spelling.add(ids[index])
        if text:
            pairs = [(ids[at], guesses[at]) for at in range(opened, index + 1) if guesses[at] != IGNORE_INDEX]
            guess = IncrementalDetokenizer(tokenizer, before, tuple(guess for _, guess in pairs)).rest()
            right = all(token == guess for token, guess in pairs)
            pieces.append(Piece(text, guess, "context" if not pairs else "right" if right else "wrong"))
            opened = index + 1
    cut = [Piece("…", "", "context")]
    return cut * (start > 0) + pieces + cut * (stop < len(ids))
