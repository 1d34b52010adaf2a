"""OpenAI, Anthropic and ShareGPT turns, brought to the one form that chat templates take.

A message has a `role` and a `content` that is text. A reply may also have `reasoning_content`, `tool_calls` and a
`weight` other than 1, and a tool's result may have a `name` and a `tool_call_id`.

What passes from files to the tokenizer, and the account that is kept of it.
"""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

MAX_RECORD_CHARS = 64 * 2**20
MAX_NESTING = 100
TOO_LARGE = (
    f"the record is over the limit of {MAX_RECORD_CHARS // 2**20} MiB. Split it into JSONL records, or use a text file."
)
TOO_DEEP = f"the record is nested deeper than the limit of {MAX_NESTING} levels."

Message = dict[str, Any]
SourceLocation = tuple[int, int]  # the file's number in its source, and the line; line 0 is the whole file
Numbered = Iterator[tuple[int, Any]]  # a file's records, each with its line


class BadRecord(Exception):
    """Why one record cannot be used. Readers yield it in the record's place, so that reading can go on."""

    line = 0  # within a text file, which is one record


@dataclass(frozen=True)
class TextFile:
    blocks: Iterable[str]  # so that its size does not matter


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[Any] = field(default_factory=list)


@dataclass
class ReadStats:
    """How a source was read, and what happened to which records, for the summary."""

    read_as: list[str] = field(default_factory=list)
    events: dict[str, tuple[int, SourceLocation]] = field(default_factory=dict)  # how often, and where first
    stop_token_ids: list[int] = field(default_factory=list)
    used_columns: bool = False
    used_flags: list[str] = field(default_factory=list)  # the settings that changed how something was read

    def use(self, flag: str) -> None:
        if flag not in self.used_flags:
            self.used_flags.append(flag)

    def describe(self, how: str) -> None:
        if how not in self.read_as and len(self.read_as) < 12:
            self.read_as.append(how)

    def count(self, event: str, place: SourceLocation) -> None:
        times, first = self.events.get(event, (0, place))
        self.events[event] = times + 1, first


def tally(count: int, event: str, first: str) -> str:
    return f"{count:,} {event} ({'first: ' if count > 1 else ''}{first})"


def check_characters(text: str, first_line: int = 0) -> None:
    """Files are opened so that undecodable bytes become lone surrogates, and are found here with their line."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        before = text[max(0, error.start - 30) : error.start]
        bad = BadRecord(
            f"there is a broken character after {before!r}. Save the file as UTF-8, or name its --encoding."
        )
        bad.line = first_line + text.count("\n", 0, error.start)
        raise bad from None


MAX_MESSAGES = 2000
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# Other trainers' ways to say whether a turn is learned. The first kind says yes with true or 1, the second says no.
_LOSS_KEYS = ("loss", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask")
_LEARN_KEYS = ("weight", "train", "training", "trainable", *_LOSS_KEYS)
_SKIP_KEYS = ("masked", "ignore_loss")
MARK_KEYS = (*_LEARN_KEYS, *_SKIP_KEYS)
_WORDS_AS_NUMBERS = {"true": "1", "yes": "1", "false": "0", "no": "0"}
_CONTENT_KEYS = ("content", "value", "text", "parts", "refusal")
_TEXT_PARTS = ("text", "input_text", "output_text", "summary_text", "refusal")
_REASONING_PARTS = ("thinking", "think", "reasoning", "reasoning_text")
_CALL_PARTS = ("tool_use", "tool_call", "function_call")
_ROLE_NAMES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "model", "bing", "bard", "ai", "function_call"),
    "tool": ("tool", "function", "observation", "function_response", "ipython"),
}
_ROLES = {name: role for role, names in _ROLE_NAMES.items() for name in names}


class WrittenFloat(float):
    """A JSON number that remembers its spelling, so that the answer 1.10 is not learned as 1.1."""

    def __init__(self, text: str) -> None:
        self.text = text


def as_text(value: Any, name: str) -> str:
    match value:
        case str():
            return value
        case None:
            return ""
        case WrittenFloat():
            return value.text
        case bool():
            return json.dumps(value)
        case list() | dict() | bytes():
            raise BadRecord(f"{name} must be text, not {value!r:.60}.")
    return str(value)


def read_messages(turns: Any) -> list[Message]:
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise BadRecord('a conversation must be a list of turns such as {"role": "user", "content": "Hello"}.')
    if len(turns) > MAX_MESSAGES:
        raise BadRecord(f"the conversation has {len(turns):,} turns, over the limit of {MAX_MESSAGES:,}. Split it.")
    messages: list[Message] = []
    for turn in turns:
        role, content = turn.get("role"), turn.get("content")
        if len(turn) == 2 and role in ("system", "user", "assistant") and isinstance(content, str):
            messages.append({"role": role, "content": content})  # Most turns have nothing else to look for.
        else:
            messages += _messages({key.strip().lower(): value for key, value in turn.items()})
    return messages


def content_text(value: Any, name: str) -> str:
    """Text that may be given as a list of parts, as a system prompt or a tool's result often is."""
    if not isinstance(value, list | dict):
        return as_text(value, name)
    texts = []
    for part in _as_list(value):
        if _kind(part) not in _TEXT_PARTS:
            raise BadRecord(f"{name} has a part that is not text ({_kind(part)[:40]}). Only text can be learned.")
        texts.append(_part_text(part))
    return "".join(texts)


def is_reply(message: Message) -> bool:
    """Whether this turn is one to learn."""
    if message["role"] != "assistant" or message.get("weight") == 0:
        return False
    return bool(message["content"].strip()) or "tool_calls" in message


