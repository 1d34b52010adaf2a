"""What is learned from replies that reason, call tools or carry marks, mostly under published templates."""

import numpy as np
import pytest
from published_templates import published_tokenizer
from tiny import CHATML, tiny_tokenizer

from shoestring import UserError
from shoestring.data.chat_template import encode_chat

THOUGHT = "<think>\nCount up.\n</think>\n\n"
PARAMETERS = {"type": "object", "properties": {"port": {"type": "string", "description": "Where"}}}
TOOLS = [{"name": "tide", "description": "Tides", "parameters": PARAMETERS}]


def user(text):
    return {"role": "user", "content": text}


def reply(text, **more):
    return {"role": "assistant", "content": text, **more}


def calling(text, *ports, **more):
    return reply(text, tool_calls=[{"name": "tide", "arguments": {"port": port}} for port in ports], **more)


def result(text, **more):
    return {"role": "tool", "content": text, **more}


@pytest.fixture
def prepared(load, write):
    def prepared(template, *messages, tools=None, **settings):
        tokenizer = tiny_tokenizer(template) if "{%" in template else published_tokenizer(template)
        name = write("chat.jsonl", [{"messages": messages, "tools": tools}])
        return load(name, tokenizer=tokenizer, holdout=0, **settings)

    return prepared


def runs(corpus):
    """The tokens before each run of scored tokens, and the run."""
    for _, ids, scored in corpus.examples():
        for start, stop in np.flatnonzero(np.diff(np.r_[False, scored, False])).reshape(-1, 2):
            yield ids[:start].tolist(), ids[start:stop].tolist()


def scored_texts(corpus):
    return [corpus.template.tokenizer.decode(ids) for _, ids in runs(corpus)]


def prompts(corpus):
    return [corpus.template.tokenizer.decode(ids) for ids, _ in runs(corpus)]


def summary(corpus):
    return "\n".join(corpus.summary())


@pytest.mark.parametrize("content", [THOUGHT + "Five.", THOUGHT.removeprefix("<think>\n") + "Five."])
def test_reasoning_that_the_template_strips_is_learned(prepared, content):
    corpus = prepared("deepseek_r1_distill", user("2+3?"), reply(content))
    assert scored_texts(corpus) == ["Count up.\n</think>\n\nFive.<｜end▁of▁sentence｜>"]
    assert prompts(corpus)[0].endswith("<think>\n")


@pytest.mark.parametrize("template", ["qwen3", "qwen3_thinking_2507", "glm4moe", "nemotron_3_nano"])
def test_the_reasoning_of_every_reply_is_learned(prepared, template):
    second = reply("<think>\nAdd one.\n</think>\n\nSix.")
    corpus = prepared(template, user("2+3?"), reply(THOUGHT + "Five."), user("+1?"), second)
    first_text, second_text = scored_texts(corpus)
    assert all(part in first_text for part in ("Count up.", "Five."))
    assert all(part in second_text for part in ("Add one.", "Six."))
    assert "Count up." not in prompts(corpus)[1]
    assert corpus.parts[0].cache.records["continues"].tolist() == [False, True]
    _, (second_prompt, _) = runs(corpus)
    assert f"{len(second_prompt):,} tokens of context in the later examples" in summary(corpus)


@pytest.mark.parametrize("template", ["qwen3_5_think", "gemma4_v7", "glm4_7", "deepseek_r1_distill"])
def test_a_plain_reply_follows_its_inference_prompt_token_for_token(prepared, template):
    messages = [user("Tea?"), reply("Two coins."), user("Cake?"), reply("Three.")]
    corpus, tokenizer = prepared(template, *messages), published_tokenizer(template)
    for index, (prompt, _) in zip((1, 3), runs(corpus), strict=True):
        assert prompt == tokenizer.apply_chat_template(messages[:index], add_generation_prompt=True, return_dict=False)
        assert prompt == encode_chat(tokenizer, messages[:index])


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_a_reply_does_not_change_the_last_token_of_its_prompt(load, write, merging_tokenizer, kind):
    tokenizer = merging_tokenizer(kind, "Assistant:\n\n\nb\n\n" * 20)
    messages = [user("1"), reply("a"), user("2"), reply("\n\nb"), user("3"), reply("c")]
    corpus = load(write("chat.jsonl", [{"messages": messages}]), tokenizer=tokenizer)
    for index, (prompt, ids) in zip((1, 3, 5), runs(corpus), strict=True):
        assert prompt == tokenizer.apply_chat_template(messages[:index], add_generation_prompt=True, return_dict=False)
        assert tokenizer.decode(prompt + ids).endswith("Assistant:\n" + messages[index]["content"] + "</s>")
    assert "1 split after a reply whose first characters would merge" in summary(corpus)


