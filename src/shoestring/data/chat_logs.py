"""Finds the turns of a conversation: in a record's columns, in records that each hold one, or in a chat app's export.

The turns keep the file's own spelling. `read_messages` makes messages of them afterwards.
"""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby, islice
from typing import Any, NamedTuple, TypeGuard

from shoestring.config.settings import DataConfig
from shoestring.data.records import (
    MARK_KEYS,
    MAX_MESSAGES,
    REASONING_KEYS,
    BadRecord,
    Numbered,
    ReadStats,
    as_text,
    plain_key,
    role_of,
    snake_case,
    unknown_role,
)
from shoestring.data.schemas import CHAT, SAID, SPEAKER, find_schema, is_like, key_like, listing

_CONVERSATION_ID = "(conversation|conv|chat|dialog|dialogue|session|thread)_?(id|no|number)?"
_TICKET_ID = "(ticket|case)_?(id|no|number)?"
_POSITION = "(turn|message)_?(index|idx|no|number)|turn(_?id)?|order|position"
_TURN_KEYS = ("id", "name", "timestamp", "tool_calls", "tool_call_id", "function_call", *REASONING_KEYS, *MARK_KEYS)
_SAMPLE_RECORDS = 21
_MAX_POSITION_DIGITS = 18
_AS_TEXT = "To learn each record as a document instead, add --columns TEXT."
_CITATION = re.compile(" ?\ue200cite\ue202[^\ue200\ue201]*\ue201")  # ChatGPT shows a link in place of this.

Turn = dict[str, Any]


class ChatExport(NamedTuple):
    """One conversation of a chat app. It `is_cut` before a picture or a file, to which later replies would refer."""

    app: str
    turns: list[Turn]
    is_cut: bool = False


def is_turns(value: Any) -> TypeGuard[list[Turn]]:
    return isinstance(value, list) and bool(value) and all(isinstance(turn, dict) for turn in value)


def speaker_of(turn: Turn) -> Any:
    if "role" in turn:
        return turn["role"]
    return turn.get(key_like(tuple(turn), SPEAKER) or "role")


def turns_in_cell(value: Any) -> Any:
    """Returns the turns that a table's cell holds as JSON. Any other value, and other JSON, is returned as it is."""
    if not isinstance(value, str) or not value.startswith("[{"):
        return value
    try:
        turns = json.loads(value)
    except ValueError:
        return value
    if is_turns(turns) and all(role_of(speaker_of(turn)) for turn in turns):
        return turns
    return value


def prompt_turns(values: Sequence[Any], columns: Sequence[str]) -> list[Turn]:
    """Returns the turns that the first column may hold, then the other columns' texts as one turn of the user."""
    turns: list[Turn] = []
    if values:
        first = values[0]
        if isinstance(first, dict):
            first = first.get("messages")
        elif is_like(columns[0], CHAT):
            first = turns_in_cell(first)
        if is_turns(first):
            turns = list(first)
            values = values[1:]
            columns = columns[1:]
    if turns and not values:
        return turns
    texts = [as_text(value, column) for value, column in zip(values, columns, strict=True)]
    return [*turns, {"role": "user", "content": "\n\n".join(text for text in texts if text.strip())}]


def reply_turns(value: Any, column: str) -> list[Turn]:
    """Returns the turns that a reply's column holds, or else its text as one turn of the assistant."""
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
    """Marks the replies within a prompt as context, since they are not what the record teaches."""
    return [turn if turn.get("role") in ("system", "user", "tool") else turn | {"weight": 0} for turn in turns]


def with_roles(turns: list[Turn], assistants: Sequence[str], stats: ReadStats) -> list[Turn]:
    """Applies --assistant to a conversation, whose keys may be such as "speaker" and "text"."""
    renamed = []
    for turn in turns:
        if "role" not in turn:
            turn = _as_turn(turn, key_like(tuple(turn), SPEAKER), key_like(tuple(turn), SAID))
        renamed.append(_with_role(turn, assistants, stats))
    return renamed


