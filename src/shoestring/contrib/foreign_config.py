"""Another trainer's config file as flat, dotted keys, and the record of what becomes of each.

No key is dropped in silence: it gives settings, is ignored for a stated reason, or is refused. importers.py holds what
is particular to each trainer.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path
from typing import Any

import yaml

from shoestring.config import Config
from shoestring.config.file import MAX_NESTING, read_tree
from shoestring.errors import UserError

MAX_KEYS = 1000


@dataclass(frozen=True)
class Ignored:
    """The key gives no setting, unless the importer's `derive` function finds a use for it."""

    reason: str


@dataclass(frozen=True)
class Refused:
    """The key asks for something that shoestring lacks, so the import fails unless the key is off."""

    reason: str


# A table maps patterns of keys, separated by spaces, to a rule. The rule is the name of the setting that takes the
# key's value, or the settings for each value that the key may have, or a verdict.
Table = Mapping[str, str | Mapping[Any, Mapping[str, Any]] | Ignored | Refused]


@dataclass(frozen=True)
class Imported:
    """What `import_config` returns."""

    trainer: str
    settings: dict[str, Any]  # These are ready for `train`.
    verdicts: dict[str, str] = field(repr=False)  # There is one for each key of the file.
    added: list[str] = field(repr=False)  # These are the settings that no key names, with their reasons.


class ForeignConfig:
    """A file's `values` by dotted key, and the `settings` that they have given so far."""

    def __init__(self, path: Path) -> None:
        root = read_tree(path)
        leaves = list(islice(_leaves(root, ()), MAX_KEYS + 1)) if isinstance(root, yaml.MappingNode) else []
        if len(leaves) > MAX_KEYS:
            raise UserError(f"{path} is over the limit of {MAX_KEYS:,} keys.")
        self.values: dict[str, Any] = {}
        self.settings: dict[str, Any] = {}
        self._places: dict[str, str] = {}
        self._verdicts: dict[str, str] = {}
        self._refusals: list[str] = []
        self._added: list[str] = []
        self._path = path
        for key, node in leaves:
            self._places[key] = f"{path}:{node.start_mark.line + 1}: {key}"
            if key in self.values:
                self.refuse(key, "it is set twice")
            self.values[key] = _value(node)
            if _asks_for_tpus(key, self.values[key]):
                self.refuse(key, "TPUs are not supported. shoestring runs on NVIDIA GPUs and on CPUs")
        self.raise_refusals()

    def apply(self, table: Table) -> None:
        """Gives every key the verdict of its rule in the table."""
        for key, value in self.values.items():
            rule = _rule(table, key)
            switch = self._switch_that_is_off(key)
            is_unsupported = isinstance(rule, Refused) or (rule is None and key.endswith(".enabled"))
            if switch:
                self._verdicts[key] = f"ignored: {switch} is false"
            elif self.get(key) is None:
                self._verdicts[key] = "left to shoestring's default"
            elif isinstance(rule, Ignored):
                self._verdicts[key] = f"ignored: {rule.reason}"
            elif is_unsupported and value in (False, "0"):
                self._verdicts[key] = "ignored: it is off"
            elif isinstance(rule, Refused):
                self.refuse(key, rule.reason)
            elif rule is None:
                self.refuse(key, "shoestring does not know this key. Check its spelling, or remove it")
            elif "${" in str(value):
                self.refuse(key, "interpolations are not resolved. Write the value out")
            elif isinstance(rule, str):
                self.set([key], **{rule: value})
            elif self.word(key) in rule:
                self.set([key], **rule[self.word(key)])
            else:
                self.refuse(key, f"shoestring has no {value}. Choose from: {', '.join(map(str, rule)).lower()}")

    def get(self, key: str, default: Any = None) -> Any:
        """Returns the key's value, or `default` if it is missing, empty or "auto"."""
        value = self.values.get(key)
        return default if value in (None, "auto", [], {}) else value

    def word(self, key: str) -> str | bool:
        """Returns the value as a table spells it: in lower case, or as a bool."""
        word = str(self.get(key, "")).strip().lower()
        return {"true": True, "false": False}.get(word, word)

    def number(self, key: str, default: float = 0.0) -> float:
        value = self.get(key, default)
        if not re.fullmatch(r"-?(\d{1,20}\.?\d*|\.\d+)([eE][-+]?\d{1,2})?", str(value)):
            raise UserError(f"{self._places[key]} cannot be {value!r:.80}: give a number.")
        return float(value)

    def count(self, key: str, default: int = 0) -> int:
        """Returns the value as a whole number. Zero stands for the default."""
        number = self.number(key)
        if number < 0 or not number.is_integer():
            raise UserError(f"{self._places[key]} cannot be {self.values[key]}: give a whole number.")
        return int(number) or default

    def set(self, keys: Sequence[str], why: str = "", **settings: Any) -> None:
        """Records that these keys give these settings. A setting of None is left out."""
        keys = [key for key in keys if key in self.values]
        settings = {name: value for name, value in settings.items() if value is not None}
        try:
            typed = Config.load(**settings).flat()
        except UserError as error:
            place = self._places[keys[0]] if keys else self._path
            raise UserError(f"{place} does not fit: {error}") from None
        settings = {name: typed[name] for name in settings}
        self.settings |= settings
        shown = ", ".join(f"{name}: {value}" for name, value in settings.items())
        if why:
            shown += f" ({why})"
        for key in keys:
            self._verdicts[key] = f"-> {shown}" if settings else f"ignored: {why or 'it needs no setting'}"
        if settings and not keys:
            self._added.append(shown)

    def assume(self, why: str = "the source's default", **settings: Any) -> None:
        """Adds the other trainer's behaviour, for those of these settings that nothing has decided yet."""
        self.set([], why, **{name: value for name, value in settings.items() if name not in self.settings})

    def refuse(self, key: str, reason: str) -> None:
        """Records a refusal. They are raised together, so that the user sees all of them at once."""
        self._refusals.append(f"{self._places[key]} is refused: {reason}.")

    def raise_refusals(self) -> None:
        if self._refusals:
            raise UserError("\n".join(self._refusals))

    def result(self, trainer: str) -> Imported:
        self.raise_refusals()
        ordered = {name: value for name, value in Config.load(**self.settings).flat().items() if name in self.settings}
        return Imported(trainer, ordered, {key: self._verdicts[key] for key in self.values}, self._added)

    def _switch_that_is_off(self, key: str) -> str | None:
        """Returns the `enabled` key of a section around `key`, if one is false."""
        parts = key.split(".")
        for depth in range(1, len(parts)):
            switch = ".".join([*parts[:depth], "enabled"])
            if switch != key and self.values.get(switch) is False:
                return switch
        return None


