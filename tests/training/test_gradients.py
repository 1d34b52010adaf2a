"""Ways in which a loss or a gradient goes silently wrong in other trainers."""

import json
import math
from dataclasses import replace

import oracle
import pytest
import torch
from runs import (
    ON_GPU,
    adamw,
    assert_matches,
    assert_same,
    column,
    examples_by_step,
    train,
    weights,
    write_chats,
    write_pairs,
)
from tiny import save_tiny_model

import shoestring
from shoestring.engine import engine, kernels, objective
from shoestring.training import setup

DROPOUT = {"resid_pdrop": 0.5, "embd_pdrop": 0.5, "attn_pdrop": 0.5}


def replan(monkeypatch, **changes):
    """Forces a placement that only a tight GPU would make the planner choose."""
    make_plan = setup.make_plan
    monkeypatch.setattr(setup, "make_plan", lambda *args: replace(make_plan(*args), **changes))


@pytest.mark.parametrize("micro_batch", [1, 2])
def test_short_rows_weigh_by_their_tokens(llama, tmp_path, micro_batch):
    data = tmp_path / "rows.jsonl"
    data.write_text('{"text": "a"}\n{"text": "abcdefghi"}\n')
    steps = examples_by_step(llama, data)
    assert [oracle.scored_tokens([example]) for example in steps[0]] == [1, 9]
    assert_matches(train(llama, data, tmp_path / "run", micro_batch=micro_batch), oracle.train(llama, steps, adamw))


@pytest.mark.parametrize("offload", ["none", "host", "disk"])
@pytest.mark.parametrize("clip_by", ["block", "model"])
def test_every_micro_batch_reaches_the_gradient(llama, tmp_path, offload, clip_by):
    pairs = [("a?", "one"), ("bb?", "two two"), ("ccc?", "3"), ("d?", "four, four")]
    norms = set()
    for altered in (None, 1, 2):
        rows = [(ask, "other" if row == altered else reply) for row, (ask, reply) in enumerate(pairs)]
        data = write_pairs(tmp_path / f"{altered}.jsonl", rows)
        run = train(llama, data, tmp_path / str(altered), epochs=3, micro_batch=1, offload=offload, clip_by=clip_by)
        assert_matches(run, oracle.train(llama, examples_by_step(llama, data) * 3, adamw, clip_by=clip_by))
        norms.add(round(column(run, "grad_norm")[0], 3))
    assert len(norms) == 3


@pytest.mark.parametrize(
    ("family", "transform"),
    [
        ("gemma2", {"final_logit_softcapping": 0.5}),
        ("cohere", {"logit_scale": 0.05}),
        ("granite", {"logits_scaling": 16.0}),
    ],
)
def test_the_chunked_loss_keeps_the_models_logit_transform(chats, tmp_path, monkeypatch, family, transform):
    model = save_tiny_model(tmp_path / "model", family, lambda model: model.lm_head.weight.mul_(50), **transform)
    replan(monkeypatch, head_tokens=7)
    run = train(model, chats, tmp_path / "run", steps=1)
    reference, rows = oracle.load(model), examples_by_step(model, chats)[0]
    for ids, scored in rows:
        labels = torch.tensor(ids).masked_fill(~torch.tensor(scored), -100)
        loss = reference(input_ids=torch.tensor(ids)[None], labels=labels[None]).loss
        (loss * scored.sum() / oracle.scored_tokens(rows)).backward()
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in reference.parameters()])
    assert column(run, "loss")[0] == pytest.approx(oracle.mean_loss(reference, rows).item(), rel=1e-5)
    assert column(run, "grad_norm")[0] == pytest.approx(norm.item(), rel=1e-5)
    if family == "gemma2":
        assert abs(column(run, "loss")[0] - math.log(reference.config.vocab_size)) < 1


def test_logits_exist_only_for_a_few_scored_positions(llama, chats, tmp_path, monkeypatch):
    replan(monkeypatch, head_tokens=7)
    counts = []

    def watch(module, _inputs, output):
        if getattr(module, "out_features", None) == 259:
            counts.append(output.shape[:-1].numel())

    with torch.nn.modules.module.register_module_forward_hook(watch):
        run = train(llama, chats, tmp_path / "run")
    assert max(counts) <= 7
    trained = column(run, "scored_tokens")
    assert sum(counts) == sum(trained) + trained[0]  # The check for ruined weights scores the first batch again.


