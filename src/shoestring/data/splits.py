"""Reads the train, validation and test splits of a folder from the names of its files.

Three rules are applied in turn, from the strictest to the loosest: a whole name such as test.jsonl, a name that differs
from a training file's in one word, and a name that merely mentions a split. Files of records ("tables") are taken for
splits more readily than text files, since notes may be about tests or trains. All paths here are relative to the
folder, and use "/".
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from posixpath import basename, dirname, join
from typing import Literal

from shoestring.data.readers import format_of
from shoestring.data.schemas import listing

Split = Literal["train", "eval", "test"]
Family = tuple[str, str]  # These are the texts before and after a split's word in a path.

SPLIT_NAMES: dict[str, str] = {"train": "training", "eval": "validation", "test": "test"}
_SPLIT_OF: dict[str, Split] = {"train": "train", "test": "test"}
_SPLIT_OF |= dict.fromkeys(("validation", "valid", "val", "dev", "eval", "evaluation"), "eval")
_WORD = f"({'|'.join(_SPLIT_OF)})"
_SPLIT_FILE = re.compile(rf"(?:^|(?<=/)){_WORD}(?:[-_]\d[^/]*)?\.[^/]*$", re.IGNORECASE)
_SPLIT_FOLDER = re.compile(rf"(?:^|(?<=/)){_WORD}/", re.IGNORECASE)
_SPLIT_IN_NAME = re.compile(rf"(?<![a-z]){_WORD}(?:ing)?(?![a-z])(?!.*/)")
_SHARD_AND_ENDING = re.compile(r"([-_]\d+-of-\d+[^./]*)?\.[a-z]+(\.gz|\.zstd?)?$")
_DOCUMENTATION = re.compile(r"(?:^|/)(readme|licen[cs]e|metadata|dataset_infos?)\.(md|txt|rst|json)$", re.IGNORECASE)
_EXPORTED_CHATS = re.compile(r"(.*/|)conversations(-\d+)?\.json")

# These are for the looser names that people give to splits, such as trainset, test_data_v2, evals or HeldOut.
_LOOSE_SPLIT_OF: dict[str, Split] = {**_SPLIT_OF, "training": "train", "testing": "test", "tests": "test"}
_LOOSE_SPLIT_OF |= dict.fromkeys(("holdout", "heldout", "evals", "evaluations", "validations"), "eval")
_DATA_WORDS = "dataset|data|set|corpus|examples|samples|split|all|full"
_SPLIT_BEFORE_DATA_WORD = re.compile(rf"({'|'.join(_LOOSE_SPLIT_OF)})(?={_DATA_WORDS})")
_FILLER = re.compile(rf"{_DATA_WORDS}|v|k|of|part|final|new|clean|cleaned")


def named_splits(paths: Sequence[str]) -> dict[str, Split]:
    """Returns the split of each file to be read, in the same order. Files that describe or repeat splits are absent."""
    splits = _by_whole_names(_without_account_details(paths))
    splits = _by_siblings(splits)
    return _by_loose_names(splits)


def is_named_as_held_out(path: str) -> bool:
    """Tells whether a table's own name mentions a validation or test split, whatever lies beside it."""
    return _is_table(path) and _parse_name(basename(path), is_file=True).split in ("eval", "test")


def dataset_splits(own_names: Sequence[str]) -> dict[Split, str]:
    """Returns which of a dataset's own splits serves as each of ours, or nothing if none is the one to train on."""
    if len(own_names) == 1:
        return {"train": own_names[0]}
    if "train" not in own_names:
        return {}
    return {_SPLIT_OF[name]: name for name in own_names if name in _SPLIT_OF}


def describe_dataset_splits(trained: str, own_names: Sequence[str]) -> str:
    return f"its split {trained}, of: {listing(own_names, 10)}"


def _without_account_details(paths: Sequence[str]) -> list[str]:
    """An export of ChatGPT or Claude also holds the account's details, which are not to be learned."""
    chat_folders = {dirname(path) for path in paths if _EXPORTED_CHATS.fullmatch(path)}
    account_folders = {dirname(path) for path in paths if basename(path) in ("user.json", "users.json")}
    export_folders = chat_folders & account_folders
    kept = []
    for path in paths:
        is_of_export = dirname(path) in export_folders and path.endswith((".json", ".html"))
        if not is_of_export or _EXPORTED_CHATS.fullmatch(path):
            kept.append(path)
    return kept


