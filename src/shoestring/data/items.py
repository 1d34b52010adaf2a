"""Decides what each record of a file means: a document, a conversation, or something that is not to be learned.

A schema says what a record's keys hold. What only the values show is settled here: whether a reply is marked as bad,
where a preference pair's prompt ends, and whether the record has two meanings, between which the user must choose.
"""

import json
import re
import shlex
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
    turns_in_cell,
    with_roles,
)
from shoestring.data.jsons import is_conversation, is_sentence
from shoestring.data.readers import format_of, read_file
from shoestring.data.records import (
    MARK_KEYS,
    TOO_DEEP,
    AmbiguousRecord,
    BadRecord,
    Conversation,
    LeftOut,
    Message,
    Numbered,
    ReadStats,
    SourceLocation,
    TextFile,
    as_text,
    content_text,
    is_blank,
    read_messages,
    read_tools,
    role_of,
    snake_case,
    unknown_role,
)
from shoestring.data.schemas import (
    BOOKKEEPING,
    OWN_REASONING,
    SAID,
    VERDICT,
    RecordSchema,
    find_schema,
    is_like,
    key_like,
    keys_like,
    listing,
    no_schema,
    read_verdict,
)

_TRANSCRIPT_TURN = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):")
_LAST_WORD = re.compile(r"\s*(?<!\S)\S*\Z")
_LONGEST_WORD_CHARS = 40
_LONGEST_CLASSIFIED_CHARS = 500  # A longer text beside a category is as likely an article as a query to classify.
# A column called "reasoning" may hold a switch, a grade or a kind of reasoning. Each is one word or one number.
_NOT_REASONING = re.compile(r"[A-Za-z_/-]*|[\d.]*")
_TURN_BOOKKEEPING = rf"{BOOKKEEPING}|uuid|type|model|(\w+_)?(time|timestamp|date)|(created|updated)(_at)?"
_MAX_EVENTS = 40  # Keys that are named in the summary come from the data, which may have any number of them.
_WHY_IDLE = {
    "assistant": "no conversation has speakers with names of their own",
    "encoding": "every file is Unicode or plain ASCII",
    "clean_text": "there are no documents, and no conversation needed repair",
    "special_tokens": "no text holds a special token's string",
    "skip_bad": "every record could be read",
}

Item = str | TextFile | Conversation


@dataclass(frozen=True)
class Pair:
    """A prompt and two ways to go on from it, each as turns in the file's own spelling."""

    prompt: list[Turn]
    chosen: list[Turn]
    rejected: list[Turn]


def read_items(
    raw: BinaryIO, name: str, file_number: int, settings: DataConfig, stats: ReadStats
) -> Iterator[tuple[int, Item | BadRecord]]:
    """Yields each record's line with its meaning, or with the reason why it cannot be used.

    What can be read but must not be learned is counted in `stats` instead.
    """
    records = _without_left_out(read_file(raw, name, settings, stats), file_number, stats)
    records = _with_questions_apart(records, stats)
    is_json = format_of(name) in ("json", "text", None)
    for line, value in joined_turns(records, is_json, settings, stats):
        place = (file_number, line)
        item: Item | BadRecord | LeftOut
        try:
            item = _read_item(value, place, settings, stats)
        except BadRecord as error:
            item = error
        except RecursionError:
            item = BadRecord(TOO_DEEP)
        if isinstance(item, LeftOut):
            stats.count(item.event, place)
        else:
            yield line, item


def read_pair(record: dict[str, Any], schema: RecordSchema) -> Pair:
    """Reads a record of the kind "preference", whether its prompt has columns of its own or begins both replies."""
    assert schema.rejected
    *prompt_columns, chosen_column = schema.columns
    prompt = prompt_turns([_unwrap_turns(record[column]) for column in prompt_columns], prompt_columns)
    chosen = _unwrap_turns(record[chosen_column])
    rejected = _unwrap_turns(record[schema.rejected])
    if isinstance(chosen, bool) or isinstance(rejected, bool):
        raise BadRecord(f"{chosen_column} and {schema.rejected} must each hold a reply, not true or false.")
    if not prompt_columns and isinstance(chosen, str) and isinstance(rejected, str):
        return _pair_of_texts(chosen, rejected)

    chosen = reply_turns(chosen, chosen_column)
    rejected = reply_turns(rejected, schema.rejected)
    if len(chosen) > 1 and role_of(speaker_of(chosen[0])) != "assistant":
        # Each is a whole conversation, so that a prompt column could only repeat its start.
        return _pair_of_conversations(chosen, rejected)
    if role_of(speaker_of(prompt[-1])) == "assistant":
        # The history's last turn is empty where it invites the reply, and may also be a copy of either reply.
        if _said(prompt[-1]) not in ("", _said(chosen[0]), _said(rejected[0])):
            raise BadRecord(f"{prompt_columns[0]} ends with a reply that is neither the chosen nor the rejected one.")
        prompt = prompt[:-1]
    return Pair(prompt, chosen, rejected)


