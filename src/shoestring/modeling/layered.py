"""Any transformers causal LM as a row of stages, with no code for any one family.

The model's own forward runs with its blocks replaced by stand-ins. Going in, they record each block's arguments.
Coming out, they hand back a few hidden states, and the model applies its own norm, head, scale and soft cap.

Running the blocks' matrix products in fp8, through torchao. The weights stay as they are stored.

The balancing loss of a mixture of experts, from the model's own routers and its own formula.

Running only a part of a model's own forward, by putting stand-ins in the place of its blocks.
"""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from shoestring.errors import UserError, import_extra
from shoestring.modeling.attention import Attention, takes_ready_masks, use_attention
from shoestring.modeling.lazy_load import LazyWeights
from shoestring.modeling.structure import ModelStructure, block_modules, lay_out

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class _LastBlockReached(Exception):
    pass


@dataclass(frozen=True)
class Blocks:
    modules: list[nn.Module]
    tuple_length: int  # of a block's result; 0 where it is a bare tensor

    def capture_layer_inputs(self, forward: Callable[[], object]) -> tuple[Tensor, list[Arguments]]:
        """Runs what comes before the blocks. Returns the first one's input, and each one's other arguments."""
        seen: list[Tensor] = []
        arguments: list[Arguments] = []

        def record(hidden_states: Tensor, *args: Any, **kwargs: Any) -> object:
            seen.append(hidden_states)
            arguments.append((args, kwargs))
            if len(seen) == len(self.modules):
                raise _LastBlockReached
            return self._as_result(hidden_states)

        with patch_forward(self.modules, record), suppress(_LastBlockReached):
            forward()
        return seen[0], arguments

    def stub_layers(self, hidden: Tensor) -> AbstractContextManager[None]:
        """Within this, a forward applies what comes after the blocks to `hidden`."""
        return patch_forward(self.modules, lambda *_, **__: self._as_result(hidden))

    def _as_result(self, hidden: Tensor) -> object:
        return (hidden, *[None] * (self.tuple_length - 1)) if self.tuple_length else hidden


@contextmanager
def patch_forward(modules: Sequence[nn.Module], forward: Callable[..., object]) -> Iterator[None]:
    own = [vars(module).get("forward") for module in modules]
    try:
        for module in modules:
            vars(module)["forward"] = forward
        yield
    finally:
        for module, previous in zip(modules, own, strict=True):
            vars(module).pop("forward", None)
            if previous is not None:
                vars(module)["forward"] = previous


def _default_weight(model: PreTrainedModel) -> float:
    """The weight that transformers gives the loss, which it adds only if the config asks for the routers' logits.

    Published configs have a coefficient even where they don't: gpt-oss's is 0.9, enough to drown what is to be learned.
    """
    text = model.config.get_text_config()
    if not getattr(text, "output_router_logits", False):
        return 0.0
    for holder, name in ((model, "router_aux_loss_coef"), (model, "aux_loss_coef"), (text, "router_aux_loss_coef")):
        if hasattr(holder, name):
            return getattr(holder, name)
    return 0.0


class RouterAuxLoss:
    """`weight` is the user's, or None for the model's own. It becomes 0 if the model has no such loss."""

    def __init__(self, model: PreTrainedModel, weight: float | None) -> None:
        self._formula = getattr(sys.modules[type(model).__module__], "load_balancing_loss_func", None)
        self._chosen_experts = getattr(model.config.get_text_config(), "num_experts_per_tok", None)
        recorder = getattr(model.get_decoder(), "can_record_outputs", {}).get("router_logits")
        router_class = getattr(recorder, "target_class", recorder)
        self._index = getattr(recorder, "index", 0)
        place = getattr(recorder, "layer_name", None) or ""
        self._routers: set[nn.Module] = {
            module
            for path, module in model.named_modules()
            if isinstance(router_class, type) and issubclass(type(module), router_class) and place in path
        }
        if weight is None:
            weight = _default_weight(model)
        has_loss = self._formula and self._routers and self._chosen_experts
        self.weight: float = weight if weight and has_loss else 0.0

    @contextmanager
    def recording(self, module: nn.Module) -> Iterator[list[Tensor]]:
        """Collects the logits of the routers that run inside `module`."""
        logits: list[Tensor] = []

        def record(_module: nn.Module, _inputs: object, output: Tensor | tuple[Tensor, ...]) -> None:
            logits.append(output[self._index] if isinstance(output, tuple) else output)

        with ExitStack() as hooks:
            for router in self._routers.intersection(module.modules()) if self.weight else ():
                hooks.enter_context(router.register_forward_hook(record))
            yield logits

    def loss(self, logits: Sequence[Tensor], real: Tensor) -> Tensor:
        """The weighted loss of one micro-batch, from every router's logits. `real` is false on padding."""
        assert self._formula is not None
        return self.weight * self._formula(tuple(logits), logits[0].shape[-1], self._chosen_experts, real)


