"""What each record of a file means: a document, a conversation, or something that is not to be learned.

Records that judge their replies: preference pairs, and columns that mark a reply as good or bad.
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any, BinaryIO

from shoestring.config.settings import DataConfig
from shoestring.data.chat_logs import (
    Turn,
    as_history,
    is_turns,
    joined_turns,
    prompt_turns,
    read_export,
    reply_turns,
    speaker_of,
    with_roles,
)
from shoestring.data.jsons import is_conversation, is_sentence
from shoestring.data.readers import format_of, read_file
from shoestring.data.records import (
    TOO_DEEP,
    BadRecord,
    Conversation,
    Message,
    Numbered,
    ReadStats,
    SourceLocation,
    TextFile,
    as_text,
    content_text,
    read_messages,
    read_tools,
    role_of,
    unknown_role,
)
from shoestring.data.schemas import REPLY_LABEL, SAID, LeftOut, RecordSchema, find_layout, key_like, no_layout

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


Item = str | TextFile | Conversation

# Some datasets have a column called "reasoning" that holds a switch or a grade.
_NOT_REASONING = re.compile(r"on|off|true|false|yes|no|none|null|nan|n/a|low|medium|high|[\d.]*", re.IGNORECASE)
_WHY_IDLE = {
    "assistant": "no conversation has speakers with names of their own",
    "encoding": "every file is Unicode or plain ASCII",
    "clean_text": "there are no documents, and no conversation needed repair",
    "special_tokens": "no text holds a special token's string",
    "skip_bad": "every record could be read",
}


def read_items(
    raw: BinaryIO, name: str, file_number: int, settings: DataConfig, stats: ReadStats
) -> Iterator[tuple[int, Item | BadRecord]]:
    """Yields each record's line with its meaning, or with the reason why it cannot be used.

    What can be read but must not be learned is counted in the account instead.
    """
    records = _with_questions_apart(read_file(raw, name, settings, stats), stats)
    for line, value in joined_turns(records, format_of(name) in ("json", "text", None), settings, stats):
        item: Item | BadRecord | LeftOut
        try:
            item = _item(value, (file_number, line), settings, stats)
        except BadRecord as error:
            item = error
        except RecursionError:
            item = BadRecord(TOO_DEEP)
        if isinstance(item, LeftOut):
            stats.count(item.event, (file_number, line))
        else:
            yield line, item


def idle_flags(settings: DataConfig, accounts: Sequence[ReadStats], has_chats: bool) -> list[str]:
    """A line for each reading flag that was given, but made no difference to any of the sources."""
    used = {flag for stats in accounts for flag in stats.used_flags}
    reasons = {flag: why for flag, why in _WHY_IDLE.items() if getattr(settings, flag) and flag not in used}
    if settings.score == "all" and not has_chats:
        reasons["score"] = "there are no conversations, and documents are always scored whole"
    lines = [f"--{flag.replace('_', '-')} changed nothing: {why}." for flag, why in reasons.items()]
    if settings.chat_template and not has_chats:
        lines.append("--chat-template changed nothing that is learned: there are no conversations.")
    return lines


def _with_questions_apart(records: Numbered, stats: ReadStats) -> Numbered:
    """SQuAD's record is an article, whose paragraphs each have several questions. Each question becomes a record."""
    for line, record in records:
        if not (isinstance(record, dict) and ("paragraphs" in record or "qas" in record)):
            yield line, record
            continue
        paragraphs = record.get("paragraphs", [record])
        if not (is_turns(paragraphs) and all(isinstance(paragraph.get("qas"), list) for paragraph in paragraphs)):
            yield line, record
            continue
        stats.describe("SQuAD")
        for paragraph in paragraphs:
            for asked in paragraph["qas"]:
                match asked:
                    case {"question": question, "answers": answers}:
                        yield line, {"question": question, "context": paragraph.get("context"), "answers": answers}
                    case _:
                        yield line, BadRecord(f"each of qas needs a question and answers, not {asked!r:.60}.")


def _item(value: Any, place: SourceLocation, settings: DataConfig, stats: ReadStats) -> Item | LeftOut:
    if not isinstance(value, dict):
        if isinstance(value, BadRecord):
            raise value
        if isinstance(value, str | TextFile | LeftOut):
            return value
        if not is_conversation(value):
            raise BadRecord(f'a record must be an object such as {{"text": "..."}}, not {value!r:.60}.')
        value = {"messages": value}

    keys = tuple(value)
    layout = find_layout(keys, settings.columns)
    if not (layout and layout.is_named) and (export := read_export(value)):
        stats.describe(f"exported by {export.app}")
        if export.is_cut:
            stats.count("ended before a turn with a picture or a file", place)
        return Conversation(read_messages(export.turns))
    if not layout and len(keys) == 1 and is_sentence(keys[0]):
        return _item({"question": keys[0], "answer": value[keys[0]]}, place, settings, stats)
    if not layout:
        raise no_layout(keys, settings.columns)

    stats.describe(layout.description)
    if layout.is_named:
        stats.used_columns = True
    first = value[layout.columns[0]]
    if layout.kind == "text" or (layout.kind == "named" and not isinstance(first, list)):
        return as_text(first, layout.columns[0])
    if layout.kind == "turn":  # One whose roles are known has been joined to the others by now.
        raise BadRecord(f"{unknown_role(first)} Or learn it as a document, with --columns TEXT.")
    if column := marked_bad_by(value, layout):
        return LeftOut(f"left out, since {column} marks the reply as bad")
    return _conversation(value, layout, settings, stats)