def idle_flags(settings: DataConfig, all_stats: Sequence[ReadStats], has_chats: bool) -> list[str]:
    """Returns a line for each reading flag that was given, but made no difference to any of the sources."""
    used = {flag for stats in all_stats for flag in stats.used_flags}
    reasons = {flag: why for flag, why in _WHY_IDLE.items() if getattr(settings, flag) and flag not in used}
    if settings.score == "all" and not has_chats:
        reasons["score"] = "there are no conversations, and documents are always scored whole"
    lines = [f"--{flag.replace('_', '-')} changed nothing: {why}." for flag, why in reasons.items()]
    if settings.chat_template and not has_chats:
        lines.append("--chat-template changed nothing that is learned: there are no conversations.")
    return lines


def _without_left_out(records: Numbered, file_number: int, stats: ReadStats) -> Numbered:
    for line, record in records:
        if isinstance(record, LeftOut):
            stats.count(record.event, (file_number, line))
        else:
            yield line, record


def _with_questions_apart(records: Numbered, stats: ReadStats) -> Numbered:
    """Makes a record of each question in SQuAD, whose own record is an article with several to a paragraph."""
    for line, record in records:
        paragraphs = _squad_paragraphs(record)
        if not paragraphs:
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


def _squad_paragraphs(record: Any) -> list[dict[str, Any]]:
    if not isinstance(record, dict) or ("paragraphs" not in record and "qas" not in record):
        return []
    paragraphs = record.get("paragraphs", [record])
    if is_turns(paragraphs) and all(isinstance(paragraph.get("qas"), list) for paragraph in paragraphs):
        return paragraphs
    return []


def _read_item(value: Any, place: SourceLocation, settings: DataConfig, stats: ReadStats) -> Item | LeftOut:
    if not isinstance(value, dict):
        if isinstance(value, BadRecord):
            raise value
        if isinstance(value, str | TextFile):
            return value
        if not is_conversation(value):
            raise BadRecord(f'a record must be an object such as {{"text": "..."}}, not {value!r:.60}.')
        value = {"messages": value}

    keys = tuple(value)
    schema = find_schema(keys, settings.columns)
    export = None if schema and schema.is_named else read_export(value)
    if export:
        stats.describe(f"exported by {export.app}")
        if export.is_cut:
            stats.count("ended before a turn with a picture or a file", place)
        return Conversation(read_messages(export.turns))
    if not schema and len(keys) == 1 and is_sentence(keys[0]):
        return _read_item({"question": keys[0], "answer": value[keys[0]]}, place, settings, stats)
    if not schema:
        raise no_schema(keys, settings.columns)

    stats.describe(schema.description)
    if schema.is_named:
        stats.used_columns = True
    first = value[schema.columns[0]]
    is_named_text = schema.kind == "named" and not isinstance(turns_in_cell(first), list)
    if schema.kind == "text" or is_named_text:
        return as_text(first, schema.columns[0])
    if schema.kind == "turn":  # A turn whose role is known has been joined to the others by now.
        raise BadRecord(f"{unknown_role(first)} Or learn it as a document, with --columns TEXT.")
    if schema.is_labelled_text:
        _check_label_is_reply(value, schema)

    bad_column, unclear_column = _judge(value, schema)
    if unclear_column:
        raise AmbiguousRecord(
            f"{unclear_column} is {value[unclear_column]!r:.40}, which does not say whether the reply is good. "
            f"Make it true or false, or learn every reply with {_columns_flag(*_named_columns(value, schema))}."
        )
    if bad_column:
        return LeftOut(f"left out, since {bad_column} marks the reply as bad")
    return _ConversationReader(place, settings, stats).read(value, schema)


