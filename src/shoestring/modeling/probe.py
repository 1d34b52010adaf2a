"""Finds out what can safely be done to a model, by trying it on a tiny model of the same architecture.

The questions are whether it is causal, whether documents can share a row, and whether it can run a layer at a time.
A model whose blocks share state still gives the right loss when split, so it is the gradients that are compared.
"""

import textwrap
import traceback
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import chain

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from shoestring.errors import UserError
from shoestring.modeling.build import from_config, meta_model
from shoestring.modeling.layered import LayeredModel, MicroBatch, check_causal, text_token_types
from shoestring.modeling.structure import ModelStructure, block_modules, find_blocks, param_names
from shoestring.modeling.tiny import FIRST_PLAIN_TOKEN, VOCABULARY, measure, tiny_configs
from shoestring.terminal import note

_MOST_PARAMETERS = 100_000_000
_ROWS = 2
_TOKENS = 12
_FIRST_DOCUMENT_TOKENS = 5
_TOKEN_TYPE_ARGUMENTS = ("mm_token_type_ids", "token_type_ids")

Gradients = dict[str, Tensor]


def probe(name: str, config: PreTrainedConfig, meta: PreTrainedModel, router_loss: float | None) -> ModelStructure:
    """Returns the structure of `meta`, a model with no values, or refuses it if it cannot be trained."""
    ids = random_ids()
    failures = []
    for tiny_config in tiny_configs(config):
        try:
            tiny = build_tiny_model(tiny_config, meta, ids)
        except Exception as error:  # Sizes that no longer fit together can fail in any way.
            failures.append(error)
        else:
            structure = _probe_tiny_model(name, tiny, ids, router_loss)
            return measure(structure, tiny, block_modules(tiny, structure.blocks), meta, ids)

    # A model with no tiny version may still train, but not one that misses an input such as an image.
    for failure in failures:
        if _misses_an_input(failure):
            raise UserError(f"{name} does not run on text alone ({one_line(failure)}).")
    note(f"{name} runs whole and unpacked, since no tiny version of it could be tried ({one_line(failures[0])}).")
    return _assumed_structure(meta)


def random_ids() -> Tensor:
    """Returns (rows, tokens) of ordinary tokens of a tiny model."""
    return torch.randint(FIRST_PLAIN_TOKEN, VOCABULARY, (_ROWS, _TOKENS))


def build_tiny_model(config: PreTrainedConfig, meta: PreTrainedModel, ids: Tensor) -> PreTrainedModel:
    """Returns a model with random weights and the same parameter names as `meta`. It raises if there is none."""
    tiny_meta = meta_model(config)
    unmatched = dict(tiny_meta.named_parameters()).keys() ^ dict(meta.named_parameters()).keys()
    if unmatched:
        raise _NoTinyModel(f"only one of the two has {min(unmatched)}")
    if tiny_meta.num_parameters() > _MOST_PARAMETERS:
        raise _NoTinyModel(f"it would have {tiny_meta.num_parameters():,} parameters")
    model = from_config(config).eval()
    with torch.no_grad():
        for param in model.parameters():
            if param.is_floating_point():  # A gate that starts at zero would hide the path behind it.
                param.add_(torch.randn_like(param), alpha=0.05)
        if not model(input_ids=ids, use_cache=False).logits.isfinite().all():
            raise _NoTinyModel("its logits are not finite")
    return model


def split_outer_params(
    model: PreTrainedModel, ids: Tensor, outer_params: frozenset[str], last_blocks: Sequence[nn.Module]
) -> tuple[list[frozenset[str]], list[int]] | None:
    """Sorts the parameters outside the blocks by where they act, cutting the graph after each of `last_blocks`.

    Returns those that act before the first cut, between each two and after the last, and also the length of each cut
    block's result. A parameter that text never uses is in no set. Returns None if one of the blocks never ran.
    """
    results: dict[nn.Module, Tensor | tuple[Tensor, ...]] = {}
    called: list[nn.Module] = []

    def cut(block: nn.Module, _inputs: object, result: Tensor | tuple[Tensor, ...]) -> object:
        results[block] = result
        return result.detach() if isinstance(result, Tensor) else (result[0].detach(), *result[1:])

    with ExitStack() as hooks:
        for module in model.modules():
            is_leaf = next(module.children(), None) is None
            if is_leaf:
                hooks.enter_context(module.register_forward_pre_hook(lambda module, _: called.append(module)))
        for block in last_blocks:
            hooks.enter_context(block.register_forward_hook(cut))
        logits = model(input_ids=ids, use_cache=False).logits
    if len(results) < len(last_blocks):
        return None

    outputs = []
    tuple_lengths = []
    for block in last_blocks:
        result = results[block]
        outputs.append(result if isinstance(result, Tensor) else result[0])
        tuple_lengths.append(0 if isinstance(result, Tensor) else len(result))
    first, *later = (frozenset(_gradients(model, [output.sum()], outer_params)) for output in (*outputs, logits))
    # A table that is read but gets no gradient, such as one of fixed positions, must still be on the device.
    read = outer_params.intersection(chain(*param_names(model, *called)))
    return [first | read.difference(*later), *later], tuple_lengths


