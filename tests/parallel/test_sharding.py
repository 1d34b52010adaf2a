"""What sharded and replicated ranks send to each other, and when."""

from itertools import groupby

import oracle
import probes
import pytest
import torch
from ranks import DEVICE, on_workers
from runs import SEQ_LEN, adamw, assert_matches, examples_by_step
from tiny import save_tiny_model

LAYERS = 32
GROUPS = LAYERS + 2  # The embedding and the head are parameter groups too.


@pytest.fixture(scope="module", params=["sharded", "replicated"])
def step(request, chats, tmp_path_factory):
    """The trace of one step of 32 layers on the first of two ranks, with fp32 weights and bf16 compute."""
    folder = tmp_path_factory.mktemp(request.param)
    model = save_tiny_model(folder / "model", num_hidden_layers=LAYERS, intermediate_size=512)
    sharded = request.param == "sharded"
    settings = {"shard": sharded, "compute": "bf16", "optimizer": "sgd", "batch_tokens": 2 * SEQ_LEN, "compile": "off"}
    trace, _ = on_workers(2, probes.trace_one_step, model, chats, folder / "run", **settings)
    return trace | {"sharded": sharded}


def is_gradient_sum(event):
    """The other sums are of one value, a norm."""
    return "reduce" in event.get("collective", "") and event["values"] > 1


def test_a_step_of_32_layers_makes_under_200_collectives(step):
    collectives = [event["collective"] for event in step["events"] if "collective" in event]
    assert GROUPS <= len(collectives) < 200
    assert sum("reduce_scatter" in name for name in collectives) == (GROUPS if step["sharded"] else 0)


def test_each_groups_gradient_is_summed_once_and_in_fp32(step):
    assert [event["dtype"] for event in step["events"] if is_gradient_sum(event)] == [torch.float32] * GROUPS


def test_a_group_is_reduced_during_the_next_layers_backward(step):
    names = ["reduce" if is_gradient_sum(event) else event.get("span") for event in step["events"]]
    order = [name for name, _ in groupby(name for name in names if name in ("compute: backward", "reduce", "update"))]
    later_groups = ["compute: backward", "update", "reduce"] * (GROUPS - 1)
    assert order == ["compute: backward", "reduce", *later_groups, "update"]


@pytest.mark.skipif(DEVICE != "cpu" or not probes.PROCESS_IO.exists(), reason="it needs Linux's count of gloo's writes")
def test_sent_bytes_is_what_the_sockets_carried(step):
    assert step["sent_bytes"] == pytest.approx(step["written_bytes"], rel=0.02)


def test_offloaded_shards_are_waited_for_before_they_are_gathered(eleven, tmp_path):
    """The head reads the position table and not the token table, so the embedding's group is gathered in two parts."""
    model = save_tiny_model(tmp_path / "model", "gpt2", tie_word_embeddings=False)
    settings = {"offload": "host", "micro_batch": 1, "batch_tokens": 5 * SEQ_LEN}
    on_workers(2, probes.train_with_late_copies, model, eleven, tmp_path / "run", **settings)
    assert_matches(tmp_path / "run", oracle.train(model, examples_by_step(model, eleven, 5), adamw))


def test_a_layer_may_mix_sharded_and_replicated_parameters(tied, eleven, tmp_path):
    settings = {"offload": "host", "batch_tokens": 5 * SEQ_LEN}
    on_workers(2, probes.train_with_resident_replicated_mlps, tied, eleven, tmp_path / "run", **settings)
    assert_matches(tmp_path / "run", oracle.train(tied, examples_by_step(tied, eleven, 5), adamw))


def test_shards_that_are_partly_offloaded_serve_several_microbatch_groups(tied, eleven, tmp_path):
    plan = {"microbatches_per_group": 1, "offloaded_weights": 2, "offloaded_states": 3, "states_on_disk": 1}
    settings = {"micro_batch": 1, "batch_tokens": 5 * SEQ_LEN}
    on_workers(2, probes.train_with_plan, plan, tied, eleven, tmp_path / "run", **settings)
    assert_matches(tmp_path / "run", oracle.train(tied, examples_by_step(tied, eleven, 5), adamw))