@pytest.mark.parametrize(
    ("precision", "compute"), [("exact", "fp32"), ("compact", "bf16"), ("compact", "fp32"), ("exact", "bf16")]
)
def test_placements_agree_with_dropout_on(chats, tmp_path, precision, compute):
    model = save_tiny_model(tmp_path / "model", "gpt2", **DROPOUT)
    same = {"precision": precision, "compute": compute, "micro_batch": 2}
    runs = [
        train(model, chats, tmp_path / f"{offload}-{recompute}", offload=offload, recompute=recompute, **same)
        for offload in ("none", "host", "disk")
        for recompute in ("off", "on")
    ]
    for other in runs[1:]:
        assert_same(runs[0], other)
    assert column(train(model, chats, tmp_path / "seed", seed=1, **same), "loss")[0] != column(runs[0], "loss")[0]


@pytest.mark.parametrize(
    "changes",
    [
        {"microbatches_per_group": 1},
        {"microbatches_per_group": 3, "offloaded_states": 4, "offloaded_weights": 4},
        {"offloaded_inputs": 1, "offloaded_states": 2, "offloaded_weights": 1, "recomputed_blocks": 1},
    ],
)
def test_partial_placements_agree_with_dropout_on(chats, tmp_path, monkeypatch, changes):
    model = save_tiny_model(tmp_path / "model", "gpt2", tie_word_embeddings=False, **DROPOUT)
    plain = train(model, chats, tmp_path / "plain", micro_batch=1)
    replan(monkeypatch, **changes)
    assert_same(plain, train(model, chats, tmp_path / "changed", micro_batch=1))


def test_bf16_keeps_small_updates_on_average(tmp_path):
    model = save_tiny_model(tmp_path / "model", edit=lambda model: model.bfloat16(), hidden_size=256)
    data = write_pairs(tmp_path / "row.jsonl", [("What?", "That.")])
    start, moved = dict(oracle.load(model).named_parameters()), {}
    for precision in ("exact", "compact"):
        run = train(model, data, tmp_path / precision, precision=precision, lr=1e-5, eps=1e-8, steps=100)
        norms = [tensor.float() - start[name] for name, tensor in weights(run).items() if "norm" in name]
        moved[precision] = torch.cat(norms).detach()
    assert moved["exact"].abs().median() > 5e-4  # each step is far below bf16's spacing of 4e-3
    along_the_exact_path = moved["compact"] @ moved["exact"] / moved["exact"].square().sum()
    assert along_the_exact_path == pytest.approx(1, abs=0.25)  # three standard errors of the rounding


def overflow_fp16(model):
    model.model.layers[0].mlp.up_proj.weight.mul_(1e8)


def plant_nan(model):
    model.model.layers[1].mlp.up_proj.weight[0, 0] = math.nan


@pytest.mark.parametrize(("edit", "compute"), [(overflow_fp16, "fp16"), (plant_nan, "fp32")])
@pytest.mark.parametrize("steps", [2, 100])
def test_gradients_that_stay_non_finite_stop_the_run(chats, tmp_path, edit, compute, steps):
    model, run = save_tiny_model(tmp_path / "model", edit=edit), tmp_path / "run"
    with pytest.raises(shoestring.ShoestringError, match="skipped") as failure:
        train(model, chats, run, compute=compute, steps=steps, keep=1)
    assert failure.value.exit_status == 1
    assert 0 < len(column(run, "skipped_units")) <= 25
    assert all(column(run, "skipped_units"))
    assert not list(run.rglob("*.safetensors"))
    json.loads((run / "metrics.jsonl").read_text().splitlines()[0], parse_constant=pytest.fail)


def test_a_run_that_blows_up_keeps_its_last_good_checkpoint(llama, chats, tmp_path):
    run = tmp_path / "run"
    with pytest.raises(shoestring.ShoestringError, match="finite"):
        train(llama, chats, run, optimizer="sgd", lr=1e30, warmup=1, clip=0, steps=50, save_every=1, keep=1)
    (checkpoint,) = (run / "checkpoints").iterdir()
    assert checkpoint.name == "step-00000002"
    assert all(weight.isfinite().all() for weight in oracle.load(checkpoint).parameters())
    assert not (run / "model").exists()


def test_fp16_lowers_its_scale_until_it_learns(chats, tmp_path):
    model = save_tiny_model(tmp_path / "model", edit=lambda model: model.lm_head.weight.mul_(20))
    run = train(model, chats, tmp_path / "run", compute="fp16", steps=20, lr=1e-2)
    skipped, scales = column(run, "skipped_units"), column(run, "loss_scale")
    assert skipped[0] and not skipped[-1]
    assert scales[-1] == 2**16 / 2 ** sum(map(bool, skipped))
    assert column(run, "loss")[-1] < column(run, "loss")[0] - 1


