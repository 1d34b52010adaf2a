"""The sizes that a plan depends on, read from a model that has no weights."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import accumulate, pairwise
from typing import Self

import torch

from shoestring.config import Config
from shoestring.config.settings import Precision
from shoestring.distributed.compressed_sync import SyncMethod
from shoestring.modeling import attention
from shoestring.modeling.build import meta_model
from shoestring.modeling.layered import RouterAuxLoss
from shoestring.modeling.lazy_load import is_in_a_block
from shoestring.modeling.load import streams
from shoestring.modeling.resolve import ModelSource
from shoestring.modeling.structure import ModelStructure, block_modules, lay_out, token_shares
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
from shoestring.planner.plan import STORED_DTYPES, ParallelDims, select_offloaded


@dataclass(frozen=True)
class UnitSize:
    parameters: int
    trained: int  # those that ever train
    largest_tensor: int
    state_bytes: int


@dataclass(frozen=True)
class ModelProfile:
    family: str
    structure: ModelStructure
    shapes: tuple[dict[str, torch.Size], ...]  # of each unit's weights
    parameters: int  # all that are loaded, with those of parts that text never reaches
    idle_parameters: int  # those
    loaded_at_once: int  # the others are read a tensor at a time
    head_parameters: int  # with a tied table
    block_parameters_per_token: float  # a mixture of experts uses only some
    block_widths: tuple[float, ...]  # see `matrix_widths`; for each block of the whole model
    block_scans: tuple[int, ...]  # how many scan layers each has
    compiled_widths: tuple[int, int]  # see the function; of the widest block
    width: int
    heads: int
    head_size: int  # of the widest attention head
    vocabulary: int
    builds_scores: bool
    drops_attention: bool
    can_flex: bool
    can_split_documents: bool
    routed: bool
    caps_logits: bool  # which keeps one more copy of them, and makes one more gradient
    precision: Precision
    rule: UpdateRule | None  # none when only evaluating
    freeze_schedule: FreezeSchedule
    exchanges: bool  # replicas keep a shared copy of the weights
    parallel_dims: ParallelDims
    rows: int
    seq_len: int
    packed: bool
    steps: int
    groups_in_flight: int = 1  # more at the start of a pipeline

    @classmethod
    def of(
        cls,
        source: ModelSource,
        vocabulary: int,
        structure: ModelStructure,
        config: Config,
        precision: Precision,
        parallel_dims: ParallelDims,
        *,
        rows: int,
        seq_len: int,
        packed: bool = False,
        steps: int = 0,
    ) -> Self:
        """With no `steps`, it is only evaluated."""
        model = meta_model(source.config, vocabulary)
        text, weights = model.config.get_text_config(), dict(model.named_parameters())
        blocks, experts = block_modules(model, structure.blocks) or [model], chosen_experts(text) or 1
        shares = list(zip(blocks, token_shares(model, structure.blocks) or [1], strict=True))
        shapes = tuple(
            {name: weights[name].shape for name in names} for names in lay_out(model, structure).param_groups
        )
        fixed = frozenset(name for name, weight in weights.items() if not weight.requires_grad)
        parameters = sum(weight.numel() for weight in weights.values())
        routed = RouterAuxLoss(model, source.settings.router_loss).weight > 0
        width = hidden_width(model)
        parallel_dims.check_pipeline(len(blocks), structure.layerwise, routed)
        return cls(
            family=model.config.model_type,
            structure=structure,
            shapes=shapes,
            parameters=parameters,
            idle_parameters=parameters - sum(shape.numel() for unit in shapes for shape in unit.values()),
            loaded_at_once=sum(
                w.numel() for name, w in weights.items() if not (streams(source) and is_in_a_block(name))
            ),
            head_parameters=sum(weights[name].numel() for name in structure.head),
            block_parameters_per_token=sum(
                share * weight.numel() * (min(1, experts / len(weight)) if weight.ndim == 3 and experts > 1 else 1)
                for block, share in shares
                for weight in block.parameters()
            ),
            block_widths=tuple(share * matrix_widths(model, block, structure) for block, share in shares),
            block_scans=tuple(len(scan_layers(block)) for block in blocks),
            compiled_widths=max(compiled_widths(block, width) for block in blocks),
            width=width,
            heads=largest_size(text, "num_attention_heads") or 0,
            head_size=attention.widest_head(model),
            vocabulary=len(model.get_output_embeddings().weight),
            builds_scores=attention.builds_scores(model),
            drops_attention=attention.dropout_rate(model) > 0,
            can_flex=attention.can_flex(model),
            can_split_documents=attention.can_split_documents(model),
            routed=routed or experts > 1,
            caps_logits=bool(getattr(text, "final_logit_softcapping", None)),
            precision=precision,
            rule=UpdateRule.of(config.learning) if steps else None,
            freeze_schedule=FreezeSchedule(config.freezing, shapes, fixed, config.job.seed, structure.bridge),
            exchanges=parallel_dims.replicas > 1 and SyncMethod.of(config.syncing) is not None,
            parallel_dims=parallel_dims,
            rows=rows,
            seq_len=seq_len,
            packed=packed,
            steps=steps,
        )

    @cached_property
    def units(self) -> list[UnitSize]:
        sizes, rule = [], self.rule
        for unit in self.shapes:
            trained = [shape for name, shape in unit.items() if name not in self.freeze_schedule.never_trained]
            counts = [shape.numel() for shape in unit.values()]
            state = sum(state_bytes(rule, shape, self.precision) for shape in trained) if rule else 0
            sizes.append(UnitSize(sum(counts), sum(shape.numel() for shape in trained), max(counts, default=0), state))
        return sizes

    @cached_property
    def offloaded_weight_bytes(self) -> Callable[[int], list[int]]:
        """What each unit gives to so many units' worth of parked weights."""
        return self._spread(frozenset(), lambda shape: shape.numel() * STORED_DTYPES[self.precision].itemsize)

    @cached_property
    def offloaded_state_bytes(self) -> Callable[[int], list[int]]:
        rule = self.rule
        return self._spread(
            self.freeze_schedule.never_trained, lambda shape: state_bytes(rule, shape, self.precision) if rule else 0
        )

    def _spread(self, left_out: frozenset[str], bytes_of: Callable[[torch.Size], int]) -> Callable[[int], list[int]]:
        units = [{name: shape.numel() for name, shape in unit.items() if name not in left_out} for unit in self.shapes]
        sizes = [{name: bytes_of(shape) for name, shape in unit.items()} for unit in self.shapes]

        @cache
        def by_unit(count: int) -> list[int]:
            chosen = select_offloaded(units, count)
            return [sum(size for name, size in unit.items() if name in chosen) for unit in sizes]

        return by_unit

    @cached_property
    def active_share(self) -> float:
        """Of the parameters that ever train, the share that trains at a time."""
        shapes = (
            shape
            for unit in self.freeze_schedule.param_groups
            for name, shape in unit.items()
            if name not in self.freeze_schedule.never_trained
        )
        return self.freeze_schedule.summary_at(0)["active_parameters"] / sum(map(math.prod, shapes))

    @cached_property
    def stage_starts(self) -> tuple[int, ...]:
        """Where each worker of a pipeline begins. The last takes fewer blocks, by what the head costs."""
        blocks, head = self.forward_flops_per_token
        stages, head_blocks = self.parallel_dims.stages, head / blocks * self.blocks
        if stages == 1:
            return (0,)
        early = self.blocks - max(1, round((self.blocks + head_blocks) / stages - head_blocks))
        counts = [(early + index) // (stages - 1) for index in range(stages - 1)]
        return (0, *(1 + total for total in accumulate(counts)))

    @cached_property
    def shares(self) -> list["ModelProfile"]:
        """What each worker of one replica has to do."""
        shares, last = [], len(self.shapes) - 1
        for index, (start, stop) in enumerate(pairwise([*self.stage_starts, last + 1])):
            blocks, has_head = self.shapes[max(1, start) : min(stop, last)], stop > last
            share = replace(
                self,
                shapes=({} if start else self.shapes[0], *blocks, self.shapes[-1] if has_head else {}),
                head_parameters=self.head_parameters * has_head,
                vocabulary=self.vocabulary * has_head,
                block_parameters_per_token=self.block_parameters_per_token * max(1, len(blocks)) / self.blocks,
                rows=self.replica_rows,
                groups_in_flight=self.parallel_dims.stages - index,
            )
            shares.append(share)
        return shares

    @property
    def replica_rows(self) -> int:
        return -(-self.rows // self.parallel_dims.replicas)

    @property
    def weight_bytes(self) -> int:
        return self.parameters * STORED_DTYPES[self.precision].itemsize

    @property
    def checkpoint_bytes(self) -> int:
        return self.weight_bytes + sum(unit.state_bytes for unit in self.units)

    @property
    def exchange_bytes(self) -> int:
        """The shared copy and this worker's part of the residual, in fp32."""
        return (
            int(4 * sum(unit.trained for unit in self.units) * (1.1 + 1 / self.parallel_dims.replicas)) * self.exchanges
        )

    @property
    def blocks(self) -> int:
        return max(1, len(self.shapes) - 2)

    @property
    def forward_flops_per_token(self) -> tuple[float, float]:
        """In the blocks, with causal attention over a whole row, and in the head."""
        attention_flops = 2 * self.blocks * self.seq_len * self.width if self.heads else 0
        return 2 * self.block_parameters_per_token + attention_flops, 2 * self.head_parameters

    @cached_property
    def passes(self) -> float:
        """A step's work in forward passes, without recomputation. A frozen weight spares one of backward's two."""
        trained = sum(unit.trained for unit in self.units) / sum(unit.parameters for unit in self.units)
        return 2 + trained * self.active_share if self.rule else 1

    def training_flops(self, tokens: int, scored_tokens: int) -> float:
        blocks, head = self.forward_flops_per_token
        return self.passes * (blocks * tokens + head * scored_tokens)
