"""How workers divide a run, and the layouts that are refused."""

from dataclasses import dataclass
from typing import Self

import torch

from shoestring.config import Config
from shoestring.device import has_nccl
from shoestring.errors import UserError


@dataclass(frozen=True)
class ParallelDims:
    replicas: int = 1
    stages: int = 1
    sharded: bool = False
    local_size: int = 1  # workers that share this machine's RAM

    @classmethod
    def of(cls, config: Config, size: int, local_size: int) -> Self:
        stages = config.workers.pipeline_stages
        if size % stages:
            raise UserError(f"{size} workers cannot form pipelines of {stages}. Change --workers or --pipeline-stages.")
        if (config.syncing.sync_bits or 1) in range(9, 32):
            raise UserError("--sync-bits must be 1 to 8, or 32.")
        sharded = config.workers.shard and size > 1 and stages == 1 and config.syncing.sync == "exact"
        return cls(size // stages, stages, sharded, local_size)

    def check_pipeline(self, blocks: int, splits: bool, has_router_loss: bool) -> None:
        reasons = {
            "this model cannot be split into blocks": not splits,
            f"this model has only {blocks} blocks": self.stages > blocks,
            "the router loss needs every block's routers at once (--router-loss 0 turns it off)": has_router_loss,
        }
        for reason, holds in reasons.items():
            if holds and self.stages > 1:
                raise UserError(
                    f"--pipeline-stages {self.stages} is not possible: {reason}. Sharding works without it."
                )


def visible_gpus(config: Config) -> int:
    return torch.cuda.device_count() if config.placement.device != "cpu" else 0


def local_workers(config: Config) -> int:
    """By default there is one for each GPU, if the GPUs can work together."""
    if config.workers.workers:
        return config.workers.workers
    gpus = visible_gpus(config)
    if gpus and has_nccl():
        return gpus
    return config.workers.pipeline_stages


def gpu_shortage(config: Config, local_size: int, option: str = "--workers") -> str | None:
    """Says why this machine's GPUs cannot serve a run of several workers, `local_size` of them here, if they cannot."""
    gpus = visible_gpus(config)
    if gpus and not has_nccl():
        return (
            "Several GPUs work together through NCCL, which this build of torch lacks. "
            "Use one worker, or on Windows run under WSL2."
        )
    if 0 < gpus < local_size:
        return f"{local_size} workers need a GPU each, and this machine has {gpus}. Lower {option}."
    return None
