"""The text that a model must write after a prompt in order to give one reply.

Usually it is what the template adds to the prompt when the reply is the last turn. But a prompt may end with an open or
an empty reasoning block that a finished turn lacks, and templates drop reasoning and the text beside a call. So each
rendering is checked against the reply, and the last resort is to put the reply's own text into the template's frame.
"""

import re
from collections.abc import Iterator
from os.path import commonprefix
from typing import Any, NamedTuple

from shoestring.data.chat import Template
from shoestring.data.fitting import END_THINK, MARK, THINK, as_thought, said, without_reasoning
from shoestring.data.messages import REASONING_KEYS
from shoestring.data.records import BadRecord, Message

_ANCHOR = "\ufdd2"  # This follows the last turn of a history, to line up two renderings that differ before it.
_WORD = re.compile("[A-Za-z0-9]+")  # No template's way of quoting changes these characters.


class _Words(NamedTuple):
    """A reply's text, whether its reasoning came under a key or between tags."""

    reasoning: str
    answer: str
    thought: str  # This is the reasoning with its tags, spaced as in the data. It is empty if there is none.


class Completion:
    """One reply, after the turns before it."""

    def __init__(self, template: Template, history: list[Message], tools: list[Any], reply: Message) -> None:
        self._template, self._history, self._tools, self._reply = template, history, tools, reply
        self.changes: list[str] = []
        if history:
            self.prompt = template.render(history, tools, prompt=True)
        else:  # A greeting opens the conversation, and no template renders a prompt from nothing.
            self.prompt = template.render([said(MARK)], tools).partition(MARK)[0]
        self._is_thinking = self.prompt.rstrip().endswith(THINK)
        self._words = _words(reply, self._is_thinking)

    def text(self) -> str:
        """The whole reply, up to and including the token that stops generation."""
        for text in self._candidates():
            if self._is_whole(text):
                return self._closed(text)
        self._template.render([*self._history, self._reply], self._tools)  # Its own refusal is the better message.
        lost = "the text or the arguments of a tool call" if "tool_calls" in self._reply else "a reply"
        raise BadRecord(f"the chat template cannot show {lost} after its prompt. Name another with --chat-template.")

    def _candidates(self) -> Iterator[str]:
        reply, words = self._reply, self._words
        yield self._after_prompt(reply)

        bare = without_reasoning(reply) | {"content": words.answer}
        key = self._template.forms.reasoning_key(reply)
        if key and (words.reasoning or self._is_thinking):
            # With no reasoning, the mark makes the template close the block that the prompt has opened.
            yield self._after_prompt(bare | {key: words.reasoning or MARK}).replace(MARK, "")

        if words.answer.strip():
            yield self._framed(bare | {"content": MARK})
        if "tool_calls" in reply:
            if key and words.answer.strip():
                self.changes = ["with the text beside a call learned as reasoning, since the template drops it"]
                reasoning = f"{words.reasoning}\n\n{words.answer}".strip()
                yield self._after_prompt(bare | {"content": "", key: reasoning})
            yield self._framed(bare | {"content": ""})

    def _after_prompt(self, reply: Message) -> str:
        """What the template adds to the prompt for this reply, or the empty string if it does more than add."""
        through = self._template.try_render([*self._history, reply], self._tools)
        if through.startswith(self.prompt):
            return through[len(self.prompt) :]
        if self._is_thinking and through.startswith(self.prompt.rstrip().removesuffix(THINK)):
            return ""
        opening, turn = self._last_turn(None), self._last_turn(reply)
        return turn[len(opening) :] if turn.startswith(opening) else ""

    def _last_turn(self, reply: Message | None) -> str:
        """What follows the history's last words: the rest of the prompt, or else this reply."""
        if not self._history:
            return self.prompt if reply is None else self._template.try_render([reply], self._tools)
        *earlier, last = self._history
        messages = [*earlier, last | {"content": last["content"] + _ANCHOR}, *([reply] if reply else [])]
        return self._template.try_render(messages, self._tools, prompt=reply is None).rpartition(_ANCHOR)[2]

    def _framed(self, frame: Message) -> str:
        """The reply's own text, put where the template has the mark, or else before the calls."""
        opening, turn = self._last_turn(None), self._last_turn(frame)
        header = self._last_turn(said(MARK)).partition(MARK)[0]
        if turn.startswith(opening) and not self._is_thinking:
            body = turn[len(opening) :]
            can_open_with_text = not header.removeprefix(opening).strip()
        else:
            shared = len(commonprefix([header, turn]))  # noqa: RUF071
            if header[shared:].strip():
                return ""
            body = turn[shared:]
            can_open_with_text = True

        thought, answer = self._words.thought, self._words.answer
        self.changes = []
        if self._is_thinking:
            already_written = self.prompt[self.prompt.rindex(THINK) :]
            thought = (thought or as_thought("")).lstrip()
            thought = thought.removeprefix(THINK).removeprefix(already_written.removeprefix(THINK))
        elif thought and self.prompt.rstrip().endswith(END_THINK):
            self.changes.append("with reasoning after the prompt's empty block, since the template turns thinking off")

        if MARK in body and not can_open_with_text:
            return body.replace(MARK, thought + answer)
        if MARK in body:
            return thought + body.replace(MARK, answer)
        if frame["content"] or not can_open_with_text:
            return ""
        if answer.strip():
            self.changes.append("with the text beside a call put before it, since the template drops it")
            answer += "\n"
        return thought + answer + body

    def _is_whole(self, text: str) -> bool:
        """Whether this holds all of the reply, and its reasoning block opens and closes once."""
        words = self._words
        if not text or words.reasoning.strip() not in text or words.answer.strip() not in text:
            return False
        if text.count(END_THINK) > 1 + words.answer.count(END_THINK) + words.reasoning.count(END_THINK):
            return False
        if self._is_thinking and (END_THINK not in text or text.lstrip().startswith(THINK)):
            return False
        calls = [call["function"] for call in self._reply.get("tool_calls", [])]
        if calls and not self._template.forms.shows_call_names:
            return shows_values(text, [call["arguments"] for call in calls])
        return shows_values(text, calls)

    def _closed(self, text: str) -> str:
        ending = self._template.call_ending if "tool_calls" in self._reply else self._template.ending
        text = text.removesuffix(ending.trailer)
        if text.endswith(ending.stop):
            return text
        return text + (ending.missing or ending.stop)


def shows_values(text: str, value: Any) -> bool:
    """Whether the words of every string in a JSON value are in the text, however the template has quoted them."""
    if isinstance(value, dict):
        return shows_values(text, list(value.values()))
    if isinstance(value, list):
        return all(shows_values(text, item) for item in value)
    if not isinstance(value, str) or value in text:
        return True
    return all(word in text for word in set(_WORD.findall(value)))


def _words(reply: Message, is_thinking: bool) -> _Words:
    content = reply["content"]
    for key in REASONING_KEYS:
        if key in reply:
            return _Words(reply[key], content, as_thought(reply[key]))
    before, found, after = content.partition(END_THINK)
    # A reply that was logged after a prompt which opens the block has only the closing tag.
    if not found or not (is_thinking or before.lstrip().startswith(THINK)):
        return _Words("", content, "")
    answer = after.lstrip()
    return _Words(before.strip().removeprefix(THINK).strip(), answer, content[: len(content) - len(answer)])
