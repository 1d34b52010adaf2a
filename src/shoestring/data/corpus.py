"""All of a run's data: its sources tokenized, cut to rows and split."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from shoestring.config.settings import DataConfig
from shoestring.data import holdout
from shoestring.data.cache import TokenCache, digest, evict, load_token_cache
from shoestring.data.chat_template import BUILT_IN, TEMPLATE_DAY, Template
from shoestring.data.dataset import (
    TEXT_TOKENS,
    BatchSampler,
    Examples,
    Indices,
    PackedDataset,
    SourceSplit,
    cut,
    default_seq_len,
    example_tokens,
    first_examples,
    longest_row,
    pack_in_order,
    pack_tightly,
    read_order,
)
from shoestring.data.records import tally
from shoestring.data.resolve import absolute_name, find_sources
from shoestring.data.schemas import listing
from shoestring.data.sources import DataSource, File, fixed_folder, tallies
from shoestring.data.splits import SPLIT_NAMES, Split
from shoestring.data.summary import BRIEF_TOKENS, describe, idle_settings, is_capped, marked, problems
from shoestring.data.text import Encoder
from shoestring.errors import UserError

_PACKING_STREAM = 2**31 + 1  # keeps these draws apart from those of the epochs and the holdout


@dataclass(frozen=True)
class Corpus:
    parts: list[SourceSplit]
    template: Template
    settings: DataConfig
    seed: int
    seq_len: int
    order: Indices | None  # places among the examples of the training sources
    fingerprints: dict[str, str]  # by absolute name, in the order given

    @property
    def train_tokens(self) -> int:
        return sum(int(examples["length"].sum()) for examples in self._training())

    @property
    def tokens_digest(self) -> str:
        """A hash of the examples' tokens and masks, their order, and the split that each is in.

        It does not depend on paths or on the layout of the cache, so runs can record it and compare it later.
        """
        summed = hashlib.sha256()
        for part in self.parts:
            summed.update(digest(part.cache.tokens_digest, part.cache.bos, len(part.examples)).encode())
            for field in ("start", "length", "context", "bos"):
                summed.update(part.examples[field].astype("<i8").data)
            for split in ("train", "eval", "test"):
                summed.update(np.packbits(part.chosen[split]).data)
        if self.order is not None:
            summed.update(self.order.astype("<i8").data)
        return summed.hexdigest()

    @property
    def stop_token_ids(self) -> list[int]:
        taught = {token for part in self.parts for token in part.cache.stats.stop_token_ids}
        return [*sorted(taught - {self.template.encoder.eos}), self.template.encoder.eos]

    @property
    def is_chat(self) -> bool:
        return any(part.cache.records["is_chat"].any() for part in self.parts if part.role == "train")

    def summary(self) -> list[str]:
        facts = [f"Rows of {self.seq_len:,} tokens", f"{self.train_tokens:,} tokens an epoch"]
        if self.settings.weights:
            shares = (f"{weight / sum(self.settings.weights):.0%}" for weight in self.settings.weights)
            facts[1] = f"drawn {' : '.join(shares)} from {self.train_tokens:,} tokens"
        if self.order is not None:
            facts.append(f"{len(self.order):,} examples in the order of {self.settings.order}, less those held out")
        if self.is_chat:
            facts.append(f"chat template: {self.template.name}")
        if self.settings.holdout != 0 and not any(part.chosen["eval"].any() for part in self.parts):
            has_copies = any(part.released for part in self.parts)
            facts.append(f"too little {'distinct ' if has_copies else ''}data to hold any out")
        samples = (f"Learns the [marked] part:  {text}" for _, text in self.samples(1, BRIEF_TOKENS))
        return [*self.sources_summary(with_splits=True), "; ".join(facts), *samples]

    def sources_summary(self, with_splits: bool) -> list[str]:
        """How each source was read and what was left out of it, and which settings changed nothing."""
        width = min(max(len(part.name) for part in self.parts), 32) + 2
        lines = [line for part in self.parts for line in describe(part, self.seq_len, width, with_splits)]
        return [*lines, *idle_settings(self.settings, self.parts)]

    def hidden_by(self, run_folder: str | Path) -> str | None:
        """A file that is read now, and that would be skipped as a run's output once `run_folder` holds a run."""
        folder = Path(run_folder).expanduser().resolve()
        for part in self.parts:
            local = {file.name: file.fetch().resolve() for file in part.cache.files if not file.is_remote}
            inside = [name for name, path in local.items() if path.is_relative_to(folder)]
            # A run's folder is skipped whole only where the source starts above it.
            starts_above = not fixed_folder(part.name).resolve().is_relative_to(folder)
            if inside and (starts_above or len(inside) < len(local)):
                return inside[0]
        return None

    def samples(self, count: int, most_tokens: int, split: Split = "train") -> Iterator[tuple[str, str]]:
        """The place and marked text of each source's first examples."""
        for part in self.parts:
            for example in part.examples[np.flatnonzero(part.chosen[split])[:count]]:
                place, ids, scored = self._spelled(example)
                yield place, marked(self.template.tokenizer, ids, scored, most_tokens)

    def examples(self) -> Iterator[tuple[str, NDArray[np.int64], NDArray[np.bool_]]]:
        """The place, ids and scored flags of every example, held out or not, in the order of the files."""
        return (self._spelled(example) for part in self.parts for example in part.examples)

    def batches(self, can_pack: bool) -> BatchSampler:
        shuffle = self.settings.shuffle and self.order is None
        runs = self._training() if self.settings.weights else [_joined(self._training())]
        rows = [self._rows(examples, can_pack, self.seed if shuffle else None) for examples in runs]
        edges = np.cumsum(np.concatenate([[0], *(np.diff(run.edges) for run in rows)]))
        joined = PackedDataset(
            self._caches, _joined([run.examples for run in rows]), edges, self.seq_len, rows[0].pad_id
        )
        weights, seed = self.settings.weights or (1,), self.seed if shuffle else None
        return BatchSampler(joined, [len(run) for run in rows], weights, self.settings.batch_tokens, seed)

    def held_out(self, split: Literal["eval", "test"], can_pack: bool) -> dict[str, PackedDataset]:
        held = (part for part in self.parts if part.chosen[split].any())
        return {part.name: self._rows(part.examples[part.chosen[split]], can_pack, None) for part in held}

    @property
    def _caches(self) -> list[TokenCache]:
        return [part.cache for part in self.parts]

    def _training(self) -> list[Examples]:
        parts = [part for part in self.parts if part.role == "train"]
        if self.order is None:
            return [part.examples[part.chosen["train"]] for part in parts]
        trained = np.concatenate([part.chosen["train"] for part in parts])
        return [_joined([part.examples for part in parts])[self.order[trained[self.order]]]]

    def _rows(self, examples: Examples, can_pack: bool, seed: int | None) -> PackedDataset:
        if not (can_pack and self.settings.pack):
            counts = np.ones(len(examples), np.int64)
        elif seed is None:
            counts = pack_in_order(examples["length"], self.seq_len)
        else:
            mixed = np.random.RandomState([seed, _PACKING_STREAM]).permutation(len(examples))
            order, counts = pack_tightly(examples["length"][mixed], self.seq_len)
            examples = examples[mixed[order]]
        return PackedDataset(
            self._caches, examples, np.r_[0, np.cumsum(counts)], self.seq_len, self.template.encoder.eos
        )

    def _spelled(self, example: Any) -> tuple[str, NDArray[np.int64], NDArray[np.bool_]]:
        cache = self.parts[example["cache"]].cache
        record = cache.records[example["record"]]
        return cache.files[record["file"]].place(record["line"]), *example_tokens(self._caches, example)


