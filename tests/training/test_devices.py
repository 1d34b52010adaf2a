"""Cards, drivers and builds that are not here, played by stubs for the answers that torch would give."""

import gc
import importlib.machinery
import importlib.util
import os
import platform
import shutil
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass, field, replace
from types import ModuleType, SimpleNamespace

import oracle
import pytest
import torch
from runs import ON_GPU, adamw, assert_matches, column, examples_by_step, train
from tiny import save_tiny_model
from torch.nn.attention.flex_attention import flex_attention
from transformers import AutoConfig, AutoModelForCausalLM, Gemma2Config, Gemma3TextConfig, Qwen3Config
from transformers.integrations import flex_attention as transformers_flex

import shoestring
from shoestring.config import Config
from shoestring.engine.offload import CopyStreams, Disk
from shoestring.modeling import attention
from shoestring.training import resume, setup

pytestmark = pytest.mark.skipif(ON_GPU, reason="the stubs would hide a real GPU from torch")

MIB, GIB = 2**20, 2**30
CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]
CUDA_12 = ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"]
ROCM = ["gfx90a", "gfx942", "gfx1030", "gfx1100", "gfx1201"]
SHAPES = {
    "qwen3-1.7b": Qwen3Config(
        hidden_size=2048,
        intermediate_size=6144,
        num_hidden_layers=28,
        num_attention_heads=16,
        num_key_value_heads=8,
        head_dim=128,
        tie_word_embeddings=True,
    ),
    "gemma": Gemma3TextConfig(num_hidden_layers=6, head_dim=256),
    "wide-heads": Gemma2Config(num_hidden_layers=4, head_dim=512),
}


@dataclass(frozen=True)
class Card:
    name: str
    capability: tuple[int, int]
    memory_gib: int
    shared_memory_bytes: int = 0
    amd_architecture: str = ""
    build: list[str] = field(default_factory=CUDA_13.copy)


GTX_1080 = Card("GTX 1080", (6, 1), 8, 49_152)
T4 = Card("Tesla T4", (7, 5), 15, 65_536)
A100 = Card("A100", (8, 0), 40, 166_912)
RTX_3090 = Card("RTX 3090", (8, 6), 24, 101_376)
RTX_4090 = Card("RTX 4090", (8, 9), 24, 101_376)
RTX_5090 = Card("RTX 5090", (12, 0), 32, 101_376)
RX_6700 = Card("RX 6700", (10, 3), 12, amd_architecture="gfx1031", build=ROCM)
RX_7900 = Card("RX 7900", (11, 0), 24, amd_architecture="gfx1100", build=ROCM)
MI_250 = Card("MI250", (9, 0), 64, amd_architecture="gfx90a:sramecc+:xnack-", build=ROCM)
MI_300 = Card("MI300", (9, 4), 192, amd_architecture="gfx942:sramecc+:xnack-", build=ROCM)


@pytest.fixture(scope="module")
def configs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("configs")
    for name, config in SHAPES.items():
        config.save_pretrained(folder / name)
    return folder


@pytest.fixture
def install(monkeypatch, llama):
    """Returns a function that makes torch report a card. Plans can be made for it, but nothing can run on it."""
    shoestring.plan(llama)  # whatever asks torch about GPUs as it is imported must get the true answer
    monkeypatch.setattr(os, "environ", {name: value for name, value in os.environ.items() if "ALLOC_CONF" not in name})
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1000 * GIB))
    real_find_spec = importlib.util.find_spec

    def install(card, count=1, triton=True, nccl=True, flash=True):
        is_amd = bool(card.amd_architecture)
        properties = SimpleNamespace(
            gcnArchName=card.amd_architecture, shared_memory_per_block_optin=card.shared_memory_bytes
        )
        answers = {
            "is_available": True,
            "device_count": count,
            "get_device_name": card.name,
            "get_device_capability": card.capability,
            "get_device_properties": properties,
            "get_arch_list": card.build,
            "is_bf16_supported": is_amd or card.capability >= (8, 0),
            "mem_get_info": ((card.memory_gib * GIB) - 400 * MIB, card.memory_gib * GIB),
            "memory_reserved": 0,
        }
        for name, answer in answers.items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
        monkeypatch.setattr(torch.version, "hip", "7.0" if is_amd else None)
        monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: flash)
        monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: nccl)

        def find_spec(name, *rest):
            if name != "triton":
                return real_find_spec(name, *rest)
            return importlib.machinery.ModuleSpec(name, None) if triton else None

        monkeypatch.setattr(importlib.util, "find_spec", find_spec)

    return install