_SIDE_MULTIPLE = 16  # which the kernels need


def use_fp8(blocks: Iterable[nn.Module], emulate: bool) -> None:
    float8 = import_extra("torchao.float8")
    config = float8.Float8LinearConfig(pad_inner_dim=True, emulate=emulate)

    def suits(module: nn.Module, _name: str) -> bool:
        return type(module) is nn.Linear and not (
            module.in_features % _SIDE_MULTIPLE or module.out_features % _SIDE_MULTIPLE
        )

    for block in blocks:
        float8.convert_to_float8_training(block, module_filter_fn=suits, config=config)


_CAUSAL_TOKENS = 6


@dataclass
class MicroBatch:
    input_ids: Tensor
    position_ids: Tensor | None  # only where a row holds several documents
    attention_mask: Tensor  # false on padding
    loss_indices: Tensor  # indices into the flattened rows
    labels: Tensor  # one for each of those


def run_block(block: nn.Module, hidden: Tensor, args: Sequence[Any], kwargs: dict[str, Any], recompute: bool) -> Tensor:
    # With the checkpoint inside a compiled region, the compiler leaves out the last product's recomputation.
    output = (
        checkpoint(block, hidden, *args, **kwargs, use_reentrant=False) if recompute else block(hidden, *args, **kwargs)
    )
    return output if isinstance(output, Tensor) else output[0]


def summed_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), targets, reduction="sum")


def all_text(token_types: str | None, ids: Tensor) -> dict[str, Tensor]:
    """Returns the argument that marks every token as text, for a model that needs one."""
    return {token_types: torch.zeros_like(ids)} if token_types else {}


def check_causal(model: PreTrainedModel, name: str) -> None:
    """An encoder with a causal head would reach a loss near zero by reading the answers, and learn nothing."""
    table = model.get_input_embeddings().weight
    start, *endings = (torch.arange(2, 2 + 3 * _CAUSAL_TOKENS, device=table.device) % len(table)).chunk(3)
    was_training = model.training
    with torch.no_grad():
        model.eval()
        first, second = (
            model(input_ids=torch.cat([start, ending])[None], use_cache=False).logits[0, :_CAUSAL_TOKENS]
            for ending in endings
        )
        model.train(was_training)
    # Experts see other batches in the two passes, so their sums may round differently.
    rounding = max(1e-5, 2 * torch.finfo(first.dtype).eps)
    if (first - second).float().norm() > rounding * first.float().norm():
        raise UserError(f"{name} looks at later tokens, so it cannot learn to predict them. Name a causal model.")


