"""What the engine really moves and compiles in a step, against what the plan prices."""

import math
from collections import Counter
from dataclasses import replace

import pytest
import torch
from runs import SEQ_LEN, train, write_pairs
from tiny import save_tiny_model

import shoestring
from shoestring import device
from shoestring.engine.engine import Engine
from shoestring.engine.offload import DiskBuffer, PinnedBuffer
from shoestring.optim.rules import UpdateArgs
from shoestring.planner import timing
from shoestring.training import setup

BLOCKS = 6
LAYERS = BLOCKS + 2  # The embedding and the head are layers too.
ROWS = 4
WEIGHTS = {"offloaded_weights": LAYERS}
EVERYTHING = WEIGHTS | {"offloaded_states": LAYERS, "offloaded_inputs": BLOCKS}
PARTLY_ON_DISK = EVERYTHING | {"weights_on_disk": 4, "states_on_disk": LAYERS, "inputs_on_disk": 2}
ONE_GROUP = {"micro_rows": 1, "microbatches_per_group": ROWS}
FOUR_GROUPS = {"micro_rows": 1, "microbatches_per_group": 1}
LOWER_LAYERS_FROZEN = {"freeze_names": ["*embed*", "*.0.*", "*.1.*", "*.mlp.*"]}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Their matrices are just wide enough for the compiled update."""
    folder = tmp_path_factory.mktemp("models")
    sizes = {"num_hidden_layers": BLOCKS, "hidden_size": 64, "intermediate_size": 64}
    return {
        "untied": save_tiny_model(folder / "untied", tie_word_embeddings=False, **sizes),
        "tied": save_tiny_model(folder / "tied", tie_word_embeddings=True, **sizes),
        "experts": save_tiny_model(folder / "experts", "mixtral", **sizes),
    }


@pytest.fixture
def full_rows(tmp_path):
    return write_pairs(tmp_path / "full.jsonl", [("?" * count, "!" * (42 - count)) for count in range(1, ROWS + 1)])


def count_transfers(monkeypatch, method):
    """Returns a counter of the bytes that move during that method of the engine, by direction and by kind of buffer."""
    moved = Counter()
    engine_method = getattr(Engine, method)

    def counting(kind, direction):
        move = getattr(kind, direction)

        def counted_move(buffer, tensor):
            moved[direction] += tensor.nbytes
            moved[kind, direction] += tensor.nbytes
            return move(buffer, tensor)

        return counted_move

    def counted_method(*arguments):
        with monkeypatch.context() as patch:
            for kind in (PinnedBuffer, DiskBuffer):
                patch.setattr(kind, "load", counting(kind, "load"))
                patch.setattr(kind, "save", counting(kind, "save"))
            return engine_method(*arguments)

    monkeypatch.setattr(Engine, method, counted_method)
    return moved


def record_plans(monkeypatch, changes):
    """Applies the changes to every plan, and returns a list that receives each with its workload."""
    make_plan = setup.make_plan
    made = []

    def changed_plan(workload, *arguments):
        plan = replace(make_plan(workload, *arguments), **changes)
        made.append((workload, plan))
        return plan

    monkeypatch.setattr(setup, "make_plan", changed_plan)
    return made


@pytest.mark.parametrize(
    ("model", "settings", "changes"),
    [
        ("untied", {}, WEIGHTS | FOUR_GROUPS),
        ("untied", {}, {"offloaded_weights": 3} | FOUR_GROUPS),
        ("tied", {"precision": "compact"}, EVERYTHING | FOUR_GROUPS),
        ("tied", {}, EVERYTHING | ONE_GROUP),
        ("untied", {}, PARTLY_ON_DISK | FOUR_GROUPS),
        ("untied", {"clip_by": "model"}, EVERYTHING | ONE_GROUP | {"offloads_gradients": True}),
        ("untied", LOWER_LAYERS_FROZEN, EVERYTHING | FOUR_GROUPS),
        # These plans are the planner's own.
        ("tied", {"offload": "disk", "precision": "compact", "micro_batch": 1}, {}),
        ("untied", {"offload": "disk", "clip_by": "model", "recompute": "on"}, {}),
        ("untied", {"offload": "disk", "optimizer": "sgd"} | LOWER_LAYERS_FROZEN, {}),
    ],
)
def test_the_plan_prices_the_bytes_that_a_step_moves(
    models, full_rows, tmp_path, monkeypatch, model, settings, changes
):
    made = record_plans(monkeypatch, changes)
    moved = count_transfers(monkeypatch, "step")
    train(models[model], full_rows, tmp_path / "run", steps=1, device="cpu", **settings)
    ((workload, plan),) = made

    # On a machine that computes at once and moves one byte a second, a step's seconds are its bytes.
    priced_bytes = timing.step_seconds(workload, plan, device.Speed(math.inf, math.inf, 1.0))
    assert priced_bytes == pytest.approx(moved["load"] + moved["save"], rel=0.01)
    assert timing.bus_traffic(workload, plan).out_bytes == pytest.approx(moved["save"], rel=0.01)

    disk = timing.disk_traffic(workload, plan)
    assert plan.uses_disk == (moved[DiskBuffer, "load"] > 0)
    assert disk.forward_in_bytes + disk.backward_in_bytes == pytest.approx(moved[DiskBuffer, "load"], rel=0.01)
    assert disk.out_bytes == pytest.approx(moved[DiskBuffer, "save"], rel=0.01)


@pytest.mark.parametrize("model", ["untied", "tied"])
def test_the_plan_prices_the_bytes_that_an_evaluation_reads(models, full_rows, monkeypatch, model):
    made = record_plans(monkeypatch, {})
    moved = count_transfers(monkeypatch, "eval_step")
    shoestring.eval(models[model], full_rows, seq_len=SEQ_LEN, device="cpu", offload="disk")
    ((workload, plan),) = made
    assert timing.disk_traffic(workload, plan).total_bytes == pytest.approx(moved[DiskBuffer, "load"], rel=0.01)
    assert moved["load"] > 0 and moved["save"] == 0


@pytest.fixture
def compiled(monkeypatch):
    """Replaces the compiler with a counter of what passes through compiled functions."""
    seen = Counter()

    def counting_compile(function, **_options):
        def run(*arguments):
            first, last = arguments[0], arguments[-1]
            if isinstance(first, torch.nn.Module):
                seen["block passes"] += 1
            elif isinstance(first, torch.Tensor):
                seen["scored tokens"] += len(first)
            elif isinstance(last, UpdateArgs):
                seen["updated values"] += last.param.numel()
            elif isinstance(last[0], UpdateArgs):
                seen["fused groups"] += 1
                seen["updated values"] += sum(args.param.numel() for args in last)
            return function(*arguments)

        return run

    monkeypatch.setattr(torch, "compile", counting_compile)
    return seen


@pytest.mark.parametrize(
    ("model", "settings", "compiles_blocks", "compiles_update"),
    [
        ("untied", {"compile": "off"}, False, False),
        ("untied", {"compile": "auto"}, False, False),  # One step cannot repay the compiler.
        ("untied", {"compile": "on"}, True, True),
        ("tied", {"compile": "on", "offload": "disk", "micro_batch": 2, "precision": "compact"}, True, True),
        ("untied", {"compile": "on", "freeze_names": "*.mlp.*"}, True, True),
        ("untied", {"compile": "on", "pack": True, "seq_len": 2 * SEQ_LEN}, False, True),  # It attends by document.
        ("experts", {"compile": "on"}, False, True),
    ],
)
def test_the_engine_compiles_what_the_plan_says(
    models, full_rows, tmp_path, monkeypatch, compiled, model, settings, compiles_blocks, compiles_update
):
    made = record_plans(monkeypatch, {})
    train(models[model], full_rows, tmp_path / "run", steps=1, device="cpu", **settings)
    ((workload, plan),) = made
    assert (plan.compiles_blocks, plan.compiles_update) == (compiles_blocks, compiles_update)

    microbatches = ROWS // plan.micro_rows
    assert compiled["block passes"] == (BLOCKS * microbatches if compiles_blocks else 0)
    examples = shoestring.preview(models[model], full_rows, seq_len=SEQ_LEN).examples()
    scored_tokens = sum(sum(scored) for _, _, scored in examples)
    assert compiled["scored tokens"] == (scored_tokens if compiles_update else 0)
    # Only vectors, such as the norms' weights, are too small to be worth a compiled update.
    assert compiled["updated values"] == pytest.approx(workload.trained_parameters if compiles_update else 0, rel=0.02)
    assert compiled["fused groups"] == 0


def test_a_backend_that_fuses_the_update_takes_each_group_in_one_call(
    models, full_rows, tmp_path, monkeypatch, compiled
):
    monkeypatch.setattr(device.CpuBackend, "fuses_group_update", True)
    made = record_plans(monkeypatch, {})
    train(models["untied"], full_rows, tmp_path / "run", steps=1, device="cpu", compile="on")
    ((workload, plan),) = made
    assert plan.fuses_group_update
    assert (compiled["fused groups"], compiled["updated values"]) == (LAYERS, workload.trained_parameters)
