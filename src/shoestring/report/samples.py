"""The report's looks inside a model: its predictions on a few held-out examples, and heat maps.

A prediction is the model's likeliest token beside each token of the reference. The heat maps show attention in chosen
layers and heads, and what was frozen when.
"""

import io
import math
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
from shoestring.terminal import inert, note

_MOST_SOURCES = 4
_EXAMPLES_PER_SOURCE = 4
_COMPUTED_TOKENS = 512  # This is the limit for each source, but a whole row is always computed.
_CONTEXT_TOKENS = 48  # So many are shown before an example's first scored token.
_SHOWN_TOKENS = 120  # So many are shown from that token on.

_COMPUTED_MAP_TOKENS = 168
_SHOWN_MAP_TOKENS = 36
_LABEL_CHARACTERS = 18
_MOST_STEP_COLUMNS = 400
_MOST_LAYER_LABELS = 12


@dataclass(frozen=True)
class HeatMap:
    """A picture of attention weights, or of frozen shares."""

    title: str
    shares: np.ndarray  # The shape is [rows, columns], and the values run from 0 to 1.
    rows: Mapping[int, str]  # These are the labels of some rows, by index.
    columns: Mapping[int, str]
    is_attention: bool = True

    def png(self) -> bytes:
        from matplotlib.colors import PowerNorm
        from matplotlib.figure import Figure

        figure = Figure((6.4, 5.6 if self.is_attention else 3.6), layout="constrained")
        axes = figure.subplots()
        # Most attention goes to the first token, and on a linear scale the rest would be blank.
        scale = PowerNorm(0.5 if self.is_attention else 1, 0, 1)
        figure.colorbar(axes.imshow(self.shares, "Blues", scale, aspect="auto", interpolation="nearest"))
        style: dict[str, Any] = {"parse_math": False, "fontsize": 7 if self.is_attention else 9}
        axes.set_yticks(list(self.rows), self.rows.values(), **style)
        axes.set_xticks(list(self.columns), self.columns.values(), rotation=90 if self.is_attention else 0, **style)
        file = io.BytesIO()
        with warnings.catch_warnings(action="ignore"):  # matplotlib warns of characters that its font lacks.
            figure.savefig(file, format="png", dpi=110)
        return file.getvalue()


@dataclass(frozen=True)
class Piece:
    """A token of the reference, or the few that spell one character, with the model's guess at it."""

    text: str
    guess: str
    verdict: Literal["context", "right", "wrong"]


@dataclass(frozen=True)
class Prediction:
    """One held-out example, with the model's guesses."""

    source: str
    pieces: list[Piece]
    attention: Sequence[HeatMap] = ()


