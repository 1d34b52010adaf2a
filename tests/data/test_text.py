import random

import numpy as np
import pytest
from tiny import tiny_tokenizer

from shoestring import UserError
from shoestring.config.settings import DataConfig
from shoestring.data import readers
from shoestring.data import text as tokens
from shoestring.data.corpus import prepare_evaluation
from shoestring.data.dataset import IGNORE_INDEX


def prose(length, words=("the", " cat", " sat", ".", "\n", "\n\n", "  ", " 12345", "'s", " é", "日本語", "\t")):
    return "".join(random.Random(0).choices(words, k=length))


def test_text_is_kept_as_written(learned, write):
    assert learned(write("a.txt", "one\n\n    two\nthree\n")) == ["one\n\n    two\nthree\n<eos>"]


def test_eos_is_scored_and_padding_with_the_same_id_is_not(load, write):
    batch = (
        load(write("a.txt", "red fox"), write("b.txt", "x" * 15), pack=False, shuffle=False).batches(True).batch_at(0)
    )
    ids = tiny_tokenizer().encode("red fox<eos>")
    assert batch.ids[0].tolist() == ids + [0] * 8
    assert batch.targets[0].tolist() == ids[1:] + [IGNORE_INDEX] * 9


@pytest.mark.parametrize("seq_len", [16, 1024])
def test_every_file_ends_with_eos_and_no_tail_is_lost(load, write, seq_len):
    for name in "abc":
        write(f"notes/{name}.txt", name * 10)
    batches = load("notes", seq_len=seq_len).batches(True)
    steps = [batches.batch_at(step) for step in range(batches.steps_per_epoch)]
    assert sum(batch.tokens for batch in steps) == 33
    assert sum((batch.targets == 0).sum() for batch in steps) == 3


def test_a_folder_is_read_in_order_whatever_the_names(load, write):
    for name in ("z.md", "train times.txt", "test.txt", "a/b/deep.md", ".git/x.txt", ".hidden.md", "logo.png"):
        write(f"notes/{name}", "one\ntwo\n")
    write("notes/run/config.yaml", "seed: 0")
    write("notes/run/metrics.jsonl", [{"step": 1}])
    write("notes/empty.md", " \n")
    corpus = load("notes/")
    assert [place for place, _, _ in corpus.examples()] == [
        f"notes/{name}" for name in ("a/b/deep.md", "test.txt", "train times.txt", "z.md")
    ]
    summary = "\n".join(corpus.summary())
    assert all(part in summary for part in ("4 documents, 36 tokens", "1 skipped, empty (notes/empty.md)", "logo.png"))
    assert [place for place, _, _ in load("notes/**/[dz]*.md").examples()] == ["notes/a/b/deep.md", "notes/z.md"]


@pytest.mark.parametrize("length", [15, 16, 17, 31, 32, 33, 100])
def test_splitting_loses_nothing(load, write, length):
    text = prose(length, "abcdef")
    examples = list(load(write("a.txt", text), seq_len=16).examples())
    assert np.concatenate([ids for _, ids, _ in examples]).tolist() == tiny_tokenizer().encode(text + "<eos>")
    assert all(2 <= len(ids) <= 16 and scored[1:].all() for _, ids, scored in examples)


def test_each_piece_begins_with_the_models_bos(load, write, merging_tokenizer):
    text = prose(300)
    tokenizer = merging_tokenizer("llama", text)
    pieces = [ids.tolist() for _, ids, _ in load(write("a.txt", text), tokenizer=tokenizer, seq_len=16).examples()]
    assert {piece[0] for piece in pieces} == {tokenizer.bos_token_id}
    assert [token for piece in pieces for token in piece[1:]] == [*tokenizer.encode(text)[1:], 0]


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
@pytest.mark.parametrize(
    "text", [prose(20_000), prose(20_000, ("日本", "語", "。", "の本"))], ids=["spaced", "unspaced"]
)
def test_a_long_file_gets_the_ids_of_the_whole(load, write, merging_tokenizer, monkeypatch, kind, text):
    monkeypatch.setattr(tokens, "PIECE_CHARS", 500)
    monkeypatch.setattr(readers, "_BLOCK_CHARS", 3001)
    tokenizer = merging_tokenizer(kind, text)
    ((_, ids, _),) = load(write("long.txt", text), tokenizer=tokenizer, seq_len=10**6).examples()
    assert ids.tolist() == [*tokenizer.encode(text), 0]


@pytest.mark.parametrize("stride", [None, 1, 5, 15, 16])
def test_evaluation_windows(write, stride):
    text = prose(102, "abcdef")
    ids, settings = tiny_tokenizer().encode(text + "<eos>"), DataConfig(seq_len=16)
    corpus = prepare_evaluation([write("a.txt", text)], tiny_tokenizer(), settings, stride=stride, context_tokens=64)
    rows = corpus.held_out("eval", can_pack=False)["a.txt"]
    batch = rows.batch(0, len(rows))
    for row, length in enumerate(batch.lengths):
        assert batch.ids[row, :length].tolist() == ids[row * (stride or 16) :][:16]
    expected = [token for at, token in enumerate(ids) if (at % 16 if stride in (None, 16) else at)]
    assert batch.targets[batch.targets != IGNORE_INDEX].tolist() == expected


def test_a_stride_that_would_skip_tokens_is_refused(write):
    with pytest.raises(UserError, match="--stride"):
        prepare_evaluation(
            [write("a.txt", "abc")], tiny_tokenizer(), DataConfig(seq_len=8), stride=9, context_tokens=64
        )


@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_cleaning(learned, write, mark):
    note = "---\ntags: x\n---\n# CafÃ©\n\nSee **this** [link](http://x) and [[page|that]].\n\n"
    note += "- a\n- b\n\n```\nx *= 2\n```\n"
    assert learned(write("a.md", mark + note), clean_text=True) == [
        "Café\n\nSee this link and that.\n\na\nb\n\nx *= 2<eos>"
    ]
    assert learned("a.md") == [note + "<eos>"]
