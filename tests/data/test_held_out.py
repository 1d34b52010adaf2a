"""Nothing that is called held out is trained on. The oracle compares decoded words, and knows nothing of shingles."""

import json
import random
import shutil
import textwrap
from pathlib import Path

import numpy as np
import pytest
from tiny import tiny_tokenizer

import shoestring
from shoestring import UserError
from shoestring.config.settings import DataConfig
from shoestring.data import copies
from shoestring.data.corpus import prepare

# It shows reasoning only in the last reply, so that a conversation needs an example for each.
REWRITING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ m.content if loop.last else m.content.split('</think>')[-1] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def prose(seed, words=400):
    draw = random.Random(seed)
    return " ".join("".join(draw.choices("etaoinshrdlu", k=draw.randint(3, 7))) for _ in range(words)) + ".\n"


def texts(corpus, split):
    """Each example of a split, as the model is given it."""
    decode = corpus.template.tokenizer.decode
    if split == "train":
        batches = corpus.batches(False)
        steps = [batches.batch_at(step) for step in range(batches.steps_per_epoch)]
    else:
        steps = [rows.batch(0, len(rows)) for rows in corpus.held_out(split, False).values()]
    return [decode(ids[:length]) for step in steps for ids, length in zip(step.ids, step.lengths, strict=True)]


def phrases(examples, words=5):
    split = [example.split() for example in examples]
    return {tuple(each[at : at + words]) for each in split for at in range(len(each) - words + 1)}


def assert_apart(corpus, split="eval"):
    held, trained = phrases(texts(corpus, split)), phrases(texts(corpus, "train"))
    assert held
    assert not held & trained
    return held, trained


CHAPTERS = [prose(number) for number in range(8)]
BOOK = "".join(CHAPTERS)
NOTES = [prose(100 + number, 60) for number in range(60)]


def numbered(folder, documents):
    return {f"{folder}/{number:02}.txt": text for number, text in enumerate(documents)}


def edited(text):
    return f"Draft. {text[: len(text) // 2]}(sic){text[len(text) // 2 :]}"


FOLDERS = {
    "a copy": {"book.txt": BOOK, "book copy.txt": BOOK},
    "five copies": numbered("old", [BOOK] * 5),
    "a backup": numbered("chapters", CHAPTERS) | numbered("backup", CHAPTERS),
    "an edited backup": numbered("chapters", CHAPTERS) | numbered("backup", map(edited, CHAPTERS)),
    "edited notes": numbered("notes", NOTES) | numbered("backup", map(edited, NOTES)),
    "other line ends": {"a.txt": BOOK, "b.txt": textwrap.fill(BOOK, 50).replace("\n", "\r\n")},
    "a book before its chapters": {"book.txt": BOOK} | numbered("chapters", CHAPTERS),
    "a book after its chapters": {"whole.txt": BOOK} | numbered("chapters", CHAPTERS),
    "notes and their digest": {"all.txt": "".join(NOTES[::2])} | numbered("notes", NOTES),
    "one file twice over": {"twice.txt": BOOK + BOOK},
}


@pytest.mark.parametrize("case", FOLDERS)
@pytest.mark.parametrize(("kind", "seq_len"), [("bytes", 40), ("bytes", 512), ("gpt2", 128), ("llama", 128)])
def test_no_copy_of_held_out_text_is_trained_on(load, write, merging_tokenizer, case, kind, seq_len):
    for name, text in FOLDERS[case].items():
        write(f"data/{name}", text)
    tokenizer = None if kind == "bytes" else merging_tokenizer(kind, BOOK)
    corpus = load("data", tokenizer=tokenizer, seq_len=seq_len)
    assert_apart(corpus)
    assert corpus.train_tokens > 0.7 * sum(len(ids) for _, ids, _ in corpus.examples())
    assert "left out, since the same is held out elsewhere" in "\n".join(corpus.summary())


@pytest.mark.parametrize("copy", [BOOK.upper(), textwrap.indent(textwrap.fill(BOOK, 40), "> ")], ids=["case", "quoted"])
def test_a_copy_in_another_case_or_with_quoted_lines_is_found(load, write, copy):
    write("data/a.txt", BOOK)
    write("data/b.txt", copy)
    corpus = load("data", seq_len=256)
    held, trained = ([text.lower().replace(">", "") for text in texts(corpus, split)] for split in ("eval", "train"))
    assert held
    assert not phrases(held) & phrases(trained)


