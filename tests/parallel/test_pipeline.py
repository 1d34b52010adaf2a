"""A pipeline's messages cannot deadlock, even where a send blocks until it is received, as NCCL's may.

Threads stand in for the ranks here, so that many shapes of pipeline are quick to try. `test_layouts.py` has real ones.
"""

from collections import defaultdict, deque
from concurrent.futures import ThreadPoolExecutor
from queue import Queue
from threading import Event
from types import SimpleNamespace

import pytest
import torch

from shoestring.distributed.groups import Group
from shoestring.engine import pipeline
from shoestring.modeling.structure import Layer, LayerLayout

PATIENCE_SECONDS = 20


class BlockingNetwork:
    """Stands in for `torch.distributed`. A batch ends only when each of its messages has met its counterpart."""

    isend = "send"
    irecv = "receive"

    def __init__(self, num_stages):
        self.links = {(source, target): Queue() for source in range(num_stages) for target in range(num_stages)}
        self.headers = defaultdict(int)

    def P2POp(self, kind, tensor, peer, own_rank):
        return kind, tensor, peer, own_rank

    def batch_isend_irecv(self, operations):
        deliveries = []
        for kind, tensor, peer, own_rank in operations:
            if kind == self.isend:
                self.headers[own_rank] += tensor.dtype == torch.int64
                deliveries.append(Event())
                self.links[own_rank, peer].put((tensor, deliveries[-1]))
        for kind, tensor, peer, own_rank in operations:
            if kind == self.irecv:
                sent, delivered = self.links[peer, own_rank].get(timeout=PATIENCE_SECONDS)
                assert (sent.shape, sent.dtype) == (tensor.shape, tensor.dtype)
                tensor.copy_(sent)
                delivered.set()
        assert all(delivered.wait(PATIENCE_SECONDS) for delivered in deliveries)
        return []


def make_stage(rank, num_stages):
    layout = LayerLayout((), tuple(Layer((), (), ()) for _ in range(num_stages)))
    group = Group(tuple(range(num_stages)), rank, handle=rank)
    return pipeline.Pipeline(layout, range(num_stages), group, SimpleNamespace(device=torch.device("cpu")))


def run_stage(stage, widths):
    """Each stage appends a column to its input, and drops that column from the gradient. Returns the gradients."""
    micros = [[SimpleNamespace(input_ids=torch.zeros(1, width))] for width in widths]
    in_flight = deque()
    grads = []
    for action, index in stage.order_1f1b(len(widths)):
        if action == "forward":
            received = stage.receive_activations(micros[index], training=True)
            hidden = received[0] if received else torch.full((1, widths[index]), float(index))
            in_flight.append(torch.nn.functional.pad(hidden, (0, 1)))
            if not stage.is_last:
                stage.send_activations(micros[index], [in_flight[-1]], training=True)
        else:
            output = in_flight.popleft()
            (grad,) = [2 * output] if stage.is_last else stage.receive_grads(micros[index])
            grads.append(grad[:, :-1])
            if not stage.is_first:
                stage.send_grads(grads[-1:])
    stage.flush()
    return grads


@pytest.mark.parametrize("num_stages", [1, 2, 3, 5])
@pytest.mark.parametrize("widths", [[4], [4, 2], [4, 4, 2, 4, 3, 2, 4, 1]])
def test_every_message_arrives_and_each_shape_has_one_header(monkeypatch, num_stages, widths):
    network = BlockingNetwork(num_stages)
    monkeypatch.setattr(pipeline, "dist", network)
    stages = [make_stage(rank, num_stages) for rank in range(num_stages)]
    with ThreadPoolExecutor(num_stages) as threads:
        for _step in range(2):
            first_stage_grads, *_ = threads.map(lambda stage: run_stage(stage, widths), stages)
            expected = [[[2.0 * index] * width] for index, width in enumerate(widths)]
            assert [grad.tolist() for grad in first_stage_grads] == expected
    assert [network.headers[rank] for rank in range(num_stages)] == [len(set(widths))] * (num_stages - 1) + [0]


def test_the_order_is_one_forward_and_one_backward_after_a_warm_up():
    def order(rank):
        return " ".join(f"{action[0].upper()}{index}" for action, index in make_stage(rank, 3).order_1f1b(4))

    assert order(0) == "F0 F1 F2 B0 F3 B1 B2 B3"
    assert order(1) == "F0 F1 B0 F2 B1 F3 B2 B3"
    assert order(2) == "F0 B0 F1 B1 F2 B2 F3 B3"
