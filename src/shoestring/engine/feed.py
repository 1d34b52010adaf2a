"""Cutting a step's rows into micro-batches on the device."""

from collections.abc import Iterator

import numpy as np
import torch

from shoestring.data.batch import IGNORE_INDEX, Batch
from shoestring.models.stack import MicroBatch
from shoestring.parallel.crew import Group
from shoestring.planning.plan import Plan

_WIDTH_MULTIPLE = 16  # few shapes, since kernels are cached for each
# By whether the blocks are compiled. Trimmed rows run uncompiled, which takes half as much memory again for each token.
_LEAST_TRIMMED_SHARE = {False: 0.1, True: 0.4}


def split_batch(batch: Batch, plan: Plan, replicas: Group) -> list[list[tuple[int, Batch]]]:
    """This replica's micro-batches, each with its first row's number, in the groups that pass through together.

    Those with nothing to score are left out. Every replica gets as many waves, even empty ones, to stay in step.
    """
    rows, count = len(batch.ids), len(replicas)
    first, stop = (-(-rows * index // count) for index in (replicas.rank, replicas.rank + 1))
    pieces = [(row, batch.rows(row, min(row + plan.micro_rows, stop))) for row in range(first, stop, plan.micro_rows)]
    scored = [(row, piece) for row, piece in pieces if piece.scored_tokens]
    wave_count = -(-rows // (count * plan.micro_rows * plan.microbatches_per_group))
    return [
        scored[number * plan.microbatches_per_group : (number + 1) * plan.microbatches_per_group]
        for number in range(wave_count)
    ]


def to_device(rows: Batch, device: torch.device, plan: Plan) -> MicroBatch:
    width = full_width = rows.ids.shape[1]
    if (longest := int(rows.lengths.max())) < (1 - _LEAST_TRIMMED_SHARE[plan.compiles_blocks]) * full_width:
        width = min(full_width, -(-longest // _WIDTH_MULTIPLE) * _WIDTH_MULTIPLE)
    ids, targets, positions = (array[:, :width] for array in (rows.ids, rows.targets, rows.positions))
    scored = np.flatnonzero(targets != IGNORE_INDEX)
    columns = np.arange(width)

    def upload(array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(np.array(array, order="C")).to(device)

    return MicroBatch(
        input_ids=upload(ids),
        position_ids=upload(positions) if (positions != columns).any() else None,
        attention_mask=upload(columns < rows.lengths[:, None]),
        loss_indices=upload(scored),
        labels=upload(targets.ravel()[scored]),
    )


def head_chunks(hidden: torch.Tensor, micro: MicroBatch, plan: Plan) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """The scored positions' hidden states and targets, in even pieces whose logits fit."""
    count = -(-len(micro.labels) // plan.head_tokens)
    chosen = hidden.detach().flatten(0, 1)[micro.loss_indices]
    return zip(chosen.tensor_split(count), micro.labels.tensor_split(count), strict=True)
