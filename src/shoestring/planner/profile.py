"""The sizes that a plan depends on.

A `ModelProfile` describes the model alone, and is read from a copy that has no weights. A `BatchShape` describes a
step's rows. A `Workload` joins the two with how the model is trained and how many workers share it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import accumulate, pairwise
from typing import Self

import torch
from torch import nn

from shoestring.config.settings import Precision
from shoestring.modeling import attention
from shoestring.modeling.build import meta_model
from shoestring.modeling.lazy_load import is_in_a_block, prediction_blocks
from shoestring.modeling.load import streams
from shoestring.modeling.resolve import ModelSource
from shoestring.modeling.structure import ModelStructure
from shoestring.modeling.tiny import (
    chosen_experts,
    compiled_widths,
    hidden_width,
    largest_size,
    matrix_widths,
    scan_layers,
)
from shoestring.optim.freeze import FreezeSchedule
from shoestring.optim.rules import UpdateRule, state_bytes
from shoestring.planner.plan import FP32_BYTES, STORED_DTYPES, ParallelDims, select_offloaded

_SHARED_COPY_SIZE = 1.1  # Compressed sync keeps a copy of the weights, and a tenth more for what is in flight.


@dataclass(frozen=True)
class ModelProfile:
    family: str  # This is the config's `model_type`.
    structure: ModelStructure
    shapes: tuple[dict[str, torch.Size], ...]  # The parameter groups are the embedding, each block and the head.
    fixed: frozenset[str]  # The model itself freezes these weights.

    parameters: int  # This counts all that are loaded.
    idle_parameters: int  # Text never uses these, such as a vision tower's.
    carried_parameters: int  # These are never loaded, only copied into checkpoints. It is an estimate.
    loaded_at_once: int  # These parameters are in RAM together while loading. The rest come a tensor at a time.
    head_parameters: int  # This includes a table that is tied to the embedding.
    block_parameters_per_token: float  # This is over all blocks. A mixture of experts uses only some of its own.

    block_widths: tuple[float, ...]  # For each block, so many values a token enter or leave its matrices.
    block_scans: tuple[int, ...]  # For each block, it has so many scan layers, such as Mamba's.
    compiled_saved_width: int  # The widest block saves so many values a token when it is compiled.
    compiled_inner_width: int  # Its widest activation has so many.
    width: int
    heads: int
    head_size: int  # This is the widest attention head's.
    vocabulary: int

    builds_scores: bool  # The model's own attention keeps a score for every pair of tokens.
    drops_attention: bool
    can_flex: bool
    can_split_documents: bool
    routed: bool  # It is a mixture of experts.
    has_router_loss: bool
    caps_logits: bool

    @classmethod
    def of(cls, source: ModelSource, structure: ModelStructure, vocabulary: int = 0) -> Self:
        """Measures the model, with its embeddings grown to `vocabulary` rows if they have fewer."""
        model = meta_model(source.config, vocabulary)
        text_config = model.config.get_text_config()
        weights = dict(model.named_parameters())
        sizes = {name: weight.numel() for name, weight in weights.items()}
        layered = source.layered(model, structure)
        param_groups = layered.layout.param_groups
        width = hidden_width(model)

        blocks = layered.block_modules or [model]
        # A chunked model's large blocks compute less than one hidden state for each token.
        states_per_token = list(zip(blocks, layered.token_shares() or [1], strict=True))
        experts_per_token = chosen_experts(text_config) or 1
        has_router_loss = layered.routing.weight > 0
        saved_width, inner_width = max(compiled_widths(block, width) for block in blocks)

        parameters = sum(sizes.values())
        used_parameters = sum(sizes[name] for group in param_groups for name in group)
        streamed_parameters = 0
        if streams(source):
            streamed_parameters = sum(size for name, size in sizes.items() if is_in_a_block(name))
        # A multi-token prediction layer is one more block, behind a matrix that joins two hidden states.
        prediction_layer_parameters = sum(weight.numel() for weight in blocks[-1].parameters()) + 2 * width**2
        prediction_layers = 0 if source.settings.from_scratch else prediction_blocks(model)

        return cls(
            family=model.config.model_type,
            structure=structure,
            shapes=tuple({name: weights[name].shape for name in group} for group in param_groups),
            fixed=frozenset(name for name, weight in weights.items() if not weight.requires_grad),
            parameters=parameters,
            idle_parameters=parameters - used_parameters,
            carried_parameters=prediction_layers * prediction_layer_parameters,
            loaded_at_once=parameters - streamed_parameters,
            head_parameters=sum(sizes[name] for name in structure.head),
            block_parameters_per_token=sum(
                states * _parameters_per_token(block, experts_per_token) for block, states in states_per_token
            ),
            block_widths=tuple(states * matrix_widths(model, block, structure) for block, states in states_per_token),
            block_scans=tuple(len(scan_layers(block)) for block in blocks),
            compiled_saved_width=saved_width,
            compiled_inner_width=inner_width,
            width=width,
            heads=largest_size(text_config, "num_attention_heads") or 0,
            head_size=attention.widest_head(model),
            vocabulary=len(model.get_output_embeddings().weight),
            builds_scores=attention.builds_scores(model),
            drops_attention=attention.dropout_rate(model) > 0,
            can_flex=attention.can_flex(model),
            can_split_documents=attention.can_split_documents(model),
            routed=has_router_loss or experts_per_token > 1,
            has_router_loss=has_router_loss,
            caps_logits=bool(getattr(text_config, "final_logit_softcapping", None)),
        )

    @property
    def blocks(self) -> int:
        return max(1, len(self.shapes) - 2)

    @cached_property
    def tied_parameters(self) -> int:
        """The head reads so many parameters that belong to the embedding's group."""
        return self.head_parameters - sum(shape.numel() for shape in self.shapes[-1].values())

    def layers(self, start: int, stop: int) -> Self:
        """Returns the part that a pipeline stage holds. Its embedding or head is an empty group if it lacks one."""
        head_index = len(self.shapes) - 1
        has_head = stop > head_index
        embedding = self.shapes[0] if start == 0 else {}
        blocks = self.shapes[max(1, start) : min(stop, head_index)]
        head = self.shapes[head_index] if has_head else {}
        return replace(
            self,
            shapes=(embedding, *blocks, head),
            head_parameters=self.head_parameters if has_head else 0,
            vocabulary=self.vocabulary if has_head else 0,
            block_parameters_per_token=self.block_parameters_per_token * max(1, len(blocks)) / self.blocks,
        )


