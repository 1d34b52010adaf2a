"""All of a run's data: its sources tokenized, cut to rows and split."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from shoestring.config.data import DataSettings
from shoestring.data.cache import Store, digest, load_store
from shoestring.data.chat import BUILT_IN, Template
from shoestring.data.encoding import place_name
from shoestring.data.examples import DEFAULT_HOLDOUT_TOKENS, TEXT_TOKENS, Examples, cut, default_seq_len, hold_out
from shoestring.data.layouts import listing
from shoestring.data.packing import Indices, pack_in_order, pack_tightly
from shoestring.data.rows import Batches, Rows, example_tokens
from shoestring.data.sources import Source, Split, absolute_name, find_source
from shoestring.data.summary import Part, describe, marked, problems
from shoestring.data.tokens import Encoder
from shoestring.errors import UserError

_HOLDOUT_STREAM, _PACKING_STREAM = 2**31, 2**31 + 1  # keep these draws apart from those of the epochs


@dataclass(frozen=True)
class Corpus:
    parts: list[Part]
    template: Template
    settings: DataSettings
    seed: int
    seq_len: int
    order: Indices | None  # places among the examples of the training sources
    fingerprints: dict[str, str]  # by absolute name, in the order given

    @property
    def train_tokens(self) -> int:
        return sum(int(examples["length"].sum()) for examples in self._training())

    @property
    def stop_token_ids(self) -> list[int]:
        taught = {token for part in self.parts for token in part.store.account.stop_token_ids}
        return [*sorted(taught - {self.template.encoder.eos}), self.template.encoder.eos]

    @property
    def is_chat(self) -> bool:
        return any(part.store.records["is_chat"].any() for part in self.parts if part.role == "train")

    def summary(self) -> list[str]:
        width = min(max(len(part.name) for part in self.parts), 24) + 2
        lines = [line for part in self.parts for line in describe(part, self.seq_len, width)]
        facts = [f"Rows of {self.seq_len:,} tokens", f"{self.train_tokens:,} tokens an epoch"]
        if self.settings.weights:
            shares = (f"{weight / sum(self.settings.weights):.0%}" for weight in self.settings.weights)
            facts[1] = f"drawn {' : '.join(shares)} from {self.train_tokens:,} tokens"
        if self.order is not None:
            facts.append(f"{len(self.order):,} examples in the order of {self.settings.order}, less those held out")
        if self.is_chat:
            facts.append(f"chat template: {self.template.name}")
        if self.settings.holdout != 0 and not any(part.chosen["eval"].any() for part in self.parts):
            facts.append("too little data to hold any out")
        return [*lines, "; ".join(facts), *(f"Learns the [marked] part:  {text}" for _, text in self.samples(1, 40))]

    def samples(self, count: int, most_tokens: int, split: Split = "train") -> Iterator[tuple[str, str]]:
        """The place and marked text of each source's first examples."""
        for part in self.parts:
            for example in part.examples[np.flatnonzero(part.chosen[split])[:count]]:
                place, ids, scored = self._spelled(example)
                yield place, marked(self.template.tokenizer, ids, scored, most_tokens)

    def examples(self) -> Iterator[tuple[str, NDArray[np.int64], NDArray[np.bool_]]]:
        """The place, ids and scored flags of every example, held out or not, in the order of the files."""
        return (self._spelled(example) for part in self.parts for example in part.examples)

    def batches(self, can_pack: bool) -> Batches:
        shuffle = self.settings.shuffle and self.order is None
        runs = self._training() if self.settings.weights else [_joined(self._training())]
        rows = [self._rows(examples, can_pack, self.seed if shuffle else None) for examples in runs]
        edges = np.cumsum(np.concatenate([[0], *(np.diff(run.edges) for run in rows)]))
        joined = Rows(self._stores, _joined([run.examples for run in rows]), edges, self.seq_len, rows[0].pad_id)
        weights, seed = self.settings.weights or (1,), self.seed if shuffle else None
        return Batches(joined, [len(run) for run in rows], weights, self.settings.batch_tokens, seed)

    def held_out(self, split: Literal["eval", "test"], can_pack: bool) -> dict[str, Rows]:
        held = (part for part in self.parts if part.chosen[split].any())
        return {part.name: self._rows(part.examples[part.chosen[split]], can_pack, None) for part in held}

    @property
    def _stores(self) -> list[Store]:
        return [part.store for part in self.parts]

    def _training(self) -> list[Examples]:
        parts = [part for part in self.parts if part.role == "train"]
        if self.order is None:
            return [part.examples[part.chosen["train"]] for part in parts]
        trained = np.concatenate([part.chosen["train"] for part in parts])
        return [_joined([part.examples for part in parts])[self.order[trained[self.order]]]]

    def _rows(self, examples: Examples, can_pack: bool, seed: int | None) -> Rows:
        if not (can_pack and self.settings.pack):
            counts = np.ones(len(examples), np.int64)
        elif seed is None:
            counts = pack_in_order(examples["length"], self.seq_len)
        else:
            mixed = np.random.RandomState([seed, _PACKING_STREAM]).permutation(len(examples))
            order, counts = pack_tightly(examples["length"][mixed], self.seq_len)
            examples = examples[mixed[order]]
        return Rows(self._stores, examples, np.r_[0, np.cumsum(counts)], self.seq_len, self.template.encoder.eos)

    def _spelled(self, example: Any) -> tuple[str, NDArray[np.int64], NDArray[np.bool_]]:
        store = self.parts[example["store"]].store
        record = store.records[example["record"]]
        return place_name(store.files, (record["file"], record["line"])), *example_tokens(self._stores, example)


