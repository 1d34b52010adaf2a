"""Finding the examples that two sets of data share, also where one is edited, wrapped or cut differently.

Texts are compared by their shingles: the overlapping stretches of about ten words that start at each token. A shingle
is hashed by its bytes without whitespace, so line ends and the way that words fell into tokens do not matter. The
held-out side is indexed and the training side is streamed past it, so memory follows the smaller of the two.
"""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shoestring.data.cache import TokenCache, digest, entry, publish
from shoestring.data.dataset import Examples, Indices, Mask, item_checksums, item_numbers
from shoestring.data.tokenize import IGNORED_BIT

Hashes = NDArray[np.uint64]
Selection = Sequence[tuple[TokenCache, Examples]]  # its examples are numbered in this order, across the caches

SHINGLE_BYTES = 48
LARGE_TOKENS = 2**21  # above this, only a sample of the shingles is compared, and the result is cached
_SAMPLED_ONE_IN = 4
_CHUNK_TOKENS = 2**16

# A shingle that many training examples have, such as a system prompt or a licence, is the data's usual wording.
# "Many" is a quarter of the examples, within these bounds.
_USUAL_COUNT_BOUNDS = (4, 32)

# An example is a near copy if these shares of its other shingles are found. A prompt must match more closely, because
# a new question with a known answer is a fair test. A short text that differs at all is a different text.
_SCORED_SHARE, _PROMPT_SHARE = 0.5, 0.7
_LEAST_FOUND_BYTES = 80

# Usual wording does not excuse a long stretch of a document that has next to nothing else, as with 50 saved versions.
_REPEATED_SHARE, _LEAST_REPEATED_BYTES = 0.9, 500

_BASE = 0x9E3779B97F4A7C15  # of the polynomial hash; it is odd, so it has an inverse modulo 2**64
_CHAT_SALT = np.uint64(0xC2B2AE3D27D4EB4F)  # a reply that quotes a document is not a copy of it


class Copies(NamedTuple):
    """Pairs of an example and a passage that was copied. Two examples that have the same passage share text."""

    held: Indices
    held_passages: Indices
    trained: Indices
    trained_passages: Indices
    repeated: Indices  # held-out examples whose text is trained on in too many places to list

    def trained_copies_of(self, is_held: Mask) -> Indices:
        """The training examples that share text with the marked held-out ones. They may repeat."""
        passages = self.held_passages[is_held[self.held]]
        return self.trained[np.isin(self.trained_passages, passages)]


def find_copies(held: Selection, trained: Selection, tokenizer: Any) -> Copies:
    tokens = sum(int(examples["length"].sum()) for _, examples in (*held, *trained))
    if tokens <= LARGE_TOKENS:
        return _compare(held, trained, _Hasher(tokenizer, one_in=1))
    with entry("copies", digest(_identity(held), _identity(trained))) as (folder, partial):
        if not folder.exists():
            copies = _compare(held, trained, _Hasher(tokenizer, _SAMPLED_ONE_IN))
            np.savez(partial / "copies.npz", *copies)
            publish(partial, folder)
        with np.load(folder / "copies.npz") as saved:
            return Copies(*saved.values())


def _identity(selection: Selection) -> list[tuple[str, str]]:
    return [(cache.key, hashlib.sha256(examples.tobytes()).hexdigest()) for cache, examples in selection]


@dataclass(frozen=True)
class _Chunk:
    """Some consecutive examples of a selection. All arrays but the first four have one entry for each shingle."""

    examples: Indices  # their numbers in the selection
    wholes: Hashes  # of each example's whole text
    is_chat: Mask
    texts: Indices  # consecutive pieces of one document have the same number
    shingles: Hashes
    firsts: Indices  # the place in `examples` of the one where the shingle starts
    lasts: Indices  # and of the one where it ends, since the pieces of a document are one text
    sizes: Indices  # the bytes of text that the shingle stands for
    starts_in_prompt: Mask
    ends_scored: Mask

    def size(self, which: Mask | slice) -> NDArray[Any]:
        """For each example, the bytes that its marked shingles stand for."""
        return np.bincount(self.firsts[which], self.sizes[which], len(self.examples))


