"""What a plan costs in memory."""

from collections import Counter
from dataclasses import dataclass

import torch

from shoestring.planning.hardware import CUDA_CONTEXT_BYTES
from shoestring.planning.plan import DISK_STAGING_BYTES, STORED_DTYPES, Plan
from shoestring.planning.step_bytes import ActivationMemory
from shoestring.planning.workload import ModelProfile

_MIB = 2**20
# Python, torch and the tokenizer. A CUDA build of torch loads its libraries even for a run on the CPU.
PROCESS_BYTES = {"cpu": (900 if torch.version.cuda else 550) * _MIB, "cuda": 1800 * _MIB}
_COMPILER_BYTES = 250 * _MIB
_CPU_KERNEL_BYTES = 300 * _MIB  # what oneDNN generates for matrix products
_HOLES = 1.1  # between the blocks of a heap that is kept
CHECKPOINT_FILE_BYTES = 128 * _MIB  # or one larger tensor


@dataclass(frozen=True)
class MemoryEstimate:
    """Peak bytes by what they hold."""

    gpu: dict[str, int]
    host: dict[str, int]
    disk: dict[str, int]

    @property
    def gpu_bytes(self) -> int:
        return sum(self.gpu.values())

    @property
    def host_bytes(self) -> int:
        return sum(self.host.values())

    @property
    def disk_bytes(self) -> int:
        return sum(self.disk.values())


def memory(profile: ModelProfile, plan: Plan) -> MemoryEstimate:
    """The fullest GPU, and the RAM of all the workers on a machine."""
    each = [_worker_memory(share, plan) for share in profile.shares]
    local = [each[index % len(each)] for index in range(profile.parallel_dims.local_size)]
    if len(local) < len(each):  # this machine may get any part of the pipeline
        local = [max(each, key=lambda worker: worker.host_bytes + worker.disk_bytes)] * len(local)
    host = sum((Counter(worker.host) for worker in local), Counter[str]())
    disk = sum((Counter(worker.disk) for worker in local), Counter[str]())
    stored_size = STORED_DTYPES[plan.precision].itemsize
    largest_file = max(
        min(CHECKPOINT_FILE_BYTES, profile.weight_bytes), *(unit.largest_tensor * stored_size for unit in profile.units)
    )
    saving = (1 + bool(disk) + (plan.device == "cuda")) * largest_file * (profile.rule is not None)
    # Workers load one after another, and before any state is made.
    not_yet_held = sum(count for name, count in local[-1].host.items() if name != "program")
    host["loading and saving"] = max(
        saving - host["working memory"], profile.loaded_at_once * stored_size + largest_file - not_yet_held
    )
    return MemoryEstimate(max(each, key=lambda worker: worker.gpu_bytes).gpu, dict(+host), dict(disk))


def reusable_bytes(profile: ModelProfile, plan: Plan, host_budget_bytes: int) -> int:
    """What a worker on a CPU may keep of the memory that its steps free: about what the plan allows it to grow by.

    Nothing unless the budget has half of that to spare, since holes in what is kept can take a step past the plan.
    """
    needed = memory(profile, plan)
    growth = needed.host.get("working memory", 0) // profile.parallel_dims.local_size
    growth += _CPU_KERNEL_BYTES + _COMPILER_BYTES * plan.uses_compiler
    has_room = needed.host_bytes + growth * profile.parallel_dims.local_size // 2 <= host_budget_bytes
    return int(_HOLES * growth) if plan.device == "cpu" and not plan.uses_disk and has_room else 0


def _worker_memory(profile: ModelProfile, plan: Plan) -> MemoryEstimate:
    stored_size, shards = STORED_DTYPES[plan.precision].itemsize, plan.replicas if plan.sharded else 1
    step = ActivationMemory(profile, plan)

    def moved(weights: int, states: int, inputs: int) -> Counter[str]:
        return Counter(
            {
                "weights": sum(profile.offloaded_weight_bytes(weights)) // shards,
                "optimizer state": sum(profile.offloaded_state_bytes(states)) // shards,
                "block inputs": min(inputs, profile.blocks) * step.group_input * profile.groups_in_flight,
            }
        )

    parked = moved(plan.offloaded_weights, plan.offloaded_states, plan.offloaded_inputs)
    disk = moved(plan.weights_on_disk, plan.states_on_disk, plan.inputs_on_disk)
    resident = moved(len(profile.units), len(profile.units), 0) - parked
    resident["working memory"] = step.peak_bytes()
    parked += {
        "weights": profile.idle_parameters * stored_size,
        "gradients": 4 * sum(unit.trained for unit in profile.units) // shards * plan.offloads_gradients,
        "replica sync": profile.exchange_bytes,
        "program": PROCESS_BYTES[plan.device] + _COMPILER_BYTES * plan.uses_compiler,
    }
    if plan.device == "cpu":
        parked["program"] += _CPU_KERNEL_BYTES * (plan.compute == "bf16")
        return MemoryEstimate({}, dict(resident + parked - disk), dict(+disk))
    parked["program"] += DISK_STAGING_BYTES * any(disk.values())
    return MemoryEstimate(dict(resident + Counter(CUDA=CUDA_CONTEXT_BYTES)), dict(parked - disk), dict(+disk))
