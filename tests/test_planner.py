import json
import random
import shutil
from dataclasses import replace

import psutil
import pytest
import torch
from runs import PLAIN, assert_same, command, train
from tiny import save_tiny_model
from transformers import GPTJConfig, LlamaConfig

import shoestring
from shoestring.config.settings import MemoryConfig
from shoestring.engine.engine import Engine
from shoestring.planner import hardware
from shoestring.planner.memory import memory
from shoestring.planner.plan import Plan, select_offloaded
from shoestring.planner.search import fits, make_plan
from shoestring.training import run as training_run

GIB = 2**30
LLAMA_3 = {"vocab_size": 128256, "num_key_value_heads": 8, "max_position_embeddings": 131072}
SHAPES = {
    "8b": LlamaConfig(
        hidden_size=4096, intermediate_size=14336, num_hidden_layers=32, num_attention_heads=32, **LLAMA_3
    ),
    "70b": LlamaConfig(
        hidden_size=8192, intermediate_size=28672, num_hidden_layers=80, num_attention_heads=64, **LLAMA_3
    ),
    "gpt-j-6b": GPTJConfig(n_embd=4096, n_layer=28, n_head=16, rotary_dim=64, vocab_size=50400),
}


@pytest.fixture(autouse=True)
def free_disk(monkeypatch):
    """A gigabyte, unless a test sets it, so that no plan depends on this machine's disk."""
    usage = shutil.disk_usage(".")

    def set_free(count_bytes):
        monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=count_bytes))

    set_free(GIB)
    return set_free


@pytest.fixture(scope="module")
def configs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("configs")
    for name, config in SHAPES.items():
        config.save_pretrained(folder / name)
    return folder


@pytest.mark.parametrize(
    ("name", "billions", "fitting"), [("8b", 8.03, True), ("gpt-j-6b", 6.05, True), ("70b", 70.55, False)]
)
def test_what_fits_a_24_gb_card_with_32_gb_of_ram(configs, capsys, name, billions, fitting):
    status, printed, _ = command(
        capsys, "plan", configs / name, "--gpu-memory", "23GiB", "--host-memory", "28GiB", "--json"
    )
    plan = json.loads(printed)
    assert (status, plan["fits"], round(plan["parameters"] / 1e9, 2)) == (0, fitting, billions)
    assert (plan["gpu_bytes"] <= 23 * GIB and plan["host_bytes"] <= 28 * GIB and not plan["disk_bytes"]) == fitting
    assert plan["gpu_bytes"] + plan["host_bytes"] + plan["disk_bytes"] > 4.1 * plan["parameters"]


def test_a_70b_fits_with_the_disk_and_an_8b_leaves_it_alone(configs, free_disk):
    free_disk(1000 * GIB)
    large, small = (shoestring.plan(configs / name, gpu_memory="23GiB", host_memory="28GiB") for name in ("70b", "8b"))
    assert large.fits and large.memory.disk_bytes > 4.1 * large.profile.parameters - 51 * GIB
    assert small.fits and not small.memory.disk_bytes


def test_an_8b_reaches_rows_of_32768_tokens_in_23_gib(configs):
    rows = {"seq_len": 32768, "batch_tokens": 32768}
    assert shoestring.plan(configs / "8b", gpu_memory="23GiB", host_memory="48GiB", **rows).fits


def test_memory_to_spare_goes_to_resident_state_and_less_recomputation(configs):
    small, card, large = (
        shoestring.plan(configs / "8b", gpu_memory=f"{gib}GiB", host_memory="64GiB") for gib in (11, 23, 180)
    )
    assert small.fits and small.plan.offloaded_weights
    assert card.plan.offloaded_states and not card.plan.offloaded_weights
    assert not (large.plan.offloaded_states or large.plan.offloaded_inputs or large.plan.recomputed_blocks)


def test_every_block_offloads_its_share_and_the_embedding_last():
    blocks = [{f"{block}.small": 1, f"{block}.large": 5, f"{block}.middle": 4} for block in range(3)]
    groups = [{"embedding": 10}, *blocks, {}]
    assert [sorted(select_offloaded(groups, count)) for count in (0, 1)] == [[], ["0.large", "1.large"]]
    assert select_offloaded(groups, 2) == {"0.large", "1.large", "2.large", "0.middle", "1.middle"}
    assert select_offloaded(groups, 3) == {name for block in blocks for name in block}
    assert select_offloaded(groups, 4) == select_offloaded(groups, 5) == select_offloaded(groups, 3) | {"embedding"}


