"""Everything that a run tells besides its progress: report.html, the trackers and the profile.

TensorBoard and Weights & Biases. Each continues the same run after a resume.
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


class TensorBoard:
    def __init__(self, run: Path, steps_done: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # Readers then drop what a killed run logged after its last checkpoint.
        self._writer = SummaryWriter(str(run / "tensorboard"), purge_step=steps_done + bool(steps_done), flush_secs=10)

    def log(self, step: int, figures: Mapping[str, float]) -> None:
        for name, value in figures.items():
            self._writer.add_scalar(name, value, step)

    def log_text(self, step: int, name: str, text: str) -> None:
        self._writer.add_text(name, indent(text, "    "), step)  # it is read as Markdown, so make it a code block
        self._writer.flush()

    def log_picture(self, step: int, name: str, png: bytes) -> None:
        self._writer.add_image(name, _pixels(png), step, dataformats="HWC")

    def close(self, failed: bool) -> None:
        self._writer.close()


class WandB:
    def __init__(self, run: Path, project: str, settings: dict[str, Any]) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        id_file = run / "wandb" / "run-id"
        if not id_file.exists():
            id_file.parent.mkdir(exist_ok=True)
            atomic.write_text(id_file, secrets.token_hex(6))
        self._table, self._image = wandb.Table, wandb.Image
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
    from matplotlib.image import imread

    return (255 * imread(io.BytesIO(png))[..., :3]).round().astype(np.uint8)


def check(reporting: ReportConfig) -> None:
    for extra in ("tensorboard", "wandb"):
        if getattr(reporting, extra):
            import_extra(extra)


class Reporter:
    """Enter it once the folder's metrics are rewound. Whatever fails in here costs a note, never the run."""

    def __init__(
        self,
        reporting: ReportConfig,
        folder: RunFolder,
        settings: dict[str, Any],
        summary_lines: list[str],
        plan_lines: list[str],
    ) -> None:
        self._reporting, self._folder, self._settings = reporting, folder, settings
        self._summary_lines, self._plan_lines = summary_lines, plan_lines
        self._history = History()
        self._predictions: Sequence[Prediction] = ()
        self._trackers: dict[str, TensorBoard | WandB] = {}
        self._profiler = Profiler(folder.path / "trace.json") if reporting.profile else None
        self._failed: set[str] = set()

    def __enter__(self) -> Self:
        with self._forgiven("The report"):
            for line in self._folder.metrics():
                self._history.add(line)
        if self._reporting.tensorboard:
            with self._forgiven("TensorBoard"):
                self._trackers["TensorBoard"] = TensorBoard(self._folder.path, self._history.step)
        if self._reporting.wandb:
            with self._forgiven("W&B"):
                self._trackers["W&B"] = WandB(self._folder.path, self._reporting.wandb, self._settings)
        if self._trackers:
            self._log_text("settings", yaml.safe_dump(self._settings, sort_keys=False, allow_unicode=True))
            self._log_text("data", "\n".join(self._summary_lines))
            self._log_text("plan", "\n".join(self._plan_lines))
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._profiler:
            with self._forgiven("The profile"):
                self._profiler.close()
        for name, tracker in self._trackers.items():
            with self._forgiven(name):
                tracker.close(failed=kind is not None)

    def log(self, line: Mapping[str, Any]) -> None:
        """Takes each line that is written to metrics.jsonl."""
        if self._profiler and "seconds" in line:
            with self._forgiven("The profile"):
                self._profiler.end_step(line)
        figures = {key: value for key, value in line.items() if isinstance(value, int | float) and math.isfinite(value)}
        with self._forgiven("The report"):
            self._history.add(figures | {key: value for key, value in line.items() if isinstance(value, list)})
        for name, tracker in self._trackers.items():
            with self._forgiven(name):
                tracker.log(line["step"], {key: value for key, value in figures.items() if key != "step"})

    def write(self, predictions: Sequence[Prediction] | None = None) -> None:
        """Rewrites report.html. With no predictions, as after a failure, it keeps the last ones."""
        if predictions:
            self._predictions = predictions
            self._log_text("samples", "\n\n".join(map(_as_text, predictions)))
        pictures = self._pictures()
        with self._forgiven("The report"):
            name, lines = self._folder.path.resolve().name, (self._summary_lines, self._plan_lines)
            page = render(name, self._history, self._settings, *lines, self._predictions, pictures)
            atomic.write_text(self._folder.report_file, page)

    def _pictures(self) -> dict[str, bytes]:
        """The heat maps by title, which the trackers get too."""
        history, pictures = self._history, {}
        with self._forgiven("The heat maps"):
            maps = [freezing_map(history.draws, history.step)] if history.draws else []
            maps += [each for prediction in self._predictions for each in prediction.attention]
            pictures = {each.title: each.png() for each in maps}
        for name, tracker in self._trackers.items():
            with self._forgiven(name):
                for title, png in pictures.items():
                    tracker.log_picture(history.step, title, png)
        return pictures

    def _log_text(self, title: str, text: str) -> None:
        for name, tracker in self._trackers.items():
            with self._forgiven(name):
                tracker.log_text(self._history.step, title, inert(text))

    @contextmanager
    def _forgiven(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if what not in self._failed:
                note(f"{what} failed, and the run goes on: {error}")
            self._failed.add(what)


def _as_text(prediction: Prediction) -> str:
    """One line, with each wrong stretch as [reference → guess]."""
    text = f"{prediction.source}: "
    for is_wrong, group in groupby(prediction.pieces, lambda piece: piece.verdict == "wrong"):
        reference, guess = map("".join, zip(*((piece.text, piece.guess) for piece in group), strict=True))
        text += f"[{reference} → {guess}]" if is_wrong else reference
    return text.replace("\n", "\\n")