def predict(
    engine: Engine, tokenizer: Any, rows_by_source: Mapping[str, PackedDataset], reporting: ReportConfig | None = None
) -> list[Prediction]:
    """Runs the model on the first examples of the first sources. The first prediction carries the attention maps."""
    predictions = []
    for source, rows in islice(rows_by_source.items(), _MOST_SOURCES):
        affordable_rows = max(1, _COMPUTED_TOKENS // rows.seq_len)
        batch = rows.batch(0, min(len(rows), _EXAMPLES_PER_SOURCE, affordable_rows))
        guesses = np.full_like(batch.targets, IGNORE_INDEX)
        guesses[batch.targets != IGNORE_INDEX] = engine.eval_step(batch)[1]
        for ids, guessed in islice(_examples(batch, guesses), _EXAMPLES_PER_SOURCE):
            predictions.append(Prediction(source, _pieces(tokenizer, ids, guessed)))
    if predictions and reporting:
        predictions[0] = replace(predictions[0], attention=attention_maps(engine, tokenizer, rows_by_source, reporting))
    return predictions


def attention_maps(
    engine: Engine, tokenizer: Any, sources: Mapping[str, PackedDataset], reporting: ReportConfig
) -> list[HeatMap]:
    """Returns a map for each chosen layer and head, over the start of the first held-out example."""
    if not (reporting.attention_layers and sources):
        return []
    batch = _first_example(next(iter(sources.values())))
    ids = batch.ids[0, : batch.lengths[0]].tolist()
    chosen = []
    for prefix, blocks, labels in _submodels(engine, tokenizer, ids):
        for layer in reporting.attention_layers:
            if -len(blocks) <= layer < len(blocks):
                chosen.append((f"{prefix}layer {layer % len(blocks)}", blocks[layer], labels))

    # Each block that has attention gets weights of shape [heads, queries, keys].
    with capture_attention(engine.layered.model, [block for _, block, _ in chosen]) as weights:
        engine.eval_step(batch)

    maps = {}  # They are kept by title, since -1 and a positive number may name the same layer.
    for name, block, labels in chosen:
        for head in reporting.attention_heads:
            if block in weights and head < len(weights[block]):
                title = f"Attention, {name}, head {head}"
                shares = weights[block][head, : len(labels), : len(labels)].numpy()
                maps[title] = HeatMap(title, shares, labels, labels)
    if not maps:
        note("The model has no attention at those --attention-layers and --attention-heads. Both count from 0.")
    return list(maps.values())


def freezing_map(draws: Mapping[int, Sequence[float]], last_step: int) -> HeatMap:
    """Returns a map with a row for each parameter group: the embedding, each block, and the head.

    `draws` has each group's frozen share, by the first step that it applies to.
    """
    steps = np.linspace(min(draws), max(last_step, *draws), _MOST_STEP_COLUMNS)
    steps = np.unique(steps.round().astype(int))
    draw_of_step = np.searchsorted(list(draws), steps, "right") - 1
    shares = np.array(list(draws.values()))[draw_of_step].T  # The shape is [groups, steps].

    block_count = len(shares) - 2
    label_stride = math.ceil(len(shares) / _MOST_LAYER_LABELS)
    rows = {0: "embedding"}
    for block in range(0, block_count, label_stride):
        # Where the rows are too thin for a label each, these two would overlap the embedding's and the head's.
        if label_stride == 1 or 0 < block < block_count - 1:
            rows[1 + block] = f"block {block}"
    rows[len(shares) - 1] = "head"
    labelled_columns = np.linspace(0, len(steps) - 1, 6).astype(int)
    columns = {int(column): f"{steps[column]:,}" for column in labelled_columns}
    return HeatMap("Frozen share, by step", shares, rows, columns, is_attention=False)


def _examples(batch: Batch, guesses: np.ndarray) -> Iterator[tuple[list[int], list[int]]]:
    """Yields each example's tokens, and the guess that was made for each. `guesses` has the shape [rows, seq_len]."""
    for ids, positions, length, guessed in zip(batch.ids, batch.positions, batch.lengths, guesses, strict=True):
        starts = np.flatnonzero(positions[:length] == 0)
        for start, stop in pairwise([*starts, length]):
            # The guess at a position is for the next token, and nothing predicts the first.
            yield ids[start:stop].tolist(), [IGNORE_INDEX, *guessed[start : stop - 1].tolist()]


def _pieces(tokenizer: Any, ids: list[int], guesses: list[int]) -> list[Piece]:
    """Cuts the stretch around an example's first scored token into pieces that are whole characters."""
    first_scored = int(np.argmax(np.array(guesses) != IGNORE_INDEX))
    start = max(0, first_scored - _CONTEXT_TOKENS)
    stop = min(len(ids), first_scored + _SHOWN_TOKENS)
    ellipsis = Piece("…", "", "context")

    pieces = [ellipsis] if start > 0 else []
    detokenizer = IncrementalDetokenizer(tokenizer)
    piece_start = start
    for index in range(start, stop):
        tokens_before = detokenizer.before
        text, detokenizer = detokenizer.add(ids[index])
        if not text:
            continue
        scored = [at for at in range(piece_start, index + 1) if guesses[at] != IGNORE_INDEX]
        guess = IncrementalDetokenizer(tokenizer, tokens_before, tuple(guesses[at] for at in scored)).rest()
        if not scored:
            pieces.append(Piece(text, guess, "context"))
        elif all(ids[at] == guesses[at] for at in scored):
            pieces.append(Piece(text, guess, "right"))
        else:
            pieces.append(Piece(text, guess, "wrong"))
        piece_start = index + 1
    if stop < len(ids):
        pieces.append(ellipsis)
    return pieces


def _first_example(rows: PackedDataset) -> Batch:
    """Returns the first example alone in its row. It has one target, since the engine skips a row that has none."""
    row = rows.batch(0, 1)
    positions = np.arange(rows.seq_len)[None]
    example_tokens = (row.positions == positions).sum()  # The positions restart with the second example.
    length = min(row.lengths[0], example_tokens, _COMPUTED_MAP_TOKENS)
    targets = np.where(positions == 0, 0, IGNORE_INDEX)
    return Batch(row.ids, targets, positions, np.array([length]))


def _submodels(engine: Engine, tokenizer: Any, ids: list[int]) -> Iterator[tuple[str, list[Any], dict[int, str]]]:
    """Yields a title prefix, the blocks, and labels for the first inputs of the model or each half of a chunked one."""

    def label(tokens: list[int]) -> str:
        text = tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
        return inert(text.replace("\n", "↵"))[:_LABEL_CHARACTERS]

    for prefix, blocks, labels in engine.layered.labelled_blocks(ids, label):
        yield prefix, blocks, dict(enumerate(labels[:_SHOWN_MAP_TOKENS]))
