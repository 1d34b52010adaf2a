"""What a run tells as it goes: the progress in a terminal, and config.yaml, metrics.jsonl and the report on disk."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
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
from shoestring.training.evaluate import Evaluation
from shoestring.training.resume import portable
from shoestring.training.setup import RunContext

_SECONDS_BETWEEN_LINES = 10
_STEPS_AVERAGED = 20


@dataclass(frozen=True)
class StepResult:
    """One optimizer step, as `shoestring.steps` yields it and metrics.jsonl records it."""

    step: int  # Steps count from 1.
    loss: float
    lr: float
    grad_norm: float = field(repr=False)  # This is the whole model's, before clipping.
    tokens: int = field(repr=False)
    scored_tokens: int = field(repr=False)
    seconds: float = field(repr=False)
    skipped_units: int = field(repr=False)  # So many parameter groups had a gradient that was not finite.
    sent_bytes: int = field(repr=False)
    metrics: dict[str, float] = field(repr=False)  # These are any further figures of the objective or the model.
    eval_loss: float | None = None  # This is set on the steps after which held-out data was scored.


class MetricsLogger:
    """Every rank calls it, and the first one writes."""

    def __init__(self, context: RunContext, engine: Engine, folder: RunFolder, recorded: dict[str, Any]) -> None:
        """`recorded` holds the facts of config.yaml that are not settings."""
        self.recorded = recorded
        self._context = context
        self._engine = engine
        self._folder = folder
        self._config = portable(context.config)
        self._reporter: Reporter | None = None
        if engine.comm.is_main:
            settings = self._config.flat(*RUN_SECTIONS)
            data_summary = context.corpus.summary()
            self._reporter = Reporter(self._config.reporting, folder, settings, data_summary, context.estimate.lines())

    @contextmanager
    def opened_at(self, step: int) -> Iterator[None]:
        """Drops what later steps logged, since they will run again, and leaves a report even after a failure."""
        self.record(plan=self._engine.plan.as_saved(), finished=False, steps=self._context.steps)
        if not self._reporter:
            yield
            return
        self._folder.rewind_metrics(step)
        with self._reporter:
            try:
                yield
            except Exception:
                # The engine may be halfway through a step, so it predicts nothing new.
                self._reporter.write()
                raise

    def record(self, **facts: Any) -> None:
        self.recorded.update(facts)
        if self._reporter:
            self._folder.write_config(self._config, self.recorded)

    def record_result(
        self, step: int, model_step: int, finished: bool, after: Evaluation | None, test: Evaluation | None
    ) -> None:
        """Notes that model/ has been written at `step`, with the weights of `model_step`."""
        self.recorded.pop("ruined_at", None)
        self.record(
            result_step=step,
            model_step=model_step,
            finished=finished,
            after=after.to_json() if after else None,
            test=test.to_json() if test else None,
        )

    def log(self, step: int, **metrics: Any) -> None:
        """Appends a line to metrics.jsonl, and passes it to the trackers."""
        if self._reporter:
            line = {"step": step, **metrics}
            self._folder.log(line)
            self._reporter.log(line)

    def log_step(self, result: StepResult, scaler: LossScaler) -> None:
        freeze_schedule = self._context.optim_spec.freeze_schedule
        if freeze_schedule.is_new_at(result.step - 1):
            self.log(result.step, **freeze_schedule.summary_at(result.step - 1))
        line = asdict(result)
        del line["metrics"], line["eval_loss"]
        line["gpu_bytes"], line["host_bytes"] = peak_bytes(self._engine.plan.device)
        flops = self._context.estimate.workload.training_flops(result.tokens, result.scored_tokens)
        line["flops"] = flops / result.seconds
        if len(self._engine.comm.world) == 1:
            del line["sent_bytes"]
        if scaler.dynamic:
            line["loss_scale"] = scaler.loss_scale
        self.log(line.pop("step"), **line | result.metrics)

    def logged_loss(self, step: int) -> float | None:
        """Returns the training loss that a step logged, on every rank."""
        losses = {line["step"]: line["loss"] for line in self._logged_lines() if "loss" in line}
        return self._engine.comm.broadcast_object(losses.get(step))

    def lowest_eval_loss(self) -> tuple[int, float]:
        """Returns the step with the lowest held-out loss, and that loss. Only the first rank knows of any."""
        losses = [(line["eval_loss"], line["step"]) for line in self._logged_lines() if line.get("eval_loss")]
        loss, step = min(losses, default=(math.inf, 0))
        return step, loss

    def report(self) -> None:
        """Rewrites report.html. Its samples run the model, which takes every rank."""
        context = self._context
        predictions = predict(self._engine, context.tokenizer, context.held_out, self._config.reporting)
        if self._reporter:
            self._reporter.write(predictions)

    def _logged_lines(self) -> list[dict[str, Any]]:
        return self._folder.metrics() if self._reporter else []


@contextmanager
def step_progress(steps_done: int, steps: int) -> Iterator[Callable[[StepResult], None]]:
    """Yields a function that shows a step: as a bar on a terminal, and as a line now and then when piped."""
    recent: deque[StepResult] = deque(maxlen=_STEPS_AVERAGED)
    printed_at = -math.inf
    bar = Progress(
        BarColumn(20), TextColumn("{task.description}", markup=False), console=notes, disable=not notes.is_terminal
    )
    task = bar.add_task(f"step {steps_done}/{steps}", completed=steps_done, total=steps)

    def show_step(result: StepResult) -> None:
        nonlocal printed_at
        # The first step warms up and compiles, so its time would spoil the estimate.
        if result.step == steps_done + 2:
            recent.clear()
        recent.append(result)
        recent_seconds = sum(each.seconds for each in recent)
        tokens_per_second = sum(each.tokens for each in recent) / recent_seconds
        time_left = duration((steps - result.step) * recent_seconds / len(recent))
        text = f"step {result.step}/{steps}  loss {result.loss:.3f}  {tokens_per_second:,.0f} tok/s  {time_left} left"
        bar.update(task, completed=result.step, description=text)
        line_is_due = result.step == steps or time.monotonic() - printed_at > _SECONDS_BETWEEN_LINES
        if bar.disable and line_is_due:
            printed_at = time.monotonic()
            note(text)

    with bar:
        yield show_step