def _by_whole_names(paths: Sequence[str]) -> dict[str, Split]:
    """Finds the splits that a whole name gives, as test.jsonl or test/ does."""
    data = [path for path in paths if not _is_documentation(path)]
    tables = {path for path in data if _is_table(path)}
    splits: dict[str, Split] = {}
    root_of = {}  # This is the folder in which a path's split is named, with its closing "/".
    for path in data:
        match = _SPLIT_FILE.search(path) if path in tables else None
        match = match or _SPLIT_FOLDER.search(path)
        if match:
            splits[path] = _SPLIT_OF[match[1].lower()]
            root_of[path] = path[: match.start()]

    # Notes may have a folder called "train" or "dev", so text files are splits only where there is nothing else.
    is_all_split = len(splits) == len(data) and "test" in splits.values()
    trained = [path for path, split in splits.items() if split == "train" and (path in tables or is_all_split)]
    if not trained:
        return dict.fromkeys(paths, "train")
    roots = tuple({root_of[path] for path in trained})
    splits = {path: split for path, split in splits.items() if path in tables or path.startswith(roots)}

    # A file that lies beside a dataset's splits may be what they were cut from, so it is left out.
    has_held_out = set(splits.values()) != {"train"}
    others = {path for path in data if path not in splits}
    if has_held_out:
        others = {path for path in others if not path.startswith(roots)}
    if others:  # The dataset lies among notes, and a README outside it is one of those.
        others |= {path for path in paths if not path.startswith(roots)}
    return {path: splits.get(path, "train") for path in paths if path in splits or path in others}


def _by_siblings(splits: dict[str, Split]) -> dict[str, Split]:
    """Finds splits such as faq_test.jsonl, which is one only where faq_train.jsonl lies beside it."""
    families_of = {path: _families(path) for path in _training_data(splits)}
    if not all(families_of.values()):  # Among other notes, model_test.md is one more.
        families_of = {path: families for path, families in families_of.items() if _is_table(path)}
    trained_families = {
        family for families in families_of.values() for family, split in families.items() if split == "train"
    }

    held: dict[str, Split] = {}
    uncut_stems = {}
    for path, families in families_of.items():
        for family, split in families.items():
            if split != "train" and family in trained_families:
                held[path] = split
                uncut_stems[path] = _uncut_stem(*family)

    folders_with_splits = {dirname(path) for path in held}
    stems_to_skip = set(uncut_stems.values())
    result = {}
    for path, split in splits.items():
        is_uncut_file = path in families_of and _stem(path) in stems_to_skip
        describes_splits = dirname(path) in folders_with_splits and _is_documentation(path)
        if not is_uncut_file and not describes_splits:
            result[path] = held.get(path, split)
    return result


def _families(path: str) -> dict[Family, Split]:
    stem = _stem(path)
    return {(stem[: word.start()], stem[word.end() :]): _SPLIT_OF[word[1]] for word in _SPLIT_IN_NAME.finditer(stem)}


def _uncut_stem(before: str, after: str) -> str:
    """Returns the stem of the file that a family was cut from: faq for faq_train, and also for train_faq."""
    if basename(before):
        return before.rstrip("-_. ") + after
    return before + after.lstrip("-_. ")


@dataclass
class _Entry:
    """A file or a folder, as its name describes it."""

    words: list[str]
    split: Split | None
    subject: tuple[str, ...]  # These words say neither its split nor merely that it is data.
    is_file: bool
    has_tables: bool = False

    @property
    def says_data(self) -> bool:
        return any(re.fullmatch(_DATA_WORDS, word) for word in self.words)

    @property
    def starts_with_split(self) -> bool:
        return self.words[0] in _LOOSE_SPLIT_OF


