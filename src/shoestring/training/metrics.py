"""What a run writes beside its weights: config.yaml, metrics.jsonl and the report.

The progress of training: a bar on a terminal, plain lines when piped.
"""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

from rich.progress import BarColumn, Progress, TextColumn

from shoestring.config import RUN_SECTIONS
from shoestring.engine.engine import Engine
from shoestring.optim.schedule import LossScaler
from shoestring.planner.hardware import peak_bytes
from shoestring.report.reporter import Reporter
from shoestring.report.samples import predict
from shoestring.run_dir import RunFolder
from shoestring.terminal import duration, note, notes
from shoestring.training.resume import portable
from shoestring.training.setup import RunContext

_SECONDS_BETWEEN_LINES = 10
_STEPS_AVERAGED = 20


@contextmanager
def step_progress(steps_done: int, steps: int) -> Iterator[Callable[[int, float, int, float], None]]:
    """Yields a function of a step's number, loss, tokens and seconds."""
    recent: deque[tuple[int, float]] = deque(maxlen=_STEPS_AVERAGED)
    printed_at = -math.inf
    bar = Progress(
        BarColumn(20), TextColumn("{task.description}", markup=False), console=notes, disable=not notes.is_terminal
    )
    task = bar.add_task(f"step {steps_done}/{steps}", completed=steps_done, total=steps)

    def show_step(step: int, loss: float, tokens: int, seconds: float) -> None:
        nonlocal printed_at
        if step == steps_done + 2:  # the first step warms up and compiles
            recent.clear()
        recent.append((tokens, seconds))
        recent_tokens, recent_seconds = map(sum, zip(*recent, strict=True))
        left = duration((steps - step) * recent_seconds / len(recent))
        text = f"step {step}/{steps}  loss {loss:.3f}  {recent_tokens / recent_seconds:,.0f} tok/s  {left} left"
        bar.update(task, completed=step, description=text)
        if bar.disable and (step == steps or time.monotonic() - printed_at > _SECONDS_BETWEEN_LINES):
            printed_at = time.monotonic()
            note(text)

    with bar:
        yield show_step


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


class MetricsLogger:
    """Every worker calls it, and the first writes."""

    def __init__(self, setup: RunContext, engine: Engine, folder: RunFolder, recorded: dict[str, Any]) -> None:
        self._setup, self._engine, self._folder, self.recorded = setup, engine, folder, recorded
        self._config = portable(setup.config)
        told = self._config.flat(*RUN_SECTIONS), setup.corpus.summary(), setup.estimate.lines()
        self._reporter = Reporter(self._config.reporting, folder, *told) if engine.comm.is_main else None

    @contextmanager
    def opened_at(self, step: int) -> Iterator[None]:
        self.record(plan=self._engine.plan.as_saved(), finished=False, steps=self._setup.estimate.profile.steps)
        if not self._reporter:
            yield
            return
        self._folder.rewind_metrics(step)
        with self._reporter:
            try:
                yield
            except Exception:
                self._reporter.write()  # the engine may be halfway through a step, so it predicts nothing new
                raise

    def record(self, **facts: Any) -> None:
        self.recorded.update(facts)
        if self._reporter:
            self._folder.write_config(self._config, self.recorded)

    def log(self, step: int, **metrics: Any) -> None:
        if self._reporter:
            self._folder.log(line := {"step": step, **metrics})
            self._reporter.log(line)

    def log_step(self, result: StepResult) -> None:
        profile = self._setup.estimate.profile
        if profile.freeze_schedule.is_new_at(result.step - 1):
            self.log(result.step, **profile.freeze_schedule.summary_at(result.step - 1))
        line = asdict(result)
        scaler, metrics = line.pop("scaler"), line.pop("metrics")
        line["gpu_bytes"], line["host_bytes"] = peak_bytes(self._engine.plan.device)
        line["flops"] = profile.training_flops(result.tokens, result.scored_tokens) / result.seconds
        if len(self._engine.comm.world) == 1:
            del line["sent_bytes"]
        if scaler["dynamic"]:
            line["loss_scale"] = scaler["loss_scale"]
        self.log(**line | metrics)

    def report(self) -> None:
        predictions = predict(self._engine, self._setup.tokenizer, self._setup.held_out, self._config.reporting)
        if self._reporter:
            self._reporter.write(predictions)