def prepare(
    sources: Sequence[str],
    tokenizer: Any,
    settings: DataConfig,
    *,
    seed: int,
    context_tokens: int | None,
    refuse_copies: bool = True,
) -> Corpus:
    """Tokenize the sources, or find them in the cache. Sets the tokenizer's chat template to the one that was used.

    Evaluation or test data that is a copy of the training data is refused. A run that has already begun passes
    `refuse_copies=False`, and those examples are then not scored.
    """
    if settings.weights and len(settings.weights) != len(sources):
        raise UserError(
            f"--weights needs one number for each of the {len(sources)} sources, not {len(settings.weights)}."
        )
    template = _template(tokenizer, settings, context_tokens)
    wanted = _wanted(sources, settings)
    caches = _load([source.splits[split] for source, split, _ in wanted], template, settings)
    seq_len = settings.seq_len or default_seq_len(caches, context_tokens, settings.batch_tokens, settings.pack)
    parts = []
    for number, ((source, split, role), cache) in enumerate(zip(wanted, caches, strict=True)):
        is_own_split = role != "train" and not _held_out_by(settings)[role][0]
        notes = [] if is_own_split else _notes(source, split, role)
        part = _part(source.label or source.name, role, notes, cache, cut(cache, number, seq_len), seq_len, settings)
        if role == "train":
            holdout.draw(part, _shares(source, settings), seed)
        elif role == "eval" and settings.holdout is None and not settings.eval_data:
            holdout.cap(part)
        parts.append(part)
    unscored = _unscored_tests(wanted, template, settings, seq_len)
    holdout.separate(parts, unscored, tokenizer, refuse_copies=refuse_copies, keep_every_source=bool(settings.weights))
    for test in unscored:
        if test.released:
            trained = next(part for part in parts if part.name == test.name)
            trained.notes.append("its test split holds most of the training data, and cannot give a held-out score")

    names = [*sources, *settings.eval_data, *settings.test_data]
    fingerprints = _fingerprints(names, [(source, split) for source, split, _ in wanted])
    order = None
    if settings.order:
        order = read_order(settings.order, parts)
        fingerprints[absolute_name(settings.order)] = digest(order.tolist())
    if settings.chat_template and settings.chat_template not in BUILT_IN:
        fingerprints[absolute_name(settings.chat_template)] = digest(template.source)
    corpus = Corpus(parts, template, settings, seed, seq_len, order, fingerprints)
    if not corpus.train_tokens:
        raise UserError(f"Every example in {settings.order} is held out. Add --holdout 0.")
    if settings.chat_template or corpus.is_chat:
        tokenizer.chat_template = template.source
    return corpus


