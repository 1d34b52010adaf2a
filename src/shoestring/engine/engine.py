"""One optimizer step, or one forward pass, of this worker's share of the model and the rows.

A step's micro-batches go through the model in waves. In the last wave a unit's gradient is whole when its backward
ends, so it is applied at once and freed: with one wave, no whole-model gradient ever exists. Waves of one micro-batch
are ordinary gradient accumulation, and a pipeline keeps several of those under way, one forward and then one backward.
"""

import math
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from shoestring.config.sections import Syncing
from shoestring.data.batch import Batch
from shoestring.engine.feed import to_device, waves
from shoestring.engine.heap import Heap
from shoestring.engine.holdings import Holdings
from shoestring.engine.kernels import Kernels
from shoestring.engine.parking import Bus
from shoestring.engine.passes import Passes, Sums, Wave
from shoestring.engine.updater import Step, Updater
from shoestring.models.attention import adapt_attention
from shoestring.models.stack import Stack
from shoestring.optim.formats import derive_seed
from shoestring.optim.freezing import Freezer
from shoestring.optim.rule import Rule
from shoestring.parallel.crew import Crew
from shoestring.parallel.exchange import Exchange, Method
from shoestring.planning.plan import Plan


@dataclass(frozen=True)
class Learner:
    rule: Rule
    freezer: Freezer
    syncing: Syncing
    seed: int


@dataclass(frozen=True)
class Outcome:
    loss: float
    grad_norm: float
    skipped_units: int
    figures: dict[str, float]  # any others that the model reports