def prepare(
    sources: Sequence[str], tokenizer: Any, settings: DataSettings, *, seed: int, context_tokens: int | None
) -> Corpus:
    """Tokenize the sources, or find them in the cache. Sets the tokenizer's chat template to the one that was used."""
    if settings.weights and len(settings.weights) != len(sources):
        raise UserError(
            f"--weights needs one number for each of the {len(sources)} sources, not {len(settings.weights)}."
        )
    template = _template(tokenizer, settings, context_tokens)
    training = _find(sources, settings)
    wanted: list[tuple[Source, Split, Split]] = [(source, "train", "train") for source in training]  # its split, role
    shares: dict[Split, float | None] = {"test": settings.test_holdout, "eval": settings.holdout}
    for role, names in (("eval", settings.eval_data), ("test", settings.test_data)):
        split: Split = role  # type: ignore[assignment]
        if names:
            shares[split] = 0
            wanted += [
                (source, split if split in source.splits else "train", split) for source in _find(names, settings)
            ]
        elif shares[split] != 0:
            wanted += [(source, split, split) for source in training if split in source.splits]
    stores = _load([source.splits[split] for source, split, _ in wanted], template, settings)
    seq_len = settings.seq_len or default_seq_len(stores, context_tokens, settings.batch_tokens, settings.pack)

    parts = []
    for number, ((source, _, role), store) in enumerate(zip(wanted, stores, strict=True)):
        examples = cut(store, number, seq_len)[: settings.max_examples]
        chosen = {split: np.full(len(examples), split == role) for split in ("train", "eval", "test")}
        for index, (split, share) in enumerate(shares.items() if role == "train" else ()):
            if split not in source.splits:
                left = np.flatnonzero(chosen["train"])
                share = share and share * len(examples) / max(len(left), 1)  # of the whole, not of what is left
                held = left[hold_out(examples[left], store.records["checksum"], share, [seed, _HOLDOUT_STREAM, index])]
                chosen["train"][held], chosen[split][held] = False, True
        if role == "eval" and settings.holdout is None and not settings.eval_data:  # a dataset's own can be huge
            chosen[role] &= np.cumsum(examples["length"]) - examples["length"] < DEFAULT_HOLDOUT_TOKENS
        parts.append(_checked(Part(source.name, role, source.notes, store, examples, chosen), seq_len))

    order = _read_order(settings.order, parts) if settings.order else None
    fingerprints: dict[str, str] = {}
    for source, split, _ in wanted:
        name = absolute_name(source.name)
        fingerprints[name] = digest(fingerprints.get(name), [file.digest for file in source.splits[split]])
    if settings.order and order is not None:
        fingerprints[absolute_name(settings.order)] = digest(order.tolist())
    if settings.chat_template and settings.chat_template not in BUILT_IN:
        fingerprints[absolute_name(settings.chat_template)] = digest(template.source)
    corpus = Corpus(parts, template, settings, seed, seq_len, order, fingerprints)
    if not corpus.train_tokens:
        raise UserError(f"Every example in {settings.order} is held out. Add --holdout 0.")
    if settings.chat_template or corpus.is_chat:
        tokenizer.chat_template = template.source
    return corpus


