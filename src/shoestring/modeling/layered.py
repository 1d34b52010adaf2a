"""Runs any transformers causal LM a layer at a time, with no code for any one family.

The blocks are called directly. What comes before and after them is reached through the model's own forward, with the
blocks replaced by stubs. For the embedding, the stubs record each block's arguments, such as its mask and rotary
tables. For the head, they return the final hidden states, to which the model applies its own norm, output projection,
scale and soft cap. `probe.py` checks that this gives the model's own gradients.
"""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from shoestring.device import backend_for
from shoestring.errors import UserError, import_extra
from shoestring.modeling.attention import Attention, takes_ready_masks, use_attention
from shoestring.modeling.lazy_load import LazyWeights
from shoestring.modeling.structure import (
    LayerLayout,
    ModelStructure,
    block_modules,
    layerwise_layout,
    param_names,
    whole_layout,
)

_FP8_SIZE_MULTIPLE = 16  # The fp8 kernels need both sides of a matrix to be multiples of this.
_CAUSAL_CHECK_TOKENS = 6

Arguments = tuple[tuple[Any, ...], dict[str, Any]]  # What a block is called with, apart from its hidden states.
LabelledBlocks = tuple[str, list[nn.Module], list[str]]  # A title, some blocks, and a label for each position in them.


@dataclass
class MicroBatch:
    input_ids: Tensor  # (rows, tokens)
    position_ids: Tensor | None  # (rows, tokens), and only where a row holds several documents
    attention_mask: Tensor  # (rows, tokens), false on padding
    loss_indices: Tensor  # (loss tokens,), as indices into the flattened rows
    labels: Tensor  # (loss tokens,)


def run_block(block: nn.Module, hidden: Tensor, args: Sequence[Any], kwargs: dict[str, Any], recompute: bool) -> Tensor:
    """Runs a block on (rows, tokens, width), with activation checkpointing if `recompute`.

    This is the function that gets compiled. With the checkpoint inside the compiled region, the compiler leaves out
    the recomputation of the block's last product.
    """
    if recompute:
        output = checkpoint(block, hidden, *args, **kwargs, use_reentrant=False)
    else:
        output = block(hidden, *args, **kwargs)
    return output if isinstance(output, Tensor) else output[0]


