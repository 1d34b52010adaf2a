"""A GPU copies behind the compute. These tests make every copy as late as its events allow."""

import pytest
import torch
from probes import changed_specs, late_copies
from runs import ON_GPU, assert_same, train
from safetensors.torch import load_file
from tiny import save_tiny_model

from shoestring.engine.offload import CopyStreams


@pytest.mark.skipif(ON_GPU, reason="the other tests then use real streams")
@pytest.mark.parametrize("family", ["gpt2", "mixtral", "gemma3n_text"])
@pytest.mark.parametrize("settings", [{}, {"clip_by": "model", "recompute": "on"}, {"precision": "compact"}])
def test_every_use_waits_for_its_copy(chats, tmp_path, family, settings):
    model = save_tiny_model(tmp_path / "model", family)
    settings = settings | {"offload": "host", "micro_batch": 2, "holdout": 0.2, "eval_every": 1}
    prompt = train(model, chats, tmp_path / "prompt", **settings)
    with late_copies():
        assert_same(train(model, chats, tmp_path / "late", **settings), prompt)


def test_only_a_few_blocks_are_on_the_device_at_once(chats, tmp_path):
    model = save_tiny_model(tmp_path / "model", num_hidden_layers=8)
    blocks = set()
    present = []

    def count_present(module, _inputs):
        if type(module).__name__ == "LlamaMLP" and module.up_proj.weight.shape == (64, 32):
            blocks.add(module)
            present.append(sum(block.up_proj.weight.untyped_storage().size() > 0 for block in blocks))

    with torch.nn.modules.module.register_module_forward_pre_hook(count_present):
        train(model, chats, tmp_path / "run", offload="host", recompute="on")
    assert len(blocks) == 8 and max(present) <= 3


def test_exact_resident_parameters_train_beside_compact_offloaded_ones(llama, chats, tmp_path):
    exact = {"storage_dtype": torch.float32, "precision": "exact", "location": "device", "state_location": "device"}
    with changed_specs("q_proj", **exact):
        run = train(llama, chats, tmp_path / "run", precision="compact", offload="host", steps=2, keep=1)
    (checkpoint,) = (run / "checkpoints").iterdir()
    saved = {name: tensor for file in checkpoint.rglob("*.safetensors") for name, tensor in load_file(file).items()}
    query, key = (f"model.layers.0.self_attn.{name}_proj.weight" for name in "qk")
    assert (saved[key].dtype, saved[f"{key}.mean"].dtype) == (torch.bfloat16, torch.int8)
    assert (saved[query].dtype, saved[f"{query}.mean"].dtype) == (torch.float32, torch.float32)
    assert (saved[query] != saved[query].bfloat16()).float().mean() > 0.9


@pytest.mark.skipif(not ON_GPU, reason="pins memory")
def test_pinned_memory_is_not_rounded_up():
    import psutil

    streams = CopyStreams(torch.device("cuda", 0))
    streams.host_buffer(4096)
    before = psutil.Process().memory_info().rss
    buffers = [streams.host_buffer(33 * 2**20) for _ in range(16)]
    assert all(buffer.is_pinned() for buffer in buffers)
    assert psutil.Process().memory_info().rss - before < 1.1 * 16 * 33 * 2**20