def test_a_refusal_names_the_shortfall_and_a_remedy_that_works(configs):
    budgets = {"gpu_memory": "23GiB", "host_memory": "28GiB"}
    refusal = shoestring.plan(configs / "8b", precision="exact", **budgets).refusal()
    assert (
        "more than the 1.0 GiB allowed" in refusal and "--precision compact" in refusal and "--disk-folder" in refusal
    )
    assert "more than the 28.0 GiB allowed" in shoestring.plan(configs / "70b", offload="host", **budgets).refusal()
    imported = shoestring.plan(configs / "8b", precision="exact", offload="host", **budgets).refusal()
    assert "with --offload left to the planner and --precision compact" in imported
    assert "--clip-by block" in shoestring.plan(configs / "8b", clip_by="model", **budgets).refusal()


def test_more_memory_never_stops_a_run_from_fitting(configs):
    estimate, rng = shoestring.plan(configs / "gpt-j-6b", gpu_memory="23GiB"), random.Random(0)
    outcomes = set()
    for _ in range(25):
        batch = replace(estimate.workload.batch, rows=rng.choice([1, 3, 8, 32]))
        workload = replace(estimate.workload, batch=batch, precision=rng.choice(["compact", "exact"]))
        machine = replace(
            estimate.hardware, gpu_budget_bytes=rng.randint(4, 48) * GIB, host_budget_bytes=rng.randint(8, 96) * GIB
        )
        plan = make_plan(workload, machine, MemoryConfig(), "bf16")
        outcomes.add(fitting := fits(workload, plan, machine))
        if fitting:
            assert memory(workload, plan).gpu_bytes <= machine.gpu_budget_bytes
            assert plan.micro_rows <= batch.rows
            larger = replace(machine, gpu_budget_bytes=machine.gpu_budget_bytes + 4 * GIB)
            assert fits(workload, make_plan(workload, larger, MemoryConfig(), "bf16"), larger)
    assert outcomes == {True, False}


def test_a_run_that_cannot_fit_is_refused_before_any_weight_loads(configs, llama, chats, tmp_path):
    with pytest.raises(shoestring.UserError, match="does not fit"):  # the folder holds no weights to load
        train(configs / "70b", chats, tmp_path / "run", tokenizer=llama, host_memory="8GiB")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("membership", "top", "names"),
    [
        ("0::/pod/job", "", ("memory.max", "memory.current", "inactive_file")),
        ("4:memory:/pod/job", "memory", ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")),
    ],
)
def test_container_limits_count(tmp_path, membership, top, names):
    (tmp_path / "cgroup").write_text(f"3:cpu:/elsewhere\n{membership}\n")
    for group, limit in (("pod", 1000), ("pod/job", "max")):
        folder = tmp_path / top / group
        folder.mkdir(parents=True)
        for name, text in {names[0]: limit, names[1]: 700, "memory.stat": f"anon 1\n{names[2]} 200"}.items():
            (folder / name).write_text(f"{text}\n")
    assert list(hardware.container_room_bytes(tmp_path / "cgroup", tmp_path)) == [500]


def test_a_container_limit_refuses_a_run(llama, chats, tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "container_room_bytes", lambda: [-(2**40)])
    with pytest.raises(shoestring.UserError, match="does not fit"):
        train(llama, chats, tmp_path / "run")


def test_running_out_of_gpu_memory_gives_a_smaller_plan(configs):
    estimate = shoestring.plan(configs / "8b", gpu_memory="23GiB", host_memory="64GiB")
    assert training_run.smaller(estimate).memory.gpu_bytes < 0.9 * estimate.memory.gpu_bytes
    with pytest.raises(shoestring.ShoestringError, match="no smaller plan"):
        for _ in range(30):
            estimate = training_run.smaller(estimate)


def test_a_first_step_that_runs_out_of_memory_starts_again_cleanly(llama, chats, tmp_path, monkeypatch, capsys):
    expected, real_step = train(llama, chats, tmp_path / "expected", holdout=0.2), Engine.step

    def step(engine, *args):
        outcome = real_step(engine, *args)  # some weights are already updated when it fails
        if not engine.plan.recomputed_blocks:
            raise torch.OutOfMemoryError
        return outcome

    monkeypatch.setattr(Engine, "step", step)
    monkeypatch.setattr(training_run, "smaller", lambda old: replace(old, plan=replace(old.plan, recomputed_blocks=2)))
    assert_same(train(llama, chats, tmp_path / "run", holdout=0.2), expected)
    assert "ran out of memory" in capsys.readouterr().err