class LayeredModel:
    """A model as the engine runs it: `embed`, then `block` for each block, then `logits`.

    If it cannot be split, `embed` runs all of it up to the output projection, and `logits` runs the rest.
    `router_loss` is the user's weight for the balancing loss of a mixture of experts. `lazy_weights` has the
    parameters whose values are still in the model's files.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        structure: ModelStructure,
        router_loss: float | None = None,
        lazy_weights: LazyWeights | None = None,
    ) -> None:
        self.model = model
        self.structure = structure
        self.lazy_weights = {} if lazy_weights is None else lazy_weights
        self.weights: dict[str, nn.Parameter] = dict(model.named_parameters())
        self.routing = RouterAuxLoss(model, router_loss)
        self.block_modules = self._find_block_modules()
        self.layout = self._lay_out()

        self._blocks = Blocks(self.block_modules, structure.tuple_length)
        self._input_embeddings = model.get_input_embeddings()
        self._output_embeddings = model.get_output_embeddings()
        self._is_known_causal = structure.is_causal
        self._takes_ready_masks = structure.takes_ready_masks and takes_ready_masks(model)
        if structure.layerwise:
            use_sparse_gradient(self._input_embeddings)

    def read(self, name: str) -> None:
        """Loads a parameter's values, if they are still in the model's files."""
        if name in self.lazy_weights:
            read_values = self.lazy_weights.pop(name)
            self.weights[name].data = read_values()

    def place(self, device: torch.device, attention: Attention, fp8: bool) -> None:
        """Moves the buffers, such as rotary tables, and sets the kernels. The engine places the parameters."""
        for module in self.model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(device))
        use_attention(self.model, attention)
        if fp8:
            _use_fp8(self.block_modules, emulate=not backend_for(device).has_fp8_kernels)

    def embed(self, micro: MicroBatch) -> tuple[Tensor, list[Arguments], list[Tensor]]:
        """Runs the first layer.

        Returns hidden states of (rows, tokens, width), each block's other arguments, and the logits of any routers.
        """
        inputs = {"input_ids": micro.input_ids}
        if micro.position_ids is not None:
            inputs["position_ids"] = micro.position_ids
        if not self.structure.layerwise:
            hidden, router_logits = self._run_body(inputs)
            return hidden, [], router_logits
        hidden, block_arguments = self._blocks.capture_layer_inputs(lambda: self._call_model(**inputs))
        return hidden, block_arguments, []

    def block(
        self,
        index: int,
        hidden: Tensor,
        micro: MicroBatch,
        arguments: Arguments,
        recompute: bool,
        run: Callable[..., Tensor] = run_block,
    ) -> tuple[Tensor, list[Tensor]]:
        """Runs one block on (rows, tokens, width). Returns its output, and the logits of any routers in it."""
        block = self.block_modules[index]
        args, kwargs = arguments
        with self.routing.recording(block) as router_logits:
            return run(block, hidden, args, kwargs, recompute), router_logits

    def logits(self, hidden: Tensor) -> Tensor:
        """Runs the last layer on any selection of tokens, from (tokens, width) to (tokens, vocabulary)."""
        dummy_ids = hidden.new_zeros((1, 1), dtype=torch.long)
        if not self.structure.layerwise:
            return self._run_output_projection(hidden, dummy_ids)

        def embedding_stub(ids: Tensor) -> Tensor:
            table = self._input_embeddings.weight  # It may be offloaded, so only its shape and type are used.
            return table.new_zeros((*ids.shape, table.shape[1]))

        # A ready-made mask spares transformers a check that would wait for the device.
        mask = hidden.new_zeros((1, 1, 1, 1)) if self._takes_ready_masks else None
        with patch_forward([self._input_embeddings], embedding_stub), self._blocks.stub_layers(hidden[None]):
            return self._call_model(input_ids=dummy_ids, attention_mask=mask).logits.flatten(0, -2)

    def aux_loss(self, aux_outputs: Sequence[Tensor], micro: MicroBatch) -> dict[str, Tensor]:
        """Returns means over one micro-batch, from what all its layers returned beside their hidden states.

        The one named "loss" joins the training loss. Any others are only reported.
        """
        return {"loss": self.routing.loss(aux_outputs, micro.attention_mask)}

    def token_shares(self) -> list[float]:
        """Returns, for each block, how many hidden states it computes for one token of text."""
        return [1.0] * len(self.block_modules)

    def labelled_blocks(self, ids: list[int], label: Callable[[list[int]], str]) -> list[LabelledBlocks]:
        """Says what each position in the blocks stands for, for pictures of attention. `label` names some tokens."""
        return [("", self.block_modules, [label([token]) for token in ids])]

    def _find_block_modules(self) -> list[nn.Module]:
        return block_modules(self.model, self.structure.blocks)

    def _lay_out(self) -> LayerLayout:
        model = self.model
        embed_params = tuple(sorted(self.structure.embed_params))
        head_params = tuple(sorted(self.structure.head))
        trained = [embed_params, *param_names(model, *self.block_modules), head_params]
        input_params, output_params = param_names(model, model.get_input_embeddings(), model.get_output_embeddings())
        if not self.structure.layerwise:
            return whole_layout(trained, output_params)
        # On its way to the head, the model's own forward also reads the embedding's small tables, such as positions.
        small_tables = tuple(name for name in embed_params if name not in input_params)
        return layerwise_layout(trained, also_read={len(trained) - 1: small_tables})

    def _run_body(self, inputs: dict[str, Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Runs a whole model up to its output projection. Returns that layer's input, and the routers' logits."""
        if not self._is_known_causal:
            # There was no tiny model to check, and this is the first time that all the weights are on the device.
            check_causal(self.model, f"This {self.model.config.model_type} model")
            self._is_known_causal = True
        captured: list[Tensor] = []

        def capture_input(_module: nn.Module, args: tuple[Tensor]) -> Tensor:
            captured.append(args[0])
            return args[0][:1, :1]  # The logits are not needed here, so only one token's are computed.

        with (
            self._output_embeddings.register_forward_pre_hook(capture_input),
            self.routing.recording(self.model) as router_logits,
        ):
            self._call_model(**inputs)
        return captured[0], router_logits

    def _run_output_projection(self, hidden: Tensor, dummy_ids: Tensor) -> Tensor:
        """Runs a whole model on one token without gradients, and swaps in `hidden` at its output projection."""
        wants_gradient = torch.is_grad_enabled()

        def swap_input(_module: nn.Module, _args: object) -> Tensor:
            torch.set_grad_enabled(wants_gradient)
            return hidden[None]

        with torch.no_grad(), self._output_embeddings.register_forward_pre_hook(swap_input):
            return self._call_model(input_ids=dummy_ids).logits.flatten(0, -2)

    def _call_model(self, input_ids: Tensor, **inputs: Any) -> Any:
        inputs |= text_token_types(self.structure.token_types, input_ids)
        if getattr(self.model.config.get_text_config(), "output_router_logits", False):
            inputs["output_router_logits"] = False  # `RouterAuxLoss` collects them itself.
        # With a cache, transformers would not look for document boundaries in the positions.
        return self.model(input_ids=input_ids, **inputs, use_cache=False, return_dict=True)