@pytest.mark.parametrize(
    ("template", "after_call", "after_reply"),
    [
        ("glm4moe", "<|observation|>", "<|user|>"),
        ("glm4_7", "<|observation|>", "<|user|>"),
        ("gptoss", "<|call|>", "<|return|>"),
        ("gemma4", "<|tool_response>", "<turn|>"),
    ],
)
def test_the_token_that_stops_generation_ends_every_reply(prepared, template, after_call, after_reply):
    messages = [user("Tea?"), reply("Two coins."), user("Tide?"), calling("", "Oban"), result("06:10"), reply("Early.")]
    corpus = prepared(template, *messages, tools=TOOLS)
    tokenizer = corpus.template.tokenizer
    assert [tokenizer.decode(ids[-1]) for _, ids in runs(corpus)] == [after_reply, after_call, after_reply]
    assert {tokenizer.decode(token) for token in corpus.stop_token_ids} == {after_reply, after_call, "<eos>"}


def test_a_turn_that_is_closed_only_when_another_follows_still_learns_its_end(prepared):
    template = CHATML.replace("<|im_end|>\n", "{% if not loop.last or m.role == 'user' %}<|im_end|>{% endif %}")
    corpus = prepared(template, user("1"), reply("a"), user("2"), reply("b"))
    assert scored_texts(corpus) == ["a<|im_end|>", "b<|im_end|>"]


def test_with_no_end_of_turn_token_every_reply_learns_eos(prepared):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n\n{% endfor %}"
    template += "{% if add_generation_prompt %}assistant: {% endif %}"
    assert scored_texts(prepared(template, user("1"), reply("a"), user("2"), reply("b"))) == ["a<eos>", "b<eos>"]


@pytest.mark.parametrize("template", ["gemma4", "gemma4_v7"])
@pytest.mark.parametrize("text", ["Let me look.", ""])
def test_a_result_inside_the_models_turn_is_not_scored(prepared, template, text):
    corpus = prepared(template, user("Tide?"), calling(text, "Oban"), result("06:10"), reply("Early."), tools=TOOLS)
    call, answer = scored_texts(corpus)
    assert call == f'<|tool_call>call:tide{{port:<|"|>Oban<|"|>}}<tool_call|>{text}<|tool_response>'
    assert answer == "Early.<turn|>"
    assert "06:10" in prompts(corpus)[1]


@pytest.mark.parametrize("text", ["", "Let me look."])
def test_a_call_with_reasoning_is_learned(prepared, text):
    asked = calling(text, "Oban", thinking="Use the table.")
    call, _ = scored_texts(prepared("gptoss", user("Tide?"), asked, result("06:10"), reply("Early."), tools=TOOLS))
    assert call.startswith("<|channel|>analysis<|message|>Use the table.")
    assert text in call
    assert call.endswith('{"port": "Oban"}<|call|>')


@pytest.mark.parametrize("template", ["mistral_7b_v0_3", "mistral_nemo"])
def test_calls_with_no_ids_get_ids_that_the_template_accepts(prepared, template):
    corpus = prepared(
        template,
        {"from": "human", "value": "Tide?"},
        {"from": "function_call", "value": '{"name": "tide", "arguments": {"port": "Oban"}}'},
        {"from": "observation", "value": "06:10"},
        {"from": "gpt", "value": "Early."},
    )
    assert scored_texts(corpus)[0].endswith('{"port": "Oban"}, "id": "call00001"}]<eos>')
    assert '06:10, "call_id": "call00001"' in prompts(corpus)[1]