def test_a_machine_with_no_compiler_still_trains(tmp_path, chats, capsys):
    model = save_tiny_model(tmp_path / "model", hidden_size=64)
    torch.compiler.reset()
    with torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",), "force_disable_caches": True}):
        run = train(model, chats, tmp_path / "run", compile="on", device="cpu")
    assert "Compiling failed" in capsys.readouterr().err
    assert_same(run, train(model, chats, tmp_path / "plain", device="cpu"))


def test_peak_memory_is_known_where_the_kernel_does_not_list_it(monkeypatch):
    monkeypatch.setattr(hardware.Path, "read_bytes", lambda _: b"VmRSS: 1 kB")
    assert hardware.peak_bytes("cpu")[1] > 100 * 2**20


def test_a_model_just_under_a_billion_parameters_is_named_plainly(configs):
    estimate = shoestring.plan(configs / "8b", gpu_memory="23GiB")
    workload = replace(estimate.workload, model=replace(estimate.profile, parameters=999_885_952))
    assert "1.00B parameters" in replace(estimate, workload=workload).lines()[0]


def test_blocks_that_cannot_be_compiled_do_not_count_towards_repaying_the_compiler(configs):
    estimate = shoestring.plan(configs / "8b", gpu_memory="23GiB", batch_tokens=2**19, steps=2)
    assert estimate.plan.compiles_blocks
    workload = replace(estimate.workload, model=replace(estimate.profile, routed=True))
    plan = make_plan(workload, estimate.hardware, estimate.placement, "bf16")
    assert not plan.compiles_blocks and not plan.compiles_update


def test_a_run_whose_folder_the_disk_cannot_hold_does_not_fit(llama, chats, tmp_path, capsys, free_disk):
    words = ("plan", llama, chats, "--out", tmp_path / "run")
    assert command(capsys, *words)[1].endswith("It fits.\n")
    free_disk(100_000)
    printed = command(capsys, *words)[1]
    assert "It fits" not in printed and "The run folder needs" in printed
    verdict = json.loads(command(capsys, *words, "--json")[1])
    assert not verdict["fits"] and verdict["run_folder_bytes"] > 100_000
    status, _, refusal = command(capsys, "train", *words[1:])
    assert status == 2 and refusal.splitlines()[-1].endswith(verdict["refusal"].removeprefix("This does not fit. "))


@pytest.mark.skipif(torch.cuda.is_available(), reason="the plan must be for a GPU that is not here")
def test_a_plan_for_another_machine_names_the_disk_that_it_needs(configs, tmp_path, capsys):
    words = ("plan", configs / "8b", "--gpu-memory", "23GiB", "--host-memory", "28GiB")
    assert "GiB of disk for the run folder" in command(capsys, *words)[1]
    assert "This does not fit" in command(capsys, *words, "--out", tmp_path / "run")[1]


def test_workers_that_have_yet_to_start_hold_no_ram(llama, chats, tmp_path, capsys, monkeypatch):
    memory = psutil.virtual_memory()
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory._replace(available=15 * GIB))
    monkeypatch.setattr(hardware, "container_room_bytes", list)
    words = ("plan", llama, "--device", "cpu", "--compute", "fp32", "--compile", "off", "--workers", 32)
    verdict = json.loads(command(capsys, *words, "--json")[1])
    assert verdict["host_bytes"] > 17 * GIB and not verdict["fits"]
    printed = command(capsys, *words)[1]
    assert "It fits" not in printed and "It would fit with --workers" in printed
    with pytest.raises(shoestring.UserError, match="does not fit: 32 workers"):
        train(llama, chats, tmp_path / "run", device="cpu", workers=32)


def test_a_checkpoint_is_planned_with_the_prediction_layer_that_it_carries(tmp_path):
    plain = shoestring.plan(save_tiny_model(tmp_path / "plain"), **PLAIN).workload
    carrying = shoestring.plan(save_tiny_model(tmp_path / "carrying", num_nextn_predict_layers=1), **PLAIN).workload
    block_values = sum(shape.numel() for shape in plain.model.shapes[1].values())
    joining_values = 2 * plain.model.width**2
    assert carrying.checkpoint_bytes - plain.checkpoint_bytes == 4 * (block_values + joining_values)
    assert carrying.result_bytes - plain.result_bytes == 4 * (block_values + joining_values)


def test_a_saved_plan_keeps_the_names_of_released_run_folders():
    sizes = {"seq_len": 64, "micro_rows": 1, "microbatches_per_group": 2, "head_tokens": 64}
    plan = Plan("cpu", "exact", "fp32", layerwise=True, offloaded_states=3, **sizes)
    saved = json.loads(json.dumps(plan.as_saved()))
    assert (saved["attention"], saved["splits"], saved["wave_size"], saved["parked_states"]) == ("own", True, 2, 3)
    assert Plan.from_saved(saved) == plan