def test_a_t4_keeps_qwen3_off_colabs_disk(configs, install):
    install(T4)
    estimate = shoestring.plan(configs / "qwen3-1.7b", host_memory="11GiB")
    plan = estimate.plan
    assert (plan.precision, plan.compute, plan.attention) == ("compact", "fp16", "default")
    assert estimate.fits and estimate.memory.disk_bytes == 0
    assert plan.repeats_kv
    # torch would run an update of bf16 weights uncompiled there, on whole tensors and without a word to the plan.
    assert plan.compiles_blocks and not plan.compiles_update


def test_gemma_computes_in_fp32_on_a_card_without_bf16(configs, install):
    install(T4)
    assert shoestring.plan(configs / "gemma").plan.compute == "fp32"


@pytest.mark.parametrize(
    ("card", "flash", "compute", "repeats"),
    [(RTX_3090, True, "auto", False), (RTX_3090, False, "auto", True), (RTX_3090, True, "fp32", True)],
)
def test_keys_and_values_are_repeated_wherever_the_flash_kernel_cannot_run(
    llama, install, card, flash, compute, repeats
):
    install(card, flash=flash)
    assert shoestring.plan(llama, compute=compute, compile="off").plan.repeats_kv == repeats


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_repeated_keys_and_values_learn_the_same(chats, tmp_path, monkeypatch, family):
    """Gemma's sliding window brings a mask, with which transformers would repeat them too."""
    model = save_tiny_model(tmp_path / "model", family)
    expected = oracle.train(model, examples_by_step(model, chats), adamw)
    make_plan, sdpa, heads = setup.make_plan, torch.nn.functional.scaled_dot_product_attention, set()

    def counting_sdpa(query, key, *rest, **options):
        heads.add((query.shape[1], key.shape[1]))
        return sdpa(query, key, *rest, **options)

    def plan_as_for_a_t4(*arguments):
        monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", counting_sdpa)
        return replace(make_plan(*arguments), repeats_kv=True)

    monkeypatch.setattr(setup, "make_plan", plan_as_for_a_t4)
    assert_matches(train(model, chats, tmp_path / "run"), expected)
    assert heads == {(4, 4)}


def test_a_model_with_sparse_attention_keeps_its_own_function():
    pytest.importorskip("transformers.models.minimax_m3_vl")
    config = AutoConfig.for_model("minimax_m3_vl_text", num_hidden_layers=1, layer_types=["indexed_attention"])
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    assert not attention.can_split_documents(model) and not attention.can_flex(model)


def test_compact_weights_learn_under_fp16_as_under_fp32(llama, chats, tmp_path):
    half, full = (train(llama, chats, tmp_path / name, precision="compact", compute=name) for name in ("fp16", "fp32"))
    assert column(half, "loss") == pytest.approx(column(full, "loss"), abs=2e-3)
    assert column(half, "grad_norm") == pytest.approx(column(full, "grad_norm"), rel=1e-2)


