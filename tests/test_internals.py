"""The private names of torch and transformers that we rely on. A failure here names the one that has changed."""

import ast
import copy
import inspect
from pathlib import Path

import pytest
import torch
from tiny import tiny_config
from transformers import AutoModelForCausalLM

from shoestring import compat
from shoestring.modeling import attention
from shoestring.modeling.build import from_config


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


def test_no_other_module_reaches_for_a_private_name():
    def is_private(name):
        return name.startswith("_") and not name.endswith("__")

    found = []
    for path in set(Path(compat.__file__).parent.rglob("*.py")) - {Path(compat.__file__)}:
        nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
        own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)} | {"_exit"}
        own |= {node.attr for node in nodes if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self"}
        for node in nodes:
            if isinstance(node, ast.Attribute) and node.attr not in own:
                found += [f"{path.name}: {ast.unparse(node)}"] * is_private(node.attr)
            elif isinstance(node, ast.ImportFrom):
                names = [*node.module.split("."), *(alias.name for alias in node.names)]
                found += [f"{path.name}: {name}" for name in names if is_private(name)]
    assert not found


def test_the_tracer_records_marks_and_no_operators():
    compat.start_tracing_marks(on_gpu=False)
    with torch.profiler.record_function("mark"):
        torch.ones(2).sum()
    assert [event.name() for event in compat.stop_tracing().events()] == ["mark"]


def test_a_tensor_can_be_made_without_values():
    class Asked(torch.Tensor):
        __torch_dispatch__ = classmethod(lambda cls, func, *_: pytest.fail(f"{func} was run"))

    made = compat.tensor_without_values(Asked, torch.empty(2**30, 2**10, device="meta"))
    assert (type(made), made.shape, made.device.type) == (Asked, (2**30, 2**10), "cpu")


def test_a_mixtures_experts_get_their_published_names():
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(tiny_config("mixtral"))
    names = compat.revert_weight_names(model, model.state_dict())
    assert "model.layers.0.block_sparse_moe.experts.3.w1.weight" in names
    assert set(map(compat.renamer(model), names)) == model.state_dict().keys()


def test_a_model_says_how_it_takes_a_cache_and_what_stays_in_fp32():
    model = from_config(tiny_config())
    assert compat.cache_argument() in inspect.signature(model.forward).parameters
    assert compat.fp32_modules(model) == set()


def test_an_embeddings_gradient_keeps_its_repeated_rows():
    table = torch.nn.Embedding(5, 2, sparse=True)
    (gradient,) = torch.autograd.grad(table(torch.tensor([3, 1, 3])).sum(), table.weight)
    rows, values = compat.sparse_rows(gradient)
    assert (rows.tolist(), values.tolist()) == ([3, 1, 3], [[1, 1]] * 3)


def test_one_graph_serves_any_length(graphs):
    double = torch.compile(lambda table: 2 * table, dynamic=False, backend=graphs.backend)
    for length in (3, 5, 8):
        double(compat.any_length(torch.ones(length, 4)))
    assert len(graphs) == 1


def test_a_function_may_have_more_graphs_than_torch_allows_by_default(graphs):
    compat.prepare_compiler()
    double = torch.compile(lambda table: 2 * table, dynamic=False, backend=graphs.backend)
    for length in range(2, 14):
        double(torch.ones(length))
    assert len(graphs) == 12


def test_a_compilers_failure_is_told_from_any_other(graphs):
    with pytest.raises(Exception, match="division") as failure:
        torch.compile(lambda table: 2 * table, backend=lambda *_: 1 / 0)(torch.ones(2))
    assert compat.is_compiler_failure(failure.value) and not compat.is_compiler_failure(RuntimeError())


def test_a_config_names_its_attention():
    model = AutoModelForCausalLM.from_config(tiny_config(), attn_implementation="eager")
    config = copy.copy(model.config)
    compat.name_attention(config, "sdpa")
    assert [compat.attention_name(each) for each in (model.config, config)] == ["eager", "sdpa"]
    assert compat.supports_flex(model)


def test_gptj_gets_the_causal_kernel_in_every_release(monkeypatch):
    model, fused, calls = (
        from_config(tiny_config("gptj", n_embd=64)),
        torch.nn.functional.scaled_dot_product_attention,
        [],
    )
    monkeypatch.setattr(
        torch.nn.functional,
        "scaled_dot_product_attention",
        lambda *tensors, **options: calls.append(options["is_causal"]) or fused(*tensors, **options),
    )
    model(input_ids=torch.ones(1, 6, dtype=torch.long), use_cache=False)
    assert calls == [True, True]
    assert attention.can_flex(model) and not attention.builds_scores(model)
