"""Records that judge their replies: preference pairs, and columns that mark a reply as good or bad."""

import json
import re
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

from shoestring.data.layouts import REPLY_LABEL, SAID, RecordSchema, key_like
from shoestring.data.messages import role_of
from shoestring.data.records import BadRecord
from shoestring.data.turns import Turn, is_turns, prompt_turns, reply_turns, speaker_of

_GOOD = {"true", "yes", "good", "correct", "accepted", "approved", "chosen", "desirable", "up", "thumbs_up", "👍"}
_BAD = {"false", "no", "bad", "incorrect", "wrong", "rejected", "undesirable", "down", "thumbs_down", "👎"}
_MARKS_IN_WORDS = dict.fromkeys(_GOOD, True) | dict.fromkeys(_BAD, False)
_MARKS = _MARKS_IN_WORDS | {"1": True, "1.0": True, "0": False, "0.0": False, "-1": False, "-1.0": False}
_TRANSCRIPT_TURN = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):")
_LAST_WORD = re.compile(r"\s*(?<!\S)\S*\Z")
_LONGEST_WORD_CHARS = 40


@dataclass(frozen=True)
class Pair:
    """A prompt and two ways to go on from it, each as turns in the file's own spelling."""

    prompt: list[Turn]
    chosen: list[Turn]
    rejected: list[Turn]


def read_pair(record: dict[str, Any], layout: RecordSchema) -> Pair:
    """Reads a record of the kind "preference", whether its prompt has columns of its own or begins both replies."""
    assert layout.rejected
    *prompt_columns, chosen_column = layout.columns
    prompt = prompt_turns([_unpacked(record[column]) for column in prompt_columns], prompt_columns)
    chosen = _unpacked(record[chosen_column])
    rejected = _unpacked(record[layout.rejected])
    if isinstance(chosen, bool) or isinstance(rejected, bool):
        raise BadRecord(f"{chosen_column} and {layout.rejected} must each hold a reply, not true or false.")
    if not prompt_columns and isinstance(chosen, str) and isinstance(rejected, str):
        return _pair_of_texts(chosen, rejected)

    chosen = reply_turns(chosen, chosen_column)
    rejected = reply_turns(rejected, layout.rejected)
    if len(chosen) > 1 and role_of(speaker_of(chosen[0])) != "assistant":
        # Each is a whole conversation, so that a prompt column could only repeat its start.
        return _pair_of_conversations(chosen, rejected)
    if role_of(speaker_of(prompt[-1])) == "assistant":
        # The history's last turn is empty where it invites the reply, and may also be a copy of either reply.
        if _said(prompt[-1]) not in ("", _said(chosen[0]), _said(rejected[0])):
            raise BadRecord(f"{prompt_columns[0]} ends with a reply that is neither the chosen nor the rejected one.")
        prompt = prompt[:-1]
    return Pair(prompt, chosen, rejected)


def marked_bad_by(record: dict[str, Any], layout: RecordSchema) -> str | None:
    """The column that says that this record's reply is not one to learn, if any does."""
    # A number may as well be a class, so --columns is the way to have it passed over.
    marks = _MARKS_IN_WORDS if layout.is_named else _MARKS
    for column in layout.verdicts:
        word = _as_word(record[column])
        if marks.get(word) is False:
            return column
        if word and word not in marks and not layout.is_named and key_like([column], REPLY_LABEL):
            raise BadRecord(
                f"{column} is {word!r}, which does not say whether the reply is good. Make it true or false, "
                f"or learn every reply with --columns {' '.join(layout.columns)}."
            )
    # Beside an ordinary reply, a column such as "rejected" holds either a worse reply or a mark on this one.
    if layout.kind != "preference" and layout.rejected and _as_word(record[layout.rejected]) in ("true", "yes", "1"):
        return layout.rejected
    return None


def _as_word(value: Any) -> str:
    return "" if value is None else str(value)[:40].strip().lower().replace(" ", "_")


def _unpacked(value: Any) -> Any:
    """The turns that a value holds in any of the usual wrappings, or else the value itself."""
    if isinstance(value, dict):
        return value.get("messages", [value])
    if not isinstance(value, str):
        return value
    if value.lstrip().startswith("Human:") and "\n\nAssistant:" in value:
        return _transcript_turns(value)
    if value.startswith("[{"):  # A table's cell holds turns as JSON, but a reply may be JSON too.
        try:
            turns = json.loads(value)
        except ValueError:
            return value
        if is_turns(turns) and all(role_of(speaker_of(turn)) for turn in turns):
            return turns
    return value


def _transcript_turns(transcript: str) -> list[Turn]:
    """Anthropic's HH data has a conversation as one text. As a prompt, that ends with an empty reply."""
    _, *pieces = _TRANSCRIPT_TURN.split(transcript)
    return [{"role": speaker, "content": text.strip()} for speaker, text in zip(pieces[::2], pieces[1::2], strict=True)]


def _said(turn: Turn) -> Any:
    return turn.get(key_like(tuple(turn), SAID) or "content")


def _pair_of_conversations(chosen: list[Turn], rejected: list[Turn]) -> Pair:
    """The prompt is the turns that both begin with, and never holds the last turn of either."""
    shared = 0
    while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]:
        shared += 1
    if len(rejected) == 1:  # Only the chosen one repeats the prompt.
        shared = len(chosen) - 1
    return Pair(chosen[:shared], chosen[shared:], rejected[shared:] or rejected)


def _pair_of_texts(chosen: str, rejected: str) -> Pair:
    """The prompt is the whole words that both begin with."""
    shared = commonprefix([chosen, rejected])  # noqa: RUF071
    # Scripts that put no spaces between words are cut where the texts part.
    last_word = _LAST_WORD.search(shared, max(0, len(shared) - _LONGEST_WORD_CHARS))
    cut = last_word.start() if last_word and (last_word.start() or shared.isascii()) else len(shared)
    prompt = prompt_turns([shared[:cut]], ["prompt"])
    return Pair(prompt, reply_turns(chosen[cut:], "chosen"), reply_turns(rejected[cut:], "rejected"))
