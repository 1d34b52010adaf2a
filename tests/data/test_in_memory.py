"""Data given as a Python object is learned exactly as the same records in a JSONL file are."""

import datetime
import os
import shutil
import time
from pathlib import Path

import numpy as np
import pytest

import shoestring
from shoestring import UserError
from shoestring.data import cache
from shoestring.data.in_memory import source_names

PAIRS = [{"question": f"Čaj {number}?", "answer": f"{number} shells.\u2028"} for number in range(40)]


def call(**arguments):
    return {"role": "assistant", "content": "", "tool_calls": [{"name": "look", "arguments": arguments}]}


CHATS = [
    {"messages": [{"role": "user", "content": "Time?"}, call(city="Oslo")]},
    {"messages": [{"role": "user", "content": "Sum?"}, call(terms=[1, 2])]},
]


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOESTRING_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def pandas():
    return pytest.importorskip("pandas")


@pytest.fixture
def datasets():
    return pytest.importorskip("datasets")


def replies(texts):
    return [text.partition("«")[2].partition("<|im_end|>")[0] for text in texts]


@pytest.mark.parametrize("records", [PAIRS, CHATS], ids=["pairs", "calls"])
def test_every_kind_gives_the_tokens_of_the_same_jsonl(load, write, pandas, datasets, records):
    expected = load(write("a.jsonl", records)).tokens_digest
    dataset = datasets.Dataset.from_list(records)
    reordered = datasets.Dataset.from_list(records[::-1]).select(range(len(records))[::-1])
    for data in (records, pandas.DataFrame(records), dataset, dataset.with_format("numpy"), reordered):
        assert load(*source_names(data)).tokens_digest == expected


def test_conversations_are_one_source_and_other_lists_are_several(load, write):
    conversations = [record["messages"] for record in CHATS]
    assert load(*source_names(conversations)).tokens_digest == load(write("a.jsonl", CHATS)).tokens_digest

    names = source_names([PAIRS, Path("a.jsonl"), conversations])
    assert names[1] == "a.jsonl"
    assert [part.name for part in load(*names, holdout=0).parts] == ["list 1", "a.jsonl", "list 2"]


def test_strings_are_documents_only_where_they_cannot_be_names(learned, load, write):
    texts = ["The shop opens at nine.", "Closed\non Mondays", "Tea"]
    assert learned(*source_names(texts)) == [f"{text}<eos>" for text in texts]

    write("What is new.", "A file.")
    for names in (["faq.cvs", "Notes of the year."], ["What is new."], ["my old notes"], ["https://host/" + "a" * 300]):
        assert source_names(names) == names
    with pytest.raises(UserError, match=r"Cannot find my old notes.*give the texts themselves as"):
        load("my old notes")


def test_missing_cells_are_counted_and_numbers_keep_their_spelling(load, learned, pandas):
    frame = pandas.DataFrame({"question": ["a?", "b?", "c?"], "answer": [5, None, 7], "system": [None, "S", pandas.NA]})
    assert replies(learned(*source_names(frame))) == ["5", "7"]
    assert "1 skipped, with no reply (the DataFrame, row 1)" in "\n".join(load(*source_names(frame)).summary())
    assert learned(*source_names(frame.set_index("question"))) == learned(*source_names(frame))

    frame["answer"] = np.array([0.1, 2, np.nan], np.float32)
    assert replies(learned(*source_names(frame))) == ["0.1", "2.0"]
    frame["answer"] = pandas.to_datetime(["2020-01-02", None, None])
    assert replies(learned(*source_names(frame))) == ["2020-01-02 00:00:00"]

    answers = [np.int64(3), np.bool_(True), np.str_("x"), float("nan"), datetime.date(2020, 1, 2)]
    rows = [{"question": "?", "answer": answer} for answer in answers]
    assert replies(learned(*source_names(rows))) == ["3", "true", "x", "2020-01-02"]


