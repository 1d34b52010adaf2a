"""A conversation as the examples that teach it.

Each reply is learned after exactly the prompt that it would get at inference. While each prompt extends the example so
far, the example grows. A template that rewrites history breaks that chain, and the reply then starts another example.
"""

from functools import lru_cache
from typing import Any, NamedTuple

from shoestring.data.chat import Template
from shoestring.data.completions import Completion, shows_values
from shoestring.data.fitting import MARK, THINK, said
from shoestring.data.messages import REASONING_KEYS, is_reply
from shoestring.data.records import BadRecord, Conversation, Message, check_characters

MAX_CONVERSATION_CHARS = 4 * 2**20
_CHECKED_TURNS = 8  # Later replies of a frame are checked only if the text around them is new.
_PLAIN_KEYS = {"role", "content", "weight"}

Span = tuple[int, int]


class Passage(NamedTuple):
    """One example's text, and the characters at which each of its replies starts and stops."""

    text: str
    replies: list[Span]


class Splitter:
    def __init__(self, template: Template) -> None:
        self._template = template
        self._frames = lru_cache(256)(self._frame)

    def passages(self, conversation: Conversation) -> tuple[list[Passage], list[str]]:
        """The conversation's examples, and what was changed or left out to make them."""
        fitted, changes = self._template.forms.fit(conversation)
        passages = self._framed(fitted) or self._chained(fitted, changes)
        for passage in passages:
            check_characters(passage.text)
        return passages, list(dict.fromkeys(changes))

    def _framed(self, conversation: Conversation) -> list[Passage]:
        """Most conversations are their turns' words in a frame that follows from the roles, and need one rendering."""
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
            text, replies = frame[0], []
            for message, after in zip(messages, frame[1:], strict=True):
                words = message["content"].strip() if is_trimmed else message["content"]
                if is_reply(message):
                    replies.append((len(text), len(text) + len(words) + closer_chars))
                text += words + after
            if text == whole:
                return [Passage(whole, replies)]
        return []

    def _frame(self, roles: tuple[str, ...]) -> list[str]:
        """What stands around the turns, if each reply follows straight on its prompt and is never rewritten."""
        render, ending = self._template.try_render, self._template.ending
        marked = [{"role": role, "content": MARK} for role in roles]
        whole = render(marked)
        frame = whole.split(MARK)
        if len(frame) != len(roles) + 1 or ending.missing:
            return []
        checked = set()
        for index, role in enumerate(roles):
            surroundings = (roles[index - 1], frame[index], frame[index + 1])
            if role != "assistant" or (index > _CHECKED_TURNS and surroundings in checked):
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
        template, messages, tools = self._template, conversation.messages, conversation.tools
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

            earlier = passages.pop().replies if passages and prompt.startswith(passages[-1].text) else []
            passages.append(Passage(text, [*earlier, (len(prompt), len(text))]))
            # The reply that does not fit is kept, so that the conversation is counted as cut when rows are made.
            is_over = length.is_over(prompt)
            if is_over and follows_user:
                return passages

        if not passages:
            raise BadRecord("the chat template has no prompt for a reply that no user turn comes before. Add one.")
        # What the template writes after the last reply is kept too, unscored, where it leaves the example as it is.
        last = passages[-1]
        if unchecked == len(messages):
            whole = last.text if template.ending.missing else last.text + self._trailer(last.text)
        else:
            whole = template.try_render(messages, tools)
        if whole.startswith(last.text):
            passages[-1] = Passage(whole, last.replies)
        return passages

    def _is_unprompted(self, history: list[Message], tools: list[Any]) -> bool:
        if any(message["role"] == "user" for message in history):
            return False
        return MARK not in self._template.try_render([*history, said(MARK)], tools)

    def _trailer(self, text: str) -> str:
        ending = self._template.ending
        return ending.trailer if text.endswith(ending.closer) else ""

    def _check_turn(self, prompt: str, history: list[Message], tools: list[Any], index: int) -> list[str]:
        """Refuse a turn that is not learned and that the next prompt lacks. An unscored reply is only counted."""
        message = history[index]
        words = message["content"].strip()
        if message["role"] == "assistant":
            parts = [words, *(message.get(key) for key in REASONING_KEYS)]
            parts += [call["function"] for call in message.get("tool_calls", [])]
            if shows_values(prompt, parts):
                return []
            return ["with a part of an unscored reply that the template leaves out of later prompts"]
        if words in prompt:
            return []
        # The template may have quoted the text, or taken a switch such as /no_think out of it.
        marked = [*history[:index], message | {"content": MARK + words + MARK}, *history[index + 1 :]]
        if self._template.try_render(marked, tools, prompt=True).count(MARK) >= 2 or shows_values(prompt, words):
            return []
        raise BadRecord(
            f"the chat template leaves out a {message['role']} turn ({words[:40]!r}). "
            "Name another with --chat-template."
        )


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
        if not shows_values(prompt, name):
            raise BadRecord(f"the chat template leaves out the tool {name!r:.60}. Name another with --chat-template.")
