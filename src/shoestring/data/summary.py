"""Saying how each source was read, and what was left out."""

from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoestring.data.examples import Part, firsts_of_records
from shoestring.data.reading import place_name
from shoestring.data.records import tally

BRIEF_TOKENS = 32


def describe(part: Part, seq_len: int, width: int) -> list[str]:
    examples = part.examples
    is_chat = part.store.records["is_chat"][examples["record"][firsts_of_records(examples)]]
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
    if part.role == "train" and (copies := np.count_nonzero(~np.any([*part.chosen.values()], axis=0))):
        details.append(f"{_counted(int(copies), 'example')} left out, since the same is held out elsewhere")
    width = width if len(part.name) + 2 <= width else 2  # under a long name, its details would leave the screen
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
    return [tally(count, event, place_name(part.store.files, place)) for event, (count, place) in events.items()]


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
        if start == 0 and stop > half and most_tokens <= BRIEF_TOKENS:  # a prompt's end says more than its system turn
            words = f"…{text(stop - half, stop)}"
        elif stop - start > most_tokens:
            words = f"{text(start, start + half)}…{text(stop - half, stop)}"
        else:
            words = text(start, stop)
        shown += f"[{words}]" if scored[start] else words
    return shown.replace("\n", "\\n")


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