def _check_label_is_reply(record: dict[str, Any], schema: RecordSchema) -> None:
    """Asks what a labelled text is, where it may be a document with a note rather than an example to classify."""
    text_column, label_column = schema.columns
    label = record[label_column]
    is_article = not is_like(text_column, "texts?") or len(str(record[text_column])) > _LONGEST_CLASSIFIED_CHARS
    is_note = is_like(label_column, r"category\w*") and (is_article or is_blank(label))
    as_document = f"Learn {text_column} as a document with {_columns_flag(text_column)}"
    if isinstance(label, list | dict):
        raise AmbiguousRecord(f"{label_column} holds several values. {as_document}, or make each label one text.")
    if is_note:
        raise AmbiguousRecord(
            f"{label_column} may be a note about {text_column}, or the reply to it. "
            f"{as_document}, or learn to classify it with {_columns_flag(text_column, label_column)}."
        )


def _judge(record: dict[str, Any], schema: RecordSchema) -> tuple[str | None, str | None]:
    """Returns a column that marks the record's reply as bad, and one whose verdict on it is unclear."""
    bad_column = None
    unclear_column = None
    for column in schema.verdicts:
        # A number may as well be a class, so --columns is the way to have it passed over.
        verdict = read_verdict(column, record[column], reads_numbers=not schema.is_named)
        if verdict == "bad":
            bad_column = bad_column or column
        elif verdict == "unclear" and not schema.is_named and column not in schema.replies:
            unclear_column = unclear_column or column
    # Beside an ordinary reply, a column such as "rejected" holds either a worse reply or a mark on this one.
    if schema.kind != "preference" and schema.rejected:
        is_mark = str(record[schema.rejected]).strip().lower() in ("true", "yes", "1")
        if is_mark:
            bad_column = bad_column or schema.rejected
    return bad_column, unclear_column


def _named_columns(record: dict[str, Any], schema: RecordSchema) -> list[str]:
    """Returns what --columns must name to read the record as its schema does."""
    columns = list(schema.columns)
    if len(schema.replies) == 1:
        turns = turns_in_cell(record[columns[0]])
        if is_turns(turns) and role_of(speaker_of(turns[-1])) != "assistant":
            columns += schema.replies
    if schema.reasoning and len(columns) > 1:
        columns.insert(-1, schema.reasoning)
    return columns


def _columns_flag(*columns: str) -> str:
    return f"--columns {shlex.join(columns)}"


