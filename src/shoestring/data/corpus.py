"""All of a run's data: its sources tokenized, cut into examples, and split into training and held-out data.

`prepare` builds the `Corpus` of a training run, and `prepare_evaluation` that of `eval`.
"""

import hashlib
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from shoestring.config.settings import DataConfig
from shoestring.data import holdout
from shoestring.data.cache import TokenCache, digest, evict, load_token_cache
from shoestring.data.chat_template import BUILT_IN, TEMPLATE_DAY, Template
from shoestring.data.dataset import (
    DEFAULT_TEXT_TOKENS,
    BatchSampler,
    Examples,
    Indices,
    Mask,
    PackedDataset,
    SourceSplit,
    cut,
    default_seq_len,
    example_tokens,
    group_numbers,
    longest_row,
    pack_in_order,
    pack_tightly,
)
from shoestring.data.records import tally
from shoestring.data.resolve import absolute_name, find_sources
from shoestring.data.schemas import listing
from shoestring.data.sources import DataSource, File, fixed_folder, tallies
from shoestring.data.splits import SPLIT_NAMES, Split, is_named_as_held_out
from shoestring.data.summary import BRIEF_TOKENS, describe, idle_settings, is_capped, marked, problems
from shoestring.data.text import Encoder
from shoestring.errors import UserError

_PACKING_STREAM = 2**31 + 1  # This keeps these draws apart from those of the epochs and of the holdout.
_WIDEST_NAME_CHARS = 32
_HELD_OUT_SPLITS: tuple[Split, ...] = ("eval", "test")


