"""Turns users' text into tokens, after cleaning it where --clean-text asks for that.

The tokenizer is set up so that a special token's string in the data stays ordinary text, and so that a document of any
length can be encoded in pieces that give the tokens of the whole.
"""

import json
import re
from collections.abc import Iterable, Iterator
from functools import cache, cached_property
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, NamedTuple

from tokenizers import Encoding, Tokenizer

from shoestring.data.records import Conversation
from shoestring.errors import UserError

if TYPE_CHECKING:
    from markdown_it import MarkdownIt
    from markdown_it.token import Token

PIECE_CHARS = 2**15
_OVERLAP_CHARS = 128
_CUT_SEARCH_CHARS = 6 * _OVERLAP_CHARS
_WORD_ENDS_TRIED = 16
_WORD_END = re.compile(r"(?<=\S)\s")
_ESCAPE = "\ufdd0\ufdef"  # Unicode sets these noncharacters aside for a program's own use.
_UNMERGING = "\x01\n0"  # At least one of these characters merges with nothing at the start of a given text.

_SECTION_CHARS = 2**21
_FRONT_MATTER = re.compile(r"\A---[ \t]*\n(?=[\w\"'-]+ *:).*?\n(?:---|\.\.\.)[ \t]*(?:\n|\Z)", re.DOTALL)
_WIKI_LINK = re.compile(r"!?\[\[(?:[^\[\]|\n]*\|)?([^\[\]|\n]*)\]\]")
_HTML = re.compile(r"<!--.*?(?:-->|\Z)|</?[a-zA-Z][^<>]*>", re.DOTALL)


class Piece(NamedTuple):
    """A part of a document, escaped. Its first `overlap_tokens` repeat the end of the piece before, and are dropped."""

    text: str
    overlap_tokens: int


class Encoder:
    """The model's tokenizer, with which only a chat template can start or end a turn.

    `escape_special_tokens` puts a marker inside each special token's string in users' text. The marker hides the string
    from the tokenizer's search for special tokens, and its normalizer removes the marker before the text is encoded.
    With `special_tokens` set, nothing is escaped.
    """

    def __init__(self, tokenizer: Any, special_tokens: bool = False) -> None:
        if not hasattr(tokenizer, "backend_tokenizer") or tokenizer.eos_token_id is None:
            raise UserError("The tokenizer needs a tokenizer.json and an EOS token. Name another with --tokenizer.")
        self.eos: int = tokenizer.eos_token_id
        first_id = tokenizer("a")["input_ids"][0]
        adds_bos = first_id != tokenizer("a", add_special_tokens=False)["input_ids"][0]
        self.bos: list[int] = [first_id] if adds_bos else []
        self.definition: str = tokenizer.backend_tokenizer.to_str()

        self.added: dict[str, int] = {}
        specials = []
        for token_id, token in tokenizer.added_tokens_decoder.items():
            if not token.content.strip():
                continue
            self.added[token.content] = token_id
            if token.special and len(token.content) > 1:
                specials.append(token.content)
        self._escapes = not special_tokens
        self._special = re.compile(any_of(specials))
        # A lookahead is slower than the pattern itself, but also finds strings that overlap.
        self._first_char_of_special = re.compile(f"(?={self._special.pattern})(.)", re.DOTALL)

    def escape_special_tokens(self, text: str) -> str:
        if not self._escapes or not self._special.search(text):
            return text
        return self._first_char_of_special.sub(rf"\1{_ESCAPE}", text)

    def holds_special(self, text: str) -> bool:
        return bool(self._special.search(text))

    def ids(self, text: str) -> list[int]:
        return self.encode([text])[0].ids

    def continuation_ids(self, text: str) -> list[int]:
        """Returns the tokens of text that follows others, so without the space that some tokenizers put at a start."""
        for prefix in _UNMERGING:
            prefix_ids = self.ids(prefix)
            ids = self.ids(prefix + text)
            if ids[: len(prefix_ids)] == prefix_ids:
                return ids[len(prefix_ids) :]
        return self.ids(text)

    def encode(self, texts: list[str], offsets: bool = False) -> list[Encoding]:
        """Encodes texts on every core, without the interpreter's lock. Without `offsets`, only the ids are of use."""
        if not texts:
            return []
        if len(texts) == 1:
            encodings = [self._plain.encode(texts[0])]
        elif offsets:
            encodings = self._plain.encode_batch(texts)
        else:
            encodings = self._plain.encode_batch_fast(texts)
        # The added normalizer is slow, so only the few texts that need it are encoded with it.
        for index, text in enumerate(texts):
            if is_escaped(text):
                encodings[index] = self._unescaping.encode(text)
        return encodings

    def pieces(self, blocks: Iterable[str]) -> Iterator[Piece]:
        """Cuts a text into pieces whose tokens add up to those of the whole.

        Each piece repeats the end of the one before, because many tokenizers treat the start of a text specially.
        """
        lookahead_chars = _CUT_SEARCH_CHARS + 2 * _OVERLAP_CHARS
        pending = ""
        overlap_tokens = 0
        for block in blocks:
            pending += block
            start = 0
            while len(pending) - start > PIECE_CHARS + lookahead_chars:
                cut, next_start, next_overlap_tokens = self._find_cut(pending, start + PIECE_CHARS)
                yield Piece(self.escape_special_tokens(pending[start:cut]), overlap_tokens)
                start = next_start
                overlap_tokens = next_overlap_tokens
            pending = pending[start:]
        yield Piece(self.escape_special_tokens(pending), overlap_tokens)

    def _find_cut(self, text: str, near: int) -> tuple[int, int, int]:
        """Returns a position that no token crosses, where the next piece starts, and the tokens between the two."""
        word_ends = (found.start() for found in _WORD_END.finditer(text, near, near + _CUT_SEARCH_CHARS))
        any_positions = range(near, near + _OVERLAP_CHARS)  # Some scripts have no spaces.
        for cut in chain(islice(word_ends, _WORD_ENDS_TRIED), any_positions):
            start = cut - _OVERLAP_CHARS
            ids_before = self.ids(self.escape_special_tokens(text[start:cut]))
            ids_across = self.ids(self.escape_special_tokens(text[start : cut + _OVERLAP_CHARS]))
            if ids_across[: len(ids_before)] == ids_before:
                return cut, start, len(ids_before)
        return near, near, 0

    @cached_property
    def _plain(self) -> Tokenizer:
        core = Tokenizer.from_str(self.definition)
        core.no_truncation()
        core.no_padding()
        core.post_processor = None  # It would add tokens, and trim the offsets of spaces.
        return core

    @cached_property
    def _unescaping(self) -> Tokenizer:
        definition = json.loads(self._plain.to_str())
        normalizers = [{"type": "Replace", "pattern": {"String": _ESCAPE}, "content": ""}]
        if definition["normalizer"]:
            normalizers.append(definition["normalizer"])
        definition["normalizer"] = {"type": "Sequence", "normalizers": normalizers}
        for token in definition["added_tokens"]:
            if token["special"]:  # These must be searched for before the marker is removed.
                token["normalized"] = False
        return Tokenizer.from_str(json.dumps(definition))