class _ConversationReader:
    """Makes a conversation of one record, and counts each part of the record that is not used."""

    def __init__(self, place: SourceLocation, settings: DataConfig, stats: ReadStats) -> None:
        self._place = place
        self._assistants = settings.assistant
        self._stats = stats
        self._events: list[str] = []
        self._unused_keys: list[str] = []

    def read(self, record: dict[str, Any], schema: RecordSchema) -> Conversation:
        *prompt_columns, last_column = schema.columns
        if schema.kind == "preference":
            pair = read_pair(record, schema)
            messages = self._messages(as_history(self._history(record, schema) + pair.prompt) + pair.chosen)
        elif schema.kind == "exchange":
            prompt = prompt_turns([record[column] for column in prompt_columns], prompt_columns)
            reply = reply_turns(record[last_column], last_column)
            messages = self._messages(self._history(record, schema) + as_history(prompt) + reply)
        else:
            messages = self._messages(self._chat_turns(_parse_cell(record[last_column], last_column)))
            if schema.replies and messages:
                messages = self._with_reply_column(messages, record, schema)

        if schema.reasoning and messages:
            self._add_reasoning(messages[-1], record, schema)
        if schema.system:
            _add_system(messages, content_text(record[schema.system], schema.system))
        tools = _tools(record, schema)
        if self._events or self._unused_keys:
            self._count_events()
        return Conversation(messages, tools)

    def _messages(self, turns: Any) -> list[Message]:
        if is_turns(turns):
            if self._assistants:
                turns = with_roles(turns, self._assistants, self._stats)
            turns = [self._with_verdicts_applied(turn) if len(turn) > 2 else turn for turn in turns]
        return read_messages(turns, self._unused_keys)

    def _with_verdicts_applied(self, turn: Turn) -> Turn:
        """Keeps a reply as mere context if one of its own keys says, in words, that it is bad."""
        if role_of(speaker_of(turn)) != "assistant":
            return turn
        for key in keys_like(tuple(turn), VERDICT):
            if snake_case(key) in MARK_KEYS or read_verdict(key, turn[key], reads_numbers=False) != "bad":
                continue
            self._events.append(f"with a reply that {key} marks as bad, which is not learned")
            return {other: value for other, value in turn.items() if other != key} | {"weight": 0}
        return turn

    def _with_reply_column(
        self, messages: list[Message], record: dict[str, Any], schema: RecordSchema
    ) -> list[Message]:
        """Adds the reply that stands beside a chat, unless the chat holds its own last reply already."""
        chat_column = schema.columns[0]
        replies = [column for column in schema.replies if not is_blank(record[column])]
        prompts = [column for column in schema.prompts if not is_blank(record[column])]
        if messages[-1]["role"] != "assistant":
            if len(schema.replies) == 1:
                [column] = schema.replies
                return as_history(messages) + self._messages(reply_turns(record[column], column))
            if replies:
                raise AmbiguousRecord(
                    f"{chat_column} ends with a prompt, which any of {listing(replies, 6)} could answer. "
                    f"Name one, as in {_columns_flag(chat_column, replies[0])}."
                )
            return messages

        def is_in_chat(column: str) -> bool:
            value = record[column]
            if isinstance(value, list | dict):  # Turns beside a chat are its own, parted into a prompt and a reply.
                return True
            return any(as_text(value, column).strip() in message["content"] for message in messages)

        if not replies or any(map(is_in_chat, replies)):
            return messages
        if prompts and not any(map(is_in_chat, prompts)):
            raise AmbiguousRecord(
                f"{prompts[0]} and {replies[0]} are not among the turns of {chat_column}. Learn them after those turns "
                f"with {_columns_flag(chat_column, prompts[0], replies[0])}, "
                f"or the turns alone with {_columns_flag(chat_column)}."
            )
        self._events.append(f"with {replies[0]} not used, since the turns end with a reply")
        return messages

    def _chat_turns(self, entries: Any) -> Any:
        """Returns a chat's turns. Some files list exchanges instead, such as {"human": ..., "assistant": ...}."""
        if not is_turns(entries) or speaker_of(entries[0]):
            return entries
        turns = []
        for entry in entries:
            schema = find_schema(tuple(entry), ())
            if not schema or schema.kind != "exchange":
                turns.append(entry)
                continue
            *prompt_columns, reply_column = schema.columns
            if schema.system and entry[schema.system]:
                turns.append({"role": "system", "content": entry[schema.system]})
            turns += prompt_turns([entry[column] for column in prompt_columns], prompt_columns)
            reply = reply_turns(entry[reply_column], reply_column)
            if schema.reasoning:
                self._add_reasoning(reply[-1], entry, schema)
            bad_key, unclear_key = _judge(entry, schema)
            if bad_key:
                self._events.append(f"with a reply that {bad_key} marks as bad, which is not learned")
                reply = as_history(reply)
            turns += reply
            self._unused_keys += [key for key in (*schema.unused, unclear_key) if key and not is_blank(entry[key])]
        return turns

    def _history(self, record: dict[str, Any], schema: RecordSchema) -> list[Turn]:
        """Returns the turns before the prompt, which are given as turns or as [prompt, reply] pairs."""
        if not schema.history:
            return []
        history = _parse_cell(record[schema.history], schema.history) or []
        if is_turns(history):
            return self._chat_turns(history)
        if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            raise BadRecord("history must be a list of turns, or of [prompt, reply] pairs.")
        turns = []
        for prompt, reply in history:
            turns += prompt_turns([prompt], ["history"]) + reply_turns(reply, "history")
        return turns

    def _add_reasoning(self, reply: Message, record: dict[str, Any], schema: RecordSchema) -> None:
        column = schema.reasoning
        assert column
        value = record[column]
        # Datasets often repeat in a column what the reply holds already.
        has_reasoning = "reasoning_content" in reply or "</think>" in str(reply.get("content"))
        if reply.get("role") != "assistant" or has_reasoning or is_blank(value):
            return
        if isinstance(value, dict):  # A logged request has its settings for thinking here.
            reasoning = ""
        else:
            steps = value if isinstance(value, list) else [value]
            reasoning = "\n".join(as_text(step, column) for step in steps).strip()
        if _NOT_REASONING.fullmatch(reasoning):
            self._events.append(f"with {column} not used, since it holds a setting or one word")
            return
        if not schema.is_named and not is_like(column, OWN_REASONING):
            columns = _named_columns(record, schema)
            raise AmbiguousRecord(
                f"{column} may be the reply's own reasoning, or a remark about it. To learn it, rename it to "
                f"reasoning. To leave it out, add {_columns_flag(*(name for name in columns if name != column))}."
            )
        reply["reasoning_content"] = reasoning.removeprefix("<think>").removesuffix("</think>").strip()

    def _count_events(self) -> None:
        for key in self._unused_keys:
            if is_like(key, _TURN_BOOKKEEPING):
                continue
            event = f"with {listing([key], 1)} in a turn, which is not used"
            if event not in self._stats.events and len(self._stats.events) >= _MAX_EVENTS:
                event = "with other keys in a turn, which are not used"
            self._events.append(event)
        for event in dict.fromkeys(self._events):
            self._stats.count(event, self._place)


