"""A GPU copies behind the compute. These tests play a bus that is as late as its events allow."""

from collections import deque

import pytest
import torch
from runs import ON_GPU, assert_same, train
from tiny import save_tiny_model

from shoestring.engine import engine
from shoestring.engine.offload import CopyStreams


class LateBus(CopyStreams):
    """A copy happens only when something waits for it, and until then its target holds NaNs."""

    def __init__(self, device):
        super().__init__(device)
        self.queues = {"h2d": deque(), "d2h": deque()}

    def copy(self, target, source, way):
        queue, event = self.queues[way], type("Event", (), {"wait": lambda event: self.run(queue, event)})()
        if way == "h2d":
            target.fill_(255)
        queue.append((event, target, source))
        return event

    def run(self, queue, event=None):
        while queue and (event is None or any(event is queued for queued, *_ in queue)):
            _, target, source = queue.popleft()
            assert target.untyped_storage().size() and source.untyped_storage().size(), "freed while being copied"
            target.copy_(source)

    def synchronize(self):
        for queue in self.queues.values():
            self.run(queue)


@pytest.mark.skipif(ON_GPU, reason="the other tests then use the real bus")
@pytest.mark.parametrize("family", ["gpt2", "mixtral", "gemma3n_text"])
@pytest.mark.parametrize("settings", [{}, {"clip_by": "model", "recompute": "on"}, {"precision": "compact"}])
def test_every_use_waits_for_its_copy(chats, tmp_path, monkeypatch, family, settings):
    model = save_tiny_model(tmp_path / "model", family)
    settings = settings | {"offload": "host", "micro_batch": 2, "holdout": 0.2, "eval_every": 1}
    prompt = train(model, chats, tmp_path / "prompt", **settings)
    monkeypatch.setattr(engine, "CopyStreams", LateBus)
    assert_same(train(model, chats, tmp_path / "late", **settings), prompt)


def test_only_a_few_blocks_are_on_the_device_at_once(chats, tmp_path):
    model, blocks, present = save_tiny_model(tmp_path / "model", num_hidden_layers=8), set(), []

    def count_present(module, _inputs):
        if type(module).__name__ == "LlamaMLP" and module.up_proj.weight.shape == (64, 32):
            blocks.add(module)
            present.append(sum(block.up_proj.weight.untyped_storage().size() > 0 for block in blocks))

    with torch.nn.modules.module.register_module_forward_pre_hook(count_present):
        train(model, chats, tmp_path / "run", offload="host", recompute="on")
    assert len(blocks) == 8 and max(present) <= 3


@pytest.mark.skipif(not ON_GPU, reason="pins memory")
def test_pinned_memory_is_not_rounded_up():
    import psutil

    streams = CopyStreams(torch.device("cuda", 0))
    streams.host_buffer(4096)
    before = psutil.Process().memory_info().rss
    buffers = [streams.host_buffer(33 * 2**20) for _ in range(16)]
    assert all(buffer.is_pinned() for buffer in buffers)
    assert psutil.Process().memory_info().rss - before < 1.1 * 16 * 33 * 2**20