def joined_turns(records: Numbered, is_json: bool, settings: DataConfig, stats: ReadStats) -> Numbered:
    """Returns the same records or, where each is one turn, a list of turns for each conversation."""
    head = list(islice(records, 1))
    keys = tuple(head[0][1]) if head and isinstance(head[0][1], dict) else ()
    speaker = key_like(keys, SPEAKER)
    said = key_like(keys, SAID)
    schema = find_schema(keys, settings.columns)
    is_whole_example = schema is not None and (schema.is_named or schema.has_prompt_and_reply)
    if not speaker or not said or is_whole_example:
        return chain(head, records)

    head += islice(records, _SAMPLE_RECORDS - 1)
    records = chain(head, records)
    # These may yet prove to be documents, so the look at them does not count as a use of --assistant.
    sample = [_with_role(record, settings.assistant, ReadStats()) for _, record in head if isinstance(record, dict)]
    id_key = key_like(keys, _CONVERSATION_ID)
    is_openai = (plain_key(speaker), plain_key(said)) == ("role", "content")
    has_both_sides = {"user", "assistant"} <= {role_of(record.get(speaker)) for record in sample}
    is_named_by_user = bool(id_key and settings.assistant)
    if not (is_openai or has_both_sides or is_named_by_user):
        if id_key:
            stats.describe(f"a document a turn; to learn replies, name a {speaker} with --assistant")
        return records  # The "speakers" are such as job titles, or the senders of letters.

    id_key = id_key or key_like(keys, _TICKET_ID) or _repeating_id(keys, sample)
    is_one_chat = is_json and all(key in (speaker, said) or snake_case(key) in _TURN_KEYS for key in keys)
    if not id_key and not is_one_chat:
        reason = f"each record is one turn, but none of {listing(keys, 30)} says which conversation it belongs to."
        return ((line, BadRecord(f"{reason} Add a conversation_id. {_AS_TEXT}")) for line, _ in records)
    stats.describe(f"turns joined by {id_key}" if id_key else "a list of turns")
    if settings.assistant:
        records = ((line, _with_role(record, settings.assistant, stats)) for line, record in records)
    return _conversations(records, speaker, said, id_key)


def read_export(record: dict[str, Any]) -> ChatExport | None:
    """Returns what the user saw of a conversation, or None if the record is no chat app's export."""
    try:
        match record:
            case {"mapping": dict(nodes), "current_node": last}:
                return _until_first_file("ChatGPT", _chatgpt_turns(_branch(nodes, last, "parent")))
            case {"chat_messages": [{"sender": _}, *_] | [] as turns}:
                return _until_first_file("Claude", _claude_turns(turns))
            case {"chat": {"messages": list(turns)}}:
                return _until_first_file("Open WebUI", (None if turn.get("files") else turn for turn in turns))
            case {"contents": [{"parts": _}, *_] as turns}:
                system = record.get("systemInstruction") or record.get("system_instruction")
                if system:
                    turns = [system | {"role": "system"}, *turns]
                messages = [{"role": turn.get("role", "user"), "content": turn["parts"]} for turn in turns]
                return ChatExport("Gemini", messages)
    except (AttributeError, KeyError, TypeError) as error:
        raise BadRecord(f"this looks like a chat app's export, but is not whole ({error!r:.80}).") from None
    return None


def _with_role(record: Any, assistants: Sequence[str], stats: ReadStats) -> Any:
    """Gives a turn its role: the speakers in `assistants` give the replies, and other names are the user."""
    if not assistants or not isinstance(record, dict):
        return record
    speaker = key_like(tuple(record), SPEAKER)
    if not speaker:
        return record
    name = record[speaker]
    role = role_of(name) or "user"
    if str(name).strip().casefold() in map(str.casefold, assistants):
        role = "assistant"
    if role == role_of(name):
        return record
    stats.use("assistant")
    return record | {speaker: role}


def _as_turn(record: dict[str, Any], speaker: str | None, said: str | None, drop: Sequence[str | None] = ()) -> Turn:
    new_names = {speaker: "role", said: "content"}
    return {new_names.get(key, key): value for key, value in record.items() if key not in drop}


def _repeating_id(keys: Sequence[str], sample: list[dict[str, Any]]) -> str | None:
    """Returns the key "id" if its values repeat, since it then names the conversation and not the turn."""
    id_key = key_like(keys, "id")
    if id_key and len({str(record.get(id_key)) for record in sample}) < len(sample):
        return id_key
    return None


def _conversations(records: Numbered, speaker: str, said: str, id_key: str | None) -> Numbered:
    """Joins each run of turns that share a value under `id_key`. Without that key, all turns are one run."""
    seen_ids: set[str] = set()
    for conversation_id, run in groupby(_with_conversation_ids(records, id_key), lambda entry: entry[0]):
        numbered = (entry[1:] for entry in run)
        if conversation_id is None:
            yield from numbered
            continue
        lines, turns = zip(*islice(numbered, MAX_MESSAGES + 1), strict=True)
        fault = next(_faults(turns, speaker), None)
        if id_key and not conversation_id:
            yield lines[0], BadRecord(f"{id_key} is empty. Fill it in.")
        elif id_key and conversation_id in seen_ids:
            yield lines[0], BadRecord(f"{id_key} {conversation_id[:60]!r} comes again after other turns. Sort by it.")
        elif fault:
            index, error = fault
            yield lines[index], error
        else:
            ordering_keys = (id_key, key_like(tuple(turns[0]), _POSITION))
            yield lines[0], [_as_turn(turn, speaker, said, drop=ordering_keys) for turn in turns]
        seen_ids.add(conversation_id)