def _by_loose_names(splits: dict[str, Split]) -> dict[str, Split]:
    """Finds splits such as test.jsonl or testset/ beside data.jsonl, train_v2.jsonl or trainset/."""
    entries_by_folder: dict[str, dict[str, _Entry]] = defaultdict(dict)
    for path in _training_data(splits):
        is_table = _is_table(path)
        for ancestor in _paths_down_to(path):
            entries = entries_by_folder[dirname(ancestor)]
            if ancestor not in entries:
                entries[ancestor] = _parse_name(basename(ancestor), is_file=ancestor == path)
            entries[ancestor].has_tables |= is_table

    held: dict[str, Split] = {}
    for entries in entries_by_folder.values():
        held |= _held_out_entries(entries)

    folders_with_splits = {dirname(path) for path in held}
    result = {}
    for path, split in splits.items():
        if dirname(path) in folders_with_splits and _is_documentation(path):
            continue
        if split == "train":
            split = next((held[ancestor] for ancestor in _paths_down_to(path) if ancestor in held), split)
        result[path] = split
    return result


def _held_out_entries(entries: dict[str, _Entry]) -> dict[str, Split]:
    """Returns those of one folder's entries that are the validation or test split of the others."""
    others = [entry for entry in entries.values() if entry.split in (None, "train")]
    named_train = [entry for entry in others if entry.split == "train"]
    subjects = {entry.subject for entry in others}
    table_subjects = {entry.subject for entry in others if entry.has_tables}
    all_say_train = bool(others) and len(named_train) == len(others)
    all_say_data = all(entry.split == "train" or entry.says_data for entry in others)
    has_plain_train_file = any(entry.is_file and entry.has_tables and not entry.subject for entry in named_train)
    train_word_positions = {entry.starts_with_split for entry in named_train}

    def is_split(entry: _Entry) -> bool:
        if all_say_data and subjects == {entry.subject}:  # This is test.txt beside corpus.txt.
            return True
        if not entry.has_tables:  # Among other notes, test.md is one more.
            return False
        if entry.subject in table_subjects:  # This is faq_test.jsonl beside faq.jsonl.
            return True
        if has_plain_train_file:  # This is test_questions.jsonl beside train.jsonl.
            return True
        if entry.subject:
            # The splits gsm_train and math_test are named alike, while train_schedule and driving_test are not.
            return all_say_train and (() in subjects or entry.starts_with_split in train_word_positions)
        if all_say_train:
            return True
        # "dev" is as often a team as a split, and so is any folder but "test".
        if "dev" in entry.words and not named_train and not entry.says_data:
            return False
        return bool(table_subjects) and (entry.is_file or entry.split == "test")

    held: dict[str, Split] = {}
    for path, entry in entries.items():
        if entry.split is not None and entry.split != "train" and is_split(entry):
            held[path] = entry.split
    return held


def _parse_name(name: str, is_file: bool) -> _Entry:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    spaced = _stem(spaced) if is_file else spaced.lower()
    spaced = re.sub(r"(hold|held)[-_ ]out", r"\1out", spaced)
    spaced = _SPLIT_BEFORE_DATA_WORD.sub(r"\1 ", spaced)
    words = re.findall(r"[^\W\d_]+", spaced)

    mentioned = [_LOOSE_SPLIT_OF[word] for word in words if word in _LOOSE_SPLIT_OF]
    split = mentioned[-1] if mentioned else None
    if "train" in mentioned:
        split = "train"
    subject = tuple(word for word in words if word not in _LOOSE_SPLIT_OF and not _FILLER.fullmatch(word))
    return _Entry(words, split, subject, is_file)


def _training_data(splits: dict[str, Split]) -> list[str]:
    return [path for path, split in splits.items() if split == "train" and not _is_documentation(path)]


def _paths_down_to(path: str) -> list[str]:
    """Returns a, a/b and a/b/c for a/b/c."""
    return list(accumulate(path.split("/"), join))


def _stem(path: str) -> str:
    return _SHARD_AND_ENDING.sub("", path.lower())


def _is_table(path: str) -> bool:
    return format_of(path) not in (None, "text")


def _is_documentation(path: str) -> bool:
    return bool(_DOCUMENTATION.search(path))
