"""Where a plan keeps each weight, each weight's state and each block's input: on the device, in RAM or on disk."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from shoestring.engine.disk import Disk
from shoestring.engine.parking import Bus, Tier
from shoestring.planning.plan import Plan, spread


class Tiers:
    def __init__(
        self,
        plan: Plan,
        bus: Bus,
        disk_folder: Path,
        own_units: Sequence[Mapping[str, int]],
        fixed: Collection[str],
        first_block: int,
    ) -> None:
        """`own_units` has the sizes of this worker's weights. A tier of None is the device."""
        self._plan, self._bus, self._first_block = plan, bus, first_block
        self._disk = Disk(bus, disk_folder) if plan.uses_disk else None
        trained = [{name: size for name, size in unit.items() if name not in fixed} for unit in own_units]
        self.of_weight = self._by_name(own_units, plan.parked_weights, plan.weights_on_disk).get
        self.of_state = self._by_name(trained, plan.parked_states, plan.states_on_disk).get

    def of_input(self, block: int) -> Tier | None:
        index = block - self._first_block
        return (
            self._disk if index < self._plan.inputs_on_disk else self._bus if index < self._plan.parked_inputs else None
        )

    def _by_name(self, units: Sequence[Mapping[str, int]], parked: int, on_disk: int) -> dict[str, Tier | None]:
        return dict.fromkeys(spread(units, parked), self._bus) | dict.fromkeys(spread(units, on_disk), self._disk)
