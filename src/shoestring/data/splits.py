"""Which of a folder's files are read, and the split that their names give them."""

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
SPLIT_OF: dict[str, Split] = {"train": "train", "test": "test"}
SPLIT_OF |= dict.fromkeys(("validation", "valid", "val", "dev", "eval", "evaluation"), "eval")
SPLIT_NAMES: dict[str, str] = {"train": "training", "eval": "validation", "test": "test"}
_WORD = f"({'|'.join(SPLIT_OF)})"
_SPLIT_FILE = re.compile(rf"(?:^|(?<=/)){_WORD}(?:[-_]\d[^/]*)?\.[^/]*$", re.IGNORECASE)
_SPLIT_FOLDER = re.compile(rf"(?:^|(?<=/)){_WORD}/", re.IGNORECASE)
_SPLIT_IN_NAME = re.compile(rf"(?<![a-z]){_WORD}(?:ing)?(?![a-z])(?!.*/)")
_SHARD_AND_ENDING = re.compile(r"([-_]\d+-of-\d+[^./]*)?\.[a-z]+(\.gz|\.zstd?)?$")
_ABOUT_DATA = re.compile(r"(?:^|/)(readme|licen[cs]e|metadata|dataset_infos?)\.(md|txt|rst|json)$", re.IGNORECASE)
_EXPORTED_CHATS = re.compile(r"(.*/|)conversations(-\d+)?\.json")

# The looser names that people give to splits, such as trainset, test_data_v2 or HeldOut.
_LOOSE_SPLIT_OF = SPLIT_OF.copy()
_LOOSE_SPLIT_OF |= {"training": "train", "testing": "test", "holdout": "eval", "heldout": "eval"}
_DATA_WORDS = "dataset|data|set|corpus|examples|samples|split|all|full"
_GLUED = re.compile(rf"({'|'.join(_LOOSE_SPLIT_OF)})(?={_DATA_WORDS})")
_FILLER = re.compile(rf"{_DATA_WORDS}|v|k|of|part|final|new|clean|cleaned")

Family = tuple[str, str]  # what comes before and after a split's word in a name


def named_splits(inners: Sequence[str]) -> dict[str, Split]:
    """The split of each file to be read, in the same order. What lies beside splits describes or repeats them."""
    return _by_loose_names(_by_siblings(_by_whole_names(_without_accounts(inners))))


def dataset_splits(own_names: Sequence[str]) -> dict[Split, str]:
    """Returns which of a dataset's own splits serves as each of ours, or nothing if none is the one to train on."""
    if len(own_names) == 1:
        return {"train": own_names[0]}
    if "train" not in own_names:
        return {}
    return {SPLIT_OF[name]: name for name in own_names if name in SPLIT_OF}


def describe_dataset_splits(trained: str, own_names: Sequence[str]) -> str:
    return f"its split {trained}, of: {listing(own_names, 10)}"


def _by_whole_names(inners: Sequence[str]) -> dict[str, Split]:
    """As in test.jsonl or test/."""
    data = [inner for inner in inners if not _ABOUT_DATA.search(inner)]
    tables = {inner for inner in data if format_of(inner) != "text"}
    found = {
        inner: match
        for inner in data
        if (match := (inner in tables and _SPLIT_FILE.search(inner)) or _SPLIT_FOLDER.search(inner))
    }
    named = {inner: SPLIT_OF[match[1].lower()] for inner, match in found.items()}
    # Notes may have a folder called "train" or "dev", so without tables nothing else may be there.
    is_all_split = len(named) == len(data) and "test" in named.values()
    trained = [inner for inner in named if named[inner] == "train" and (inner in tables or is_all_split)]
    if not trained:
        return dict.fromkeys(inners, "train")
    roots = tuple({inner[: found[inner].start()] for inner in trained})
    named = {inner: split for inner, split in named.items() if inner in tables or inner.startswith(roots)}
    has_held_out = set(named.values()) != {"train"}
    rest = {inner for inner in data if inner not in named and not (has_held_out and inner.startswith(roots))}
    rest |= {inner for inner in inners if rest and not inner.startswith(roots)}  # the README of notes around it
    return {inner: named.get(inner, "train") for inner in inners if inner in named or inner in rest}


def _by_siblings(splits: dict[str, Split]) -> dict[str, Split]:
    """As in faq_test.jsonl, which is only a split where faq_train.jsonl lies beside it."""
    data = {inner: _families(inner) for inner in splits if splits[inner] == "train" and not _ABOUT_DATA.search(inner)}
    if not all(data.values()):  # among other notes, model_test.md is one more
        data = {inner: families for inner, families in data.items() if format_of(inner) != "text"}
    trained = {family for families in data.values() for family, split in families.items() if split == "train"}
    held = {
        inner: (family, split)
        for inner, families in data.items()
        for family, split in families.items()
        if family in trained and split != "train"
    }
    folders = {dirname(inner) for inner in held}
    wholes = {_uncut_stem(*family) for family, _ in held.values()}
    return {
        inner: held[inner][1] if inner in held else split
        for inner, split in splits.items()
        if not (inner in data and _stem(inner) in wholes)  # faq.jsonl, which the others were cut from
        and not (dirname(inner) in folders and _ABOUT_DATA.search(inner))
    }


