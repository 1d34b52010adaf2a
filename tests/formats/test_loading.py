"""Reading a model's files: lazily, from the Hub's cache, and with code of its own."""

import json
import shutil

import huggingface_hub
import oracle
import pytest
import runs
import torch
from safetensors.torch import load_file
from tiny import FAMILIES, TOWERS, save_tiny_model, tiny_config
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, LlamaPreTrainedModel, initialization

import shoestring
from shoestring import UserError
from shoestring.config.settings import ModelConfig
from shoestring.modeling import build
from shoestring.modeling.lazy_load import meta_copy, to_checkpoint_keys
from shoestring.modeling.load import load_model
from shoestring.modeling.resolve import find_model


def loaded(folder, dtype=torch.float32, **settings):
    """The model's tensors, and the names of those that were left on the disk."""
    model = load_model(find_model(str(folder), ModelConfig(**settings)), dtype, lazy_weights=(lazy_weights := {}))
    assert all(model.get_parameter(name).untyped_storage().size() <= 4 for name in lazy_weights)
    return model.state_dict() | {name: read() for name, read in lazy_weights.items()}, set(lazy_weights)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_block_stays_on_the_disk_and_reads_as_transformers_loads_it(family, tmp_path):
    auto_class = AutoModelForImageTextToText if family in TOWERS else AutoModelForCausalLM
    expected = auto_class.from_pretrained(save_tiny_model(tmp_path, family), dtype=torch.bfloat16)
    tensors, lazy_weights = loaded(tmp_path, torch.bfloat16)
    torch.testing.assert_close(tensors, dict(expected.state_dict()), rtol=0, atol=0)
    assert lazy_weights >= {name for name, _ in expected.named_parameters() if ".0." in name or ".1." in name}


def test_both_halves_of_a_new_pair_stay_on_the_disk(llama):
    tensors, lazy_weights = loaded(llama, guide=str(llama))
    assert {"large.layers.1.mlp.up_proj.weight", "small.model.layers.1.mlp.up_proj.weight"} <= lazy_weights
    assert torch.equal(
        tensors["large.layers.1.mlp.up_proj.weight"], oracle.load(llama).model.layers[1].mlp.up_proj.weight
    )


def test_a_family_that_changes_its_weights_as_they_load_is_read_whole(llama, monkeypatch):
    def doubling(_model, module):
        if isinstance(module, torch.nn.Linear):
            module.weight.data.mul_(2)

    monkeypatch.setattr(LlamaPreTrainedModel, "_init_weights", doubling)
    tensors, lazy_weights = loaded(llama)
    assert not lazy_weights
    torch.testing.assert_close(tensors, dict(oracle.load(llama).state_dict()), rtol=0, atol=0)


def test_a_family_that_prepares_starting_values_for_loaded_weights_still_streams(llama, monkeypatch):
    def preparing(_model, module):
        if isinstance(module, torch.nn.Linear):
            initialization.copy_(module.weight, torch.empty_like(module.weight).uniform_())

    monkeypatch.setattr(LlamaPreTrainedModel, "_init_weights", preparing)
    tensors, lazy_weights = loaded(llama)
    assert "model.layers.0.mlp.up_proj.weight" in lazy_weights
    torch.testing.assert_close(tensors, dict(oracle.load(llama).state_dict()), rtol=0, atol=0)


@pytest.mark.parametrize("family", ["gpt_neox", "mixtral"])
def test_published_tensors_are_those_that_transformers_saves(family, tmp_path):
    model = oracle.load(save_tiny_model(tmp_path, family))
    published = to_checkpoint_keys(meta_copy(model), model.state_dict())
    torch.testing.assert_close(published, load_file(tmp_path / "model.safetensors"), rtol=0, atol=0)


def test_random_weights_have_their_spread_whatever_the_threads(tmp_path, monkeypatch):
    tiny_config(hidden_size=64, initializer_range=0.5).save_pretrained(tmp_path)
    monkeypatch.setattr(build, "PIECE_VALUES", 512)
    alone, _ = loaded(tmp_path, from_scratch=True)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    torch.testing.assert_close(loaded(tmp_path, from_scratch=True)[0], alone, rtol=0, atol=0)
    rows = torch.cat([tensor for tensor in alone.values() if tensor.ndim == 2])
    assert len(rows.unique(dim=0)) == len(rows)
    assert (rows.mean().item(), rows.std().item()) == pytest.approx((0, 0.5), abs=0.01)


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Makes a folder the newest commit of a repository, in a Hub cache that is used offline."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def add_commit(folder, name, commit):
        repository = tmp_path / "hub" / f"models--{name.replace('/', '--')}"
        (repository / "refs").mkdir(parents=True, exist_ok=True)
        (repository / "refs" / "main").write_text(commit)
        return shutil.copytree(folder, repository / "snapshots" / commit)

    return add_commit


def test_a_guide_is_found_again_at_its_commit(llama, publish, tmp_path):
    publish(llama, "me/guide", "a" * 40)
    settings = ModelConfig(guide="me/guide")
    first = find_model(str(llama), settings)
    publish(save_tiny_model(tmp_path / "newer", initializer_range=0.3), "me/guide", "b" * 40)
    again, newest = find_model(str(llama), settings, first.guide.revision), find_model(str(llama), settings)
    tables = [load_model(source, torch.float32).large.embed_tokens.weight for source in (first, again, newest)]
    assert [torch.equal(table, oracle.load(llama).model.embed_tokens.weight) for table in tables] == [True, True, False]


