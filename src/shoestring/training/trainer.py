"""One sitting of a run: around the loop it decides when to evaluate, save and stop. Every worker runs it.

Turning Ctrl-C and SIGTERM into a request to stop after the current step, and saying how to go on.

What `train` and `resume` return.

The training loop.
"""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from os import write
from pathlib import Path
from typing import Any

from shoestring.config.settings import OptimizerConfig
from shoestring.data.dataset import BatchSampler
from shoestring.distributed.groups import ProcessGroups, under_torchrun
from shoestring.engine.engine import Engine
from shoestring.errors import ShoestringError, UserError
from shoestring.modeling.save import set_eos_tokens
from shoestring.optim.schedule import LossScaler, learning_rate
from shoestring.run_dir import Checkpoint, RunFolder
from shoestring.terminal import note
from shoestring.training import checks
from shoestring.training.checkpoint import CheckpointManager, mean_seed_at, restore
from shoestring.training.evaluate import Evaluation, evaluate
from shoestring.training.metrics import MetricsLogger, StepResult, step_progress
from shoestring.training.setup import RunContext, load_engine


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


@dataclass(frozen=True)
class Result:
    run: Path
    model: Path
    step: int
    finished: bool  # false when the time limit stopped it
    before: Evaluation | None = None
    after: Evaluation | None = None
    test: Evaluation | None = None
    is_main: bool = True  # false for the other processes under torchrun, whose machines may not have the folder
    model_step: int = (
        0  # whose weights are in `model`, and scored in `after`: an earlier step if that was clearly better
    )


@contextmanager
def stop_requests(quiet: bool = False) -> Iterator[list[int]]:
    """Yields the signals received so far. A second Ctrl-C raises KeyboardInterrupt at once."""
    received: list[int] = []

    way_out = "" if under_torchrun() else " Ctrl-C again leaves without saving it."  # torchrun passes on only one
    message = b"" if quiet else f"\nStopping after this step.{way_out}\n".encode()

    def handle(number: int, _frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)
        with suppress(OSError):  # not through a stream, which the interrupted code may be holding
            write(2, message)

    wanted = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
    in_main_thread = threading.current_thread() is threading.main_thread()
    # A hang-up that is ignored, as under nohup, stays ignored.
    heeded = [number for number in wanted if number.name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN]
    previous = {number: signal.signal(number, handle) for number in heeded if in_main_thread}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def resume_command(folder: RunFolder) -> str:
    command = folder.command("resume")
    return f"torchrun ... -m {command}, on every machine" if under_torchrun() else command


_NOTABLE_LOSS = 0.05  # about 5% of perplexity, which is more than a small held-out set's noise
_RUINOUS_LOSS = 1.0  # a rise of this much nearly triples the perplexity
_MOST_EXPLODED_STEPS = 10  # a spike of the loss that training recovers from is shorter


