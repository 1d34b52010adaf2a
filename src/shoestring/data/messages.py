"""OpenAI and ShareGPT turns, brought to the one form that chat templates take."""

import json
from typing import Any

from shoestring.data.records import BadRecord, Message

MAX_MESSAGES = 2000
REASONING_KEYS = ("reasoning_content", "thinking")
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
    # Tables give every turn every key, as null where it had none.
    return [_message({key.strip().lower(): value for key, value in turn.items()}) for turn in turns]


def role_of(speaker: Any) -> str | None:
    return _ROLES.get(str(speaker).strip().lower())


def unknown_role(speaker: Any) -> str:
    return f"a turn has the role {str(speaker)[:40]!r}. Say whose turns are the replies, with --assistant NAME."


def read_tools(tools: Any) -> list[Any]:
    if not isinstance(tools or [], list) or not all(isinstance(tool, dict) for tool in tools or []):
        raise BadRecord("tools must be a list of function definitions.")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools or []]


def _message(turn: dict[str, Any]) -> Message:
    speaker = str(turn.get("role") or turn.get("from") or "").strip()
    if not (role := role_of(speaker)):
        raise BadRecord(unknown_role(speaker))
    key = next((key for key in ("content", "value", "text") if turn.get(key) is not None), "content")
    content = _content(turn.get(key))
    calls = turn.get("tool_calls") or turn.get("function_call")
    if key not in turn and not calls:
        raise BadRecord(f"a turn of {speaker} has no content. Its keys are: {', '.join(turn)[:200]}.")
    if speaker.lower() == "function_call":
        content, calls = "", _parsed(content)
    message: Message = {"role": role, "content": content}
    if calls:
        message["tool_calls"] = [_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    message |= {key: as_text(turn[key], key) for key in ("name", "tool_call_id", *REASONING_KEYS) if turn.get(key)}
    if turn.get("weight") in (0, "0"):
        message["weight"] = 0
    return message


def _content(content: Any) -> str:
    if not isinstance(content, list):
        return as_text(content, "content")
    texts = [part.get("text") if isinstance(part, dict) else part for part in content]
    if not all(isinstance(text, str) for text in texts):
        raise BadRecord("a turn has a part that is not text, such as an image. Only text can be learned.")
    return "".join(texts)  # type: ignore[arg-type]


def _call(call: Any) -> dict[str, Any]:
    function = call.get("function") or call if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRecord('a tool call must look like {"name": "search", "arguments": {...}}.')
    arguments = function.get("arguments") or function.get("parameters") or {}
    function = {"name": function["name"], "arguments": _parsed(arguments) if isinstance(arguments, str) else arguments}
    return {"type": "function", "function": function} | ({"id": call["id"]} if call.get("id") else {})


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise BadRecord(f"a tool call is not valid JSON ({error}).") from None