def _with_conversation_ids(records: Numbered, id_key: str | None) -> Iterator[tuple[str | None, int, Any]]:
    """Yields each record after its conversation's id and its line. A whole conversation has the id None.

    An unreadable turn gets the id of the one before it, so that it spoils its conversation and leaves no gap in it.
    """
    conversation_id = ""
    for line, record in records:
        if isinstance(record, dict):
            conversation_id = str(record.get(id_key)).strip()
        yield None if isinstance(record, list) else conversation_id, line, record


def _faults(turns: tuple[Any, ...], speaker: str) -> Iterator[tuple[int, BadRecord]]:
    """Yields why the turns are not one conversation, with the index of the turn. Only the first fault may be taken."""
    if len(turns) > MAX_MESSAGES:
        yield 0, BadRecord(f"the conversation is over the limit of {MAX_MESSAGES:,} turns. Split it.")
    position_key = key_like(tuple(turns[0]), _POSITION) if isinstance(turns[0], dict) else None
    previous_position = 0
    roles: list[str | None] = []
    for index, turn in enumerate(turns):
        if not isinstance(turn, dict):
            yield index, turn if isinstance(turn, BadRecord) else BadRecord("a turn must be an object.")
            return
        role = role_of(turn.get(speaker))
        if not role:
            yield index, BadRecord(f"{unknown_role(turn.get(speaker))} {_AS_TEXT}")
        if role == "system" and roles and roles[-1] != "system":
            yield index, BadRecord("a system turn seems to start another conversation. Give each a conversation_id.")
        roles.append(role)

        position = str(turn.get(position_key)).strip()
        if position.isdecimal() and len(position) <= _MAX_POSITION_DIGITS:
            if int(position) < previous_position:
                yield index, BadRecord(f"the turns are not in the order of {position_key}. Sort them by it.")
            previous_position = int(position)
    if roles[0] == "assistant" and roles[-1] == "user":
        yield 0, BadRecord("the turns run from a reply to a question, so may be newest first. Put the oldest first.")


def _until_first_file(app: str, turns: Iterable[Turn | None]) -> ChatExport:
    """Keeps the turns up to the first None, which stands for a turn that is not all text."""
    kept = []
    is_cut = False
    for turn in turns:
        if turn is None:
            is_cut = True
            break
        if turn["content"].strip():
            kept.append(turn)
    joined = []
    for role, pieces in groupby(kept, lambda turn: turn["role"]):  # An app may save one reply in several pieces.
        joined.append({"role": role, "content": "\n\n".join(piece["content"] for piece in pieces)})
    return ChatExport(app, joined, is_cut)


def _branch(nodes: dict[str, Any], last_id: Any, parent_key: str) -> list[Any]:
    """Returns the turns that led to the last one, without those that were edited or answered again."""
    unvisited = dict(nodes)  # Each node is taken once, so that a cycle ends.
    branch = []
    node_id = last_id
    while node_id in unvisited:
        node = unvisited.pop(node_id)
        branch.append(node)
        node_id = node.get(parent_key)
    return branch[::-1]


def _chatgpt_turns(nodes: list[Any]) -> Iterator[Turn | None]:
    """Yields what the user saw, which leaves out the tools' work and hidden turns."""
    for node in nodes:
        message = node.get("message")
        if not message:
            continue
        role = message["author"]["role"]
        metadata = message.get("metadata") or {}
        is_for_a_tool = (message.get("recipient") or "all") != "all"
        if role not in ("user", "assistant") or is_for_a_tool or metadata.get("is_visually_hidden_from_conversation"):
            continue

        parts = message["content"].get("parts") or []
        has_picture = any(isinstance(part, dict) and "image" in part["content_type"] for part in parts)
        if has_picture or metadata.get("attachments"):
            yield None
            continue
        # A part that was spoken is an object that holds its transcript.
        texts = [part if isinstance(part, str) else part.get("text") for part in parts]
        content = "\n".join(text for text in texts if text)
        yield {"role": role, "content": _CITATION.sub("", content)}


def _claude_turns(turns: list[Any]) -> Iterator[Turn | None]:
    if turns and turns[-1].get("parent_message_uuid"):
        turns = _branch({turn["uuid"]: turn for turn in turns}, turns[-1]["uuid"], "parent_message_uuid")
    for turn in turns:
        attached_texts = [file["extracted_content"] for file in turn.get("attachments") or []]
        has_file_without_text = len(turn.get("files") or []) > len(attached_texts)
        if has_file_without_text:
            yield None
            continue
        blocks = turn.get("content") or [{"type": "text", "text": turn["text"]}]
        texts = [block["text"] for block in blocks if block["type"] == "text"]
        yield {"role": turn["sender"], "content": "\n\n".join(attached_texts + texts)}
