"""Which worker of a pipeline runs each stage and updates each weight."""

from bisect import bisect_right
from dataclasses import dataclass
from typing import NamedTuple, Self

from shoestring.modeling.structure import LayerLayout


class TiedParam(NamedTuple):
    """A weight that one worker updates and a later one reads, such as a tied head."""

    name: str
    owner: int
    reader: int


@dataclass(frozen=True)
class PipelinePartition:
    depths: range  # this worker's stages
    owners: dict[str, int]  # buffers, and weights that text never reaches, have none
    loans: list[TiedParam]  # to or from this worker

    @classmethod
    def of(cls, layout: LayerLayout, stage_starts: tuple[int, ...], worker: int) -> Self:
        runs = [(bisect_right(stage_starts, depth) - 1, stage) for depth, stage in enumerate(layout.layers)]
        owners = {
            name: runner for runner, stage in runs for unit in stage.completes for name in layout.param_groups[unit]
        }
        reads = {TiedParam(name, owners[name], runner) for runner, stage in runs for name in stage.reads}
        loans = sorted(loan for loan in reads if loan.owner != loan.reader and worker in (loan.owner, loan.reader))
        return cls(range(stage_starts[worker], [*stage_starts, len(layout.layers)][worker + 1]), owners, loans)