@pytest.mark.parametrize("precision", ["exact", "compact"])
@pytest.mark.parametrize("compute", ["bf16", "fp16"])
def test_half_precision_compute_follows_the_oracle(llama, chats, tmp_path, precision, compute):
    run = train(llama, chats, tmp_path / "run", precision=precision, compute=compute)
    losses, norms, _ = oracle.train(llama, examples_by_step(llama, chats), adamw)
    assert column(run, "loss") == pytest.approx(losses, rel=2e-3)
    assert column(run, "grad_norm") == pytest.approx(norms, rel=2e-2)


@pytest.mark.parametrize("offload", ["none", "host", "disk"])
def test_tied_embeddings_stay_one_tensor(chats, tmp_path, offload):
    model = save_tiny_model(tmp_path / "model", tie_word_embeddings=True)
    held_out = write_chats(tmp_path / "held-out.jsonl", seed=1)
    run = train(
        model, chats, tmp_path / "run", steps=5, lr=1e-2, eps=1e-4, offload=offload, eval_data=held_out, holdout=None
    )
    steps = examples_by_step(model, chats)
    assert_matches(run, oracle.train(model, (steps * 2)[:5], lambda model: adamw(model, 1e-2, eps=1e-4)))
    tuned = oracle.load(run / "model")
    assert tuned.lm_head.weight is tuned.model.embed_tokens.weight
    everything = [example for step in examples_by_step(model, held_out) for example in step]
    assert column(run, "eval_loss")[-1] == pytest.approx(oracle.mean_loss(tuned, everything).item(), rel=1e-5)


def test_compiled_blocks_loss_and_update_match_the_oracle(tmp_path):
    model = save_tiny_model(tmp_path / "model", hidden_size=64, head_dim=16, num_hidden_layers=3)
    data = write_pairs(tmp_path / "full.jsonl", [("?" * count, "!" * (42 - count)) for count in range(1, 13)])
    torch.compiler.reset()
    graphs = torch._dynamo.utils.counters["stats"]
    graphs.clear()
    run = train(model, data, tmp_path / "run", compile="on", offload="host", recompute="on", micro_batch=2)
    assert_matches(run, oracle.train(model, examples_by_step(model, data), adamw))
    assert 3 <= graphs["unique_graphs"] <= 3 + ON_GPU * 9  # blocks share one; a GPU has 3 for each kind of group


def test_a_parameter_group_updated_in_one_graph_matches_the_oracle(llama, chats, tmp_path, monkeypatch):
    """As on a GPU. The graphs are traced whole, but no code is generated."""
    compile, graphs = torch.compile, []

    def tracing(function, dynamic):
        return compile(
            function, dynamic=dynamic, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph
        )

    monkeypatch.setattr(torch, "compile", tracing)
    monkeypatch.setattr(
        engine, "Kernels", lambda plan: kernels.Kernels(replace(plan, device="cuda", compiles_update=True))
    )
    monkeypatch.setattr(
        engine, "Head", lambda model, plan, ours: objective.Head(model, replace(plan, compiles_update=True), ours)
    )
    torch.compiler.reset()
    run = train(llama, chats, tmp_path / "run", schedule="linear", clip=0.1, weight_decay=0.1, offload="host")
    torch.compiler.reset()
    expected = oracle.train(
        llama,
        examples_by_step(llama, chats),
        lambda model: adamw(model, weight_decay=0.1),
        clip=0.1,
        make_schedule=lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 3),
    )
    assert_matches(run, expected)
    assert len(graphs) == 1 + 3 * 3  # the loss; the norm, the scalars and the update of each kind of group


@pytest.mark.parametrize(
    ("is_on_in_config", "router_loss", "weight"), [(False, None, 0.0), (True, None, 0.9), (False, 0.2, 0.2)]
)
def test_a_router_loss_applies_as_in_transformers_or_as_asked(chats, tmp_path, is_on_in_config, router_loss, weight):
    model = save_tiny_model(
        tmp_path / "model", "mixtral", router_aux_loss_coef=0.9, output_router_logits=is_on_in_config
    )
    meant = save_tiny_model(tmp_path / "meant", "mixtral", router_aux_loss_coef=weight, output_router_logits=True)
    run = train(model, chats, tmp_path / "run", router_loss=router_loss)
    assert_matches(run, oracle.train(meant, examples_by_step(model, chats), adamw))


def test_a_router_loss_for_a_dense_model_says_that_it_changes_nothing(llama, chats, tmp_path, capsys):
    train(llama, chats, tmp_path / "run", router_loss=0.1, steps=1)
    assert "--router-loss changes nothing" in capsys.readouterr().err