class LayeredModel:
    """A model that cannot be split has two stages: all of it up to the head's input, and the head."""

    def __init__(self, model: PreTrainedModel, structure: ModelStructure, router_loss: float | None = None) -> None:
        self.model, self.structure = model, structure
        self.lazy_weights: LazyWeights = {}  # weights whose values are still in the model's files
        self.layout = lay_out(model, structure)
        self.weights: dict[str, nn.Parameter] = dict(model.named_parameters())
        self.routing = RouterAuxLoss(model, router_loss)
        self.blocks = Blocks(
            block_modules(model, structure.blocks) if structure.layerwise else [], structure.tuple_length
        )
        self._token_table, self._head = model.get_input_embeddings(), model.get_output_embeddings()
        self._is_causal = structure.is_causal
        self._takes_ready_masks = structure.takes_ready_masks and takes_ready_masks(model)
        if isinstance(self._token_table, nn.Embedding) and structure.layerwise:
            # Only the rows that were read: no second table, and frequent tokens are not summed in bf16.
            self._token_table.sparse = True

    def read(self, name: str) -> None:
        if name in self.lazy_weights:
            self.weights[name].data = self.lazy_weights.pop(name)()

    def place(self, device: torch.device, attention: Attention, fp8: bool) -> None:
        """Moves the buffers, such as rotary tables. The weights are the engine's to place."""
        for module in self.model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(device))
        use_attention(self.model, attention)
        if fp8:
            use_fp8(block_modules(self.model, self.structure.blocks), emulate=device.type == "cpu")

    def embed(self, micro: MicroBatch) -> tuple[Tensor, list[Arguments], list[Tensor]]:
        """The first stage: its hidden states, each block's other arguments, and the logits of any routers in it."""
        inputs = {"input_ids": micro.input_ids} | (
            {} if micro.position_ids is None else {"position_ids": micro.position_ids}
        )
        if self.blocks.modules:
            hidden, block_arguments = self.blocks.capture_layer_inputs(lambda: self._call_model(**inputs))
            return hidden, block_arguments, []
        if not self._is_causal:  # No narrow copy could be asked, and this is the first time that the weights are here.
            check_causal(self.model, f"This {self.model.config.model_type} model")
            self._is_causal = True
        seen: list[Tensor] = []

        def intercept(_head: nn.Module, args: tuple[Tensor]) -> Tensor:
            seen.append(args[0])
            return args[0][:1, :1]

        with self._head.register_forward_pre_hook(intercept), self.routing.recording(self.model) as routed:
            self._call_model(**inputs)
        return seen[0], [], routed

    def block(
        self,
        index: int,
        hidden: Tensor,
        micro: MicroBatch,
        arguments: Arguments,
        recompute: bool,
        run: Callable[..., Tensor] = run_block,
    ) -> tuple[Tensor, list[Tensor]]:
        block = self.blocks.modules[index]
        with self.routing.recording(block) as routed:
            return run(block, hidden, *arguments, recompute), routed

    def logits(self, hidden: Tensor) -> Tensor:
        """The last stage, for any selection of tokens: (tokens, width) to (tokens, vocabulary)."""
        token = hidden.new_zeros((1, 1), dtype=torch.long)
        if not self.blocks.modules:
            wants_gradient = torch.is_grad_enabled()

            def substitute(_head: nn.Module, _args: object) -> Tensor:
                torch.set_grad_enabled(wants_gradient)
                return hidden[None]

            with torch.no_grad(), self._head.register_forward_pre_hook(substitute):
                return self._call_model(input_ids=token).logits.flatten(0, -2)
        table = self._token_table.weight
        # A ready-made mask spares transformers a check that would wait for the device.
        mask = hidden.new_zeros((1, 1, 1, 1)) if self._takes_ready_masks else None
        with (
            patch_forward([self._token_table], lambda ids: table.new_zeros((*ids.shape, table.shape[1]))),
            self.blocks.stub_layers(hidden[None]),
        ):
            return self._call_model(input_ids=token, attention_mask=mask).logits.flatten(0, -2)

    def aux_loss(self, aux_outputs: Sequence[Tensor], micro: MicroBatch) -> dict[str, Tensor]:
        """Means over one micro-batch, from what all its stages returned beside their hidden states.

        "loss" joins the training loss; any others are only reported.
        """
        return {"loss": self.routing.loss(aux_outputs, micro.attention_mask)}

    def _call_model(self, input_ids: Tensor, **inputs: Tensor | None) -> Any:
        # With a cache, transformers would not look for document boundaries in the positions.
        records_routers = getattr(self.model.config.get_text_config(), "output_router_logits", False)
        quiet = {"output_router_logits": False} if records_routers else {}
        inputs |= all_text(self.structure.token_types, input_ids)
        return self.model(input_ids=input_ids, **inputs, **quiet, use_cache=False, return_dict=True)
