"""Loss, perplexity and accuracy over scored tokens."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from shoestring.data.dataset import IGNORE_INDEX, PackedDataset
from shoestring.engine.engine import Engine
from shoestring.terminal import progress_bar

_LARGEST_EXPONENT = 709  # of a float


@dataclass(frozen=True)
class Score:
    loss_sum: float = 0.0
    correct: int = 0
    tokens: int = 0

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


@dataclass(frozen=True)
class Evaluation(Score):
    """The score over all tokens, and each source's."""

    sources: dict[str, Score] = field(default_factory=dict)

    @classmethod
    def of(cls, sources: dict[str, Score]) -> Self:
        total = sum(sources.values(), Score())
        return cls(total.loss_sum, total.correct, total.tokens, sources)

    @classmethod
    def from_json(cls, sources: Mapping[str, Mapping[str, Any]]) -> Self:
        return cls.of({name: Score(**score) for name, score in sources.items()})


def evaluate(engine: Engine, sources: Mapping[str, PackedDataset], by_length: bool = False) -> Evaluation:
    """`by_length` spares unpacked rows most of their padding."""
    with progress_bar("Evaluating", sum(map(len, sources.values()))) as advance:
        scores = dict.fromkeys(sources, Score())
        for name, rows in sources.items():
            for group in rows.by_length() if by_length else [rows]:
                scores[name] += _score(engine, group, advance)
    return Evaluation.of(scores)


def _score(engine: Engine, rows: PackedDataset, advance: Callable[[int], None]) -> Score:
    span, score = engine.plan.for_rows_of(rows.seq_len).rows_at_once, Score()
    for start in range(0, len(rows), span):
        batch = rows.batch(start, min(start + span, len(rows)))
        loss_sum, guesses = engine.eval_step(batch)
        targets = batch.targets[batch.targets != IGNORE_INDEX]
        score += Score(loss_sum, int((guesses == targets).sum()), len(targets))
        advance(len(batch.ids))
    return score
