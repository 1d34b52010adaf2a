"""Any transformers causal LM as a row of stages, with no code for any one family.

The model's own forward runs with its blocks replaced by stand-ins. Going in, they record each block's arguments.
Coming out, they hand back a few hidden states, and the model applies its own norm, head, scale and soft cap.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from shoestring.errors import UserError
from shoestring.models.attention import Attention, takes_ready_masks, use_attention
from shoestring.models.deferring import LazyWeights
from shoestring.models.fp8 import use_fp8
from shoestring.models.layout import ModelStructure, block_modules, lay_out
from shoestring.models.routing import RouterAuxLoss
from shoestring.models.standins import Arguments, Blocks, patch_forward

_CAUSAL_TOKENS = 6


@dataclass
class MicroBatch:
    input_ids: Tensor
    position_ids: Tensor | None  # only where a row holds several documents
    attention_mask: Tensor  # false on padding
    loss_indices: Tensor  # indices into the flattened rows
    labels: Tensor  # one for each of those
    block_arguments: list[Arguments] = field(default_factory=list)


def run_block(block: nn.Module, hidden: Tensor, args: Sequence[Any], kwargs: dict[str, Any], recompute: bool) -> Tensor:
    # With the checkpoint inside a compiled region, the compiler leaves out the last product's recomputation.
    output = (
        checkpoint(block, hidden, *args, **kwargs, use_reentrant=False) if recompute else block(hidden, *args, **kwargs)
    )
    return output if isinstance(output, Tensor) else output[0]


def summed_loss(logits: Tensor, targets: Tensor, label_smoothing: float = 0.0) -> Tensor:
    return F.cross_entropy(logits.float(), targets, reduction="sum", label_smoothing=label_smoothing)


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

    def embed(self, micro: MicroBatch) -> tuple[Tensor, list[Tensor]]:
        """The first stage: its hidden states, and the logits of any routers in it."""
        inputs = {"input_ids": micro.input_ids} | (
            {} if micro.position_ids is None else {"position_ids": micro.position_ids}
        )
        if self.blocks.modules:
            hidden, micro.block_arguments[:] = self.blocks.capture_layer_inputs(lambda: self._call_model(**inputs))
            return hidden, []
        if not self._is_causal:  # No narrow copy could be asked, and this is the first time that the weights are here.
            check_causal(self.model, f"This {self.model.config.model_type} model")
            self._is_causal = True
        seen: list[Tensor] = []

        def intercept(_head: nn.Module, args: tuple[Tensor]) -> Tensor:
            seen.append(args[0])
            return args[0][:1, :1]

        with self._head.register_forward_pre_hook(intercept), self.routing.recording(self.model) as routed:
            self._call_model(**inputs)
        return seen[0], routed

    def block(
        self, index: int, hidden: Tensor, micro: MicroBatch, recompute: bool, run: Callable[..., Tensor] = run_block
    ) -> tuple[Tensor, list[Tensor]]:
        block = self.blocks.modules[index]
        with self.routing.recording(block) as routed:
            return run(block, hidden, *micro.block_arguments[index], recompute), routed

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

    def loss(self, hidden: Tensor, targets: Tensor, summed: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """The training loss of these tokens, summed."""
        return summed(self.logits(hidden), targets)

    def aux_loss(self, aux_outputs: Sequence[Tensor], micro: MicroBatch) -> dict[str, Tensor]:
        """Means over one micro-batch, from what all its stages returned beside their hidden states.

        "loss" joins the training loss; any others are only reported.
        """
        return {"loss": self.routing.loss(aux_outputs, micro.attention_mask)}

    def _call_model(self, **inputs: Tensor | None) -> Any:
        # With a cache, transformers would not look for document boundaries in the positions.
        records_routers = getattr(self.model.config.get_text_config(), "output_router_logits", False)
        quiet = {"output_router_logits": False} if records_routers else {}
        return self.model(**inputs, **quiet, use_cache=False, return_dict=True)
