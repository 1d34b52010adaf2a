"""Saying how each source was read, and what was left out."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoestring.config.settings import DataConfig
from shoestring.data.dataset import Indices, SourceSplit, opens_item, unit_numbers
from shoestring.data.items import idle_flags
from shoestring.data.records import tally
from shoestring.data.tokenize import place_name

BRIEF_TOKENS = 32


def describe(part: SourceSplit, seq_len: int, width: int, with_splits: bool = True) -> list[str]:
    examples, records = part.examples, part.cache.records
    is_chat = records["is_chat"][examples["record"][opens_item(records, examples)]]
    kinds = {"document": int((~is_chat).sum()), "conversation": int(is_chat.sum())}
    head = " and ".join(_counted(count, kind) for kind, count in kinds.items() if count)
    if len(examples) != len(is_chat):
        head += f" in {len(examples):,} examples"
    facts = [f"{head}, {examples['length'].sum():,} tokens", *part.cache.stats.read_as]
    details = [*part.notes, *problems(part, seq_len), *(_splits(part) if with_splits else [])]
    width = width if len(part.name) + 2 <= width else 2  # under a long name, its details would leave the screen
    return [f"{part.name}  ".ljust(width) + "; ".join(facts), *(" " * width + detail for detail in details)]


def _splits(part: SourceSplit) -> list[str]:
    """What is held out, and what copies changed about that."""
    lines = []
    for split, purpose in (("eval", "held out for evaluation"), ("test", "kept for the final test")):
        lengths = part.examples["length"][part.chosen[split]]
        if len(lengths):
            lines.append(f"{_counted(len(lengths), 'example')} ({lengths.sum():,} tokens) {purpose}")
    if part.role == "train":
        left_out = np.flatnonzero(~np.any([*part.chosen.values()], axis=0))
        lines += _tally_examples(part, left_out, "left out, since the same is held out elsewhere")
    lines += _tally_examples(part, part.released, "not held out after all, since the training data has copies")
    return lines


def _tally_examples(part: SourceSplit, which: Sequence[int] | Indices, event: str) -> list[str]:
    if not len(which):
        return []
    record = part.cache.records[part.examples["record"][min(which)]]
    noun = "example" if len(which) == 1 else "examples"
    return [tally(len(which), f"{noun} {event}", place_name(part.cache.files, (record["file"], record["line"])))]


def problems(part: SourceSplit, seq_len: int) -> list[str]:
    """What reading skipped or changed, and what did not fit a row. A conversation counts once."""
    records, events = part.cache.records, dict(part.cache.stats.events)
    firsts = np.flatnonzero(~records["continues"])
    is_chat = records["is_chat"][firsts]
    is_long = np.logical_or.reduceat(records["length"] > seq_len, firsts)
    is_unscored = np.logical_and.reduceat(records["prompt_len"] >= seq_len, firsts)
    for event, which in (
        ("split, with nothing lost", is_long & ~is_chat),
        (f"cut at {seq_len:,} tokens; see --seq-len", is_long & is_chat & ~is_unscored),
        (f"dropped, with no reply in the first {seq_len:,} tokens; see --seq-len", is_unscored),
    ):
        if which.any():
            first = records[firsts[which.argmax()]]
            events[event] = int(which.sum()), (first["file"], first["line"])
    return [tally(count, event, place_name(part.cache.files, place)) for event, (count, place) in events.items()]


def idle_settings(settings: DataConfig, parts: Sequence[SourceSplit]) -> list[str]:
    """A line for each setting that was given and changed nothing."""
    has_chats = any(part.cache.records["is_chat"].any() for part in parts)
    lines = idle_flags(settings, [part.cache.stats for part in parts], has_chats)
    if settings.max_examples and not any(is_capped(part, settings.max_examples) for part in parts):
        lines.append("--max-examples changed nothing: no source has that many.")
    if len(settings.weights) == 1:
        lines.append("--weights changed nothing: there is only one source.")
    if not any(part.name.startswith("ipfs://") for part in parts):
        for name in ("ipfs_gateway", "ipfs_limit"):
            if getattr(settings, name) != DataConfig.model_fields[name].default:
                lines.append(f"--{name.replace('_', '-')} changed nothing: no source is an ipfs:// address.")
    return lines


def is_capped(part: SourceSplit, max_examples: int) -> bool:
    """Whether reading or cutting stopped at --max-examples."""
    records = part.cache.records
    units = unit_numbers(records, part.examples)
    return max(int(np.count_nonzero(~records["continues"])), int(units[-1]) + 1) >= max_examples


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
