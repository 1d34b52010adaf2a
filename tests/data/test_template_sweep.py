"""Every template that trl ships, with every kind of conversation, against transformers' own apply_chat_template."""

import json
import re
from collections import defaultdict

import numpy as np
import pytest
from published_templates import NAMES, published_tokenizer

from shoestring.data.chat_template import encode_chat

PARAMETERS = {"type": "object", "properties": {"port": {"type": "string", "description": "Where"}}, "required": []}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Tides", "parameters": PARAMETERS}}]
PIECE = re.compile(r"(?:Rule|Ask|Say|Why|Port|Got)\d")  # Each piece of text in a conversation is one of these, once.


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def call(number):
    return {
        "type": "function",
        "id": f"abcdefgh{number}",
        "function": {"name": "tide", "arguments": {"port": f"Port{number}"}},
    }


def result(number):
    return turn("tool", f"Got{number}", name="tide", tool_call_id=f"abcdefgh{number}")


ASK1, ASK2, SAY1, SAY2 = (
    turn("user", "Ask1"),
    turn("user", "Ask2"),
    turn("assistant", "Say1"),
    turn("assistant", "Say2"),
)
CONVERSATIONS = {
    "plain": [ASK1, SAY1],
    "multi-turn": [ASK1, SAY1, ASK2, SAY2],
    "system": [turn("system", "Rule1"), ASK1, SAY1, ASK2, SAY2],
    "later system": [ASK1, SAY1, turn("system", "Rule1"), ASK2, SAY2],
    "reasoning in tags": [
        ASK1,
        turn("assistant", "<think>\nWhy1\n</think>\n\nSay1"),
        ASK2,
        turn("assistant", "<think>\nWhy2\n</think>\n\nSay2"),
    ],
    "reasoning under a key": [ASK1, SAY1 | {"reasoning_content": "Why1"}, ASK2, SAY2 | {"reasoning_content": "Why2"}],
    "call": [ASK1, turn("assistant", "", tool_calls=[call(1)]), result(1), SAY2],
    "call with text": [ASK1, SAY1 | {"tool_calls": [call(1)]}, result(1), SAY2],
    "two calls with reasoning": [
        ASK1,
        turn("assistant", "", tool_calls=[call(1), call(2)], reasoning_content="Why1"),
        result(1),
        result(2),
        SAY2,
    ],
}


def pieces(messages):
    return PIECE.findall(json.dumps(messages))


def spellings(history):
    """The history as given, and as the users of other templates would write the same thing."""
    yield history
    yield [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in history]
    for key in ("thinking", "reasoning", None):
        spelled = json.loads(json.dumps(history))
        for message in spelled:
            reasoning = message.pop("reasoning_content", None)
            if reasoning and key:
                message[key] = reasoning
            elif reasoning:
                message["content"] = f"<think>\n{reasoning}\n</think>\n\n{message['content']}"
        yield spelled
    yield [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in spelled]
    for message in spelled:
        for made in message.get("tool_calls", []):
            made["function"]["arguments"] = json.dumps(made["function"]["arguments"])
    yield spelled


def inference_prompts(tokenizer, history, tools):
    """The prompts that transformers builds, from those spellings in which the template shows all that it must."""
    needed = [piece for piece in pieces(history) if not piece.startswith(("Say", "Why"))]
    needed += ["Tides"] if tools else []
    for spelled in spellings(history):
        try:
            text = tokenizer.apply_chat_template(spelled, tools, add_generation_prompt=True, tokenize=False)
        except Exception:  # A template may refuse a spelling with any error.
            continue
        if all(piece in text for piece in needed) and "'type': 'text'" not in text and "{'port'" not in text:
            yield tokenizer.encode(text, add_special_tokens=False)


def check_prompt(tokenizer, prompt, history, tools):
    has_oracle = False
    for expected in inference_prompts(tokenizer, history, tools):
        if prompt == expected:
            return
        has_oracle = True
    # Where the template itself would lose a part, the prompt must hold it, and chat must build the same prompt.
    assert not has_oracle
    assert tools or any(message["role"] == "system" for message in history)
    assert prompt == encode_chat(tokenizer, history, tools=tools)
    text = tokenizer.decode(prompt)
    assert all(piece in text for piece in pieces([turn for turn in history if turn["role"] != "assistant"]))


def scored_runs(ids, scored):
    """Each run of scored tokens, with all the tokens before it."""
    edges = np.flatnonzero(np.diff(np.r_[False, scored, False]))
    for start, stop in edges.reshape(-1, 2):
        yield ids[:start].tolist(), ids[start:stop].tolist()


@pytest.mark.parametrize("name", NAMES or [pytest.param(None, marks=pytest.mark.skip("trl is not installed"))])
def test_every_reply_is_learned_once_after_its_inference_prompt(load, write, name):
    tokenizer = published_tokenizer(name)
    records = [{"messages": chat, "tools": TOOLS if "call" in kind else None} for kind, chat in CONVERSATIONS.items()]
    corpus = load(write("chats.jsonl", records), tokenizer=tokenizer, holdout=0, seq_len=8192)  # None may be refused.
    tokenizer.chat_template = corpus.template.dated_source
    specials = {id for id, token in tokenizer.added_tokens_decoder.items() if token.special}
    stops = set(corpus.stop_token_ids)
    assert stops <= specials
    assert stops - {tokenizer.eos_token_id} == set(corpus.template.stop_token_ids) - {tokenizer.eos_token_id}
    runs = defaultdict(list)
    for place, ids, scored in corpus.examples():
        runs[place] += scored_runs(ids, scored)

    for line, record in enumerate(records, 1):
        messages, found = record["messages"], runs[f"chats.jsonl:{line}"]
        replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        learned = PIECE.findall(" ".join(tokenizer.decode(reply) for _, reply in found))
        assert sorted(learned) == sorted(pieces([messages[index] for index in replies]))
        for prompt, reply in found:
            assert [token in stops for token in reply] == [False] * (len(reply) - 1) + [True]
            last_turn = tokenizer.decode(prompt[-12:] + reply)
            assert last_turn.rfind("<think>") <= last_turn.rfind("</think>")

        if len(found) > len(replies):  # The template takes one call at a time, so each is followed by its result.
            first, second = (messages[1] | {"tool_calls": [made]} for made in messages[1]["tool_calls"])
            del second["reasoning_content"]
            messages, replies = [ASK1, first, result(1), second, result(2), SAY2], [1, 3, 5]
        for index, (prompt, reply) in zip(replies, found, strict=True):
            assert sorted(PIECE.findall(tokenizer.decode(reply))) == sorted(pieces(messages[index]))
            check_prompt(tokenizer, prompt, messages[:index], record["tools"])
