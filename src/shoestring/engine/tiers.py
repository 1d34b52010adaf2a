"""Where a plan keeps each weight, each weight's state and each block's input: on the device, in RAM or on disk."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from shoestring.engine.disk import Disk
from shoestring.engine.parking import CopyStreams, OffloadTarget
from shoestring.planning.plan import Plan, select_offloaded


class Placement:
    def __init__(
        self,
        plan: Plan,
        streams: CopyStreams,
        disk_folder: Path,
        own_units: Sequence[Mapping[str, int]],
        fixed: Collection[str],
        first_block: int,
    ) -> None:
        """`own_units` has the sizes of this worker's weights. A tier of None is the device."""
        self._plan, self._streams, self._first_block = plan, streams, first_block
        self._disk = Disk(streams, disk_folder) if plan.uses_disk else None
        trained = [{name: size for name, size in unit.items() if name not in fixed} for unit in own_units]
        self.of_weight = self._by_name(own_units, plan.offloaded_weights, plan.weights_on_disk).get
        self.of_state = self._by_name(trained, plan.offloaded_states, plan.states_on_disk).get

    def of_input(self, block: int) -> OffloadTarget | None:
        index = block - self._first_block
        return (
            self._disk
            if index < self._plan.inputs_on_disk
            else self._streams
            if index < self._plan.offloaded_inputs
            else None
        )

    def _by_name(
        self, units: Sequence[Mapping[str, int]], parked: int, on_disk: int
    ) -> dict[str, OffloadTarget | None]:
        return dict.fromkeys(select_offloaded(units, parked), self._streams) | dict.fromkeys(
            select_offloaded(units, on_disk), self._disk
        )