def prepare_evaluation(
    sources: Sequence[str], tokenizer: Any, settings: DataConfig, *, stride: int | None, context_tokens: int | None
) -> Corpus:
    """All of each source, as the corpus's evaluation split. Windows that overlap score each token once."""
    template = _template(tokenizer, settings, context_tokens)
    found = find_sources(sources, settings)
    preferred: tuple[Split, ...] = ("test", "eval", "train")
    wanted = [(source, next(split for split in preferred if split in source.splits)) for source in found]
    caches = _load([source.splits[split] for source, split in wanted], template, settings)
    seq_len = settings.seq_len or default_seq_len(caches, context_tokens, None, pack=False)
    if stride is not None and not 0 < stride <= (settings.seq_len or max(seq_len, TEXT_TOKENS)):
        raise UserError(f"--stride must be between 1 and --seq-len ({seq_len}), or some tokens would be passed over.")
    parts = []
    for number, ((source, split), cache) in enumerate(zip(wanted, caches, strict=True)):
        examples = cut(cache, number, seq_len, stride)
        parts.append(
            _part(
                source.label or source.name, "eval", _notes(source, split, "eval"), cache, examples, seq_len, settings
            )
        )
    return Corpus(parts, template, settings, 0, seq_len, None, _fingerprints(sources, wanted))


def evaluation_rows(
    sources: Sequence[str], tokenizer: Any, settings: DataConfig, *, stride: int | None, context_tokens: int | None
) -> dict[str, PackedDataset]:
    """All of each source, one example or window a row."""
    corpus = prepare_evaluation(sources, tokenizer, settings, stride=stride, context_tokens=context_tokens)
    return corpus.held_out("eval", can_pack=False)


def _fingerprints(names: Sequence[str], read: Sequence[tuple[DataSource, Split]]) -> dict[str, str]:
    """For each name in the order given, a hash of the files that were read for it."""
    hashes: dict[str, str] = {}
    for source, split in read:
        for member in source.members or [source]:
            name = absolute_name(member.name)
            hashes[name] = digest(hashes.get(name), [file.digest for file in member.splits[split]])
    return {name: hashes.get(name, digest(None, [])) for name in map(absolute_name, names)}