def encode_text(tokenizer: Any, text: str, special_tokens: bool = False) -> list[int]:
    """Returns the tokens of a prompt to continue, as a document would begin in training."""
    encoder = Encoder(tokenizer, special_tokens)
    return encoder.bos + encoder.ids(encoder.escape_special_tokens(text))


def is_escaped(text: str) -> bool:
    return _ESCAPE in text


def any_of(strings: Iterable[str]) -> str:
    """Returns a pattern that matches the longest of these strings, or never matches if there are none."""
    longest_first = sorted(strings, key=len, reverse=True)
    return "|".join(map(re.escape, longest_first)) or "(?!)"


def clean_document(blocks: Iterable[str]) -> Iterator[str]:
    """Reduces Markdown to its words and repairs mojibake. A huge file is cleaned in sections that end a paragraph."""
    pending = ""
    for index, block in enumerate(blocks):
        pending += _FRONT_MATTER.sub("", block) if index == 0 else block
        if len(pending) <= _SECTION_CHARS:
            continue
        newline = pending.rfind("\n\n")
        if newline < 0:
            newline = pending.rfind("\n")
        cut = newline + 1 if newline >= 0 else len(pending)
        yield _markdown_words(pending[:cut]) + "\n\n"
        pending = pending[cut:]
    yield _markdown_words(pending)


def clean_conversation(conversation: Conversation) -> Conversation:
    """Repairs mojibake. The turns keep their Markdown, which is part of the style to learn."""
    messages = []
    for message in conversation.messages:
        texts = {key: _repair_mojibake(message[key]) for key in ("content", "reasoning_content") if key in message}
        messages.append(message | texts)
    return Conversation(messages, conversation.tools)


def _repair_mojibake(text: str) -> str:
    from ftfy import fix_encoding

    return "\n".join(fix_encoding(line) for line in text.split("\n"))


@cache
def _markdown_parser() -> "MarkdownIt":
    from markdown_it import MarkdownIt

    return MarkdownIt("commonmark").enable(["table", "strikethrough"])


def _markdown_words(markdown: str) -> str:
    parts: list[str] = []
    for token in _markdown_parser().parse(_repair_mojibake(markdown)):
        match token.type:
            case "inline":
                parts.append("".join(map(_inline_words, token.children or [])))
            case "fence" | "code_block":
                parts.append(token.content + "\n")
            case "html_block":
                words = _HTML.sub("", token.content).strip()
                parts.append(words + "\n\n" if words else "")
            case "paragraph_close" | "heading_close":
                parts.append("\n" if token.hidden else "\n\n")  # The paragraphs of a tight list are hidden.
            case "th_close" | "td_close":
                parts.append("\t")
            case "tr_close":
                parts[-1] = "\n"  # This replaces the tab after the row's last cell.
            case "bullet_list_close" | "ordered_list_close" | "table_close" if token.level == 0:
                has_blank_line = bool(parts) and parts[-1].endswith("\n\n")
                parts.append("" if has_blank_line else "\n")
    return "".join(parts).strip("\n")


def _inline_words(token: "Token") -> str:
    match token.type:
        case "softbreak" | "hardbreak":
            return "\n"
        case "text":
            return _WIKI_LINK.sub(r"\1", token.content)
        case "code_inline" | "image":
            return token.content
    return ""
