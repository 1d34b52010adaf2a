"""Turning tokens into text one at a time."""

from dataclasses import dataclass
from typing import Any

_MOST_HELD_TOKENS = 8  # past this, the bytes are not going to make a character


@dataclass(frozen=True)
class IncrementalDetokenizer:
    """A token may hold part of a character, and some decoders drop the space of a first token: both need context."""

    tokenizer: Any
    before: tuple[int, ...] = ()
    held: tuple[int, ...] = ()

    def add(self, token: int) -> tuple[str, "IncrementalDetokenizer"]:
        """The text that the token completes, and the state after it."""
        longer = IncrementalDetokenizer(self.tokenizer, self.before, (*self.held, token))
        text = longer.rest()
        if not text or (text.endswith("\ufffd") and len(longer.held) < _MOST_HELD_TOKENS):
            return "", longer
        return text, IncrementalDetokenizer(self.tokenizer, longer.held)

    def rest(self) -> str:
        return self._decode(self.before + self.held)[len(self._decode(self.before)) :]

    def _decode(self, tokens: tuple[int, ...]) -> str:
        return self.tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False)
