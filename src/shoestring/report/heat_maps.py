"""Pictures for the report and the trackers: attention in chosen layers and heads, and the freezing plan."""

import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shoestring.config.outputs import ReportConfig
from shoestring.data import IGNORE_INDEX, Batch, PackedDataset
from shoestring.engine.engine import Engine
from shoestring.models.chunked import ChunkedForCausalLM
from shoestring.models.layout import block_modules
from shoestring.models.watching import capture_attention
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