@dataclass(frozen=True)
class BatchShape:
    """The rows of one step."""

    rows: int
    seq_len: int
    packed: bool = False  # A row may hold several documents.

    @property
    def tokens(self) -> int:
        return self.rows * self.seq_len


@dataclass(frozen=True)
class ParamGroupSize:
    parameters: int
    trained: int  # So many of them ever train.
    largest_tensor: int
    state_bytes: int


@dataclass(frozen=True)
class Workload:
    """What there is to plan for. Without a `rule` and a `freeze_schedule`, the model is only evaluated."""

    model: ModelProfile
    batch: BatchShape
    precision: Precision
    parallel_dims: ParallelDims
    steps: int = 0
    rule: UpdateRule | None = None
    freeze_schedule: FreezeSchedule | None = None
    compresses_sync: bool = False  # Replicas, if there are several, exchange compressed differences.
    caches_kernels: bool = True  # bf16 products generate a kernel for each shape, and keep it in RAM.
    groups_in_flight: int = 1  # An early stage of a pipeline has several micro-batch groups between their two passes.

    @property
    def trains(self) -> bool:
        return self.rule is not None

    @property
    def keeps_state(self) -> bool:
        """Whether the optimizer has moments. Plain SGD has none."""
        return self.rule is not None and bool(self.rule.moments)

    @property
    def clips_by_model(self) -> bool:
        """Whether every update must wait for the norm of the whole model's gradient."""
        return self.rule is not None and self.rule.clip_by == "model"

    @property
    def never_trained(self) -> frozenset[str]:
        return self.freeze_schedule.never_trained if self.freeze_schedule else frozenset()

    @property
    def replica_rows(self) -> int:
        return math.ceil(self.batch.rows / self.parallel_dims.replicas)

    @cached_property
    def param_groups(self) -> list[ParamGroupSize]:
        groups = []
        for shapes in self.model.shapes:
            sizes = [shape.numel() for shape in shapes.values()]
            trained = [shape for name, shape in shapes.items() if name not in self.never_trained]
            groups.append(
                ParamGroupSize(
                    parameters=sum(sizes),
                    trained=sum(shape.numel() for shape in trained),
                    largest_tensor=max(sizes, default=0),
                    state_bytes=sum(map(self._state_bytes, trained)),
                )
            )
        return groups

    @cached_property
    def used_parameters(self) -> int:
        return sum(group.parameters for group in self.param_groups)

    @cached_property
    def trained_parameters(self) -> int:
        """So many parameters train at one step or another."""
        return sum(group.trained for group in self.param_groups)

    @cached_property
    def active_share(self) -> float:
        """Of the whole model's parameters that ever train, this share trains at any one step."""
        if self.freeze_schedule is None:
            return 1.0
        shapes = {name: shape for group in self.freeze_schedule.param_groups for name, shape in group.items()}
        ever_trained = sum(math.prod(shape) for name, shape in shapes.items() if name not in self.never_trained)
        return self.freeze_schedule.summary_at(0)["active_parameters"] / ever_trained

    @property
    def trained_share(self) -> float:
        """Of all the parameters that text uses, this share trains at any one step."""
        return self.trained_parameters / self.used_parameters * self.active_share

    @cached_property
    def offloaded_weight_bytes(self) -> Callable[[int], list[int]]:
        """Maps a plan's count of offloaded weights to the bytes that each parameter group offloads."""
        return self._offloaded_bytes(frozenset(), lambda shape: shape.numel() * self.stored_value_bytes)

    @cached_property
    def offloaded_state_bytes(self) -> Callable[[int], list[int]]:
        """Maps a plan's count of offloaded states to the bytes that each parameter group offloads."""
        return self._offloaded_bytes(self.never_trained, self._state_bytes)

    @property
    def stored_value_bytes(self) -> int:
        return STORED_DTYPES[self.precision].itemsize

    @property
    def weight_bytes(self) -> int:
        """The size of the weights that are loaded."""
        return self.model.parameters * self.stored_value_bytes

    @property
    def result_bytes(self) -> int:
        """The size of the saved model, which also has the tensors that are only carried along."""
        return self.weight_bytes + self.model.carried_parameters * self.stored_value_bytes

    @property
    def checkpoint_bytes(self) -> int:
        return self.result_bytes + sum(group.state_bytes for group in self.param_groups)

    @property
    def exchange_bytes(self) -> int:
        """The RAM that compressed sync takes: the shared copy, and this replica's part of the error feedback."""
        replicas = self.parallel_dims.replicas
        if replicas == 1 or not self.compresses_sync:
            return 0
        return int(FP32_BYTES * self.trained_parameters * (_SHARED_COPY_SIZE + 1 / replicas))

    @property
    def block_flops_per_token(self) -> float:
        """The forward pass of all blocks, with causal attention over a whole row."""
        model = self.model
        matrix_flops = 2 * model.block_parameters_per_token
        attention_flops = 2 * model.blocks * self.batch.seq_len * model.width if model.heads else 0
        return matrix_flops + attention_flops

    @property
    def head_flops_per_token(self) -> float:
        return 2 * self.model.head_parameters

    @property
    def passes(self) -> float:
        """A step's work in forward passes, without recomputation.

        Forward is one and the gradients of activations are another. Those of weights are a third, where they train.
        """
        return 2 + self.trained_share if self.trains else 1

    def training_flops(self, tokens: int, scored_tokens: int) -> float:
        return self.passes * (self.block_flops_per_token * tokens + self.head_flops_per_token * scored_tokens)

    @cached_property
    def stage_starts(self) -> tuple[int, ...]:
        """The first layer of each pipeline stage. The last stage takes fewer blocks, by what the head costs."""
        stages = self.parallel_dims.stages
        if stages == 1:
            return (0,)
        blocks = self.model.blocks
        head_in_blocks = self.head_flops_per_token / self.block_flops_per_token * blocks
        work_per_stage = (blocks + head_in_blocks) / stages
        last_blocks = max(1, round(work_per_stage - head_in_blocks))
        earlier_blocks = blocks - last_blocks
        block_counts = [(earlier_blocks + stage) // (stages - 1) for stage in range(stages - 1)]
        return (0, *(1 + blocks_before for blocks_before in accumulate(block_counts)))

    @cached_property
    def per_stage(self) -> list["Workload"]:
        """What each worker of one replica has to do: its own layers, on that replica's rows."""
        batch = replace(self.batch, rows=self.replica_rows)
        bounds = pairwise([*self.stage_starts, len(self.model.shapes)])
        stages = self.parallel_dims.stages
        return [
            replace(self, model=self.model.layers(start, stop), batch=batch, groups_in_flight=stages - stage)
            for stage, (start, stop) in enumerate(bounds)
        ]

    def _state_bytes(self, shape: torch.Size) -> int:
        return state_bytes(self.rule, shape, self.precision) if self.rule else 0

    def _offloaded_bytes(
        self, left_out: frozenset[str], bytes_of: Callable[[torch.Size], int]
    ) -> Callable[[int], list[int]]:
        groups = self.model.shapes
        sizes = [{name: shape.numel() for name, shape in group.items() if name not in left_out} for group in groups]
        tensor_bytes = {name: bytes_of(shape) for group in groups for name, shape in group.items()}

        @cache  # The search asks for the same counts thousands of times.
        def by_group(count: int) -> list[int]:
            chosen = select_offloaded(sizes, count)
            return [sum(tensor_bytes[name] for name in group if name in chosen) for group in groups]

        return by_group


def _parameters_per_token(block: nn.Module, experts_per_token: int) -> float:
    """Counts only the chosen experts of a stack of them, which has the shape (experts, rows, columns)."""
    total = 0.0
    for weight in block.parameters():
        is_stack_of_experts = weight.ndim == 3 and experts_per_token > 1
        used_share = min(1, experts_per_token / len(weight)) if is_stack_of_experts else 1
        total += weight.numel() * used_share
    return total
