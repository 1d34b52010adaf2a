"""Conversations as chat apps export them, brought to plain turns."""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby, takewhile
from typing import Any, NamedTuple

from shoestring.data.records import BadRecord, Message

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