def test_turns_in_numpy_arrays(learned, write, pandas):
    frame = pandas.DataFrame({"messages": [np.array(record["messages"]) for record in CHATS]})
    assert learned(*source_names(frame)) == learned(write("a.jsonl", CHATS))


def test_what_is_not_text_is_passed_over_or_refused_but_never_learned(load, learned, datasets):
    row = {"text": "words", "pixels": np.zeros((100, 100, 3)), "raw": b"\x89PNG", "handle": object()}
    assert learned(*source_names([row])) == ["words<eos>"]
    with pytest.raises(UserError, match=r"the list, row 1: text must be text, not .*bytes"):
        load(*source_names([row, {"text": b"words"}]))

    # This picture cannot be decoded.
    media = {"bytes": b"broken", "path": None}
    dataset = datasets.Dataset.from_list([{"text": "words", "pictures": [media]}])
    dataset = dataset.cast_column("pictures", datasets.List(datasets.Image()))
    assert learned(*source_names(dataset)) == ["words<eos>"]
    assert dataset.features["pictures"].feature.decode


def test_a_dataset_gives_what_its_transform_makes(learned, datasets):
    dataset = datasets.Dataset.from_dict({"word": ["a"]}).with_transform(lambda rows: {"text": rows["word"]})
    assert learned(*source_names(dataset)) == ["a<eos>"]


def test_the_splits_of_a_dataset_dict_are_respected(load, datasets):
    splits = {name: datasets.Dataset.from_dict({"text": [name]}) for name in ("train", "validation", "test", "extra")}
    corpus = load(*source_names(datasets.DatasetDict(splits)), test_holdout=0.1)
    assert corpus.train_tokens == len("train") + 1
    assert corpus.held_out("eval", True)["the DatasetDict"].tokens == len("validation") + 1
    assert corpus.held_out("test", True)["the DatasetDict"].tokens == len("test") + 1
    assert "its split train, of: train, validation, test, extra" in "\n".join(corpus.summary())

    del splits["train"]
    with pytest.raises(UserError, match="no split called train"):
        source_names(datasets.DatasetDict(splits))


def test_what_cannot_be_read_gets_one_message(load, pandas):
    with pytest.raises(UserError, match="Cannot read data of type generator"):
        source_names(row for row in PAIRS)
    with pytest.raises(UserError, match="several columns called text"):
        source_names(pandas.DataFrame([["a", "b"]], columns=["text", "text"]))
    with pytest.raises(UserError, match="the DataFrame has nothing to score"):
        load(*source_names(pandas.DataFrame({"text": []})))
    with pytest.raises(UserError, match="the evaluation list is a copy of most or all of the list"):
        load(*source_names(PAIRS), eval_data=source_names(PAIRS))


def test_the_copy_is_private_is_kept_once_and_is_never_evicted(learned, write, monkeypatch):
    (name,) = source_names([{"text": "words"}])
    assert source_names([{"text": "words"}]) == [name] != source_names([{"text": "other"}])
    assert len(list(Path("cache/python").glob("*/train.jsonl"))) == 2
    assert Path("cache/python").stat().st_mode & 0o077 == 0

    for path in Path("cache").glob("*/*"):
        os.utime(path, (time.time() - 400 * 86400,) * 2)
    monkeypatch.setattr(cache, "LIMIT_BYTES", 0)
    learned(write("a.txt", "This evicts."))
    assert learned(name) == ["words<eos>"]


def test_a_run_resumes_without_the_object_and_says_if_its_copy_is_gone(llama):
    shoestring.train(llama, source_names(PAIRS), out="run", steps=1, seq_len=128)
    shutil.rmtree("cache/tokens")
    assert shoestring.resume("run", steps=2).step == 2

    shutil.rmtree("cache/python")
    with pytest.raises(UserError, match=r"The copy of the list in .* is gone"):
        shoestring.resume("run", steps=3)
    assert shoestring.resume("run", data=source_names(PAIRS), steps=3).step == 3
