"""Joining conversations that were saved with one turn to a record."""

from collections.abc import Iterator
from itertools import chain, groupby, islice
from typing import Any

from shoestring.config.data import DataSettings
from shoestring.data.layouts import SAID, SPEAKER, as_turn, find_layout, key_like, listing, plain_key, with_role
from shoestring.data.messages import MAX_MESSAGES, REASONING_KEYS, role_of, unknown_role
from shoestring.data.records import Account, BadRecord, Numbered

_CONVERSATION = "(conversation|conv|chat|dialog|dialogue|session|thread)_?(id|no|number)?"
_POSITION = "(turn|message)_?(index|idx|no|number)|turn(_?id)?|order|position"
_OF_A_TURN = ("id", "name", "weight", "timestamp", "tool_calls", "tool_call_id", "function_call", *REASONING_KEYS)
_SAMPLE_RECORDS = 21
_AS_TEXT = "To learn each record as a document instead, add --columns TEXT."


def joined_turns(records: Numbered, is_json: bool, settings: DataSettings, account: Account) -> Numbered:
    """The same records; or, where they are turns, a list of turns for each conversation."""
    top = list(islice(records, 1))
    keys = tuple(top[0][1]) if top and isinstance(top[0][1], dict) else ()
    speaker, said, group = (key_like(keys, pattern) for pattern in (SPEAKER, SAID, _CONVERSATION))
    layout = find_layout(keys, settings.columns)
    if not (speaker and said) or (layout and (layout.chosen or layout.kind == "pair")):
        return chain(top, records)
    if settings.assistant:
        top, records = [], ((line, with_role(record, settings.assistant)) for line, record in chain(top, records))
    top += islice(records, _SAMPLE_RECORDS - len(top))
    sample, records = [record for _, record in top if isinstance(record, dict)], chain(top, records)
    is_openai = (plain_key(speaker), plain_key(said)) == ("role", "content")
    has_both_sides = {"user", "assistant"} <= {role_of(record.get(speaker)) for record in sample}
    if not (is_openai or has_both_sides or (group and settings.assistant)):
        if group:
            account.describe(f"a document a turn; to learn replies, name a {speaker} with --assistant")
        return records  # such as job titles, or the senders of letters
    group = group or key_like(keys, "(ticket|case)_?(id|no|number)?")
    if not group and (key := key_like(keys, "id")) and len({str(record.get(key)) for record in sample}) < len(sample):
        group = key
    if not group and not (is_json and all(key in (speaker, said) or plain_key(key) in _OF_A_TURN for key in keys)):
        reason = f"each record is one turn, but none of {listing(keys, 30)} says which conversation it belongs to."
        return ((line, BadRecord(f"{reason} Add a conversation_id. {_AS_TEXT}")) for line, _ in records)
    account.describe(f"turns joined by {group}" if group else "a list of turns")
    return _conversations(records, speaker, said, group)


def _conversations(records: Numbered, speaker: str, said: str, group: str | None) -> Numbered:
    current = ""
    seen: set[str] = set()

    def name_of(numbered: tuple[int, Any]) -> str | None:
        nonlocal current
        if isinstance(record := numbered[1], dict):
            current = str(record.get(group)).strip()
        return None if isinstance(record, list) else current  # an unreadable turn spoils its conversation

    for name, run in groupby(records, name_of):
        if name is None:
            yield from run
            continue
        lines, turns = zip(*islice(run, MAX_MESSAGES + 1), strict=True)
        if group and (name in seen or not name):
            reason = f"{name[:60]!r} comes again after other turns. Sort by it" if name else "is empty. Fill it in"
            yield lines[0], BadRecord(f"{group} {reason}.")
        elif fault := next(_faults(turns, speaker), None):
            yield lines[fault[0]], fault[1]
        else:
            yield lines[0], [as_turn(turn, speaker, said) for turn in turns]
        seen.add(name)


def _faults(turns: tuple[Any, ...], speaker: str) -> Iterator[tuple[int, BadRecord]]:
    if len(turns) > MAX_MESSAGES:
        yield 0, BadRecord(f"the conversation is over the limit of {MAX_MESSAGES:,} turns. Split it.")
    position, previous = key_like(tuple(turns[0]), _POSITION) if isinstance(turns[0], dict) else None, 0
    for index, turn in enumerate(turns):
        if not isinstance(turn, dict):
            yield index, turn if isinstance(turn, BadRecord) else BadRecord("a turn must be an object.")
        elif not (role := role_of(turn.get(speaker))):
            yield index, BadRecord(f"{unknown_role(turn.get(speaker))} {_AS_TEXT}")
        elif role == "system" and index and role_of(turns[index - 1].get(speaker)) != "system":
            yield index, BadRecord("a system turn seems to start another conversation. Give each a conversation_id.")
        elif (number := str(turn.get(position)).strip()).isdecimal() and len(number) < 19:
            if int(number) < previous:
                yield index, BadRecord(f"the turns are not in the order of {position}. Sort them by it.")
            previous = int(number)
    if (role_of(turns[0].get(speaker)), role_of(turns[-1].get(speaker))) == ("assistant", "user"):
        yield 0, BadRecord("the turns run from a reply to a question, so may be newest first. Put the oldest first.")