@pytest.mark.parametrize(
    ("card", "model", "compute", "tile"),
    [
        (RTX_3090, "qwen3-1.7b", "bf16", 0),
        (RTX_3090, "qwen3-1.7b", "fp32", 32),
        (RTX_4090, "gemma", "bf16", 32),
        (RTX_5090, "gemma", "bf16", 32),
        (A100, "gemma", "bf16", 0),
        (RTX_4090, "wide-heads", "bf16", 16),
        (RTX_4090, "wide-heads", "fp32", None),
    ],
)
def test_flex_attentions_tiles_fit_the_cards_shared_memory(configs, install, card, model, compute, tile):
    install(card)
    plan = shoestring.plan(configs / model, compute=compute, compile="on", batch_tokens=2048).plan
    assert plan.compiles_blocks
    assert (plan.flex_tile if plan.attention == "flex" else None) == tile


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
def test_the_planned_tiles_reach_the_kernel(tmp_path, monkeypatch):
    model, ids, asked = oracle.load(save_tiny_model(tmp_path, head_dim=16)), torch.arange(20)[None], []

    def uncompiled_flex(*tensors, training, kernel_options, **options):
        asked.append(kernel_options)
        return flex_attention(*tensors, kernel_options=kernel_options, **options)

    monkeypatch.setattr(transformers_flex, "compile_friendly_flex_attention", uncompiled_flex)
    with torch.no_grad(), torch.compiler.set_stance("eager_on_recompile"):
        expected = model(ids).logits
        attention.use_attention(model, "flex")
        attention.adapt_attention(model, flex_tile=32, repeats_kv=False)
        torch.testing.assert_close(model(ids).logits, expected)
    assert len(asked) == 2
    assert [size for name, size in asked[0].items() if "BLOCK" in name] == [32] * 6
    assert (asked[0]["fwd_num_stages"], asked[0]["bwd_num_stages"]) == (2, 1)


def test_without_triton_nothing_is_planned_as_compiled(configs, install):
    install(RTX_4090, triton=False)
    plan = shoestring.plan(configs / "qwen3-1.7b", compile="on").plan
    assert (plan.compiles_blocks, plan.compiles_update, plan.attention) == (False, False, "default")


