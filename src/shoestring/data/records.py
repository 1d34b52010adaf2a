"""What passes from files to the tokenizer: documents, conversations, faults, and the counts for the summary.

The turns of OpenAI, Anthropic, Gemini and ShareGPT are brought here to the one form that chat templates take. A message
has a `role` and a `content` that is text. A reply may also have `reasoning_content`, `tool_calls` and a `weight` other
than 1, and a tool's result may have a `name` and a `tool_call_id`.
"""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

MAX_RECORD_CHARS = 64 * 2**20
MAX_NESTING = 100
MAX_MESSAGES = 2000
TOO_LARGE = (
    f"the record is over the limit of {MAX_RECORD_CHARS // 2**20} MiB. Split it into JSONL records, or use a text file."
)
TOO_DEEP = f"the record is nested deeper than the limit of {MAX_NESTING} levels."
_MAX_DESCRIPTIONS = 12

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")  # Chat templates take reasoning under these keys.
_LOGGED_REASONING_KEYS = ("thought", "thoughts", "reasoning_details", "thinking_blocks")
# Other trainers mark turns with these keys. True or 1 means to learn the turn in one set, and to skip it in the other.
_LOSS_KEYS = ("loss", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask")
_LEARN_KEYS = ("weight", "train", "training", "trainable", "learn", *_LOSS_KEYS)
_SKIP_KEYS = ("masked", "ignore_loss")
MARK_KEYS = (*_LEARN_KEYS, *_SKIP_KEYS)
_WORDS_AS_NUMBERS = {"true": "1", "yes": "1", "false": "0", "no": "0"}
_CONTENT_KEYS = ("content", "value", "text", "parts", "refusal")
_ALWAYS_READ_KEYS = {"role", "from", "name", "tool_call_id", "tool_calls", "function_call", *MARK_KEYS}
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
_CAMEL_HUMP = re.compile("(?<=[a-z])(?=[A-Z])")

Message = dict[str, Any]
SourceLocation = tuple[int, int]  # This is a file's number in its source, and a line. Line 0 is the whole file.
Numbered = Iterator[tuple[int, Any]]  # These are a file's records, each after its line.


class BadRecord(Exception):
    """Why one record cannot be used. Readers yield it in the record's place, so that reading can go on."""

    line = 0  # A text file is one record, so a fault inside it carries its own line.


class AmbiguousRecord(BadRecord):
    """A record that has two meanings. Only the user can choose, so --skip-bad does not pass over it."""


class BrokenFile(Exception):
    """A fault after which no later record of the file can be found."""

    def __init__(self, line: int, reason: str) -> None:
        super().__init__(line, reason)
        self.line = line
        self.reason = reason


@dataclass(frozen=True)
class LeftOut:
    """Stands in the place of something that is readable, but must not be learned. It is counted under `event`."""

    event: str


@dataclass(frozen=True)
class TextFile:
    """A document that is read block by block, so that its size does not matter."""

    blocks: Iterable[str]


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[Any] = field(default_factory=list)


class WrittenFloat(float):
    """A JSON number that remembers its spelling, so that the answer 1.10 is not learned as 1.1."""

    def __init__(self, text: str) -> None:
        self.text = text


@dataclass
class ReadStats:
    """How a source was read, and what happened to which records, for the summary.

    `events` holds how often each thing happened, and where it did first. `used_flags` names the settings that changed
    how something was read.
    """

    read_as: list[str] = field(default_factory=list)
    events: dict[str, tuple[int, SourceLocation]] = field(default_factory=dict)
    stop_token_ids: list[int] = field(default_factory=list)
    used_columns: bool = False
    used_flags: list[str] = field(default_factory=list)

    def use(self, flag: str) -> None:
        if flag not in self.used_flags:
            self.used_flags.append(flag)

    def describe(self, how: str) -> None:
        if how not in self.read_as and len(self.read_as) < _MAX_DESCRIPTIONS:
            self.read_as.append(how)

    def count(self, event: str, place: SourceLocation, times: int = 1) -> None:
        earlier_times, first_place = self.events.get(event, (0, place))
        self.events[event] = earlier_times + times, first_place


def tally(count: int, event: str, first: str) -> str:
    """Returns a line of the summary, such as "3 skipped, empty (first: a.jsonl:7)"."""
    where = f"first: {first}" if count > 1 else first
    return f"{count:,} {event} ({where})"


def check_characters(text: str, first_line: int = 0) -> None:
    """Refuses text that could not be decoded. Files are opened so that such bytes become lone surrogates."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        before = text[max(0, error.start - 30) : error.start]
        fault = BadRecord(
            f"there is a broken character after {before!r}. Save the file as UTF-8, or name its --encoding."
        )
        fault.line = first_line + text.count("\n", 0, error.start)
        raise fault from None


@lru_cache(maxsize=4096)
def plain_key(key: str) -> str:
    """Spells "System Prompt", "system-prompt" and "system_prompt" alike."""
    return re.sub(r"[\s_-]+", "_", key.strip().casefold())


@lru_cache(maxsize=4096)
def snake_case(key: str) -> str:
    """Spells a key as `plain_key` does, and also parts the words of "systemPrompt"."""
    return plain_key(_CAMEL_HUMP.sub("_", key))


def as_text(value: Any, name: str) -> str:
    """Returns a single value as it was written. `name` is what an error calls it."""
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


def content_text(value: Any, name: str) -> str:
    """Returns text that may be given as a list of parts, as a system prompt or a tool's result often is.

    Nothing is put between the parts, since chat templates put nothing there, and APIs part text within a sentence.
    """
    if not isinstance(value, list | dict):
        return as_text(value, name)
    texts = []
    for part in _as_list(value):
        kind = _part_kind(part)
        if kind not in _TEXT_PARTS:
            raise BadRecord(f"{name} has a part that is not text ({kind[:40]}). Only text can be learned.")
        texts.append(_part_text(part))
    return "".join(texts)


def read_messages(turns: Any, unused_keys: list[str] | None = None) -> list[Message]:
    """Returns a file's turns as messages. Keys that hold something and are not read are added to `unused_keys`."""
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise BadRecord('a conversation must be a list of turns such as {"role": "user", "content": "Hello"}.')
    if len(turns) > MAX_MESSAGES:
        raise BadRecord(f"the conversation has {len(turns):,} turns, over the limit of {MAX_MESSAGES:,}. Split it.")
    messages: list[Message] = []
    for turn in turns:
        role = turn.get("role")
        content = turn.get("content")
        if len(turn) == 2 and role in ("system", "user", "assistant") and isinstance(content, str):
            messages.append({"role": role, "content": content})  # Most turns have nothing else to look for.
            continue
        turn_messages, read_keys = _read_turn({snake_case(key): value for key, value in turn.items()})
        messages += turn_messages
        if unused_keys is not None:
            filled_keys = [key for key, value in turn.items() if not is_blank(value)]
            unused_keys += [key for key in filled_keys if snake_case(key) not in read_keys]
    return messages


def read_tools(tools: Any) -> list[Any]:
    """Returns function definitions in OpenAI's wrapping."""
    if not tools:
        return []
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise BadRecord("tools must be a list of function definitions.")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]


