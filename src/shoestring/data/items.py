"""What each record of a file means: a document or a conversation."""

from collections.abc import Iterator
from typing import Any, BinaryIO

from shoestring.config.data import DataSettings
from shoestring.data.exports import read_export
from shoestring.data.files import format_of, read_file
from shoestring.data.jsons import is_conversation
from shoestring.data.layouts import find_layout, no_layout, read_record
from shoestring.data.messages import read_messages
from shoestring.data.records import TOO_DEEP, Account, BadRecord, Conversation, Place, TextFile
from shoestring.data.turns import joined_turns

Item = str | TextFile | Conversation


def read_items(
    raw: BinaryIO, name: str, file_number: int, settings: DataSettings, account: Account
) -> Iterator[tuple[int, Item | BadRecord]]:
    """Yields each record's line with its meaning, or with the reason why it cannot be used."""
    records = read_file(raw, name, settings, account)
    for line, value in joined_turns(records, format_of(name) == "json", settings, account):
        item: Item | BadRecord
        try:
            item = _item(value, (file_number, line), settings, account)
        except BadRecord as error:
            item = error
        except RecursionError:
            item = BadRecord(TOO_DEEP)
        yield line, item


def _item(value: Any, place: Place, settings: DataSettings, account: Account) -> Item:
    if isinstance(value, BadRecord):
        raise value
    if isinstance(value, (str, TextFile)):
        return value
    record = {"messages": value} if is_conversation(value) else value
    if not isinstance(record, dict):
        raise BadRecord(f'a record must be an object such as {{"text": "..."}}, not {value!r:.60}.')
    layout = find_layout(tuple(record), settings.columns)
    if not (layout and layout.chosen) and (export := read_export(record)):
        account.describe(f"exported by {export.app}")
        if export.is_cut:
            account.count("ended before a turn with a picture or a file", place)
        return Conversation(read_messages(export.turns))
    if not layout:
        raise no_layout(tuple(record), settings.columns)
    account.describe(layout.description)
    account.used_columns |= layout.chosen
    return read_record(record, layout, settings)
