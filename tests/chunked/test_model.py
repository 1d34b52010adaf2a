import pytest
import torch
from chunked_oracle import Naive
from tiny import save_tiny_model, tiny_tokenizer

import shoestring
from shoestring.config.settings import ModelConfig
from shoestring.errors import UserError
from shoestring.modeling.build import meta_model
from shoestring.modeling.load import load_model
from shoestring.modeling.resolve import find_model, probe_model

IDS = torch.randint(3, 259, (2, 23), generator=torch.Generator().manual_seed(0))


def strongly_guided(small, large, size):
    """A new projection is nearly zero, which would hide a fault in the large half."""
    model = load_model(find_model(str(small), ModelConfig(guide=str(large), chunk_tokens=size)), torch.float32)
    model.projection.weight.data.normal_(std=0.1)
    return model.eval()


@pytest.mark.parametrize(
    ("family", "size"), [("llama", 1), ("llama", 7), ("llama", 23), ("llama", 40), ("gpt2", 3), ("mistral", 3)]
)
def test_logits_match_the_dense_mask(tmp_path, large, family, size):
    small = save_tiny_model(tmp_path, family)
    model = strongly_guided(small, large, size)
    naive = Naive(large, small, model.projection.weight, size).eval()
    torch.testing.assert_close(model(IDS).logits, torch.stack([naive.logits(row) for row in IDS]))


def test_no_logit_depends_on_a_later_token(small, large):
    model = strongly_guided(small, large, 3)
    before = model(IDS).logits
    for position in range(IDS.shape[1]):
        changed = IDS.clone()
        changed[:, position] = 1
        moved = (model(changed).logits != before).any(-1).any(0)
        assert moved.tolist() == [at >= position for at in range(IDS.shape[1])]


def test_the_guide_acts_from_the_second_chunk_on(small, large):
    model = strongly_guided(small, large, 5)
    before = model(IDS).logits
    model.large.norm.weight.data.neg_()
    assert (model(IDS).logits != before).any(-1).all(0).tolist() == [at >= 5 for at in range(IDS.shape[1])]


@pytest.mark.parametrize(
    ("family", "size", "prompt_tokens"), [("llama", 1, 1), ("llama", 4, 8), ("gpt2", 7, 3), ("gemma2", 3, 13)]
)
def test_cached_generation_equals_uncached(tmp_path, family, size, prompt_tokens):
    half = save_tiny_model(tmp_path, family)
    model, read = strongly_guided(half, half, size), []
    options = {"max_new_tokens": 20, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
    uncached = model.generate(IDS[:, :prompt_tokens], use_cache=False, **options)
    model.large.register_forward_hook(lambda _, __, output: read.append(output.last_hidden_state.shape[1]))
    cached = model.generate(IDS[:, :prompt_tokens], **options)
    assert torch.equal(cached.sequences, uncached.sequences)
    torch.testing.assert_close(cached.logits, uncached.logits)
    assert sum(read) == (prompt_tokens + 18) // size  # each chunk once


def test_beams_and_padding_cannot_mislead_the_caches(small, large):
    model = strongly_guided(small, large, 3)
    first, second = (model.generate(IDS[:, :4], num_beams=3, max_new_tokens=9, use_cache=on) for on in (True, False))
    assert torch.equal(first, second)
    with pytest.raises(ValueError, match="padding must be on the right"):
        model.generate(IDS[:, :3], attention_mask=torch.tensor([[0, 1, 1], [1, 1, 1]]), max_new_tokens=2)


@pytest.mark.parametrize("family", ["gptj", "gpt_neox", "opt", "gemma3_text", "granite"])
def test_other_families_split(tmp_path, family):
    half = str(save_tiny_model(tmp_path, family))
    structure = probe_model(find_model(half, ModelConfig(guide=half)))
    assert structure.layerwise and not structure.supports_packing and "projection.weight" in structure.bridge


def test_both_halves_grow_and_stay_frozen(small, large):
    source = find_model(str(small), ModelConfig(guide=str(large), freeze_small=True, from_scratch=True))
    for model in (meta_model(source.config, 300), load_model(source, torch.bfloat16, 300)):
        assert model.config.large.vocab_size == model.config.small.vocab_size == 320
        assert len(model.large.embed_tokens.weight) == len(model.small.lm_head.weight) == 320
        assert all(weight.requires_grad != name.startswith("small.") for name, weight in model.named_parameters())
    assert {weight.dtype for weight in model.parameters()} == {torch.bfloat16}


@pytest.mark.parametrize(
    ("family", "message"),
    [("bloom", "cannot guide a bloom"), ("gpt_neo", "cannot guide a gpt_neo"), ("mixtral", "--router-loss 0")],
)
def test_halves_that_would_be_wrong_are_refused(tmp_path, large, family, message):
    with pytest.raises(UserError, match=message):
        probe_model(find_model(str(save_tiny_model(tmp_path, family)), ModelConfig(guide=str(large))))


def test_mistaken_settings_are_refused(tmp_path, small, chats):
    other, tokenizer = save_tiny_model(tmp_path / "other"), tiny_tokenizer()
    tokenizer.add_tokens(["tea"])
    tokenizer.save_pretrained(other)
    with pytest.raises(UserError, match="different tokenizers"):
        shoestring.train(small, chats, out=tmp_path / "run", guide=other)
    with pytest.raises(UserError, match="Add --guide"):
        shoestring.train(small, chats, out=tmp_path / "run", freeze_small=True)
    assert not (tmp_path / "run").exists()
