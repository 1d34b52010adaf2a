"""Ways to name and alter a model."""

import json
import shutil

import oracle
import pytest
import torch
from runs import adamw, assert_matches, assert_same, column, examples_by_step, train, weights
from safetensors.torch import load_file
from tiny import TOWERS, VOCABULARY, save_tiny_model, tiny_config, tiny_tokenizer
from transformers import AutoConfig, AutoTokenizer

import shoestring
from shoestring.modeling import probe, save


def test_a_config_alone_trains_from_random_weights(llama, chats, tmp_path):
    tiny_config().save_pretrained(tmp_path / "config")
    with pytest.raises(shoestring.UserError, match="--tokenizer"):
        train(tmp_path / "config", chats, tmp_path / "run")
    with pytest.raises(shoestring.UserError, match="--from-scratch"):
        train(tmp_path / "config", chats, tmp_path / "run", tokenizer=llama)
    runs = [
        train(tmp_path / "config", chats, tmp_path / name, tokenizer=llama, from_scratch=True, steps=30)
        for name in ("run", "again")
    ]
    assert column(runs[0], "loss")[-1] < column(runs[0], "loss")[0] - 1
    assert_same(*runs)


def test_a_separate_config_is_used_and_checked(llama, chats, tmp_path):
    tiny_config(rms_norm_eps=0.1).save_pretrained(tmp_path / "softer")
    run = train(llama, chats, tmp_path / "run", architecture=tmp_path / "softer" / "config.json")
    reference = save_tiny_model(tmp_path / "reference", rms_norm_eps=0.1)
    assert_matches(run, oracle.train(reference, examples_by_step(llama, chats), adamw))
    for depth in (1, 3):
        tiny_config(num_hidden_layers=depth).save_pretrained(tmp_path / str(depth))
        with pytest.raises(shoestring.UserError, match="do not match its config"):
            train(llama, chats, tmp_path / "other", architecture=tmp_path / str(depth))


@pytest.mark.parametrize("family", ["gpt2", "gptj"])
def test_added_tokens_are_learned_and_saved(tmp_path, family):
    model, data = save_tiny_model(tmp_path / "model", family), tmp_path / "texts.jsonl"
    data.write_text(json.dumps({"text": "a<new>b"}))
    run = train(model, data, tmp_path / "run", add_tokens=["<new>", "<other>"], steps=40, lr=1e-2)
    ids = AutoTokenizer.from_pretrained(run / "model")("a<new>b").input_ids
    assert ids[1] == VOCABULARY
    assert oracle.load(run / "model")(torch.tensor([ids])).logits[0, :2].argmax(-1).tolist() == ids[1:]


def test_a_sharded_result_loads_and_trains_again(llama, chats, tmp_path, monkeypatch):
    whole = train(llama, chats, tmp_path / "whole")
    monkeypatch.setattr(save, "SHARD_BYTES", 40_000)
    sharded = train(llama, chats, tmp_path / "sharded")
    assert len(list((sharded / "model").glob("*.safetensors"))) > 2
    assert_same(sharded, whole)
    assert_matches(
        train(sharded, chats, tmp_path / "again"),
        oracle.train(sharded / "model", examples_by_step(llama, chats), adamw),
    )


class RunsCode:
    def __reduce__(self):
        return print, ("code ran",)


def test_bin_weights_load_but_never_run_code(llama, chats, tmp_path, capsys):
    model = shutil.copytree(llama, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(load_file(llama / "model.safetensors"), model / "pytorch_model.bin")
    assert_same(train(model, chats, tmp_path / "bin"), train(llama, chats, tmp_path / "safe"))
    torch.save({"weight": RunsCode()}, model / "pytorch_model.bin")
    with pytest.raises(shoestring.UserError, match="run code"):
        train(model, chats, tmp_path / "run")
    assert "code ran" not in capsys.readouterr().out


def test_a_model_that_sees_later_tokens_is_refused(chats, tmp_path):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}
    AutoConfig.for_model("bert", vocab_size=VOCABULARY, **sizes).save_pretrained(tmp_path / "bert")
    tiny_tokenizer().save_pretrained(tmp_path / "bert")
    with pytest.raises(shoestring.UserError, match="later tokens"):
        train(tmp_path / "bert", chats, tmp_path / "run", from_scratch=True)


def test_a_vision_tower_is_kept_but_not_trained(chats, tmp_path):
    vision = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = AutoConfig.for_model(
        "gemma3",
        text_config=tiny_config("gemma3_text").to_dict(),
        vision_config=vision | {"image_size": 32, "patch_size": 8},
        mm_tokens_per_image=4,
    )
    model = tmp_path / "model"
    oracle.AutoModelForCausalLM.from_config(config).save_pretrained(model)
    tiny_tokenizer().save_pretrained(model)
    run = train(model, chats, tmp_path / "run", offload="host", clip_by="model")
    assert shoestring.plan(model).plan.layerwise
    assert_matches(run, oracle.train(model, examples_by_step(model, chats), adamw, clip_by="model"))
    assert weights(run).keys() == load_file(model / "model.safetensors").keys()


@pytest.mark.parametrize("family", TOWERS)
def test_a_multimodal_checkpoint_trains_its_text_model_and_keeps_its_tower(chats, tmp_path, family):
    model = save_tiny_model(tmp_path / "model", family)
    run = train(model, chats, tmp_path / "run", offload="host", weight_decay=0.1, steps=2)
    steps = examples_by_step(model, chats)[:2]
    assert_matches(run, oracle.train(model, steps, lambda model: adamw(model, weight_decay=0.1)))

    base, result = load_file(model / "model.safetensors"), weights(run)
    assert result.keys() == base.keys()
    tower = [name for name in base if "vision" in name or "visual" in name]
    assert tower and all(torch.equal(result[name], base[name]) for name in tower)


