"""What a run writes beside its weights: config.yaml, metrics.jsonl and the report."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

from shoestring.config import RUN_SECTIONS
from shoestring.engine.engine import Engine
from shoestring.loop import StepResult
from shoestring.planning.hardware import peak_bytes
from shoestring.report.predictions import predict
from shoestring.report.reporter import Reporter
from shoestring.run.paths import portable
from shoestring.run.setup import Setup
from shoestring.run_folder import RunFolder


class Journal:
    """Every worker calls it, and the first writes."""

    def __init__(self, setup: Setup, engine: Engine, folder: RunFolder, recorded: dict[str, Any]) -> None:
        self._setup, self._engine, self._folder, self.recorded = setup, engine, folder, recorded
        self._config = portable(setup.config)
        told = self._config.flat(*RUN_SECTIONS), setup.corpus.summary(), setup.forecast.lines()
        self._reporter = Reporter(self._config.reporting, folder, *told) if engine.crew.leads else None

    @contextmanager
    def opened_at(self, step: int) -> Iterator[None]:
        self.record(plan=asdict(self._engine.plan), finished=False, steps=self._setup.forecast.work.steps)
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

    def log(self, step: int, **figures: Any) -> None:
        if self._reporter:
            self._folder.log(line := {"step": step, **figures})
            self._reporter.log(line)

    def log_step(self, result: StepResult) -> None:
        work = self._setup.forecast.work
        if work.freezer.is_new_at(result.step - 1):
            self.log(result.step, **work.freezer.summary_at(result.step - 1))
        line = asdict(result)
        guard, figures = line.pop("guard"), line.pop("figures")
        line["gpu_bytes"], line["host_bytes"] = peak_bytes(self._engine.plan.device)
        line["flops"] = work.training_flops(result.tokens, result.scored_tokens) / result.seconds
        if len(self._engine.crew.everyone) == 1:
            del line["sent_bytes"]
        if guard["dynamic"]:
            line["loss_scale"] = guard["loss_scale"]
        self.log(**line | figures)

    def report(self) -> None:
        predictions = predict(self._engine, self._setup.tokenizer, self._setup.held_out, self._config.reporting)
        if self._reporter:
            self._reporter.write(predictions)
