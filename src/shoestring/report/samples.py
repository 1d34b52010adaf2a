"""A few held-out examples, with the model's likeliest token beside each token of the reference.

Pictures for the report and the trackers: attention in chosen layers and heads, and the freezing plan.
"""

import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice, pairwise
from typing import Any, Literal

import numpy as np

from shoestring.config.settings import ReportConfig
from shoestring.data.dataset import IGNORE_INDEX, Batch, PackedDataset
from shoestring.engine.engine import Engine
from shoestring.generation import IncrementalDetokenizer
from shoestring.modeling.attention import capture_attention
from shoestring.modeling.structure import block_modules
from shoestring.models.chunked import ChunkedForCausalLM
from shoestring.terminal import inert, note

_COMPUTED_MAP_TOKENS, _SHOWN_MAP_TOKENS, _MOST_CHUNKS = 168, 36, 24
_LABEL_CHARACTERS = 18
_MOST_COLUMNS, _MOST_UNIT_LABELS = 400, 12


@dataclass(frozen=True)
class HeatMap:
    title: str
    shares: np.ndarray  # from 0 to 1
    rows: Mapping[int, str]  # labels, by place
    columns: Mapping[int, str]
    is_attention: bool = True

    def png(self) -> bytes:
        from matplotlib.colors import PowerNorm
        from matplotlib.figure import Figure

        figure, file = Figure((6.4, 5.6 if self.is_attention else 3.6), layout="constrained"), io.BytesIO()
        axes = figure.subplots()
        # Most attention goes to the first token, and on a linear scale the rest would be blank.
        scale = PowerNorm(0.5 if self.is_attention else 1, 0, 1)
        figure.colorbar(axes.imshow(self.shares, "Blues", scale, aspect="auto", interpolation="nearest"))
        style: dict[str, Any] = {"parse_math": False, "fontsize": 7 if self.is_attention else 9}
        axes.set_yticks(list(self.rows), self.rows.values(), **style)
        axes.set_xticks(list(self.columns), self.columns.values(), rotation=90 * self.is_attention, **style)
        with warnings.catch_warnings(action="ignore"):  # about characters that the font lacks
            figure.savefig(file, format="png", dpi=110)
        return file.getvalue()


def freezing_map(draws: Mapping[int, Sequence[float]], last_step: int) -> HeatMap:
    """`draws` has each unit's frozen share, by the first step that it applies to."""
    first_step = min(draws)
    steps = np.unique(np.linspace(first_step, max(last_step, *draws), _MOST_COLUMNS).round().astype(int))
    shares = np.array(list(draws.values()))[np.searchsorted(list(draws), steps, "right") - 1].T
    blocks = range(0, len(shares) - 2, -(-len(shares) // _MOST_UNIT_LABELS))
    rows = {1 + block: f"block {block}" for block in blocks if blocks.step == 1 or 0 < block < blocks.stop - 1}
    columns = {int(at): f"{steps[at]:,}" for at in np.linspace(0, len(steps) - 1, 6).astype(int)}
    return HeatMap("Frozen share, by step", shares, {0: "embedding", **rows, len(shares) - 1: "head"}, columns, False)


def attention_maps(
    engine: Engine, tokenizer: Any, sources: Mapping[str, PackedDataset], reporting: ReportConfig
) -> list[HeatMap]:
    """Over the start of the first held-out example."""
    if not (reporting.attention_layers and sources):
        return []
    model, batch = engine.layered.model, _first_example(next(iter(sources.values())))
    chosen = [
        (f"{half}layer {layer % len(blocks)}", blocks[layer], labels)
        for half, blocks, labels in _halves(engine, tokenizer, batch.ids[0, : batch.lengths[0]].tolist())
        for layer in reporting.attention_layers
        if -len(blocks) <= layer < len(blocks)
    ]
    with capture_attention(model, [block for _, block, _ in chosen]) as weights:
        engine.eval_step(batch)
    maps = {
        title: HeatMap(title, weights[block][head, : len(labels), : len(labels)].numpy(), labels, labels)
        for name, block, labels in chosen
        for head in reporting.attention_heads
        if head < len(weights.get(block, ())) and (title := f"Attention, {name}, head {head}")
    }
    if not maps:
        note("The model has no attention at those --attention-layers and --attention-heads. Both count from 0.")
    return list(maps.values())


def _first_example(rows: PackedDataset) -> Batch:
    """Alone in its row, and with one target, since the engine skips a row that has none."""
    row, places = rows.batch(0, 1), np.arange(rows.seq_len)[None]
    length = min(row.lengths[0], (row.positions == places).sum(), _COMPUTED_MAP_TOKENS)
    return Batch(row.ids, np.where(places == 0, 0, IGNORE_INDEX), places, np.array([length]))


def _halves(engine: Engine, tokenizer: Any, ids: list[int]) -> Iterator[tuple[str, list[Any], dict[int, str]]]:
    """The blocks of the model, or of each half of a chunked one, with a label for each of their first inputs."""

    def label(tokens: list[int]) -> str:
        text = tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
        return inert(text.replace("\n", "↵"))[:_LABEL_CHARACTERS]

    model, tokens = engine.layered.model, [label([token]) for token in ids[:_SHOWN_MAP_TOKENS]]
    blocks = block_modules(model, engine.layered.structure.blocks)
    if not isinstance(model, ChunkedForCausalLM):
        yield "", blocks, dict(enumerate(tokens))
        return
    size, bridge = model.config.chunk_tokens, blocks.index(model.projection)
    chunks = [label(ids[start : start + size]) for start in range(0, len(ids), size)]
    yield "large model, ", blocks[:bridge], dict(enumerate(chunks[:_MOST_CHUNKS]))
    items = [item for at, token in enumerate(tokens) for item in ["◆ guide"] * (at > 0 and at % size == 0) + [token]]
    yield "small model, ", blocks[bridge + 1 :], dict(enumerate(items[:_SHOWN_MAP_TOKENS]))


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