def test_a_head_that_only_the_text_config_unties_stays_untied(chats, tmp_path):
    """Mistral 3 was published by transformers 4, which wrote no such key in the outer config."""
    config, model = tiny_config("mistral3"), tmp_path / "model"
    config.tie_word_embeddings = False
    oracle.AutoModelForImageTextToText.from_config(config).save_pretrained(model)
    tiny_tokenizer().save_pretrained(model)
    published = json.loads((model / "config.json").read_text())
    del published["tie_word_embeddings"]
    (model / "config.json").write_text(json.dumps(published))
    run = train(model, chats, tmp_path / "run")
    assert_matches(run, oracle.train(model, examples_by_step(model, chats), adamw))


def test_a_table_of_fixed_positions_is_placed_with_the_embeddings(tmp_path):
    sizes = {"d_model": 32, "decoder_layers": 2, "encoder_layers": 2, "decoder_attention_heads": 4}
    AutoConfig.for_model("pegasus", **sizes, is_encoder_decoder=False, is_decoder=True).save_pretrained(tmp_path)
    assert shoestring.plan(tmp_path).profile.idle_parameters == 0


def test_evaluating_rwkv_does_not_rescale_the_weights_that_are_saved(chats, tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "rescale_every": 1}
    config, model = AutoConfig.for_model("rwkv", vocab_size=VOCABULARY, **sizes), tmp_path / "model"
    oracle.AutoModelForCausalLM.from_config(config).save_pretrained(model)
    tiny_tokenizer().save_pretrained(model)
    run = train(model, chats, tmp_path / "run", steps=1, lr=1e-6, holdout=0.25)
    torch.testing.assert_close(weights(run), load_file(model / "model.safetensors"), rtol=0, atol=2e-6)
    assert AutoConfig.from_pretrained(run / "model").rescale_every == 1


def test_an_encoder_with_no_tiny_version_is_still_refused(chats, tmp_path, monkeypatch):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}
    AutoConfig.for_model("bert", vocab_size=VOCABULARY, **sizes).save_pretrained(tmp_path / "bert")
    tiny_tokenizer().save_pretrained(tmp_path / "bert")
    monkeypatch.setattr(probe, "_MOST_PARAMETERS", 10)
    with pytest.raises(shoestring.UserError, match="later tokens"):
        train(tmp_path / "bert", chats, tmp_path / "run", from_scratch=True)


def test_a_model_with_no_tiny_version_trains_whole_and_says_why(llama, chats, tmp_path, monkeypatch, capsys):
    def fail(_config):
        raise RuntimeError("7 heads do not divide 32")

    monkeypatch.setattr(probe, "from_config", fail)
    run = train(llama, chats, tmp_path / "run")
    assert "RuntimeError: 7 heads do not divide 32" in capsys.readouterr().err
    assert_matches(run, oracle.train(llama, examples_by_step(llama, chats), adamw))


@pytest.mark.parametrize(("family", "reason"), [("bart", "an encoder-decoder"), ("blip-2", "not run on text alone")])
def test_what_cannot_learn_from_text_is_refused_from_its_config(tmp_path, family, reason):
    parts = ("text_config", "vision_config", "qformer_config")
    shallow = {part: {"num_hidden_layers": 1} for part in parts} if family == "blip-2" else {}
    AutoConfig.for_model(family, **shallow).save_pretrained(tmp_path)
    with pytest.raises(shoestring.UserError, match=reason):
        shoestring.plan(tmp_path)


def test_the_router_loss_can_be_turned_off(chats, tmp_path):
    model = save_tiny_model(tmp_path / "model", "mixtral")
    plain = save_tiny_model(tmp_path / "plain", "mixtral", router_aux_loss_coef=0.0)
    assert_matches(
        train(model, chats, tmp_path / "run", router_loss=0), oracle.train(plain, examples_by_step(model, chats), adamw)
    )


@pytest.mark.parametrize("offload", ["none", "host"])
@pytest.mark.parametrize("stride", [None, 5])
def test_eval_matches_the_oracle(llama, chats, tmp_path, offload, stride):
    text = tmp_path / "note.txt"
    text.write_text("The quick brown fox jumps over the lazy dog. " * 4)
    result = shoestring.eval(llama, [text, chats], seq_len=64, stride=stride, offload=offload)
    ids, windows, done = [*tiny_tokenizer()(text.read_text()).input_ids, 0], [], 0
    for start in range(0, len(ids), stride or 64):
        if done < len(ids):
            window = ids[start : start + 64]
            windows.append((window, [start + place >= done and place > 0 for place in range(len(window))]))
            done = start + len(window)
    model, (conversations,) = oracle.load(llama), examples_by_step(llama, chats, 12)
    for score, examples in zip(
        [*result.sources.values(), result], [windows, conversations, windows + conversations], strict=True
    ):
        assert score.tokens == oracle.scored_tokens(examples)
        assert score.loss == pytest.approx(oracle.mean_loss(model, examples).item(), rel=1e-5)
        hits = [
            (model(torch.as_tensor(ids)[None]).logits[0, :-1].argmax(-1) == torch.as_tensor(ids)[1:])[
                torch.as_tensor(scored)[1:]
            ]
            for ids, scored in examples
        ]
        assert score.correct == torch.cat(hits).sum()
