"""Conversations as chat apps export them, brought to plain turns.

Turns as files spell them: made from columns, given roles by --assistant, or joined from one a record.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby, islice, takewhile
from typing import Any, NamedTuple, TypeGuard

from shoestring.config.settings import DataConfig
from shoestring.data.records import (
    MARK_KEYS,
    MAX_MESSAGES,
    REASONING_KEYS,
    BadRecord,
    Message,
    Numbered,
    ReadStats,
    as_text,
    role_of,
    unknown_role,
)
from shoestring.data.schemas import SAID, SPEAKER, find_layout, key_like, listing, plain_key

_CONVERSATION = "(conversation|conv|chat|dialog|dialogue|session|thread)_?(id|no|number)?"
_POSITION = "(turn|message)_?(index|idx|no|number)|turn(_?id)?|order|position"
_OF_A_TURN = ("id", "name", "timestamp", "tool_calls", "tool_call_id", "function_call", *REASONING_KEYS, *MARK_KEYS)
_SAMPLE_RECORDS = 21
_AS_TEXT = "To learn each record as a document instead, add --columns TEXT."

Turn = dict[str, Any]  # As the file has it. `read_messages` makes a Message of it.


def is_turns(value: Any) -> TypeGuard[list[Turn]]:
    return isinstance(value, list) and bool(value) and all(isinstance(turn, dict) for turn in value)


def speaker_of(turn: Turn) -> Any:
    if "role" in turn:
        return turn["role"]
    return turn.get(key_like(tuple(turn), SPEAKER) or "role")


def prompt_turns(values: Sequence[Any], columns: Sequence[str]) -> list[Turn]:
    """The turns that one column holds, or else the columns' texts as one turn of the user."""
    if len(values) == 1:
        turns = values[0].get("messages") if isinstance(values[0], dict) else values[0]
        if is_turns(turns):
            return list(turns)
    texts = [as_text(value, column) for value, column in zip(values, columns, strict=True)]
    return [{"role": "user", "content": "\n\n".join(text for text in texts if text.strip())}]


def reply_turns(value: Any, column: str) -> list[Turn]:
    match value:
        case str():
            pass
        case {"text": list(answers), "answer_start": _}:
            # SQuAD lists the answers of several people, and none where the context has no answer.
            value = answers[0] if answers else ""
        case [{"text": answer, "answer_start": _}, *_]:
            value = answer
        case []:
            value = ""
        case [dict(), *_] if is_turns(value):
            return list(value)
        case dict() if speaker_of(value):
            return [value]
    return [{"role": "assistant", "content": as_text(value, column)}]


def as_history(turns: list[Turn]) -> list[Turn]:
    """Replies within a prompt are not what the record teaches."""
    return [turn if turn.get("role") in ("system", "user", "tool") else turn | {"weight": 0} for turn in turns]


def with_roles(turns: list[Turn], assistants: Sequence[str], stats: ReadStats) -> list[Turn]:
    """Applies --assistant to a conversation, whose keys may be such as "speaker" and "text"."""
    renamed = []
    for turn in turns:
        if "role" not in turn:
            turn = _as_turn(turn, key_like(tuple(turn), SPEAKER), key_like(tuple(turn), SAID))
        renamed.append(_with_role(turn, assistants, stats))
    return renamed


def _with_role(record: Any, assistants: Sequence[str], stats: ReadStats) -> Any:
    """Where the record is a turn, the speakers in `assistants` give the replies, and other names are the user."""
    speaker = key_like(tuple(record), SPEAKER) if assistants and isinstance(record, dict) else None
    if not speaker:
        return record
    name = record[speaker]
    is_assistant = str(name).strip().casefold() in map(str.casefold, assistants)
    role = "assistant" if is_assistant else role_of(name) or "user"
    if role == role_of(name):
        return record
    stats.use("assistant")
    return record | {speaker: role}


def _as_turn(record: dict[str, Any], speaker: str | None, said: str | None) -> Turn:
    new_names = {speaker: "role", said: "content"}
    return {new_names.get(key, key): value for key, value in record.items()}