def _unscored_tests(
    wanted: Sequence[tuple[DataSource, Split, Split]], template: Template, settings: DataConfig, seq_len: int
) -> list[SourceSplit]:
    """The training sources' own test splits, where the run does not score them but still holds data out."""
    if settings.holdout == 0 or settings.test_holdout:
        return []
    parts = []
    for source, _, role in wanted:
        if role == "train" and "test" in source.splits:
            with suppress(UserError):  # a test split that is published without its answers cannot be read
                cache = load_token_cache(source.splits["test"], template, settings)
                parts.append(
                    _part(source.label or source.name, "test", [], cache, cut(cache, 0, seq_len), seq_len, settings)
                )
    return parts


def _wanted(names: Sequence[str], settings: DataConfig) -> list[tuple[DataSource, Split, Split]]:
    """Each source with the split to read from it, and the role that this has in the run."""
    training = find_sources(names, settings, join_many=not settings.weights)
    wanted: list[tuple[DataSource, Split, Split]] = [(source, "train", "train") for source in training]
    for role, (separate, share) in _held_out_by(settings).items():
        if separate:
            found = find_sources(separate, settings, role=role)
            wanted += [(source, role if role in source.splits else "train", role) for source in found]
        elif share != 0:
            wanted += [(source, role, role) for source in training if role in source.splits]
    return wanted


def _shares(source: DataSource, settings: DataConfig) -> dict[Split, float | None]:
    """What is drawn from a training source: nothing for a split that comes from elsewhere."""
    asked = _held_out_by(settings).items()
    return {split: 0 if separate or split in source.splits else share for split, (separate, share) in asked}


def _held_out_by(settings: DataConfig) -> dict[Split, tuple[Sequence[str], float | None]]:
    return {"eval": (settings.eval_data, settings.holdout), "test": (settings.test_data, settings.test_holdout)}


def _template(tokenizer: Any, settings: DataConfig, context_tokens: int | None) -> Template:
    if context_tokens and (settings.seq_len or 0) > context_tokens:
        raise UserError(f"--seq-len {settings.seq_len} is more than the {context_tokens} tokens that the model takes.")
    encoder = Encoder(tokenizer, settings.special_tokens)
    row_tokens = longest_row(settings.seq_len, context_tokens)
    return Template(tokenizer, encoder, settings.chat_template, TEMPLATE_DAY, row_tokens=row_tokens)


def _load(groups: Sequence[Sequence[File]], template: Template, settings: DataConfig) -> list[TokenCache]:
    caches = [load_token_cache(files, template, settings) for files in groups]
    evict()
    if settings.columns and not any(cache.stats.used_columns for cache in caches):
        read_as = "; ".join(how for cache in caches for how in cache.stats.read_as) or "plain text"
        raise UserError(
            f"--columns asks for {listing(settings.columns, 30)}, but no source has that. Found: {read_as}."
        )
    return caches


def _notes(source: DataSource, split: Split, role: Split) -> list[str]:
    """What was left out of a source of which one split is read."""
    notes = [*source.notes, *tallies(source.left_out)]
    if role == "train":
        return [*notes, *source.split_notes]
    if others := [file for other, files in source.splits.items() if other != split for file in files]:
        notes.append(tally(len(others), f"not scored, outside the {SPLIT_NAMES[split]} split", others[0].name))
    return notes


def _part(
    name: str, role: Split, notes: list[str], cache: TokenCache, examples: Examples, seq_len: int, settings: DataConfig
) -> SourceSplit:
    examples = first_examples(cache.records, examples, settings.max_examples)
    chosen = {split: np.full(len(examples), split == role) for split in get_args(Split)}
    part = SourceSplit(name, role, notes, cache, examples, chosen)
    if not len(examples):
        raise UserError(f"{part.name} has nothing to score: {'; '.join(problems(part, seq_len)) or 'it is empty'}.")
    if settings.max_examples and is_capped(part, settings.max_examples):
        part.notes.append(f"nothing after the first {settings.max_examples:,} is used; see --max-examples")
    return part


def _joined(groups: Sequence[Examples]) -> Examples:
    return np.concatenate(groups) if groups[1:] else groups[0]