def test_shards_load_offline_and_a_missing_one_is_not_taken_for_no_weights(llama, publish, tmp_path):
    oracle.load(llama).save_pretrained(tmp_path / "sharded", max_shard_size="50KB")
    snapshot = publish(tmp_path / "sharded", "me/tea", "a" * 40)
    torch.testing.assert_close(loaded("me/tea")[0], loaded(llama)[0], rtol=0, atol=0)
    (snapshot / "model.safetensors.index.json").unlink()
    with pytest.raises(UserError, match="did not download"):
        loaded("me/tea")
    with pytest.raises(UserError, match="the Hub did not serve it"):
        loaded("me/coffee")


def test_a_cached_model_loads_without_a_note_when_the_hub_is_out_of_reach(llama, publish, monkeypatch, capsys):
    def unreachable(*_args, **_options):
        raise OSError("No route to the Hub.")

    snapshot = publish(llama, "me/tea", "a" * 40)
    (snapshot / "generation_config.json").unlink()
    source = find_model("me/tea", ModelConfig())
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub.HfApi, "list_repo_tree", unreachable)
    monkeypatch.setattr(huggingface_hub.HfApi, "repo_info", unreachable)
    monkeypatch.setattr("shoestring.modeling.hub.hf_hub_download", unreachable)
    model = load_model(source, torch.float32)
    assert torch.equal(model.lm_head.weight, oracle.load(llama).lm_head.weight)
    assert "Hub" not in capsys.readouterr().err


def test_a_pushed_model_is_prompted_as_it_was_trained(llama, publish, tmp_path):
    (tmp_path / "note.txt").write_text("The quick brown fox.")
    run = runs.train(llama, tmp_path / "note.txt", tmp_path / "run")
    publish(shoestring.export(run, tmp_path / "out").folder, "me/tea", "a" * 40)
    with pytest.raises(UserError, match="continues text"):
        shoestring.generate("me/tea", "The", system="Be brief.")


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config.json", '{"model_type": "llama", "hidden_size": "x"}', "hidden_size.*expected int"),
        ("tokenizer.json", "{}", "Name another with --tokenizer"),
        ("generation_config.json", "{", "generation_config.json.*not a valid JSON"),  # it holds the stop tokens
        ("shoestring.json", "{", "Cannot load the file .*shoestring.json"),
        ("model.safetensors", "version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    ],
)
def test_a_damaged_file_is_named(llama, tmp_path, file, content, message):
    (shutil.copytree(llama, tmp_path / "model") / file).write_text(content)
    with pytest.raises(UserError, match=message):
        shoestring.generate(tmp_path / "model", "Hello")


def test_an_adapter_beside_whole_weights_is_mentioned(llama, tmp_path, capsys):
    model = shutil.copytree(llama, tmp_path / "model")
    (model / "adapter_config.json").write_text("{}")
    loaded(model)
    assert "an adapter, which is not applied" in capsys.readouterr().err


def test_what_is_not_a_model_is_told_apart(llama, tmp_path):
    (tmp_path / "tea.gguf").write_bytes(b"GGUF")
    (tmp_path / "lora").mkdir()
    (tmp_path / "lora" / "adapter_config.json").write_text("{}")
    for name, message in {
        tmp_path / "tea.gguf": "GGUF",
        tmp_path / "lora": "Merge it",
        llama / "model.safetensors": "Name the folder",
    }.items():
        with pytest.raises(UserError, match=message):
            shoestring.generate(name, "Hello")


OWN_CONFIG = """
from transformers import LlamaConfig
class OwnConfig(LlamaConfig):
    model_type = "own"
"""
OWN_MODEL = """
from transformers import LlamaForCausalLM
from .own_config import OwnConfig
class OwnForCausalLM(LlamaForCausalLM):
    config_class = OwnConfig
"""


@pytest.fixture
def coded(llama, tmp_path, tmp_path_factory, monkeypatch):
    modules = tmp_path_factory.getbasetemp() / "modules"  # one for all tests, since Python imports it once
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(modules))
    model = shutil.copytree(llama, tmp_path / "own")
    (model / "own_config.py").write_text(OWN_CONFIG)
    (model / "own_model.py").write_text(OWN_MODEL)
    classes = {"AutoConfig": "own_config.OwnConfig", "AutoModelForCausalLM": "own_model.OwnForCausalLM"}
    config = json.loads((model / "config.json").read_text()) | {"model_type": "own", "auto_map": classes}
    (model / "config.json").write_text(json.dumps(config))
    return model


def test_a_models_code_comes_from_the_revision_that_was_named(coded, publish):
    for commit in ("a" * 40, "b" * 40):
        (coded / "own_model.py").write_text(f"{OWN_MODEL}    commit = {commit!r}")
        publish(coded, "me/own", commit)
    source = find_model("me/own", ModelConfig(revision="a" * 40, trust_remote_code=True))
    assert load_model(source, torch.float32).commit == "a" * 40


def test_a_model_with_code_of_its_own_resumes_and_exports(coded, llama, chats, tmp_path):
    with pytest.raises(UserError, match="--trust-remote-code"):
        runs.train(coded, chats, tmp_path / "run")
    run = runs.train(coded, chats, tmp_path / "run", trust_remote_code=True, steps=1, keep=1)
    shutil.rmtree(coded)
    shoestring.resume(run, steps=3)
    runs.assert_same(run, runs.train(llama, chats, tmp_path / "plain"))
    assert (shoestring.export(run, tmp_path / "out", trust_remote_code=True).folder / "own_model.py").is_file()


@pytest.mark.parametrize("from_scratch", [False, True])
def test_a_saved_pair_names_no_local_path_and_all_may_read_it(llama, chats, tmp_path, from_scratch):
    run = runs.train(llama, chats, tmp_path / "run", guide=llama, steps=1, from_scratch=from_scratch)
    assert str(llama) not in (run / "model" / "config.json").read_text()
    assert len({path.stat().st_mode for path in (run / "model").iterdir()}) == 1
