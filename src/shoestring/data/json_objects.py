"""What a JSON file means where all of it is one object: a record, a holder of records, or a program's settings."""

import re
from collections.abc import Iterable
from typing import Any, Literal

from shoestring.data.layouts import find_layout, plain_key
from shoestring.data.records import BadRecord

Shape = Literal["record", "list", "values", "entries", "tasks", "credentials", "settings"]

_SECRET_KEY = re.compile(
    "(^|_)((private|secret|api|access|account|signing|ssh)_?key"
    "|secret|pass(word|wd|phrase)|token|auth|authorization|credential)s?$"
)
_KEYS_OF_OTHER_RECORDS = {"chat_messages", "current_node", "paragraphs", "qas"}  # Of exports, and of SQuAD.
_CAMEL_HUMP = re.compile("(?<=[a-z])(?=[A-Z])")
_UNSPACED_SENTENCE_CHARS = 20
_SENTENCE_END = ("?", "？", "؟", "!", "！", ".", "。")


def shape_of(whole: dict[str, Any], wanted: tuple[str, ...]) -> Shape:
    """How to read the object.

    | Shape | The object |
    | record | Is one record, or is refused as one with its keys listed |
    | list | Holds the records in the list under `list_key` |
    | values | Has a record or a document under each key, which is only its name |
    | entries | Has prompts as its keys and replies as its values |
    | tasks | Is a task of Natural Instructions |
    | credentials, settings | Is not training data |
    """
    layout = find_layout(tuple(whole), wanted)
    values = list(whole.values())
    if layout and layout.is_named:
        return "record"
    if isinstance(whole.get("Definition"), list | str) and "Instances" in _record_lists(whole):
        return "tasks"
    # A token beside a list of records, such as that of an API's next page, is never read.
    if has_credentials(whole) and not any(_is_record(whole[key][0], wanted) for key in _record_lists(whole)):
        return "credentials"
    if not any(isinstance(value, dict | list) for value in values) and _mostly(map(is_sentence, whole)):
        return "entries"
    if layout or not _KEYS_OF_OTHER_RECORDS.isdisjoint(whole):
        return "record"
    if list_key(whole):
        return "list"
    if any(_is_record(whole[key][0], wanted) for key in _record_lists(whole)):
        return "record"  # These may be splits, which must not be mixed.
    if values and all(isinstance(value, dict) for value in values):
        is_table = len(values) > 1 and values[0].keys() == values[1].keys() and not has_credentials(values[0])
        if is_table or any(_is_record(value, wanted) for value in values):
            return "values"
    if values and all(isinstance(value, str) for value in values):
        if names_entries(wanted):
            return "entries"
        if _mostly(map(is_sentence, values)):
            return "entries" if _mostly(map(_has_words, whole)) else "values"
    return "settings"


def names_entries(wanted: tuple[str, ...]) -> bool:
    """Whether --columns asks for an object's entries, whose two columns are "key" and "value"."""
    return bool(wanted) and set(map(plain_key, wanted)) <= {"key", "value"}


def list_key(whole: dict[str, Any]) -> str | None:
    """The key of the object's one list of records, or of texts if it holds nothing else."""
    keys = _record_lists(whole)
    if len(whole) == 1 and not keys:
        [(key, value)] = whole.items()
        if isinstance(value, list) and _mostly(isinstance(item, list) or is_sentence(item) for item in value):
            return key
    return keys[0] if len(keys) == 1 else None


def has_credentials(value: dict[str, Any]) -> bool:
    """Whether a key names a secret and its value looks like one, which the answer to "Reset password" does not."""
    for key, item in value.items():
        if not isinstance(item, str) or not item or is_sentence(key):
            continue
        if item.startswith("-----BEGIN") and "PRIVATE KEY" in item:
            return True
        is_one_word = not _has_words(item.removeprefix("Bearer "))
        if is_one_word and _SECRET_KEY.search(plain_key(_CAMEL_HUMP.sub("_", key))):
            return True
    return False


def is_conversation(value: Any) -> bool:
    if not (isinstance(value, list) and value and isinstance(value[0], dict)):
        return False
    keys = set(map(plain_key, value[0]))
    return "role" in keys or {"from", "value"} <= keys


def is_sentence(value: Any) -> bool:
    """Whether this is something that a person asks or says, rather than a field's name or a setting's value."""
    if not isinstance(value, str):
        return False
    is_long_without_spaces = not value.isascii() and len(value) > _UNSPACED_SENTENCE_CHARS
    return value.rstrip().endswith(_SENTENCE_END) or len(value.split(maxsplit=3)) > 3 or is_long_without_spaces


def task_record(definition: Any, instance: Any) -> Any:
    """An instance of Natural Instructions, as an Alpaca record."""
    match instance:
        case {"input": asked, "output": [answer, *_] | (str() as answer)}:
            parts = definition if isinstance(definition, list) else [definition]
            return {"instruction": "\n".join(map(str, parts)), "input": asked, "output": answer}
    return BadRecord(f"an instance needs an input and an output, not {instance!r:.60}.")


def _record_lists(whole: dict[str, Any]) -> list[str]:
    return [key for key, value in whole.items() if isinstance(value, list) and value and isinstance(value[0], dict)]


def _is_record(value: dict[str, Any], wanted: tuple[str, ...]) -> bool:
    return find_layout(tuple(value), wanted) is not None and not has_credentials(value)


def _has_words(value: Any) -> bool:
    """Whether this is words, rather than a name, a path, an address or a key. Many scripts use no spaces."""
    return isinstance(value, str) and (" " in value.strip() or not value.isascii())


def _mostly(answers: Iterable[bool]) -> bool:
    listed = list(answers)
    return 2 * sum(listed) > len(listed)
