"""Tells the user how each source was read, what was left out of it, and which part of an example is learned."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoestring.config.settings import DataConfig
from shoestring.data.dataset import Indices, Mask, SourceSplit, group_numbers, opens_item
from shoestring.data.items import idle_flags
from shoestring.data.records import tally

BRIEF_TOKENS = 32
_MOST_CHARS_PER_TOKEN = 16  # An example of many turns is cut off once it shows this many times `most_tokens`.


def describe(part: SourceSplit, seq_len: int, name_width: int, with_splits: bool = True) -> list[str]:
    """Returns a line with the source's name and size, and indented lines with what happened to it."""
    examples = part.examples
    records = part.cache.records
    first_examples = examples[opens_item(records, examples)]
    conversations = int(records["is_chat"][first_examples["record"]].sum())
    counts = {"document": len(first_examples) - conversations, "conversation": conversations}
    size = " and ".join(_counted(count, noun) for noun, count in counts.items() if count)
    if len(examples) != len(first_examples):
        size += f" in {len(examples):,} examples"
    facts = [f"{size}, {examples['length'].sum():,} tokens", *part.cache.stats.read_as]

    details = [*part.notes, *problems(part, seq_len)]
    if with_splits:
        details += _split_lines(part)

    heading = f"{part.name}  "
    # Under a long name, details that were aligned with its end would leave the screen.
    indent = name_width if len(heading) <= name_width else 2
    return [heading.ljust(indent) + "; ".join(facts), *(" " * indent + detail for detail in details)]


def problems(part: SourceSplit, seq_len: int) -> list[str]:
    """Returns what reading skipped or changed, and what did not fit in a row. A conversation counts once."""
    records = part.cache.records
    events = dict(part.cache.stats.events)

    # These have shape (items,), where an item is a document or a whole conversation.
    first_records = np.flatnonzero(~records["continues"])
    is_chat = records["is_chat"][first_records]
    is_long = np.logical_or.reduceat(records["length"] > seq_len, first_records)
    has_no_target = np.logical_and.reduceat(records["prompt_len"] >= seq_len, first_records)
    items_by_event = {
        "split, with nothing lost": is_long & ~is_chat,
        f"cut at {seq_len:,} tokens; see --seq-len": is_long & is_chat & ~has_no_target,
        f"dropped, with no reply in the first {seq_len:,} tokens; see --seq-len": has_no_target,
    }
    for event, is_affected in items_by_event.items():
        if is_affected.any():
            first = records[first_records[is_affected.argmax()]]
            events[event] = (int(is_affected.sum()), (first["file"], first["line"]))

    files = part.cache.files
    return [tally(count, event, files[file].place(line)) for event, (count, (file, line)) in events.items()]


def idle_settings(settings: DataConfig, parts: Sequence[SourceSplit]) -> list[str]:
    """Returns a line for each setting that was given and changed nothing."""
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
    """Tells whether reading or cutting stopped at --max-examples."""
    records = part.cache.records
    items_read = int(np.count_nonzero(~records["continues"]))
    groups_cut = int(group_numbers(records, part.examples)[-1]) + 1
    return max(items_read, groups_cut) >= max_examples


def marked(tokenizer: Any, ids: NDArray[np.int64], is_scored: Mask, most_tokens: int) -> str:
    """Returns an example on one line, with brackets around what is scored and the middle of long spans left out."""

    def decode(start: int, stop: int) -> str:
        return tokenizer.decode(ids[start:stop].tolist(), clean_up_tokenization_spaces=False)

    def text(start: int, stop: int) -> str:
        # Some decoders drop a leading space, so the token before the span is decoded too.
        before = max(start - 1, 0)
        return decode(before, stop).removeprefix(decode(before, start))

    changes = np.flatnonzero(np.diff(is_scored)) + 1
    half = most_tokens // 2
    is_brief = most_tokens <= BRIEF_TOKENS
    shown = ""
    for start, stop in pairwise([0, *changes.tolist(), len(ids)]):
        if len(shown) > _MOST_CHARS_PER_TOKEN * most_tokens:
            shown += "…"
            break
        if is_brief and start == 0 and stop > half:  # The end of a prompt says more than its system turn does.
            words = f"…{text(stop - half, stop)}"
        elif stop - start > most_tokens:
            words = f"{text(start, start + half)}…{text(stop - half, stop)}"
        else:
            words = text(start, stop)
        shown += f"[{words}]" if is_scored[start] else words
    return shown.replace("\n", "\\n")


def _split_lines(part: SourceSplit) -> list[str]:
    """Says what is held out, and what copies changed about that."""
    lines = []
    for split, purpose in (("eval", "held out for evaluation"), ("test", "kept for the final test")):
        lengths = part.examples["length"][part.in_split[split]]
        if len(lengths):
            lines.append(f"{_counted(len(lengths), 'example')} ({lengths.sum():,} tokens) {purpose}")
    if part.role == "train":
        is_used = np.any(list(part.in_split.values()), axis=0)
        lines += _tally_examples(part, np.flatnonzero(~is_used), "left out, since the same is held out elsewhere")
    lines += _tally_examples(part, part.released, "not held out after all, since the training data has copies")
    return lines


def _tally_examples(part: SourceSplit, indices: Sequence[int] | Indices, event: str) -> list[str]:
    if not len(indices):
        return []
    first_place = part.cache.place(part.examples["record"][min(indices)])
    noun = "example" if len(indices) == 1 else "examples"
    return [tally(len(indices), f"{noun} {event}", first_place)]


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
