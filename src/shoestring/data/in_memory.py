"""Data that is given as a Python object: a list of records, a pandas DataFrame, or a Dataset or DatasetDict.

The rows are saved as JSONL in the cache, under the hash of their content, and get a source name such as
`python://DataFrame/9f86d081884c7d65`. From there on they are read exactly as a file is. A name can be sent to other
workers and recorded in a run folder, so the run resumes in a later process that never saw the object. The saved rows
may be the only copy, so they are never evicted.
"""

import datetime
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from decimal import Decimal
from enum import Enum
from pathlib import Path, PurePath
from typing import Any
from uuid import UUID

import numpy as np

from shoestring.data.cache import cache_folder, digest, entry
from shoestring.data.jsons import is_conversation
from shoestring.data.readers import without_filler
from shoestring.data.sources import DataSource, file_digest, local_file
from shoestring.data.splits import SPLIT_NAMES, Split, dataset_splits, describe_dataset_splits
from shoestring.errors import UserError

SCHEME = "python://"
_HASH_CHARS = 16
_NAME = re.compile(rf"{SCHEME}(?P<kind>list|DataFrame|Dataset|DatasetDict)/(?P<hash>[0-9a-f]{{{_HASH_CHARS}}})")
_NOTES_FILE = "notes.json"
_WRITING_KEY = digest("writing")  # The hash is known only once the rows are written, so they are built under this key.
_LONGEST_NAME_CHARS = 255  # File systems allow no longer name for a file or a folder.
_LARGEST_NUMBER_ARRAY = 4096  # An array with more numbers than this is a picture or a sound.
_SPELLED_AS_TEXT = (datetime.date, datetime.time, datetime.timedelta, np.datetime64, Decimal, UUID, PurePath)


def source_names(data: Any) -> list[str]:
    """Returns the source names for the value of `data`, `eval_data` or `test_data` in the Python API.

    The value is one source or a list of sources. A source is a name or a path, which is returned as it is, or else
    data in memory, which is saved first. A list of strings is a list of names, unless most of the strings
    cannot be names, and then each is a document.
    """
    if isinstance(data, str | os.PathLike):
        return [os.fspath(data)]
    if isinstance(data, list | tuple) and not _is_list_of_records(data):
        return [name for source in data for name in source_names(source)]
    return [_save(data)]


def saved_source(name: str, label: str) -> DataSource:
    """Returns the source that `source_names` saved under `name`. Messages call it `label`."""
    content_hash = _parse(name)["hash"]
    folder = cache_folder("python") / content_hash
    if not folder.is_dir() or _content_hash(folder) != content_hash:
        raise UserError(
            f"The copy of {label} in {folder} is gone or has changed. "
            "Give the same data again, as in shoestring.resume(RUN, data=...)."
        )

    splits = {}
    notes = json.loads((folder / _NOTES_FILE).read_text())
    split: Split
    for split in ("train", "eval", "test"):
        path = folder / f"{split}.jsonl"
        if path.exists():
            rows_of = label if split == "train" else f"the {SPLIT_NAMES[split]} split of {label}"
            splits[split] = [replace(local_file(str(path), path), rows_of=rows_of)]
    return DataSource(name, splits, split_notes=notes, label=label)


def label_of(name: str, among: Sequence[str], role: Split = "train") -> str:
    """Returns what messages call a saved source, such as "the DataFrame", "evaluation list 2" or "the test Dataset"."""
    kind = _parse(name)["kind"]
    noun = {"train": kind, "eval": f"evaluation {kind}", "test": f"test {kind}"}[role]
    same_kind = list(dict.fromkeys(other for other in among if other.startswith(f"{SCHEME}{kind}/")))
    if len(same_kind) > 1:
        return f"{noun} {same_kind.index(name) + 1}"
    return f"the {noun}"


def _parse(name: str) -> re.Match[str]:
    match = _NAME.fullmatch(name)
    if not match:
        raise UserError(f"{name} does not name saved data. Such names are made when data is given in Python.")
    return match


def _is_list_of_records(values: Sequence[Any]) -> bool:
    """Tells a list of records, conversations or documents from a list of sources."""
    if all(isinstance(value, str) for value in values):
        return _are_documents(values)
    for value in values:
        if isinstance(value, Mapping) and not _is_instance(value, "datasets", "DatasetDict"):
            return True
        if isinstance(value, list | tuple | np.ndarray) and is_conversation(list(value[:1])):
            return True
    return False


def _are_documents(strings: Sequence[str]) -> bool:
    """The rule is strict, so that a mistyped name is reported and never trained on."""
    if 2 * sum(map(_is_prose, strings)) <= len(strings):
        return False
    return not any(map(os.path.lexists, strings))


def _is_prose(string: str) -> bool:
    if "\n" in string.strip():
        return True
    if "://" in string.partition(" ")[0]:
        return False
    if "/" in string:
        return any(len(part) > _LONGEST_NAME_CHARS for part in string.split("/"))
    is_sentence = len(string.split()) >= 3 and string.rstrip().endswith((".", "!", "?"))
    return is_sentence or string.endswith(("。", "！", "？")) or len(string) > _LONGEST_NAME_CHARS


def _is_instance(value: Any, module_name: str, class_name: str) -> bool:
    """An object's library is already imported, so an optional library never has to be imported to test for it."""
    module = sys.modules.get(module_name)
    return module is not None and isinstance(value, getattr(module, class_name))