def gives_own_gradients(layered: LayeredModel, ids: Tensor) -> bool:
    """Whether running the model as the engine would gives the gradients of its own forward."""
    return _agree(_layerwise_gradients(layered, ids), _reference_gradients(layered, ids))


def is_close(found: Tensor, expected: Tensor, noise: float = 0.0) -> bool:
    return bool((found - expected).norm() <= 1e-4 * expected.norm() + noise)


def one_line(error: Exception) -> str:
    """Returns an error as a short phrase for a message."""
    text = " ".join(str(error).split()).rstrip(".")
    if not isinstance(error, _NoTinyModel):
        text = f"{type(error).__name__}: {text}"
    return textwrap.shorten(text, 200)


class _NoTinyModel(Exception):
    """A tiny config gives no model that can stand for the real one."""


def _probe_tiny_model(name: str, model: PreTrainedModel, ids: Tensor, router_loss: float | None) -> ModelStructure:
    check_causal(model, name)
    try:
        token_types = _needed_token_types(model, ids)
        supports_packing = _isolates_documents(model, ids, token_types)
        whole = _classify_params(model, ids)
        whole = replace(whole, is_causal=True, supports_packing=supports_packing, token_types=token_types)
        expected = _reference_gradients(LayeredModel(model, whole, router_loss), ids)
    except Exception as error:
        raise UserError(f"{name} cannot be trained: a tiny version of it fails ({one_line(error)}).") from error

    def matches(structure: ModelStructure) -> bool:
        return _agree(_layerwise_gradients(LayeredModel(model, structure, router_loss), ids), expected)

    failure = None
    if whole.blocks:
        for takes_ready_masks in (True, False):
            layerwise = replace(whole, layerwise=True, takes_ready_masks=takes_ready_masks)
            try:
                if matches(layerwise):
                    return layerwise
            except Exception as error:  # Stubs that the model does not expect can fail in any way.
                failure = error
            else:
                # It ran, and gave other gradients. So its blocks share state, and no kind of mask will change that.
                failure = None
                break

    try:
        runs_whole = matches(whole)
    except Exception as error:
        raise UserError(f"{name} cannot be trained: its head does not run apart ({one_line(error)}).") from error
    if not runs_whole:
        raise UserError(f"{name} cannot be trained: its loss in chunks does not give its own gradients.")
    if failure:
        note(f"{name} runs whole, since its blocks do not run apart ({one_line(failure)}).")
    return whole


def _misses_an_input(error: Exception) -> bool:
    """Tells a missing input from sizes that do not fit, which give a RuntimeError or an IndexError in a forward."""
    if isinstance(error, TypeError) and "forward()" in str(error):
        return True
    in_forward = any(frame.name == "forward" for frame in traceback.extract_tb(error.__traceback__))
    return in_forward and isinstance(error, ValueError | TypeError | AttributeError)


def _assumed_structure(model: PreTrainedModel) -> ModelStructure:
    """Returns what is safe for any model: it runs whole, with one document a row."""
    path = find_blocks(model)
    all_params, input_params, output_params = param_names(
        model, model, model.get_input_embeddings(), model.get_output_embeddings()
    )
    block_params = set(chain(*param_names(model, *block_modules(model, path))))
    # Modules are listed in the order in which they run, as a rule, so the last norm comes after the last block.
    places_in_blocks = [index for index, name in enumerate(all_params) if name in block_params]
    after_blocks = all_params[places_in_blocks[-1] + 1 :] if places_in_blocks else ()
    head = frozenset(after_blocks).difference(input_params).union(output_params)
    embed_params = frozenset(all_params).difference(head, block_params).union(input_params)
    return ModelStructure(path, embed_params, head)


def _classify_params(model: PreTrainedModel, ids: Tensor) -> ModelStructure:
    """Sorts the parameters outside the blocks by whether they act before the last block ends, after it, or never."""
    assumed = _assumed_structure(model)
    blocks = block_modules(model, assumed.blocks)
    if not blocks:
        return assumed
    found = split_outer_params(model, ids, assumed.embed_params | assumed.head, [blocks[-1]])
    if found is None:
        return assumed
    (embed_params, head), (tuple_length,) = found
    return ModelStructure(assumed.blocks, embed_params, head, tuple_length=tuple_length)


def _needed_token_types(model: PreTrainedModel, ids: Tensor) -> str | None:
    """Runs the model in training mode, in which some insist on being told which tokens are images."""
    try:
        model.train()
        model(input_ids=ids, use_cache=False)
    except ValueError as error:
        argument = next((name for name in _TOKEN_TYPE_ARGUMENTS if name in str(error)), None)
        if argument is None:
            raise
        model(input_ids=ids, **text_token_types(argument, ids), use_cache=False)
        return argument
    finally:
        model.eval()
    return None


