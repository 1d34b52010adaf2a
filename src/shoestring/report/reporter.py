"""Everything that a run tells besides its progress: report.html, the trackers and the profile."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import Any, Self

import yaml

from shoestring import atomic
from shoestring.config.outputs import ReportConfig
from shoestring.errors import import_extra
from shoestring.report.heat_maps import freezing_map
from shoestring.report.page import History, render
from shoestring.report.predictions import Prediction
from shoestring.report.profile import Profiler
from shoestring.report.trackers import TensorBoard, WandB
from shoestring.run_folder import RunFolder
from shoestring.terminal import inert, note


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
