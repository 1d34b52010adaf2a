"""The sizes that a plan depends on, read from a model that has no weights."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from transformers import PreTrainedModel

from shoestring.config.sections import Precision
from shoestring.models import attention
from shoestring.models.layout import Anatomy, block_modules, lay_out
from shoestring.models.probe import chosen_experts, matrix_widths
from shoestring.models.routing import Routing
from shoestring.optim.rule import Rule, state_bytes
from shoestring.planning.plan import STORED_DTYPES


@dataclass(frozen=True)
class UnitSize:
    parameters: int
    largest_tensor: int
    state_bytes: int


@dataclass(frozen=True)
class Workload:
    family: str
    anatomy: Anatomy
    shapes: tuple[tuple[torch.Size, ...], ...]  # of each unit's weights
    parameters: int  # all that are loaded, with those of parts that text never reaches
    head_parameters: int  # with a tied table
    block_parameters_per_token: int  # a mixture of experts uses only some
    block_widths: int  # see `matrix_widths`; the mean over the blocks
    width: int
    heads: int
    vocabulary: int
    builds_scores: bool
    drops_attention: bool
    can_flex: bool
    routed: bool
    precision: Precision
    rule: Rule | None  # none when only evaluating
    rows: int
    seq_len: int
    packed: bool
    steps: int

    @classmethod
    def of(
        cls,
        model: PreTrainedModel,
        anatomy: Anatomy,
        precision: Precision,
        rule: Rule | None,
        *,
        rows: int,
        seq_len: int,
        packed: bool = False,
        steps: int = 1,
    ) -> Self:
        text, weights = model.config.get_text_config(), dict(model.named_parameters())
        blocks, experts = block_modules(model, anatomy.blocks) or [model], chosen_experts(model)
        in_blocks = [weight for block in blocks for weight in block.parameters()]
        return cls(
            family=model.config.model_type,
            anatomy=anatomy,
            shapes=tuple(tuple(weights[name].shape for name in names) for names in lay_out(model, anatomy).units),
            parameters=sum(weight.numel() for weight in weights.values()),
            head_parameters=sum(weights[name].numel() for name in anatomy.head),
            block_parameters_per_token=sum(
                weight[0].numel() * min(experts, len(weight)) if weight.ndim == 3 and experts > 1 else weight.numel()
                for weight in in_blocks
            ),
            block_widths=sum(matrix_widths(block, experts) for block in blocks) // len(blocks),
            width=getattr(text, "hidden_size", None) or model.get_input_embeddings().weight.shape[1],
            heads=getattr(text, "num_attention_heads", None) or 0,
            vocabulary=len(model.get_output_embeddings().weight),
            builds_scores=attention.builds_scores(model),
            drops_attention=attention.dropout_rate(model) > 0,
            can_flex=attention.can_flex(model),
            routed=Routing(model, 1.0).weight > 0,
            precision=precision,
            rule=rule,
            rows=rows,
            seq_len=seq_len,
            packed=packed,
            steps=steps,
        )

    @cached_property
    def units(self) -> list[UnitSize]:
        return [
            UnitSize(
                sum(shape.numel() for shape in shapes),
                max((shape.numel() for shape in shapes), default=0),
                sum(state_bytes(self.rule, shape, self.precision) for shape in shapes) if self.rule else 0,
            )
            for shapes in self.shapes
        ]

    @property
    def weight_bytes(self) -> int:
        return self.parameters * STORED_DTYPES[self.precision].itemsize

    @property
    def checkpoint_bytes(self) -> int:
        return self.weight_bytes + sum(unit.state_bytes for unit in self.units)

    @property
    def blocks(self) -> int:
        return max(1, len(self.units) - 2)

    @property
    def forward_flops_per_token(self) -> tuple[float, float]:
        """In the blocks, with causal attention over a whole row, and in the head."""
        attention_flops = 2 * self.blocks * self.seq_len * self.width if self.heads else 0
        return 2 * self.block_parameters_per_token + attention_flops, 2 * self.head_parameters

    def training_flops(self, tokens: int, scored_tokens: int) -> float:
        """Forward and backward, without recomputation."""
        blocks, head = self.forward_flops_per_token
        return 3 * (blocks * tokens + head * scored_tokens)
