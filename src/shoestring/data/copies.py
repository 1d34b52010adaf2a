"""Finds the examples that two sets of data share, also where one is edited, wrapped or cut differently.

Texts are compared by their shingles: the overlapping stretches of about ten words that start at each token. A shingle
gets a rolling hash of its bytes without whitespace or case, so line ends and the way that words fell into tokens do not
matter. The held-out side is indexed and the training side is streamed past it, so memory follows the held-out side.

Two examples are copies if they have the same text, if they are conversations with the same turns under any system
prompt, or if they share most of the shingles that are particular to one of them.
"""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shoestring.data.cache import TokenCache, digest, entry, publish
from shoestring.data.dataset import Examples, Indices, Mask, item_checksums, item_numbers, opens_item
from shoestring.data.tokenize import IGNORED_BIT

Hashes = NDArray[np.uint64]
Selection = Sequence[tuple[TokenCache, Examples]]  # Its examples are numbered in this order, across the caches.

SHINGLE_BYTES = 48
LARGE_TOKENS = 2**21  # Above this, only a sample of the shingles is compared, and the result is cached.
_SAMPLED_ONE_IN = 4
_CHUNK_TOKENS = 2**16

# A shingle that many training examples have, such as a system prompt or a licence, is boilerplate.
# "Many" is a quarter of the examples, within these bounds.
_BOILERPLATE_COUNT_BOUNDS = (4, 32)

# An example is a near copy if these shares of its other shingles are found. A prompt must match more closely, because
# a new question with a known answer is a fair test. A short text that differs at all is a different text.
_SCORED_SHARE = 0.5
_PROMPT_SHARE = 0.7
_LEAST_FOUND_BYTES = 80

# Boilerplate does not excuse a long stretch of a document that has next to nothing else, as with 50 saved versions.
_REPEATED_SHARE = 0.9
_LEAST_REPEATED_BYTES = 500

_BASE = 0x9E3779B97F4A7C15  # This is the base of the polynomial hash. It is odd, so it has an inverse modulo 2**64.
_CHAT_SALT = np.uint64(0xC2B2AE3D27D4EB4F)  # A reply that quotes a document is not a copy of it.

# Amounts of text have three columns: all bytes, those of shingles that end in a scored token, and those of shingles
# that start in a prompt.
_ALL, _SCORED, _PROMPT = range(3)

# A link says that an example has a hash that the other side has too. `text` numbers the example's record, which is a
# whole document or one example of a conversation. A shingle's bytes count only for the example where it starts.
_LINK = np.dtype([("example", "i8"), ("text", "i8"), ("hash_id", "i8"), ("bytes", "i4", 3)])
_NEAR_COPY = np.dtype([("example", "i8"), ("text", "i8"), ("needed_bytes", "f8", 3)])


class Copies(NamedTuple):
    """Pairs of an example and a hash of copied text, for each side. Examples with the same hash id are copies.

    Pairs of examples would be simpler, but their number is quadratic where one text occurs many times.
    """

    held: Indices
    held_hash_ids: Indices
    trained: Indices
    trained_hash_ids: Indices
    repeated: Indices  # The text of these held-out examples is trained on in too many places to list.

    def trained_copies_of(self, is_held: Mask) -> Indices:
        """Returns the training examples that are copies of the marked held-out ones. They may repeat."""
        hash_ids = self.held_hash_ids[is_held[self.held]]
        return self.trained[np.isin(self.trained_hash_ids, hash_ids)]


def find_copies(held: Selection, trained: Selection, tokenizer: Any) -> Copies:
    tokens = sum(int(examples["length"].sum()) for _, examples in (*held, *trained))
    if tokens <= LARGE_TOKENS:
        return _compare(held, trained, _Hasher(tokenizer, sampled_one_in=1))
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
    """The hashes of some consecutive examples of a selection."""

    # These have shape (examples,).
    examples: Indices  # Each example has this number in the selection.
    texts: Indices  # Its record has this number in the selection.
    stretches: Indices  # Pieces of one document that directly follow each other have the same number.
    is_chat: Mask
    opens_chat: Mask  # It is the first example of a conversation.
    whole_hashes: Hashes
    turns_hashes: Hashes  # These leave out the system prompt, and mean nothing for a document.

    # These have shape (shingles,).
    shingle_hashes: Hashes
    first_examples: Indices  # The shingle starts in the example at this position of the chunk.
    last_examples: Indices  # It ends in this one, since a shingle runs on into the next piece of its document.
    shingle_bytes: Indices  # It stands for so many bytes: those of its first token, times the sampling interval.
    starts_in_prompt: Mask
    ends_scored: Mask

    def bytes_by_example(self, is_counted: Mask | slice) -> NDArray[Any]:
        """Returns the bytes that the marked shingles stand for, with shape (examples,)."""
        return np.bincount(self.first_examples[is_counted], self.shingle_bytes[is_counted], len(self.examples))

    def amounts_by_example(self, is_counted: Mask) -> NDArray[Any]:
        """Returns the same for all, scored and prompt text, with shape (examples, 3)."""
        masks = (is_counted, is_counted & self.ends_scored, is_counted & self.starts_in_prompt)
        return np.column_stack([self.bytes_by_example(mask) for mask in masks])


