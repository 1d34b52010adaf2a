"""Cutting a step's rows into micro-batches on the device."""

from collections.abc import Iterator

import numpy as np
import torch

from shoestring.data.batch import UNSCORED, Batch
from shoestring.models.stack import MicroBatch
from shoestring.planning.plan import Plan

_WIDTH_MULTIPLE = 16  # few shapes, since kernels are cached for each
_LEAST_TRIMMED_SHARE = 0.1  # a nearly full row keeps the one shape that is compiled


def waves(batch: Batch, plan: Plan) -> list[list[Batch]]:
    """The groups of micro-batches that pass through the model together. Those with nothing to score are left out."""
    pieces = (batch.rows(start, start + plan.micro_rows) for start in range(0, len(batch.ids), plan.micro_rows))
    scored = [piece for piece in pieces if piece.scored_tokens]
    return [scored[start : start + plan.wave_size] for start in range(0, len(scored), plan.wave_size)]


def to_device(rows: Batch, device: torch.device) -> MicroBatch:
    width = full_width = rows.ids.shape[1]
    if (longest := int(rows.lengths.max())) < (1 - _LEAST_TRIMMED_SHARE) * full_width:
        width = min(full_width, -(-longest // _WIDTH_MULTIPLE) * _WIDTH_MULTIPLE)
    ids, targets, positions = (array[:, :width] for array in (rows.ids, rows.targets, rows.positions))
    scored = np.flatnonzero(targets != UNSCORED)
    columns = np.arange(width)

    def upload(array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(np.array(array, order="C")).to(device)

    return MicroBatch(
        ids=upload(ids),
        positions=upload(positions) if (positions != columns).any() else None,
        real=upload(columns < rows.lengths[:, None]),
        scored=upload(scored),
        targets=upload(targets.ravel()[scored]),
    )


def head_chunks(hidden: torch.Tensor, micro: MicroBatch, plan: Plan) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """The scored positions' hidden states and targets, in even pieces whose logits fit."""
    count = -(-len(micro.targets) // plan.head_tokens)
    chosen = hidden.detach().flatten(0, 1)[micro.scored]
    return zip(chosen.tensor_split(count), micro.targets.tensor_split(count), strict=True)
