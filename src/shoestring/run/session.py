"""One sitting of a run: around the loop it logs, evaluates, saves and stops. Every worker runs it; the first writes."""

import math
import time
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

from shoestring.checkpoint import mean_seed_at, save_result
from shoestring.config import RUN_SECTIONS
from shoestring.errors import ShoestringError, UserError
from shoestring.evaluate import Evaluation, evaluate
from shoestring.loop import StepResult, train_steps
from shoestring.models.save import Training, teach_stop_tokens
from shoestring.optim.guard import Guard
from shoestring.parallel.crew import Crew
from shoestring.planning.hardware import peak_bytes
from shoestring.report.predictions import predict
from shoestring.report.progress import step_progress
from shoestring.report.reporter import Reporter
from shoestring.run import cadence
from shoestring.run.keeper import Keeper
from shoestring.run.record import fixed_settings, portable
from shoestring.run.setup import Setup, load_engine
from shoestring.run.stopping import stop_requests
from shoestring.run_folder import Checkpoint, RunFolder
from shoestring.terminal import note


@dataclass(frozen=True)
class Result:
    run: Path
    model: Path
    step: int
    finished: bool  # false when the time limit stopped it
    before: Evaluation | None = None
    after: Evaluation | None = None
    test: Evaluation | None = None
    leads: bool = True  # false for the other processes under torchrun, whose machines may not have the folder

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        scores: dict[str, Any] = {
            name: Evaluation.from_json(fields[name]["sources"]) for name in ("before", "after", "test") if fields[name]
        }
        return replace(cls(**fields | scores), run=Path(fields["run"]), model=Path(fields["model"]))


