import gc
import io
import re
import sys
import weakref
from dataclasses import replace
from unittest import mock

import pytest
import torch
from tiny import CHATML, save_tiny_model, tiny_tokenizer
from tokenizers import Tokenizer, decoders, models, processors
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaForCausalLM, PreTrainedTokenizerFast

import shoestring
from shoestring import UserError, cli, generation
from shoestring.generation import IncrementalDetokenizer

GREEDY = {"temperature": 0, "echo": False}


@pytest.fixture
def prompts(monkeypatch):
    """The tokens that reach the model, one list for each reply."""
    seen, generate = [], LlamaForCausalLM.generate

    def spy(model, ids, **options):
        seen.append(ids[0].tolist())
        return generate(model, ids, **options)

    monkeypatch.setattr(LlamaForCausalLM, "generate", spy)
    return seen


def run_command(*arguments):
    with pytest.raises(SystemExit) as leaving:
        cli.main(list(map(str, arguments)))
    return leaving.value.code


def test_chat_gives_the_taught_reply_and_stops(taught, lesson, monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.StringIO("Tea?\r\n\n/clear\nTea?\n/exit\nnever read\n"))
    assert run_command("chat", taught) == 0
    assert capsys.readouterr() == (f"{lesson[1]['content']}\n" * 2, "")


def test_text_is_continued_up_to_the_eos_that_also_pads(llama, overfit, tmp_path):
    (tmp_path / "texts.jsonl").write_text('{"text": "red fox"}\n{"text": "a much longer row"}')
    run = overfit(llama, tmp_path / "texts.jsonl", tmp_path / "run", pack=False, batch_tokens=4096, steps=50)
    reply = shoestring.generate(run, "red", **GREEDY)  # as text, although the tokenizer has a template
    assert (reply, reply.limit) == (" fox", None)
    with pytest.raises(UserError, match="--prompt-format chat"):
        shoestring.generate(run, "red", system="Be brief.")


def test_a_chat_model_tuned_on_notes_alone_still_chats(taught, lesson, overfit, tmp_path, capsys):
    (tmp_path / "notes.txt").write_text("Tea is sold at the harbour.")
    run = overfit(taught, tmp_path / "notes.txt", tmp_path / "run", steps=2, lr=1e-5)
    for model in (run, shoestring.export(run, tmp_path / "exported").folder):
        assert shoestring.chat(model, ["Tea?"], max_tokens=30, **GREEDY) == [lesson[1]["content"]]
    assert "continues text" not in capsys.readouterr().err


def test_a_prompt_has_one_bos_and_the_whole_conversation(tmp_path, prompts):
    model = save_tiny_model(tmp_path)
    tokenizer = tiny_tokenizer("{{ bos_token }}" + CHATML)
    tokenizer.bos_token = "<eos>"
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<eos> $A", None, [("<eos>", 0)])
    tokenizer.save_pretrained(model)
    first, _ = shoestring.chat(model, ["one", "two"], system="Be brief.", max_tokens=3, **GREEDY)
    shoestring.generate(model, "one", prompt_format="text", max_tokens=1, **GREEDY)
    turns = [("system", "Be brief."), ("user", "one"), ("assistant", first), ("user", "two")]
    messages = [{"role": role, "content": content} for role, content in turns]
    assert prompts[1] == tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert prompts[2] == tokenizer("one")["input_ids"]
    assert [ids.count(0) for ids in prompts] == [1, 1, 1]


@pytest.mark.parametrize("family", ["gpt2", "gptj", "bloom", "gemma2", "mixtral"])
def test_greedy_text_is_that_of_transformers(family, tmp_path):
    folder = save_tiny_model(tmp_path, family, initializer_range=0.3)
    ids = (tokenizer := tiny_tokenizer())("Once upon", return_tensors="pt")
    written = AutoModelForCausalLM.from_pretrained(folder).generate(**ids, max_new_tokens=16, repetition_penalty=1.5)
    reply = shoestring.generate(
        folder, "Once upon", prompt_format="text", max_tokens=16, repetition_penalty=1.5, **GREEDY
    )
    assert reply == tokenizer.decode([token for token in written[0, 9:].tolist() if token != 0])


def test_sampling_follows_its_settings(llama):
    def sample(**settings):
        return shoestring.generate(llama, "hi", max_tokens=8, echo=False, **settings)

    assert sample(seed=1) == sample(seed=1) != sample(seed=2)
    assert sample(top_k=1) == sample(top_p=1e-6) == sample(temperature=1e-30) == sample(temperature=0) != sample()


@pytest.mark.parametrize(("words", "allowed"), [(["RED  Fox"], False), (["x", "€"], False), (["ed", "(", ""], True)])
def test_banned_words_are_whole_words_in_any_case(taught, lesson, words, allowed):
    reply = shoestring.generate(taught, "Tea?", ban=words, max_tokens=30, **GREEDY)
    assert (reply == lesson[1]["content"]) == allowed
    assert reply.startswith("2 ")


