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
from shoestring.run.setup import RunContext
from shoestring.run_folder import RunFolder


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
        scaler, metrics = line.pop("guard"), line.pop("figures")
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
