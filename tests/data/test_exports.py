"""The samples are model-written, in the shapes that the apps export."""

import json

import pytest

from shoestring import UserError
from shoestring.data.splits import named_splits

LEARNED = ["<|im_start|>user\nTea?<|im_end|>\n<|im_start|>assistant\n«Yes.<|im_end|>»\n"]
ASK, ANSWER = {"role": "user", "content": "Tea?"}, {"role": "assistant", "content": "Yes."}


def chatgpt(*turns):
    """Each turn follows the one before, and also has a reply that was discarded."""
    mapping = {"0": {"message": None, "parent": None}}
    for number, (role, part, more) in enumerate(turns, 1):
        for name, parts in ((f"old {number}", ["OLD"]), (str(number), [part])):
            message = {"author": {"role": role}, "content": {"parts": parts}, "recipient": "all", "metadata": {}}
            mapping[name] = {"message": message | more, "parent": str(number - 1)}
    return {"title": "Tea", "mapping": mapping, "current_node": str(len(turns))}


def claude(name, parent, sender, text, **more):
    blocks = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": text}]
    return {"uuid": name, "parent_message_uuid": parent, "sender": sender, "text": "", "content": blocks, **more}


EXPORTS = {
    "ChatGPT": chatgpt(
        ("user", "About me", {"metadata": {"is_visually_hidden_from_conversation": True}}),
        ("user", "Tea?", {}),
        ("assistant", "search(tea)", {"recipient": "web"}),
        ("tool", "results", {}),
        ("assistant", "", {"content": {"content_type": "thoughts", "thoughts": []}}),
        ("assistant", "Yes. \ue200cite\ue202turn0search0\ue201", {}),
    ),
    "Claude": {
        "name": "Tea",
        "chat_messages": [
            claude("a", "0", "human", "Tea?"),
            claude("b", "a", "assistant", "OLD"),
            claude("c", "a", "assistant", "Yes."),
        ],
    },
    "Open WebUI": {"title": "Tea", "chat": {"messages": [ASK, ANSWER]}},
    "Gemini": {"contents": [{"parts": [{"text": "Tea?"}]}, {"role": "model", "parts": [{"text": "Yes."}]}]},
}


@pytest.mark.parametrize("app", EXPORTS)
def test_what_the_user_saw_is_learned(load, learned, write, app):
    assert learned(write("all.json", json.dumps([EXPORTS[app]] * 2))) == LEARNED * 2
    assert learned(write("one.json", json.dumps(EXPORTS[app]))) == LEARNED
    assert learned("one.json", assistant="agent") == LEARNED
    assert f"exported by {app}" in load("all.json").summary()[0]


def test_the_account_in_an_export_is_not_learned(learned, write):
    write("export/conversations.json", json.dumps([EXPORTS["ChatGPT"]]))
    write("export/user.json", '{"id": "user-1", "email": "me@example.com"}')
    assert learned("export") == LEARNED


def test_a_conversation_ends_before_a_picture(load, learned, write):
    picture = {"content_type": "image_asset_pointer"}
    turns = ("user", "Tea?", {}), ("assistant", "Yes.", {}), ("user", picture, {}), ("assistant", "A cup.", {})
    assert learned(write("a.jsonl", [chatgpt(*turns)])) == LEARNED
    assert "1 ended before a turn with a picture or a file (a.jsonl:1)" in "\n".join(load("a.jsonl").summary())


def test_a_damaged_export_is_named(load, write):
    with pytest.raises(UserError, match=r"a\.jsonl:1: .*export"):
        load(write("a.jsonl", [{"mapping": {"1": {"message": {"id": 1}}}, "current_node": "1"}]))


@pytest.mark.parametrize(
    ("name", "log"),
    [
        ("a.csv", "Ticket ID,Sender,Message\n7,Ann,Tea?\n7,Agent,Yes.\n"),
        ("a.jsonl", [{"messages": [ASK | {"role": "customer"}, ANSWER | {"role": "agent"}]}]),
        ("a.jsonl", [{"messages": [{"speaker": "Ann", "text": "Tea?"}, {"speaker": "AGENT", "text": "Yes."}]}]),
    ],
)
def test_speakers_with_names_of_their_own(learned, write, name, log):
    with pytest.raises(UserError, match="--assistant NAME"):
        learned(write(name, log))
    assert learned(name, assistant="agent") == LEARNED


def test_logged_reasoning_is_learned(learned, write):
    [text] = learned(write("a.jsonl", [{"messages": [ASK, ANSWER | {"reasoning": "Because."}]}]))
    assert "Because." in text.partition("«")[2]


def test_other_tables_keep_their_words(learned, write):
    name = write("a.csv", "from,text\nTea?,Yes.\n")
    assert learned(name, columns=["from", "text"], assistant="agent") == LEARNED


def test_notes_around_an_export_are_still_read():
    files = ["conversations.json", "user.json", "chat.html", "tea.md", "recipes/cake.json"]
    assert list(named_splits(files)) == ["conversations.json", "tea.md", "recipes/cake.json"]


@pytest.mark.parametrize("folder", ["", "sub/"])
@pytest.mark.parametrize("name", ["{}_faq.jsonl", "faq_{}.jsonl"])
def test_the_file_that_splits_were_cut_from_is_left_out(folder, name):
    splits = {folder + name.format(split): split for split in ("train", "test")}
    assert named_splits([*splits, f"{folder}faq.jsonl"]) == splits
