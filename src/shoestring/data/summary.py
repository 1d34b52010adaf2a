"""Saying how each source was read, and what was left out."""

from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoestring.data.cache import Store
from shoestring.data.encoding import place_name
from shoestring.data.examples import Examples
from shoestring.data.sources import Split


@dataclass(frozen=True)
class Part:
    """A source, or one of a dataset's own splits."""

    name: str
    role: Split
    notes: list[str]
    store: Store
    examples: Examples
    chosen: dict[str, NDArray[np.bool_]]  # for each split, which examples are in it


def describe(part: Part, seq_len: int, width: int) -> list[str]:
    examples = part.examples
    is_chat = part.store.records["is_chat"][examples["record"][np.r_[True, np.diff(examples["record"]) > 0]]]
    kinds = {"document": int((~is_chat).sum()), "conversation": int(is_chat.sum())}
    head = " and ".join(_counted(count, kind) for kind, count in kinds.items() if count)
    if len(examples) != len(is_chat):
        head += f" in {len(examples):,} examples"
    facts = [f"{head}, {examples['length'].sum():,} tokens", *part.store.account.read_as]
    held = [
        f"{_counted(int(chosen.sum()), 'example')} ({examples['length'][chosen].sum():,} tokens) {purpose}"
        for split, purpose in (("eval", "held out for evaluation"), ("test", "kept for the final test"))
        if (chosen := part.chosen[split]).any()
    ]
    details = [*(part.notes if part.role == "train" else []), *problems(part, seq_len), *held]
    return [f"{part.name}  ".ljust(width) + "; ".join(facts), *(" " * width + detail for detail in details)]


def problems(part: Part, seq_len: int) -> list[str]:
    records, events = part.store.records, dict(part.store.account.events)
    long, unscored = records["length"] > seq_len, records["lead"] >= seq_len
    for event, which in (
        ("split, with nothing lost", long & ~records["is_chat"]),
        (f"cut at {seq_len:,} tokens; see --seq-len", long & records["is_chat"] & ~unscored),
        (f"dropped, with no reply in the first {seq_len:,} tokens; see --seq-len", unscored),
    ):
        if which.any():
            first = records[which.argmax()]
            events[event] = int(which.sum()), (first["file"], first["line"])
    return [
        f"{count:,} {event} ({'first: ' if count > 1 else ''}{place_name(part.store.files, place)})"
        for event, (count, place) in events.items()
    ]


def marked(tokenizer: Any, ids: NDArray[np.int64], scored: NDArray[np.bool_], most_tokens: int) -> str:
    """The example on one line, with brackets around what is scored and the middle of long stretches left out."""

    def text(start: int, stop: int) -> str:
        decode = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
        before = decode(ids[max(start - 1, 0) : start].tolist())  # some decoders drop a leading space
        return decode(ids[max(start - 1, 0) : stop].tolist()).removeprefix(before)

    edges = [0, *(np.flatnonzero(np.diff(scored)) + 1).tolist(), len(ids)]
    half, shown = most_tokens // 2, ""
    for start, stop in pairwise(edges):
        if len(shown) > 16 * most_tokens:
            shown += "…"
            break
        words = (
            text(start, stop)
            if stop - start <= most_tokens
            else f"{text(start, start + half)}…{text(stop - half, stop)}"
        )
        shown += f"[{words}]" if scored[start] else words
    return shown.replace("\n", "\\n")


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
