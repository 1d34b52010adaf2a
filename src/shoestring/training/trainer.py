"""The training loop, and the evaluating, saving and stopping around it. Every rank runs it.

`Trainer._loop` is the only loop, for every model, objective and placement. Everything random follows from the seed and
the step, so it goes on from any checkpoint as if it had never stopped.
"""

import math
import time
from collections.abc import Generator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from shoestring.distributed.groups import ProcessGroups
from shoestring.errors import ShoestringError, UserError
from shoestring.modeling.save import set_eos_tokens
from shoestring.optim.schedule import LossScaler, learning_rate
from shoestring.run_dir import Checkpoint, RunFolder
from shoestring.terminal import note
from shoestring.training.checkpoint import CheckpointManager, mean_seed_at
from shoestring.training.checks import eval_every
from shoestring.training.evaluate import Evaluation, evaluate
from shoestring.training.metrics import MetricsLogger, StepResult, step_progress
from shoestring.training.setup import RunContext, load_engine
from shoestring.training.stopping import RuinCheck, resume_command, stop_requests


@dataclass(frozen=True, repr=False)
class Result:
    """What `train` and `resume` return. `before` and `after` are held-out scores, and `after` is that of `model`."""

    run: Path
    model: Path
    step: int
    finished: bool  # This is false if a time limit or a `break` stopped the run.
    before: Evaluation | None = None
    after: Evaluation | None = None
    test: Evaluation | None = None
    is_main: bool = True  # Under torchrun the other ranks' machines may not have the folder.
    model_step: int = 0  # `model` holds this step's weights, which is an earlier one if that was clearly better.

    def __repr__(self) -> str:
        facts = f"model={str(self.model)!r}, step={self.step}, finished={self.finished}"
        if self.before and self.after:
            facts += f", held-out perplexity {self.before.perplexity:.2f} -> {self.after.perplexity:.2f}"
        return f"Result({facts})"


@dataclass(frozen=True)
class _Requests:
    """What the ranks have agreed to do after a step."""

    signal_number: int  # This is 0 if no rank has had a signal.
    time_is_up: bool
    save_is_due: bool