def evaluation_rows(
    sources: Sequence[str], tokenizer: Any, settings: DataSettings, *, stride: int | None, context_tokens: int | None
) -> dict[str, Rows]:
    """All of each source, one example or window a row. Windows that overlap score each token once."""
    template = _template(tokenizer, settings, context_tokens)
    found = _find(sources, settings)
    files = [source.splits.get("test") or source.splits.get("eval") or source.splits["train"] for source in found]
    stores = _load(files, template, settings)
    seq_len = settings.seq_len or default_seq_len(stores, context_tokens, None, pack=False)
    if stride is not None and not 0 < stride <= (settings.seq_len or max(seq_len, TEXT_TOKENS)):
        raise UserError(f"--stride must be between 1 and --seq-len ({seq_len}), or some tokens would be passed over.")
    rows = {}
    for number, (source, store) in enumerate(zip(found, stores, strict=True)):
        examples = cut(store, number, seq_len, stride)[: settings.max_examples]
        _checked(Part(source.name, "eval", source.notes, store, examples, {}), seq_len)
        rows[source.name] = Rows(stores, examples, np.arange(len(examples) + 1), seq_len, template.encoder.eos)
    return rows


def _template(tokenizer: Any, settings: DataSettings, context_tokens: int | None) -> Template:
    if context_tokens and (settings.seq_len or 0) > context_tokens:
        raise UserError(f"--seq-len {settings.seq_len} is more than the {context_tokens} tokens that the model takes.")
    return Template(tokenizer, Encoder(tokenizer, settings.special_tokens), settings.chat_template)


def _find(names: Sequence[str], settings: DataSettings) -> list[Source]:
    if not names:
        raise UserError("Name the data: a file, a folder, a glob, a URL or a Hub dataset.")
    absolute = [absolute_name(name) for name in names]
    for name in (name for index, name in enumerate(names) if absolute[index] in absolute[:index]):
        raise UserError(f"{name} is named twice. To draw more from a source, use --weights.")
    return [find_source(name, settings) for name in names]


def _load(groups: Sequence[Any], template: Template, settings: DataSettings) -> list[Store]:
    stores = [load_store(files, template, settings) for files in groups]
    if settings.columns and not any(store.account.used_columns for store in stores):
        read_as = "; ".join(how for store in stores for how in store.account.read_as) or "plain text"
        raise UserError(
            f"--columns asks for {listing(settings.columns, 30)}, but no source has that. Found: {read_as}."
        )
    return stores


def _checked(part: Part, seq_len: int) -> Part:
    if not len(part.examples):
        raise UserError(f"{part.name} has nothing to score: {'; '.join(problems(part, seq_len)) or 'it is empty'}.")
    return part


def _read_order(name: str, parts: Sequence[Part]) -> Indices:
    count = sum(len(part.examples) for part in parts if part.role == "train")
    path = Path(name).expanduser()
    try:
        text = "\n".join(map(str, np.load(path).ravel())) if path.suffix == ".npy" else path.read_text("utf-8-sig")
    except (OSError, ValueError, EOFError) as error:
        raise UserError(f"Cannot read the order in {name}: {error}") from None
    order = []
    for word in re.finditer(r"[^\s,\[\]]+", text):
        if not (word[0].isdecimal() and len(word[0]) < 19 and int(word[0]) < count):
            line = text.count("\n", 0, word.start()) + 1
            raise UserError(f"{name}:{line}: {word[0][:40]!r} is not an example's number, from 0 to {count - 1}.")
        order.append(int(word[0]))
    if not order:
        raise UserError(f"{name} is empty. It should list examples' numbers, from 0 to {count - 1}.")
    return np.array(order, np.int64)


def _joined(groups: Sequence[Examples]) -> Examples:
    return np.concatenate(groups) if groups[1:] else groups[0]
