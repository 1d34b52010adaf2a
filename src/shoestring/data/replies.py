"""Splits a conversation into the examples that teach it.

Each reply is learned after exactly the prompt that it would get at inference. While each prompt extends the example so
far, the example grows. A template that rewrites history breaks that chain, and the reply then starts another example.
`Splitter` builds the examples, and `Completion` finds the text that the model must write for one reply.
"""

import re
from collections.abc import Iterator
from functools import cached_property, lru_cache
from os.path import commonprefix
from typing import Any, NamedTuple

from shoestring.data.chat_template import Template
from shoestring.data.fitting import END_THINK, MARK, THINK, as_thought, said, without_reasoning
from shoestring.data.records import REASONING_KEYS, BadRecord, Conversation, Message, check_characters, is_reply

MAX_CONVERSATION_CHARS = 4 * 2**20
_CHECKED_TURNS = 8  # Later replies of a frame are checked only if the text around them is new.
_PLAIN_KEYS = {"role", "content", "weight"}
_ANCHOR = "\ufdd2"  # This follows the last turn of a history, to line up two renderings that differ before it.
_WORD = re.compile("[A-Za-z0-9]+")  # No template's way of quoting changes these characters.
_QUOTES = ("`", '"', "'")
_SENTENCE_GOES_ON = re.compile(" [a-z]|[.,;:]")

Span = tuple[int, int]


class Passage(NamedTuple):
    """One example's text, and the characters at which each of its replies starts and stops."""

    text: str
    replies: list[Span]


class Splitter:
    """Makes the examples of conversations under one template."""

    def __init__(self, template: Template) -> None:
        self._template = template
        self._frames = lru_cache(256)(self._frame)

    def passages(self, conversation: Conversation) -> tuple[list[Passage], list[str]]:
        """Returns the conversation's examples, and what was changed or left out to make them."""
        fitted, changes = self._template.forms.fit(conversation)
        passages = self._framed(fitted) or self._chained(fitted, changes)
        for passage in passages:
            check_characters(passage.text)
        return passages, list(dict.fromkeys(changes))

    def _framed(self, conversation: Conversation) -> list[Passage]:
        """Returns the one example of a conversation that is its turns' words in a fixed frame, or else nothing.

        Most conversations are such, and then need one rendering instead of two for each reply.
        """
        messages = conversation.messages
        is_plain = all(message.keys() <= _PLAIN_KEYS and message["content"].strip() for message in messages)
        if conversation.tools or not is_plain:
            return []
        frame = self._frames(tuple(message["role"] for message in messages))
        if not frame:
            return []
        whole = self._template.render(messages)
        _check_size(whole)
        closer_chars = len(self._template.ending.closer)
        for is_trimmed in (False, True):
            text = frame[0]
            replies = []
            for message, after in zip(messages, frame[1:], strict=True):
                words = message["content"].strip() if is_trimmed else message["content"]
                if is_reply(message):
                    replies.append((len(text), len(text) + len(words) + closer_chars))
                text += words + after
            if text == whole:
                return [Passage(whole, replies)]
        return []

    def _frame(self, roles: tuple[str, ...]) -> list[str]:
        """Returns the texts around the turns, if each reply follows straight on its prompt and is never rewritten."""
        render = self._template.try_render
        ending = self._template.ending
        marked = [{"role": role, "content": MARK} for role in roles]
        whole = render(marked)
        frame = whole.split(MARK)
        if len(frame) != len(roles) + 1 or ending.missing:
            return []
        checked = set()
        for index, role in enumerate(roles):
            surroundings = (roles[index - 1], frame[index], frame[index + 1])
            is_known = index > _CHECKED_TURNS and surroundings in checked
            if role != "assistant" or is_known:
                continue
            checked.add(surroundings)
            prompt = render(marked[:index], prompt=True)
            through = prompt + MARK + ending.closer
            if not whole.startswith(through) or prompt.rstrip().endswith(THINK):
                return []
            if render(marked[: index + 1]) != through + ending.trailer:
                return []
        return frame

    def _chained(self, conversation: Conversation, changes: list[str]) -> list[Passage]:
        """Returns the examples of any conversation, by rendering each reply's prompt. It adds to `changes`."""
        template = self._template
        messages = conversation.messages
        tools = conversation.tools
        passages: list[Passage] = []
        length = _PromptLength(template)
        unchecked = 0  # The turns from this one on have not yet been found in a prompt or a reply.
        is_over = False
        for index, message in enumerate(messages):
            if not is_reply(message):
                continue
            # A template may drop the reasoning of a run of calls at the user's next turn, which shortens the prompt.
            follows_user = index > 0 and messages[index - 1]["role"] == "user"
            if is_over and not follows_user:
                unchecked = index + 1
                continue
            if self._is_unprompted(messages[:index], tools):
                changes.append("with a reply before the user's first turn, for which the template has no prompt")
                continue
            completion = Completion(template, messages[:index], tools, message)
            prompt = completion.prompt
            text = prompt + completion.text()
            _check_size(text)
            if not passages:
                _check_tools(prompt, tools)
            for turn in range(unchecked, index):
                changes += self._check_turn(prompt, messages[:index], tools, turn)
            unchecked = index + 1
            changes += completion.changes

            replies = [(len(prompt), len(text))]
            if passages and prompt.startswith(passages[-1].text):
                replies = passages.pop().replies + replies
            passages.append(Passage(text, replies))
            # The reply that does not fit is kept, so that the conversation is counted as cut when rows are made.
            is_over = length.is_over(prompt)
            if is_over and follows_user:
                return passages

        if not passages:
            raise BadRecord("the chat template has no prompt for a reply that no user turn comes before. Add one.")
        # What the template writes after the last reply is kept too, unscored, where it leaves the example as it is.
        last = passages[-1]
        whole = last.text
        if unchecked < len(messages):
            whole = template.try_render(messages, tools)
        elif not template.ending.missing and last.text.endswith(template.ending.closer):
            whole += template.ending.trailer
        if whole.startswith(last.text):
            passages[-1] = Passage(whole, last.replies)
        return passages

    def _is_unprompted(self, history: list[Message], tools: list[Any]) -> bool:
        """Whether a reply comes before any user turn, under a template that has no prompt for such a one."""
        if any(message["role"] == "user" for message in history):
            return False
        return MARK not in self._template.try_render([*history, said(MARK)], tools)

    def _check_turn(self, prompt: str, history: list[Message], tools: list[Any], index: int) -> list[str]:
        """Refuses a turn that is not learned and that the next prompt lacks. An unscored reply is only counted."""
        message = history[index]
        words = message["content"].strip()
        if message["role"] == "assistant":
            parts = [words, *(message.get(key) for key in REASONING_KEYS)]
            parts += [call["function"] for call in message.get("tool_calls", [])]
            if _shows_values(prompt, parts):
                return []
            return ["with a part of an unscored reply that the template leaves out of later prompts"]
        if words in prompt:
            return []
        # The template may have quoted the text, or taken a switch such as /no_think out of it.
        marked = [*history[:index], message | {"content": MARK + words + MARK}, *history[index + 1 :]]
        if self._template.try_render(marked, tools, prompt=True).count(MARK) >= 2 or _shows_values(prompt, words):
            return []
        raise BadRecord(
            f"the chat template leaves out a {message['role']} turn ({words[:40]!r}). "
            "Name another with --chat-template."
        )