def is_reply(message: Message) -> bool:
    """Whether this turn is one to learn."""
    if message["role"] != "assistant" or message.get("weight") == 0:
        return False
    return bool(message["content"].strip()) or "tool_calls" in message


def is_blank(value: Any) -> bool:
    """Whether a key holds nothing. Tables give every record every key, with such a value where it had none."""
    return value in (None, "", [], {})


def role_of(speaker: Any) -> str | None:
    return _ROLES.get(str(speaker).strip().lower())


def unknown_role(speaker: Any) -> str:
    return f"a turn has the role {str(speaker)[:40]!r}. Say whose turns are the replies, with --assistant NAME."


def _read_turn(turn: dict[str, Any]) -> tuple[list[Message], set[str]]:
    """Returns the turn's message, after one for each tool result among its parts, and the keys that were read."""
    speaker = str(turn.get("role") or turn.get("from") or "").strip()
    role = role_of(speaker)
    if not role:
        raise BadRecord(unknown_role(speaker))

    content_key = _content_key(turn)
    calls = _as_list(turn.get("tool_calls") or turn.get("function_call") or [])
    if content_key not in turn and not calls:
        raise BadRecord(f"a turn of {speaker} has no content. Its keys are: {', '.join(turn)[:200]}.")
    parts = _content_parts(turn.get(content_key), role)

    thoughts, reasoning_keys = _reasoning_under_keys(turn)
    texts = []
    results = []
    for part in parts:
        kind = _part_kind(part)
        if kind in _REASONING_PARTS:
            thoughts.append(_part_text(part))
        elif kind in _CALL_PARTS:
            calls = [*calls, part]
        elif kind == "tool_result":
            results.append(_tool_result(part))
        else:
            texts.append(content_text([part], "a turn"))

    message: Message = {"role": role, "content": "".join(texts)}
    if speaker.lower() == "function_call":  # ShareGPT writes the call as the turn's text.
        calls = _as_list(_parse_call_json(message["content"]))
        message["content"] = ""
    if calls:
        message["tool_calls"] = [_tool_call(call) for call in calls]
    # Some servers log the same reasoning under two keys.
    reasoning = "\n\n".join(dict.fromkeys(thought for thought in thoughts if thought.strip()))
    if reasoning:
        message["reasoning_content"] = reasoning
    if role != "assistant" and (calls or reasoning):
        raise BadRecord(f"a turn of {speaker} has reasoning or tool calls, which only a reply can have.")
    for key in ("name", "tool_call_id"):
        if turn.get(key):
            message[key] = as_text(turn[key], key)
    if role == "assistant":
        weight = _reply_weight(turn, parts)
        if weight != 1:
            message["weight"] = weight

    read_keys = {content_key, *reasoning_keys, *_ALWAYS_READ_KEYS}
    holds_only_results = bool(results) and not texts and role != "assistant"
    if holds_only_results:
        return results, read_keys
    return [*results, message], read_keys