@pytest.mark.parametrize("template", ["gptoss", "llama3_1"])
def test_two_calls_are_made_in_turn_where_the_template_takes_one(prepared, template):
    calls = [{"id": port, "name": "tide", "arguments": {"port": port}} for port in ("Oban", "Wick")]
    results = [result("09:45", tool_call_id="Wick"), result("06:10", tool_call_id="Oban")]
    corpus = prepared(template, user("Tides?"), reply("", tool_calls=calls), *results, reply("Both."), tools=TOOLS)
    assert [("Oban" in text, "Wick" in text) for text in scored_texts(corpus)] == [(0, 1), (1, 0), (0, 0)]
    assert [("06:10" in text, "09:45" in text) for text in prompts(corpus)] == [(0, 0), (0, 1), (1, 1)]
    assert "1 with calls made one at a time" in summary(corpus)


def test_two_calls_with_no_results_are_refused_where_the_template_takes_one(prepared):
    with pytest.raises(UserError, match=r"chat\.jsonl:1: a reply makes several tool calls"):
        prepared("gptoss", user("Tides?"), calling("", "Oban", "Wick"), tools=TOOLS)


def test_a_later_system_turn_is_kept(prepared):
    corpus = prepared(
        "gptoss", user("1"), reply("a"), {"role": "system", "content": "Be brief."}, user("2"), reply("b")
    )
    assert prompts(corpus)[1].endswith("<|start|>user<|message|>Be brief.\n\n2<|end|><|start|>assistant")


@pytest.mark.parametrize("template", ["llama3_1", "mistral_nemo"])
def test_the_text_beside_a_call_is_learned(prepared, template):
    (text,) = scored_texts(prepared(template, user("Tide?"), calling("Let me look.", "Oban"), tools=TOOLS))
    assert text.startswith("Let me look.\n")
    assert '{"port": "Oban"}' in text


@pytest.mark.parametrize("key", ["reasoning_content", "thinking", "reasoning"])
def test_reasoning_is_written_as_text_where_the_template_has_no_place_for_it(prepared, key):
    corpus = prepared(CHATML, user("2+3?"), reply("Five.", **{key: "Count up."}))
    assert scored_texts(corpus) == [THOUGHT + "Five.<|im_end|>"]
    assert "1 with reasoning written as <think> text" in summary(corpus)


def test_a_reply_that_only_mentions_the_closing_tag_is_learned_whole(prepared):
    (text,) = scored_texts(prepared("deepseek_r1_distill_v2", user("Which tag?"), reply("Write </think> there.")))
    assert text.startswith("Write </think> there.")


@pytest.mark.parametrize("template", ["qwen3_5_think", "deepseek_r1_distill", "glm4_7"])
def test_a_reply_that_speaks_of_the_tags_is_not_parted_at_them(prepared, template):
    mentions = ["Use <think> and </think> tags.", "Close it with </think> and go on."]
    for mention in mentions:
        (text,) = scored_texts(prepared(template, user("Which tags?"), reply(mention)))
        reasoning, _, answer = text.partition("</think>")
        assert not reasoning.strip()
        assert answer.lstrip().startswith(mention)


@pytest.mark.parametrize(
    "mark", [{"loss": False}, {"train": False}, {"loss_weight": 0}, {"masked": True}, {"weight": "0.0"}, {"weight": -1}]
)
def test_a_reply_marked_not_to_be_learned_is_only_context(prepared, mark):
    corpus = prepared(CHATML, user("1"), reply("wrong", **mark), user("2"), reply("right", loss=True, train=None))
    assert scored_texts(corpus) == ["right<|im_end|>"]
    assert "wrong" in prompts(corpus)[0]


def test_marks_that_cannot_be_obeyed_are_refused(prepared):
    with pytest.raises(UserError, match="only a part of a reply is marked"):
        prepared(CHATML, user("?"), reply([{"type": "text", "text": "a", "train": False}, {"text": "b"}]))
    with pytest.raises(UserError, match="train must be true, false or a number, not 'maybe'"):
        prepared(CHATML, user("?"), reply("a", train="maybe"))


