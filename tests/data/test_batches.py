from collections import Counter

import numpy as np
import pytest
from tiny import tiny_tokenizer

from shoestring import UserError
from shoestring.data import holdout
from shoestring.data.dataset import IGNORE_INDEX, pack_tightly

TOKENIZER = tiny_tokenizer()


def texts_of(batch):
    """Recovers the examples from the positions alone."""
    rows = zip(batch.ids, batch.positions, batch.lengths, strict=True)
    pieces = [np.split(ids[:length], np.flatnonzero(positions[:length] == 0)[1:]) for ids, positions, length in rows]
    return [TOKENIZER.decode(piece).removesuffix("<eos>") for row in pieces for piece in row]


def epoch(batches, number=0):
    steps = range(number * batches.steps_per_epoch, (number + 1) * batches.steps_per_epoch)
    return [text for step in steps for text in texts_of(batches.batch_at(step))]


def held(corpus, split="eval"):
    return [text for rows in corpus.held_out(split, True).values() for text in texts_of(rows.batch(0, len(rows)))]


@pytest.fixture
def numbered(write):
    return lambda count, name="n": write(f"{name}.jsonl", [{"text": f"{name}{index}"} for index in range(count)])


@pytest.mark.parametrize("seed", range(8))
def test_an_epoch_holds_every_example_once_and_targets_stay_inside_them(load, write, seed):
    draw = np.random.default_rng(seed)
    texts = [f"{index}." + "x" * draw.integers(0, 40) for index in range(draw.integers(1, 120))]
    settings = {"seq_len": 48, "batch_tokens": 150, "holdout": 0, "shuffle": bool(seed % 2), "seed": seed}
    batches = load(write("a.jsonl", [{"text": text} for text in texts]), **settings).batches(seed < 6)
    assert sorted(epoch(batches, 0)) == sorted(epoch(batches, 3)) == sorted(texts)
    assert seed % 2 or epoch(batches, 1) == texts
    assert seed < 6 or not batches.packed
    for batch in map(batches.batch_at, range(batches.steps_per_epoch)):
        continues = (batch.positions[:, 1:] > 0) & (np.arange(1, 48) < batch.lengths[:, None])
        assert (batch.targets[:, :-1] == np.where(continues, batch.ids[:, 1:], IGNORE_INDEX)).all()
        assert (batch.targets[:, -1] == IGNORE_INDEX).all()
        assert ((np.diff(batch.positions) == 1) | (batch.positions[:, 1:] == 0)).all()


@pytest.mark.parametrize(("low", "high"), [(5, 40), (20, 200), (100, 300), (150, 250), (2, 1024)])
def test_packing_wastes_under_two_percent(low, high):
    lengths = np.random.default_rng(0).integers(low, high + 1, 5000)
    order, counts = pack_tightly(lengths, 1024)
    filled = np.add.reduceat(lengths[order], np.cumsum(counts) - counts)
    assert sorted(order) == list(range(5000))
    assert filled.max() <= 1024
    assert filled.mean() > 0.98 * 1024


def test_any_step_is_computed_directly_and_epochs_differ(load, numbered):
    settings = {"pack": False, "seq_len": 8, "batch_tokens": 24, "holdout": 0}
    walked = load(numbered(10), **settings).batches(True)
    steps = [texts_of(walked.batch_at(step)) for step in range(12)]
    assert [len(step) for step in steps] == [3, 3, 3, 1] * 3
    assert steps[:4] != steps[4:8]
    assert all(texts_of(load("n.jsonl", **settings).batches(True).batch_at(step)) == steps[step] for step in (9, 2, 7))
    assert epoch(load("n.jsonl", seed=1, **settings).batches(True)) != epoch(walked)


def test_the_default_step_follows_the_size_of_the_data(load, write):
    small = load(write("small.txt", "x" * 40_000)).batches(True)
    large = load(write("large.txt", "word " * 200_000)).batches(True)
    assert 20 <= small.steps_per_epoch < 100
    assert large.batch_at(0).ids.shape == (8, 1024)
    alike = load(write("alike.jsonl", [{"text": "x" * 299}] * 80), holdout=0)
    assert alike.batches(True).batch_at(0).lengths[0] > 0.98 * alike.seq_len
    assert load(write("tiny.txt", "x" * 20)).seq_len == 32


def test_a_weighted_mixture(load, numbered):
    batches = load(numbered(10, "a"), numbered(90, "b"), weights=(3, 1), pack=False, holdout=0).batches(True)
    first = epoch(batches)
    assert Counter(text[0] for text in first) == {"a": 75, "b": 25}
    assert Counter(text[0] for text in first[:20]) == {"a": 15, "b": 5}
    assert set(Counter(text for text in first if text[0] == "a").values()) == {7, 8}
    light = [text for number in range(4) for text in epoch(batches, number) if text[0] == "b"]
    assert len(set(light[:90])) == 90
    with pytest.raises(UserError, match="one number for each"):
        load("a.jsonl", "b.jsonl", weights=(1,))


def test_a_cap_stops_reading(load, write):
    name = write("a.jsonl", '{"text": "one"}\n{"text": "two"}\nnot read\n')
    assert epoch(load(name, max_examples=2, shuffle=False).batches(True)) == ["one", "two"]


