"""One optimizer step, or one forward pass, of this rank's share of the model and of the rows.

A step's micro-batches go through the model in groups, one layer at a time (`schedule.py`). In the last group, a layer's
gradient is complete when its backward ends, so the optimizer runs in backward (`update.py`) and frees it. With one
group, the whole model's gradient never exists. Groups of one micro-batch are ordinary gradient accumulation, and a
pipeline keeps several of those in flight (`pipeline.py`). `objective.py` has the loss.

The engine obeys its `Plan` and decides nothing. A plan changes the speed and the memory, never what is learned.
"""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from shoestring.config import Config
from shoestring.config.settings import OptimizerConfig, SyncConfig
from shoestring.data.dataset import Batch
from shoestring.device import MallocPolicy
from shoestring.distributed.compressed_sync import CompressedSync, SyncMethod
from shoestring.distributed.groups import ProcessGroups
from shoestring.engine.kernels import Kernels
from shoestring.engine.objective import Head, MetricSums, Objective, choose_objective
from shoestring.engine.offload import CopyStreams, PrefetchWindow
from shoestring.engine.params import ParamStore
from shoestring.engine.pipeline import Pipeline
from shoestring.engine.schedule import LayerSchedule, MicrobatchGroup, MicrobatchState, RowSlice, split_batch, to_device
from shoestring.engine.update import OptimizerStep, StepContext
from shoestring.modeling.attention import adapt_attention
from shoestring.modeling.layered import LayeredModel
from shoestring.optim.freeze import FreezeSchedule
from shoestring.optim.quantize import derive_seed
from shoestring.optim.rules import UpdateRule
from shoestring.planner.plan import Plan


@dataclass(frozen=True)
class OptimSpec:
    """What an engine needs in order to train, beyond what it needs to evaluate."""

    rule: UpdateRule
    freeze_schedule: FreezeSchedule
    optimizer_config: OptimizerConfig
    sync_config: SyncConfig
    seed: int

    @classmethod
    def of(cls, config: Config, rule: UpdateRule, freeze_schedule: FreezeSchedule) -> Self:
        return cls(rule, freeze_schedule, config.learning, config.syncing, config.job.seed)


@dataclass(frozen=True)
class StepMetrics:
    loss: float
    grad_norm: float  # This is the whole model's, before clipping.
    skipped_units: int  # This many parameter groups had a gradient that was not finite, and so were not updated.
    metrics: dict[str, float]  # These are any others that the objective or the model reports.


