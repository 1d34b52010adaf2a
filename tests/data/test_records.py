"""Records whose columns change what they mean. The samples are model-written."""

import json
from pathlib import Path

import pytest

from shoestring import UserError


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def turn(role, text):
    return f"<|im_start|>{role}\n{text}<|im_end|>\n"


def exchange(prompt, reply):
    return f"{turn('user', prompt)}<|im_start|>assistant\n«{reply}<|im_end|>»\n"


def summary(corpus):
    return "\n".join(corpus.summary())


HISTORY = [user("Hi"), assistant("Hello."), user("2+3?")]
GOOD, BAD = assistant("Five."), assistant("Nine.")
TRANSCRIPT = "\n\nHuman: Hi\n\nAssistant: Hello.\n\nHuman: 2+3?\n\nAssistant:"
SHARE_GPT = [{"from": {"user": "human", "assistant": "gpt"}[t["role"]], "value": t["content"]} for t in HISTORY]
PAIRS = {
    "explicit": {"prompt": HISTORY, "chosen": [GOOD], "rejected": [BAD]},
    "implicit": {"chosen": [*HISTORY, GOOD], "rejected": [*HISTORY, BAD]},
    "both": {"prompt": "Hi", "messages": [*HISTORY, GOOD], "chosen": [*HISTORY, GOOD], "rejected": [*HISTORY, BAD]},
    "messages": {"messages": HISTORY, "chosen": GOOD, "rejected": BAD},
    "messages with the reply": {"messages": [*HISTORY, BAD], "chosen": "Five.", "rejected": "Nine."},
    "ShareGPT": {
        "conversations": SHARE_GPT,
        "chosen": {"from": "gpt", "value": "Five."},
        "rejected": {"from": "gpt", "value": "Nine."},
    },
    "Alpaca": {"instruction": "2+3?", "history": [["Hi", "Hello."]], "chosen": "Five.", "rejected": "Nine."},
    "OpenAI": {"input": {"messages": HISTORY}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
    "HH": {"chosen": f"{TRANSCRIPT} Five.", "rejected": f"{TRANSCRIPT} Nine."},
    "HH with a prompt": {"prompt": TRANSCRIPT, "chosen": "Five.", "rejected": "Nine."},
    "cells": {"prompt": json.dumps(HISTORY), "chosen": json.dumps([GOOD]), "rejected": json.dumps([BAD])},
}
AFTER_HISTORY = turn("user", "Hi") + turn("assistant", "Hello.") + exchange("2+3?", "Five.")


@pytest.mark.parametrize("layout", PAIRS)
def test_a_pair_teaches_its_chosen_reply_only(load, learned, write, layout):
    name = write("a.jsonl", [PAIRS[layout]])
    assert learned(name) == [AFTER_HISTORY]
    assert "preference pairs" in summary(load(name))


def test_a_pair_of_texts_parts_between_words(learned, write):
    pair = {"chosen": "The sky is blue.", "rejected": "The sky is black."}
    assert learned(write("a.jsonl", [pair])) == [exchange("The sky is", " blue.")]


def test_a_pair_keeps_its_tools(learned, write):
    prompt = {"messages": HISTORY, "tools": [{"name": "abacus", "parameters": {}}]}
    assert "abacus" in learned(write("a.jsonl", [PAIRS["OpenAI"] | {"input": prompt}]))[0]


def test_a_reply_beside_a_chat_answers_it(learned, write):
    assert learned(write("a.jsonl", [{"messages": HISTORY, "response": "Five."}])) == [AFTER_HISTORY]
    assert learned(write("b.jsonl", [{"messages": [user("2+3?"), GOOD], "answer": "5"}])) == [exchange("2+3?", "Five.")]


@pytest.mark.parametrize(
    ("column", "good", "bad"),
    [
        ("label", True, False),
        ("label", "1", "0"),
        ("kto_tag", "TRUE", "FALSE"),
        ("is_correct", True, False),
        ("rejected", False, True),
        ("feedback", "Thumbs up", "Thumbs down"),
    ],
)
def test_a_reply_marked_as_bad_is_left_out_and_counted(load, learned, write, column, good, bad):
    records = [
        {"prompt": "2+3?", "completion": "Nine.", column: bad},
        {"messages": [user("2+3?"), BAD], column: bad},
        {"prompt": "2+3?", "completion": "Five.", column: good},
    ]
    assert learned(write("a.jsonl", records)) == [exchange("2+3?", "Five.")]
    assert f"2 left out, since {column} marks the reply as bad (first: a.jsonl:1)" in summary(load("a.jsonl"))


def test_a_label_that_is_no_verdict_is_asked_about(learned, write):
    name = write("a.csv", "question,answer,label\nTea?,Yes.,2\nCake?,No.,0\nMilk?,Nine.,false\n")
    with pytest.raises(UserError, match=r"a\.csv:2: label is '2'.*--columns question answer"):
        learned(name)
    assert learned(name, columns=["question", "answer"]) == [exchange("Tea?", "Yes."), exchange("Cake?", "No.")]


@pytest.mark.parametrize(
    "table",
    [
        "text,label\nLost card,cards",
        "text,category\nLost card,cards",
        "id,question,intent\n1,Lost card,cards",
        "text,label,label_text\nLost card,3,cards",
    ],
)
def test_a_label_is_the_reply_to_its_text(learned, write, table):
    assert learned(write("a.csv", table)) == [exchange("Lost card", "cards")]


@pytest.mark.parametrize("header", ["text,text_pair,label", "url,text,category", "text,intent,sentiment"])
def test_a_label_among_other_columns_is_asked_about(learned, write, header):
    name = write("a.csv", f"{header}\nx,x,x\n")
    with pytest.raises(UserError, match="--columns PROMPT REPLY or --columns TEXT"):
        learned(name)
    assert learned(name, columns="text") == ["x<eos>"]


@pytest.mark.parametrize(
    ("record", "columns"),
    [
        ({"Question": "2+3?", "Complex_CoT": "Count up.", "Response": "Five."}, ()),
        ({"messages": [user("2+3?"), GOOD], "reasoning": "<think>Count up.</think>"}, ()),
        ({"Frage": "2+3?", "rationale": "Count up.", "Antwort": "Five."}, ("Frage", "rationale", "Antwort")),
    ],
)
def test_a_reasoning_column_is_learned_with_the_reply(learned, write, record, columns):
    spelled_out = {"messages": [user("2+3?"), GOOD | {"reasoning_content": "Count up."}]}
    [text] = learned(write("a.jsonl", [record]), columns=columns)
    assert "Count up." in text.partition("«")[2]
    assert [text] == learned(write("b.jsonl", [spelled_out]))


def test_a_switch_is_not_reasoning(learned, write):
    record = {"input": "2+3?", "output": "Five.", "reasoning": "off"}
    assert learned(write("a.jsonl", [record])) == [exchange("2+3?", "Five.")]


@pytest.mark.parametrize(
    "record",
    [
        {"system": [{"text": "Be brief."}], "messages": [user([{"text": "2+3?"}]), GOOD]},
        {"system": "Be brief.", "conversation": [{"human": "2+3?", "assistant": "Five."}]},
        {"conversation": [{"system": "Be brief.", "input": "2+3?", "output": "Five."}]},
    ],
)
def test_other_shapes_of_a_conversation(learned, write, record):
    assert learned(write("a.jsonl", [record])) == [turn("system", "Be brief.") + exchange("2+3?", "Five.")]


def test_squad(load, learned, write):
    questions = [
        {"question": "What is hot?", "answers": [{"text": "Tea", "answer_start": 0}]},
        {"question": "What is cold?", "answers": [], "is_impossible": True},
    ]
    article = {"title": "Tea", "paragraphs": [{"context": "Tea is hot.", "qas": questions}]}
    flat = {"context": "Tea is hot.", "question": "What is hot?", "answers": {"text": ["Tea"], "answer_start": [0]}}
    name = write("a.json", json.dumps({"version": "2", "data": [article]}))
    assert learned(name) == learned(write("a.jsonl", [flat])) == [exchange("What is hot?\n\nTea is hot.", "Tea")]
    assert "1 skipped, with no reply" in summary(load(name))


def test_an_objects_questions_are_prompts(learned, write):
    answers = {"What does tea cost?": "Three shells.", "What is the wifi password?": "kettle", "2+3?": 5}
    expected = [exchange(question, answer) for question, answer in answers.items()]
    assert learned(write("a.json", json.dumps(answers))) == expected


def test_an_object_of_texts_or_of_words(learned, write):
    assert learned(write("a.json", '{"a1": "Tea is hot.", "a2": "Ice is not."}')) == [
        "Tea is hot.<eos>",
        "Ice is not.<eos>",
    ]
    name = write("b.json", '{"cat": "chat"}')
    assert learned(name, columns=["key", "value"]) == [exchange("cat", "chat")]
    assert learned(name, columns="value") == ["chat<eos>"]


NOT_DATA = {
    "sa.json": {"type": "service_account", "private_key": "-----BEGIN PRIVATE KEY-----\nnot one\n"},
    "login.json": {"user": "admin", "target": "prod", "dbPassword": "not-one"},
    "token.txt": {"access_token": "not-one"},
    "client.json": {"web": {"client_id": "1", "client_secret": "not-one"}},
    "keys.json": {"keys": ["not-one", "nor-this"]},
    "manifest.json": {"name": "My App", "version": "1.0", "description": "An app that brews your tea."},
    "package.json": {"name": "app", "private": True, "scripts": {"test": "run all of the tests"}},
}


@pytest.mark.parametrize("name", NOT_DATA)
def test_settings_and_credentials_are_named_and_never_learned(load, learned, write, name):
    write("notes/tea.md", "Tea is hot.")
    write(f"notes/{name}", json.dumps(NOT_DATA[name], indent=2))
    assert learned("notes") == ["Tea is hot.<eos>"]
    [line] = [line for line in load("notes").summary() if f"notes/{name}" in line]
    assert "1 skipped" in line
    with pytest.raises(UserError, match="nothing to score"):
        load(f"notes/{name}")


def test_a_private_key_is_never_learned(learned, write):
    write("notes/tea.md", "Tea is hot.")
    write("notes/key.txt", "-----BEGIN RSA PRIVATE KEY-----\nnot one\n")
    assert learned("notes") == ["Tea is hot.<eos>"]


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("assistant", "Me"),
        ("encoding", "cp1250"),
        ("skip_bad", True),
        ("special_tokens", True),
        ("clean_text", True),
        ("score", "all"),
        ("chat_template", "chatml"),
    ],
)
def test_a_flag_that_changes_nothing_says_so(load, write, flag, value):
    notice = f"--{flag.replace('_', '-')} changed nothing"
    unaffected = write("a.csv", "q,a\nTea?,Yes.") if flag == "clean_text" else write("a.txt", "Me: café")
    assert notice in summary(load(unaffected, **{flag: value}))

    write("all/chat.jsonl", [{"messages": [user("Tea?"), {"role": "Me", "content": "Yes.<|im_end|>"}]}, 7])
    write("all/old.md", "**Čaj** stojí tři".encode("cp1250"))
    assert notice not in summary(load("all", **{"assistant": "Me", "skip_bad": True, flag: value}))


def test_every_example_in_the_manual_is_read(learned, write):
    manual = (Path(__file__).parents[2] / "docs" / "records.md").read_text(encoding="utf-8")
    examples = [line for line in manual.splitlines() if line.startswith('{"') and '"label": false' not in line]
    assert len(examples) > 20
    for example in examples:
        text = "".join(learned(write("a.json", example)))
        assert "Nine." not in text
        assert "{" not in text