class Completion:
    """The text that a model must write after a prompt in order to give one reply.

    Usually it is what the template adds to the prompt when the reply is the last turn. But a prompt may end with an
    open or an empty reasoning block that a finished turn lacks, and templates drop reasoning and the text beside a
    call. So each rendering is checked against the reply, and the last resort is to put the reply's own text into the
    template's frame. `changes` says for the summary what that took.
    """

    def __init__(self, template: Template, history: list[Message], tools: list[Any], reply: Message) -> None:
        self._template = template
        self._history = history
        self._tools = tools
        self._reply = reply
        self.changes: list[str] = []
        if history:
            self.prompt = template.render(history, tools, prompt=True)
        else:  # A greeting opens the conversation, and no template renders a prompt from nothing.
            self.prompt = template.render([said(MARK)], tools).partition(MARK)[0]
        self._is_thinking = self.prompt.rstrip().endswith(THINK)
        self._words = _words(reply, self._is_thinking)

    def text(self) -> str:
        """Returns the whole reply, up to and including the token that stops generation."""
        for text in self._candidates():
            if self._is_whole(text):
                return self._closed(text)
        self._template.render([*self._history, self._reply], self._tools)  # Its own refusal is the better message.
        lost = "the text or the arguments of a tool call" if "tool_calls" in self._reply else "a reply"
        raise BadRecord(f"the chat template cannot show {lost} after its prompt. Name another with --chat-template.")

    def _candidates(self) -> Iterator[str]:
        """Yields texts that may be the completion, from the template's own to those that depart from it most."""
        reply = self._reply
        words = self._words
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
        """Returns what the template adds to the prompt for this reply, or the empty string if it does more than add."""
        through = self._template.try_render([*self._history, reply], self._tools)
        if through.startswith(self.prompt):
            return through[len(self.prompt) :]
        if self._is_thinking and through.startswith(self.prompt.rstrip().removesuffix(THINK)):
            return ""
        opening = self._opening
        turn = self._last_turn(reply)
        return turn[len(opening) :] if turn.startswith(opening) else ""

    @cached_property
    def _opening(self) -> str:
        """What the prompt has after the history's last words."""
        return self._last_turn(None)

    def _last_turn(self, reply: Message | None) -> str:
        """Returns what follows the history's last words: the rest of the prompt, or else this reply."""
        if not self._history:
            return self.prompt if reply is None else self._template.try_render([reply], self._tools)
        *earlier, last = self._history
        messages = [*earlier, last | {"content": last["content"] + _ANCHOR}]
        if reply:
            messages.append(reply)
        return self._template.try_render(messages, self._tools, prompt=reply is None).rpartition(_ANCHOR)[2]

    def _framed(self, frame: Message) -> str:
        """Returns the reply's own text, put where the template has the mark, or else before the calls."""
        opening = self._opening
        turn = self._last_turn(frame)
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

        thought = self._words.thought
        answer = self._words.answer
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
        mentioned_tags = words.answer.count(END_THINK) + words.reasoning.count(END_THINK)
        closing_tags = text.count(END_THINK) - mentioned_tags
        if closing_tags > 1:
            return False
        if self._is_thinking and (closing_tags < 1 or text.lstrip().startswith(THINK)):
            return False
        calls = [call["function"] for call in self._reply.get("tool_calls", [])]
        if calls and not self._template.forms.shows_call_names:
            return _shows_values(text, [call["arguments"] for call in calls])
        return _shows_values(text, calls)

    def _closed(self, text: str) -> str:
        ending = self._template.call_ending if "tool_calls" in self._reply else self._template.ending
        text = text.removesuffix(ending.trailer)
        if text.endswith(ending.stop):
            return text
        return text + (ending.missing or ending.stop)