@dataclass(frozen=True)
class Blocks:
    """A run of blocks, which can be replaced by stubs so that a forward runs only what comes before or after them."""

    modules: list[nn.Module]
    tuple_length: int  # The length of a block's result, or 0 where that is a bare tensor.

    def capture_layer_inputs(self, forward: Callable[[], object]) -> tuple[Tensor, list[Arguments]]:
        """Runs `forward` up to the blocks. Returns the first one's hidden states, and each one's other arguments."""
        inputs: list[Tensor] = []
        arguments: list[Arguments] = []

        def record(hidden_states: Tensor, *args: Any, **kwargs: Any) -> object:
            inputs.append(hidden_states)
            arguments.append((args, kwargs))
            if len(inputs) == len(self.modules):
                raise _LastBlockReached
            return self._as_result(hidden_states)

        with patch_forward(self.modules, record), suppress(_LastBlockReached):
            forward()
        return inputs[0], arguments

    def stub_layers(self, hidden: Tensor) -> AbstractContextManager[None]:
        """Within this context, a forward applies what comes after the blocks to `hidden`."""
        return patch_forward(self.modules, lambda *_, **__: self._as_result(hidden))

    def _as_result(self, hidden: Tensor) -> object:
        if self.tuple_length == 0:
            return hidden
        other_outputs = [None] * (self.tuple_length - 1)
        return (hidden, *other_outputs)


class RouterAuxLoss:
    """The load-balancing loss of a mixture of experts, from the model's own routers and its own formula.

    `weight` is the user's, or None for the model's own. It becomes 0 if the model has no such loss.
    """

    def __init__(self, model: PreTrainedModel, weight: float | None) -> None:
        self._formula = getattr(sys.modules[type(model).__module__], "load_balancing_loss_func", None)
        self._experts_per_token = getattr(model.config.get_text_config(), "num_experts_per_tok", None)
        # transformers describes the routers by their class, or by a recorder that names the class.
        recorder = getattr(model.get_decoder(), "can_record_outputs", {}).get("router_logits")
        self._routers = _find_routers(model, recorder)
        self._output_index = getattr(recorder, "index", 0)

        self.weight: float = 0.0
        if self._formula and self._routers and self._experts_per_token:
            self.weight = _default_router_weight(model) if weight is None else weight

    @contextmanager
    def recording(self, module: nn.Module) -> Iterator[list[Tensor]]:
        """Collects the logits of the routers that run inside `module`, each of (tokens, experts)."""
        logits: list[Tensor] = []

        def record(_module: nn.Module, _inputs: object, output: Tensor | tuple[Tensor, ...]) -> None:
            logits.append(output[self._output_index] if isinstance(output, tuple) else output)

        with ExitStack() as hooks:
            if self.weight:
                for router in self._routers.intersection(module.modules()):
                    hooks.enter_context(router.register_forward_hook(record))
            yield logits

    def loss(self, logits: Sequence[Tensor], attention_mask: Tensor) -> Tensor:
        """Returns the weighted loss of one micro-batch, from every router's logits and a mask of (rows, tokens)."""
        assert self._formula is not None
        num_experts = logits[0].shape[-1]
        return self.weight * self._formula(tuple(logits), num_experts, self._experts_per_token, attention_mask)