class Engine:
    """Every rank builds one, and calls its methods in the same order with the same arguments."""

    def __init__(
        self,
        layered: LayeredModel,
        plan: Plan,
        comm: ProcessGroups,
        optim_spec: OptimSpec | None,
        disk_folder: Path,
        malloc: MallocPolicy,
    ) -> None:
        """Takes over the model's weights and puts them where the plan says. With no `optim_spec` it only evaluates."""
        self.layered = layered
        self.plan = plan
        self.comm = comm
        self.malloc = malloc
        self.device = torch.empty(0, device=plan.device).device  # Unlike the plan's, this has the index of the GPU.
        self._optim_spec = optim_spec

        rule = None
        never_trained = frozenset[str]()
        self.objective = Objective()
        if optim_spec:
            rule = optim_spec.rule
            never_trained = optim_spec.freeze_schedule.never_trained
            self.objective = choose_objective(optim_spec.optimizer_config, layered.model.config)

        # The buffers move before the store is built, so that it saves the ones that are in use.
        layered.place(self.device, plan.attention, plan.fp8)
        adapt_attention(layered.model, plan.flex_tile, plan.repeats_kv)
        streams = CopyStreams(self.device)
        self.pipeline = Pipeline(layered.layout, plan.stage_starts, comm.pp, streams)
        self.params = ParamStore(layered, plan, comm, self.pipeline, streams, rule, never_trained, disk_folder)
        self._window = PrefetchWindow()
        self._kernels = Kernels(plan)
        head = Head(layered, plan, self.objective)
        self._schedule = LayerSchedule(layered, plan, self.pipeline, self.params, self._window, self._kernels, head)
        self._compressed_sync = self._build_compressed_sync(never_trained)
        self._replicas_differ = False

    def step(self, batch: Batch, steps_done: int, lr: float, loss_scale: float = 1.0) -> StepMetrics:
        """Trains on one batch. Every rank is given the whole batch, and returns the same metrics."""
        spec = self._spec
        groups = split_batch(batch, self.plan, self.comm.dp)
        frozen = spec.freeze_schedule.frozen_at(steps_done)
        self._freeze(frozen)
        first_trained_layer = self._first_trained_layer(frozen)

        step_divisor = self.objective.divisor(batch)
        local_update = self._begin_replica_sync(steps_done)
        if local_update:  # This replica follows the mean gradient of its own rows.
            divisor = sum(self.objective.divisor(piece.rows) for group in groups for piece in group)
        else:
            divisor = step_divisor
        grad_scale = loss_scale / max(1, divisor)

        context = StepContext(
            steps_done,
            lr,
            loss_scale,
            noise_seed=derive_seed(spec.seed, steps_done, "rounding"),
            trained_groups=sum(not frozen.issuperset(names) for names in self.layered.layout.param_groups),
            local_update=local_update,
            idle=local_update and divisor == 0,
        )
        optimizer = OptimizerStep(
            spec.rule, self.plan, self.comm, self._kernels, self._window, self._compressed_sync, context
        )
        sums = MetricSums()
        in_flight: deque[MicrobatchGroup] = deque()
        is_pipelined = len(self.comm.pp) > 1

        with self._running(training=True):
            for action, index in self.pipeline.order_1f1b(len(groups)):
                if action == "forward":
                    in_flight.append(self._upload_group(groups[index], index, steps_done, first_trained_layer))
                    self._schedule.forward(in_flight[-1])
                    continue
                # The last group completes the gradients, unless another stage has yet to add to a tied weight's.
                completes_grads = index == len(groups) - 1 and not is_pipelined
                updating = completes_grads and not optimizer.defers
                for param_group in self._schedule.backward(in_flight.popleft(), grad_scale, sums, updating):
                    if completes_grads:
                        optimizer.on_grads_ready(self.params.group(param_group))

            if is_pipelined:
                self.pipeline.reduce_tied_grads(self.params.weights)
                for param_group in self.pipeline.param_groups:
                    optimizer.on_grads_ready(self.params.group(param_group))
            squared_norm, skipped_groups = optimizer.finish()
            self.pipeline.sync_tied_params(self.params.weights)

        sums.add({"squared_norm": squared_norm, "skipped_groups": skipped_groups})
        return self._gather_metrics(sums, step_divisor)

    def eval_step(self, batch: Batch) -> tuple[float, np.ndarray]:
        """Returns the batch's summed cross-entropy, and the likeliest token in the place of each loss token."""
        plan = self.plan.for_rows_of(batch.ids.shape[1])
        chunks: list[tuple[Tensor, Tensor]] = []
        with self._running(training=False):
            for pieces in split_batch(batch, plan, self.comm.dp):
                group = MicrobatchGroup([MicrobatchState(to_device(piece.rows, self.device, plan)) for piece in pieces])
                self._schedule.forward(group)
                chunks += self._schedule.predict(group)

        local_loss = sum(loss.item() for loss, _ in chunks)
        local_tokens = [token for _, tokens in chunks for token in tokens.tolist()]
        # Ranks hold consecutive rows, so their tokens join up in the order of the batch.
        per_rank = self.comm.world.all_gather_object((local_loss, local_tokens))
        loss_sum = sum(loss for loss, _ in per_rank)
        likeliest = np.array([token for _, tokens in per_rank for token in tokens], np.int64)
        return loss_sum, likeliest

    # Replicas that are joined by a slow link update their own weights, and agree only approximately.

    @property
    def replicas_differ(self) -> bool:
        return self._replicas_differ

    def average_replicas(self, seed: int) -> None:
        """Gives every replica the mean of their weights. `seed` is for the stochastic rounding of that mean."""
        if self._compressed_sync:
            self._compressed_sync.wait()
        self.params.average_replicas(seed)
        self.pipeline.sync_tied_params(self.params.weights, include_frozen=True)
        self._replicas_differ = False

    def replica_state(self) -> tuple[dict[str, Tensor], Callable[[str], Tensor]]:
        """Returns this rank's own weights and state as meta tensors, and a function that gives a view of one by name.

        Views are made on demand, because a view of a tensor on disk takes RAM for as long as it lives.
        """
        sync_state = self._compressed_sync.tensors() if self._compressed_sync else {}

        def view(name: str) -> Tensor:
            return sync_state[name] if name in sync_state else self.params.local_tensor(name)

        names = [*self.params.local_names(), *sync_state]
        return {name: view(name).to("meta") for name in names}, view

    def load_replica_state(self, read: Callable[[str], Tensor]) -> None:
        """Restores what `replica_state` gave, so that this replica goes on with weights of its own."""
        shapes, view = self.replica_state()
        for name in shapes:
            view(name).copy_(read(name))
        self._replicas_differ = True

    def _build_compressed_sync(self, never_trained: frozenset[str]) -> CompressedSync | None:
        if self._optim_spec is None or len(self.comm.dp) == 1:
            return None
        method = SyncMethod.of(self._optim_spec.sync_config)
        if method is None:
            return None
        sizes = {name: param.shape.numel() for name, param in self.params.own.items() if name not in never_trained}
        return CompressedSync(method, self.comm.dp_async, sizes)

    def _begin_replica_sync(self, steps_done: int) -> bool:
        """Returns whether each replica follows its own gradient in this step, instead of the sum of them all."""
        config = self._spec.sync_config
        local_update = len(self.comm.dp) > 1 and config.sync != "exact" and steps_done >= config.sync_warmup
        if local_update and self._compressed_sync and not self._replicas_differ:
            self._compressed_sync.begin(self.params.local_tensor)
        self._replicas_differ = local_update
        return local_update

    # The parts of a step

    @property
    def _spec(self) -> OptimSpec:
        assert self._optim_spec is not None, "this engine was built only to evaluate"
        return self._optim_spec

    def _freeze(self, frozen: frozenset[str]) -> None:
        for name, weight in self.layered.weights.items():
            weight.requires_grad_(name not in frozen)

    def _first_trained_layer(self, frozen: frozenset[str]) -> int:
        """The head always runs backward, since that is where the loss is computed."""
        layers = self.layered.layout.layers
        for layer_idx, layer in enumerate(layers):
            if not frozen.issuperset(layer.trains):
                return layer_idx
        return len(layers) - 1

    def _upload_group(
        self, pieces: Sequence[RowSlice], index: int, steps_done: int, first_trained_layer: int
    ) -> MicrobatchGroup:
        micros = [
            MicrobatchState(
                to_device(rows, self.device, self.plan),
                divisor=self.objective.divisor(rows),
                dropout_seed=derive_seed(self._spec.seed, steps_done, "dropout", first_row),
            )
            for first_row, rows in pieces
        ]
        max_in_flight = self.pipeline.num_warmup + 1
        return MicrobatchGroup(micros, first_trained_layer, slot=index % max_in_flight)

    def _gather_metrics(self, sums: MetricSums, divisor: int) -> StepMetrics:
        """Adds up every rank's sums. The host waits here for the device to finish the step."""
        totals: dict[str, float] = defaultdict(float)
        for rank_sums in self.comm.world.all_gather_object(sums.to_host()):
            for name, value in rank_sums.items():
                totals[name] += value
        # Each replica has reported these two for the whole model.
        num_replicas = len(self.comm.dp)
        grad_norm = math.sqrt(totals.pop("squared_norm") / num_replicas)
        skipped_groups = math.ceil(totals.pop("skipped_groups") / num_replicas)
        means = {name: total / divisor for name, total in totals.items()}
        loss = means.pop("loss")
        return StepMetrics(loss, grad_norm, skipped_groups, means)

    @contextmanager
    def _running(self, training: bool) -> Iterator[None]:
        """Sets the model's mode for one pass, and afterwards releases what the pass held.

        The random generators are restored too, so that a step's dropout seeds do not leak into the caller's program.
        """
        if self.layered.model.training != training:
            self.layered.model.train(training)
        with self.plan.backend.fork_rng(self.device), torch.set_grad_enabled(training):
            yield
        self._window.clear()
        self.pipeline.flush()
        self.malloc.hand_back_excess()
