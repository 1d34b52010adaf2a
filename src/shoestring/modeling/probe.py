"""Finding out, on a narrow copy of a model, what can safely be done to the real one.

A model whose blocks share state still gives the right loss when split, so it is the gradients that are compared.
"""

import textwrap
import traceback
import warnings
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import chain

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from shoestring.errors import UserError
from shoestring.modeling.build import from_config, meta_model
from shoestring.modeling.hub import loading
from shoestring.modeling.layered import LayeredModel, MicroBatch, RouterAuxLoss, all_text, check_causal, summed_loss
from shoestring.modeling.resolve import ModelSource
from shoestring.modeling.structure import ModelStructure, block_modules, find_blocks, weight_names
from shoestring.modeling.tiny import FIRST_PLAIN_TOKEN, VOCABULARY, measure, tiny_configs
from shoestring.models.chunked import ChunkedForCausalLM
from shoestring.models.chunked.layered import ChunkedLayeredModel
from shoestring.models.chunked.model import Row
from shoestring.terminal import note

_MOST_PARAMETERS = 100_000_000
_ROWS, _TOKENS, _FIRST_DOCUMENT_TOKENS = 2, 12, 5
_CHUNK_TOKENS = 3
_TOKEN_TYPES = ("mm_token_type_ids", "token_type_ids")

Gradients = dict[str, Tensor]


class _NoCopy(Exception):
    """A narrow config gives no model that can stand for the real one."""