def _conversation(record: dict[str, Any], layout: RecordSchema, settings: DataConfig, stats: ReadStats) -> Conversation:
    def messages_of(turns: Any) -> list[Message]:
        if settings.assistant and is_turns(turns):
            turns = with_roles(turns, settings.assistant, stats)
        return read_messages(turns)

    *prompt_columns, last_column = layout.columns
    if layout.kind == "preference":
        pair = read_pair(record, layout)
        messages = messages_of(as_history(_history(record, layout) + pair.prompt) + pair.chosen)
    elif layout.kind == "exchange":
        prompt = prompt_turns([record[column] for column in prompt_columns], prompt_columns)
        reply = reply_turns(record[last_column], last_column)
        messages = messages_of(_history(record, layout) + as_history(prompt) + reply)
    else:
        messages = messages_of(_chat_turns(_from_json(record[last_column], last_column)))
        if layout.reply and messages and messages[-1]["role"] != "assistant":
            reply = reply_turns(record[layout.reply], layout.reply)
            messages = as_history(messages) + messages_of(reply)

    if layout.reasoning and messages:
        _add_reasoning(messages[-1], record[layout.reasoning], layout.reasoning)
    if layout.system:
        _add_system(messages, content_text(record[layout.system], layout.system))
    return Conversation(messages, _tools(record, layout))


def _chat_turns(entries: Any) -> Any:
    """Some files hold a conversation as a list of exchanges, such as {"human": ..., "assistant": ...}."""
    if not is_turns(entries) or speaker_of(entries[0]):
        return entries
    turns = []
    for entry in entries:
        layout = find_layout(tuple(entry), ())
        if not layout or layout.kind != "exchange":
            turns.append(entry)
            continue
        *prompt_columns, reply_column = layout.columns
        if layout.system and entry[layout.system]:
            turns.append({"role": "system", "content": entry[layout.system]})
        turns += prompt_turns([entry[column] for column in prompt_columns], prompt_columns)
        reply = reply_turns(entry[reply_column], reply_column)
        if layout.reasoning:
            _add_reasoning(reply[-1], entry[layout.reasoning], layout.reasoning)
        turns += as_history(reply) if marked_bad_by(entry, layout) else reply
    return turns


def _history(record: dict[str, Any], layout: RecordSchema) -> list[Turn]:
    """The turns before the prompt, which are given as turns or as [prompt, reply] pairs."""
    if not layout.history:
        return []
    history = _from_json(record[layout.history], layout.history) or []
    if is_turns(history):
        return _chat_turns(history)
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise BadRecord("history must be a list of turns, or of [prompt, reply] pairs.")
    turns = []
    for prompt, reply in history:
        turns += prompt_turns([prompt], ["history"]) + reply_turns(reply, "history")
    return turns


def _add_reasoning(reply: Message, value: Any, column: str) -> None:
    steps = value if isinstance(value, list) else [value]
    reasoning = "\n".join(as_text(step, column) for step in steps)
    # Datasets often repeat in a column what the reply holds already.
    has_reasoning = "reasoning_content" in reply or "</think>" in str(reply.get("content"))
    if reply.get("role") == "assistant" and not has_reasoning and not _NOT_REASONING.fullmatch(reasoning.strip()):
        reply["reasoning_content"] = reasoning.strip().removeprefix("<think>").removesuffix("</think>").strip()


def _add_system(messages: list[Message], system: str) -> None:
    if not system.strip():
        return
    if not messages or messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    elif system.strip() not in messages[0]["content"]:
        messages[0]["content"] = f"{system}\n\n{messages[0]['content']}"


def _tools(record: dict[str, Any], layout: RecordSchema) -> list[Any]:
    if layout.tools:
        return read_tools(_from_json(record[layout.tools], layout.tools))
    # OpenAI's preference pairs have them beside the prompt's messages.
    prompt = record[layout.columns[0]]
    return read_tools(prompt.get("tools")) if isinstance(prompt, dict) else []


def _from_json(value: Any, column: str) -> Any:
    """A table's cell holds a list as JSON."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value.strip() else []
    except ValueError as error:
        raise BadRecord(f"{column} is not valid JSON ({error}). If it is plain text, add --columns.") from None