class _Index:
    """The distinct hashes of the held-out side, sorted. A hash's id is its position here."""

    def __init__(self, chunks: Iterable[_Chunk]) -> None:
        arrays = []
        for chunk in chunks:
            arrays += [chunk.whole_hashes, chunk.turns_hashes[chunk.is_chat], chunk.shingle_hashes]
        hashes = np.sort(np.concatenate(arrays))
        is_new = np.concatenate([[True], hashes[1:] != hashes[:-1]])
        self._hashes = hashes[is_new]

        # Nearly every hash that is looked up is absent. A table of the top bits says so much faster than a search.
        bits = min(len(self._hashes).bit_length() + 5, 28)
        self._shift = np.uint64(64 - bits)
        self._may_have = np.zeros(2**bits, bool)
        self._may_have[self._hashes >> self._shift] = True

    def __len__(self) -> int:
        return len(self._hashes)

    def find(self, hashes: Hashes) -> tuple[Indices, Indices]:
        """Returns the positions of the given hashes that are in the index, and their ids."""
        top_bits = (hashes >> self._shift).view(np.int64)
        likely = np.flatnonzero(self._may_have[top_bits])
        hash_ids = np.searchsorted(self._hashes, hashes[likely]).clip(max=len(self) - 1)
        is_here = self._hashes[hash_ids] == hashes[likely]
        return likely[is_here], hash_ids[is_here]


class _Matches(NamedTuple):
    """What the examples of one side share with the other side as a whole."""

    exact_examples: Indices  # These examples are exact copies, and each has its hash in `exact_hash_ids`.
    exact_hash_ids: Indices
    links: NDArray[Any]  # There is a _LINK for each shared shingle and each example that it reaches into.
    near_copies: NDArray[Any]  # There is a _NEAR_COPY for each example that is mostly shared, in order.
    repeated: Indices