def test_a_cpu_without_a_compiler_knows_it_while_planning(llama, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    estimate = shoestring.plan(llama, compile="on")
    assert not estimate.plan.compiles_update
    assert "compiles nothing, since that needs a C++ compiler" in "\n".join(estimate.lines())


def test_a_resume_on_another_card_does_not_keep_kernels_that_it_lacks(configs, install):
    install(RTX_3090)
    first = shoestring.plan(configs / "gemma", compile="on", batch_tokens=2048)
    assert resume.reuse_saved_plan(first, vars(first.plan), first.placement).plan == first.plan
    install(RTX_3090, triton=False)
    second = shoestring.plan(configs / "gemma", compile="on", batch_tokens=2048)
    plan = resume.reuse_saved_plan(second, vars(first.plan), first.placement).plan
    assert (plan.compiles_blocks, plan.attention, plan.micro_rows) == (False, "default", first.plan.micro_rows)


def test_two_gpus_without_nccl_train_on_one_and_refuse_two_workers(llama, chats, tmp_path, install):
    install(RTX_3090, count=2, nccl=False)
    assert shoestring.plan(llama).plan.replicas == 1
    assert "NCCL" in shoestring.plan(llama, workers=2).refusal()
    with pytest.raises(shoestring.UserError, match="NCCL"):
        train(llama, chats, tmp_path / "run", workers=2)


def test_a_plan_for_more_workers_than_gpus_does_not_fit(llama, install):
    install(RTX_3090, count=2)
    assert shoestring.plan(llama).plan.replicas == 2
    assert not shoestring.plan(llama, workers=4).fits
    assert shoestring.plan(llama, workers=4, gpu_memory="23GiB", host_memory="64GiB").fits  # for another machine


@pytest.mark.parametrize(("card", "has_fp8"), [(RX_7900, False), (MI_250, False), (MI_300, True), (RTX_4090, True)])
def test_fp8_follows_the_architecture(llama, install, monkeypatch, card, has_fp8):
    install(card)
    monkeypatch.setitem(sys.modules, "torchao.float8", ModuleType("float8"))
    if has_fp8:
        assert shoestring.plan(llama, compute="fp8").plan.fp8
    else:
        with pytest.raises(shoestring.UserError, match="fp8 needs"):
            shoestring.plan(llama, compute="fp8")


@pytest.mark.parametrize(("card", "name"), [(GTX_1080, "sm_61"), (RX_6700, "gfx1031")])
def test_a_card_that_the_build_has_no_kernels_for_is_refused(llama, install, card, name):
    install(card)
    with pytest.raises(shoestring.UserError, match=f"no kernels for the {card.name} \\({name}\\).*--device cpu"):
        shoestring.plan(llama)
    assert shoestring.plan(llama, device="cpu").fits


def test_pascal_trains_in_fp32_and_uncompiled_on_a_build_that_has_its_kernels(llama, install):
    install(replace(GTX_1080, build=CUDA_12))
    plan = shoestring.plan(llama, compile="on").plan
    assert (plan.compute, plan.compiles_update, plan.compiles_blocks) == ("fp32", False, False)


@pytest.mark.parametrize(
    ("system", "release", "expected"),
    [
        ("linux", "6.8.0-45-generic", "expandable_segments:True"),
        ("linux", "6.6.87.2-microsoft-standard-WSL2", None),
        ("win32", "11", None),
    ],
)
def test_expandable_segments_are_left_off_on_windows_and_wsl(llama, install, monkeypatch, system, release, expected):
    install(RTX_3090)
    monkeypatch.setattr(platform, "release", lambda: release)
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(sys, "platform", system)
        setup.detect(Config.load().placement)
    assert os.environ.get("PYTORCH_CUDA_ALLOC_CONF") == expected


class CappedDriver:
    """Pins up to a cap. As in CUDA, a refusal stays as the last error until the launch of a kernel raises it."""

    def __init__(self, cap_bytes):
        self.cap_bytes, self.pinned, self.last_error = cap_bytes, {}, 0

    def cudaHostRegister(self, address, count_bytes, _flags):
        if sum(self.pinned.values()) + count_bytes > self.cap_bytes:
            self.last_error = 2
            return 2
        self.pinned[address] = count_bytes
        return 0

    def cudaHostUnregister(self, address):
        del self.pinned[address]

    def check(self, status):
        if status:
            raise RuntimeError("CUDA error: out of memory")

    def launch(self, *_, **__):
        status, self.last_error = self.last_error, 0
        self.check(status)


@pytest.fixture
def driver(monkeypatch):
    driver = CappedDriver(cap_bytes=200 * MIB)
    monkeypatch.setattr(torch.cuda, "cudart", lambda: driver)
    monkeypatch.setattr(torch.cuda, "check_error", driver.check)
    monkeypatch.setattr(torch, "ones", driver.launch)
    for name in ("Stream", "synchronize"):
        monkeypatch.setattr(torch.cuda, name, lambda _device: None)
    yield driver
    gc.collect()  # buffers are unpinned as they are freed, which must happen while the stubs are in place


def test_a_cap_on_pinned_memory_is_not_taken_for_the_gpus_memory(driver, capsys):
    streams = CopyStreams(torch.device("cuda", 0))
    buffers = [streams.host_buffer(32 * MIB) for _ in range(9)]
    assert all(len(buffer) == 32 * MIB and not buffer.any() for buffer in buffers)
    driver.launch()  # the next kernel finds no error waiting
    assert sum(driver.pinned.values()) == 64 * MIB  # which leaves torch room to pin its own
    assert capsys.readouterr().err.count("unpinned") == 1
    buffers.clear()
    assert not driver.pinned


def test_the_disks_thread_uses_its_workers_gpu(driver, tmp_path, monkeypatch):
    chosen = {}
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: chosen.update({threading.get_ident(): device}))
    Disk(CopyStreams(torch.device("cuda", 1)), tmp_path).new_buffer(4096).contents()
    assert list(chosen.values()) == [torch.device("cuda", 1)]
    assert threading.get_ident() not in chosen


@pytest.mark.parametrize("call", ["train", "eval", "interrupted"])
def test_the_allocators_cap_ends_with_the_call(llama, chats, tmp_path, monkeypatch, call):
    fractions, enforce = [0.9], setup.enforce

    def enforce_as_on_a_gpu(hardware):
        enforce(replace(hardware, device="cuda", gpu_budget_bytes=4 * GIB))
        if call == "interrupted":
            raise KeyboardInterrupt

    monkeypatch.setattr(setup, "enforce", enforce_as_on_a_gpu)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (16 * GIB, 16 * GIB))
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda: None)
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda: fractions[-1])
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", fractions.append)
    with suppress(KeyboardInterrupt):
        if call == "eval":
            shoestring.eval(llama, chats)
        else:
            train(llama, chats, tmp_path / "run", steps=1)
    assert min(fractions) < 0.25 and fractions[-1] == 0.9