def count_known_keys(table: Table, keys: Iterable[str]) -> int:
    return len([key for key in keys if _rule(table, key) is not None])


def _rule(table: Table, key: str) -> Any:
    """Returns the table's first rule with a pattern that matches the key, or None."""
    for patterns, rule in table.items():
        if any(fnmatchcase(key, pattern) for pattern in patterns.split()):
            return rule
    return None


def _asks_for_tpus(key: str, value: Any) -> bool:
    names_tpus = re.search(r"(?<![a-z])tpu(?![a-z])", key)
    return bool(names_tpus and value) or value in ("TPU", "XLA")


def _leaves(node: yaml.Node, names: tuple[str, ...]) -> Iterator[tuple[str, yaml.Node]]:
    """Yields the dotted key and the node of every value under `node`."""
    has_keys = isinstance(node, yaml.MappingNode) and node.value
    if not has_keys or len(names) > MAX_NESTING:  # A YAML alias can make a loop.
        yield ".".join(names), node
        return
    for key, inner in node.value:
        name = key.value if isinstance(key, yaml.ScalarNode) else "?"
        yield from _leaves(inner, (*names, name.strip().lstrip("-").replace("-", "_").lower()))


def _value(node: yaml.Node, nested: bool = False) -> Any:
    """Returns a node's value. Numbers stay text, as in our own files."""
    if not isinstance(node, yaml.ScalarNode):
        is_list = isinstance(node, yaml.SequenceNode) and not nested
        return [_value(item, nested=True) for item in node.value] if is_list else {}
    if node.tag.endswith(":null"):
        return None
    if node.tag.endswith(":bool"):
        return node.value.lower() in ("true", "yes", "on")
    if re.fullmatch(r"\d[eE]\+?\d", node.value):  # A count may be written as 5e8.
        return str(int(float(node.value)))
    return node.value
