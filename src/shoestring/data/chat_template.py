"""Renders conversations with a chat template, and finds from trial conversations how it ends a reply."""

import re
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from shoestring.data.fitting import ASK, MARK, PROBE_TOOLS, Forms, as_thought, said
from shoestring.data.records import BadRecord, Conversation, Message, read_messages, read_tools
from shoestring.data.text import Encoder, any_of
from shoestring.errors import UserError

TEMPLATE_DAY = date(2024, 7, 26)  # This is "today" in training, so that a run resumes with the same tokens on any day.
_TODAY = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
BUILT_IN = {
    "chatml": (
        "{% for m in messages %}"
        r"{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}"
        "{% endfor %}"
        r"{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
    ),
    "headings": (
        "{% for m in messages %}"
        r"{{ '### ' + m.role.title() + ':\n' + m.content + (eos_token if m.role == 'assistant' else '') + '\n' }}"
        "{% endfor %}"
        r"{% if add_generation_prompt %}{{ '### Assistant:\n' }}{% endif %}"
    ),
    "plain": (
        "{% for m in messages %}"
        "{{ m.content + (eos_token if m.role == 'assistant' else '') }}"
        "{% endfor %}"
        "{% if add_generation_prompt %}{% endif %}"
    ),
}
_USUAL_ROW_TOKENS = 8192
_EXCHANGE = [ASK, said(as_thought("?") + MARK)]


class _Trial(NamedTuple):
    """The template's text for a question, for a reply to it that reasons, and for the question after that."""

    prompt: str
    exchange: str
    continued: str
    needs_parts: bool


class Ending(NamedTuple):
    """How a reply ends when it is the last turn."""

    closer: str  # The template writes this after the reply's words, and it is learned.
    trailer: str  # The template writes this after the closer, and it is not learned.
    missing: str  # This is added where the closer does not end with a token that stops generation.
    stop: str  # This is that token.