def _content_key(turn: dict[str, Any]) -> str:
    """Returns the key that holds the turn's words. A refusal has them beside a content that is empty or null."""
    present = [key for key in _CONTENT_KEYS if turn.get(key) is not None]
    for key in present:
        if not is_blank(turn[key]):
            return key
    return present[0] if present else "content"


def _content_parts(content: Any, role: str) -> list[Any]:
    if not isinstance(content, list | dict):
        return [as_text(content, "content")]
    parts = _as_list(content)
    message_kinds = (*_TEXT_PARTS, "tool_result", "image", "image_url")
    has_message_parts = any(isinstance(part, dict) and _part_kind(part) in message_kinds for part in parts)
    if role == "tool" and not has_message_parts:  # This is the tool's own JSON value.
        return [json.dumps(content, ensure_ascii=False, default=str)]
    return parts


def _reasoning_under_keys(turn: dict[str, Any]) -> tuple[list[str], list[str]]:
    """Returns the reasoning that stands beside the turn's content, and the keys that had some."""
    thoughts: list[str] = []
    keys = []
    for key in (*REASONING_KEYS, *_LOGGED_REASONING_KEYS):
        texts = _reasoning_texts(turn.get(key))
        if not texts:
            continue
        keys.append(key)
        if key in REASONING_KEYS:
            thoughts.append("".join(texts))
        else:  # Routers log the blocks beside their joined text.
            joined = "".join(thoughts)
            thoughts += [text for text in texts if text.strip() not in joined]
    return thoughts, keys


def _reasoning_texts(value: Any) -> list[str]:
    """Returns the text of each block of reasoning. A switch and an encrypted block have none."""
    if isinstance(value, str):
        return [value] if value else []
    if isinstance(value, list):
        return [text for block in value for text in _reasoning_texts(block)]
    if isinstance(value, dict):
        for key in ("text", "thinking", "value", "content", "summary", "reasoningText"):
            if value.get(key):
                return _reasoning_texts(value[key])
    return []


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _part_kind(part: Any) -> str:
    """Returns a part's type. Gemini and Bedrock give none, and name the kind by the part's key."""
    if isinstance(part, str):
        return "text"
    if not isinstance(part, dict):
        return type(part).__name__
    if part.get("type"):
        return str(part["type"])
    if part.get("text") is not None:
        return "thinking" if part.get("thought") else "text"
    return ", ".join(key for key, value in part.items() if value is not None)


def _part_text(part: Any) -> str:
    if isinstance(part, str):
        return part
    for key in (_part_kind(part), "text", "value", "content", "summary"):
        if part.get(key) is not None:
            return content_text(part[key], "a turn")
    raise BadRecord(f"a part of a turn has no text. Its keys are: {', '.join(part)[:200]}.")


def _reply_weight(turn: dict[str, Any], parts: list[Any]) -> float:
    if str(turn.get("mask")).lower() in ("true", "false", "0", "1"):
        raise AmbiguousRecord(
            "a reply has a mask, which some tools set on what is learned and others on what is not. "
            'Rename it to "train" or to "masked".'
        )
    weight = _marked_weight(turn)
    are_parts_learned = {not isinstance(part, dict) or _marked_weight(part) > 0 for part in parts}
    is_partly_marked = len(are_parts_learned) > 1 or bool(turn.get("train_detail"))
    if weight and is_partly_marked:
        raise BadRecord("only a part of a reply is marked to be learned. Mark the whole reply, or remove the marks.")
    return 0 if are_parts_learned == {False} else weight


def _marked_weight(marked: dict[str, Any]) -> float:
    """Returns how much of a turn or a part is learned, by the strictest of its marks."""
    weights = []
    for key in MARK_KEYS:
        word = str(marked.get(key, "")).strip().lower()
        if word in ("", "none", "nan"):
            continue
        try:
            number = float(_WORDS_AS_NUMBERS.get(word, word))
        except ValueError:
            raise BadRecord(f"a reply's {key} must be true, false or a number, not {marked[key]!r:.60}.") from None
        if key in _SKIP_KEYS:
            weights.append(0.0 if number else 1.0)
        else:
            weights.append(max(number, 0.0))
    return min(weights, default=1)


def _tool_result(part: dict[str, Any]) -> Message:
    message = {"role": "tool", "content": content_text(part.get("content"), "a tool's result")}
    if part.get("tool_use_id"):
        message["tool_call_id"] = as_text(part["tool_use_id"], "tool_use_id")
    return message


def _tool_call(call: Any) -> dict[str, Any]:
    function = call
    if isinstance(call, dict) and call.get("function"):
        function = call["function"]
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRecord('a tool call must look like {"name": "search", "arguments": {...}}.')

    given = [function[key] for key in ("arguments", "parameters", "input", "args") if function.get(key)]
    arguments = given[0] if given else {}
    if isinstance(arguments, str):
        arguments = _parse_call_json(arguments)
    written = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    if call.get("id"):
        written["id"] = call["id"]
    return written


def _parse_call_json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise BadRecord(f"a tool call is not valid JSON ({error}).") from None