class Trainer:
    def __init__(
        self,
        context: RunContext,
        comm: ProcessGroups,
        folder: RunFolder,
        recorded: dict[str, Any],
        checkpoint: Checkpoint | None,
        began_at: float,
    ) -> None:
        """Loads the weights and, given a checkpoint, the optimizer's state. It writes nothing yet."""
        config = context.config
        self._context = context
        self._comm = comm
        self._folder = folder
        self._saving = config.saving
        self._last_step = context.steps
        self._eval_every = eval_every(context)
        self._time_is_up_at = began_at + (config.saving.time_limit or math.inf)

        self._engine, same_weights = load_engine(
            context.source, context.estimate, config, context.vocabulary, comm, context.optim_spec
        )
        set_eos_tokens(self._engine.layered.model, context.corpus.stop_token_ids)
        self._checkpoints = CheckpointManager(context, self._engine, folder, recorded["model_revision"])
        self._logger = MetricsLogger(context, self._engine, folder, recorded)

        self._step = 0  # This counts the steps that are done.
        self._scaler = LossScaler.for_compute(self._engine.plan.compute, config.numbers.loss_scale)
        # These two are of the weights as they are now. A checkpoint brings only the loss.
        self._eval_loss: float | None = None
        self._evaluation: Evaluation | None = None
        if checkpoint:
            self._checkpoints.restore(checkpoint, same_weights)
            self._step = checkpoint.step
            self._scaler = LossScaler.from_saved(checkpoint.manifest["guard"])
            if recorded.get("data_changed_at") != checkpoint.step:
                self._eval_loss = checkpoint.eval_loss
        elif not same_weights:
            raise UserError("The workers have loaded different weights. Give every machine the same model.")

        first_step = recorded.get("data_changed_at", 0)
        first_loss = self._logger.logged_loss(first_step + 1) if self._step > first_step else None
        self._ruin_check = RuinCheck(context, self._engine, first_step, first_loss)

    def steps(self) -> Generator[StepResult, None, Result]:
        """Trains, and yields after every step. Closing the generator ends the run there, as a time limit does."""
        with self._logger.opened_at(self._step), self._engine.malloc.caching():
            if self._context.held_out and (self._step == 0 or not self._logger.recorded["before"]):
                self._logger.record(before=self._evaluate().to_json())

            with stop_requests(quiet=not self._comm.is_main) as signals:
                signal_number = 0
                with suppress(GeneratorExit):
                    signal_number = yield from self._loop(signals)
                if not signal_number:
                    return self._finish()
                self._save()
                self._logger.report()
        message = f"Saved step {self._step}. Continue with: {resume_command(self._folder)}"
        raise ShoestringError.with_status(message, 128 + signal_number)

    def _loop(self, signals: list[int]) -> Generator[StepResult, None, int]:
        """Returns the number of the signal that stopped it, or else 0."""
        with step_progress(self._step, self._last_step) as show_step:
            while not self._is_complete:
                result = self._train_step()
                show_step(result)
                self._evaluate_if_due(signals)
                yield replace(result, eval_loss=self._eval_loss)

                requests = self._agree_on_requests(signals)
                if self._is_complete or requests.time_is_up:
                    break
                if requests.signal_number:
                    return requests.signal_number
                if requests.save_is_due:
                    self._save()
                    self._logger.report()
        return 0

    def _train_step(self) -> StepResult:
        """Runs one optimizer step, logs it, and fails if it shows that the model is lost."""
        step = self._step
        started = time.perf_counter()
        sent_bytes_before = self._comm.sent_bytes

        batch = self._context.batches.batch_at(step)
        lr = learning_rate(self._context.config.learning, step)
        metrics = self._engine.step(batch, step, lr, self._scaler.loss_scale)

        self._step += 1
        self._scaler = self._scaler.after(metrics.skipped_units > 0, math.isfinite(metrics.loss))
        self._eval_loss = None
        self._evaluation = None
        result = StepResult(
            step=self._step,
            loss=metrics.loss,
            lr=lr,
            grad_norm=metrics.grad_norm,
            tokens=batch.tokens,
            scored_tokens=batch.scored_tokens,
            seconds=time.perf_counter() - started,
            skipped_units=metrics.skipped_units,
            sent_bytes=self._comm.sent_bytes - sent_bytes_before,
            metrics=metrics.metrics,
        )
        self._logger.log_step(result, self._scaler)

        if self._scaler.diverged:
            raise self._not_finite_error()
        self._fail_if_ruined(self._ruin_check.after_step(step, metrics.loss))
        return result

    @property
    def _is_complete(self) -> bool:
        target = self._saving.stop_at_loss
        if target is not None and self._eval_loss is not None and self._eval_loss < target:
            return True
        return self._step >= self._last_step

    def _evaluate_if_due(self, signals: list[int]) -> None:
        """The last step is left to `_finish`, which first averages replicas that differ."""
        if not self._context.held_out or self._step >= self._last_step or self._step % self._eval_every:
            return
        # Whoever sent a signal may not wait for an evaluation before killing the process.
        if self._agree_on_requests(signals).signal_number:
            self._save(rotate=False)
        note(f"step {self._step}  held-out loss {self._evaluate().loss:.4f}")

    def _evaluate(self) -> Evaluation:
        evaluation = evaluate(self._engine, self._context.held_out)
        # A loss that came with the checkpoint was logged when that was written.
        if self._eval_loss is None:
            self._logger.log(self._step, eval_loss=evaluation.loss, perplexity=evaluation.perplexity)
        self._evaluation = evaluation
        self._eval_loss = evaluation.loss if math.isfinite(evaluation.loss) else None
        return evaluation

    def _agree_on_requests(self, signals: list[int]) -> _Requests:
        """Clocks and signals differ between ranks, so all of them act on what any one has seen."""
        time_is_up = time.time() > self._time_is_up_at
        save_is_due = False
        # After a gradient that was not finite the weights may be ruined, and must not push out a good checkpoint.
        if self._comm.is_main and not self._scaler.consecutive_nonfinite:
            save_is_due = self._checkpoints.is_due(self._step, self._eval_loss)
        agreed = self._comm.world.all_reduce_max([max(signals, default=0), time_is_up, save_is_due])
        return _Requests(signal_number=agreed[0], time_is_up=bool(agreed[1]), save_is_due=bool(agreed[2]))

    def _save(self, rotate: bool = True) -> None:
        self._checkpoints.save(self._step, self._eval_loss, self._scaler)
        if rotate:
            self._checkpoints.rotate(max(1, self._saving.keep), self._step)

    def _finish(self) -> Result:
        """Scores the last weights, and writes model/ from them or from a checkpoint that was clearly better."""
        is_complete = self._is_complete
        keeps_checkpoint = self._saving.keep > 0 or not is_complete
        # Saving comes before the evaluation, which takes time. Rotating waits until the weights have proved sound.
        if keeps_checkpoint and not self._scaler.consecutive_nonfinite:
            self._save(rotate=False)
        # A checkpoint needs each replica's own weights, but the result is their mean.
        if self._engine.replicas_differ:
            self._average_replicas()

        before = Evaluation.from_json(self._logger.recorded["before"])
        after = self._evaluation
        if after is None and self._context.held_out:
            after = self._evaluate()
        self._check_final_weights(before, after)
        if keeps_checkpoint:
            self._save()

        model_step = self._step
        best = self._checkpoints.clearly_better_than(after, self._step) if after else None
        if after and best:
            model_step = best.step
            after = self._go_back_to(best, after, keeps_checkpoint)
        self._checkpoints.save_result(model_step, after.loss if after else None)
        test = self._test() if is_complete else None

        self._logger.record_result(self._step, model_step, is_complete, after, test)
        self._logger.report()
        if not keeps_checkpoint:
            self._checkpoints.rotate(0, self._step)
        result = Result(
            run=self._folder.path,
            model=self._folder.model_folder,
            step=self._step,
            finished=is_complete,
            before=before,
            after=after,
            test=test,
            is_main=self._comm.is_main,
            model_step=model_step,
        )
        self._remark_on(result)
        return result

    def _average_replicas(self) -> None:
        started = time.monotonic()
        sent_bytes_before = self._comm.sent_bytes
        self._engine.average_replicas(mean_seed_at(self._step))
        sent_bytes = self._comm.sent_bytes - sent_bytes_before
        self._logger.log(self._step, average_bytes=sent_bytes, average_seconds=time.monotonic() - started)
        self._eval_loss = None
        self._evaluation = None

    def _go_back_to(self, best: Checkpoint, last: Evaluation, keeps_last: bool) -> Evaluation:
        """Loads the best weights, so that the result, its scores and the report's samples all come from them."""
        self._checkpoints.load_weights(best)
        evaluation = evaluate(self._engine, self._context.held_out)
        self._logger.log(self._step, model_step=best.step)
        note(
            f"The held-out loss was lowest at step {best.step}: {evaluation.loss:.4f}, against {last.loss:.4f} at the "
            "end, so model/ holds those weights."
        )
        if keeps_last:
            note("The last ones recall the training data better: for them, add --checkpoint last to chat or export.")
        return evaluation

    def _test(self) -> Evaluation | None:
        if not self._context.test:
            return None
        test = evaluate(self._engine, self._context.test)
        self._logger.log(self._step, test_loss=test.loss, test_perplexity=test.perplexity)
        return test

    def _remark_on(self, result: Result) -> None:
        if self._scaler.skipped_steps:
            note(f"In {self._scaler.skipped_steps} of the steps, gradients that were not finite were left out.")
        if self._step == 0:
            note("The held-out loss was below --stop-at-loss from the start, so nothing was trained.")
        if not (result.finished and result.before and result.after):
            return
        lowest_step, lowest_loss = self._logger.lowest_eval_loss()
        if result.after.is_clearly_above(result.before.loss):
            note("The held-out loss is higher than before training. Try a lower --lr, or fewer --epochs.")
        elif not self._saving.keep and result.after.is_clearly_above(lowest_loss):
            note(f"The held-out loss was lowest at step {lowest_step}, but --keep 0 kept no checkpoint to go back to.")

    def _check_final_weights(self, before: Evaluation | None, after: Evaluation | None) -> None:
        is_finite = math.isfinite(after.loss) if after else not self._scaler.consecutive_nonfinite
        skipped_every_step = 0 < self._scaler.skipped_steps == self._step
        if not is_finite or skipped_every_step:
            raise self._not_finite_error()
        self._fail_if_ruined(self._ruin_check.at_end(self._step, before, after))

    def _fail_if_ruined(self, ruinous_loss: float | None) -> None:
        if ruinous_loss is None:
            return
        self._logger.record(ruined_at=self._step)
        message = (
            f"Stopped at step {self._step}: training has ruined the model. Its loss on the first batch rose from "
            f"{self._ruin_check.first_loss:.2f} to {ruinous_loss:.2f}, so no model was written. "
            f"Start a new run with a --lr well below {self._context.config.learning.lr:g}."
        )
        best = self._folder.best_checkpoint() if self._comm.is_main else None
        before = Evaluation.from_json(self._logger.recorded["before"])
        if best and before and (best.eval_loss or 0.0) < before.loss:
            message += f" Step {best.step} was sound: for its weights, add --checkpoint best to chat, eval or export."
        raise ShoestringError(message)

    def _not_finite_error(self) -> ShoestringError:
        wider = "--compute bf16 or fp32, " if self._scaler.dynamic else ""
        return ShoestringError(
            f"Stopped at step {self._step}: the loss or its gradients are not finite, and {self._scaler.skipped_steps} "
            f"steps were skipped. Earlier checkpoints are untouched. Try {wider}a lower --lr, or check the weights."
        )
