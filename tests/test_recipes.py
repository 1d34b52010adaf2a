"""Each recipe's own commands, with a tiny model and tiny data in place of its own."""

import importlib
import runpy
import shlex
from pathlib import Path
from unittest.mock import Mock

import oracle
import pytest
import runs
import torch
import yaml
from tiny import VOCABULARY, save_tiny_model, tiny_tokenizer

import shoestring
from shoestring.cli import main

RECIPES = Path(__file__).parents[1] / "recipes"
TINY = {"seq_len": 32, "batch_tokens": 128, "steps": 3, "device": "cpu"}
FAMILIES = {"gptj-notes": "gptj", "gptj-wikitext": "gptj", "cocktail-pipeline": "opt", "hub-to-hub": "gpt2"}
CHANGES = {
    "h3-from-scratch": {"model": "h3:width=16,layers=2,heads=2,attention=1", "tokenizer": "tiny", "warmup": 1},
    "chunked": {"guide": "tiny"},
    "cocktail-pipeline": {"sync_warmup": 1},
}


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (vault := tmp_path / "user/bot/vault").mkdir(parents=True)
    for number in range(20):
        (vault / f"{number}.md").write_text(f"# Note {number}\n\nTea costs **{number}** coins on a rainy day.\n")


@pytest.mark.parametrize("recipe", sorted(RECIPES.glob("*.yaml")), ids=lambda path: path.stem)
def test_a_recipe_runs(recipe, monkeypatch):
    hub = Mock(**{"create_repo.return_value.repo_id": "me/my-model"})
    monkeypatch.setattr("shoestring.exporting.HfApi", lambda: hub)
    save_tiny_model("tiny", FAMILIES.get(recipe.stem, "llama"))
    own = yaml.safe_load(recipe.read_text())
    tiny = TINY | {"model": "tiny", "data": "user/bot/vault"} | CHANGES.get(recipe.stem, {})
    Path("recipes").mkdir()
    Path("recipes", recipe.name).write_text(yaml.safe_dump(own | tiny))
    commands = [shlex.split(line)[2:] for line in recipe.read_text().splitlines() if line.startswith("#   shoestring")]
    for command in commands:
        with pytest.raises(SystemExit, match=r"^0$"):
            main(command)
    assert len(runs.column(Path(own["out"]), "loss")) == 3 and runs.weights(Path(own["out"]))
    assert any(runs.column(Path(own["out"]), "sent_bytes")) == ("workers" in own)
    assert hub.upload_folder.called == (recipe.stem == "hub-to-hub")


def test_a_service_tunes_a_bot_until_the_loss_target():
    tune, model = runpy.run_path(RECIPES / "gptj_notes.py")["tune"], save_tiny_model("tiny", "gptj")
    folder = tune(".", "user", "bot", model=model, **TINY | {"steps": 50}, lr=1, eval_every=1, stop_at_loss=5)
    *earlier, last = runs.column(folder.parent, "eval_loss")
    assert min(earlier) >= 5 > last and len(earlier) < 50 and (folder / "config.json").exists()
    assert tune(".", "user", "bot") == folder == Path("user/bot/output/model")
    with pytest.raises(shoestring.UserError, match="only letters"):
        tune(".", "..", "bot")


def test_a_new_architecture_needs_no_change_to_the_product(chats, monkeypatch):
    monkeypatch.syspath_prepend(RECIPES)
    own = importlib.import_module("own_model")
    torch.manual_seed(0)
    own.ConvForCausalLM(own.ConvConfig(vocab_size=VOCABULARY, hidden_size=32)).save_pretrained("conv")
    tiny_tokenizer().save_pretrained("conv")
    assert shoestring.plan("conv").plan.layerwise
    run = runs.train("conv", chats, Path("run"), offload="disk", recompute="on", clip_by="model")
    runs.assert_matches(run, oracle.train("conv", runs.examples_by_step("conv", chats), runs.adamw, clip_by="model"))
    shoestring.export(run, "exported")
    ids, exported = tiny_tokenizer().encode("abc"), oracle.load("exported")
    for _ in range(2):
        ids.append(exported(torch.tensor([ids])).logits[0, -1].argmax().item())
    reply = shoestring.generate(run, "abc", prompt_format="text", max_tokens=2, temperature=0, echo=False)
    assert "abc" + reply == tiny_tokenizer().decode(ids)
