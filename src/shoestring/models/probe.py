"""Finding out, on a narrow copy of a model, what can safely be done to the real one.

A model whose blocks share state still gives the right loss when split, so it is the gradients that are compared.
"""

import math
import warnings
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import replace

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from shoestring.errors import UserError
from shoestring.models.build import from_config, skeleton
from shoestring.models.chunked import ChunkedForCausalLM
from shoestring.models.chunked.slots import Row
from shoestring.models.chunked.stack import ChunkedStack
from shoestring.models.layout import Anatomy, block_modules, find_blocks, weight_names
from shoestring.models.routing import Routing
from shoestring.models.shrink import FIRST_PLAIN_TOKEN, VOCABULARY, shrunken
from shoestring.models.source import Source, loading
from shoestring.models.stack import MicroBatch, Stack, summed_loss

_MOST_PARAMETERS = 100_000_000
_ROWS, _TOKENS, _FIRST_DOCUMENT_TOKENS = 2, 12, 5
_CHUNK_TOKENS = 3

Gradients = dict[str, Tensor]


def examine(source: Source) -> Anatomy:
    with (
        torch.random.fork_rng(devices=[]),
        torch.enable_grad(),
        loading("model", source.name),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        torch.default_generator.manual_seed(0)
        real = skeleton(source.config)
        if real.get_output_embeddings() is None:
            raise UserError(f"{source.name} has no output layer that predicts tokens.")
        ids = torch.randint(FIRST_PLAIN_TOKEN, VOCABULARY, (_ROWS, _TOKENS))
        if isinstance(real, ChunkedForCausalLM):
            return _examine_chunked(source, real, ids)
        for config in shrunken(source.config):
            if (model := _narrow_model(config, real, ids)) is not None:
                return _examine(model, ids, source.name)
        return _unexamined(real)


def matrix_widths(module: nn.Module, chosen_experts: int) -> int:
    """How many values enter and leave the module's matrices for one token."""
    shapes = [weight.shape for weight in module.parameters()]
    return sum(sum(shape[-2:]) * (chosen_experts if len(shape) == 3 else 1) for shape in shapes if len(shape) > 1)


def compiled_widths(block: nn.Module, width: int) -> tuple[int, int]:
    """How many values a compiled block keeps of one token for backward, and how many more it makes there.

    It keeps what enters and leaves its matrices and norms, once: a block has four distinct inputs to its matrices.
    """
    shapes = [weight.shape for weight in block.parameters() if weight.ndim == 2]
    norms = sum(weight.ndim == 1 and name.endswith("weight") for name, weight in block.named_parameters())
    kept = sum(map(sum, shapes)) + width * (norms - 2 - max(0, len(shapes) - 4))
    return max(width, kept), sum(max(shape) for shape in shapes if max(shape) > width)


def chosen_experts(model: PreTrainedModel) -> int:
    return getattr(model.config.get_text_config(), "num_experts_per_tok", None) or 1


def _narrow_model(config: PreTrainedConfig, real: PreTrainedModel, ids: Tensor) -> PreTrainedModel | None:
    with suppress(Exception):  # sizes that no longer fit together can fail in any way
        shapes = {name: weight.shape for name, weight in skeleton(config).named_parameters()}
        same_weights = shapes.keys() == dict(real.named_parameters()).keys()
        if same_weights and sum(map(math.prod, shapes.values())) <= _MOST_PARAMETERS:
            model = from_config(config).eval()
            with torch.no_grad():
                for weight in model.parameters():  # a gate that starts at zero would hide the path behind it
                    weight.add_(torch.randn_like(weight), alpha=0.05)
                if model(input_ids=ids, use_cache=False).logits.isfinite().all():
                    return model
    return None


def _unexamined(model: PreTrainedModel) -> Anatomy:
    """What is safe for any model: whole, and one document a row."""
    path = find_blocks(model)
    everything, tokens, head, *blocks = weight_names(
        model, model, model.get_input_embeddings(), model.get_output_embeddings(), *block_modules(model, path)
    )
    return Anatomy(path, frozenset(everything).difference(head, *blocks).union(tokens), frozenset(head))


def _examine(model: PreTrainedModel, ids: Tensor, name: str) -> Anatomy:
    if not _is_causal(model, ids):
        raise UserError(f"{name} looks at later tokens, so it cannot learn to predict them. Name a causal model.")
    anatomy = _dissect(model, ids)
    expected = _own_gradients(Stack(model, anatomy), ids)
    for candidate in (replace(anatomy, splits=True), anatomy) if anatomy.blocks else (anatomy,):
        with suppress(Exception):  # stand-ins that the model does not expect can fail in any way
            if _agree(_staged_gradients(Stack(model, candidate), ids), expected):
                return _measured(model, replace(candidate, packs=_isolates_documents(model, ids)), ids)
    raise UserError(
        f"{name} cannot be trained here: its loss in chunks does not give the gradients of its own forward."
    )


def _examine_chunked(source: Source, real: ChunkedForCausalLM, ids: Tensor) -> Anatomy:
    """It is split or refused, and never packed: chunks are counted from the start of a row."""
    if source.guide and any(Routing(half, source.settings.router_loss).weight for half in (real.large, real.small)):
        raise UserError("A chunked model cannot balance a mixture of experts. To train without, add --router-loss 0.")
    for config in shrunken(source.config):
        config.update({"chunk_tokens": _CHUNK_TOKENS, "guide_loss": "tokens", "frozen": []})
        for window in ("sliding_window", "window_size", "attention_chunk_size"):  # so that a short row outgrows it
            if getattr(config.get_text_config(), window, None):
                setattr(config.get_text_config(), window, 2 * _CHUNK_TOKENS)
        with suppress(Exception):
            if (model := _narrow_model(config, real, ids)) and _is_causal(model, ids) and _obeys_masks(model, ids):
                stack = ChunkedStack(model, replace(_dissect(model, ids), splits=True))
                if _agree(_staged_gradients(stack, ids), _own_gradients(stack, ids)):
                    return _measured(model, stack.anatomy, ids)
    raise UserError(
        f"A {real.config.large.model_type} model cannot guide a {real.config.small.model_type} model. Both must be "
        "causal and run block by block, and the small one must follow position ids and an attention mask."
    )


def _obeys_masks(model: ChunkedForCausalLM, ids: Tensor) -> bool:
    """With its slots hidden, the small half must give what it gives alone. ALiBi and recurrent layers do not."""
    row, tokens = Row.of(_CHUNK_TOKENS, 0, ids.shape[1], ids.device), model.get_input_embeddings()(ids)
    inputs = row.arguments(model.config.small, tokens.dtype, hide_slots=True)
    woven = model.small(inputs_embeds=row.weave(tokens, torch.randn_like(tokens)), **inputs, use_cache=False)
    return _close(woven.logits[:, row.token_places], model.small(input_ids=ids, use_cache=False).logits)


def _is_causal(model: PreTrainedModel, ids: Tensor) -> bool:
    same_start = torch.stack([ids[0], torch.cat([ids[0, :_FIRST_DOCUMENT_TOKENS], ids[1, _FIRST_DOCUMENT_TOKENS:]])])
    with torch.no_grad():
        first, second = model(input_ids=same_start, use_cache=False).logits[:, :_FIRST_DOCUMENT_TOKENS]
    return _close(first, second)


def _isolates_documents(model: PreTrainedModel, ids: Tensor) -> bool:
    documents = ids.tensor_split([_FIRST_DOCUMENT_TOKENS], dim=1)
    positions = torch.cat([torch.arange(document.shape[1]) for document in documents]).repeat(_ROWS, 1)
    with torch.no_grad(), suppress(TypeError, ValueError):  # some models take no positions
        apart = torch.cat([model(input_ids=document, use_cache=False).logits for document in documents], dim=1)
        return _close(model(input_ids=ids, position_ids=positions, use_cache=False).logits, apart)
    return False


def _dissect(model: PreTrainedModel, ids: Tensor) -> Anatomy:
    """Sorts the weights outside the blocks by whether they act before the last block ends, after it, or never."""
    anatomy = _unexamined(model)
    if not (blocks := block_modules(model, anatomy.blocks)):
        return anatomy
    results = []

    def cut(_block: nn.Module, _inputs: object, result: Tensor | tuple[Tensor, ...]) -> object:
        results.append(result)
        return result.detach() if isinstance(result, Tensor) else (result[0].detach(), *result[1:])

    ends = [blocks[blocks.index(model.projection) - 1]] if isinstance(model, ChunkedForCausalLM) else []
    with ExitStack() as hooks:
        for block in (*ends, blocks[-1]):
            hooks.enter_context(block.register_forward_hook(cut))
        logits = model(input_ids=ids, use_cache=False).logits
    if not results:
        return anatomy
    results = [*results[: len(ends)], results[-1]]
    outputs = [result if isinstance(result, Tensor) else result[0] for result in results]
    lengths = [0 if isinstance(result, Tensor) else len(result) for result in results]
    outer = anatomy.entry | anatomy.head
    entry, *bridge, head = (frozenset(_gradients(model, [output.sum()], outer)) for output in (*outputs, logits))
    plain = Anatomy(anatomy.blocks, entry, head, lengths[-1])
    if not ends:
        return plain
    return replace(plain, bridge=bridge[0].union(*weight_names(model, model.projection)), guide_tuple_length=lengths[0])


def _gradients(model: PreTrainedModel, outputs: list[Tensor], names: Iterable[str], retain: bool = True) -> Gradients:
    weights = {name: model.get_parameter(name) for name in names}
    found = torch.autograd.grad(outputs, list(weights.values()), retain_graph=retain, allow_unused=True)
    return {name: grad.to_dense() for name, grad in zip(weights, found, strict=True) if grad is not None}


def _own_gradients(stack: Stack, ids: Tensor) -> Gradients:
    routed = {"output_router_logits": True} if stack.routing.weight else {}
    output = stack.model(input_ids=ids, use_cache=False, **routed)
    losses = [summed_loss(output.logits.flatten(0, 1), ids.flatten())]
    if routed:
        losses.append(output.aux_loss * stack.routing.weight * ids.numel())
    return _gradients(stack.model, losses, stack.weights)


def _staged_gradients(stack: Stack, ids: Tensor) -> Gradients:
    """As the engine gets them: each stage is recomputed, and differentiated only for its input and its own weights."""
    micro = MicroBatch(ids, None, torch.ones_like(ids), torch.arange(ids.numel()), ids.flatten())
    hidden, routed = stack.enter(micro)
    tape: list[tuple[list[Tensor], Tensor, list[Tensor]]] = [([], hidden, routed)]
    for index in range(len(stack.layout.stages) - 2):
        entering = hidden.detach().requires_grad_()
        hidden, routed = stack.block(index, entering, micro, recompute=True)
        tape.append(([entering], hidden, routed))
    entering = hidden.detach().requires_grad_()
    tape.append(([entering], summed_loss(stack.logits(entering.flatten(0, 1)), micro.targets), []))
    if not stack.routing.weight:  # other side outputs are only reported
        tape = [(inputs, output, []) for inputs, output, _ in tape]
    router_grads: list[Tensor] = []
    if logits := [each.detach().requires_grad_() for *_, routed in tape for each in routed]:
        router_grads += torch.autograd.grad(stack.routing.loss(logits, micro.real) * ids.numel(), logits)
    total: Gradients = {}
    upstream: Tensor | None = torch.ones(())
    for stage, (inputs, output, routed) in reversed(list(zip(stack.layout.stages, tape, strict=True))):
        incoming = [upstream, *reversed([router_grads.pop() for _ in routed])]
        wanted = [*(stack.weights[name] for name in stage.trains), *inputs]
        found = torch.autograd.grad([output, *routed], wanted, incoming, allow_unused=True)
        for name, grad in zip(stage.trains, found, strict=False):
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


def _measured(model: PreTrainedModel, anatomy: Anatomy, ids: Tensor) -> Anatomy:
    blocks = block_modules(model, anatomy.blocks) or [model]
    values = ids.numel() * sum(matrix_widths(block, chosen_experts(model)) for block in blocks)
    anatomy = replace(anatomy, saved_bytes_fp32=_saved_bytes(model, ids) / values)
    with suppress(RuntimeError):  # not every operation has a bf16 kernel for these sizes
        return replace(anatomy, saved_bytes_half=_saved_bytes(model.bfloat16(), ids) / values)
    return replace(anatomy, saved_bytes_half=anatomy.saved_bytes_fp32)


def _saved_bytes(model: PreTrainedModel, ids: Tensor) -> int:
    storages: dict[int, torch.UntypedStorage] = {}

    def remember(tensor: Tensor) -> None:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    with torch.autograd.graph.saved_tensors_hooks(remember, lambda nothing: nothing):
        model(input_ids=ids, use_cache=False)
    weights = {weight.untyped_storage().data_ptr() for weight in (*model.parameters(), *model.buffers())}
    return sum(storage.nbytes() for address, storage in storages.items() if address not in weights)