@torch.no_grad()
def _isolates_documents(model: PreTrainedModel, ids: Tensor, token_types: str | None) -> bool:
    """Whether two documents in one row, told apart only by their positions, get the logits that each gets alone."""
    documents = ids.tensor_split([_FIRST_DOCUMENT_TOKENS], dim=1)
    positions = torch.cat([torch.arange(document.shape[1]) for document in documents]).repeat(_ROWS, 1)
    try:
        apart = torch.cat([model(input_ids=document, use_cache=False).logits for document in documents], dim=1)
        packed = model(input_ids=ids, position_ids=positions, **text_token_types(token_types, ids), use_cache=False)
    except (TypeError, ValueError):  # Some models take no positions.
        return False
    return is_close(packed.logits, apart)


def _reference_gradients(layered: LayeredModel, ids: Tensor) -> Gradients:
    """Returns the gradients of the model's own forward, with each token as its own label."""
    router_weight = layered.routing.weight
    options = {"output_router_logits": True} if router_weight else {}
    output = layered.model(input_ids=ids, use_cache=False, **options)
    losses = [_summed_loss(output.logits.flatten(0, 1), ids.flatten())]
    if router_weight:
        losses.append(output.aux_loss * router_weight * ids.numel())
    return _gradients(layered.model, losses, layered.weights)


@dataclass(frozen=True)
class _LayerGraph:
    """What one layer's forward leaves for its backward."""

    inputs: list[Tensor]  # The hidden states that it was given. The embedding has none.
    output: Tensor
    router_logits: list[Tensor]


def _layerwise_gradients(layered: LayeredModel, ids: Tensor) -> Gradients:
    """Returns the gradients as the engine gets them: a layer is differentiated only for its input and its own."""
    micro = MicroBatch(ids, None, torch.ones_like(ids), torch.arange(ids.numel()), ids.flatten())
    graphs = _layerwise_forward(layered, micro)

    # The balancing loss is over all routers at once, so it is differentiated first, and each layer gets its part.
    router_logits = [logits for graph in graphs for logits in graph.router_logits]
    router_grads: dict[Tensor, Tensor] = {}
    if router_logits:
        leaves = [logits.detach().requires_grad_() for logits in router_logits]
        router_loss = layered.routing.loss(leaves, micro.attention_mask) * ids.numel()
        router_grads = dict(zip(router_logits, torch.autograd.grad(router_loss, leaves), strict=True))

    total: Gradients = {}
    grad_output = torch.ones(())
    for layer, graph in zip(reversed(layered.layout.layers), reversed(graphs), strict=True):
        names = [name for name in layer.trains if layered.weights[name].requires_grad]
        params = [layered.weights[name] for name in names]
        outputs = [graph.output, *graph.router_logits]
        grad_outputs = [grad_output, *(router_grads[logits] for logits in graph.router_logits)]
        grads = torch.autograd.grad(outputs, params + graph.inputs, grad_outputs, allow_unused=True)
        for name, grad in zip(names, grads, strict=False):
            if grad is not None:
                total[name] = total.get(name, 0) + grad.to_dense()
        grad_output = grads[-1]
    return total


def _layerwise_forward(layered: LayeredModel, micro: MicroBatch) -> list[_LayerGraph]:
    """Runs each layer on a detached input, with activation checkpointing. The head's output is the loss."""
    has_router_loss = bool(layered.routing.weight)  # Without one, auxiliary outputs are only reported.
    hidden, block_arguments, aux_outputs = layered.embed(micro)
    graphs = [_LayerGraph([], hidden, aux_outputs if has_router_loss else [])]
    for index in range(len(layered.layout.layers) - 2):
        layer_input = hidden.detach().requires_grad_()
        hidden, aux_outputs = layered.block(index, layer_input, micro, block_arguments[index], recompute=True)
        graphs.append(_LayerGraph([layer_input], hidden, aux_outputs if has_router_loss else []))
    head_input = hidden.detach().requires_grad_()
    loss = _summed_loss(layered.logits(head_input.flatten(0, 1)), micro.labels)
    return [*graphs, _LayerGraph([head_input], loss, [])]


def _summed_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), labels, reduction="sum")


def _gradients(model: PreTrainedModel, outputs: list[Tensor], names: Iterable[str]) -> Gradients:
    """Returns the gradients of those of the named parameters that `outputs` depend on."""
    params = {name: model.get_parameter(name) for name in names if model.get_parameter(name).requires_grad}
    grads = torch.autograd.grad(outputs, list(params.values()), retain_graph=True, allow_unused=True)
    return {name: grad.to_dense() for name, grad in zip(params, grads, strict=True) if grad is not None}


def _agree(found: Gradients, expected: Gradients) -> bool:
    if found.keys() != expected.keys():
        return False
    # Some gradients, such as a key bias's, are zero but for rounding.
    noise = 1e-6 * float(torch.nn.utils.get_total_norm(expected.values()))
    return all(is_close(found[name], expected[name], noise) for name in expected)