def _add_system(messages: list[Message], system: str) -> None:
    if not system.strip():
        return
    if not messages or messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    elif system.strip() not in messages[0]["content"]:
        messages[0]["content"] = f"{system}\n\n{messages[0]['content']}"


def _tools(record: dict[str, Any], schema: RecordSchema) -> list[Any]:
    if schema.tools:
        return read_tools(_parse_cell(record[schema.tools], schema.tools))
    # OpenAI's preference pairs have them beside the prompt's messages.
    prompt = record[schema.columns[0]]
    return read_tools(prompt.get("tools")) if isinstance(prompt, dict) else []


def _parse_cell(value: Any, column: str) -> Any:
    """Returns the list that a column must hold, which a table's cell has as JSON."""
    if not isinstance(value, str):
        return value
    if not value.strip():
        return []
    try:
        return json.loads(value)
    except ValueError as error:
        raise BadRecord(f"{column} is not valid JSON ({error}). If it is plain text, add --columns.") from None


def _unwrap_turns(value: Any) -> Any:
    """Returns the turns that one side of a pair holds in any of the usual wrappings, or else the value itself."""
    if isinstance(value, dict):
        return value.get("messages", [value])
    if isinstance(value, str) and value.lstrip().startswith("Human:") and "\n\nAssistant:" in value:
        return _transcript_turns(value)
    return turns_in_cell(value)


def _transcript_turns(transcript: str) -> list[Turn]:
    """Parts a conversation of Anthropic's HH data, which is one text. As a prompt, it ends with an empty reply."""
    _, *pieces = _TRANSCRIPT_TURN.split(transcript)
    speakers = pieces[::2]
    texts = pieces[1::2]
    return [{"role": speaker, "content": text.strip()} for speaker, text in zip(speakers, texts, strict=True)]


def _said(turn: Turn) -> Any:
    return turn.get(key_like(tuple(turn), SAID) or "content")


def _pair_of_conversations(chosen: list[Turn], rejected: list[Turn]) -> Pair:
    """Takes the turns that both sides begin with as the prompt, which never holds the last turn of either."""
    if len(rejected) == 1:  # Only the chosen side repeats the prompt.
        return Pair(chosen[:-1], chosen[-1:], rejected)
    shared = 0
    for chosen_turn, rejected_turn in zip(chosen[:-1], rejected[:-1], strict=False):
        if chosen_turn != rejected_turn:
            break
        shared += 1
    return Pair(chosen[:shared], chosen[shared:], rejected[shared:])


def _pair_of_texts(chosen: str, rejected: str) -> Pair:
    """Takes the whole words that both sides begin with as the prompt."""
    shared = commonprefix([chosen, rejected])  # noqa: RUF071
    last_word = _LAST_WORD.search(shared, max(0, len(shared) - _LONGEST_WORD_CHARS))
    cut = len(shared)  # Scripts that put no spaces between words are cut where the texts part.
    if last_word and (last_word.start() > 0 or shared.isascii()):
        cut = last_word.start()
    prompt = prompt_turns([shared[:cut]], ["prompt"])
    return Pair(prompt, reply_turns(chosen[cut:], "chosen"), reply_turns(rejected[cut:], "rejected"))
