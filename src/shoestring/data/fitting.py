"""Rewrites a conversation into the forms that a chat template shows.

Templates drop what they have no place for without a word. Each question about a template is answered once, by
rendering a trial conversation and looking for its text in the result.
"""

import json
import re
from collections.abc import Callable
from functools import cached_property
from itertools import groupby, product
from typing import Any, NamedTuple

from shoestring.data.records import REASONING_KEYS, BadRecord, Conversation, Message, read_messages, read_tools
from shoestring.data.text import Encoder

MARK = "\ufdd1"  # This stands in for a turn's text, to show where the template puts it.
ASK = {"role": "user", "content": "?"}
PROBE_TOOLS = read_tools(
    [{"name": "probe_name", "description": "?", "parameters": {"type": "object", "properties": {}}}]
)
THINK, END_THINK = "<think>", "</think>"
_STRICT_ID = re.compile("[a-zA-Z0-9]{9}")  # Mistral's templates take no other.


class CallForm(NamedTuple):
    """What a template needs in order to show a call and its result."""

    needs_ids: bool
    needs_json_text: bool


class Forms:
    """What one template has a place for. `render` returns the empty string for a conversation that it refuses."""

    def __init__(self, render: Callable[..., str], encoder: Encoder) -> None:
        self._render = render
        self._encoder = encoder

    def fit(self, conversation: Conversation) -> tuple[Conversation, list[str]]:
        """Writes into the turns what this template would drop or refuse. Returns the result, and what was changed."""
        messages = [self._escaped_turn(message) for message in conversation.messages]
        tools = self._escaped(conversation.tools)
        changes: list[str] = []
        if any("tool_calls" in message or message["role"] == "tool" for message in messages):
            messages = self._fit_calls(messages, changes)
        if any("reasoning_content" in message for message in messages):
            messages = [self._fit_reasoning(message, changes) for message in messages]
        if tools and not self._takes_tools:
            listed = "<tools>\n" + "\n".join(map(_json, tools)) + "\n</tools>"
            if messages[0]["role"] == "system":
                listed = f"{messages[0]['content']}\n\n{listed}"
                messages = messages[1:]
            messages = [{"role": "system", "content": listed}, *messages]
            tools = []
            changes.append("with their tools listed in the system turn, since the template has no place for them")
        return Conversation(self._fit_prompts(messages, changes), tools), changes

    def reasoning_key(self, reply: Message) -> str | None:
        """Returns the key under which the template takes this reply's reasoning."""
        return self._call_reasoning_key if "tool_calls" in reply else self._reasoning_key

    def probe_calls(self, count: int, form: CallForm | None = None) -> list[Message]:
        """Returns a question, a reply that makes `count` calls, and their results."""
        calls = [{"name": "probe_name", "arguments": {"n": f"probe_value{n}"}} for n in range(count)]
        results = [{"role": "tool", "content": f"probe_result{n}"} for n in range(count)]
        messages = read_messages([ASK, {"role": "assistant", "tool_calls": calls}, *results])
        return _in_form(messages, form or self.calls or CallForm(needs_ids=False, needs_json_text=False))

    @cached_property
    def calls(self) -> CallForm | None:
        """The first form in which the template shows a call, with its arguments encoded once, and its result."""
        for needs_ids, needs_json_text in product((False, True), repeat=2):
            form = CallForm(needs_ids, needs_json_text)
            text = self._render(self.probe_calls(1, form), PROBE_TOOLS, prompt=True)
            is_mangled = "{'n'" in text or '\\"probe_value' in text
            if "probe_value" in text and "probe_result" in text and not is_mangled:
                return form
        return None

    @cached_property
    def shows_call_names(self) -> bool:
        return "probe_name" in self._render(self.probe_calls(1)[:2])

    def _fit_calls(self, messages: list[Message], changes: list[str]) -> list[Message]:
        if not self.calls:
            changes.append("with tool calls written as <tool_call> text, since the template has no form for them")
            return _calls_as_text(messages)
        if any(len(message.get("tool_calls", [])) > 1 for message in messages) and not self._takes_several_calls:
            changes.append("with calls made one at a time, since the template takes one in a turn")
            messages = _one_call_a_turn(messages)
        return _in_form(messages, self.calls)

    def _fit_reasoning(self, message: Message, changes: list[str]) -> Message:
        reasoning = message.get("reasoning_content")
        if not reasoning:
            return message
        bare = without_reasoning(message)
        key = self.reasoning_key(message)
        if not key:
            changes.append("with reasoning written as <think> text, since the template has no place for it")
            return bare | {"content": as_thought(reasoning) + message["content"]}
        if "tool_calls" in message and message["content"].strip() and not self._takes_all_beside_a_call:
            changes.append("with the text beside a call joined to the reasoning, since the template shows only one")
            return bare | {key: f"{reasoning}\n\n{message['content']}", "content": ""}
        return bare | {key: reasoning}

    def _fit_prompts(self, messages: list[Message], changes: list[str]) -> list[Message]:
        """Joins system and user turns to their neighbours where the template has no place for them apart."""
        fitted: list[Message] = []
        for message in messages:
            must_join = False
            if message["role"] == "system" and not self._takes_system_after(fitted):
                must_join = True
                is_opening = all(earlier["role"] == "system" for earlier in fitted)
                if not (is_opening and self._takes_system):
                    message = {"role": "user", "content": message["content"], "was_system": True}
                    changes.append("with a system turn written into the user's, since the template has no place for it")
            previous = fitted[-1] if fitted else {"role": None}
            if previous["role"] != message["role"]:
                fitted.append(message)
                continue
            if "was_system" in previous:
                must_join = True
            if not must_join and message["role"] == "user" and not self._takes_two_user_turns:
                must_join = True
                changes.append("with user turns joined, since the template wants turns to alternate")
            if must_join:
                fitted[-1] = {"role": message["role"], "content": f"{previous['content']}\n\n{message['content']}"}
            else:
                fitted.append(message)
        return fitted

    def _takes_system_after(self, earlier: list[Message]) -> bool:
        if not earlier:
            return self._takes_system
        if any(message["role"] == "system" for message in earlier):
            return self._takes_several_systems
        return self._takes_late_system

    @cached_property
    def _takes_late_system(self) -> bool:
        return MARK in self._render([ASK, said("!"), {"role": "system", "content": MARK}, ASK], prompt=True)

    @cached_property
    def _takes_system(self) -> bool:
        return MARK in self._render([{"role": "system", "content": MARK}, ASK], prompt=True)

    @cached_property
    def _takes_several_systems(self) -> bool:
        system = {"role": "system", "content": MARK}
        return self._render([system, system, ASK, said("!"), system, ASK], prompt=True).count(MARK) >= 3

    @cached_property
    def _takes_two_user_turns(self) -> bool:
        return self._render([ASK | {"content": MARK}] * 2, prompt=True).count(MARK) >= 2

    @cached_property
    def _takes_tools(self) -> bool:
        return "probe_name" in self._render([ASK], PROBE_TOOLS, prompt=True)

    @cached_property
    def _takes_several_calls(self) -> bool:
        text = self._render(self.probe_calls(2), PROBE_TOOLS, prompt=True)
        return "probe_value0" in text and "probe_value1" in text

    @cached_property
    def _reasoning_key(self) -> str | None:
        return self._find_reasoning_key(said("!"))

    @cached_property
    def _call_reasoning_key(self) -> str | None:
        _, called, _ = self.probe_calls(1)
        return self._find_reasoning_key(called)

    def _find_reasoning_key(self, reply: Message) -> str | None:
        for key in REASONING_KEYS:
            if MARK in self._render([ASK, reply | {key: MARK}]):
                return key
        return None

    @cached_property
    def _takes_all_beside_a_call(self) -> bool:
        called = self.probe_calls(1)[1] | {"content": MARK, str(self._call_reasoning_key): MARK}
        return self._render([ASK, called]).count(MARK) >= 2

    def _escaped_turn(self, message: Message) -> Message:
        """Escapes special tokens in a turn. The tags around a reply's reasoning are part of its form, and stay."""
        if len(message) == 2 and not self._encoder.holds_special(message["content"]):
            return message  # Most turns are a role and plain words.
        escaped = {key: value if key == "role" else self._escaped(value) for key, value in message.items()}
        if message["role"] == "assistant" and END_THINK in message["content"]:
            before, _, answer = message["content"].partition(END_THINK)
            pieces = [self._encoder.escape_special_tokens(piece) for piece in before.split(THINK, 1)]
            escaped["content"] = THINK.join(pieces) + END_THINK + self._encoder.escape_special_tokens(answer)
        return escaped

    def _escaped(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._encoder.escape_special_tokens(value)
        if isinstance(value, dict):
            return {self._encoder.escape_special_tokens(key): self._escaped(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._escaped(item) for item in value]
        return value


def said(text: str) -> Message:
    return {"role": "assistant", "content": text}


def as_thought(reasoning: str) -> str:
    return f"{THINK}\n{reasoning.strip()}\n{END_THINK}\n\n"


def without_reasoning(message: Message) -> Message:
    return {key: value for key, value in message.items() if key not in REASONING_KEYS}


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _in_form(messages: list[Message], form: CallForm) -> list[Message]:
    if form.needs_ids:
        messages = _with_ids(messages)
    if form.needs_json_text:
        messages = [_arguments_as_text(message) for message in messages]
    return messages


def _with_ids(messages: list[Message]) -> list[Message]:
    """Gives each call an id that any template accepts, and each result the id and name of its call."""
    written = []
    waiting: list[tuple[Any, dict[str, Any]]] = []  # Each unanswered call is kept with the id that the data gave it.
    call_number = 0
    for message in messages:
        if "tool_calls" in message:
            waiting = []
            for call in message["tool_calls"]:
                call_number += 1
                is_accepted = isinstance(call.get("id"), str) and _STRICT_ID.fullmatch(call["id"])
                waiting.append((call.get("id"), call if is_accepted else call | {"id": f"call{call_number:05}"}))
            message = message | {"tool_calls": [call for _, call in waiting]}
        elif message["role"] == "tool" and waiting:
            given = [(given_id, call["function"]["name"]) for given_id, call in waiting]
            _, call = waiting.pop(_answered(given, message))
            message = {"name": call["function"]["name"]} | message | {"tool_call_id": call["id"]}
        written.append(message)
    return written


def _answered(calls: list[tuple[Any, str]], result: Message) -> int:
    """Returns the index of the call that a result answers: that with its id, or else its name, or else the first."""
    for index, (call_id, _) in enumerate(calls):
        if call_id and str(call_id) == result.get("tool_call_id"):
            return index
    for index, (_, name) in enumerate(calls):
        if name == result.get("name"):
            return index
    return 0


def _one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Follows each of a turn's calls with its own result. The turn's text and reasoning stay with the first call."""
    written: list[Message] = []
    for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
        turns = list(run)
        calls = list(written[-1].get("tool_calls", [])) if written else []
        if not is_result or len(calls) != len(turns):
            written += turns
            continue
        reply = written.pop()
        for result in turns:
            given = [(call.get("id"), call["function"]["name"]) for call in calls]
            call = calls.pop(_answered(given, result))
            written += [reply | {"tool_calls": [call]}, result]
            reply = without_reasoning(reply) | {"content": ""}
    if any(len(message.get("tool_calls", [])) > 1 for message in written):
        raise BadRecord(
            "a reply makes several tool calls, and the chat template takes one at a time. "
            "Give each call its result, so that they can be learned in turn."
        )
    return written


def _arguments_as_text(message: Message) -> Message:
    calls = [
        call | {"function": call["function"] | {"arguments": _json(call["function"]["arguments"])}}
        for call in message.get("tool_calls", [])
    ]
    return message | {"tool_calls": calls} if calls else message


def _calls_as_text(messages: list[Message]) -> list[Message]:
    """Writes calls into their reply's text, and each run of results into one turn of the user."""
    written: list[Message] = []
    follows_result = False
    for message in messages:
        is_result = message["role"] == "tool"
        calls = [f"<tool_call>\n{_json(call['function'])}\n</tool_call>" for call in message.get("tool_calls", [])]
        if is_result:
            content = f"<tool_response>\n{message['content']}\n</tool_response>"
            if follows_result:
                content = written.pop()["content"] + "\n" + content
            message = {"role": "user", "content": content}
        elif calls:
            content = "\n".join(text for text in (message["content"], *calls) if text)
            message = {key: value for key, value in message.items() if key != "tool_calls"} | {"content": content}
        written.append(message)
        follows_result = is_result
    return written
