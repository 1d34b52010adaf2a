"""Passing a run's metrics and samples on to report.html, the profiler, TensorBoard and Weights & Biases.

None of these may end a run, so a failure in one costs a note. A tracker continues the same run after a resume.
"""

import io
import math
import os
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from textwrap import indent
from typing import Any, Self

import numpy as np
import yaml

from shoestring import atomic
from shoestring.config.settings import ReportConfig
from shoestring.errors import import_extra
from shoestring.report.page import History, render
from shoestring.report.profile import Profiler
from shoestring.report.samples import Prediction, freezing_map
from shoestring.run_dir import RunFolder
from shoestring.terminal import inert, note


def check(reporting: ReportConfig) -> None:
    """Refuses a tracker that is not installed, before the run starts."""
    for extra in ("tensorboard", "wandb"):
        if getattr(reporting, extra):
            import_extra(extra)


class Reporter:
    """A context manager that reads metrics.jsonl as it is entered, so that file must have been rewound by then."""

    def __init__(
        self,
        reporting: ReportConfig,
        folder: RunFolder,
        settings: dict[str, Any],
        summary_lines: list[str],
        plan_lines: list[str],
    ) -> None:
        self._reporting = reporting
        self._folder = folder
        self._settings = settings
        self._summary_lines = summary_lines
        self._plan_lines = plan_lines
        self._history = History()
        self._predictions: Sequence[Prediction] = ()
        self._trackers: dict[str, TensorBoard | WandB] = {}
        self._profiler = Profiler(folder.path / "trace.json") if reporting.profile else None
        self._failed: set[str] = set()

    def __enter__(self) -> Self:
        with self._ignoring_errors("The report"):
            for line in self._folder.metrics():
                self._history.add(line)
        if self._reporting.tensorboard:
            with self._ignoring_errors("TensorBoard"):
                self._trackers["TensorBoard"] = TensorBoard(self._folder.path, self._history.step)
        if self._reporting.wandb:
            with self._ignoring_errors("W&B"):
                self._trackers["W&B"] = WandB(self._folder.path, self._reporting.wandb, self._settings)
        if self._trackers:
            self._log_text("settings", yaml.safe_dump(self._settings, sort_keys=False, allow_unicode=True))
            self._log_text("data", "\n".join(self._summary_lines))
            self._log_text("plan", "\n".join(self._plan_lines))
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._profiler:
            with self._ignoring_errors("The profile"):
                self._profiler.close()
        for name, tracker in self._trackers.items():
            with self._ignoring_errors(name):
                tracker.close(failed=kind is not None)

    def log(self, line: Mapping[str, Any]) -> None:
        """Takes each line that is written to metrics.jsonl."""
        if self._profiler and "seconds" in line:
            with self._ignoring_errors("The profile"):
                self._profiler.end_step(line)
        figures = {key: value for key, value in line.items() if isinstance(value, int | float) and math.isfinite(value)}
        with self._ignoring_errors("The report"):
            self._history.add(figures | {key: value for key, value in line.items() if isinstance(value, list)})
        for name, tracker in self._trackers.items():
            with self._ignoring_errors(name):
                tracker.log(line["step"], {key: value for key, value in figures.items() if key != "step"})

    def write(self, predictions: Sequence[Prediction] | None = None) -> None:
        """Rewrites report.html. With no predictions, as after a failure, it keeps the last ones."""
        if predictions:
            self._predictions = predictions
            self._log_text("samples", "\n\n".join(map(_as_text, predictions)))
        pictures = self._pictures()
        with self._ignoring_errors("The report"):
            name = self._folder.path.resolve().name
            page = render(
                name, self._history, self._settings, self._summary_lines, self._plan_lines, self._predictions, pictures
            )
            atomic.write_text(self._folder.report_file, page)

    def _pictures(self) -> dict[str, bytes]:
        """Draws the heat maps, sends them to the trackers, and returns them as PNG files by title."""
        history = self._history
        pictures = {}
        with self._ignoring_errors("The heat maps"):
            maps = [freezing_map(history.draws, history.step)] if history.draws else []
            maps += [each for prediction in self._predictions for each in prediction.attention]
            pictures = {each.title: each.png() for each in maps}
        for name, tracker in self._trackers.items():
            with self._ignoring_errors(name):
                for title, png in pictures.items():
                    tracker.log_picture(history.step, title, png)
        return pictures

    def _log_text(self, title: str, text: str) -> None:
        for name, tracker in self._trackers.items():
            with self._ignoring_errors(name):
                tracker.log_text(self._history.step, title, inert(text))

    @contextmanager
    def _ignoring_errors(self, what: str) -> Iterator[None]:
        """Turns any error into a note, which is printed only the first time that `what` fails."""
        try:
            yield
        except Exception as error:
            if what not in self._failed:
                note(f"{what} failed, and the run goes on: {error}")
            self._failed.add(what)