def role_of(speaker: Any) -> str | None:
    return _ROLES.get(str(speaker).strip().lower())


def unknown_role(speaker: Any) -> str:
    return f"a turn has the role {str(speaker)[:40]!r}. Say whose turns are the replies, with --assistant NAME."


def read_tools(tools: Any) -> list[Any]:
    if not isinstance(tools or [], list) or not all(isinstance(tool, dict) for tool in tools or []):
        raise BadRecord("tools must be a list of function definitions.")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools or []]


def _messages(turn: dict[str, Any]) -> list[Message]:
    """The turn's message, after one for each tool result among its parts."""
    speaker = str(turn.get("role") or turn.get("from") or "").strip()
    role = role_of(speaker)
    if not role:
        raise BadRecord(unknown_role(speaker))

    # Tables give every turn every key, as null where it had none.
    key = next((key for key in _CONTENT_KEYS if turn.get(key) is not None), "content")
    calls = _as_list(turn.get("tool_calls") or turn.get("function_call") or [])
    if key not in turn and not calls:
        raise BadRecord(f"a turn of {speaker} has no content. Its keys are: {', '.join(turn)[:200]}.")
    content = turn.get(key)
    if role == "tool" and _is_structured(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    parts: list[Any] = _as_list(content) if isinstance(content, list | dict) else [as_text(content, "content")]

    texts, results = [], []
    thoughts = [content_text(turn[key], key) for key in REASONING_KEYS if turn.get(key)]
    for part in parts:
        kind = _kind(part)
        if kind in _REASONING_PARTS:
            thoughts.append(_part_text(part))
        elif kind in _CALL_PARTS:
            calls = [*calls, part]
        elif kind == "tool_result":
            results.append(_result(part))
        else:
            texts.append(content_text([part], "a turn"))

    message: Message = {"role": role, "content": "".join(texts)}
    if speaker.lower() == "function_call":
        calls = _as_list(_parsed(message["content"]))
        message["content"] = ""
    if calls:
        message["tool_calls"] = [_call(call) for call in calls]
    # Some servers log the same reasoning under two keys.
    reasoning = "\n\n".join(dict.fromkeys(thought for thought in thoughts if thought.strip()))
    if reasoning:
        message["reasoning_content"] = reasoning
    if role != "assistant" and (calls or reasoning):
        raise BadRecord(f"a turn of {speaker} has reasoning or tool calls, which only a reply can have.")
    message |= {key: as_text(turn[key], key) for key in ("name", "tool_call_id") if turn.get(key)}
    weight = _reply_weight(turn, parts) if role == "assistant" else 1
    if weight != 1:
        message["weight"] = weight
    return results if results and not texts and role != "assistant" else [*results, message]


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _kind(part: Any) -> str:
    """A part's type. Gemini and Bedrock give none, and name the kind by the part's key."""
    if not isinstance(part, dict):
        return "text" if isinstance(part, str) else type(part).__name__
    if part.get("type"):
        return str(part["type"])
    if part.get("text") is not None:
        return "thinking" if part.get("thought") else "text"
    return ", ".join(key for key, value in part.items() if value is not None)


def _is_structured(result: Any) -> bool:
    """Whether a tool's result is its own JSON value, not text or a list of a message's parts."""
    if not isinstance(result, list | dict):
        return False
    part_kinds = (*_TEXT_PARTS, "tool_result", "image", "image_url")
    return not any(isinstance(part, dict) and _kind(part) in part_kinds for part in _as_list(result))


def _part_text(part: Any) -> str:
    if isinstance(part, str):
        return part
    for key in (_kind(part), "text", "value", "content", "summary"):
        if part.get(key) is not None:
            return content_text(part[key], "a turn")
    raise BadRecord(f"a part of a turn has no text. Its keys are: {', '.join(part)[:200]}.")


def _result(part: dict[str, Any]) -> Message:
    message = {"role": "tool", "content": content_text(part.get("content"), "a tool's result")}
    if part.get("tool_use_id"):
        message["tool_call_id"] = as_text(part["tool_use_id"], "tool_use_id")
    return message


def _reply_weight(turn: dict[str, Any], parts: list[Any]) -> float:
    weight = _weight(turn)
    are_learned = {_weight(part) > 0 if isinstance(part, dict) else True for part in parts}
    if weight and (len(are_learned) > 1 or turn.get("train_detail")):
        raise BadRecord("only a part of a reply is marked to be learned. Mark the whole reply, or remove the marks.")
    return 0 if are_learned == {False} else weight


def _weight(marked: dict[str, Any]) -> float:
    """How much of a turn or a part is learned, by the strictest of its marks."""
    weights = []
    for key in MARK_KEYS:
        word = str(marked.get(key, "")).strip().lower()
        if word in ("", "none", "nan"):
            continue
        try:
            number = float(_WORDS_AS_NUMBERS.get(word, word))
        except ValueError:
            raise BadRecord(f"a reply's {key} must be true, false or a number, not {marked[key]!r:.60}.") from None
        weights.append(float(not number) if key in _SKIP_KEYS else max(number, 0))
    return min(weights, default=1)


def _call(call: Any) -> dict[str, Any]:
    function = call.get("function") or call if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRecord('a tool call must look like {"name": "search", "arguments": {...}}.')
    given = (function[key] for key in ("arguments", "parameters", "input", "args") if function.get(key))
    arguments: Any = next(given, {})
    function = {"name": function["name"], "arguments": _parsed(arguments) if isinstance(arguments, str) else arguments}
    return {"type": "function", "function": function} | ({"id": call["id"]} if call.get("id") else {})


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise BadRecord(f"a tool call is not valid JSON ({error}).") from None