@contextmanager
def patch_forward(modules: Sequence[nn.Module], forward: Callable[..., object]) -> Iterator[None]:
    """Replaces the forward of these module instances for a while."""
    earlier_patches = [vars(module).get("forward") for module in modules]
    try:
        for module in modules:
            vars(module)["forward"] = forward
        yield
    finally:
        for module, earlier in zip(modules, earlier_patches, strict=True):
            vars(module).pop("forward", None)
            if earlier is not None:
                vars(module)["forward"] = earlier


def use_sparse_gradient(embeddings: nn.Module) -> None:
    """A gradient of only the rows that were read takes no second table, and sums no frequent token in bf16."""
    if isinstance(embeddings, nn.Embedding):
        embeddings.sparse = True


def text_token_types(argument: str | None, ids: Tensor) -> dict[str, Tensor]:
    """Returns the argument that marks every token as text, for a model that needs one."""
    return {argument: torch.zeros_like(ids)} if argument else {}


def check_causal(model: PreTrainedModel, name: str) -> None:
    """Refuses a model whose logits for a prefix depend on what follows it.

    An encoder with a causal head would reach a loss near zero by reading the answers, and learn nothing.
    """
    table = model.get_input_embeddings().weight
    ids = torch.arange(2, 2 + 3 * _CAUSAL_CHECK_TOKENS, device=table.device) % len(table)
    prefix, one_ending, other_ending = ids.chunk(3)

    def prefix_logits(ending: Tensor) -> Tensor:
        row = torch.cat([prefix, ending])[None]
        return model(input_ids=row, use_cache=False).logits[0, : len(prefix)]

    was_training = model.training
    model.eval()
    with torch.no_grad():
        first = prefix_logits(one_ending)
        second = prefix_logits(other_ending)
    model.train(was_training)
    # Experts see other batches in the two passes, so their sums may round differently.
    tolerance = max(1e-5, 2 * torch.finfo(first.dtype).eps)
    if (first - second).float().norm() > tolerance * first.float().norm():
        raise UserError(f"{name} looks at later tokens, so it cannot learn to predict them. Name a causal model.")


class _LastBlockReached(Exception):
    """The last block's stub raises this to end a forward before the head."""


def _find_routers(model: PreTrainedModel, recorder: Any) -> set[nn.Module]:
    router_class = getattr(recorder, "target_class", recorder)
    if not isinstance(router_class, type):
        return set()
    part_of_path = getattr(recorder, "layer_name", None) or ""
    return {
        module
        for path, module in model.named_modules()
        if issubclass(type(module), router_class) and part_of_path in path
    }


def _default_router_weight(model: PreTrainedModel) -> float:
    """Returns the weight that transformers gives the loss, which it adds only if the config asks for router logits.

    Published configs have a coefficient even where they don't: gpt-oss's is 0.9, enough to drown what is to be learned.
    """
    text = model.config.get_text_config()
    if not getattr(text, "output_router_logits", False):
        return 0.0
    for holder, name in ((model, "router_aux_loss_coef"), (model, "aux_loss_coef"), (text, "router_aux_loss_coef")):
        if hasattr(holder, name):
            return getattr(holder, name) or 0.0
    return 0.0


def _use_fp8(blocks: Iterable[nn.Module], emulate: bool) -> None:
    """Runs the blocks' matrix products in fp8, through torchao. The parameters stay as they are stored."""
    float8 = import_extra("torchao.float8")
    config = float8.Float8LinearConfig(pad_inner_dim=True, emulate=emulate)

    def can_convert(module: nn.Module, _name: str) -> bool:
        if type(module) is not nn.Linear:
            return False
        return module.in_features % _FP8_SIZE_MULTIPLE == 0 and module.out_features % _FP8_SIZE_MULTIPLE == 0

    for block in blocks:
        float8.convert_to_float8_training(block, module_filter_fn=can_convert, config=config)
