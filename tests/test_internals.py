"""The private names of torch and transformers that we rely on. A failure here names the one that has changed."""

import copy

import pytest
import torch
from tiny import tiny_config
from transformers import AutoModelForCausalLM

from shoestring import internals
from shoestring.models import attention
from shoestring.models.build import from_config


@pytest.fixture
def graphs():
    """A compiler backend that only counts."""

    class Graphs(list):
        def backend(self, graph, _inputs):
            self.append(graph)
            return graph

    torch.compiler.reset()
    yield Graphs()
    torch.compiler.reset()


def test_the_processor_says_whether_it_has_bf16():
    assert isinstance(internals.cpu_has_bf16(), bool)


def test_an_embeddings_gradient_keeps_its_repeated_rows():
    table = torch.nn.Embedding(5, 2, sparse=True)
    (gradient,) = torch.autograd.grad(table(torch.tensor([3, 1, 3])).sum(), table.weight)
    rows, values = internals.sparse_rows(gradient)
    assert (rows.tolist(), values.tolist()) == ([3, 1, 3], [[1, 1]] * 3)


def test_one_graph_serves_any_length(graphs):
    double = torch.compile(lambda table: 2 * table, dynamic=False, backend=graphs.backend)
    for length in (3, 5, 8):
        double(internals.any_length(torch.ones(length, 4)))
    assert len(graphs) == 1


def test_a_function_may_have_more_graphs_than_torch_allows_by_default(graphs):
    internals.prepare_compiler()
    double = torch.compile(lambda table: 2 * table, dynamic=False, backend=graphs.backend)
    for length in range(2, 14):
        double(torch.ones(length))
    assert len(graphs) == 12


def test_a_compilers_failure_is_told_from_any_other(graphs):
    with pytest.raises(Exception, match="division") as failure:
        torch.compile(lambda table: 2 * table, backend=lambda *_: 1 / 0)(torch.ones(2))
    assert internals.is_compiler_failure(failure.value) and not internals.is_compiler_failure(RuntimeError())


def test_a_config_names_its_attention():
    model = AutoModelForCausalLM.from_config(tiny_config(), attn_implementation="eager")
    config = copy.copy(model.config)
    internals.name_attention(config, "sdpa")
    assert [internals.attention_name(each) for each in (model.config, config)] == ["eager", "sdpa"]
    assert internals.supports_flex(model)


def test_gptj_gets_the_causal_kernel_in_every_release(monkeypatch):
    model, fused, calls = from_config(tiny_config("gptj")), torch.nn.functional.scaled_dot_product_attention, []
    monkeypatch.setattr(
        torch.nn.functional,
        "scaled_dot_product_attention",
        lambda *tensors, **options: calls.append(options["is_causal"]) or fused(*tensors, **options),
    )
    model(input_ids=torch.ones(1, 6, dtype=torch.long), use_cache=False)
    assert calls == [True, True]
    assert attention.can_flex(model) and not attention.builds_scores(model)
