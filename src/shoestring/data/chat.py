"""Rendering a conversation with a chat template, and finding the replies in the result.

The text is always the template's rendering of the whole conversation. A reply is found by its characters, from where
the prompt for it ends to its end-of-turn token, so templates need no markers and merges across a seam do no harm.
"""

import json
import re
from datetime import date
from functools import cached_property, lru_cache
from os.path import commonprefix
from pathlib import Path
from typing import Any, NamedTuple

from shoestring.data.messages import REASONING_KEYS, read_messages, read_tools
from shoestring.data.records import BadRecord, Conversation, Message, check_characters
from shoestring.data.tokens import Encoder, any_of
from shoestring.errors import UserError

MAX_CONVERSATION_CHARS = 4 * 2**20
TEMPLATE_DAY = date(2024, 7, 26)  # for "today" in training, since a run must get the same tokens whenever it resumes
_TODAY = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
_TURNS = "{%% for m in messages %%}%s{%% endfor %%}{%% if add_generation_prompt %%}%s{%% endif %%}"
_EOS = "(eos_token if m.role == 'assistant' else '')"
BUILT_IN = {
    "chatml": _TURNS
    % (r"{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}", r"{{ '<|im_start|>assistant\n' }}"),
    "headings": _TURNS
    % (rf"{{{{ '### ' + m.role.title() + ':\n' + m.content + {_EOS} + '\n' }}}}", r"{{ '### Assistant:\n' }}"),
    "plain": _TURNS % (f"{{{{ m.content + {_EOS} }}}}", ""),
}
_MARK = "\ufdd1"  # stands in for a turn's text, to see where the template puts it
_ASK, _ANSWER = {"role": "user", "content": "?"}, {"role": "assistant", "content": "!"}

_SCAFFOLD_CHARS = 64  # what a template may write before one reply and not another, such as an empty <think> block
_LONG_TURNS = 8

Span = tuple[int, int]


class _Ending(NamedTuple):
    """What a template writes after the last reply."""

    closer: str  # ends the turn, and is learned
    trailer: str
    is_token: bool