class Template:
    """The chat template of a run.

    `choice` is --chat-template, `day` replaces today's date, and `row_tokens` is the length of a training row.
    """

    def __init__(
        self,
        tokenizer: Any,
        encoder: Encoder,
        choice: str | None = None,
        day: date | None = None,
        row_tokens: int = _USUAL_ROW_TOKENS,
    ) -> None:
        self.tokenizer = tokenizer
        self.encoder = encoder
        self._row_tokens = row_tokens
        if choice is None and not tokenizer.chat_template:
            choice = "headings"  # A base model knows EOS, but was never trained on ChatML's tokens.
        self.name = choice or "the model's own"
        self.source: Any = tokenizer.chat_template  # A few models have several, by name.
        if choice in BUILT_IN:
            bos = "{{ bos_token }}" if encoder.bos == [tokenizer.bos_token_id] else ""
            self.source = bos + BUILT_IN[choice]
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
        self.forms = Forms(self.try_render, encoder)

    def render(self, messages: list[Message], tools: list[Any] | None = None, prompt: bool = False) -> str:
        """Returns the conversation's text. With `prompt`, that ends with the opening of the next reply."""
        if self._trial.needs_parts:
            messages = _with_parts(messages)
        return self._apply(messages, tools, prompt)

    def try_render(self, messages: list[Message], tools: list[Any] | None = None, prompt: bool = False) -> str:
        """Returns the rendering, or the empty string if the template refuses the conversation."""
        try:
            return self.render(messages, tools, prompt)
        except BadRecord:
            return ""

    @cached_property
    def max_tokens(self) -> int:
        """The length of prompt at which work on a conversation stops.

        A template that rewrites history makes an example for each reply, so the work grows with the square of this
        length. For other templates it is at least the usual length, which lets runs share their cached tokens.
        """
        trial = self._trial
        keeps_history = trial.continued.startswith(trial.exchange)
        reply_follows_prompt = trial.exchange.startswith(trial.prompt + _EXCHANGE[1]["content"])
        if keeps_history and reply_follows_prompt:
            return max(self._row_tokens, _USUAL_ROW_TOKENS)
        return self._row_tokens

    @property
    def stop_token_ids(self) -> list[int]:
        """The tokens that end a reply or a tool call."""
        if not self._trial.exchange:
            return []
        stops = dict.fromkeys([self.ending.stop, self.call_ending.stop])
        return [self.encoder.added.get(stop, self.encoder.eos) for stop in stops]

    @cached_property
    def ending(self) -> Ending:
        """How a reply without tool calls ends."""
        _, found, after = self._trial.exchange.rpartition(MARK)
        if not found:
            raise UserError(
                f"The chat template ({self.name}) does not show replies. Name another with --chat-template."
            )
        continued = self._trial.continued.rpartition(MARK)[2]
        tokens = list(self._added_token.finditer(after))
        if not tokens:
            closer = after.rstrip()
            missing = self._opening_token(continued.removeprefix(closer)) or self.tokenizer.eos_token
            return Ending(closer, after[len(closer) :], missing, missing.lstrip())

        # The closer runs to the last of the adjacent tokens, unless the later ones have another job.
        last = tokens[0]
        always_prompts = self._trial.prompt.endswith(after[tokens[-1].start() :])
        for token in tokens[1:]:
            ends_conversation = token[0] == self.tokenizer.eos_token and token[0] not in continued
            if token.start() != last.end() or ends_conversation or always_prompts:
                break
            last = token
        return Ending(after[: last.end()], after[last.end() :], "", last[0])

    @cached_property
    def call_ending(self) -> Ending:
        """How a reply with calls ends. Some templates hand over to a tool with a token of its own."""
        ending = self.ending
        if not self.forms.calls:
            return ending
        asked, called, result = self.forms.probe_calls(1)
        text = self.try_render([asked, called], PROBE_TOOLS).removesuffix(ending.trailer)
        if text.endswith(ending.stop):
            return ending

        tokens = list(self._added_token.finditer(text))
        if tokens and tokens[-1].end() == len(text):
            last = tokens[-1][0]
            two_calls = self.try_render(self.forms.probe_calls(2)[:2], PROBE_TOOLS)
            follows_each_call = two_calls.count(last) > text.count(last)  # Such a token cannot be the stop.
            if not follows_each_call:
                return Ending(last, ending.trailer, "", last)

        continued = self.try_render([asked, called, result], PROBE_TOOLS, prompt=True)
        if ending.missing and continued.startswith(text):
            following = self._opening_token(continued[len(text) :])
            if following:
                return Ending("", ending.trailer, following, following.lstrip())
        return ending

    def _opening_token(self, next_turn: str) -> str | None:
        """Returns the token that opens the next turn, with the space before it. GLM, for one, stops at that token."""
        token = self._added_token.search(next_turn)
        if not token or next_turn[: token.start()].strip() or token[0] == self.tokenizer.bos_token:
            return None
        return next_turn[: token.end()]

    @cached_property
    def _added_token(self) -> re.Pattern[str]:
        return re.compile(any_of(self.encoder.added))

    @cached_property
    def _trial(self) -> _Trial:
        # The templates of some multimodal models show a turn only if its content is a list of parts.
        for needs_parts in (False, True):
            exchange = self._attempt(_EXCHANGE, needs_parts, prompt=False)
            if MARK in exchange:
                prompt = self._attempt([ASK], needs_parts, prompt=True)
                continued = self._attempt([*_EXCHANGE, ASK], needs_parts, prompt=True)
                return _Trial(prompt, exchange, continued, needs_parts)
        return _Trial("", "", "", needs_parts=False)

    def _attempt(self, messages: list[Message], needs_parts: bool, prompt: bool) -> str:
        try:
            return self._apply(_with_parts(messages) if needs_parts else messages, None, prompt)
        except BadRecord:
            return ""

    def _apply(self, messages: list[Message], tools: list[Any] | None, prompt: bool) -> str:
        source = self.dated_source if isinstance(self.source, str) else None
        try:
            return self.tokenizer.apply_chat_template(
                messages, tools or None, chat_template=source, add_generation_prompt=prompt, tokenize=False
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise BadRecord(f"the chat template refuses this conversation: {str(error)[:200].rstrip('.')}.") from None


def encode_chat(
    tokenizer: Any, messages: list[Message], special_tokens: bool = False, tools: list[Any] | None = None
) -> list[int]:
    """Returns the tokens of the prompt for the next reply, exactly as training shows it."""
    encoder = Encoder(tokenizer, special_tokens)
    template = Template(tokenizer, encoder)
    try:
        conversation, _ = template.forms.fit(Conversation(read_messages(messages), read_tools(tools)))
        return encoder.ids(template.render(conversation.messages, conversation.tools, prompt=True))
    except BadRecord as error:
        raise UserError(f"Cannot build the prompt: {error}") from None


def _with_parts(messages: list[Message]) -> list[Message]:
    return [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
