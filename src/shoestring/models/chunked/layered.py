"""The chunked model as a row of stages: the large blocks, a bridge, and the small blocks."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from shoestring.modeling.layered import Arguments, Blocks, LayeredModel, MicroBatch, run_block
from shoestring.modeling.structure import ModelStructure
from shoestring.models.chunked.model import ChunkedForCausalLM, Row


class ChunkedLayeredModel(LayeredModel):
    """Hidden states are one a chunk up to the bridge, then one a token or slot, and at the end one a token.

    The large half's input travels beside its hidden states, since the bridge may be on a worker with no embeddings.
    Under the mse loss the bridge gives each token's loss instead, and the small blocks only hand it on.
    """

    def __init__(self, model: ChunkedForCausalLM, structure: ModelStructure, router_loss: float | None = None) -> None:
        super().__init__(model, structure, router_loss)
        row = self.blocks.modules
        self._large = Blocks(row[: row.index(model.projection)], structure.guide_tuple_length)
        self._small = LayeredModel(
            model.small, ModelStructure(structure.blocks, frozenset(), frozenset(), structure.tuple_length, True)
        )
        if isinstance(table := model.large.get_input_embeddings(), nn.Embedding):
            table.sparse = True

    def embed(self, micro: MicroBatch) -> tuple[Tensor, list[Arguments], list[Tensor]]:
        assert micro.position_ids is None, "chunks would span documents"
        chunks = self.model.chunks(micro.input_ids, micro.attention_mask)
        hidden, large = self._large.capture_layer_inputs(
            lambda: self.model.large(inputs_embeds=chunks, use_cache=False)
        )
        row = self._row(micro)
        blank = chunks.new_zeros((len(chunks), len(row.positions), self.model.projection.out_features))
        inputs = row.arguments(self.model.config.small, chunks.dtype) | {"use_cache": False}
        _, small = self._small.blocks.capture_layer_inputs(lambda: self.model.small(inputs_embeds=blank, **inputs))
        return torch.cat([hidden, chunks.detach()], dim=-1), [*large, ((), inputs), *small], []

    def block(
        self,
        index: int,
        hidden: Tensor,
        micro: MicroBatch,
        arguments: Arguments,
        recompute: bool,
        run: Callable[..., Tensor] = run_block,
    ) -> tuple[Tensor, list[Tensor]]:
        bridge = len(self._large.modules)
        if index <= bridge:
            hidden, chunks = hidden.tensor_split([-self.model.projection.in_features], dim=-1)
            if index == bridge:
                return self._bridge(hidden, chunks.detach(), micro, arguments)
            return torch.cat([super().block(index, hidden, micro, arguments, recompute, run)[0], chunks], dim=-1), []
        if self._predicts_chunks:
            return hidden.clone(), []  # the engine may park its input
        hidden, _ = super().block(index, hidden, micro, arguments, recompute, run)
        is_last = index == len(self.blocks.modules) - 1
        return hidden.index_select(1, self._row(micro).token_places) if is_last else hidden, []

    def logits(self, hidden: Tensor) -> Tensor:
        return self._small.logits(hidden)

    def aux_loss(self, aux_outputs: Sequence[Tensor], micro: MicroBatch) -> dict[str, Tensor]:
        return {"l2_distance": aux_outputs[0]}

    @property
    def _predicts_chunks(self) -> bool:
        return self.model.training and self.model.config.guide_loss == "mse"

    def _row(self, micro: MicroBatch) -> Row:
        return Row.of(self.model.config.chunk_tokens, 0, micro.input_ids.shape[1], micro.input_ids.device)

    def _bridge(
        self, hidden: Tensor, chunks: Tensor, micro: MicroBatch, arguments: Arguments
    ) -> tuple[Tensor, list[Tensor]]:
        model, (_, inputs) = self.model, arguments
        with self._large.stub_layers(hidden):
            guidance = model.large(inputs_embeds=chunks, use_cache=False).last_hidden_state[:, :-1]
        errors = (guidance.float() - chunks[:, 1:].float()).square().mean(-1)
        # A position is charged for the chunk of the token after it. Nothing predicts the first chunk.
        chunk_of_target = (
            torch.arange(1, micro.input_ids.shape[1] + 1, device=hidden.device) // model.config.chunk_tokens
        )
        charges = nn.functional.pad(errors, (1, 1)).index_select(1, chunk_of_target)
        distance = charges.detach().flatten()[micro.loss_indices].mean()
        if self._predicts_chunks:
            return charges[..., None], [distance]
        woven = self._row(micro).weave(model.get_input_embeddings()(micro.input_ids), model.projection(guidance))
        return self._small.blocks.capture_layer_inputs(lambda: model.small(inputs_embeds=woven, **inputs))[0], [
            distance
        ]
