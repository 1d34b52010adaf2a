"""Recognising a record's layout from its keys, and reading it as a document or a conversation."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

from shoestring.config.data import DataSettings
from shoestring.data.messages import as_text, read_messages, read_tools, role_of, unknown_role
from shoestring.data.records import BadRecord, Conversation

_CHATS = ("messages", "conversations", "conversation", "chat", "dialogue", "dialog")
_PROMPTS = ("instruction", "prompt", "question", "input", "query", "problem", "user", "human", "q")
_REPLIES = ("output", "completion", "answer", "response", "target", "reply", "solution", "assistant", "a")
_CONTEXTS = ("input", "context")
_SYSTEMS = ("system", "system_prompt")
_TEXTS = ("text", "content", "document", "body")
SPEAKER, SAID = "role|from|speaker|sender|author", "content|value|text|message|body"  # the keys of a turn
_OPTION = re.compile(r"b|(option|choice)(s|_?[b2])")  # of a quiz, whose answer means nothing without them


@dataclass(frozen=True)
class Layout:
    kind: Literal["text", "chat", "pair", "named", "turn"]  # "named" is one column that holds either of the first two
    columns: tuple[str, ...]  # of a pair: the parts of the prompt, then the reply
    system: str | None
    tools: str | None
    history: str | None
    description: str
    chosen: bool  # by --columns


def plain_key(key: str) -> str:
    return re.sub(r"[\s_-]+", "_", key.strip().casefold())


def key_like(keys: Sequence[str], pattern: str) -> str | None:
    return next((key for key in keys if re.fullmatch(pattern, plain_key(key))), None)


@lru_cache(maxsize=256)
def find_layout(keys: tuple[str, ...], wanted: tuple[str, ...]) -> Layout | None:
    """The layout of records with these keys, or None where there is none or more than one."""
    plain = [plain_key(key) for key in keys]

    def having(names: Sequence[str]) -> list[str]:
        return [key for key, name in zip(keys, plain, strict=True) if name in names or name.removesuffix("s") in names]

    chosen = bool(wanted) and all(plain.count(plain_key(name)) == 1 for name in wanted)
    prompts, replies, chats = having(_PROMPTS), having(_REPLIES), having(_CHATS)
    contexts = having(_CONTEXTS)
    leading = [key for key in prompts if key not in contexts] or prompts
    kind: Any
    if chosen:
        kind, columns = "pair" if wanted[1:] else "named", [keys[plain.index(plain_key(name))] for name in wanted]
    elif len(chats) == 1:
        kind, columns = "chat", chats
    elif len(leading) == len(replies) == 1 and not any(map(_OPTION.fullmatch, plain)):
        kind, columns = "pair", [*leading, *(key for key in contexts if key not in leading), *replies]
    elif len(texts := having(_TEXTS[:1]) or having(_TEXTS)) == 1 and not (prompts or replies or chats):
        kind, columns = "text", texts
    elif (speaker := key_like(keys, SPEAKER)) and (said := key_like(keys, "message")):
        kind, columns = "turn", [speaker, said]
    else:
        return None
    system, tools, history = (
        next((key for key in having(names) if key not in columns and kind != "text"), None)
        for names in (_SYSTEMS, ("tools", "functions"), ("history",) if kind == "pair" else ())
    )
    if kind == "pair":
        family = "Alpaca: " if plain_key(columns[0]) == "instruction" else ""
        description = f"{family}{' + '.join(columns[:-1])} → user, {columns[-1]} → assistant"
    else:
        description = f"{'ShareGPT ' if plain_key(columns[0]) == 'conversations' else ''}{columns[0]}"
        description = f"read from {description}"
    if unused := [key for key in keys if key.strip() and key not in (*columns, system, tools, history)]:
        description += f"; not used: {listing(unused, 6)}"
    return Layout(kind, tuple(columns), system, tools, history, description, chosen)


def no_layout(keys: Sequence[str], wanted: Sequence[str]) -> BadRecord:
    names = listing([key for key in keys if key.strip()], 30) or "none"
    if wanted:
        return BadRecord(f"--columns asks for {listing(wanted, 30)}, but the columns are: {names}.")
    return BadRecord(
        f"cannot tell what to learn from the columns: {names}. Name them with --columns PROMPT REPLY or --columns TEXT."
    )


def listing(names: Sequence[str], most: int) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(" ".join(name[:60].split()) for name in names[:most]) + more


def read_record(record: dict[str, Any], layout: Layout, settings: DataSettings) -> str | Conversation:
    values = [record[column] for column in layout.columns]
    if layout.kind == "turn":  # one whose roles are known has been joined to the others by now
        raise BadRecord(f"{unknown_role(values[0])} Or learn it as a document, with --columns TEXT.")
    if layout.kind == "chat" and isinstance(values[0], str):  # a table's cell holds it as JSON
        values = [_from_json(values[0], layout.columns[0])]
    if layout.kind == "text" or (layout.kind == "named" and not isinstance(values[0], list)):
        return as_text(values[0], layout.columns[0])
    if layout.kind == "pair":
        turns = _history(record[layout.history] if layout.history else None) + _pair(values, layout.columns)
    else:
        turns = values[0]
    if _is_turns(turns):
        turns = [_adapted(turn, settings) for turn in turns]
    messages = read_messages(turns)
    system = as_text(record[layout.system], layout.system) if layout.system else ""
    if system.strip() and not (messages and messages[0]["role"] == "system"):
        messages.insert(0, {"role": "system", "content": system})
    tools = record[layout.tools] if layout.tools else None
    return Conversation(messages, read_tools(_from_json(tools, "tools") if isinstance(tools, str) else tools))


def with_role(record: Any, assistants: Sequence[str]) -> Any:
    """--assistant: where the record is a turn, those speakers give the replies, and other names are the user."""
    if not isinstance(record, dict) or not (speaker := key_like(tuple(record), SPEAKER)):
        return record
    is_assistant = str(record[speaker]).strip().casefold() in map(str.casefold, assistants)
    return record | {speaker: "assistant" if is_assistant else record[speaker] if role_of(record[speaker]) else "user"}


def as_turn(record: dict[str, Any], speaker: str | None, said: str | None) -> dict[str, Any]:
    return {{speaker: "role", said: "content"}.get(key, key): value for key, value in record.items()}


def _adapted(turn: dict[str, Any], settings: DataSettings) -> dict[str, Any]:
    if settings.assistant and "role" not in turn:
        turn = as_turn(turn, key_like(tuple(turn), SPEAKER), key_like(tuple(turn), SAID))
    if isinstance(turn.get("reasoning"), str):  # as vLLM and OpenRouter log it
        turn = {"reasoning_content": turn["reasoning"]} | turn
    return with_role(turn, settings.assistant) if settings.assistant else turn


def _pair(values: list[Any], columns: Sequence[str]) -> list[Any]:
    *parts, reply = values
    if len(parts) == 1 and _is_turns(parts[0]):
        asked = [turn | {"weight": 0} for turn in parts[0]]
    else:
        texts = [as_text(part, column) for part, column in zip(parts, columns, strict=False)]
        asked = [{"role": "user", "content": "\n\n".join(text for text in texts if text.strip())}]
    return asked + (reply if _is_turns(reply) else [{"role": "assistant", "content": as_text(reply, columns[-1])}])


def _is_turns(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(turn, dict) for turn in value)


def _history(pairs: Any) -> list[Any]:
    pairs = (_from_json(pairs, "history") if isinstance(pairs, str) else pairs) or []
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise BadRecord("history must be a list of [prompt, reply] pairs.")
    return [turn for pair in pairs for turn in _pair(pair, ("history", "history"))]


def _from_json(text: str, column: str) -> Any:
    try:
        return json.loads(text) if text.strip() else []
    except ValueError as error:
        raise BadRecord(f"{column} is not valid JSON ({error}). If it is plain text, add --columns.") from None
