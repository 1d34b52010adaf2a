import oracle
import pytest
import torch
from runs import adamw, assert_matches, assert_same, column, examples_by_step, stop_at, train, weights, write_pairs
from safetensors.torch import load_file
from tiny import save_tiny_model
from transformers import GPTJConfig

import shoestring
from shoestring.device import DESKTOP_GPU
from shoestring.planner.timing import step_seconds
from shoestring.run_dir import RunFolder

WIDE = {"hidden_size": 192, "intermediate_size": 192, "head_dim": 48, "num_hidden_layers": 5}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Wide enough for most of its matrices to count as large."""
    return save_tiny_model(tmp_path_factory.mktemp("wide"), **WIDE)


@pytest.fixture(scope="module")
def gptj(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gptj")
    GPTJConfig(n_embd=4096, n_layer=28, n_head=16, rotary_dim=64, vocab_size=50400).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("offload", ["none", "host"])
@pytest.mark.parametrize(
    "freezing",
    [
        {"freeze": "random"},
        {"freeze": "static"},
        {"freeze": "blocks"},
        {"freeze": "blocks", "freeze_names": ["*embed*", "*.0.*"], "train_blocks": 1},
    ],
)
def test_an_oracle_given_the_same_draws_matches(wide, chats, tmp_path, freezing, offload):
    settings = freezing | {"freeze_every": 2, "weight_decay": 0.1}
    freeze_schedule = shoestring.plan(wide, **settings).workload.freeze_schedule
    draws = [freeze_schedule.frozen_at(step) for step in range(6)]
    run = train(wide, chats, tmp_path / "run", epochs=2, offload=offload, eps=1e-4, **settings)
    expected = oracle.train(
        wide, examples_by_step(wide, chats) * 2, lambda model: adamw(model, weight_decay=0.1, eps=1e-4), frozen=draws
    )
    assert_matches(run, expected)
    base, always = load_file(wide / "model.safetensors"), frozenset.intersection(*draws)
    assert {name for name, tensor in weights(run).items() if torch.equal(tensor, base[name])} == always
    assert len(set(draws)) == (1 if freezing["freeze"] == "static" else 3)
    frozen = [sum(base[name].numel() for name in draw) for draw in dict.fromkeys(draws)]
    assert column(run, "frozen_parameters") == frozen


def test_a_resume_keeps_the_draws_and_weights_that_never_train_have_no_state(wide, chats, tmp_path):
    settings = {"freeze": "random", "freeze_every": 2, "freeze_names": "lm_head.*", "precision": "compact", "epochs": 2}
    run = stop_at(3, wide, chats, tmp_path / "run", **settings)
    (state,) = map(load_file, run.glob("checkpoints/*/optimizer/*.safetensors"))
    assert "model.norm.weight.mean" in state and not any(name.startswith("lm_head") for name in state)
    shoestring.resume(run)
    assert_same(run, train(wide, chats, tmp_path / "whole", **settings))


def test_random_freezes_two_thirds_of_gpt_j(gptj):
    freeze_schedule = shoestring.plan(gptj, freeze="random", freeze_every=1).workload.freeze_schedule
    draws = [freeze_schedule.summary_at(step) for step in range(300)]
    shares = [draw["frozen_parameters"] / (draw["frozen_parameters"] + draw["active_parameters"]) for draw in draws]
    assert sum(shares) / len(shares) == pytest.approx(0.67, abs=0.005)
    assert all(draw["frozen_shares"][index] == 0 for draw in draws for index in (0, 1, -2, -1))


def test_a_chunked_models_embeddings_and_projection_always_train(wide):
    freeze_schedule = shoestring.plan(wide, guide=wide, freeze="blocks", freeze_every=1).workload.freeze_schedule
    frozen = frozenset().union(*map(freeze_schedule.frozen_at, range(10)))
    assert frozen and all(".layers." in name for name in frozen)


def test_the_plan_counts_what_freezing_saves(gptj):
    full, static, blocks = (
        shoestring.plan(gptj, gpu_memory="23GiB", freeze=kind, compile="off") for kind in ("none", "static", "blocks")
    )
    assert static.workload.checkpoint_bytes - static.workload.weight_bytes < 0.4 * (
        full.workload.checkpoint_bytes - full.workload.weight_bytes
    )
    full, static, blocks = (step_seconds(each.workload, each.plan, DESKTOP_GPU) for each in (full, static, blocks))
    assert blocks < full / 1.2 and static < full / 1.1


@pytest.mark.parametrize(("names", "message"), [("embed", "matches no weight"), ("*", "nothing to train")])
def test_useless_patterns_are_refused(llama, chats, tmp_path, names, message):
    with pytest.raises(shoestring.UserError, match=message):
        train(llama, chats, tmp_path / "run", freeze_names=names)


@pytest.mark.parametrize("freeze", ["random", "blocks"])
def test_new_draws_compile_nothing_new(wide, tmp_path, monkeypatch, freeze):
    graphs, compile = [], torch.compile

    def counting(graph, _inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(
        torch, "compile", lambda function, dynamic, **_: compile(function, dynamic=dynamic, backend=counting)
    )
    torch.compiler.reset()
    data = write_pairs(tmp_path / "full.jsonl", [("?" * count, "!" * (42 - count)) for count in range(1, 5)])
    train(wide, data, tmp_path / "run", freeze=freeze, freeze_every=1, steps=12, compile="on", device="cpu")
    torch.compiler.reset()
    # The loss and the update for each type of gradient. Whole blocks add one graph that trains and one that is frozen.
    assert len(graphs) in {"random": (2, 3), "blocks": (4, 5)}[freeze]


@pytest.mark.parametrize(
    ("freezing", "compiles"),
    [({"freeze_names": "*.mlp.*"}, True), ({"freeze": "blocks"}, True), ({"freeze": "random"}, False)],
)
def test_frozen_blocks_are_compiled_exactly_if_the_plan_says_so(wide, tmp_path, monkeypatch, freezing, compiles):
    compiled_blocks = set()

    def noting_blocks(function, **_options):
        def run(*arguments):
            if isinstance(arguments[0], torch.nn.Module):
                compiled_blocks.add(arguments[0])
            return function(*arguments)

        return run

    monkeypatch.setattr(torch, "compile", noting_blocks)
    data = write_pairs(tmp_path / "full.jsonl", [("?" * count, "!" * (42 - count)) for count in range(1, 5)])
    run = train(wide, data, tmp_path / "run", steps=1, compile="on", device="cpu", **freezing)
    planned = RunFolder(run).recorded()["plan"]["compiles_blocks"]
    assert len(compiled_blocks) == (WIDE["num_hidden_layers"] if planned else 0)
    assert planned == compiles