def test_the_end_of_a_turn_stops_a_model_that_does_not_list_it(taught, lesson, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(taught / "model")
    model.generation_config.eos_token_id = 0
    model.save_pretrained(tmp_path)
    AutoTokenizer.from_pretrained(taught / "model").save_pretrained(tmp_path)
    assert shoestring.generate(tmp_path, "Tea?", **GREEDY) == lesson[1]["content"]


@pytest.mark.parametrize("is_terminal", [False, True])
def test_base_and_tuned_are_shown_together_and_inert(taught, lesson, is_terminal, prompts, monkeypatch, capsys):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
    monkeypatch.setenv("TTY_COMPATIBLE", "0")  # only the last frame, with no escapes of its own
    reply = shoestring.generate(taught, "Tea?", compare=True, max_tokens=120, top_p=1, seed=1)
    shown = capsys.readouterr().out
    assert prompts[0] == prompts[1]
    assert reply == lesson[1]["content"] and reply in shown
    assert bool(re.search("base +┃ tuned", shown)) == is_terminal
    controls = re.compile("[\x00-\x08\x0b-\x1f]")
    assert controls.search(reply.base) and not controls.search(shown)


def test_a_long_conversation_forgets_its_start_and_a_long_prompt_is_refused(llama, prompts, capsys):
    questions = [letter * 60 for letter in "abcd"]
    shoestring.chat(llama, questions, system="Be brief.", max_tokens=4, **GREEDY)
    last = tiny_tokenizer().decode(prompts[-1])
    assert [question in last for question in questions] == [False, False, True, True] and "Be brief." in last
    assert "no longer sees" in capsys.readouterr().err
    with pytest.raises(UserError, match="the model takes 256"):
        shoestring.generate(llama, "a" * 256)
    assert "context" in shoestring.generate(llama, "a" * 254, prompt_format="text", **GREEDY).limit


def test_an_empty_prompt_works_and_a_broken_one_is_refused(llama):
    assert shoestring.generate(llama, "", prompt_format="text", max_tokens=2, **GREEDY)
    with pytest.raises(UserError, match="UTF-8"):
        shoestring.generate(llama, "caf\udce9")
    with pytest.raises(UserError, match="--base"):
        shoestring.generate(llama, "hi", compare=True)


def test_a_model_too_large_for_the_gpu_runs_unrounded_on_the_cpu(taught, lesson, monkeypatch, capsys):
    detect, generate, dtypes = generation.detect, LlamaForCausalLM.generate, []

    def small_gpu(placement):
        found = detect(placement)
        return found if placement.device == "cpu" else replace(found, device="cuda", gpu_budget_bytes=1000)

    def overflowing(model, ids, **options):
        dtypes.append(model.dtype)
        if len(dtypes) == 1:
            generate(model, ids, **options | {"max_new_tokens": 3})
            raise torch.OutOfMemoryError
        generate(model, ids, **options)

    monkeypatch.setattr(generation, "detect", small_gpu)
    monkeypatch.setattr(LlamaForCausalLM, "generate", overflowing)
    assert shoestring.generate(taught, "Tea?", **GREEDY) == lesson[1]["content"]
    assert dtypes == [torch.float32] * 2
    assert "too large for the GPU" in capsys.readouterr().err


def test_models_that_do_not_fit_together_take_turns(taught, lesson, monkeypatch, capsys):
    settings = GREEDY | {"compare": True, "max_tokens": 20, "device": "cpu"}
    together = shoestring.chat(taught, ["Tea?", "More?"], **settings)
    detect, load, loaded = generation.detect, generation.load_for_inference, weakref.WeakSet()

    def alone(*arguments):
        assert not loaded
        loaded.add(model := load(*arguments))
        return model

    monkeypatch.setattr(generation, "load_for_inference", alone)
    room = int(1.5 * (taught / "model" / "model.safetensors").stat().st_size)
    monkeypatch.setattr(generation, "detect", lambda placement: replace(detect(placement), host_budget_bytes=room))
    in_turns = shoestring.chat(taught, ["Tea?", "More?"], **settings)
    assert [(reply, reply.base) for reply in in_turns] == [(reply, reply.base) for reply in together]
    assert "for its turn" in capsys.readouterr().err

    each_alone = [shoestring.generate(taught, prompt, **settings) for prompt in ("Tea?", "More?")]
    counted = mock.Mock(side_effect=alone)
    monkeypatch.setattr(generation, "load_for_inference", counted)
    gc.collect()
    listed = shoestring.generate(taught, ["Tea?", "More?"], **settings)
    assert [(reply, reply.base) for reply in listed] == [(reply, reply.base) for reply in each_alone]
    assert counted.call_count == 2


def test_a_list_of_prompts_loads_once_and_gives_the_reply_of_each_alone(llama, monkeypatch):
    prompts = ["Tea?", "Coffee?", "Tea?"]
    settings = {"max_tokens": 8, "temperature": 1, "seed": 3, "echo": False}
    each_alone = [shoestring.generate(llama, prompt, **settings) for prompt in prompts]
    load = mock.Mock(side_effect=generation.load_for_inference)
    monkeypatch.setattr(generation, "load_for_inference", load)
    assert shoestring.generate(llama, prompts, **settings) == each_alone
    assert shoestring.generate(llama, [], **settings) == []
    with pytest.raises(UserError, match=r"index 1 .* Shorten it"):
        shoestring.generate(llama, ["Tea?", "long " * 2000], **settings)
    with pytest.raises(UserError, match="not a dict"):
        shoestring.generate(llama, {"role": "user", "content": "Tea?"}, **settings)
    assert load.call_count == 1


def test_streamed_text_keeps_spaces_and_split_characters():
    core = Tokenizer(models.BPE({"▁a": 0, "▁": 1, "<0xC3>": 2, "<0xA9>": 3}, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    core.decoder = decoders.Sequence(steps)
    detokenizer = IncrementalDetokenizer(PreTrainedTokenizerFast(tokenizer_object=core), (0,))
    pieces = []
    for token in (0, 1, 2, 3, 2, 3, 1, 1, 0):
        piece, detokenizer = detokenizer.add(token)
        pieces.append(piece)
    assert pieces == [" a", " ", "", "é", "", "é", " ", " ", " a"]

    # A model may write a stray byte, on which the DecodeStream of `tokenizers` raises an error.
    text = ""
    for token in (2, 3, 3, 0, 0):
        piece, detokenizer = detokenizer.add(token)
        text += piece
    assert text.startswith("é\ufffd") and text.endswith(" a a")