def test_an_order_file(load, numbered, write):
    np.save("order.npy", [3, 0, 3, 4])
    for name in (write("order.txt", "3\r\n0\r\n3\r\n4\r\n"), write("order.json", "[3, 0, 3, 4]"), "order.npy"):
        assert epoch(load(numbered(5), order=name).batches(True), 1) == ["n3", "n0", "n3", "n4"]
    with pytest.raises(UserError, match=r"bad\.txt:2: '5' is not an example's number, from 0 to 4"):
        load("n.jsonl", order=write("bad.txt", "1\n5\n"))
    corpus = load(numbered(40), order=write("all.txt", " ".join(map(str, range(40)))))
    assert len(held(corpus)) == 2
    assert not set(held(corpus)) & set(epoch(corpus.batches(True)))


def test_splits_follow_from_the_seed_and_share_nothing(load, numbered):
    corpus = load(numbered(100), holdout=0.2, test_holdout=0.1)
    train, evaluation, test = epoch(corpus.batches(True)), held(corpus), held(corpus, "test")
    assert (len(train), len(evaluation), len(test), len({*train, *evaluation, *test})) == (70, 20, 10, 100)
    assert held(load("n.jsonl", holdout=0.2, test_holdout=0.1)) == evaluation
    assert held(load("n.jsonl", holdout=0.2, test_holdout=0.1, seed=1)) != evaluation
    assert load("n.jsonl", holdout=0).held_out("eval", True) == {}


def test_documents_are_held_out_whole_and_a_book_by_its_end(load, write):
    letters = "abcdefghijklmnopqrstuvwxyz"
    corpus = load(write("many.jsonl", [{"text": letter * 40} for letter in letters]), seq_len=16, holdout=0.2)
    out = set("".join(held(corpus)))
    assert len(out) == 5
    assert not out & set("".join(epoch(corpus.batches(True))))
    book = "".join(letter * 16 for letter in letters)[:-1]
    assert "".join(held(load(write("book.txt", book), seq_len=16, holdout=0.2))) == book[-79:]


def test_the_default_holdout_is_capped(load, numbered, monkeypatch):
    monkeypatch.setattr(holdout, "DEFAULT_HOLDOUT_TOKENS", 50)
    assert 50 <= load(numbered(2000)).held_out("eval", True)["n.jsonl"].tokens < 56
    assert len(held(load("n.jsonl", holdout=0.05))) == 100


def test_separate_evaluation_and_test_data(load, numbered):
    corpus = load(numbered(40), eval_data=numbered(2, "e"), test_data=numbered(1, "t"))
    assert (len(epoch(corpus.batches(True))), held(corpus), held(corpus, "test")) == (40, ["e0", "e1"], ["t0"])
    assert list(corpus.held_out("eval", True)) == ["e.jsonl"]


@pytest.mark.parametrize("pattern", ["{}.jsonl", "{}/data.jsonl", "data/{}-00000.jsonl", "{}/1.txt"])
def test_only_a_datasets_training_split_is_trained_on(load, write, pattern):
    for split in ("train", "test"):
        write(f"set/{pattern.format(split)}", split if pattern.endswith("txt") else [{"text": split}])
    write("set/README.md", "About")
    write("set/metadata.json", '{"name": "mine"}')
    corpus = load("set", test_holdout=0.1)
    assert (epoch(corpus.batches(True)), held(corpus, "test")) == (["train"], ["test"])
    assert "2 skipped, beside the data itself (first: README.md)" in "\n".join(corpus.summary())


def test_notes_are_all_read(learned, write):
    for name in ("README.md", "ideas.md", "train/times.md", "test/results.md"):
        write(f"notes/{name}", name)
    assert len(learned("notes")) == 4


@pytest.mark.parametrize("distinct", [1, 4, 60])
def test_copies_stay_on_one_side(load, write, distinct):
    name = write("a.jsonl", [{"text": str(index % distinct)} for index in range(120)])
    corpus = load(name, holdout=0.2, test_holdout=0.1)
    sides = epoch(corpus.batches(True)), held(corpus), held(corpus, "test")
    assert sum(len(set(side)) for side in sides) == distinct
    assert tuple(map(len, sides)) == {1: (120, 0, 0), 4: (60, 30, 30), 60: (84, 24, 12)}[distinct]


@pytest.mark.parametrize(
    "pattern",
    ["faq_{}.jsonl", "{}-faq.jsonl", "test_scores.{}.jsonl", "{}_sft-0-of-1-ab.jsonl", "FAQ {}ing.jsonl", "{}.txt"],
)
def test_a_split_is_known_by_the_training_file_beside_it(load, write, pattern):
    for split in ("train", "test"):
        write(f"set/{pattern.format(split)}", split if pattern.endswith("txt") else [{"text": split}])
    corpus = load("set", test_holdout=0.1)
    assert (epoch(corpus.batches(True)), held(corpus, "test")) == (["train"], ["test"])
    assert f"1 not trained on, as the test split ({pattern.format('test')})" in "\n".join(load("set").summary())


def test_what_lies_beside_such_splits(load, write):
    for name in ("faq_train", "faq_dev", "faq", "blood_test", "latest"):
        write(f"set/{name}.jsonl", [{"text": name}])
    for name in ("model_train", "model_test"):
        write(f"set/{name}.md", name)
    corpus = load("set")
    assert sorted(epoch(corpus.batches(True))) == ["blood_test", "faq_train", "latest", "model_test", "model_train"]
    assert held(corpus) == ["faq_dev"]


def test_no_source_trains_on_what_another_holds_out(load, numbered, write):
    copy = write("copy.jsonl", [{"text": f"n{index}"} for index in range(99, -1, -1)])
    for corpus in (load(numbered(100), copy), load(copy, eval_data=numbered(5))):
        assert set(epoch(corpus.batches(True))) == {f"n{index}" for index in range(100)} - set(held(corpus))
        assert "left out, since the same is held out elsewhere" in "\n".join(corpus.summary())
