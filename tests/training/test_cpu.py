"""The shortcuts that only a CPU takes change no result, and keep to the plan's memory."""

import platform
import subprocess
import sys
from types import SimpleNamespace

import oracle
import pytest
import torch
import torch.nn.functional as F
from runs import PLAIN, adamw, assert_matches, column, examples_by_step, train, weights
from tiny import VOCABULARY, save_tiny_model
from transformers import AttentionInterface

import shoestring
from shoestring import device
from shoestring.engine import objective, params
from shoestring.modeling import attention
from shoestring.optim import rules

# In a process of its own, since what malloc does depends on all that went before.
HEAP_SCRIPT = """
import psutil
from shoestring.device import MallocPolicy

def step(mebibytes):
    blocks = [b"x" * 2**20 for _ in range(mebibytes)]
    del blocks
    malloc.hand_back_excess()
    print((psutil.Process().memory_info().rss - start) // 2**20)

start = psutil.Process().memory_info().rss
malloc = MallocPolicy("cpu", 300 * 2**20)
with malloc.caching():
    step(200), step(400), step(200)
step(0), step(200)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's malloc is told")
def test_freed_memory_is_kept_up_to_a_limit_and_only_during_a_run():
    printed = subprocess.run([sys.executable, "-c", HEAP_SCRIPT], check=True, capture_output=True).stdout
    assert [int(kept) for kept in printed.split()] == pytest.approx([200, 0, 200, 0, 0], abs=10)


def test_freed_memory_is_kept_only_where_the_budget_has_room(llama):
    def plan(**settings):
        return shoestring.plan(llama, device="cpu", **{"host_memory": "8GiB", "compile": "off"} | settings)

    roomy = plan()
    assert roomy.memory.host["working memory"] < roomy.reusable_bytes < roomy.memory.host_bytes
    tight = plan(host_memory=roomy.memory.host_bytes)
    assert tight.fits and not tight.reusable_bytes and not plan(offload="disk").reusable_bytes
    assert not shoestring.plan(llama, gpu_memory="8GiB").reusable_bytes


@pytest.mark.parametrize(("family", "compute"), [("llama", "fp32"), ("gemma2", "fp32"), ("gemma2", "bf16")])
def test_a_large_vocabulary_stays_within_the_planned_ram(tmp_path, family, compute):
    model, text = save_tiny_model(tmp_path / "model", family, vocab_size=2**17), tmp_path / "note.txt"
    text.write_text("The quick brown fox jumps over the lazy dog. " * 50)
    settings = PLAIN | {"seq_len": 256, "batch_tokens": 1024, "steps": 1, "compute": compute, "device": "cpu"}
    budget = shoestring.plan(model, text, **settings).memory.host_bytes
    job = settings | {"model": str(model), "data": str(text), "out": "run", "host_memory": budget}
    subprocess.run([sys.executable, "-c", f"import shoestring; shoestring.train(**{job})"], cwd=tmp_path, check=True)
    assert 0.7 * budget < max(column(tmp_path / "run", "host_bytes")) < budget


def test_a_loss_and_gradients_summed_in_slices_match_the_oracle(llama, chats, tmp_path, monkeypatch):
    for module in (objective, params):
        monkeypatch.setattr(module, "CPU_SLICE_VALUES", 3 * VOCABULARY)
    run = train(llama, chats, tmp_path / "run", micro_batch=1, device="cpu")
    assert_matches(run, oracle.train(llama, examples_by_step(llama, chats), adamw))


def test_the_norm_of_large_gradients_in_bf16_is_that_in_double():
    torch.manual_seed(0)
    gradients = [torch.randn(shape).bfloat16() for shape in ((3, 400, 700), (2, 300_000), (900,), ())]
    expected = sum(gradient.double().square().sum() for gradient in gradients)
    assert rules.squared_norm_in_slices(gradients).item() == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize("compiles", ["off", "on"])
def test_slices_do_not_change_the_update(chats, tmp_path, monkeypatch, compiles):
    model = save_tiny_model(tmp_path / "model", hidden_size=64, intermediate_size=128)
    settings = {"precision": "compact", "device": "cpu", "compile": compiles, "pack": True, "seq_len": 256}
    whole = train(model, chats, tmp_path / "whole", **settings)
    monkeypatch.setattr(device.CpuBackend, "update_slice_values", 1000)
    monkeypatch.setattr(device.CpuBackend, "compiled_update_slice_values", 1000)
    sliced = train(model, chats, tmp_path / "sliced", **settings)
    torch.testing.assert_close(weights(sliced), weights(whole), rtol=0, atol=0)


@pytest.mark.parametrize("autocast", [False, True])
def test_short_and_long_documents_in_bf16_match_attention_in_double(autocast):
    torch.manual_seed(0)
    document = torch.repeat_interleave(torch.tensor([20, 30, 100, 250, 80]))
    mask = (document[:, None] == document).tril()[None, None]
    tensors = [torch.randn(1, heads, len(document), 16).bfloat16().requires_grad_() for heads in (4, 2, 2)]
    upstream, module = torch.randn(1, len(document), 4, 16).bfloat16(), SimpleNamespace(num_key_value_groups=2)
    with torch.autocast("cpu", enabled=autocast):
        given = [tensor.float() if autocast else tensor for tensor in tensors]
        output = AttentionInterface()[attention.DOCUMENTS](module, *given, mask)[0]
    expected = F.scaled_dot_product_attention(*(t.double() for t in tensors), mask, enable_gqa=True).transpose(1, 2)
    assert output.dtype == torch.bfloat16
    ours, exact = ((each, *torch.autograd.grad(each, tensors, upstream.to(each))) for each in (output, expected))
    for found, wanted in zip(ours, exact, strict=True):
        assert (found.double() - wanted).norm() < 2**-7 * wanted.norm()


def test_the_fastest_fp32_products_keep_fp32s_digits(llama, chats):
    torch.manual_seed(0)
    left, right, setting = torch.randn(512, 576), torch.randn(1536, 576), torch.backends.mkldnn.matmul.fp32_precision
    with device.fastest_fp32_products():
        found = F.linear(left, right)
    expected = F.linear(left.double(), right.double())
    assert (found - expected).norm() < 1e-6 * expected.norm()
    shoestring.eval(llama, chats, seq_len=PLAIN["seq_len"], device="cpu")
    assert torch.backends.mkldnn.matmul.fp32_precision == setting
