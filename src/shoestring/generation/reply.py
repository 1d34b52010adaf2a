"""Choosing the tokens of one reply."""

import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import RepetitionPenaltyLogitsProcessor, TopKLogitsWarper, TopPLogitsWarper

from shoestring.config.outputs import SamplingConfig
from shoestring.errors import ShoestringError
from shoestring.generation.spelling import IncrementalDetokenizer

_LETTER = "[0-9A-Za-z\u00c0-\u052f]"  # of the scripts that put spaces between words


class Reply(str):
    """The text that a model wrote."""

    limit: str | None = None  # what cut it short, if the model did not end it
    base: "Reply | None" = None  # the base model's, when comparing


class Sampler:
    """A reply as it is written. As `generate`'s logits processor it picks each token, and leaves no other choice.

    Words are banned by the text that a token would make, since a list of token ids misses their other spellings.
    """

    def __init__(
        self,
        tokenizer: Any,
        vocabulary: int,
        prompt: Sequence[int],
        stop_tokens: Collection[int],
        sampling: SamplingConfig,
        generator: torch.Generator,
        show: Callable[[str], None],
    ) -> None:
        self._vocabulary, self._stop_tokens, self._sampling = vocabulary, stop_tokens, sampling
        self._generator, self._show = generator, show
        self._banned = _any_word(sampling.ban)
        self._spelling, self._text = IncrementalDetokenizer(tokenizer, tuple(prompt[-4:])), ""
        self.tokens = list(prompt)

    def __call__(self, ids: Tensor, logits: Tensor) -> Tensor:
        scores = logits[:, : self._vocabulary].float().clone()  # rows past it are padding, and spell nothing
        if not scores.max().isfinite():
            raise ShoestringError("The model's scores are not finite. Try --compute fp32, or check its weights.")
        scores = RepetitionPenaltyLogitsProcessor(self._sampling.repetition_penalty)(ids, scores)
        while (token := self._draw(scores)) not in self._stop_tokens:
            piece, spelling = self._spelling.add(token)
            if not self._banned.search(self._text + (piece or spelling.rest())):
                self._spelling, self._text = spelling, self._text + piece
                self._show(piece)
                break
            scores[0, token] = -torch.inf
        self.tokens.append(token)
        choice = torch.full_like(logits, -torch.inf)
        choice[0, token] = 0
        return choice

    def finish(self, limit: str) -> Reply:
        self._show(rest := self._spelling.rest())
        reply = Reply(self._text + rest)
        reply.limit = None if self.tokens[-1] in self._stop_tokens else limit
        return reply

    def _draw(self, scores: Tensor) -> int:
        sampling = self._sampling
        if sampling.temperature == 0:
            return int(scores.argmax())
        scores = (scores - scores.max()).double() / sampling.temperature
        if sampling.top_k:
            scores = TopKLogitsWarper(sampling.top_k)(None, scores)
        shares = TopPLogitsWarper(sampling.top_p)(None, scores).softmax(-1)[0]
        # Only the few that are left go to the CPU, where the generator is.
        (kept,) = shares.nonzero(as_tuple=True)
        return int(kept[int(torch.multinomial(shares[kept].cpu(), 1, generator=self._generator))])


def _any_word(words: Sequence[str]) -> re.Pattern[str]:
    patterns = [
        f"(?<!{_LETTER})" * bool(re.match(_LETTER, word))
        + r"\s+".join(map(re.escape, word.split()))
        + f"(?!{_LETTER})" * bool(re.match(_LETTER, word[-1]))
        for word in filter(None, map(str.strip, words))
    ]
    return re.compile("|".join(patterns) or "(?!)", re.IGNORECASE)