@dataclass(frozen=True, repr=False)
class Corpus:
    """The examples of every source, with the split that each is in."""

    parts: list[SourceSplit]
    template: Template
    settings: DataConfig
    seed: int
    seq_len: int
    order: Indices | None  # These are the numbers from --order, which count the examples of the training sources.
    fingerprints: dict[str, str]  # Each source's absolute name has a hash of its files, in the order given.

    def __repr__(self) -> str:
        return "\n".join(self.summary())

    @property
    def train_tokens(self) -> int:
        return sum(int(examples["length"].sum()) for examples in self._training_examples())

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
                summed.update(np.packbits(part.in_split[split]).data)
        if self.order is not None:
            summed.update(self.order.astype("<i8").data)
        return summed.hexdigest()

    @property
    def stop_token_ids(self) -> list[int]:
        """The tokens that end the replies in the data, and then the EOS token."""
        eos = self.template.encoder.eos
        learned = {token for part in self.parts for token in part.cache.stats.stop_token_ids}
        return [*sorted(learned - {eos}), eos]

    @property
    def is_chat(self) -> bool:
        return any(part.cache.records["is_chat"].any() for part in self.parts if part.role == "train")

    def batches(self, can_pack: bool) -> BatchSampler:
        """Packs the training examples into rows. Sources share rows unless they have weights."""
        shuffles = self.settings.shuffle and self.order is None
        seed = self.seed if shuffles else None
        sources = self._training_examples()
        if not self.settings.weights:
            sources = [_concatenate(sources)]

        datasets = [self._pack(examples, can_pack, seed) for examples in sources]
        examples = _concatenate([dataset.examples for dataset in datasets])
        examples_per_row = np.concatenate([np.diff(dataset.edges) for dataset in datasets])
        return BatchSampler(
            self._dataset(examples, examples_per_row),
            source_rows=[len(dataset) for dataset in datasets],
            weights=self.settings.weights or (1,),
            batch_tokens=self.settings.batch_tokens,
            seed=seed,
        )

    def held_out(self, split: Literal["eval", "test"], can_pack: bool) -> dict[str, PackedDataset]:
        """Returns the rows of a split by the name of their source."""
        datasets = {}
        for part in self.parts:
            if part.in_split[split].any():
                datasets[part.name] = self._pack(part.examples[part.in_split[split]], can_pack, seed=None)
        return datasets

    def examples(self) -> Iterator[tuple[str, NDArray[np.int64], Mask]]:
        """Yields the place, the ids and the loss mask of every example, held out or not, in the order of the files."""
        caches = self._caches()
        for part in self.parts:
            for example in part.examples:
                ids, is_scored = example_tokens(caches, example)
                yield part.cache.place(example["record"]), ids, is_scored

    def samples(self, count: int, most_tokens: int, split: Split = "train") -> Iterator[tuple[str, str]]:
        """Yields the place and the marked text of each source's first examples."""
        for part in self.parts:
            first_indices = np.flatnonzero(part.in_split[split])[:count]
            for example in part.examples[first_indices]:
                ids, is_scored = example_tokens(self._caches(), example)
                yield part.cache.place(example["record"]), marked(self.template.tokenizer, ids, is_scored, most_tokens)

    def summary(self) -> list[str]:
        """Returns the lines that describe the data: each source, then the whole, then a sample of each source."""
        facts = [f"Rows of {self.seq_len:,} tokens"]
        weights = self.settings.weights
        if weights:
            shares = " : ".join(f"{weight / sum(weights):.0%}" for weight in weights)
            facts.append(f"drawn {shares} from {self.train_tokens:,} tokens")
        else:
            facts.append(f"{self.train_tokens:,} tokens an epoch")
        if self.order is not None:
            facts.append(f"{len(self.order):,} examples in the order of {self.settings.order}, less those held out")
        if self.is_chat:
            facts.append(f"chat template: {self.template.name}")
        if self.settings.holdout != 0 and not any(part.in_split["eval"].any() for part in self.parts):
            has_copies = any(part.released for part in self.parts)
            facts.append(f"too little {'distinct ' if has_copies else ''}data to hold any out")
        samples = [f"Learns the [marked] part:  {text}" for _, text in self.samples(1, BRIEF_TOKENS)]
        return [*self.sources_summary(with_splits=True), "; ".join(facts), *samples]

    def sources_summary(self, with_splits: bool) -> list[str]:
        """Returns how each source was read and what was left out of it, and which settings changed nothing."""
        longest_name = max(len(part.name) for part in self.parts)
        name_width = min(longest_name, _WIDEST_NAME_CHARS) + 2
        lines = [line for part in self.parts for line in describe(part, self.seq_len, name_width, with_splits)]
        return [*lines, *idle_settings(self.settings, self.parts)]

    def hidden_by(self, run_folder: str | Path) -> str | None:
        """Returns a file that is read now, and would be skipped as a run's output once `run_folder` holds a run."""
        folder = Path(run_folder).expanduser().resolve()
        for part in self.parts:
            local_files = [file for file in part.cache.files if not file.is_remote and not file.rows_of]
            inside = [file for file in local_files if file.fetch().resolve().is_relative_to(folder)]
            # A run's folder is skipped whole only where the source starts above it.
            starts_above = not fixed_folder(part.name).resolve().is_relative_to(folder)
            if inside and (starts_above or len(inside) < len(local_files)):
                return inside[0].name
        return None

    def _caches(self) -> list[TokenCache]:
        return [part.cache for part in self.parts]

    def _training_examples(self) -> list[Examples]:
        """Returns the examples of each training source, or one array of them all if --order gives their order."""
        parts = [part for part in self.parts if part.role == "train"]
        if self.order is None:
            return [part.examples[part.in_split["train"]] for part in parts]
        examples = _concatenate([part.examples for part in parts])
        is_trained = np.concatenate([part.in_split["train"] for part in parts])
        return [examples[self.order[is_trained[self.order]]]]

    def _pack(self, examples: Examples, can_pack: bool, seed: int | None) -> PackedDataset:
        """Puts examples into rows. With a seed they may change their order, which lets the rows be filled tightly."""
        if not (can_pack and self.settings.pack):
            return self._dataset(examples, np.ones(len(examples), np.int64))
        if seed is None:
            return self._dataset(examples, pack_in_order(examples["length"], self.seq_len))
        shuffled = np.random.RandomState([seed, _PACKING_STREAM]).permutation(len(examples))
        order, examples_per_row = pack_tightly(examples["length"][shuffled], self.seq_len)
        return self._dataset(examples[shuffled[order]], examples_per_row)

    def _dataset(self, examples: Examples, examples_per_row: Indices) -> PackedDataset:
        edges = np.concatenate([[0], np.cumsum(examples_per_row)])
        return PackedDataset(self._caches(), examples, edges, self.seq_len, pad_id=self.template.encoder.eos)


class _Request(NamedTuple):
    """A split to read from a source, and the role that it has in the run."""

    source: DataSource
    split: Split
    role: Split

    @property
    def files(self) -> list[File]:
        return self.source.splits[self.split]