class Engine:
    def __init__(
        self, stack: Stack, plan: Plan, crew: Crew, learner: Learner | None, disk_folder: Path, heap: Heap
    ) -> None:
        """Takes over the stack's weights and puts them where the plan says. With no learner it can only evaluate."""
        self.stack, self.plan, self.crew, self._learner, self.heap = stack, plan, crew, learner, heap
        self.device = torch.empty(0, device=plan.device).device  # with the number of this worker's GPU
        rule, fixed = (learner.rule, learner.freezer.never_trained) if learner else (None, frozenset[str]())
        bus, self._kernels = Bus(self.device), Kernels(plan, rule.label_smoothing if rule else 0)
        stack.place(self.device, plan.attention, plan.fp8)  # first, so that what is saved is the buffers in use
        adapt_attention(stack.model, plan.flex_tile, plan.repeats_kv)
        self.holdings = Holdings(stack, plan, crew, bus, rule, fixed, disk_folder)
        self._passes = Passes(stack, plan, crew, self.holdings, bus, self._kernels)
        self.exchange: Exchange | None = None
        self.replicas_differ = False
        if learner and len(crew.peers) > 1 and (method := Method.of(learner.syncing)):
            sizes = {name: weight.shape.numel() for name, weight in self.holdings.own.items() if name not in fixed}
            self.exchange = Exchange(method, crew.background, sizes)

    def step(self, batch: Batch, step: int, lr: float, loss_scale: float = 1.0) -> Outcome:
        """Every worker is given the whole batch, and returns the same outcome."""
        learner, crew = self._learner, self.crew
        assert learner is not None
        apart = len(crew.peers) > 1 and learner.syncing.sync != "exact" and step >= learner.syncing.sync_warmup
        if apart and not self.replicas_differ and self.exchange:
            self.exchange.begin(self.holdings.own_tensor)
        self.replicas_differ = apart
        groups = waves(batch, self.plan, crew.peers)
        own_tokens = sum(rows.scored_tokens for wave in groups for _, rows in wave)
        scale = loss_scale / max(1, own_tokens if apart else batch.scored_tokens)
        noise_seed, trained_units = (
            derive_seed(learner.seed, step, "rounding"),
            self._freeze(learner.freezer.frozen_at(step)),
        )
        facts = Step(step, lr, loss_scale, noise_seed, trained_units, apart, idle=apart and not own_tokens)
        updater = Updater(learner.rule, self.plan, crew, self._kernels, self._passes.window, self.exchange, facts)
        sums: Sums = defaultdict(lambda: torch.zeros((), device=self.device))
        under_way: deque[Wave] = deque()
        lead = len(crew.forward) - 1 - crew.forward.index  # forwards before this worker's first backward
        with self._mode(training=True):
            for number in range(len(groups) + lead):
                if number < len(groups):
                    micros = [to_device(rows, self.device, self.plan) for _, rows in groups[number]]
                    seeds = [derive_seed(learner.seed, step, "dropout", first_row) for first_row, _ in groups[number]]
                    under_way.append(Wave(micros, seeds, number % (lead + 1)))
                    self._passes.forward(under_way[-1])
                if number >= lead:
                    # In a pipeline a tied weight's gradient is whole only when the other worker's part has come.
                    takes = number == len(groups) + lead - 1 and len(crew.forward) == 1
                    for unit in self._passes.backward(under_way.popleft(), scale, sums, takes and not updater.defers):
                        if takes:
                            updater.take(self.holdings.unit(unit))
            if len(crew.forward) > 1:
                self.holdings.return_gradients()
                for unit in (
                    unit for depth in self.holdings.depths for unit in self.stack.layout.stages[depth].completes
                ):
                    updater.take(self.holdings.unit(unit))
            sums["squared_norm"], sums["skipped_units"] = updater.finish()
            self.holdings.renew_loans()
        return self._outcome(sums, batch.scored_tokens)

    def score(self, batch: Batch) -> tuple[float, np.ndarray]:
        """Forward only: the summed loss, and the likeliest token at each scored position."""
        chunks: list[tuple[torch.Tensor, torch.Tensor]] = []
        plan = self.plan.for_rows_of(batch.ids.shape[1])
        with self._mode(training=False):
            for group in waves(batch, plan, self.crew.peers):
                wave = Wave([to_device(rows, self.device, plan) for _, rows in group])
                self._passes.forward(wave)
                chunks += self._passes.predictions(wave)
        own = sum(loss.item() for loss, _ in chunks), [token for _, tokens in chunks for token in tokens.tolist()]
        losses, guesses = zip(*self.crew.everyone.share(own), strict=True)
        return sum(losses), np.array([token for tokens in guesses for token in tokens], np.int64)

    def adopt_mean(self, seed: int) -> None:
        """Every replica takes the mean of their weights."""
        if self.exchange:
            self.exchange.land()
        self.holdings.adopt_mean(seed)
        self.replicas_differ = False

    def _freeze(self, frozen: frozenset[str]) -> int:
        """Returns how many units, on any worker, have something to train."""
        for name, weight in self.stack.weights.items():
            weight.requires_grad_(name not in frozen)
        stages = self.stack.layout.stages
        trained = (depth for depth, stage in enumerate(stages) if not frozen.issuperset(stage.trains))
        self._passes.lowest_trained = next(trained, len(stages) - 1)
        return sum(not frozen.issuperset(unit) for unit in self.stack.layout.units)

    def _outcome(self, sums: Sums, scored_tokens: int) -> Outcome:
        own = dict(
            zip(sums, torch.stack(list(sums.values())).tolist(), strict=True)
        )  # the step's one wait for the device
        totals: dict[str, float] = defaultdict(float)
        for worker in self.crew.everyone.share(own):
            for name, value in worker.items():
                totals[name] += value
        replicas = len(self.crew.peers)
        grad_norm, skipped = (
            math.sqrt(totals.pop("squared_norm") / replicas),
            math.ceil(totals.pop("skipped_units") / replicas),
        )
        means = {name: total / scored_tokens for name, total in totals.items()}
        return Outcome(means.pop("loss"), grad_norm, skipped, means)

    @contextmanager
    def _mode(self, training: bool) -> Iterator[None]:
        if self.stack.model.training != training:
            self.stack.model.train(training)
        with (
            torch.random.fork_rng([self.device] if self.device.type == "cuda" else []),
            torch.set_grad_enabled(training),
        ):
            yield
        self._passes.window.clear()
        self.crew.forward.flush()
        self.crew.backward.flush()
        self.heap.hand_back_excess()
