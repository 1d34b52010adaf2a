"""Records whose columns change what they mean. The samples are model-written."""

import json
from pathlib import Path

import pytest

from shoestring import UserError
from shoestring.data.records import read_messages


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
    "good and bad": {"messages": HISTORY, "good_response": "Five.", "bad_response": "Nine."},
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


@pytest.mark.parametrize("schema", PAIRS)
def test_a_pair_teaches_its_chosen_reply_only(load, learned, write, schema):
    name = write("a.jsonl", [PAIRS[schema]])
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
        ("feedback", "like", "negative"),
        ("rating", "thumbsUp", "thumbsDown"),
        ("isCorrect", True, False),
        ("is_bad", False, True),
        ("status", "published", "rejected"),
        ("weight", 0.5, 0),
    ],
)
def test_a_reply_marked_as_bad_is_left_out_and_counted(load, learned, write, column, good, bad):
    records = [
        {"prompt": "2+3?", "completion": "Nine.", column: bad},
        {"messages": [user("2+3?"), BAD], column: bad},
        {"prompt": "2+3?", "completion": "Five.", column: good},
    ]
    assert learned(write("a.jsonl", records)) == [exchange("2+3?", "Five.")]
    said = summary(load("a.jsonl"))
    assert f"2 left out, since {column} marks the reply as bad (first: a.jsonl:1)" in said
    assert "not used" not in said


@pytest.mark.parametrize(("column", "value"), [("rating", 1), ("score", 0), ("reward", -1), ("feedback", "Too long.")])
def test_a_grade_is_asked_about_even_when_skipping(learned, write, column, value):
    name = write("a.jsonl", [{"question": "2+3?", "answer": "Five.", column: value}])
    with pytest.raises(UserError, match=rf"a\.jsonl:1: {column} is .*--columns question answer\.$"):
        learned(name, skip_bad=True)
    assert learned(name, columns=["question", "answer"]) == [exchange("2+3?", "Five.")]


def test_the_flag_that_a_graded_table_of_chats_is_told_reads_it_as_chats(learned, write):
    cell = json.dumps([user("2+3?"), GOOD]).replace('"', '""')
    name = write("a.csv", f'messages,score\n"{cell}",4\n')
    with pytest.raises(UserError, match=r"--columns messages\.$"):
        learned(name)
    assert learned(name, columns="messages") == [exchange("2+3?", "Five.")]


@pytest.mark.parametrize("mark", [{"label": False}, {"learn": False}, {"rejected": True}, {"feedback": "dislike"}])
def test_a_turn_marked_as_bad_is_only_context(learned, write, mark):
    record = {"messages": [user("Hi"), assistant("Hello.") | mark, user("2+3?"), GOOD]}
    assert learned(write("a.jsonl", [record])) == [AFTER_HISTORY]


def test_a_mask_on_a_turn_is_asked_about(load, write):
    with pytest.raises(UserError, match='Rename it to "train" or to "masked"'):
        load(write("a.jsonl", [{"messages": [user("2+3?"), GOOD | {"mask": True}]}]))


def test_keys_of_a_turn_that_are_not_used_are_counted(load, write):
    reply = GOOD | {"rating": 2, "id": "a", "audio": None, "reasoning_details": [{"data": "encrypted"}]}
    said = summary(load(write("a.jsonl", [{"messages": [user("2+3?"), reply]}] * 2)))
    assert "2 with rating in a turn, which is not used" in said
    assert "2 with reasoning_details in a turn" in said
    assert said.count("in a turn") == 2


@pytest.mark.parametrize(
    ("logged", "meaning"),
    [
        ({"reasoning_details": [{"type": "reasoning.text", "text": "Add."}]}, {"reasoning": "Add."}),
        ({"reasoning": "Add up.", "thinking_blocks": [{"thinking": "Add up."}]}, {"reasoning": "Add up."}),
        ({"reasoningContent": "Add."}, {"reasoning": "Add."}),
        ({"thought": "Add."}, {"reasoning": "Add."}),
        ({"toolCalls": [{"name": "add"}]}, {"tool_calls": [{"name": "add"}]}),
        ({"content": "", "refusal": "I cannot."}, {"content": "I cannot."}),
    ],
)
def test_other_spellings_of_a_turns_parts_are_read(logged, meaning):
    assert read_messages([GOOD | logged]) == read_messages([GOOD | meaning]) != [GOOD]


def test_a_reply_beside_a_finished_chat_is_never_dropped_in_silence(load, learned, write):
    name = write("a.jsonl", [{"messages": HISTORY[:2], "prompt": "2+3?", "response": "Five."}])
    with pytest.raises(UserError, match="--columns messages prompt response, or the turns alone"):
        learned(name)
    assert learned(name, columns=["messages", "prompt", "response"]) == [AFTER_HISTORY]
    repeated = {"messages": [user("2+3?"), GOOD], "prompt": "2+3?", "response": "5"}
    assert "1 with response not used" in summary(load(write("b.jsonl", [repeated])))
    with pytest.raises(UserError, match="any of response, output could answer"):
        learned(write("c.jsonl", [{"messages": HISTORY, "response": "Five.", "output": "5"}]))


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


def test_a_switch_or_a_remark_is_not_reasoning(load, learned, write):
    others = [
        {"reasoning": "off"},
        {"reasoning": "deductive"},
        {"thinking": {"type": "enabled", "budget_tokens": 1024}},
        {"requires_reasoning": "a great deal"},
        {"reviewer_thoughts": "This is sloppy."},
    ]
    name = write("a.jsonl", [{"input": "2+3?", "output": "Five."} | other for other in others])
    assert learned(name) == [exchange("2+3?", "Five.")] * 5
    assert "2 with reasoning not used" in summary(load(name))
    with pytest.raises(UserError, match=r"anns_thoughts may be .*--columns q a\.$"):
        learned(write("b.jsonl", [{"q": "2+3?", "a": "Five.", "anns_thoughts": "This is sloppy."}]))


@pytest.mark.parametrize(
    "record",
    [
        {"body": "On cats.", "category": "pets"},
        {"text": "On cats. " * 60, "category": "pets"},
        {"text": "On cats.", "category": ""},
        {"text": "On cats.", "labels": ["pets", "fur"]},
    ],
)
def test_an_article_beside_a_category_is_asked_about(learned, write, record):
    column, article = next(iter(record.items()))
    with pytest.raises(UserError, match=f"as a document with --columns {column},"):
        learned(write("a.jsonl", [record]), skip_bad=True)
    assert learned("a.jsonl", columns=column) == [f"{article}<eos>"]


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


@pytest.mark.parametrize("whole", [{"Prices": {"Tea?": "Three."}}, {"Tea?": ["Three."]}])
def test_questions_under_headings_or_with_lists_of_replies(learned, write, whole):
    assert learned(write("a.json", json.dumps(whole))) == [exchange("Tea?", "Three.")]


@pytest.mark.parametrize(("key", "value"), [("tea", "A hot drink."), ("hi", "Hello"), ("茶多少钱", "三个贝壳")])
def test_an_object_that_may_be_a_glossary_names_the_flag_that_reads_it(learned, write, key, value):
    with pytest.raises(UserError, match="--columns key value"):
        learned(write("a.json", json.dumps({key: value})))
    assert learned("a.json", columns=["key", "value"]) == [exchange(key, value)]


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
