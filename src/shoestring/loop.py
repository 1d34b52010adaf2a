"""The training loop."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass

from shoestring.config.sections import OptimizerConfig
from shoestring.data import BatchSampler
from shoestring.engine.engine import Engine
from shoestring.optim.guard import LossScaler
from shoestring.optim.schedule import learning_rate


@dataclass(frozen=True)
class StepResult:
    step: int  # from 1
    loss: float
    lr: float
    grad_norm: float
    tokens: int
    scored_tokens: int
    seconds: float
    skipped_units: int
    sent_bytes: int
    metrics: dict[str, float]
    scaler: LossScaler  # as it stands for the next step


def train_steps(
    engine: Engine, batches: BatchSampler, learning: OptimizerConfig, steps_done: int, scaler: LossScaler
) -> Iterator[StepResult]:
    """Everything random follows from the step, so a run continues from any `steps_done` as if it had never stopped."""
    for step in range(steps_done, learning.steps or 0):
        started, sent_bytes = time.perf_counter(), engine.comm.sent_bytes
        batch, lr = batches.batch_at(step), learning_rate(learning, step)
        outcome = engine.step(batch, step, lr, scaler.loss_scale)
        scaler = scaler.after(outcome.skipped_units > 0, math.isfinite(outcome.loss))
        yield StepResult(
            step=step + 1,
            loss=outcome.loss,
            lr=lr,
            grad_norm=outcome.grad_norm,
            tokens=batch.tokens,
            scored_tokens=batch.scored_tokens,
            seconds=time.perf_counter() - started,
            skipped_units=outcome.skipped_units,
            sent_bytes=engine.comm.sent_bytes - sent_bytes,
            metrics=outcome.metrics,
            scaler=scaler,
        )