def _compare(held: Selection, trained: Selection, hasher: "_Hasher") -> Copies:
    index = _Index(hasher.chunks(held))
    trained_count = sum(len(examples) for _, examples in trained)
    boilerplate_count = int(np.clip(trained_count // 4, *_BOILERPLATE_COUNT_BOUNDS))

    # The first pass counts how often each held-out hash is trained on. It keeps no links, because boilerplate would
    # give a number of them that grows with the data.
    counts = np.zeros(len(index), np.int64)
    is_trained_whole = np.zeros(len(index), bool)
    has_match = np.zeros(trained_count, bool)
    for chunk in hasher.chunks(trained):
        examples, hash_ids = index.find(chunk.whole_hashes)
        is_trained_whole[hash_ids] = True
        has_match[chunk.examples[examples]] = True

        examples, hash_ids = index.find(chunk.turns_hashes)
        np.add.at(counts, hash_ids[chunk.opens_chat[examples]], 1)
        has_match[chunk.examples[examples]] = True

        shingles, hash_ids = index.find(chunk.shingle_hashes)
        np.add.at(counts, hash_ids, 1)
        rare_shingles = shingles[counts[hash_ids] <= boilerplate_count]
        has_match[chunk.examples[chunk.first_examples[rare_shingles]]] = True

    def matches_of(chunks: Iterable[_Chunk]) -> _Matches:
        no_numbers = np.empty(0, np.int64)
        found = [_Matches(no_numbers, no_numbers, np.empty(0, _LINK), np.empty(0, _NEAR_COPY), no_numbers)]
        found += [_chunk_matches(chunk, index, counts, boilerplate_count, is_trained_whole) for chunk in chunks]
        return _Matches(*(np.concatenate(arrays) for arrays in zip(*found, strict=True)))

    held_matches = matches_of(hasher.chunks(held))
    trained_matches = matches_of(hasher.chunks(trained, has_match))
    held_links, trained_links = _links_between_copies(held_matches, trained_matches)
    return Copies(
        held=np.concatenate([held_matches.exact_examples, held_links["example"]]),
        held_hash_ids=np.concatenate([held_matches.exact_hash_ids, held_links["hash_id"]]),
        trained=np.concatenate([trained_matches.exact_examples, trained_links["example"]]),
        trained_hash_ids=np.concatenate([trained_matches.exact_hash_ids, trained_links["hash_id"]]),
        repeated=held_matches.repeated,
    )


def _chunk_matches(
    chunk: _Chunk, index: _Index, counts: Indices, boilerplate_count: int, is_trained_whole: Mask
) -> _Matches:
    """Finds what a chunk of either side shares. `counts` and `is_trained_whole` are indexed by hash id."""
    wholes, whole_ids = index.find(chunk.whole_hashes)
    has_same_text = is_trained_whole[whole_ids]

    # Where very many conversations have the same turns, it is their system prompts that say what they are about.
    chats, turns_ids = index.find(chunk.turns_hashes)
    has_same_turns = (counts[turns_ids] > 0) & (counts[turns_ids] <= boilerplate_count)

    found, found_ids = index.find(chunk.shingle_hashes)
    times_trained = np.zeros(len(chunk.shingle_hashes), np.int64)
    times_trained[found] = counts[found_ids]
    is_boilerplate = times_trained > boilerplate_count
    is_shared = ~is_boilerplate & (times_trained > 0)

    return _Matches(
        exact_examples=chunk.examples[np.concatenate([wholes[has_same_text], chats[has_same_turns]])],
        exact_hash_ids=np.concatenate([whole_ids[has_same_text], turns_ids[has_same_turns]]),
        links=_links(chunk, found[is_shared[found]], found_ids[is_shared[found]]),
        near_copies=_near_copies(chunk, ~is_boilerplate, is_shared),
        repeated=chunk.examples[_is_repeated(chunk, is_boilerplate)],
    )


def _links(chunk: _Chunk, shingles: Indices, hash_ids: Indices) -> NDArray[Any]:
    """Links each of the numbered shingles to every example that it reaches into."""
    first_examples = chunk.first_examples[shingles]
    owners, examples = _expand_ranges(first_examples, chunk.last_examples[shingles] + 1)
    shingles = shingles[owners]
    own_bytes = np.where(examples == first_examples[owners], chunk.shingle_bytes[shingles], 0)

    links = np.zeros(len(examples), _LINK)
    links["example"] = chunk.examples[examples]
    links["text"] = chunk.texts[examples]
    links["hash_id"] = hash_ids[owners]
    links["bytes"][:, _ALL] = own_bytes
    links["bytes"][:, _SCORED] = np.where(chunk.ends_scored[shingles], own_bytes, 0)
    links["bytes"][:, _PROMPT] = np.where(chunk.starts_in_prompt[shingles], own_bytes, 0)
    return links


def _near_copies(chunk: _Chunk, is_particular: Mask, is_shared: Mask) -> NDArray[Any]:
    """Finds the examples of which the other side has most of what is particular to them."""
    particular = chunk.amounts_by_example(is_particular)
    shared = chunk.amounts_by_example(is_shared)
    needed = np.empty(particular.shape)
    needed[:, _ALL] = np.minimum(particular[:, _ALL], _LEAST_FOUND_BYTES)
    needed[:, _SCORED] = np.maximum(_SCORED_SHARE * particular[:, _SCORED], 1)
    needed[:, _PROMPT] = _PROMPT_SHARE * particular[:, _PROMPT]
    is_near_copy = (shared >= needed).all(axis=1)

    # One conversation must hold all of that. A piece of a document may be put together from several documents, such
    # as the end of one chapter and the start of the next, so each of those needs to hold only a part of it.
    is_document = ~chunk.is_chat
    needed[is_document] = 0
    needed[is_document, _ALL] = np.minimum(shared[is_document, _ALL] / 2, _LEAST_FOUND_BYTES)

    near_copies = np.zeros(is_near_copy.sum(), _NEAR_COPY)
    near_copies["example"] = chunk.examples[is_near_copy]
    near_copies["text"] = chunk.texts[is_near_copy]
    near_copies["needed_bytes"] = needed[is_near_copy]
    return near_copies


def _is_repeated(chunk: _Chunk, is_boilerplate: Mask) -> Mask:
    """Marks the pieces of documents that are little but boilerplate, where together they make a long text."""
    all_bytes = chunk.bytes_by_example(slice(None))
    is_mostly_boilerplate = ~chunk.is_chat & (chunk.bytes_by_example(is_boilerplate) >= _REPEATED_SHARE * all_bytes)
    shingles = np.flatnonzero(is_boilerplate & is_mostly_boilerplate[chunk.first_examples])
    stretches = chunk.stretches[chunk.first_examples[shingles]]

    # Each shingle counts once for its stretch, because a long row of dashes is not a long text.
    _, distinct = np.unique(chunk.shingle_hashes[shingles] + stretches.astype(np.uint64), return_index=True)
    stretch_bytes = np.bincount(stretches[distinct], chunk.shingle_bytes[shingles[distinct]], chunk.stretches[-1] + 1)
    return is_mostly_boilerplate & (stretch_bytes[chunk.stretches] >= _LEAST_REPEATED_BYTES)


def _links_between_copies(held: _Matches, trained: _Matches) -> tuple[NDArray[Any], NDArray[Any]]:
    """Returns each side's links that join a near copy to a text that it is a copy of.

    Other texts may share a phrase with a near copy, as questions that start with the same word do, and are not linked.
    """
    # A short note may be a copy of a small part of a long example, so a near copy on either side counts.
    held_copy_pairs = _pair_keys(*_copied_from(held, trained))
    trained_texts, held_texts = _copied_from(trained, held)
    copy_pairs = np.concatenate([held_copy_pairs, _pair_keys(held_texts, trained_texts)])

    copied_hash_ids = np.concatenate([_near_copy_links(side)["hash_id"] for side in (held, trained)])
    held_links = held.links[np.isin(held.links["hash_id"], copied_hash_ids)]
    trained_links = trained.links[np.isin(trained.links["hash_id"], copied_hash_ids)]
    held_at, trained_at = _join(held_links["hash_id"], trained_links["hash_id"])
    is_copy_pair = np.isin(_pair_keys(held_links["text"][held_at], trained_links["text"][trained_at]), copy_pairs)
    return held_links[np.unique(held_at[is_copy_pair])], trained_links[np.unique(trained_at[is_copy_pair])]


def _copied_from(side: _Matches, other: _Matches) -> tuple[Indices, Indices]:
    """Returns pairs of a text that has a near copy, and a text of the other side that holds enough of that copy."""
    links = _near_copy_links(side)
    # A shingle counts once for a pair, however often the other text repeats it.
    other_hash_ids, other_texts = _split_pair_keys(np.unique(_pair_keys(other.links["hash_id"], other.links["text"])))
    link_at, other_at = _join(links["hash_id"], other_hash_ids)

    pairs, pair_numbers = np.unique(_pair_keys(links["example"][link_at], other_texts[other_at]), return_inverse=True)
    shared_bytes = np.zeros((len(pairs), 3), np.int32)
    np.add.at(shared_bytes, pair_numbers, links["bytes"][link_at])

    examples, texts = _split_pair_keys(pairs)
    near_copies = side.near_copies[np.searchsorted(side.near_copies["example"], examples)]
    is_enough = (shared_bytes >= near_copies["needed_bytes"]).all(axis=1)
    return near_copies["text"][is_enough], texts[is_enough]


def _near_copy_links(side: _Matches) -> NDArray[Any]:
    return side.links[np.isin(side.links["example"], side.near_copies["example"])]


def _pair_keys(first: Indices, second: Indices) -> Indices:
    """Packs pairs of numbers into one integer each, so that numpy can sort them and look them up."""
    return (first << 32) | second


def _split_pair_keys(keys: Indices) -> tuple[Indices, Indices]:
    return keys >> 32, keys & (2**32 - 1)


def _join(left: Indices, right: Indices) -> tuple[Indices, Indices]:
    """Returns the positions in `left` and in `right` of every pair of equal values, as a database's inner join does.

    The result stays linear in the data, because a shared shingle is no boilerplate and so is rare on the training side.
    """
    order = np.argsort(right, kind="stable")
    sorted_right = right[order]
    left_at, sorted_at = _expand_ranges(
        sorted_right.searchsorted(left, "left"), sorted_right.searchsorted(left, "right")
    )
    return left_at, order[sorted_at]


def _expand_ranges(starts: Indices, stops: Indices) -> tuple[Indices, Indices]:
    """Returns every value of every range, after the number of the range that each belongs to."""
    lengths = stops - starts
    owners = np.repeat(np.arange(len(starts)), lengths)
    first_positions = np.cumsum(lengths) - lengths
    return owners, starts[owners] + np.arange(len(owners)) - first_positions[owners]


class _Hasher:
    """Hashes any stretch of tokens by its bytes, in time that does not depend on its length.

    The hash of the bytes b[0], b[1], ... is the sum of (b[i] + 1) * BASE ** (i + 1), modulo 2**64. With running sums
    over a chunk, that of any stretch is a difference of two sums, divided by the power of BASE at its start.
    """

    def __init__(self, tokenizer: Any, sampled_one_in: int) -> None:
        self._tokenizer = tokenizer
        self._sampled_one_in = sampled_one_in
        self._added_tokens = set(tokenizer.added_tokens_decoder)
        self._bytes_by_id = np.empty(0, np.int64)  # This is -1 for a token that has not been met yet.
        self._hash_by_id = np.empty(0, np.uint64)
        self._powers: NDArray[Any] = np.empty(0, np.uint64)
        self._inverse_powers: NDArray[Any] = np.empty(0, np.uint64)

    def chunks(self, selection: Selection, is_wanted: Mask | None = None) -> Iterator[_Chunk]:
        """Yields the selection in chunks. With `is_wanted`, chunks that hold no marked example are passed over."""
        first_example = 0
        first_text = 0
        for cache, examples in selection:
            salts = _salts(cache, examples)
            is_first = opens_item(cache.records, examples)
            chunk_numbers = np.cumsum(examples["length"], dtype=np.int64) // _CHUNK_TOKENS
            chunk_starts = np.flatnonzero(np.diff(chunk_numbers, prepend=-1))
            for start, stop in pairwise([*chunk_starts, len(examples)]):
                numbers = first_example + np.arange(start, stop)
                if is_wanted is None or is_wanted[numbers].any():
                    part = slice(start, stop)
                    yield self._chunk(cache, examples[part], numbers, first_text, salts[part], is_first[part])
            first_example += len(examples)
            first_text += len(cache.records)

    def _chunk(
        self, cache: TokenCache, examples: Examples, numbers: Indices, first_text: int, salts: Hashes, is_first: Mask
    ) -> _Chunk:
        # These have shape (examples,).
        lengths = examples["length"].astype(np.int64) - examples["bos"]
        starts = examples["start"]
        stops = starts + lengths
        follows_gap = np.concatenate([[True], starts[1:] != stops[:-1]])
        precedes_gap = np.roll(follows_gap, -1)
        opens_record = np.concatenate([[True], np.diff(examples["record"]) != 0])
        stretches = np.cumsum(follows_gap | opens_record)
        is_chat = cache.records["is_chat"][examples["record"]]
        kind_salts = np.where(is_chat, _CHAT_SALT, np.uint64(0))

        # These have shape (tokens,).
        slices = zip(starts[follows_gap], stops[precedes_gap], strict=True)
        stored = np.concatenate([cache.tokens[start:stop] for start, stop in slices])
        token_bytes, token_hashes = self._look_up((stored & ~IGNORED_BIT).astype(np.intp))
        example_of_token = np.repeat(np.arange(len(examples), dtype=np.int32), lengths)

        # These have shape (tokens + 1,), and give the number and the hash of the bytes before each token.
        offsets = _running_sum(token_bytes)
        self._grow_powers(int(offsets[-1]) + 1)
        sums = _running_sum(token_hashes * self._powers[offsets[:-1]])

        def hashes(first_tokens: Indices, stop_tokens: Indices) -> Hashes:
            return (sums[stop_tokens] - sums[first_tokens]) * self._inverse_powers[offsets[first_tokens]]

        edges = _running_sum(lengths)
        is_short = np.diff(offsets[edges]) < SHINGLE_BYTES
        whole_hashes = hashes(edges[:-1], edges[1:]) + kind_salts + np.where(is_chat | is_short, salts, np.uint64(0))

        # These have shape (shingles,). A shingle ends with the token that holds its last byte, within its stretch.
        first_tokens = self._shingle_starts(token_bytes, token_hashes)
        first_tokens = first_tokens[offsets[first_tokens] + SHINGLE_BYTES <= offsets[-1]]
        token_of_byte = np.repeat(np.arange(len(token_bytes), dtype=np.int32), token_bytes)
        last_tokens = token_of_byte[offsets[first_tokens] + (SHINGLE_BYTES - 1)]
        is_inside = stretches[example_of_token[first_tokens]] == stretches[example_of_token[last_tokens]]
        first_tokens = first_tokens[is_inside]
        last_tokens = last_tokens[is_inside]
        first_examples = example_of_token[first_tokens]

        return _Chunk(
            examples=numbers,
            texts=first_text + examples["record"].astype(np.int64),
            stretches=stretches,
            is_chat=is_chat,
            opens_chat=is_chat & is_first,
            whole_hashes=whole_hashes,
            turns_hashes=cache.records["turns_hash"][examples["record"]],
            shingle_hashes=hashes(first_tokens, last_tokens + 1) + kind_salts[first_examples],
            first_examples=first_examples,
            last_examples=example_of_token[last_tokens],
            shingle_bytes=token_bytes[first_tokens] * self._sampled_one_in,
            starts_in_prompt=stored[first_tokens] >= IGNORED_BIT,
            ends_scored=stored[last_tokens] < IGNORED_BIT,
        )

    def _shingle_starts(self, token_bytes: Indices, token_hashes: Hashes) -> Indices:
        """Returns the tokens that start a shingle. The text itself picks a sample, so both copies give the same one."""
        is_start = token_bytes[:-1] > 0
        if self._sampled_one_in > 1:
            bigram_hashes = (token_hashes[:-1] * _CHAT_SALT + token_hashes[1:]) * np.uint64(_BASE)
            is_start &= bigram_hashes < np.uint64(2**64 // self._sampled_one_in)
        return np.flatnonzero(is_start)

    def _look_up(self, ids: Indices) -> tuple[Indices, Hashes]:
        """Returns the number of bytes and the hash of each token. Only tokens that occur are ever decoded."""
        missing = int(ids.max()) + 1 - len(self._bytes_by_id)
        if missing > 0:
            self._bytes_by_id = np.pad(self._bytes_by_id, (0, missing), constant_values=-1)
            self._hash_by_id = np.pad(self._hash_by_id, (0, missing))
        new_ids = np.unique(ids[self._bytes_by_id[ids] < 0])
        for token in new_ids.tolist():
            spelling = self._compared_bytes(token)
            token_hash = 0
            for byte in reversed(spelling):
                token_hash = (token_hash + byte + 1) * _BASE % 2**64
            self._bytes_by_id[token] = len(spelling)
            self._hash_by_id[token] = token_hash
        return self._bytes_by_id[ids], self._hash_by_id[ids]

    def _compared_bytes(self, token: int) -> Sequence[int]:
        """Returns a token's bytes without whitespace, case, or the ">" that quotes a line."""
        if token in (self._tokenizer.bos_token_id, self._tokenizer.eos_token_id):
            return []
        decoded = self._tokenizer.backend_tokenizer.decode([token], skip_special_tokens=False)
        text = "".join(decoded.split())
        # A special token, or a part of a character, counts as one byte that no text has.
        if text and (token in self._added_tokens or "\ufffd" in text):
            return [256 + token]
        return text.lower().replace(">", "").encode()

    def _grow_powers(self, count: int) -> None:
        if count > len(self._powers):
            self._powers = np.cumprod(np.full(2 * count, _BASE, np.uint64))
            self._inverse_powers = np.cumprod(np.full(2 * count, pow(_BASE, -1, 2**64), np.uint64))


def _running_sum(values: NDArray[Any]) -> NDArray[Any]:
    """Returns the sum of the values before each position, and then the sum of all."""
    sums = np.zeros(len(values) + 1, values.dtype)
    np.cumsum(values, out=sums[1:])
    return sums


def _salts(cache: TokenCache, examples: Examples) -> Hashes:
    """Returns a hash of the whole item for each example that is only a part of one, and 0 for the others.

    Two documents that end in the same few words, or two conversations that open alike, are not copies for that.
    """
    records = cache.records
    record_numbers = examples["record"]
    items = item_numbers(records)
    records_per_item = np.bincount(items)
    is_part_of_chat = records_per_item[items[record_numbers]] > 1
    is_document = ~records["is_chat"][record_numbers]
    is_part_of_document = is_document & (examples["length"] < records["length"][record_numbers])
    item_hashes = item_checksums(records)[record_numbers].astype(np.uint64) * np.uint64(_BASE)
    return np.where(is_part_of_chat | is_part_of_document, item_hashes, np.uint64(0))