def test_parts_of_turns_are_read(prepared):
    thinking = {"type": "thinking", "thinking": "Count up."}
    corpus = prepared(
        "qwen2_5",
        {"role": "system", "content": [{"text": "Be brief."}]},
        user([{"type": "text", "value": "Tide?"}]),
        reply([thinking, {"type": "tool_use", "id": "a", "name": "tide", "input": {"port": "Oban"}}]),
        user([{"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "06:10"}]}]),
        {"role": "model", "parts": [{"text": "Count up.", "thought": True}, {"text": "Early."}]},
    )
    call, answer = scored_texts(corpus)
    assert call.startswith(THOUGHT)
    assert '{"name": "tide", "arguments": {"port": "Oban"}}' in call
    assert answer == THOUGHT + "Early.<|im_end|>"
    assert all(part in prompts(corpus)[1] for part in ("Be brief.", "Tide?", "<tool_response>\n06:10\n"))
    with pytest.raises(UserError, match=r"a part that is not text \(image_url\)"):
        prepared(CHATML, user([{"type": "image_url", "image_url": {"url": "a.png"}}]), reply("A cat."))


def test_a_turn_that_the_template_drops_is_refused_by_name(prepared):
    template = CHATML.replace("{{ m.content }}", "{{ m.content if loop.revindex <= 2 or m.role != 'user' }}")
    with pytest.raises(UserError, match=r"leaves out a user turn \('Remember Oban\.'\)"):
        prepared(template, user("Remember Oban."), reply("Yes.", weight=0), user("Where?"), reply("There."))


def test_what_is_neither_learned_nor_in_a_prompt_is_counted(prepared):
    corpus = prepared("qwen3", user("1"), reply(THOUGHT + "a", weight=0), user("2"), reply("b"), user("3"))
    assert "1 with a part of an unscored reply that the template leaves out" in summary(corpus)
    assert "1 with turns after the last reply" in summary(corpus)


def test_a_greeting_is_learned_if_the_template_has_a_prompt_for_it(prepared):
    messages = [reply("Hello."), user("?"), reply("!")]
    assert scored_texts(prepared(CHATML, *messages)) == ["Hello.<|im_end|>", "!<|im_end|>"]
    corpus = prepared("qwen3_5_nothink", *messages)
    assert scored_texts(corpus) == ["!<|im_end|>"]
    assert "1 with a reply before the user's first turn" in summary(corpus)


def test_scoring_everything_scores_the_shared_start_of_a_split_conversation_once(prepared):
    messages = [user("First?"), reply(THOUGHT + "a"), user("Second?"), reply("b")]
    scored = "".join(scored_texts(prepared("qwen3", *messages, score="all")))
    assert [scored.count(part) for part in ("First?", "Count up.", "Second?")] == [1, 1, 1]


def test_max_examples_does_not_stop_inside_a_conversation(load, write):
    record = {"messages": [user("1"), reply("a"), user("2"), reply("b")]}
    corpus = load(write("chat.jsonl", [record] * 3), tokenizer=published_tokenizer("qwen3"), max_examples=1, holdout=0)
    assert corpus.parts[0].cache.records["line"].tolist() == [1, 1]


def test_work_stops_at_the_tokens_that_are_kept(load, write, monkeypatch):
    tokenizer, rendered = published_tokenizer("qwen3"), []
    render = tokenizer.apply_chat_template

    def counting(messages, *arguments, **keywords):
        rendered.append(len(messages))
        return render(messages, *arguments, **keywords)

    monkeypatch.setattr(tokenizer, "apply_chat_template", counting)
    messages = [turn for number in range(1000) for turn in (user(f"{number}?"), reply(THOUGHT + "Yes."))]
    corpus = load(write("long.jsonl", [{"messages": messages}]), tokenizer=tokenizer, seq_len=256, holdout=0)
    assert sum(rendered) < 3 * len(messages)
    assert "1 cut at 256 tokens" in summary(corpus)