@dataclass
class _Entry:
    """A file or a folder, as its name describes it."""

    split: Split | None
    subject: tuple[str, ...]  # the words that say neither its split nor merely that it is data
    says_data: bool
    is_file: bool
    has_tables: bool = False


def _by_loose_names(splits: dict[str, Split]) -> dict[str, Split]:
    """As in test.jsonl or testset/ beside data.jsonl, train_v2.jsonl or trainset/."""
    trained = [inner for inner in splits if splits[inner] == "train" and not _ABOUT_DATA.search(inner)]
    folders: dict[str, dict[str, _Entry]] = defaultdict(dict)
    for inner in trained:
        is_table = format_of(inner) != "text"
        for path in _paths_down_to(inner):
            entries = folders[dirname(path)]
            if path not in entries:
                entries[path] = _entry(basename(path), is_file=path == inner)
            entries[path].has_tables |= is_table
    held: dict[str, Split] = {}
    for entries in folders.values():
        held |= _held_entries(entries)
    with_splits = {dirname(path) for path in held}
    named = {}
    for inner, split in splits.items():
        if not (dirname(inner) in with_splits and _ABOUT_DATA.search(inner)):
            found = [held[path] for path in _paths_down_to(inner) if path in held]
            named[inner] = found[0] if found and split == "train" else split
    return named


def _held_entries(entries: dict[str, _Entry]) -> dict[str, Split]:
    """Those of one folder's entries that are the validation or test split of the others."""
    others = [entry for entry in entries.values() if entry.split in (None, "train")]
    table_subjects = {entry.subject for entry in others if entry.has_tables}
    all_say_train = bool(others) and all(entry.split == "train" for entry in others)
    all_say_data = all(entry.split == "train" or entry.says_data for entry in others)
    subjects = {entry.subject for entry in others}
    held: dict[str, Split] = {}
    for path, entry in entries.items():
        if entry.split is None or entry.split == "train":
            continue
        if entry.has_tables:
            # A folder called dev is more often a team's than a split.
            is_bare = not entry.subject and (entry.is_file or entry.split == "test")
            is_split = entry.subject in table_subjects or all_say_train or (is_bare and bool(table_subjects))
            is_split |= all_say_data and subjects == {entry.subject}
        else:  # among other notes, test.md is one more
            is_split = all_say_data and subjects == {entry.subject}
        if is_split:
            held[path] = entry.split
    return held


def _entry(name: str, is_file: bool) -> _Entry:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    spaced = _stem(spaced) if is_file else spaced.lower()
    spaced = re.sub(r"(hold|held)[-_ ]out", r"\1out", spaced)
    words = re.findall(r"[^\W\d_]+", _GLUED.sub(r"\1 ", spaced))
    said = [_LOOSE_SPLIT_OF[word] for word in words if word in _LOOSE_SPLIT_OF]
    subject = tuple(word for word in words if word not in _LOOSE_SPLIT_OF and not _FILLER.fullmatch(word))
    says_data = any(re.fullmatch(_DATA_WORDS, word) for word in words)
    split = "train" if "train" in said else next(reversed(said), None)
    return _Entry(split, subject, says_data, is_file)


def _paths_down_to(inner: str) -> list[str]:
    return list(accumulate(inner.split("/"), join))


def _uncut_stem(before: str, after: str) -> str:
    return before.rstrip("-_. ") + after if basename(before) else before + after.lstrip("-_. ")


def _families(inner: str) -> dict[Family, Split]:
    stem = _stem(inner)
    return {(stem[: word.start()], stem[word.end() :]): SPLIT_OF[word[1]] for word in _SPLIT_IN_NAME.finditer(stem)}


def _stem(inner: str) -> str:
    return _SHARD_AND_ENDING.sub("", inner.lower())


def _without_accounts(inners: Sequence[str]) -> list[str]:
    """An export of ChatGPT or Claude also holds the account's details, which are not to be learned."""
    chats = {inner: found[1] for inner in inners if (found := _EXPORTED_CHATS.fullmatch(inner))}
    roots = tuple(root for root in set(chats.values()) if f"{root}user.json" in inners or f"{root}users.json" in inners)
    details = {
        inner for inner in inners if inner.endswith((".json", ".html")) and inner.removesuffix(basename(inner)) in roots
    }
    return [inner for inner in inners if inner in chats or inner not in details]