def prepare(
    sources: Sequence[str],
    tokenizer: Any,
    settings: DataConfig,
    *,
    seed: int,
    context_tokens: int | None,
    refuse_copies: bool = True,
) -> Corpus:
    """Tokenizes the sources, or finds them in the cache. Sets the tokenizer's chat template to the one that was used.

    Evaluation or test data that is a copy of the training data is refused. A run that has already begun passes
    `refuse_copies=False`, and those examples are then not scored.
    """
    if settings.weights and len(settings.weights) != len(sources):
        raise UserError(
            f"--weights needs one number for each of the {len(sources)} sources, not {len(settings.weights)}."
        )
    template = _template(tokenizer, settings, context_tokens)
    requests = _requests(sources, settings)
    caches = _load_caches(requests, template, settings)
    seq_len = settings.seq_len or default_seq_len(caches, context_tokens, settings.batch_tokens, settings.pack)

    parts = []
    for number, (request, cache) in enumerate(zip(requests, caches, strict=True)):
        # What was left out of a training source is not repeated under its own validation or test split.
        is_own_split = request.role != "train" and not _separate_sources(settings, request.role)
        notes = [] if is_own_split else _source_notes(request)
        part = _make_part(request, notes, cache, cut(cache, number, seq_len), seq_len, settings)
        if request.role == "train":
            holdout.draw(part, _shares_to_draw(request.source, settings), seed)
        elif request.role == "eval" and settings.holdout is None and not settings.eval_data:
            holdout.cap(part)
        parts.append(part)

    unscored = _unscored_tests(requests, template, settings, seq_len)
    holdout.separate(parts, unscored, tokenizer, refuse_copies=refuse_copies, keep_every_source=bool(settings.weights))
    for test in unscored:
        if test.released:
            trained = next(part for part in parts if part.name == test.name)
            trained.notes.append("its test split holds most of the training data, and cannot give a held-out score")

    fingerprints = _fingerprints([*sources, *settings.eval_data, *settings.test_data], requests)
    order = None
    if settings.order:
        order = _read_order(settings.order, parts)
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
    """Returns a corpus whose evaluation split is all of each source. Windows that overlap score each token once."""
    template = _template(tokenizer, settings, context_tokens)
    preferred_splits: tuple[Split, ...] = ("test", "eval", "train")
    requests = []
    for source in find_sources(sources, settings):
        split = next(split for split in preferred_splits if split in source.splits)
        requests.append(_Request(source, split, "eval"))
    caches = _load_caches(requests, template, settings)

    seq_len = settings.seq_len or default_seq_len(caches, context_tokens, batch_tokens=None, pack=False)
    longest_stride = settings.seq_len or max(seq_len, DEFAULT_TEXT_TOKENS)
    if stride is not None and not 0 < stride <= longest_stride:
        raise UserError(f"--stride must be between 1 and --seq-len ({seq_len}), or some tokens would be passed over.")

    parts = []
    for number, (request, cache) in enumerate(zip(requests, caches, strict=True)):
        examples = cut(cache, number, seq_len, stride)
        parts.append(_make_part(request, _source_notes(request), cache, examples, seq_len, settings))
    fingerprints = _fingerprints(sources, requests)
    return Corpus(parts, template, settings, seed=0, seq_len=seq_len, order=None, fingerprints=fingerprints)


def _template(tokenizer: Any, settings: DataConfig, context_tokens: int | None) -> Template:
    if context_tokens and settings.seq_len and settings.seq_len > context_tokens:
        raise UserError(f"--seq-len {settings.seq_len} is more than the {context_tokens} tokens that the model takes.")
    encoder = Encoder(tokenizer, settings.special_tokens)
    row_tokens = longest_row(settings.seq_len, context_tokens)
    return Template(tokenizer, encoder, settings.chat_template, TEMPLATE_DAY, row_tokens=row_tokens)


def _requests(names: Sequence[str], settings: DataConfig) -> list[_Request]:
    """Returns what a training run reads: the training sources first, then the evaluation data, then the test data."""
    training_sources = find_sources(names, settings, join_many=not settings.weights)
    requests = [_Request(source, "train", "train") for source in training_sources]
    for role in _HELD_OUT_SPLITS:
        separate_names = _separate_sources(settings, role)
        if separate_names:
            for source in find_sources(separate_names, settings, role=role):
                requests.append(_Request(source, role if role in source.splits else "train", role))
        elif _held_out_share(settings, role) != 0:
            requests += [_Request(source, role, role) for source in training_sources if role in source.splits]
    return requests


def _separate_sources(settings: DataConfig, split: Split) -> Sequence[str]:
    return settings.eval_data if split == "eval" else settings.test_data


def _held_out_share(settings: DataConfig, split: Split) -> float | None:
    return settings.holdout if split == "eval" else settings.test_holdout


def _shares_to_draw(source: DataSource, settings: DataConfig) -> dict[Split, float | None]:
    """Returns what is drawn from a training source for each split, which is nothing if that comes from elsewhere."""
    shares: dict[Split, float | None] = {}
    for split in _HELD_OUT_SPLITS:
        comes_from_elsewhere = split in source.splits or _separate_sources(settings, split)
        shares[split] = 0 if comes_from_elsewhere else _held_out_share(settings, split)
    return shares