class Template:
    def __init__(
        self,
        tokenizer: Any,
        encoder: Encoder,
        choice: str | None = None,
        day: date | None = None,
        row_tokens: int = 8192,
    ) -> None:
        self.max_tokens = max(row_tokens, 8192)
        self.tokenizer, self.encoder = tokenizer, encoder
        if choice is None and not tokenizer.chat_template:
            choice = "headings"  # a base model knows EOS, but was never trained on ChatML's tokens
        self.name = choice or "the model's own"
        self.source: Any = tokenizer.chat_template  # a few models have several, by name
        if choice in BUILT_IN:
            self.source = ("{{ bos_token }}" if encoder.bos == [tokenizer.bos_token_id] else "") + BUILT_IN[choice]
        elif choice:
            try:
                self.source = Path(choice).expanduser().read_text("utf-8-sig")
            except (OSError, UnicodeError) as error:
                raise UserError(
                    f"--chat-template takes a UTF-8 file or one of {', '.join(BUILT_IN)}: {error}"
                ) from None
        self.dated_source = self.source
        if day and isinstance(self.source, str):
            self.dated_source = _TODAY.sub(lambda call: repr(day.strftime(call[2])), self.source)
        self._frames = lru_cache(256)(self._frame)

    def render(self, messages: list[Message], tools: list[Any] | None = None, prompt: bool = False) -> str:
        source = self.dated_source if isinstance(self.source, str) else None
        try:
            return self.tokenizer.apply_chat_template(
                messages, tools or None, chat_template=source, add_generation_prompt=prompt, tokenize=False
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise BadRecord(f"the chat template refuses this conversation: {str(error)[:200].rstrip('.')}.") from None

    @property
    def stop_token_ids(self) -> list[int]:
        """The tokens that end a reply or a tool call."""
        return self.encoder.ids(self._ending.closer)[-1:] if self._ending.is_token else []

    def fit(self, conversation: Conversation) -> tuple[Conversation, list[str]]:
        """The conversation with what this template would drop or refuse written into its turns, and what that was."""
        messages, tools = self._guarded(conversation.messages), self._guarded(conversation.tools)
        changes = []
        if any("tool_calls" in message or message["role"] == "tool" for message in messages):
            if self._arguments_as is None:
                messages = _calls_as_text(messages)
                changes.append("with tool calls written as <tool_call> text, since the template has no form for them")
            elif self._arguments_as is str:
                messages = [_arguments_as_text(message) for message in messages]
        if tools and not self._takes_tools:
            listed = "<tools>\n" + "\n".join(map(_json, tools)) + "\n</tools>"
            system = messages.pop(0)["content"] + "\n\n" if messages[0]["role"] == "system" else ""
            messages, tools = [{"role": "system", "content": system + listed}, *messages], []
            changes.append("with their tools listed in the system turn, since the template has no place for them")
        if [message["role"] for message in messages[:2]] == ["system", "user"] and not self._takes_system:
            messages[:2] = [{"role": "user", "content": f"{messages[0]['content']}\n\n{messages[1]['content']}"}]
            changes.append("with the system turn put before the user's, since the template has no place for it")
        return Conversation(messages, tools), changes

    def text_and_replies(self, conversation: Conversation) -> tuple[str, list[Span], list[str]]:
        fitted, changes = self.fit(conversation)
        messages = fitted.messages
        whole = self.render(messages, fitted.tools)
        check_characters(whole)
        if len(whole) > MAX_CONVERSATION_CHARS:
            raise BadRecord(f"the conversation is over the limit of {MAX_CONVERSATION_CHARS // 2**20} MiB. Split it.")
        if not (spans := self._framed_replies(fitted, whole)):
            for index in (index for index, message in enumerate(messages) if is_reply(message)):
                spans.append(self._reply(fitted, index, whole, spans[-1][1] if spans else 0))
        if spans and not self._ending.is_token:  # no token ends a turn, so the model has to learn EOS to stop
            whole = whole[: spans[-1][1]] + self.tokenizer.eos_token
            spans[-1] = spans[-1][0], len(whole)
        if any(message[key].strip() not in whole for message in messages for key in REASONING_KEYS if key in message):
            changes.append("with reasoning that the template leaves out")
        return whole, spans, changes

    def _framed_replies(self, conversation: Conversation, whole: str) -> list[Span]:
        """Most conversations are their turns' words in a frame that follows from the roles, and need no more search."""
        messages = conversation.messages
        is_plain = all(message.keys() == _ASK.keys() and message["content"].strip() for message in messages)
        if conversation.tools or not is_plain or len(messages) > 2 * _LONG_TURNS:
            return []
        if not (frame := self._frames(tuple(message["role"] for message in messages))):
            return []
        (text, *between), spans = frame, []
        for message, after in zip(messages, between, strict=True):
            if message["role"] == "assistant":
                spans.append((len(text), len(text) + len(message["content"]) + len(self._ending.closer)))
            text += message["content"] + after
        return spans if text == whole else []

    def _frame(self, roles: tuple[str, ...]) -> list[str]:
        """What stands around the turns, if each reply follows straight on its prompt and is never rewritten."""
        marked = [{"role": role, "content": _MARK} for role in roles]
        whole = self._try(marked)
        for index in (index for index, role in enumerate(roles) if role == "assistant"):
            through = self._try(marked[:index], prompt=True) + _MARK + self._ending.closer + self._ending.trailer
            if through != self._try(marked[: index + 1]) or not whole.startswith(through):
                return []
        return whole.split(_MARK) if whole.count(_MARK) == len(roles) else []

    def _reply(self, conversation: Conversation, index: int, whole: str, earliest: int) -> Span:
        messages, tools = conversation.messages, conversation.tools
        follows_on = index > _LONG_TURNS and is_reply(messages[index - 2]) and messages[index - 1]["role"] == "user"
        if follows_on and (span := self._reply_alone(messages[index - 1 : index + 1], whole, earliest)):
            return span
        prompt = self.render(messages[:index], tools, prompt=True) if index else _MARK
        through = whole if index == len(messages) - 1 else self.render(messages[: index + 1], tools)
        if through.startswith(prompt) and (reply := through[len(prompt) :].removesuffix(self._ending.trailer)):
            if whole.startswith(through):
                return len(prompt), len(prompt) + len(reply)
            if "tool_calls" in messages[index] and (moved := whole.find(reply, earliest)) >= 0:
                return moved, moved + len(reply)
        # The template rewrites turns as the conversation grows. The reply is what changes when it alone is replaced.
        marked = [*messages[:index], _ANSWER | {"content": _MARK}, *messages[index + 1 :]]
        before, found, after = self.render(marked, tools).partition(_MARK)
        start = len(prompt if whole.startswith(prompt) else commonprefix([before, whole]))  # noqa: RUF071
        end = len(whole) - len(after)
        if not (found and whole.endswith(after) and earliest <= start <= end and len(before) - start < _SCAFFOLD_CHARS):
            raise BadRecord(f"cannot find turn {index + 1} in the template's text. Name another with --chat-template.")
        other_token = self._ending.is_token and self._added_token.match(after)
        closer = other_token[0] if other_token and not after.startswith(self._ending.closer) else self._ending.closer
        return start, end + (len(closer) if after.startswith(closer) else 0)

    def _reply_alone(self, exchange: list[Message], whole: str, earliest: int) -> Span | None:
        """Rendering all that precedes each reply takes quadratic time. Most exchanges look the same on their own."""
        prompt, through = self._try(exchange[:1], prompt=True), self._try(exchange).removesuffix(self._ending.trailer)
        said = exchange[0]["content"].strip()
        alone, found = prompt.rfind(said), whole.find(said, earliest)
        agrees = min(alone, found) >= 0 and through.startswith(prompt) and whole.startswith(through[alone:], found)
        is_found = said and agrees and self._ending.is_token
        return (found + len(prompt) - alone, found + len(through) - alone) if is_found else None

    @cached_property
    def _added_token(self) -> re.Pattern[str]:
        return re.compile(rf"\s*(?:{any_of(self.encoder.added)})")

    @cached_property
    def _ending(self) -> _Ending:
        turns, eos = [_ASK, _ANSWER | {"content": _MARK}], self.tokenizer.eos_token
        _, found, after = self._try(turns).rpartition(_MARK)
        if not found:
            raise UserError(
                f"The chat template ({self.name}) does not show replies. Name another with --chat-template."
            )
        tokens = re.search(f"(?:{any_of(self.encoder.added)})+", after)
        closer = after[: tokens.end()] if tokens else after.rstrip()
        if tokens and tokens[0] != eos and eos not in self._try([*turns, _ASK], prompt=True):
            closer = closer.removesuffix(eos)  # it ends the conversation, not the turn
        return _Ending(closer, after[len(closer) :], bool(tokens))

    @cached_property
    def _takes_system(self) -> bool:
        return _MARK in self._try([{"role": "system", "content": _MARK}, _ASK, _ANSWER])

    @cached_property
    def _takes_tools(self) -> bool:
        return "probe_name" in self._try([_ASK, _ANSWER], _PROBE_TOOLS)

    @cached_property
    def _arguments_as(self) -> type | None:
        """Whether the template shows tool calls properly with their arguments as objects or as JSON text."""
        call = {"id": "123456789", "name": "probe_name", "arguments": {"n": "probe_value"}}
        asked, called = read_messages([_ASK, {"role": "assistant", "tool_calls": [call]}])
        for kind, message in ((dict, called), (str, _arguments_as_text(called))):
            text = self._try([asked, message], _PROBE_TOOLS)
            if "probe_value" in text and "{'n'" not in text and '\\"probe_value' not in text:
                return kind
        return None

    def _try(self, messages: list[Message], tools: list[Any] | None = None, prompt: bool = False) -> str:
        try:
            return self.render(messages, tools, prompt)
        except BadRecord:
            return ""

    def _guarded(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.encoder.guard(value)
        if isinstance(value, dict):
            return {self.encoder.guard(key): self._guarded(item) for key, item in value.items()}
        return [self._guarded(item) for item in value] if isinstance(value, list) else value


_PROBE_TOOLS = read_tools(
    [{"name": "probe_name", "description": "?", "parameters": {"type": "object", "properties": {}}}]
)


def is_reply(message: Message) -> bool:
    said = message["content"].strip() or "tool_calls" in message
    return message["role"] == "assistant" and bool(said) and "weight" not in message


def encode_chat(tokenizer: Any, messages: list[Message], special_tokens: bool = False) -> list[int]:
    """The prompt for the next reply, exactly as training shows it."""
    encoder = Encoder(tokenizer, special_tokens)
    template = Template(tokenizer, encoder)
    try:
        conversation, _ = template.fit(Conversation(read_messages(messages)))
        return encoder.ids(template.render(conversation.messages, prompt=True))
    except BadRecord as error:
        raise UserError(f"Cannot build the prompt: {error}") from None


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _arguments_as_text(message: Message) -> Message:
    calls = [
        call | {"function": call["function"] | {"arguments": _json(call["function"]["arguments"])}}
        for call in message.get("tool_calls", [])
    ]
    return message | {"tool_calls": calls} if calls else message


def _calls_as_text(messages: list[Message]) -> list[Message]:
    written: list[Message] = []
    for previous, message in zip([_ASK, *messages], messages, strict=False):
        calls = [f"<tool_call>\n{_json(call['function'])}\n</tool_call>" for call in message.get("tool_calls", [])]
        if message["role"] == "tool":
            earlier = written.pop()["content"] + "\n" if previous["role"] == "tool" else ""
            message = {"role": "user", "content": f"{earlier}<tool_response>\n{message['content']}\n</tool_response>"}
        elif calls:
            content = "\n".join(filter(None, [message["content"], *calls]))
            message = {key: value for key, value in message.items() if key != "tool_calls"} | {"content": content}
        written.append(message)
    return written