class TensorBoard:
    """Logs to event files in the run folder."""

    def __init__(self, run: Path, steps_done: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # Readers then drop what a killed run logged after its last checkpoint.
        first_new_step = steps_done + 1 if steps_done else 0
        self._writer = SummaryWriter(str(run / "tensorboard"), purge_step=first_new_step, flush_secs=10)

    def log(self, step: int, figures: Mapping[str, float]) -> None:
        for name, value in figures.items():
            self._writer.add_scalar(name, value, step)

    def log_text(self, step: int, name: str, text: str) -> None:
        self._writer.add_text(name, indent(text, "    "), step)  # It is read as Markdown, so make it a code block.
        self._writer.flush()

    def log_picture(self, step: int, name: str, png: bytes) -> None:
        self._writer.add_image(name, _pixels(png), step, dataformats="HWC")

    def close(self, failed: bool) -> None:
        self._writer.close()


class WandB:
    """Logs to a Weights & Biases run, whose id is kept in the run folder."""

    def __init__(self, run: Path, project: str, settings: dict[str, Any]) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        id_file = run / "wandb" / "run-id"
        if not id_file.exists():
            id_file.parent.mkdir(exist_ok=True)
            atomic.write_text(id_file, secrets.token_hex(6))
        self._table = wandb.Table
        self._image = wandb.Image
        self._run = wandb.init(
            project=project,
            name=run.resolve().name,
            id=id_file.read_text(),
            resume="allow",
            dir=run,
            config=settings,
            allow_val_change=True,
            settings=wandb.Settings(console="off", disable_git=True, save_code=False, quiet=True),
        )
        # W&B's own step cannot go back, as a resume from an earlier checkpoint does.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, figures: Mapping[str, float]) -> None:
        self._run.log({"step": step, **figures})

    def log_text(self, step: int, name: str, text: str) -> None:
        self._run.log({"step": step, name: self._table(columns=[name], data=[[part] for part in text.split("\n\n")])})

    def log_picture(self, step: int, name: str, png: bytes) -> None:
        self._run.log({"step": step, name: self._image(_pixels(png))})

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


def _pixels(png: bytes) -> np.ndarray:
    """Decodes a PNG file to bytes of shape [height, width, 3]."""
    from matplotlib.image import imread

    return (255 * imread(io.BytesIO(png))[..., :3]).round().astype(np.uint8)


def _as_text(prediction: Prediction) -> str:
    """Returns the prediction on one line, with each wrong stretch as [reference → guess]."""
    text = f"{prediction.source}: "
    for is_wrong, group in groupby(prediction.pieces, lambda piece: piece.verdict == "wrong"):
        pieces = list(group)
        reference = "".join(piece.text for piece in pieces)
        guess = "".join(piece.guess for piece in pieces)
        text += f"[{reference} → {guess}]" if is_wrong else reference
    return text.replace("\n", "\\n")
