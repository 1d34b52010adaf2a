"""One optimizer step, or one forward pass, of this worker's share of the model and the rows.

A step's micro-batches go through the model in waves. In the last wave a unit's gradient is whole when its backward
ends, so it is applied at once and freed: with one wave, no whole-model gradient ever exists. Waves of one micro-batch
are ordinary gradient accumulation, and a pipeline keeps several of those under way, one forward and then one backward.
"""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch

from shoestring.config import Config
from shoestring.config.settings import SyncConfig
from shoestring.data.dataset import Batch
from shoestring.device import MallocPolicy
from shoestring.distributed.compressed_sync import CompressedSync, SyncMethod
from shoestring.distributed.groups import ProcessGroups
from shoestring.engine.kernels import Kernels
from shoestring.engine.offload import CopyStreams
from shoestring.engine.params import ParamStore
from shoestring.engine.pipeline import Pipeline
from shoestring.engine.schedule import LayerSchedule, MicrobatchGroup, Sums, split_batch, to_device
from shoestring.engine.update import OptimizerStep, StepContext
from shoestring.modeling.attention import adapt_attention
from shoestring.modeling.layered import LayeredModel
from shoestring.optim.freeze import FreezeSchedule
from shoestring.optim.quantize import derive_seed
from shoestring.optim.rules import UpdateRule
from shoestring.planner.plan import Plan


@dataclass(frozen=True)
class OptimSpec:
    rule: UpdateRule
    freeze_schedule: FreezeSchedule
    syncing: SyncConfig
    seed: int
    label_smoothing: float

    @classmethod
    def of(cls, config: Config, rule: UpdateRule, freeze_schedule: FreezeSchedule) -> Self:
        return cls(rule, freeze_schedule, config.syncing, config.job.seed, config.learning.label_smoothing)


@dataclass(frozen=True)
class StepMetrics:
    loss: float
    grad_norm: float
    skipped_units: int
    metrics: dict[str, float]  # any others that the model reports