def _save(data: Any) -> str:
    kind, splits, notes = _rows_by_split(data)
    with entry("python", _WRITING_KEY) as (_, partial):
        _write_lines(partial / _NOTES_FILE, [json.dumps(notes)])
        for split, rows in splits.items():
            _write_lines(partial / f"{split}.jsonl", _json_lines(rows, kind))

        content_hash = _content_hash(partial)
        folder = cache_folder("python") / content_hash
        folder.mkdir(0o700, exist_ok=True)
        # Each file is replaced on its own, which mends a damaged copy and does not disturb a run that is reading it.
        for path in list(partial.iterdir()):
            path.replace(folder / path.name)
    return f"{SCHEME}{kind}/{content_hash}"


def _content_hash(folder: Path) -> str:
    paths = [*sorted(folder.glob("*.jsonl")), *folder.glob(_NOTES_FILE)]
    return digest([(path.name, file_digest(path)) for path in paths])[:_HASH_CHARS]


def _write_lines(path: Path, lines: Iterable[str]) -> None:
    with path.open("w", encoding="ascii", newline="\n") as stream:
        stream.writelines(f"{line}\n" for line in lines)
        stream.flush()
        os.fsync(stream.fileno())


def _rows_by_split(data: Any) -> tuple[str, dict[Split, Iterable[Any]], list[str]]:
    """Returns the kind of the object, the rows of each of its splits, and notes for the summary."""
    if isinstance(data, list | tuple):
        return "list", {"train": data}, []
    if _is_instance(data, "pandas", "DataFrame"):
        return "DataFrame", {"train": _frame_rows(data)}, []
    if _is_instance(data, "datasets", "Dataset"):
        return "Dataset", {"train": _dataset_rows(data)}, []
    if _is_instance(data, "datasets", "DatasetDict"):
        own_names = {str(name): name for name in data}
        chosen = dataset_splits(list(own_names))
        if not chosen:
            raise UserError(
                f"The DatasetDict has no split called train. Give one of its splits: {', '.join(own_names)}."
            )
        splits: dict[Split, Iterable[Any]] = {
            split: _dataset_rows(data[own_names[own_name]]) for split, own_name in chosen.items()
        }
        return "DatasetDict", splits, [describe_dataset_splits(chosen["train"], list(own_names))]
    raise UserError(
        f"Cannot read data of type {type(data).__name__}. Give a name or a path, a list of dicts or of conversations, "
        "a pandas DataFrame, or a Dataset or DatasetDict."
    )


def _frame_rows(frame: Any) -> Iterator[dict[str, Any]]:
    # A named index is a column that `set_index` has moved.
    moved = [name for name in frame.index.names if name is not None and name not in frame.columns]
    if moved:
        frame = frame.reset_index(moved)

    names = [str(name) for name in frame.columns]
    for name in names:
        if names.count(name) > 1:
            raise UserError(f"The DataFrame has several columns called {name}. Rename or drop all but one.")

    columns = [_cells(column) for _, column in frame.items()]
    for cells in zip(*columns, strict=True):
        yield dict(zip(names, cells, strict=True))


def _cells(column: Any) -> Iterable[Any]:
    """Returns the values of a DataFrame's column."""
    # pandas turns a column of whole numbers into floats if a cell is missing. The answer 5 must not become 5.0.
    if isinstance(column.dtype, np.dtype) and column.dtype.kind == "f" and column.hasnans:
        present = column.dropna()
        if (present % 1 == 0).all() and (present.abs() <= 2**53).all():
            column = column.astype("Int64")
    return column.array


def _dataset_rows(dataset: Any) -> Iterator[dict[str, Any]]:
    if dataset.format["type"] == "custom":  # Its rows are whatever the user's transform makes of them.
        yield from dataset
        return

    # This is a copy, so the user's object keeps its format and features.
    dataset = dataset.with_format(None, dataset.format["columns"], dataset.format["output_all_columns"])
    json_columns = set()
    for column, column_feature in dataset.info.features.items():
        for feature in _leaf_features(column_feature):
            if type(feature).__name__ == "Json":
                json_columns.add(column)
            elif hasattr(feature, "decode"):
                feature.decode = False  # Decoding pictures and sounds is slow, and needs further libraries.

    for row in dataset:
        # A null inside a JSON column is the user's own. In other columns Arrow put it there.
        yield without_filler(row) | {column: row[column] for column in json_columns if column in row}


def _leaf_features(feature: Any) -> Iterator[Any]:
    if isinstance(feature, Mapping):
        for inner in feature.values():
            yield from _leaf_features(inner)
    elif hasattr(feature, "feature"):
        yield from _leaf_features(feature.feature)
    else:
        yield feature


def _json_lines(rows: Iterable[Any], kind: str) -> Iterator[str]:
    """Yields a line of JSON for each row. A NaN is written as NaN, which the JSON reader takes as null."""
    encoder = json.JSONEncoder(default=_json_value)
    for number, row in enumerate(rows):
        try:
            yield encoder.encode(row)
        except (TypeError, ValueError, RecursionError) as error:
            raise UserError(f"Row {number} of the {kind} cannot be saved as JSON: {error}.") from None


def _json_value(value: Any) -> Any:
    """Converts a value that JSON has no type for."""
    if _is_missing(value):
        return None
    if isinstance(value, _SPELLED_AS_TEXT):
        return str(value)
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, np.floating):
        return float(str(value))  # The float32 nearest to 0.1 is spelled 0.1, not 0.10000000149011612.
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray) and (value.dtype.kind in "OU" or value.size <= _LARGEST_NUMBER_ARRAY):
        return list(value) if value.ndim else value[()]
    # Anything else is not text. As an object, it is ignored in an unused column and refused where text is needed.
    return {"type": type(value).__name__}


def _is_missing(value: Any) -> bool:
    if isinstance(value, np.datetime64):
        return bool(np.isnat(value))
    pandas = sys.modules.get("pandas")
    return pandas is not None and (value is pandas.NA or value is pandas.NaT)