class Session:
    def __init__(
        self, setup: Setup, crew: Crew, folder: RunFolder, recorded: dict[str, Any], checkpoint: Checkpoint | None
    ) -> None:
        """Loads the weights. Writes nothing yet."""
        self._setup, self._crew, self._folder, self._recorded = setup, crew, folder, recorded
        self._config, self._saving = portable(setup.config), setup.config.saving
        self._engine, checksum = load_engine(setup.source, setup.forecast, setup.config, setup.vocabulary, crew)
        teach_stop_tokens(self._engine.stack.model, setup.corpus.stop_token_ids)
        self._keeper = Keeper(folder, self._engine, setup.tokenizer, self._saving)
        self._step, self._guard = 0, Guard.for_compute(self._engine.plan.compute, self._config.numbers.loss_scale)
        self._eval_loss: float | None = None  # of the weights as they are now
        self._evaluation: Evaluation | None = None
        same_weights = len(set(crew.everyone.share(checksum))) == 1
        if checkpoint:  # another machine may have the base model, or a checkpoint of another run at that path
            from_checkpoint = all(crew.everyone.share(Path(setup.source.name) == checkpoint.path))
            self._keeper.restore(checkpoint, has_weights=same_weights and from_checkpoint)
            self._step, self._guard = checkpoint.step, Guard(**checkpoint.manifest["guard"])
            self._eval_loss = checkpoint.eval_loss
        elif not same_weights:
            raise UserError("The workers have loaded different weights. Give every machine the same model.")
        self._started_at = time.monotonic()
        told = self._config.flat(*RUN_SECTIONS), setup.corpus.summary(), setup.forecast.lines()
        self._reporter = Reporter(self._config.reporting, folder, *told) if crew.leads else None

    def run(self) -> Result:
        self._record(plan=asdict(self._engine.plan), finished=False, steps=self._setup.forecast.work.steps)
        if self._crew.leads:
            self._folder.rewind_metrics(self._step)
        with self._reporter or nullcontext():
            try:
                return self._run()
            except Exception:
                if self._reporter:
                    self._reporter.write()  # the engine may be halfway through a step, so it predicts nothing new
                raise

    def _run(self) -> Result:
        if self._step == 0 and self._setup.held_out:
            self._record(before=asdict(self._evaluate())["sources"])
        with stop_requests(quiet=not self._crew.leads) as signals:
            if (signal_number := self._train(signals)) is None:
                return self._finish()
            self._save()
            self._report()
        message = f"Saved step {self._step}. Continue with: {self._folder.command('resume')}"
        raise ShoestringError.with_status(message, 128 + signal_number)

    @property
    def _is_complete(self) -> bool:
        target = self._saving.stop_at_loss
        reached = target is not None and self._eval_loss is not None and self._eval_loss < target
        return reached or self._step >= self._setup.forecast.work.steps

    def _train(self, signals: list[int]) -> int | None:
        """Returns the signal that stopped it, if one did."""
        setup, eval_every, last_step = self._setup, cadence.eval_every(self._setup), self._setup.forecast.work.steps
        steps = train_steps(self._engine, setup.batches, self._config.learning, self._step, self._guard)
        with step_progress(self._step, last_step) as show_step:
            while not self._is_complete:
                result = next(steps)
                self._step, self._guard, self._eval_loss, self._evaluation = result.step, result.guard, None, None
                self._log_step(result)
                show_step(result.step, result.loss, result.tokens, result.seconds)
                if self._guard.gave_up:
                    raise self._diverged()
                if setup.held_out and self._step % eval_every == 0 and self._step < last_step:
                    if self._decide(signals)[0]:  # whoever sent the signal may not wait for an evaluation
                        self._save(rotate=False)
                    note(f"step {self._step}  held-out loss {self._evaluate().loss:.4f}")
                signal_number, time_is_up, save_is_due = self._decide(signals)
                if self._is_complete or time_is_up:
                    break
                if signal_number:
                    return signal_number
                if save_is_due:
                    self._save()
                    self._report()
        return None

    def _decide(self, signals: list[int]) -> tuple[int, bool, bool]:
        """Clocks and signals differ between workers, so they ask each other."""
        time_is_up = time.monotonic() - self._started_at > (self._saving.time_limit or math.inf)
        # After a skip the weights may be ruined, and must not push out a good checkpoint.
        save_is_due = (
            self._crew.leads and not self._guard.hopeless_steps and self._keeper.is_due(self._step, self._eval_loss)
        )
        signal_number, up, due = self._crew.everyone.largest([max(signals, default=0), time_is_up, save_is_due])
        return signal_number, bool(up), bool(due)

    def _finish(self) -> Result:
        folder, setup, engine, complete = self._folder, self._setup, self._engine, self._is_complete
        saves = self._saving.keep or not complete
        if saves and not self._guard.hopeless_steps:
            # Before the evaluation, which takes time and may yet show the weights to be ruined.
            self._save(rotate=False)
        if engine.replicas_differ:  # a checkpoint needs each one's own weights; the result is their mean
            started, sent_bytes = time.monotonic(), self._crew.sent_bytes
            engine.adopt_mean(mean_seed_at(self._step))
            self._log(
                {
                    "step": self._step,
                    "average_bytes": self._crew.sent_bytes - sent_bytes,
                    "average_seconds": time.monotonic() - started,
                }
            )
            self._eval_loss = self._evaluation = None
        after = self._evaluation or (self._evaluate() if setup.held_out else None)
        sound = math.isfinite(after.loss) if after else not self._guard.hopeless_steps
        if not sound or 0 < self._guard.skipped_steps == self._step:
            raise self._diverged()
        if saves:
            self._save()
        save_result(folder.model_folder, engine, setup.tokenizer, self._training())
        test = None
        if complete and (rows := setup.corpus.held_out("test", setup.forecast.work.anatomy.packs)):
            test = evaluate(engine, rows)
            self._log({"step": self._step, "test_loss": test.loss, "test_perplexity": test.perplexity})
        self._record(result_step=self._step, finished=complete)
        self._report()
        if not saves:
            self._keeper.rotate(0, self._step)
        if self._guard.skipped_steps:
            note(f"{self._guard.skipped_steps} steps had gradients that were not finite, and skipped those updates.")
        if self._step == 0:
            note("The held-out loss was below --stop-at-loss from the start, so nothing was trained.")
        before = self._recorded["before"] and Evaluation.from_json(self._recorded["before"])
        return Result(folder.path, folder.model_folder, self._step, complete, before, after, test, self._crew.leads)

    def _evaluate(self) -> Evaluation:
        self._evaluation = evaluation = evaluate(self._engine, self._setup.held_out)
        if self._eval_loss is None:  # otherwise the checkpoint's own sitting has logged it
            self._log({"step": self._step, "eval_loss": evaluation.loss, "perplexity": evaluation.perplexity})
        self._eval_loss = evaluation.loss if math.isfinite(evaluation.loss) else None
        return evaluation

    def _save(self, rotate: bool = True) -> None:
        self._keeper.save(self._training(), {"guard": asdict(self._guard), "settings": fixed_settings(self._config)})
        if rotate:
            self._keeper.rotate(max(1, self._saving.keep), self._step)

    def _training(self) -> Training:
        return Training(
            base_model=str(self._config.job.model),
            base_revision=self._recorded["model_revision"],
            format="chat" if self._setup.corpus.is_chat else "text",
            step=self._step,
            eval_loss=self._eval_loss,
        )

    def _log_step(self, result: StepResult) -> None:
        work = self._setup.forecast.work
        if work.freezer.is_new_at(result.step - 1):
            self._log({"step": result.step, **work.freezer.summary_at(result.step - 1)})
        line = asdict(result)
        guard, figures = line.pop("guard"), line.pop("figures")
        line["gpu_bytes"], line["host_bytes"] = peak_bytes(self._engine.plan.device)
        line["flops"] = work.training_flops(result.tokens, result.scored_tokens) / result.seconds
        if len(self._crew.everyone) == 1:
            del line["sent_bytes"]
        self._log(line | figures | ({"loss_scale": guard["loss_scale"]} if guard["dynamic"] else {}))

    def _log(self, line: dict[str, Any]) -> None:
        if self._reporter:
            self._folder.log(line)
            self._reporter.log(line)

    def _report(self) -> None:
        predictions = predict(self._engine, self._setup.tokenizer, self._setup.held_out, self._config.reporting)
        if self._reporter:
            self._reporter.write(predictions)

    def _record(self, **facts: Any) -> None:
        self._recorded.update(facts)
        if self._crew.leads:
            self._folder.write_config(self._config, self._recorded)

    def _diverged(self) -> ShoestringError:
        wider = "--compute bf16 or fp32, " if self._guard.dynamic else ""
        return ShoestringError(
            f"Stopped at step {self._step}: the loss or its gradients are not finite, and {self._guard.skipped_steps} "
            f"steps were skipped. Earlier checkpoints are untouched. Try {wider}a lower --lr, or check the weights."
        )