class Engine:
    def __init__(
        self,
        layered: LayeredModel,
        plan: Plan,
        comm: ProcessGroups,
        optim_spec: OptimSpec | None,
        disk_folder: Path,
        malloc: MallocPolicy,
    ) -> None:
        """Takes over the stack's weights and puts them where the plan says. With no learner it can only evaluate."""
        self.layered, self.plan, self.comm, self._optim_spec, self.malloc = layered, plan, comm, optim_spec, malloc
        self.device = torch.empty(0, device=plan.device).device  # with the number of this worker's GPU
        rule, fixed = (
            (optim_spec.rule, optim_spec.freeze_schedule.never_trained) if optim_spec else (None, frozenset[str]())
        )
        streams, self._kernels = (
            CopyStreams(self.device),
            Kernels(plan, optim_spec.label_smoothing if optim_spec else 0),
        )
        layered.place(self.device, plan.attention, plan.fp8)  # first, so that what is saved is the buffers in use
        adapt_attention(layered.model, plan.flex_tile, plan.repeats_kv)
        self.pipeline = Pipeline(layered.layout, plan.stage_starts, comm.pp, streams)
        self.params = ParamStore(layered, plan, comm, self.pipeline, streams, rule, fixed, disk_folder)
        self._schedule = LayerSchedule(layered, plan, self.pipeline, self.params, streams, self._kernels)
        self.exchange: CompressedSync | None = None
        self.replicas_differ = False
        if optim_spec and len(comm.dp) > 1 and (method := SyncMethod.of(optim_spec.syncing)):
            sizes = {name: weight.shape.numel() for name, weight in self.params.own.items() if name not in fixed}
            self.exchange = CompressedSync(method, comm.dp_async, sizes)

    def step(self, batch: Batch, step: int, lr: float, loss_scale: float = 1.0) -> StepMetrics:
        """Every worker is given the whole batch, and returns the same outcome."""
        optim_spec, comm = self._optim_spec, self.comm
        assert optim_spec is not None
        apart = len(comm.dp) > 1 and optim_spec.syncing.sync != "exact" and step >= optim_spec.syncing.sync_warmup
        if apart and not self.replicas_differ and self.exchange:
            self.exchange.begin(self.params.local_tensor)
        self.replicas_differ = apart
        groups = split_batch(batch, self.plan, comm.dp)
        own_tokens = sum(rows.scored_tokens for wave in groups for _, rows in wave)
        scale = loss_scale / max(1, own_tokens if apart else batch.scored_tokens)
        noise_seed, trained_units = (
            derive_seed(optim_spec.seed, step, "rounding"),
            self._freeze(optim_spec.freeze_schedule.frozen_at(step)),
        )
        facts = StepContext(step, lr, loss_scale, noise_seed, trained_units, apart, idle=apart and not own_tokens)
        updater = OptimizerStep(
            optim_spec.rule, self.plan, comm, self._kernels, self._schedule.window, self.exchange, facts
        )
        sums: Sums = defaultdict(lambda: torch.zeros((), device=self.device))
        in_flight: deque[MicrobatchGroup] = deque()
        lead = len(comm.pp) - 1 - comm.pp.rank  # forwards before this worker's first backward
        with self._mode(training=True):
            for number in range(len(groups) + lead):
                if number < len(groups):
                    micros = [to_device(rows, self.device, self.plan) for _, rows in groups[number]]
                    seeds = [
                        derive_seed(optim_spec.seed, step, "dropout", first_row) for first_row, _ in groups[number]
                    ]
                    in_flight.append(MicrobatchGroup(micros, seeds, number % (lead + 1)))
                    self._schedule.forward(in_flight[-1])
                if number >= lead:
                    # In a pipeline a tied weight's gradient is whole only when the other worker's part has come.
                    takes = number == len(groups) + lead - 1 and len(comm.pp) == 1
                    for unit in self._schedule.backward(in_flight.popleft(), scale, sums, takes and not updater.defers):
                        if takes:
                            updater.on_grads_ready(self.params.group(unit))
            if len(comm.pp) > 1:
                self.pipeline.flush()
                self.pipeline.reduce_tied_grads(self.params.weights)
                for unit in (
                    unit for depth in self.pipeline.layers for unit in self.layered.layout.layers[depth].completes
                ):
                    updater.on_grads_ready(self.params.group(unit))
            sums["squared_norm"], sums["skipped_units"] = updater.finish()
            self.pipeline.sync_tied_params(self.params.weights)
        return self._outcome(sums, batch.scored_tokens)

    def eval_step(self, batch: Batch) -> tuple[float, np.ndarray]:
        """Forward only: the summed loss, and the likeliest token at each scored position."""
        chunks: list[tuple[torch.Tensor, torch.Tensor]] = []
        plan = self.plan.for_rows_of(batch.ids.shape[1])
        with self._mode(training=False):
            for group in split_batch(batch, plan, self.comm.dp):
                wave = MicrobatchGroup([to_device(rows, self.device, plan) for _, rows in group])
                self._schedule.forward(wave)
                chunks += self._schedule.predictions(wave)
        own = sum(loss.item() for loss, _ in chunks), [token for _, tokens in chunks for token in tokens.tolist()]
        losses, guesses = zip(*self.comm.world.all_gather_object(own), strict=True)
        return sum(losses), np.array([token for tokens in guesses for token in tokens], np.int64)

    def average_replicas(self, seed: int) -> None:
        """Every replica takes the mean of their weights."""
        if self.exchange:
            self.exchange.wait()
        self.params.average_replicas(seed)
        self.pipeline.sync_tied_params(self.params.weights, include_frozen=True)
        self.replicas_differ = False

    def replica_state(self) -> tuple[dict[str, torch.Tensor], Callable[[str], torch.Tensor]]:
        """Returns the shapes of this rank's own weights and state, and a function that gives a view of one by name."""
        exchanged = self.exchange.tensors() if self.exchange else {}

        def view(name: str) -> torch.Tensor:
            return exchanged[name] if name in exchanged else self.params.local_tensor(name)

        return {name: view(name).to("meta") for name in (*self.params.local_names(), *exchanged)}, view

    def load_replica_state(self, read: Callable[[str], torch.Tensor]) -> None:
        """Restores what `replica_state` gave, so that this replica goes on with weights of its own."""
        shapes, view = self.replica_state()
        for name in shapes:
            view(name).copy_(read(name))
        self.replicas_differ = True

    def _freeze(self, frozen: frozenset[str]) -> int:
        """Returns how many units, on any worker, have something to train."""
        for name, weight in self.layered.weights.items():
            weight.requires_grad_(name not in frozen)
        stages = self.layered.layout.layers
        trained = (depth for depth, stage in enumerate(stages) if not frozen.issuperset(stage.trains))
        self._schedule.lowest_trained = next(trained, len(stages) - 1)
        return sum(not frozen.issuperset(unit) for unit in self.layered.layout.param_groups)

    def _outcome(self, sums: Sums, scored_tokens: int) -> StepMetrics:
        own = dict(
            zip(sums, torch.stack(list(sums.values())).tolist(), strict=True)
        )  # the step's one wait for the device
        totals: dict[str, float] = defaultdict(float)
        for worker in self.comm.world.all_gather_object(own):
            for name, value in worker.items():
                totals[name] += value
        replicas = len(self.comm.dp)
        grad_norm, skipped = (
            math.sqrt(totals.pop("squared_norm") / replicas),
            math.ceil(totals.pop("skipped_units") / replicas),
        )
        means = {name: total / scored_tokens for name, total in totals.items()}
        return StepMetrics(means.pop("loss"), grad_norm, skipped, means)

    @contextmanager
    def _mode(self, training: bool) -> Iterator[None]:
        if self.layered.model.training != training:
            self.layered.model.train(training)
        with (
            torch.random.fork_rng([self.device] if self.device.type == "cuda" else []),
            torch.set_grad_enabled(training),
        ):
            yield
        self._schedule.window.clear()
        self.pipeline.flush()
        self.malloc.hand_back_excess()
