"""The model's tokenizer, set up so that users' text stays text and long text can be encoded in pieces."""

import json
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain, islice
from typing import Any

from tokenizers import Encoding, Tokenizer

from shoestring.errors import UserError

PIECE_CHARS = 2**15
_SEAM_CHARS = 128
_GUARD = "\ufdd0\ufdef"  # noncharacters, which Unicode sets aside for a program's own use
_UNMERGING = "\x01\n0"  # At least one of these characters merges with nothing at the start of a given text.
_WORD_END = re.compile(r"(?<=\S)\s")


class Encoder:
    """A special token's string in users' text gets a guard inside it, which hides it from the search for special
    tokens and is removed before the text is encoded. So only a template can start or end a turn.
    """

    def __init__(self, tokenizer: Any, special_tokens: bool = False) -> None:
        if not hasattr(tokenizer, "backend_tokenizer") or tokenizer.eos_token_id is None:
            raise UserError("The tokenizer needs a tokenizer.json and an EOS token. Name another with --tokenizer.")
        self.eos: int = tokenizer.eos_token_id
        first = tokenizer("a")["input_ids"][0]
        self.bos: list[int] = [first] if first != tokenizer("a", add_special_tokens=False)["input_ids"][0] else []
        self.definition: str = tokenizer.backend_tokenizer.to_str()
        added = {id: token for id, token in tokenizer.added_tokens_decoder.items() if token.content.strip()}
        self.added: dict[str, int] = {token.content: id for id, token in added.items()}
        specials = [token.content for token in added.values() if token.special and len(token.content) > 1]
        self._special = re.compile(any_of(specials))
        self._guards = not special_tokens
        self._opener = re.compile(f"(?={self._special.pattern})(.)", re.DOTALL)  # slower, but finds those that overlap

    def escape_special_tokens(self, text: str) -> str:
        return self._opener.sub(rf"\1{_GUARD}", text) if self._guards and self._special.search(text) else text

    def holds_special(self, text: str) -> bool:
        return bool(self._special.search(text))

    def ids(self, text: str) -> list[int]:
        return self.encode([text])[0].ids

    def continuation_ids(self, text: str) -> list[int]:
        """The tokens of text that follows other tokens, so without the space that some tokenizers put at a start."""
        for before in _UNMERGING:
            lead, ids = self.ids(before), self.ids(before + text)
            if ids[: len(lead)] == lead:
                return ids[len(lead) :]
        return self.ids(text)

    def encode(self, texts: list[str], offsets: bool = False) -> list[Encoding]:
        """Runs on every core, without the interpreter's lock."""
        if not texts:
            return []
        batch = self._plain.encode_batch if offsets else self._plain.encode_batch_fast
        encodings = batch(texts) if texts[1:] else [self._plain.encode(texts[0])]
        return [
            self._guarded.encode(text) if is_guarded(text) else made
            for text, made in zip(texts, encodings, strict=True)
        ]

    def pieces(self, blocks: Iterable[str]) -> Iterator[tuple[str, int]]:
        """Guarded texts, each with the number of its first tokens to drop, that add up to the whole text's tokens.

        Each piece repeats the end of the one before, because many tokenizers treat the start of a text specially.
        """
        held, repeated = "", 0
        for block in blocks:
            held, start = held + block, 0
            while len(held) - start > PIECE_CHARS + 8 * _SEAM_CHARS:
                cut, seam_chars, seam_tokens = self._seam(held, start + PIECE_CHARS)
                yield self.escape_special_tokens(held[start:cut]), repeated
                start, repeated = cut - seam_chars, seam_tokens
            held = held[start:]
        yield self.escape_special_tokens(held), repeated

    def _seam(self, text: str, near: int) -> tuple[int, int, int]:
        """A cut that what follows it does not move, and the characters and tokens to repeat before it."""
        word_ends = (found.start() for found in _WORD_END.finditer(text, near, near + 6 * _SEAM_CHARS))
        for cut in chain(islice(word_ends, 16), range(near, near + _SEAM_CHARS)):
            before = self.ids(self.escape_special_tokens(text[cut - _SEAM_CHARS : cut]))
            if (
                self.ids(self.escape_special_tokens(text[cut - _SEAM_CHARS : cut + _SEAM_CHARS]))[: len(before)]
                == before
            ):
                return cut, _SEAM_CHARS, len(before)
        return near, 0, 0

    @cached_property
    def _plain(self) -> Tokenizer:
        core = Tokenizer.from_str(self.definition)
        core.no_truncation()
        core.no_padding()
        core.post_processor = None  # it would add tokens, and trim the offsets of spaces
        return core

    @cached_property
    def _guarded(self) -> Tokenizer:
        parts = json.loads(self._plain.to_str())
        unguard = {"type": "Replace", "pattern": {"String": _GUARD}, "content": ""}
        parts["normalizer"] = {"type": "Sequence", "normalizers": list(filter(None, [unguard, parts["normalizer"]]))}
        for token in parts["added_tokens"]:
            token["normalized"] &= not token["special"]
        return Tokenizer.from_str(json.dumps(parts))


def is_guarded(text: str) -> bool:
    return _GUARD in text


def any_of(strings: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(strings, key=len, reverse=True))) or "(?!)"


def encode_text(tokenizer: Any, text: str, special_tokens: bool = False) -> list[int]:
    """A prompt to continue, as a document would begin in training."""
    encoder = Encoder(tokenizer, special_tokens)
    return encoder.bos + encoder.ids(encoder.escape_special_tokens(text))