class _Hasher:
    """Hashes any stretch of tokens by its bytes without whitespace, in time that does not depend on its length."""

    def __init__(self, tokenizer: Any, one_in: int) -> None:
        self._tokenizer, self._one_in = tokenizer, one_in
        self._added = set(tokenizer.added_tokens_decoder)
        self._token_bytes = np.empty(0, np.int64)  # -1 for a token that has not been met yet
        self._token_hashes = np.empty(0, np.uint64)
        self._powers: NDArray[Any] = np.empty(0, np.uint64)
        self._inverse_powers: NDArray[Any] = np.empty(0, np.uint64)

    def chunks(self, selection: Selection, wanted: Mask | None = None) -> Iterator[_Chunk]:
        """With `wanted`, only the chunks that hold one of the marked examples."""
        first_number = 0
        for cache, examples in selection:
            salts = _salts(cache, examples)
            chunk_numbers = np.cumsum(examples["length"], dtype=np.int64) // _CHUNK_TOKENS
            edges = [*np.flatnonzero(np.diff(chunk_numbers, prepend=-1)), len(examples)]
            for start, stop in pairwise(edges):
                numbers = first_number + np.arange(start, stop)
                if wanted is None or wanted[numbers].any():
                    yield self._chunk(cache, examples[start:stop], salts[start:stop], numbers)
            first_number += len(examples)

    def _chunk(self, cache: TokenCache, examples: Examples, salts: Hashes, numbers: Indices) -> _Chunk:
        lengths = examples["length"].astype(np.int64) - examples["bos"]
        starts, stops = examples["start"], examples["start"] + lengths
        after_gap = np.r_[True, starts[1:] != stops[:-1]]
        stretches = zip(starts[after_gap], stops[np.roll(after_gap, -1)], strict=True)
        stored = np.concatenate([cache.tokens[start:stop] for start, stop in stretches])
        sizes, token_hashes = self._look_up((stored & ~IGNORED_BIT).astype(np.intp))

        # Both have one entry for each edge between tokens: the bytes before it, and their hash.
        offsets = _running_sum(sizes)
        self._grow_powers(int(offsets[-1]) + 1)
        sums = _running_sum(token_hashes * self._powers[offsets[:-1]])

        def hashes(first: Indices, stop: Indices) -> Hashes:
            return (sums[stop] - sums[first]) * self._inverse_powers[offsets[first]]

        edges = _running_sum(lengths)
        kinds = cache.records["is_chat"][examples["record"]] * _CHAT_SALT
        is_short = np.diff(offsets[edges]) < SHINGLE_BYTES
        is_chat = kinds != 0
        wholes = hashes(edges[:-1], edges[1:]) + kinds + salts * (is_chat | is_short)

        first = self._shingle_starts(sizes, token_hashes)
        first = first[offsets[first] + SHINGLE_BYTES <= offsets[-1]]
        token_of_byte = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)
        last = token_of_byte[offsets[first] + (SHINGLE_BYTES - 1)]
        example_of_token = np.repeat(np.arange(len(examples), dtype=np.int32), lengths)
        text_of_example = np.cumsum(after_gap | np.r_[True, np.diff(examples["record"]) != 0])
        is_inside = text_of_example[example_of_token[first]] == text_of_example[example_of_token[last]]
        first, last = first[is_inside], last[is_inside]
        firsts = example_of_token[first]
        return _Chunk(
            examples=numbers,
            wholes=wholes,
            is_chat=is_chat,
            texts=text_of_example,
            shingles=hashes(first, last + 1) + kinds[firsts],
            firsts=firsts,
            lasts=example_of_token[last],
            sizes=sizes[first] * self._one_in,
            starts_in_prompt=stored[first] >= IGNORED_BIT,
            ends_scored=stored[last] < IGNORED_BIT,
        )

    def _shingle_starts(self, sizes: Indices, token_hashes: Hashes) -> Indices:
        """A sample is chosen by the text itself, so that both copies of a passage give the same one."""
        starts = sizes[:-1] > 0
        if self._one_in > 1:
            pairs = (token_hashes[:-1] * _CHAT_SALT + token_hashes[1:]) * np.uint64(_BASE)
            starts &= pairs < np.uint64(2**64 // self._one_in)
        return np.flatnonzero(starts)

    def _look_up(self, ids: Indices) -> tuple[Indices, Hashes]:
        """The size and hash of each token. Only tokens that occur are ever decoded."""
        missing = int(ids.max()) + 1 - len(self._token_bytes)
        if missing > 0:
            self._token_bytes = np.pad(self._token_bytes, (0, missing), constant_values=-1)
            self._token_hashes = np.pad(self._token_hashes, (0, missing))
        for token in np.unique(ids[self._token_bytes[ids] < 0]).tolist():
            spelling = self._spelling(token)
            summed = 0
            for byte in reversed(spelling):
                summed = (summed + byte + 1) * _BASE % 2**64
            self._token_bytes[token], self._token_hashes[token] = len(spelling), summed
        return self._token_bytes[ids], self._token_hashes[ids]

    def _spelling(self, token: int) -> Sequence[int]:
        """A marker, or a part of a character, counts as one byte that no text has."""
        if token in (self._tokenizer.bos_token_id, self._tokenizer.eos_token_id):
            return []
        text = "".join(self._tokenizer.backend_tokenizer.decode([token], skip_special_tokens=False).split())
        if text and (token in self._added or "\ufffd" in text):
            return [256 + token]
        return text.encode()

    def _grow_powers(self, count: int) -> None:
        if count > len(self._powers):
            self._powers = np.cumprod(np.full(2 * count, _BASE, np.uint64))
            self._inverse_powers = np.cumprod(np.full(2 * count, pow(_BASE, -1, 2**64), np.uint64))


def _running_sum(values: NDArray[Any]) -> NDArray[Any]:
    sums = np.zeros(len(values) + 1, values.dtype)
    np.cumsum(values, out=sums[1:])
    return sums


def _salts(cache: TokenCache, examples: Examples) -> Hashes:
    """For each example that is only a part of a document or conversation, the checksum of all of it. Otherwise 0.

    Two documents that end in the same few words, or two conversations that open alike, are not copies for that.
    """
    records = cache.records
    items = item_numbers(records)
    is_split_chat = (np.bincount(items) > 1)[items[examples["record"]]]
    is_document = ~records["is_chat"][examples["record"]]
    is_piece = is_document & (examples["length"] < records["length"][examples["record"]])
    checksums = item_checksums(records)[examples["record"]].astype(np.uint64)
    return checksums * (is_split_chat | is_piece) * np.uint64(_BASE)


class _Index:
    """The distinct hashes of the held-out side. A passage's number is its hash's place here."""

    def __init__(self, chunks: Iterator[_Chunk]) -> None:
        hashes = np.sort(np.concatenate([np.r_[chunk.wholes, chunk.shingles] for chunk in chunks]))
        self._hashes = hashes[np.r_[True, hashes[1:] != hashes[:-1]]]
        # Nearly every hash that is looked up is absent. A table of the top bits says so much faster than a search.
        bits = min(len(self._hashes).bit_length() + 5, 28)
        self._shift = np.uint64(64 - bits)
        self._may_have = np.zeros(2**bits, bool)
        self._may_have[self._hashes >> self._shift] = True

    def __len__(self) -> int:
        return len(self._hashes)

    def find(self, hashes: Hashes) -> tuple[Indices, Indices]:
        """Which of the hashes are here, and their passages."""
        likely = np.flatnonzero(self._may_have[(hashes >> self._shift).view(np.int64)])
        passages = np.searchsorted(self._hashes, hashes[likely]).clip(max=len(self) - 1)
        is_here = self._hashes[passages] == hashes[likely]
        return likely[is_here], passages[is_here]


class _Links(NamedTuple):
    """Pairs of an example and a passage that both sides have, and whether that example is a copy."""

    examples: Indices
    passages: Indices
    is_copy: Mask
    repeated: Indices  # as in Copies


def _compare(held: Selection, trained: Selection, hasher: _Hasher) -> Copies:
    index = _Index(hasher.chunks(held))
    trained_count = sum(len(examples) for _, examples in trained)
    usual_count = int(np.clip(trained_count // 4, *_USUAL_COUNT_BOUNDS))

    # The first pass counts how often each passage is trained on. It keeps no pairs, as usual wording would give
    # a number of them that grows with the data.
    counts = np.zeros(len(index), np.int64)
    is_trained_whole = np.zeros(len(index), bool)
    is_suspect = np.zeros(trained_count, bool)
    for chunk in hasher.chunks(trained):
        examples, passages = index.find(chunk.wholes)
        is_trained_whole[passages] = True
        is_suspect[chunk.examples[examples]] = True
        shingles, passages = index.find(chunk.shingles)
        np.add.at(counts, passages, 1)
        is_suspect[chunk.examples[chunk.firsts[shingles[counts[passages] <= usual_count]]]] = True

    def links(chunks: Iterator[_Chunk]) -> _Links:
        none = np.empty(0, np.int64)
        nothing = _Links(none, none, np.empty(0, bool), none)
        found = [_links(chunk, index, counts, usual_count, is_trained_whole) for chunk in chunks]
        return _Links(*map(np.concatenate, zip(nothing, *found, strict=True)))

    held_links = links(hasher.chunks(held))
    trained_links = links(hasher.chunks(trained, is_suspect))
    # A short note may be a copy of a small part of a long example, so a copy on either side counts.
    is_copied = np.zeros(len(index), bool)
    for side in (held_links, trained_links):
        is_copied[side.passages[side.is_copy]] = True
    of_held, of_trained = is_copied[held_links.passages], is_copied[trained_links.passages]
    return Copies(
        held_links.examples[of_held],
        held_links.passages[of_held],
        trained_links.examples[of_trained],
        trained_links.passages[of_trained],
        held_links.repeated,
    )


def _links(chunk: _Chunk, index: _Index, counts: Indices, usual_count: int, is_trained_whole: Mask) -> _Links:
    shingles, passages = index.find(chunk.shingles)
    times = np.zeros(len(chunk.shingles), np.int64)
    times[shingles] = counts[passages]
    is_unusual = times <= usual_count
    is_shared = is_unusual & (times > 0)
    is_near_copy = _near_copies(chunk, is_unusual, is_shared)

    # A shingle is linked to every example that it reaches into.
    shingles, passages = shingles[is_shared[shingles]], passages[is_shared[shingles]]
    firsts = chunk.firsts[shingles]
    spans = chunk.lasts[shingles] - firsts + 1
    steps = np.arange(spans.sum()) - np.repeat(np.cumsum(spans) - spans, spans)
    reached = np.repeat(firsts, spans) + steps

    wholes, whole_passages = index.find(chunk.wholes)
    is_exact = is_trained_whole[whole_passages]
    return _Links(
        chunk.examples[np.r_[reached, wholes[is_exact]]],
        np.r_[np.repeat(passages, spans), whole_passages[is_exact]],
        np.r_[is_near_copy[reached], np.ones(is_exact.sum(), bool)],
        chunk.examples[_repeated(chunk, ~is_unusual)],
    )


def _repeated(chunk: _Chunk, is_usual: Mask) -> Mask:
    """The pieces of documents that have little but usual wording, where those of one document add up to a long text."""
    is_mostly_usual = ~chunk.is_chat & (chunk.size(is_usual) >= _REPEATED_SHARE * chunk.size(slice(None)))
    counted = np.flatnonzero(is_usual & is_mostly_usual[chunk.firsts])
    texts = chunk.texts[chunk.firsts[counted]]
    # Each shingle counts once for its document, because a long row of dashes is not a long text.
    distinct = np.unique(chunk.shingles[counted] + texts.astype(np.uint64), return_index=True)[1]
    text_bytes = np.bincount(texts[distinct], chunk.sizes[counted[distinct]], chunk.texts[-1] + 1)
    return is_mostly_usual & (text_bytes[chunk.texts] >= _LEAST_REPEATED_BYTES)


def _near_copies(chunk: _Chunk, is_unusual: Mask, is_shared: Mask) -> Mask:
    """For each example of the chunk, whether the other side has most of what is particular to it."""
    size = chunk.size
    shared_scored = size(is_shared & chunk.ends_scored)
    scored_matches = shared_scored >= _SCORED_SHARE * size(is_unusual & chunk.ends_scored)
    shared_prompt = size(is_shared & chunk.starts_in_prompt)
    prompt_matches = shared_prompt >= _PROMPT_SHARE * size(is_unusual & chunk.starts_in_prompt)
    is_enough = size(is_shared) >= np.minimum(size(is_unusual), _LEAST_FOUND_BYTES)
    return (shared_scored > 0) & scored_matches & prompt_matches & is_enough
