import shutil

import oracle
import pytest
import runs
import torch
from chunked_oracle import Naive
from ranks import on_workers, train_on
from tiny import save_tiny_model

import shoestring
from shoestring.errors import UserError

SIZE = 3


@pytest.fixture(scope="module")
def start(tmp_path_factory, small, large, chats):
    """A run that has moved nothing, for the projection that every run with this seed starts from."""
    return runs.train(small, chats, tmp_path_factory.mktemp("start") / "run", guide=large, chunk_tokens=SIZE, lr=0)


@pytest.fixture(scope="module")
def trained(tmp_path_factory, small, large, chats):
    return runs.train(small, chats, tmp_path_factory.mktemp("trained") / "run", guide=large, chunk_tokens=SIZE)


@pytest.mark.parametrize(
    ("learned", "placed", "frozen"),
    [
        ({}, {}, ()),
        ({}, {"workers": 2, "offload": "host"}, ()),
        ({}, {"workers": 3, "pipeline_stages": 3}, ()),
        ({"label_smoothing": 0.2}, {"offload": "host", "recompute": "on", "micro_batch": 1}, ()),
        ({}, {"freeze_small": True, "micro_batch": 3}, ("small",)),
        ({"guide_loss": "mse"}, {"optimizer": "sgd", "offload": "host", "micro_batch": 2}, ("small", "projection")),
    ],
)
def test_training_matches_the_oracle(tmp_path, small, large, chats, start, learned, placed, frozen):
    run, settings = tmp_path / "run", {"guide": large, "chunk_tokens": SIZE, "clip": 0} | learned | placed
    if workers := settings.pop("workers", 0):
        on_workers(workers, train_on, small, chats, run, **settings)
    else:
        runs.train(small, chats, run, **settings)
    naive = Naive(large, small, runs.weights(start)["projection.weight"], SIZE)
    for part in frozen:
        naive.get_submodule(part).requires_grad_(False)
    optimizer = torch.optim.SGD(naive.parameters(), runs.PLAIN["lr"]) if "optimizer" in placed else runs.adamw(naive)
    losses, norms, errors = naive.train_on(runs.examples_by_step(small, chats), optimizer, **learned)
    assert runs.column(run, "loss") == pytest.approx(losses, rel=1e-5)
    assert runs.column(run, "grad_norm") == pytest.approx(norms, rel=1e-5)
    torch.testing.assert_close(oracle.load(run / "model").state_dict(), naive.state_dict(), rtol=0, atol=2e-6)
    assert runs.column(run, "l2_distance") == pytest.approx(errors, rel=1e-5)


def test_learned_positions_and_dropout_survive_offloading(tmp_path, chats):
    half = save_tiny_model(tmp_path / "gpt2", "gpt2", resid_pdrop=0.2, embd_pdrop=0.2, attn_pdrop=0.2)
    settings = {"guide": half, "micro_batch": 2, "precision": "compact", "compute": "bf16"}
    resident = runs.train(half, chats, tmp_path / "resident", offload="none", recompute="off", **settings)
    runs.assert_same(
        resident, runs.train(half, chats, tmp_path / "offloaded", offload="host", recompute="on", **settings)
    )


@pytest.mark.parametrize("aim", [{}, {"freeze_small": True}, {"guide_loss": "mse"}])
def test_a_resume_is_exact_and_keeps_what_is_frozen(tmp_path, trained, chats, aim):
    whole = runs.train(trained, chats, tmp_path / "whole", **aim)
    broken = runs.train(trained, chats, tmp_path / "broken", steps=1, keep=1, **aim)
    shoestring.resume(broken, steps=3)
    runs.assert_same(whole, broken)
    before = runs.weights(trained)
    for name, weight in runs.weights(broken).items():
        assert torch.equal(weight, before[name]) == (bool(aim) and not name.startswith("large.")), name


def test_a_new_run_does_not_inherit_the_aim_of_the_last(tmp_path, trained, chats):
    aimed = runs.train(trained, chats, tmp_path / "aimed", guide_loss="mse", steps=1)
    run = runs.train(aimed, chats, tmp_path / "run", steps=1)
    assert not torch.equal(*(runs.weights(each)["small.model.norm.weight"] for each in (aimed, run)))


def test_the_result_is_one_folder_for_every_command(tmp_path, small, large, chats):
    halves = [shutil.copytree(half, tmp_path / half.name) for half in (small, large)]
    run = runs.train(halves[0], chats, tmp_path / "run", guide=halves[1], chunk_tokens=SIZE)
    for half in halves:
        shutil.rmtree(half)
    model = oracle.load(shoestring.export(run, tmp_path / "export").folder)
    examples = [example for step in runs.examples_by_step(run, chats) for example in step]
    assert shoestring.eval(run, chats).loss == pytest.approx(oracle.mean_loss(model, examples).item(), rel=1e-5)
    ids = torch.tensor([[*shoestring.preview(run, chats).template.tokenizer.encode("abcd")]])
    expected = model.generate(ids, max_new_tokens=8, use_cache=False)[0, 4:].tolist()
    reply = shoestring.generate(run, "abcd", temperature=0, max_tokens=8, prompt_format="text")
    assert str(reply) == shoestring.preview(run, chats).template.tokenizer.decode(expected)


def test_a_trained_pair_keeps_its_guide_and_its_chunks(trained, large, chats):
    with pytest.raises(UserError, match="already has a guide"):
        shoestring.preview(trained, chats, guide=large)
    with pytest.raises(UserError, match="trained on chunks of 3 tokens"):
        shoestring.preview(trained, chats, chunk_tokens=5)
