"""A foreign config as flat keys, and what becomes of each."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path
from typing import Any

import yaml

from shoestring.config import Config
from shoestring.config.file import MAX_NESTING, read_tree
from shoestring.errors import UserError

MAX_KEYS = 1000
NO_TENSORFLOW = "TensorFlow checkpoints are not supported. Convert the model to PyTorch first"
FP32_MASTERS = "the source keeps fp32 weights and moments; without this line a recent GPU needs a third of the memory"


@dataclass(frozen=True)
class Ignored:
    """Unless the importer's `derive` finds a use for the key."""

    reason: str


@dataclass(frozen=True)
class Refused:
    reason: str


# Patterns of keys, separated by spaces, and a setting's name, the settings for each value, or a verdict.
Table = Mapping[str, str | Mapping[Any, Mapping[str, Any]] | Ignored | Refused]
OWN_SCALER = Ignored("shoestring's dynamic loss scale has its own constants")


@dataclass(frozen=True)
class Imported:
    trainer: str
    settings: dict[str, Any]  # for `train`
    verdicts: dict[str, str]  # for each key of the file
    added: list[str]  # settings that no key names, with their reasons


class Keys:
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
            if (self.values[key] and re.search(r"(?<![a-z])tpu(?![a-z])", key)) or self.values[key] in ("TPU", "XLA"):
                self.refuse(key, "TPUs are not supported. shoestring runs on NVIDIA GPUs and on CPUs")
        self.refuse_if_any()

    def count_known(self, table: Table) -> int:
        return sum(_rule(table, key) is not None for key in self.values)

    def apply(self, table: Table) -> None:
        for key, value in self.values.items():
            rule = _rule(table, key)
            sections = [f"{key[: dot.start()]}.enabled" for dot in re.finditer(r"\.", key)]
            switch = next((name for name in sections if name != key and self.values.get(name) is False), None)
            if switch:
                self._verdicts[key] = f"ignored: {switch} is false"
            elif self.get(key) is None:
                self._verdicts[key] = "left to shoestring's default"
            elif isinstance(rule, Ignored):
                self._verdicts[key] = f"ignored: {rule.reason}"
            elif (isinstance(rule, Refused) or (not rule and key.endswith(".enabled"))) and value in (False, "0"):
                self._verdicts[key] = "ignored: it is off"
            elif isinstance(rule, Refused):
                self.refuse(key, rule.reason)
            elif rule is None:
                self.refuse(key, "shoestring does not know this key. Check its spelling, or remove it")
            elif "${" in str(value):
                self.refuse(key, "interpolations are not resolved. Write the value out")
            elif isinstance(rule, str):
                self.set([key], **{rule: value})
            elif (word := self.word(key)) in rule:
                self.set([key], **rule[word])
            else:
                self.refuse(key, f"shoestring has no {value}. Choose from: {', '.join(map(str, rule)).lower()}")

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        return default if value in (None, "auto", [], {}) else value

    def word(self, key: str) -> str | bool:
        """The value as a table spells it."""
        word = str(self.get(key, "")).strip().lower()
        return {"true": True, "false": False}.get(word, word)

    def number(self, key: str, default: float = 0.0) -> float:
        value = self.get(key, default)
        if not re.fullmatch(r"-?(\d{1,20}\.?\d*|\.\d+)([eE][-+]?\d{1,2})?", str(value)):
            raise UserError(f"{self._places[key]} cannot be {value!r:.80}: give a number.")
        return float(value)

    def count(self, key: str, default: int = 0) -> int:
        """Zero stands for the default."""
        if (number := self.number(key)) < 0 or number % 1:
            raise UserError(f"{self._places[key]} cannot be {self.values[key]}: give a whole number.")
        return int(number) or default

    def set(self, keys: Sequence[str], why: str = "", **settings: Any) -> None:
        """Records that these keys give these settings. A setting of None is left out."""
        keys = [key for key in keys if key in self.values]
        settings = {name: value for name, value in settings.items() if value is not None}
        try:
            typed = Config.load(**settings).flat()
        except UserError as error:
            raise UserError(f"{self._places[keys[0]] if keys else self._path} does not fit: {error}") from None
        settings = {name: typed[name] for name in settings}
        self.settings |= settings
        shown = ", ".join(f"{name}: {value}" for name, value in settings.items()) + (f" ({why})" if why else "")
        for key in keys:
            self._verdicts[key] = f"-> {shown}" if settings else f"ignored: {why or 'it needs no setting'}"
        if settings and not keys:
            self._added.append(shown)

    def assume(self, why: str = "the source's default", **settings: Any) -> None:
        """Writes out what the source does where nothing else has decided."""
        self.set([], why, **{name: value for name, value in settings.items() if name not in self.settings})

    def refuse(self, key: str, reason: str) -> None:
        self._refusals.append(f"{self._places[key]} is refused: {reason}.")

    def refuse_if_any(self) -> None:
        if self._refusals:
            raise UserError("\n".join(self._refusals))

    def result(self, trainer: str) -> Imported:
        self.refuse_if_any()
        ordered = {name: value for name, value in Config.load(**self.settings).flat().items() if name in self.settings}
        return Imported(trainer, ordered, {key: self._verdicts[key] for key in self.values}, self._added)


def _rule(table: Table, key: str) -> Any:
    return next((rule for names, rule in table.items() if any(fnmatchcase(key, n) for n in names.split())), None)


def _leaves(node: yaml.Node, names: tuple[str, ...]) -> Iterator[tuple[str, yaml.Node]]:
    if not (isinstance(node, yaml.MappingNode) and node.value) or len(names) > MAX_NESTING:  # an alias can be a loop
        yield ".".join(names), node
        return
    for key, inner in node.value:
        name = key.value if isinstance(key, yaml.ScalarNode) else "?"
        yield from _leaves(inner, (*names, name.strip().lstrip("-").replace("-", "_").lower()))


def _value(node: yaml.Node, nested: bool = False) -> Any:
    """Numbers stay text, as in our own files."""
    if not isinstance(node, yaml.ScalarNode):
        is_list = isinstance(node, yaml.SequenceNode) and not nested
        return [_value(item, nested=True) for item in node.value] if is_list else {}
    if node.tag.endswith(":null"):
        return None
    if node.tag.endswith(":bool"):
        return node.value.lower() in ("true", "yes", "on")
    return str(int(float(node.value))) if re.fullmatch(r"\d[eE]\+?\d", node.value) else node.value