class _Words(NamedTuple):
    """A reply's text, whether its reasoning came under a key or between tags."""

    reasoning: str
    answer: str
    thought: str  # This is the reasoning with its tags, spaced as in the data. It is empty if there is none.


class _PromptLength:
    """Tells when a conversation's growing prompts pass the limit, and tokenizes only a few of them to do so."""

    def __init__(self, template: Template) -> None:
        self._template = template
        self._fitting_bytes = template.max_tokens  # A token holds at least one byte.

    def is_over(self, prompt: str) -> bool:
        check_characters(prompt)
        size_bytes = len(prompt.encode())
        if size_bytes < self._fitting_bytes:
            return False
        room_tokens = self._template.max_tokens - len(self._template.encoder.ids(prompt))
        if room_tokens > 0:
            self._fitting_bytes = size_bytes + room_tokens
        return room_tokens <= 0


def _check_size(text: str) -> None:
    if len(text) > MAX_CONVERSATION_CHARS:
        raise BadRecord(f"the conversation is over the limit of {MAX_CONVERSATION_CHARS // 2**20} MiB. Split it.")


def _check_tools(prompt: str, tools: list[Any]) -> None:
    for tool in tools:
        name = tool["function"].get("name") if isinstance(tool["function"], dict) else None
        if not _shows_values(prompt, name):
            raise BadRecord(f"the chat template leaves out the tool {name!r:.60}. Name another with --chat-template.")


def _shows_values(text: str, value: Any) -> bool:
    """Whether the words of every string in a JSON value are in the text, however the template has quoted them."""
    if isinstance(value, dict):
        return _shows_values(text, list(value.values()))
    if isinstance(value, list):
        return all(_shows_values(text, item) for item in value)
    if not isinstance(value, str) or value in text:
        return True
    return all(word in text for word in set(_WORD.findall(value)))


def _words(reply: Message, is_thinking: bool) -> _Words:
    """Parts a reply into reasoning and answer. `is_thinking` says that the prompt has opened a reasoning block."""
    content = reply["content"]
    for key in REASONING_KEYS:
        if key in reply:
            return _Words(reply[key], content, as_thought(reply[key]))
    before, found, after = content.partition(END_THINK)
    opens_block = before.lstrip().startswith(THINK)
    # A reply that was logged after a prompt which opens the block has only the closing tag. One that speaks of the tags
    # has them in quotes, or as a word within a sentence.
    is_quoted = before.endswith(_QUOTES) and after.startswith(_QUOTES)
    is_in_sentence = before.endswith(" ") and _SENTENCE_GOES_ON.match(after)
    only_closes_block = is_thinking and THINK not in before and not is_quoted and not is_in_sentence
    if not found or not (opens_block or only_closes_block):
        return _Words("", content, "")
    reasoning = before.strip().removeprefix(THINK).strip()
    answer = after.lstrip()
    thought = content[: len(content) - len(answer)]
    return _Words(reasoning, answer, thought)
