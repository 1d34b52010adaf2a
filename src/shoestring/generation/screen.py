"""Showing replies as they are written: alone, in two columns on a terminal, or one after the other when piped."""

import sys
from collections.abc import Mapping
from functools import partial

from rich.console import Console
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from shoestring.generation.reply import Reply
from shoestring.generation.speaker import TextGenerator
from shoestring.terminal import inert, note, show


def answer(speakers: Mapping[str, TextGenerator], prompt: str, echo: bool) -> Reply:
    if not echo:
        replies = {name: speaker.reply(prompt, lambda _: None) for name, speaker in speakers.items()}
    elif len(speakers) > 1 and sys.stdout.isatty() and not speakers["tuned"].swap_with:
        replies = _side_by_side(speakers, prompt)
    else:
        replies = {}
        for name, speaker in speakers.items():
            if len(speakers) > 1:
                show(f"[{name}]")
            replies[name] = speaker.reply(prompt, partial(show, end=""))
            show("")
    for name, reply in replies.items():
        if echo and reply.limit:
            note(f"The {f'{name} ' if len(replies) > 1 else ''}reply was cut short by {reply.limit}.")
    replies["tuned"].base = replies.get("base")
    return replies["tuned"]


def _side_by_side(speakers: Mapping[str, TextGenerator], prompt: str) -> dict[str, Reply]:
    for speaker in speakers.values():
        speaker.load()  # its progress bar would draw over the table
    texts = {name: Text() for name in speakers}
    table = Table(*(Column(name, ratio=1, overflow="fold") for name in speakers), expand=True, show_edge=False)
    table.add_row(*texts.values())

    def append(name: str, piece: str) -> None:
        texts[name].append(inert(piece))
        live.refresh()

    with Live(table, console=Console(), auto_refresh=False) as live:
        return {name: speaker.reply(prompt, partial(append, name)) for name, speaker in speakers.items()}
