import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from tiny import CHATML, tiny_tokenizer

from shoestring import ShoestringError, UserError
from shoestring.config.settings import DataConfig
from shoestring.data import cache
from shoestring.data.resolve import absolute


@pytest.fixture
def entries(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOESTRING_CACHE", str(tmp_path / "cache"))
    return lambda: [path for path in Path("cache/tokens").iterdir() if path.is_dir()]


def test_a_second_run_reads_nothing_and_says_the_same(load, write, entries, monkeypatch):
    first = load(write("a.csv", "q;a\n1;one\n2;\n")).summary()
    monkeypatch.setattr(cache, "RecordReader", None)
    assert load("a.csv").summary() == first
    assert entries()[0].parent.stat().st_mode & 0o077 == 0


def test_it_is_never_stale(learned, write, chat):
    assert learned(write("a.txt", "one")) == ["one<eos>"]
    before = Path("a.txt").stat()
    os.utime(write("a.txt", "two"), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert learned("a.txt") == ["two<eos>"]
    name = chat("?", "!")
    assert learned(name) != learned(name, tokenizer=tiny_tokenizer("@" + CHATML))


def test_a_killed_build_or_a_damaged_entry_is_built_again(learned, write, entries):
    learned(write("a.txt", "words"))
    (entry,) = entries()
    shutil.copytree(entry, f"{entry}.partial")
    os.truncate(entry / "tokens", 4)
    assert learned("a.txt") == ["words<eos>"]
    assert entries() == [entry]


def test_concurrent_runs_build_it_once(load, write, entries, monkeypatch):
    write("a.txt", "words " * 20_000)
    builds, build = [], cache._write
    monkeypatch.setattr(cache, "_write", lambda *arguments: (builds.append(1), build(*arguments)))
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: load("a.txt", holdout=0).train_tokens, range(4))) == {120_001}
    assert len(builds) == 1


def test_a_file_that_changes_while_it_is_read_is_not_cached(load, write, entries, monkeypatch):
    build = cache._write
    monkeypatch.setattr(cache, "_write", lambda *arguments: (write("a.txt", "later"), build(*arguments)))
    with pytest.raises(UserError, match="changed while it was being read"):
        load(write("a.txt", "earlier"))
    assert entries() == []


def test_a_cache_that_cannot_be_written_is_one_message(load, write, monkeypatch):
    monkeypatch.setenv("SHOESTRING_CACHE", write("a.txt", "words"))
    with pytest.raises(ShoestringError, match="SHOESTRING_CACHE"):
        load("a.txt")


def test_fingerprints_and_batches_follow_the_content_not_the_place(load, write, monkeypatch):
    for index in range(30):
        write(f"here[1]/notes/{index}.md", f"note {index}")
    monkeypatch.chdir("here[1]")
    named = {"order": write("order.txt", "3 2 1 0"), "chat_template": write("t.jinja", CHATML)}
    named["eval_data"] = [write("e.txt", "held")]
    first = load("notes/*.md", **named)
    paths = absolute(DataConfig(**named), ["notes/*.md"])
    monkeypatch.chdir("..")
    second = load(*paths.pop("data"), **paths)
    assert second.fingerprints == first.fingerprints
    assert (second.batches(True).batch_at(0).ids == first.batches(True).batch_at(0).ids).all()
    monkeypatch.chdir(shutil.copytree("here[1]", "there", copy_function=shutil.copy))
    write("e.txt", "changed")
    moved = load("notes/*.md", **named).fingerprints
    assert [Path(name).name for name, value in moved.items() if value not in first.fingerprints.values()] == ["e.txt"]


@pytest.mark.parametrize("module", ["data/tables.py", "data/chat/rendering.py", "elsewhere.py"])
def test_changed_code_does_not_use_old_tokens(load, write, entries, monkeypatch, module):
    write("a.txt", "words")
    for release in ("first", "second"):
        write(f"{release}/{module}", release)
        monkeypatch.setattr(cache, "__file__", str(Path(release, "data/cache.py").absolute()))
        load("a.txt")
    assert len(entries()) == 2


def test_the_digest_follows_tokens_masks_order_and_splits_but_not_places(load, write, entries):
    pairs = [{"prompt": f"{number}?", "completion": "yes"} for number in range(40)]
    first = load(write("a.jsonl", pairs)).tokens_digest
    assert load("a.jsonl").tokens_digest == first
    assert load(write("b.csv", "q,a\n" + "".join(f"{number}?,yes\n" for number in range(40)))).tokens_digest == first
    others = [
        load(write("c.jsonl", [*pairs[:-1], {"prompt": "39?", "completion": "yet"}])),
        load("a.jsonl", score="all"),
        load("a.jsonl", seed=1),
        load("a.jsonl", holdout=0),
        load("a.jsonl", order=write("up.txt", "0 1 2 3")),
        load("a.jsonl", order=write("down.txt", "3 2 1 0")),
    ]
    assert len({first, *(corpus.tokens_digest for corpus in others)}) == 7


def test_the_least_recently_used_tokens_are_evicted_but_never_those_in_use(load, write, entries, monkeypatch):
    monkeypatch.setattr(cache, "LIMIT_BYTES", 60_000)  # more than one entry, and less than two
    names = [write(f"{letter}.txt", letter * 10_000) for letter in "abcde"]
    mine = write("cache/tokens/mine.txt", "not an entry")
    live, first = load(names[0]), load(names[1]).batches(True).batch_at(0).ids
    for name in names[2:]:
        load(name)
    kept = {chr(path.joinpath("tokens").read_bytes()[0]) for path in entries()}
    assert kept == {chr(tiny_tokenizer().encode(letter)[0]) for letter in "ade"}
    assert (load(names[1]).batches(True).batch_at(0).ids == first).all()
    del live
    load(names[1])
    assert len(entries()) == 2
    assert Path(mine).exists()


@pytest.mark.parametrize(("days", "limit_bytes", "downloads"), [(0, 0, 1), (2, 0, 0), (2, 10**9, 1), (31, 10**9, 0)])
def test_downloads_are_evicted_when_idle_and_ipfs_copies_never(
    load, write, entries, monkeypatch, days, limit_bytes, downloads
):
    load(Path(write("a.txt", "words")).absolute().as_uri())
    only_copy = Path(write(f"cache/ipfs/{'0' * 64}/root/a.txt", "words"))
    for path in Path("cache").glob("*/*"):
        os.utime(path, (time.time() - days * 86400,) * 2)
    monkeypatch.setattr(cache, "LIMIT_BYTES", limit_bytes)
    load(write("b.txt", "other"))
    assert len([path for path in Path("cache/downloads").iterdir() if not path.suffix]) == downloads
    assert only_copy.exists()