def test_large_data_is_sampled_and_compared_once(load, write, monkeypatch):
    monkeypatch.setattr(copies, "LARGE_TOKENS", 0)
    monkeypatch.setattr(copies, "_CHUNK_TOKENS", 4096)
    for name, text in FOLDERS["an edited backup"].items():
        write(f"data/{name}", text)
    first = load("data", seq_len=256)
    assert_apart(first)
    monkeypatch.setattr(copies, "_compare", None)
    assert texts(load("data", seq_len=256), "train") == texts(first, "train")


def test_text_that_is_everywhere_is_not_held_out(load, write):
    corpus = load(write("versions.txt", "".join(f"Version {number}. {CHAPTERS[0]}" for number in range(50))))
    assert not texts(corpus, "eval")
    assert "not held out after all, since the training data has copies" in "\n".join(corpus.summary())


@pytest.mark.parametrize("weights", [(), (1, 1)])
def test_a_source_that_is_all_held_out_by_another(load, write, weights):
    assert_apart(load(write("book.txt", BOOK), write("end.txt", BOOK[-600:]), seq_len=128, weights=weights))


def test_the_final_test_is_kept_apart_too(load, write):
    write("data/a.txt", BOOK)
    write("data/b.txt", edited(BOOK))
    assert_apart(load("data", seq_len=128, test_holdout=0.05), "test")


def test_edited_conversations_are_copies(load, write):
    pairs = [{"prompt": prose(number, 20), "completion": note} for number, note in enumerate(NOTES)]
    write("data/a.jsonl", pairs)
    write("data/b.jsonl", [pair | {"completion": pair["completion"] + "Thanks."} for pair in pairs])
    assert_apart(load("data"))


@pytest.mark.parametrize("shared", ["an opening", "a passage", "an answer", "a phrase of a document"])
def test_what_only_overlaps_a_copy_stays_in_training(load, write, shared):
    def record(number):
        own = prose(number, 20)
        common = prose(-1 - number % 20, 60)  # Three records have each of these.
        return {
            "an opening": {"prompt": common[:70] + own, "completion": NOTES[number]},
            "a passage": {"prompt": common + own, "completion": NOTES[number]},
            "an answer": {"prompt": own, "completion": common},
            "a phrase of a document": {"text": own + common[:90] + NOTES[number]},
        }[shared]

    records = [record(number) for number in range(60)]
    corpus = load(write("a.jsonl", records), eval_data=write("b.jsonl", records[:15]))
    rest = load(write("rest.jsonl", records[15:]), holdout=0)
    assert sorted(texts(corpus, "train")) == sorted(texts(rest, "train"))


def test_the_start_of_a_conversation_is_a_copy_of_it(load, write):
    def turns(number):
        roles = ("user", "assistant") * 3
        return [{"role": role, "content": prose(6 * number + turn, 20)} for turn, role in enumerate(roles)]

    whole = write("a.jsonl", [{"messages": turns(number)} for number in range(10)])
    assert len(texts(load(whole, eval_data=write("b.jsonl", [{"messages": turns(0)[:2]}])), "train")) == 9


@pytest.mark.parametrize("system", ["You are a support agent.", prose("long", 80)], ids=["short", "long"])
def test_short_conversations_are_copies_under_any_system_prompt(load, write, system):
    pairs = [{"prompt": f"Tea {number}?", "completion": f"{number} shells."} for number in range(40)]
    write("set/a.jsonl", pairs)
    write("set/b.jsonl", [pair | {"system": system} for pair in pairs])
    corpus = load("set", holdout=0.1)
    held, trained = ({text.partition("user\n")[2] for text in texts(corpus, split)} for split in ("eval", "train"))
    assert held
    assert not held & trained
    assert len(held | trained) == 40
    with pytest.raises(UserError, match="is a copy of most or all"):
        load("set/a.jsonl", eval_data="set/b.jsonl")


