"""Scoring a model on rows that it does not train on: loss, perplexity and accuracy over their scored tokens."""

import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from shoestring.data.dataset import IGNORE_INDEX, PackedDataset
from shoestring.engine.engine import Engine
from shoestring.terminal import progress_bar

_LARGEST_EXPONENT = 709  # Above this, math.exp overflows.
_NOTABLE_LOSS = 0.05  # This is about 5% of perplexity.
_TOKEN_LOSS_DEVIATION = 3.0  # One token's loss can differ by about this much between two models that are equally good.


@dataclass(frozen=True, repr=False)
class Score:
    loss_sum: float = 0.0
    correct: int = 0
    tokens: int = 0

    def __repr__(self) -> str:
        if not self.tokens:
            return f"{type(self).__name__}(tokens=0)"
        figures = f"loss={self.loss:.4f}, perplexity={self.perplexity:.2f}, accuracy={self.accuracy:.3f}"
        return f"{type(self).__name__}({figures}, tokens={self.tokens})"

    def __add__(self, other: "Score") -> "Score":
        return Score(self.loss_sum + other.loss_sum, self.correct + other.correct, self.tokens + other.tokens)

    @property
    def loss(self) -> float:
        return self.loss_sum / self.tokens

    @property
    def perplexity(self) -> float:
        return math.inf if self.loss > _LARGEST_EXPONENT else math.exp(self.loss)

    @property
    def accuracy(self) -> float:
        return self.correct / self.tokens

    def is_clearly_above(self, loss: float) -> bool:
        """Whether this loss is above the other by an amount that matters, and that so few tokens can show."""
        noise = _TOKEN_LOSS_DEVIATION / math.sqrt(self.tokens)
        return self.loss > loss + max(_NOTABLE_LOSS, noise)


@dataclass(frozen=True, repr=False)
class Evaluation(Score):
    """The score over all tokens, and each source's."""

    sources: dict[str, Score] = field(default_factory=dict)

    @classmethod
    def of(cls, sources: dict[str, Score]) -> Self:
        total = sum(sources.values(), Score())
        return cls(total.loss_sum, total.correct, total.tokens, sources)

    @classmethod
    def from_json(cls, sources: Mapping[str, Mapping[str, Any]] | None) -> Self | None:
        if not sources:
            return None
        return cls.of({name: Score(**score) for name, score in sources.items()})

    def to_json(self) -> dict[str, dict[str, Any]]:
        """Returns each source's score, as a run folder records it."""
        return {name: asdict(score) for name, score in self.sources.items()}


def evaluate(engine: Engine, sources: Mapping[str, PackedDataset], by_length: bool = False) -> Evaluation:
    """Scores each source. With `by_length`, unpacked rows of like length go together, which spares most padding."""
    with progress_bar("Evaluating", sum(map(len, sources.values()))) as advance:
        scores = dict.fromkeys(sources, Score())
        for name, rows in sources.items():
            groups = rows.by_length() if by_length else [rows]
            for group in groups:
                scores[name] += _score(engine, group, advance)
    return Evaluation.of(scores)


def _score(engine: Engine, rows: PackedDataset, advance: Callable[[int], None]) -> Score:
    span = engine.plan.for_rows_of(rows.seq_len).rows_at_once
    score = Score()
    for start in range(0, len(rows), span):
        batch = rows.batch(start, min(start + span, len(rows)))
        loss_sum, guesses = engine.eval_step(batch)
        targets = batch.targets[batch.targets != IGNORE_INDEX]
        score += Score(loss_sum, int((guesses == targets).sum()), len(targets))
        advance(len(batch.ids))
    return score
