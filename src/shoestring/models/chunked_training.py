"""How the chunked model trains: its settings, the layers that the engine runs, and the check of a pair of halves.

The engine sees one list of blocks: the large half's, a bridge, and the small half's. The bridge applies the large
half's last norm and the projection, and weaves the result among the small half's embeddings.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig

from shoestring.config.settings import ModelConfig
from shoestring.errors import UserError
from shoestring.modeling.layered import (
    Arguments,
    Blocks,
    LabelledBlocks,
    LayeredModel,
    MicroBatch,
    RouterAuxLoss,
    check_causal,
    run_block,
    use_sparse_gradient,
)
from shoestring.modeling.lazy_load import LazyWeights
from shoestring.modeling.probe import (
    build_tiny_model,
    gives_own_gradients,
    is_close,
    one_line,
    random_ids,
    split_outer_params,
)
from shoestring.modeling.structure import (
    LayerLayout,
    ModelStructure,
    block_modules,
    find_blocks,
    layerwise_layout,
    param_names,
)
from shoestring.modeling.tiny import measure, tiny_configs
from shoestring.models.chunked import DEFAULT_CHUNK_TOKENS, ChunkedConfig, ChunkedForCausalLM, WovenRow

_PROBE_CHUNK_TOKENS = 3
_MOST_LABELLED_CHUNKS = 24


def join_configs(small: PreTrainedConfig, large: PreTrainedConfig, settings: ModelConfig) -> ChunkedConfig:
    """Returns the config of a new chunked model."""
    for half in (small, large):
        if isinstance(half, ChunkedConfig):
            raise UserError(f"{half.name_or_path} already has a guide. To train it further, name it with no --guide.")
        if type(half) not in MODEL_FOR_CAUSAL_LM_MAPPING:
            raise UserError(f"{half.name_or_path} needs Python code of its own, so it cannot be used with --guide.")
    dtype = small.dtype if small.dtype == large.dtype else torch.float32
    config = ChunkedConfig(large, small, settings.chunk_tokens or DEFAULT_CHUNK_TOKENS, dtype=dtype)
    # A new projection has everything to learn, so --freeze-small leaves it out.
    return _with_loss_and_freezing(config, settings, freezable=["small"])


def apply_settings(config: PreTrainedConfig, settings: ModelConfig, is_checkpoint: bool) -> PreTrainedConfig:
    """Returns the config of a model that is named with no --guide, and may be a chunked model that was saved.

    Only a checkpoint goes on with the loss and the freezing that it had.
    """
    sets_training = settings.freeze_small or settings.guide_loss != "tokens"
    if not isinstance(config, ChunkedConfig):
        if sets_training or settings.chunk_tokens:
            raise UserError("--chunk-tokens, --guide-loss and --freeze-small are for a chunked model. Add --guide.")
        return config
    if settings.chunk_tokens not in (None, config.chunk_tokens):
        raise UserError(f"This model was trained on chunks of {config.chunk_tokens} tokens. Drop --chunk-tokens.")
    if is_checkpoint and not sets_training:
        return config
    return _with_loss_and_freezing(config, settings, freezable=["projection", "small"])


def check_no_router_loss(model: ChunkedForCausalLM, router_loss: float | None) -> None:
    if any(RouterAuxLoss(half, router_loss).weight for half in model.joined_models):
        raise UserError("A chunked model cannot balance a mixture of experts. To train without, add --router-loss 0.")


def probe(name: str, config: ChunkedConfig, meta: ChunkedForCausalLM) -> ModelStructure:
    """Tries a tiny version of the pair, which either runs a layer at a time or is refused.

    It is never packed, since chunks are counted from the start of a row.
    """
    refusal = (
        f"A {config.large.model_type} model cannot guide a {config.small.model_type} model. Both must be causal and "
        "run block by block, and the small one must follow position ids and an attention mask."
    )
    ids = random_ids()
    failures = []
    for tiny_config in tiny_configs(config):
        tiny_config.update({"chunk_tokens": _PROBE_CHUNK_TOKENS, "guide_loss": "tokens", "frozen": []})
        try:
            tiny = build_tiny_model(tiny_config, meta, ids)
            check_causal(tiny, name)
            layered = _split(tiny, ids) if _obeys_masks(tiny, ids) else None
            if layered and gives_own_gradients(layered, ids):
                return measure(layered.structure, tiny, layered.block_modules, meta, ids)
        except Exception as error:  # Sizes that no longer fit together can fail in any way.
            failures.append(error)
        else:
            raise UserError(refusal)
    raise UserError(f"{refusal} A tiny version failed ({one_line(failures[0])}).")


@dataclass(frozen=True)
class ChunkedStructure(ModelStructure):
    """`embed_params` are the large half's, while `blocks`, `tuple_length` and `head` are the small half's."""

    large_tuple_length: int = 0


class ChunkedLayeredModel(LayeredModel):
    """Up to the bridge there is a hidden state for each chunk, then for each token or slot, and last for each token.

    The large half's input travels beside its hidden states, since the bridge may be on a rank with no embeddings.
    Under the mse loss the bridge gives each token's loss instead, and the small blocks only hand it on.
    """

    def __init__(
        self,
        model: ChunkedForCausalLM,
        structure: ModelStructure,
        router_loss: float | None = None,
        lazy_weights: LazyWeights | None = None,
    ) -> None:
        assert isinstance(structure, ChunkedStructure)
        super().__init__(model, structure, router_loss, lazy_weights)
        self._bridge_index = self.block_modules.index(model.projection)
        self._large_blocks = Blocks(self.block_modules[: self._bridge_index], structure.large_tuple_length)
        self._small_blocks = Blocks(self.block_modules[self._bridge_index + 1 :], structure.tuple_length)
        small_structure = ModelStructure(
            structure.blocks, frozenset(), frozenset(), tuple_length=structure.tuple_length, layerwise=True
        )
        self._small = LayeredModel(model.small, small_structure)
        use_sparse_gradient(model.large.get_input_embeddings())

    def embed(self, micro: MicroBatch) -> tuple[Tensor, list[Arguments], list[Tensor]]:
        """Returns the large half's hidden states and its input, side by side as (rows, chunks, both widths)."""
        assert micro.position_ids is None, "chunks would span documents"
        model = self.model
        chunks = model.chunks(micro.input_ids, micro.attention_mask)
        hidden, large_arguments = self._large_blocks.capture_layer_inputs(
            lambda: model.large(inputs_embeds=chunks, use_cache=False)
        )
        # The small blocks' masks and rotary tables depend only on the shape of their input.
        row = self._woven_row(micro)
        placeholder = chunks.new_zeros((len(chunks), len(row.positions), model.projection.out_features))
        small_inputs = row.model_inputs(model.config.small, chunks.dtype) | {"use_cache": False}
        _, small_arguments = self._small_blocks.capture_layer_inputs(
            lambda: model.small(inputs_embeds=placeholder, **small_inputs)
        )
        bridge_arguments: Arguments = ((), small_inputs)
        return torch.cat([hidden, chunks.detach()], dim=-1), [*large_arguments, bridge_arguments, *small_arguments], []

    def block(
        self,
        index: int,
        hidden: Tensor,
        micro: MicroBatch,
        arguments: Arguments,
        recompute: bool,
        run: Callable[..., Tensor] = run_block,
    ) -> tuple[Tensor, list[Tensor]]:
        if index <= self._bridge_index:
            hidden, chunks = hidden.tensor_split([-self.model.projection.in_features], dim=-1)
            if index == self._bridge_index:
                return self._bridge(hidden, chunks.detach(), micro, arguments)
            hidden, _ = super().block(index, hidden, micro, arguments, recompute, run)
            return torch.cat([hidden, chunks], dim=-1), []

        if self._predicts_chunks:
            return hidden.clone(), []  # It is a copy because the engine may offload a layer's input.
        hidden, _ = super().block(index, hidden, micro, arguments, recompute, run)
        if index == len(self.block_modules) - 1:
            hidden = hidden.index_select(1, self._woven_row(micro).token_places)
        return hidden, []

    def logits(self, hidden: Tensor) -> Tensor:
        return self._small.logits(hidden)

    def aux_loss(self, aux_outputs: Sequence[Tensor], micro: MicroBatch) -> dict[str, Tensor]:
        return {"l2_distance": aux_outputs[0]}

    def token_shares(self) -> list[float]:
        per_chunk = 1 / self.model.config.chunk_tokens
        large_and_bridge = [per_chunk] * (self._bridge_index + 1)
        small = [per_chunk + 1] * len(self._small_blocks.modules)  # They see every token, and a slot for each chunk.
        return large_and_bridge + small

    def labelled_blocks(self, ids: list[int], label: Callable[[list[int]], str]) -> list[LabelledBlocks]:
        size = self.model.config.chunk_tokens
        chunk_labels = [label(ids[start : start + size]) for start in range(0, len(ids), size)]
        item_labels = []
        for position, token in enumerate(ids):
            if position > 0 and position % size == 0:
                item_labels.append("◆ guide")
            item_labels.append(label([token]))
        return [
            ("large model, ", self._large_blocks.modules, chunk_labels[:_MOST_LABELLED_CHUNKS]),
            ("small model, ", self._small_blocks.modules, item_labels),
        ]

    @property
    def _predicts_chunks(self) -> bool:
        return self.model.training and self.model.config.guide_loss == "mse"

    def _find_block_modules(self) -> list[nn.Module]:
        """The projection stands for the bridge."""
        model = self.model
        large_blocks = block_modules(model.large, find_blocks(model.large))
        return [*large_blocks, model.projection, *block_modules(model.small, self.structure.blocks)]

    def _lay_out(self) -> LayerLayout:
        model = self.model
        embed_params = tuple(sorted(self.structure.embed_params))
        bridge_params = tuple(sorted(self.structure.bridge))
        trained = [embed_params, *param_names(model, *self.block_modules), tuple(sorted(self.structure.head))]
        bridge_idx = 1 + self.block_modules.index(model.projection)
        trained[bridge_idx] = bridge_params

        # Every run through a half's own forward reads that half's small tables, such as its positions.
        large_input, small_input = param_names(model, model.large.get_input_embeddings(), model.get_input_embeddings())
        large_tables = tuple(name for name in embed_params if name not in large_input)
        small_tables = tuple(name for name in bridge_params if name.startswith("small.") and name not in small_input)
        also_read = {0: small_tables, bridge_idx: large_tables, len(trained) - 1: small_tables}
        return layerwise_layout(trained, also_read)

    def _woven_row(self, micro: MicroBatch) -> WovenRow:
        return WovenRow.of(self.model.config.chunk_tokens, 0, micro.input_ids.shape[1], micro.input_ids.device)

    def _bridge(
        self, hidden: Tensor, chunks: Tensor, micro: MicroBatch, arguments: Arguments
    ) -> tuple[Tensor, list[Tensor]]:
        """Takes two tensors of (rows, chunks, large width), and returns (rows, tokens and slots, small width).

        Under the mse loss it returns (rows, tokens, 1). The auxiliary output is the mean of that error.
        """
        model = self.model
        with self._large_blocks.stub_layers(hidden):
            guidance = model.large(inputs_embeds=chunks, use_cache=False).last_hidden_state[:, :-1]

        chunk_errors = (guidance.float() - chunks[:, 1:].float()).square().mean(-1)
        # A position gets the error of the chunk of the token after it. Nothing predicts the first chunk.
        label_positions = torch.arange(1, micro.input_ids.shape[1] + 1, device=hidden.device)
        token_errors = F.pad(chunk_errors, (1, 1)).index_select(1, label_positions // model.config.chunk_tokens)
        mean_error = token_errors.detach().flatten()[micro.loss_indices].mean()
        if self._predicts_chunks:
            return token_errors[..., None], [mean_error]

        embeddings = model.get_input_embeddings()(micro.input_ids)
        woven = self._woven_row(micro).weave(embeddings, model.projection(guidance))
        _, small_inputs = arguments
        hidden, _ = self._small_blocks.capture_layer_inputs(lambda: model.small(inputs_embeds=woven, **small_inputs))
        return hidden, [mean_error]


def _with_loss_and_freezing(config: ChunkedConfig, settings: ModelConfig, freezable: list[str]) -> ChunkedConfig:
    config = copy.deepcopy(config)
    config.guide_loss = settings.guide_loss
    if settings.guide_loss == "mse":
        config.frozen = ["projection", "small"]
    elif settings.freeze_small:
        config.frozen = freezable
    else:
        config.frozen = []
    return config


def _obeys_masks(model: ChunkedForCausalLM, ids: Tensor) -> bool:
    """Whether the small half, with its slots hidden, gives what it gives alone. ALiBi and recurrent layers do not."""
    row = WovenRow.of(_PROBE_CHUNK_TOKENS, 0, ids.shape[1], ids.device)
    embeddings = model.get_input_embeddings()(ids)
    woven = row.weave(embeddings, torch.randn_like(embeddings))
    inputs = row.model_inputs(model.config.small, embeddings.dtype, hide_slots=True)
    with_slots = model.small(inputs_embeds=woven, **inputs, use_cache=False).logits
    alone = model.small(input_ids=ids, use_cache=False).logits
    return is_close(with_slots[:, row.token_places], alone)


def _split(model: ChunkedForCausalLM, ids: Tensor) -> ChunkedLayeredModel | None:
    """Divides a tiny model into layers. Returns None if a half has no list of blocks that it runs."""
    small_path = find_blocks(model.small)
    large_blocks = block_modules(model.large, find_blocks(model.large))
    small_blocks = block_modules(model.small, small_path)
    if not large_blocks or not small_blocks:
        return None
    all_params, *block_params = param_names(model, model, *large_blocks, *small_blocks)
    outer_params = frozenset(all_params).difference(chain(*block_params))
    found = split_outer_params(model, ids, outer_params, [large_blocks[-1], small_blocks[-1]])
    if found is None:
        return None
    (embed_params, bridge, head), (large_tuple_length, small_tuple_length) = found
    structure = ChunkedStructure(
        small_path,
        embed_params,
        head,
        bridge,
        tuple_length=small_tuple_length,
        large_tuple_length=large_tuple_length,
        layerwise=True,
        is_causal=True,
    )
    return ChunkedLayeredModel(model, structure)
