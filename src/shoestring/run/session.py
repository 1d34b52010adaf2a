"""One sitting of a run: around the loop it logs, evaluates, saves and stops."""

import math
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from shoestring import atomic
from shoestring.checkpoint import restore_optimizer, save_checkpoint, save_result
from shoestring.config import RUN_SECTIONS
from shoestring.errors import ShoestringError
from shoestring.evaluate import Evaluation, Score, evaluate
from shoestring.loop import StepResult, train_steps
from shoestring.models.save import Training, teach_stop_tokens
from shoestring.optim.guard import Guard
from shoestring.planning.hardware import peak_bytes
from shoestring.report.predictions import predict
from shoestring.report.progress import step_progress
from shoestring.report.reporter import Reporter
from shoestring.run import cadence
from shoestring.run.record import fixed_settings, portable
from shoestring.run.setup import Setup, load_engine
from shoestring.run.stopping import Interrupted, stop_requests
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


class Session:
    def __init__(
        self, setup: Setup, folder: RunFolder, recorded: dict[str, Any], checkpoint: Checkpoint | None
    ) -> None:
        """Loads the weights. Writes nothing yet."""
        self._setup, self._folder, self._recorded = setup, folder, recorded
        self._config, self._saving = setup.config, setup.config.saving
        self._engine = load_engine(setup.source, setup.forecast, setup.vocabulary, self._config.job.seed)
        teach_stop_tokens(self._engine.stack.model, setup.corpus.stop_token_ids)
        self._step, self._guard = 0, Guard.for_compute(self._engine.plan.compute, self._config.numbers.loss_scale)
        self._eval_loss: float | None = None  # of the weights as they are now
        self._evaluation: Evaluation | None = None
        if checkpoint:
            restore_optimizer(checkpoint, self._engine)
            self._step, self._guard = checkpoint.step, Guard(**checkpoint.manifest["guard"])
            self._eval_loss = checkpoint.eval_loss
        self._saved = (self._step, self._eval_loss)
        self._started_at = self._saved_at = time.monotonic()
        self._reporter = Reporter(
            self._config.reporting,
            folder,
            self._config.flat(*RUN_SECTIONS),
            setup.corpus.summary(),
            setup.forecast.lines(),
        )

    def run(self) -> Result:
        self._record(plan=asdict(self._engine.plan), finished=False)
        self._folder.rewind_metrics(self._step)
        with self._reporter:
            try:
                return self._run()
            except Exception:
                self._reporter.write()  # the engine may be halfway through a step, so it predicts nothing new
                raise

    def _run(self) -> Result:
        if self._step == 0 and self._setup.held_out:
            self._record(before={name: asdict(score) for name, score in self._evaluate().sources.items()})
        with stop_requests() as signals:
            self._train(signals)
            if signals and not self._is_complete:
                self._save()
                self._report()
                message = f"Saved step {self._step}. Continue with: {self._folder.command('resume')}"
                raise Interrupted(message, signals[0])
            return self._finish()

    @property
    def _is_complete(self) -> bool:
        target = self._saving.stop_at_loss
        reached = target is not None and self._eval_loss is not None and self._eval_loss < target
        return reached or self._step >= self._setup.forecast.work.steps

    def _train(self, signals: list[int]) -> None:
        setup, saving, eval_every = self._setup, self._saving, cadence.eval_every(self._setup)
        steps = train_steps(self._engine, setup.batches, self._config.learning, self._step, self._guard)
        with step_progress(self._step, setup.forecast.work.steps) as show_step:
            while not (self._is_complete or signals):
                result = next(steps)
                self._step, self._guard, self._eval_loss, self._evaluation = result.step, result.guard, None, None
                self._log_step(result)
                show_step(result.step, result.loss, result.tokens, result.seconds)
                if self._guard.gave_up:
                    raise self._diverged()
                if setup.held_out and self._step % eval_every == 0:
                    note(f"step {self._step}  held-out loss {self._evaluate().loss:.4f}")
                if self._is_complete or time.monotonic() - self._started_at > (saving.time_limit or math.inf):
                    return
                if saving.keep and self._is_save_due:
                    self._save()
                    self._report()

    @property
    def _is_save_due(self) -> bool:
        saving = self._saving
        if self._guard.hopeless_steps:  # these weights may be ruined, and must not push out a good checkpoint
            return False
        if saving.save_every and self._step % saving.save_every == 0:
            return True
        if self._eval_loss is not None:
            best = self._folder.best_checkpoint()
            if best is None or self._eval_loss < (best.eval_loss or 0.0):
                return True
        return time.monotonic() - self._saved_at > saving.save_interval

    def _finish(self) -> Result:
        folder, setup = self._folder, self._setup
        after = self._evaluation or (self._evaluate() if setup.held_out else None)
        sound = math.isfinite(after.loss) if after else not self._guard.hopeless_steps
        if not sound or self._guard.skipped_steps == self._step:
            raise self._diverged()
        if self._saving.keep or not self._is_complete:
            self._save()
        test = None
        if self._is_complete and (rows := setup.corpus.held_out("test", setup.forecast.work.anatomy.packs)):
            test = evaluate(self._engine, rows)
            self._log({"step": self._step, "test_loss": test.loss, "test_perplexity": test.perplexity})
        save_result(folder.model_folder, self._engine, setup.tokenizer, self._training())
        self._record(result_step=self._step, finished=self._is_complete)
        self._report()
        if self._is_complete and not self._saving.keep:
            folder.rotate(0, self._step)
        if self._guard.skipped_steps:
            note(f"{self._guard.skipped_steps} steps had gradients that were not finite, and skipped those updates.")
        before = self._recorded["before"]
        before = before and Evaluation.of({name: Score(**score) for name, score in before.items()})
        return Result(folder.path, folder.model_folder, self._step, self._is_complete, before, after, test)

    def _evaluate(self) -> Evaluation:
        self._evaluation = evaluation = evaluate(self._engine, self._setup.held_out)
        if self._eval_loss is None:  # otherwise the checkpoint's own sitting has logged it
            self._log({"step": self._step, "eval_loss": evaluation.loss, "perplexity": evaluation.perplexity})
        self._eval_loss = evaluation.loss if math.isfinite(evaluation.loss) else None
        return evaluation

    def _save(self) -> None:
        if self._step == 0 or self._saved == (self._step, self._eval_loss):
            return
        path = self._folder.checkpoint_path(self._step)
        atomic.sync(self._folder.metrics_file)
        if self._saved[0] == self._step:  # only its score is new
            self._folder.score_checkpoint(self._step, self._eval_loss)
        else:
            facts = {"guard": asdict(self._guard), "settings": fixed_settings(portable(self._config))}
            save_checkpoint(path, self._engine, self._setup.tokenizer, self._training(), facts)
        self._folder.rotate(max(1, self._saving.keep), self._step)
        self._saved, self._saved_at = (self._step, self._eval_loss), time.monotonic()

    def _training(self) -> Training:
        return Training(
            base_model=str(portable(self._config).job.model),
            base_revision=self._recorded["model_revision"],
            format="chat" if self._setup.corpus.is_chat else "text",
            step=self._step,
            eval_loss=self._eval_loss,
        )

    def _log_step(self, result: StepResult) -> None:
        line = asdict(result)
        guard = line.pop("guard")
        line["gpu_bytes"], line["host_bytes"] = peak_bytes(self._engine.plan.device)
        line["flops"] = self._setup.forecast.work.training_flops(result.tokens, result.scored_tokens) / result.seconds
        self._log(line | ({"loss_scale": guard["loss_scale"]} if guard["dynamic"] else {}))

    def _log(self, line: dict[str, Any]) -> None:
        self._folder.log(line)
        self._reporter.log(line)

    def _report(self) -> None:
        self._reporter.write(predict(self._engine, self._setup.tokenizer, self._setup.held_out))

    def _record(self, **facts: Any) -> None:
        self._recorded.update(facts)
        self._folder.write_config(portable(self._config), self._recorded)

    def _diverged(self) -> ShoestringError:
        wider = "--compute bf16 or fp32, " if self._guard.dynamic else ""
        return ShoestringError(
            f"Stopped at step {self._step}: the loss or its gradients are not finite, and {self._guard.skipped_steps} "
            f"steps were skipped. Earlier checkpoints are untouched. Try {wider}a lower --lr, or check the weights."
        )
