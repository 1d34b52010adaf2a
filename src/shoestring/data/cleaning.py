"""--clean-text: Markdown reduced to its words, and mojibake repaired."""

import re
from collections.abc import Iterable, Iterator

from ftfy import fix_encoding
from markdown_it import MarkdownIt
from markdown_it.token import Token

from shoestring.data.records import Conversation

_MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])
_FRONT_MATTER = re.compile(r"\A---[ \t]*\n(?=[\w\"'-]+ *:).*?\n(?:---|\.\.\.)[ \t]*(?:\n|\Z)", re.DOTALL)
_WIKI_LINK = re.compile(r"!?\[\[(?:[^\[\]|\n]*\|)?([^\[\]|\n]*)\]\]")
_HTML = re.compile(r"<!--.*?(?:-->|\Z)|</?[a-zA-Z][^<>]*>", re.DOTALL)
_SECTION_CHARS = 2**21


def cleaned(blocks: Iterable[str]) -> Iterator[str]:
    held, first = "", True
    for block in blocks:
        held += _FRONT_MATTER.sub("", block) if first else block
        first = False
        if len(held) > _SECTION_CHARS:  # a huge file is cleaned in sections that end with a paragraph
            cut = held.rfind("\n\n") + 1 or held.rfind("\n") + 1 or len(held)
            yield _words(held[:cut]) + "\n\n"
            held = held[cut:]
    yield _words(held)


def repaired(conversation: Conversation) -> Conversation:
    """Replies keep their Markdown: it is part of the style to learn."""
    messages = []
    for message in conversation.messages:
        texts = {key: _repair(message[key]) for key in ("content", "reasoning_content") if key in message}
        messages.append(message | texts)
    return Conversation(messages, conversation.tools)


def _repair(text: str) -> str:
    return "\n".join(map(fix_encoding, text.split("\n")))


def _words(markdown: str) -> str:
    parts = []
    for token in _MARKDOWN.parse(_repair(markdown)):
        match token.type:
            case "inline":
                parts.append("".join(map(_inline, token.children or [])))
            case "fence" | "code_block":
                parts.append(token.content + "\n")
            case "html_block":
                parts.append(words + "\n\n" if (words := _HTML.sub("", token.content).strip()) else "")
            case "paragraph_close" | "heading_close":
                parts.append("\n" if token.hidden else "\n\n")
            case "th_close" | "td_close":
                parts.append("\t")
            case "tr_close":
                parts[-1] = "\n"
            case "bullet_list_close" | "ordered_list_close" | "table_close" if not token.level:
                parts.append("" if parts and parts[-1].endswith("\n\n") else "\n")
    return "".join(parts).strip("\n")


def _inline(token: Token) -> str:
    match token.type:
        case "softbreak" | "hardbreak":
            return "\n"
        case "text":
            return _WIKI_LINK.sub(r"\1", token.content)
    return token.content if token.type in ("code_inline", "image") else ""