def probe_model(source: ModelSource) -> ModelStructure:
    """Refuses a model that cannot be trained. It reads no weights."""
    with (
        torch.random.fork_rng(devices=[]),
        torch.enable_grad(),
        loading("model", source.name),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        torch.default_generator.manual_seed(0)
        with loading("model", source.name, Exception):  # A config that makes no model can fail in any way.
            real = meta_model(source.config)
        if not isinstance(getattr(real.get_output_embeddings(), "weight", None), Tensor):
            raise UserError(f"{source.name} has no single output layer that predicts tokens. Name a causal model.")
        ids = torch.randint(FIRST_PLAIN_TOKEN, VOCABULARY, (_ROWS, _TOKENS))
        if isinstance(real, ChunkedForCausalLM):
            return _examine_chunked(source, real, ids)

        failures = []
        for config in tiny_configs(source.config):
            try:
                narrow = _narrow_model(config, real, ids)
            except Exception as error:  # Sizes that no longer fit together can fail in any way.
                failures.append(error)
            else:
                return measure(_examine(source, narrow, ids), narrow, real, ids)
        return _without_a_copy(source, real, failures)


def _narrow_model(config: PreTrainedConfig, real: PreTrainedModel, ids: Tensor) -> PreTrainedModel:
    blank = meta_model(config)
    different = dict(blank.named_parameters()).keys() ^ dict(real.named_parameters()).keys()
    if different:
        raise _NoCopy(f"only one of the two has {min(different)}")
    if blank.num_parameters() > _MOST_PARAMETERS:
        raise _NoCopy(f"it would have {blank.num_parameters():,} parameters")
    model = from_config(config).eval()
    with torch.no_grad():
        for weight in model.parameters():  # A gate that starts at zero would hide the path behind it.
            if weight.is_floating_point():
                weight.add_(torch.randn_like(weight), alpha=0.05)
        if not model(input_ids=ids, use_cache=False).logits.isfinite().all():
            raise _NoCopy("its logits are not finite")
    return model


def _without_a_copy(source: ModelSource, real: PreTrainedModel, failures: list[Exception]) -> ModelStructure:
    """A model that could not be narrowed may still train, but not one that misses an input such as an image."""
    for error in failures:
        if _misses_an_input(error):
            raise UserError(f"{source.name} does not run on text alone ({_brief(error)}).")
    note(f"{source.name} runs whole and unpacked, since no narrow copy of it could be tried ({_brief(failures[0])}).")
    return _unexamined(real)


def _misses_an_input(error: Exception) -> bool:
    """Sizes that do not fit give a RuntimeError or an IndexError, or fail before any forward starts."""
    in_forward = any(frame.name == "forward" for frame in traceback.extract_tb(error.__traceback__))
    lacks_argument = isinstance(error, TypeError) and "forward()" in str(error)
    return lacks_argument or (in_forward and isinstance(error, ValueError | TypeError | AttributeError))


def _brief(error: Exception) -> str:
    text = " ".join(str(error).split()).rstrip(".")
    return textwrap.shorten(text if isinstance(error, _NoCopy) else f"{type(error).__name__}: {text}", 200)


def _unexamined(model: PreTrainedModel) -> ModelStructure:
    """Returns what is safe for any model: it runs whole, with one document a row."""
    path = find_blocks(model)
    everything, tokens, logits, *blocks = weight_names(
        model, model, model.get_input_embeddings(), model.get_output_embeddings(), *block_modules(model, path)
    )
    in_blocks = {name for block in blocks for name in block}
    # Modules are listed in the order in which they run, as a rule, so the last norm comes after the last block.
    last = max((index for index, name in enumerate(everything) if name in in_blocks), default=len(everything))
    head = frozenset(everything[last + 1 :]).difference(tokens).union(logits)
    entry = frozenset(everything).difference(head, in_blocks).union(tokens)
    return ModelStructure(path, entry, head)


def _examine(source: ModelSource, model: PreTrainedModel, ids: Tensor) -> ModelStructure:
    name, router_loss = source.name, source.settings.router_loss
    check_causal(model, name)
    try:
        token_types = _needed_token_types(model, ids)
        packs = _isolates_documents(model, ids, token_types)
        whole = replace(_classify_params(model, ids), is_causal=True, supports_packing=packs, token_types=token_types)
        expected = _own_gradients(LayeredModel(model, whole, router_loss), ids)
    except Exception as error:
        raise UserError(f"{name} cannot be trained: a narrow copy of it fails ({_brief(error)}).") from error

    failure = None
    for takes_ready_masks in (True, False) if whole.blocks else ():
        split = replace(whole, layerwise=True, takes_ready_masks=takes_ready_masks)
        try:
            if _agree(_staged_gradients(LayeredModel(model, split, router_loss), ids), expected):
                return split
        except Exception as error:  # Stand-ins that the model does not expect can fail in any way.
            failure = error
        else:
            failure = None
            break

    try:
        agrees = _agree(_staged_gradients(LayeredModel(model, whole, router_loss), ids), expected)
    except Exception as error:
        raise UserError(f"{name} cannot be trained: its head does not run apart ({_brief(error)}).") from error
    if not agrees:
        raise UserError(f"{name} cannot be trained: its loss in chunks does not give its own gradients.")
    if failure:
        note(f"{name} runs whole, since its blocks do not run apart ({_brief(failure)}).")
    return whole


def _examine_chunked(source: ModelSource, real: ChunkedForCausalLM, ids: Tensor) -> ModelStructure:
    """It is split or refused, and never packed: chunks are counted from the start of a row."""
    if source.guide and any(
        RouterAuxLoss(half, source.settings.router_loss).weight for half in (real.large, real.small)
    ):
        raise UserError("A chunked model cannot balance a mixture of experts. To train without, add --router-loss 0.")
    failures: list[Exception] = []
    for config in tiny_configs(source.config):
        config.update({"chunk_tokens": _CHUNK_TOKENS, "guide_loss": "tokens", "frozen": []})
        try:
            model = _narrow_model(config, real, ids)
            check_causal(model, source.name)
            if _obeys_masks(model, ids):
                layered = ChunkedLayeredModel(
                    model, replace(_classify_params(model, ids), layerwise=True, is_causal=True)
                )
                if _agree(_staged_gradients(layered, ids), _own_gradients(layered, ids)):
                    return measure(layered.structure, model, real, ids)
            failures.clear()
            break
        except Exception as error:
            failures.append(error)
    cause = f" A narrow copy failed ({_brief(failures[0])})." if failures else ""
    raise UserError(
        f"A {real.config.large.model_type} model cannot guide a {real.config.small.model_type} model. Both must be "
        f"causal and run block by block, and the small one must follow position ids and an attention mask.{cause}"
    )


def _obeys_masks(model: ChunkedForCausalLM, ids: Tensor) -> bool:
    """With its slots hidden, the small half must give what it gives alone. ALiBi and recurrent layers do not."""
    row, tokens = Row.of(_CHUNK_TOKENS, 0, ids.shape[1], ids.device), model.get_input_embeddings()(ids)
    inputs = row.arguments(model.config.small, tokens.dtype, hide_slots=True)
    woven = model.small(inputs_embeds=row.weave(tokens, torch.randn_like(tokens)), **inputs, use_cache=False)
    return _close(woven.logits[:, row.token_places], model.small(input_ids=ids, use_cache=False).logits)


def _needed_token_types(model: PreTrainedModel, ids: Tensor) -> str | None:
    """Runs the model in training mode, in which some insist on being told which tokens are images."""
    try:
        model.train()(input_ids=ids, use_cache=False)
    except ValueError as error:
        name = next((name for name in _TOKEN_TYPES if name in str(error)), None)
        if name is None:
            raise
        model(input_ids=ids, **all_text(name, ids), use_cache=False)
        return name
    finally:
        model.eval()
    return None


def _isolates_documents(model: PreTrainedModel, ids: Tensor, token_types: str | None) -> bool:
    documents = ids.tensor_split([_FIRST_DOCUMENT_TOKENS], dim=1)
    positions = torch.cat([torch.arange(document.shape[1]) for document in documents]).repeat(_ROWS, 1)
    with torch.no_grad(), suppress(TypeError, ValueError):  # some models take no positions
        apart = torch.cat([model(input_ids=document, use_cache=False).logits for document in documents], dim=1)
        packed = model(input_ids=ids, position_ids=positions, **all_text(token_types, ids), use_cache=False)
        return _close(packed.logits, apart)
    return False


def _classify_params(model: PreTrainedModel, ids: Tensor) -> ModelStructure:
    """Sorts the weights outside the blocks by whether they act before the last block ends, after it, or never."""
    structure = _unexamined(model)
    if not (blocks := block_modules(model, structure.blocks)):
        return structure
    results = []

    def cut(_block: nn.Module, _inputs: object, result: Tensor | tuple[Tensor, ...]) -> object:
        results.append(result)
        return result.detach() if isinstance(result, Tensor) else (result[0].detach(), *result[1:])

    ends = [blocks[blocks.index(model.projection) - 1]] if isinstance(model, ChunkedForCausalLM) else []
    called: list[nn.Module] = []
    with ExitStack() as hooks:
        for module in model.modules():
            if next(module.children(), None) is None:
                hooks.enter_context(module.register_forward_pre_hook(lambda module, _: called.append(module)))
        for block in (*ends, blocks[-1]):
            hooks.enter_context(block.register_forward_hook(cut))
        logits = model(input_ids=ids, use_cache=False).logits
    if not results:
        return structure
    results = [*results[: len(ends)], results[-1]]
    outputs = [result if isinstance(result, Tensor) else result[0] for result in results]
    lengths = [0 if isinstance(result, Tensor) else len(result) for result in results]
    outer = structure.embed_params | structure.head
    entry, *bridge, head = (frozenset(_gradients(model, [output.sum()], outer)) for output in (*outputs, logits))
    # A table that is read but gets no gradient, such as one of fixed positions, must still be on the device.
    entry |= outer.intersection(chain(*weight_names(model, *called))).difference(head, *bridge)
    plain = ModelStructure(structure.blocks, entry, head, lengths[-1])
    if not ends:
        return plain
    return replace(plain, bridge=bridge[0].union(*weight_names(model, model.projection)), guide_tuple_length=lengths[0])


def _gradients(model: PreTrainedModel, outputs: list[Tensor], names: Iterable[str], retain: bool = True) -> Gradients:
    weights = {name: model.get_parameter(name) for name in names if model.get_parameter(name).requires_grad}
    found = torch.autograd.grad(outputs, list(weights.values()), retain_graph=retain, allow_unused=True)
    return {name: grad.to_dense() for name, grad in zip(weights, found, strict=True) if grad is not None}


def _own_gradients(layered: LayeredModel, ids: Tensor) -> Gradients:
    routed = {"output_router_logits": True} if layered.routing.weight else {}
    output = layered.model(input_ids=ids, use_cache=False, **routed)
    losses = [summed_loss(output.logits.flatten(0, 1), ids.flatten())]
    if routed:
        losses.append(output.aux_loss * layered.routing.weight * ids.numel())
    return _gradients(layered.model, losses, layered.weights)


def _staged_gradients(layered: LayeredModel, ids: Tensor) -> Gradients:
    """As the engine gets them: each stage is recomputed, and differentiated only for its input and its own weights."""
    micro = MicroBatch(ids, None, torch.ones_like(ids), torch.arange(ids.numel()), ids.flatten())
    hidden, block_arguments, routed = layered.embed(micro)
    tape: list[tuple[list[Tensor], Tensor, list[Tensor]]] = [([], hidden, routed)]
    for index in range(len(layered.layout.layers) - 2):
        entering = hidden.detach().requires_grad_()
        hidden, routed = layered.block(index, entering, micro, block_arguments[index], recompute=True)
        tape.append(([entering], hidden, routed))
    entering = hidden.detach().requires_grad_()
    tape.append(([entering], summed_loss(layered.logits(entering.flatten(0, 1)), micro.labels), []))
    if not layered.routing.weight:  # other side outputs are only reported
        tape = [(inputs, output, []) for inputs, output, _ in tape]
    router_grads: list[Tensor] = []
    if logits := [each.detach().requires_grad_() for *_, routed in tape for each in routed]:
        router_grads += torch.autograd.grad(layered.routing.loss(logits, micro.attention_mask) * ids.numel(), logits)
    total: Gradients = {}
    upstream: Tensor | None = torch.ones(())
    for stage, (inputs, output, routed) in reversed(list(zip(layered.layout.layers, tape, strict=True))):
        incoming = [upstream, *reversed([router_grads.pop() for _ in routed])]
        names = [name for name in stage.trains if layered.weights[name].requires_grad]
        wanted = [*(layered.weights[name] for name in names), *inputs]
        found = torch.autograd.grad([output, *routed], wanted, incoming, allow_unused=True)
        for name, grad in zip(names, found, strict=False):
            if grad is not None:
                total[name] = total.get(name, 0) + grad.to_dense()
        upstream = found[-1]
    return total


def _agree(found: Gradients, expected: Gradients) -> bool:
    # Some gradients, such as a key bias's, are zero but for rounding.
    noise = 1e-6 * float(torch.nn.utils.get_total_norm(expected.values()))
    return found.keys() == expected.keys() and all(_close(found[name], expected[name], noise) for name in expected)


def _close(found: Tensor, expected: Tensor, noise: float = 0.0) -> bool:
    return bool((found - expected).norm() <= 1e-4 * expected.norm() + noise)