LICENCE = prose("licence", 80)
ORDINARY = {
    "a licence": [{"text": LICENCE + note} for note in NOTES],
    "a form": [{"text": f"Order {number} has left the depot and should arrive within a week."} for number in range(60)],
    "a system prompt": [{"system": LICENCE, "prompt": f"{number}?", "completion": "Yes."} for number in range(60)],
    "a passage in the system prompt": [{"system": note, "prompt": "True?", "completion": "Yes."} for note in NOTES],
    "reworded questions": [{"prompt": prose(number, 8), "completion": NOTES[number // 3]} for number in range(60)],
    "questions on a passage": [
        {"prompt": NOTES[number // 3] + prose(number, 6), "completion": prose(-number - 1, 3)} for number in range(60)
    ],
}


@pytest.mark.parametrize("case", ORDINARY)
def test_ordinary_data_is_split_by_the_seed_alone(load, write, case):
    corpus = load(write("a.jsonl", ORDINARY[case]))
    every = [corpus.template.tokenizer.decode(ids) for _, ids, _ in corpus.examples()]
    drawn = np.random.RandomState([0, 2**31, 1]).permutation(60)[:3]
    assert texts(corpus, "eval") == [every[number] for number in sorted(drawn)]
    assert len(texts(corpus, "train")) == 57


def test_answers_that_quote_the_notes_do_not_remove_them(load, write):
    questions = write("q.jsonl", [{"prompt": "What?", "completion": note} for note in NOTES])
    assert len(texts(load(write("a.jsonl", [{"text": note} for note in NOTES]), eval_data=questions), "train")) == 60


@pytest.mark.parametrize("flag", ["eval_data", "test_data"])
@pytest.mark.parametrize("copy", [BOOK, edited(BOOK), BOOK[3000:]], ids=["exact", "edited", "most"])
def test_a_copy_of_the_training_data_is_refused(load, write, flag, copy):
    with pytest.raises(UserError, match=rf"--{flag[:4]}-data copy\.txt is a copy of most or all of book\.txt"):
        load(write("book.txt", BOOK), **{flag: write("copy.txt", copy)})


def test_a_run_that_began_with_a_copy_goes_on_without_scoring_it(write):
    settings = DataConfig(eval_data=[write("a.txt", BOOK)])
    corpus = prepare(["a.txt"], tiny_tokenizer(), settings, seed=0, context_tokens=None, refuse_copies=False)
    assert (corpus.train_tokens, corpus.held_out("eval", True)) == (len(BOOK) + 1, {})
    assert "not held out after all" in "\n".join(corpus.summary())


def test_a_part_of_the_training_data_that_is_named_for_evaluation_leaves_it(load, write):
    assert_apart(load(write("book.txt", BOOK), eval_data=write("three.txt", CHAPTERS[3]), seq_len=128))


@pytest.mark.parametrize(
    ("trained", "held", "split"),
    [
        ("train_v2.jsonl", "test.jsonl", "test"),
        ("data.jsonl", "test.jsonl", "test"),
        ("trainset.jsonl", "testset.jsonl", "test"),
        ("train.jsonl", "evaluation.jsonl", "eval"),
        ("chats.jsonl", "HeldOut.jsonl", "eval"),
        ("faq.jsonl", "faq_test.jsonl", "test"),
        ("faqTrain2.jsonl", "faq-validation-final.jsonl", "eval"),
        ("train_chats.jsonl", "test_questions.jsonl", "test"),
        ("data/a.jsonl", "test/b.jsonl", "test"),
        ("TrainingSet/a.txt", "TestSet/b.txt", "test"),
        ("corpus.txt", "test.txt", "test"),
        ("train.jsonl", "tests.jsonl", "test"),
        ("train.jsonl", "evals.jsonl", "eval"),
        ("gsm_train.jsonl", "math_test.jsonl", "test"),
        ("data.jsonl", "dev.jsonl", "eval"),
        ("sales.jsonl", "sales_dev.jsonl", "eval"),
    ],
)
def test_a_split_is_known_by_a_loose_name(load, write, trained, held, split):
    for name, text in ((trained, "learn"), (held, "score")):
        write(f"set/{name}", text if name.endswith("txt") else [{"text": text}])
    assert texts(load("set"), "train") == ["learn<eos>"]
    assert texts(load("set", test_holdout=0.1), split) == ["score<eos>"]


@pytest.mark.parametrize(
    "names",
    [
        ["ideas.md", "test.md", "evaluation.md"],
        ["2024/a.md", "dev/b.md"],
        ["sales/a.jsonl", "dev/b.jsonl"],
        ["contest.jsonl", "latest.jsonl", "blood_test.jsonl"],
        ["test.jsonl"],
        ["train_schedule.jsonl", "driving_test.jsonl"],
        ["sales.jsonl", "dev.jsonl"],
    ],
)
def test_other_names_are_no_splits(load, write, names):
    for name in names:
        write(f"set/{name}", name if name.endswith("md") else [{"text": name}])
    assert len(texts(load("set"), "train")) == len(names)


def test_a_test_file_beside_the_training_file_and_others(load, write):
    for name in ("train", "extra", "test_questions"):
        write(f"set/{name}.jsonl", [{"text": name}])
    assert sorted(texts(load("set"), "train")) == ["extra<eos>", "train<eos>"]


def test_many_names_have_the_splits_of_their_folder(load, write):
    stems = ["test", *(f"train-{number:02}" for number in range(40)), "validation"]
    names = [write(f"set/{stem}.jsonl", [{"text": stem}]) for stem in stems]
    corpus = load(*names)
    assert sorted(texts(corpus, "train")) == [f"{stem}<eos>" for stem in stems[1:-1]]
    assert corpus.tokens_digest == load("set").tokens_digest
    assert "1 not trained on, as the test split (test.jsonl)" in "\n".join(corpus.summary())

    write("set/validation.jsonl", [{"text": "changed"}])
    changed = [name for name, value in load(*names).fingerprints.items() if value != corpus.fingerprints[name]]
    assert changed == [str(Path(names[-1]).absolute())]


@pytest.mark.parametrize("names", [["set"], ["set/*.jsonl"], ["set/sales.jsonl", "set/dev.jsonl"]])
def test_training_on_a_file_that_is_named_like_a_split_is_reported(load, write, names):
    for name in ("sales", "dev"):
        write(f"set/{name}.jsonl", [{"text": name}])
    summary = "\n".join(load(*names).summary())
    assert "1 trained on, though named like a validation or test split (set/dev.jsonl)" in summary


def test_the_rows_of_an_unscored_test_split_leave_the_file_that_they_were_cut_from(load, write):
    write("set/data.jsonl", [{"text": note} for note in NOTES])
    write("set/test.jsonl", [{"text": note} for note in NOTES[:10]])
    assert not phrases(NOTES[:10]) & phrases(texts(load("set"), "train"))


def test_the_examples_of_one_conversation_stay_together_and_count_once(load, write):
    def turns(number):
        for turn in range(3):
            yield {"role": "user", "content": f"#{number}#{turn}"}
            yield {"role": "assistant", "content": "<think>Hm.</think>Yes."}

    name = write("a.jsonl", [{"messages": list(turns(number))} for number in range(40)])
    corpus = load(name, tokenizer=tiny_tokenizer(REWRITING))
    held, trained = ([text.split("#")[1] for text in texts(corpus, split)] for split in ("eval", "train"))
    assert (len(held), len(set(held)), len(trained), len(set(trained))) == (6, 2, 114, 38)
    assert "40 conversations in 120 examples" in corpus.summary()[0]
    assert len(list(load(name, tokenizer=tiny_tokenizer(REWRITING), max_examples=4).examples())) == 12


@pytest.fixture
def mostly_too_long(write):
    prompts = ["Short?", *(f"{number} {'long ' * 40}" for number in range(99))]
    write("faq/a.png", b"\x89PNG")
    write("faq/a.jsonl", [{"prompt": prompt, "completion": "Yes."} for prompt in prompts])
    return "faq"


@pytest.mark.parametrize("command", ["eval", "plan"])
def test_every_command_says_what_it_dropped(llama, mostly_too_long, capsys, command):
    getattr(shoestring, command)(llama, mostly_too_long, seq_len=64)
    said = capsys.readouterr().err
    assert "99 dropped, with no reply in the first 64 tokens; see --seq-len (first: faq/a.jsonl:2)" in said
    assert "1 skipped, of other kinds (a.png)" in said


def test_eval_says_what_a_run_was_trained_on(llama, write, capsys):
    def said(model, data):
        capsys.readouterr()
        shoestring.eval(model, data, seq_len=64)
        return capsys.readouterr().err

    lines = [json.dumps({"text": prose(number, 5)}) + "\n" for number in range(45)]
    write("notes/a.jsonl", "".join(lines[:40]))
    shoestring.train(llama, "notes", out="run", steps=1, seq_len=64)
    assert "Not held out: run trained on 38 of the 40 examples of notes" in said("run", "notes")
    assert "trained on 38 of the 45 examples of more.jsonl" in said("run/model", write("more.jsonl", "".join(lines)))
    assert "trained on" not in said("run", write("new.jsonl", "".join(lines[40:])))
    shutil.move("notes", "moved")
    assert f"run trained on {Path('moved').absolute()}" in said("run", "moved")
    assert "is not known" in said("run", "new.jsonl")
