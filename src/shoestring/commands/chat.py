"""shoestring chat: a conversation in the terminal."""

import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from shoestring.config import Config, Name
from shoestring.errors import UserError
from shoestring.generation import Reply, TextGenerator, answer, find_generators
from shoestring.terminal import note, show

_HELP = "/clear starts again. Ctrl-C stops a reply. /exit or Ctrl-D leaves."


def chat(
    model: Name | None = None, prompts: Iterable[str] | None = None, *, echo: bool = True, **settings: Any
) -> list[Reply]:
    """The replies to `prompts`, which are one conversation. By default they are the lines of standard input."""
    speakers = find_generators(Config.load(model=model, **settings), prefers_chat=True)
    if not speakers["tuned"].is_chat:
        note("This model continues text, so each line is a fresh start. To chat anyway, add --prompt-format chat.")
    if prompts is not None:
        return [answer(speakers, prompt, echo) for prompt in ([prompts] if isinstance(prompts, str) else prompts)]
    return list(_converse(speakers, echo))


def display(_replies: list[Reply], _as_json: bool = False) -> None:
    """They have been streamed."""


def _converse(speakers: Mapping[str, TextGenerator], echo: bool) -> Iterator[Reply]:
    is_typed = sys.stdin.isatty()
    for speaker in speakers.values():
        if not speaker.swap_with:
            speaker.load()  # before anyone types
    if is_typed:
        with suppress(ImportError):
            import readline  # noqa: F401 (gives `input` line editing and history)
        note(_HELP)
    with suppress(EOFError):
        while (line := input("> " if is_typed and sys.stdout.isatty() else "").rstrip("\r")).strip() != "/exit":
            if line.strip() == "/clear":
                for speaker in speakers.values():
                    speaker.turns = []
            elif is_typed and re.fullmatch(r"/[a-z?]+", line.strip()):  # another program's command, such as /quit
                note(_HELP)
            elif line.strip():
                try:
                    yield answer(speakers, line, echo)
                except (UserError, KeyboardInterrupt) as error:
                    if not is_typed:
                        raise
                    show("")
                    note(str(error) or "Stopped. The model will not remember that turn.")