def _load_caches(requests: Sequence[_Request], template: Template, settings: DataConfig) -> list[TokenCache]:
    caches = [load_token_cache(request.files, template, settings) for request in requests]
    evict()
    if settings.columns and not any(cache.stats.used_columns for cache in caches):
        read_as = "; ".join(how for cache in caches for how in cache.stats.read_as) or "plain text"
        raise UserError(
            f"--columns asks for {listing(settings.columns, 30)}, but no source has that. Found: {read_as}."
        )
    return caches


def _make_part(
    request: _Request, notes: list[str], cache: TokenCache, examples: Examples, seq_len: int, settings: DataConfig
) -> SourceSplit:
    """Returns a part that has all of its examples in the split of its role."""
    if settings.max_examples is not None:
        examples = examples[group_numbers(cache.records, examples) < settings.max_examples]
    in_split = {split: np.full(len(examples), split == request.role) for split in get_args(Split)}
    name = request.source.label or request.source.name
    part = SourceSplit(name, request.role, notes, cache, examples, in_split)
    if not len(examples):
        reasons = "; ".join(problems(part, seq_len)) or "it is empty"
        raise UserError(f"{name} has nothing to score: {reasons}.")
    if settings.max_examples and is_capped(part, settings.max_examples):
        part.notes.append(f"nothing after the first {settings.max_examples:,} is used; see --max-examples")
    return part


def _source_notes(request: _Request) -> list[str]:
    """Says which of a source's files were left out, and which were put to a use that their names do not suggest."""
    source = request.source
    notes = [*source.notes, *tallies(source.left_out)]
    if request.role == "train":
        notes += source.split_notes
        doubtful = [file.name for file in request.files if is_named_as_held_out(file.name)]
        if doubtful:
            notes.append(tally(len(doubtful), "trained on, though named like a validation or test split", doubtful[0]))
        return notes

    others = [file for split, files in source.splits.items() if split != request.split for file in files]
    if others:
        event = f"not scored, outside the {SPLIT_NAMES[request.split]} split"
        notes.append(tally(len(others), event, others[0].place(0)))
    return notes


def _unscored_tests(
    requests: Sequence[_Request], template: Template, settings: DataConfig, seq_len: int
) -> list[SourceSplit]:
    """Returns the training sources' own test splits, where the run does not score them but still holds data out."""
    if settings.holdout == 0 or settings.test_holdout:
        return []
    parts = []
    for source, _, role in requests:
        if role == "train" and "test" in source.splits:
            request = _Request(source, "test", "test")
            with suppress(UserError):  # A test split that is published without its answers cannot be read.
                cache = load_token_cache(request.files, template, settings)
                parts.append(_make_part(request, [], cache, cut(cache, 0, seq_len), seq_len, settings))
    return parts


def _fingerprints(names: Sequence[str], requests: Sequence[_Request]) -> dict[str, str]:
    """Returns, for each name in the order given, a hash of the files that were read for it."""
    hashes: dict[str, str] = {}
    for source, split, _ in requests:
        for member in source.members or [source]:
            if split in member.splits:
                name = absolute_name(member.name)
                hashes[name] = digest(hashes.get(name), [file.digest for file in member.splits[split]])
    nothing_read = digest(None, [])
    return {name: hashes.get(name, nothing_read) for name in map(absolute_name, names)}


def _read_order(name: str, parts: Sequence[SourceSplit]) -> Indices:
    """Reads the examples' numbers from the text, JSON or .npy file that --order names."""
    count = sum(len(part.examples) for part in parts if part.role == "train")
    path = Path(name).expanduser()
    try:
        text = "\n".join(map(str, np.load(path).ravel())) if path.suffix == ".npy" else path.read_text("utf-8-sig")
    except (OSError, ValueError, EOFError) as error:
        raise UserError(f"Cannot read the order in {name}: {error}") from None

    order = []
    for match in re.finditer(r"[^\s,\[\]]+", text):
        word = match[0]
        is_number = word.isdecimal() and len(word) < 19  # More digits would not fit in 64 bits.
        if not is_number or int(word) >= count:
            line = text.count("\n", 0, match.start()) + 1
            raise UserError(f"{name}:{line}: {word[:40]!r} is not an example's number, from 0 to {count - 1}.")
        order.append(int(word))
    if not order:
        raise UserError(f"{name} is empty. It should list examples' numbers, from 0 to {count - 1}.")
    return np.array(order, np.int64)


def _concatenate(arrays: Sequence[Examples]) -> Examples:
    """Joins arrays of examples, without copying a single one, which can be large."""
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