def joined_turns(records: Numbered, is_json: bool, settings: DataConfig, stats: ReadStats) -> Numbered:
    """The same records; or, where they are turns, a list of turns for each conversation."""
    top = list(islice(records, 1))
    keys = tuple(top[0][1]) if top and isinstance(top[0][1], dict) else ()
    speaker = key_like(keys, SPEAKER)
    said = key_like(keys, SAID)
    layout = find_layout(keys, settings.columns)
    if not (speaker and said) or (layout and (layout.is_named or layout.kind in ("exchange", "preference"))):
        return chain(top, records)

    top += islice(records, _SAMPLE_RECORDS - 1)
    records = chain(top, records)
    # These may yet prove to be documents, so the look at them does not count as a use of --assistant.
    sample = [_with_role(record, settings.assistant, ReadStats()) for _, record in top if isinstance(record, dict)]
    group = key_like(keys, _CONVERSATION)
    is_openai = (plain_key(speaker), plain_key(said)) == ("role", "content")
    has_both_sides = {"user", "assistant"} <= {role_of(record.get(speaker)) for record in sample}
    if not (is_openai or has_both_sides or (group and settings.assistant)):
        if group:
            stats.describe(f"a document a turn; to learn replies, name a {speaker} with --assistant")
        return records  # The "speakers" are such as job titles, or the senders of letters.

    group = group or key_like(keys, "(ticket|case)_?(id|no|number)?")
    record_id = key_like(keys, "id")
    if not group and record_id and len({str(record.get(record_id)) for record in sample}) < len(sample):
        group = record_id
    if not group and not (is_json and all(key in (speaker, said) or plain_key(key) in _OF_A_TURN for key in keys)):
        reason = f"each record is one turn, but none of {listing(keys, 30)} says which conversation it belongs to."
        return ((line, BadRecord(f"{reason} Add a conversation_id. {_AS_TEXT}")) for line, _ in records)
    stats.describe(f"turns joined by {group}" if group else "a list of turns")
    if settings.assistant:
        records = ((line, _with_role(record, settings.assistant, stats)) for line, record in records)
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
            yield lines[0], [_as_turn(turn, speaker, said) for turn in turns]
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


_CITATION = re.compile(" ?\ue200cite\ue202[^\ue200\ue201]*\ue201")  # ChatGPT shows a link in its place


class ChatExport(NamedTuple):
    app: str
    turns: list[Message]
    is_cut: bool = False  # before a turn with a picture or a file, to which later replies would refer


def read_export(record: dict[str, Any]) -> ChatExport | None:
    try:
        match record:
            case {"mapping": dict(nodes), "current_node": last}:
                return _shown("ChatGPT", _chatgpt(_branch(nodes, last, "parent")))
            case {"chat_messages": [{"sender": _}, *_] | [] as turns}:
                return _shown("Claude", _claude(turns))
            case {"chat": {"messages": list(turns)}}:
                return _shown("Open WebUI", (None if turn.get("files") else turn for turn in turns))
            case {"contents": [{"parts": _}, *_] as turns}:
                system = record.get("systemInstruction") or record.get("system_instruction")
                turns = [system | {"role": "system"}, *turns] if system else turns
                messages = [{"role": turn.get("role", "user"), "content": turn["parts"]} for turn in turns]
                return ChatExport("Gemini", messages)
    except (AttributeError, KeyError, TypeError) as error:
        raise BadRecord(f"this looks like a chat app's export, but is not whole ({error!r:.80}).") from None
    return None


def _shown(app: str, turns: Iterable[Message | None]) -> ChatExport:
    """None stands for a turn that is not all text. An app may save one reply in several pieces."""
    listed = list(turns)
    said = [turn for turn in takewhile(bool, listed) if turn and turn["content"].strip()]
    messages = [
        {"role": role, "content": "\n\n".join(turn["content"] for turn in run)}
        for role, run in groupby(said, lambda turn: turn["role"])
    ]
    return ChatExport(app, messages, None in listed)


def _branch(nodes: dict[str, Any], last: Any, parent_key: str) -> list[Any]:
    """The turns that led to the last one, without those that were edited or answered again."""
    left, branch = dict(nodes), []
    while last in left:
        branch.append(left.pop(last))
        last = branch[-1].get(parent_key)
    return branch[::-1]


def _chatgpt(nodes: list[Any]) -> Iterator[Message | None]:
    """What the user saw: no tool's work and no hidden turn."""
    for message in filter(None, (node.get("message") for node in nodes)):
        role, facts = message["author"]["role"], message.get("metadata") or {}
        is_hidden = facts.get("is_visually_hidden_from_conversation") or (message.get("recipient") or "all") != "all"
        if role in ("user", "assistant") and not is_hidden:
            parts = message["content"].get("parts") or []
            texts = [part if isinstance(part, str) else part.get("text") for part in parts]  # speech has its text
            has_picture = any(isinstance(part, dict) and "image" in part["content_type"] for part in parts)
            content = _CITATION.sub("", "\n".join(filter(None, texts)))
            yield None if has_picture or facts.get("attachments") else {"role": role, "content": content}


def _claude(turns: list[Any]) -> Iterator[Message | None]:
    if turns and turns[-1].get("parent_message_uuid"):
        turns = _branch({turn["uuid"]: turn for turn in turns}, turns[-1]["uuid"], "parent_message_uuid")
    for turn in turns:
        attached = [file["extracted_content"] for file in turn.get("attachments") or []]
        blocks = turn.get("content") or [{"type": "text", "text": turn["text"]}]
        texts = [*attached, *(block["text"] for block in blocks if block["type"] == "text")]
        has_file = len(turn.get("files") or []) > len(attached)
        yield None if has_file else {"role": turn["sender"], "content": "\n\n".join(texts)}