class Trainer:
    def __init__(
        self,
        setup: RunContext,
        comm: ProcessGroups,
        folder: RunFolder,
        recorded: dict[str, Any],
        checkpoint: Checkpoint | None,
        began_at: float,
    ) -> None:
        """Loads the weights. Writes nothing yet."""
        self._setup, self._comm, self._folder, self._saving = setup, comm, folder, setup.config.saving
        self._time_is_up_at = began_at + (self._saving.time_limit or math.inf)
        self._engine, same_weights = load_engine(setup.source, setup.estimate, setup.config, setup.vocabulary, comm)
        set_eos_tokens(self._engine.layered.model, setup.corpus.stop_token_ids)
        self._checkpoints = CheckpointManager(setup, self._engine, folder, recorded["model_revision"])
        self._logger = MetricsLogger(setup, self._engine, folder, recorded)
        self._step, self._scaler = 0, LossScaler.for_compute(self._engine.plan.compute, setup.config.numbers.loss_scale)
        self._eval_loss: float | None = None  # of the weights as they are now
        self._evaluation: Evaluation | None = None
        self._first_loss: float | None = None  # of the model as it came, on the first batch
        self._exploded_steps = 0  # in a row
        if checkpoint:
            losses = (line["loss"] for line in folder.metrics() if "loss" in line) if comm.is_main else iter(())
            self._first_loss = comm.broadcast_object(next(losses, None))
            with self._engine.malloc.low_memory():
                self._checkpoints.restore(checkpoint, same_weights)
            self._step, self._scaler = checkpoint.step, LossScaler.from_saved(checkpoint.manifest["guard"])
            if recorded.get("data_changed_at") != checkpoint.step:
                self._eval_loss = checkpoint.eval_loss
        elif not same_weights:
            raise UserError("The workers have loaded different weights. Give every machine the same model.")

    def run(self) -> Result:
        with self._logger.opened_at(self._step), self._engine.malloc.caching():
            if self._setup.held_out and (self._step == 0 or not self._logger.recorded["before"]):
                self._logger.record(before=asdict(self._evaluate())["sources"])
            with stop_requests(quiet=not self._comm.is_main) as signals:
                if (signal_number := self._train(signals)) is None:
                    return self._finish()
                self._save()
                self._logger.report()
            message = f"Saved step {self._step}. Continue with: {resume_command(self._folder)}"
            raise ShoestringError.with_status(message, 128 + signal_number)

    @property
    def _is_complete(self) -> bool:
        target = self._saving.stop_at_loss
        reached = target is not None and self._eval_loss is not None and self._eval_loss < target
        return reached or self._step >= self._setup.estimate.profile.steps

    def _train(self, signals: list[int]) -> int | None:
        """Returns the signal that stopped it, if one did."""
        setup, eval_every, last_step = self._setup, checks.eval_every(self._setup), self._setup.estimate.profile.steps
        steps = train_steps(self._engine, setup.batches, setup.config.learning, self._step, self._scaler)
        with step_progress(self._step, last_step) as show_step:
            while not self._is_complete:
                result = next(steps)
                self._step, self._scaler, self._eval_loss, self._evaluation = result.step, result.scaler, None, None
                self._logger.log_step(result)
                show_step(result.step, result.loss, result.tokens, result.seconds)
                if self._scaler.diverged:
                    raise self._diverged()
                self._watch_for_explosion(result.loss)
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
                    self._logger.report()
        return None

    def _watch_for_explosion(self, loss: float) -> None:
        """Stops a run whose loss stays worse than both a uniform guess and the model that it began with."""
        if self._step == 1 and math.isfinite(loss):
            self._first_loss = loss
        if self._first_loss is None:
            return
        limit = max(self._first_loss, math.log(self._setup.vocabulary)) + _RUINOUS_LOSS
        self._exploded_steps = self._exploded_steps + 1 if loss > limit else 0
        if self._exploded_steps >= _MOST_EXPLODED_STEPS:
            raise self._ruined(loss)

    def _check_not_ruined(self, before: Evaluation | None, after: Evaluation | None) -> None:
        """Fails if the final weights are far worse than the first ones on the very data that they were trained on.

        A held-out loss alone cannot tell, since it also rises in a model that has learned a few facts by heart. Both
        the first and the last batch must be worse, since ordered data may make either the harder one.
        """
        if self._first_loss is None or self._setup.config.model.guide_loss != "tokens":
            return
        if before and after and after.loss < before.loss:
            return
        for step in (0, self._step - 1):
            batch = self._setup.batches.batch_at(step)
            loss = self._engine.eval_step(batch)[0] / batch.scored_tokens
            if loss <= self._first_loss + _RUINOUS_LOSS:
                return
        raise self._ruined(loss)

    def _decide(self, signals: list[int]) -> tuple[int, bool, bool]:
        """Clocks and signals differ between workers, so they ask each other."""
        time_is_up = time.time() > self._time_is_up_at
        # Weights that may be ruined must not push out a good checkpoint.
        is_suspect = self._scaler.consecutive_nonfinite or self._exploded_steps
        save_is_due = self._comm.is_main and not is_suspect and self._checkpoints.is_due(self._step, self._eval_loss)
        signal_number, up, due = self._comm.world.all_reduce_max([max(signals, default=0), time_is_up, save_is_due])
        return signal_number, bool(up), bool(due)

    def _finish(self) -> Result:
        folder, logger, complete = self._folder, self._logger, self._is_complete
        saves = self._saving.keep or not complete
        if saves and not self._scaler.consecutive_nonfinite:
            # Before the evaluation, which takes time and may yet show the weights to be ruined.
            self._save(rotate=False)
        if self._engine.replicas_differ:  # a checkpoint needs each one's own weights; the result is their mean
            self._average_replicas()
        after = self._evaluation or (self._evaluate() if self._setup.held_out else None)
        sound = math.isfinite(after.loss) if after else not self._scaler.consecutive_nonfinite
        if not sound or 0 < self._scaler.skipped_steps == self._step:
            raise self._diverged()
        before = logger.recorded["before"] and Evaluation.from_json(logger.recorded["before"])
        self._check_not_ruined(before, after)
        if saves:
            self._save()
        model_step = self._step
        if after and (best := self._clearly_better_checkpoint(after)):
            model_step, after = best.step, self._go_back_to(best, after)
        self._checkpoints.save_result(model_step, after.loss if after else None)
        test = self._test() if complete else None
        logger.record(result_step=self._step, model_step=model_step, finished=complete)
        logger.report()
        if not saves:
            self._checkpoints.rotate(0, self._step)
        result = Result(
            folder.path, folder.model_folder, self._step, complete, before, after, test, self._comm.is_main, model_step
        )
        self._remark_on(result)
        return result

    def _clearly_better_checkpoint(self, last: Evaluation) -> Checkpoint | None:
        """With --keep 0 the last weights would be lost if model/ did not hold them, so then there is none."""
        manifest = None
        if self._comm.is_main and self._saving.keep:
            best = self._folder.best_checkpoint()
            if best and best.step < self._step and (best.eval_loss or 0.0) < last.loss - _NOTABLE_LOSS:
                manifest = best.manifest if best.is_intact() else None
        manifest = self._comm.broadcast_object(manifest)
        return manifest and Checkpoint(self._folder.checkpoint_path(manifest["step"]), manifest)

    def _go_back_to(self, best: Checkpoint, last: Evaluation) -> Evaluation:
        """Loads the best weights, so that the result, its scores and the report's samples all come from them."""
        with self._engine.malloc.low_memory():
            restore(best, self._engine, with_weights=True)
        evaluation = evaluate(self._engine, self._setup.held_out)
        self._logger.log(self._step, model_step=best.step)
        note(
            f"The held-out loss was lowest at step {best.step}: {evaluation.loss:.4f}, against {last.loss:.4f} at the "
            "end, so model/ holds those weights. For the last ones, add --checkpoint last to chat, eval or export."
        )
        return evaluation

    def _average_replicas(self) -> None:
        started, sent_before = time.monotonic(), self._comm.sent_bytes
        self._engine.average_replicas(mean_seed_at(self._step))
        sent_bytes, seconds = self._comm.sent_bytes - sent_before, time.monotonic() - started
        self._logger.log(self._step, average_bytes=sent_bytes, average_seconds=seconds)
        self._eval_loss = self._evaluation = None

    def _evaluate(self) -> Evaluation:
        self._evaluation = evaluation = evaluate(self._engine, self._setup.held_out)
        if self._eval_loss is None:  # otherwise the checkpoint's own sitting has logged it
            self._logger.log(self._step, eval_loss=evaluation.loss, perplexity=evaluation.perplexity)
        self._eval_loss = evaluation.loss if math.isfinite(evaluation.loss) else None
        return evaluation

    def _test(self) -> Evaluation | None:
        if not (rows := self._setup.corpus.held_out("test", self._setup.estimate.profile.structure.supports_packing)):
            return None
        test = evaluate(self._engine, rows)
        self._logger.log(self._step, test_loss=test.loss, test_perplexity=test.perplexity)
        return test

    def _save(self, rotate: bool = True) -> None:
        self._checkpoints.save(self._step, self._eval_loss, self._scaler)
        if rotate:
            self._checkpoints.rotate(max(1, self._saving.keep), self._step)

    def _remark_on(self, result: Result) -> None:
        if self._scaler.skipped_steps:
            note(f"In {self._scaler.skipped_steps} of the steps, gradients that were not finite were left out.")
        if self._step == 0:
            note("The held-out loss was below --stop-at-loss from the start, so nothing was trained.")
        if result.after and (changed_at := self._logger.recorded.get("data_changed_at")):
            note(
                f"The data changed after step {changed_at}, so the score before is that step's, and earlier steps may "
                "have trained on some of what is scored."
            )
        if (
            result.finished
            and result.before
            and result.after
            and result.after.loss > result.before.loss + _NOTABLE_LOSS
        ):
            note("The held-out loss is higher than before training. Try a lower --lr, or fewer --epochs.")

    def _ruined(self, loss: float) -> ShoestringError:
        message = (
            f"Stopped at step {self._step}: training has ruined the model. Its loss on the training data rose from "
            f"{self._first_loss:.2f} to {loss:.2f}, so no model was written. "
            f"Start a new run with a --lr well below {self._setup.config.learning.lr:g}."
        )
        best = self._folder.best_checkpoint() if self._comm.is_main else None
        before = self._logger.recorded["before"]
        if best and before and (best.eval_loss or 0.0) < Evaluation.from_json(before).loss:
            message += f" Step {best.step} was sound: for its weights, add --checkpoint best to chat, eval or export."
        return ShoestringError(message)

    def _diverged(self) -> ShoestringError:
        wider = "--compute bf16 or fp32, " if self._scaler.dynamic else ""
        return ShoestringError(
            f"Stopped at step {self._step}: the loss or its gradients are not finite, and {self._scaler.skipped_steps} "
            f"steps were skipped. Earlier checkpoints are untouched. Try {wider}a lower --lr, or check the weights."
        )
