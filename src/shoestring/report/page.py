"""Rendering report.html: one file, with no script, that opens offline.

This works out the headline figures and the places of the charts' points. page.html.jinja draws them as SVG.
"""

import base64
import math
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import jinja2
import numpy as np

from shoestring.report.samples import Prediction
from shoestring.terminal import duration, inert, size

_MOST_POINTS = 300  # A longer curve is averaged down to this many points.
_MOST_DOTS = 30  # A curve of at most this many points shows each as a dot.
# Each chart's title maps to its curves: the name of the figure in metrics.jsonl, a label, and the unit to divide by.
_CHARTS = {
    "Loss": [("loss", "training", 1), ("eval_loss", "held out", 1)],
    "Held-out perplexity": [("perplexity", "held out", 1)],
    "The guide's error on its next chunk": [("l2_distance", "error", 1)],
    "Learning rate": [("lr", "rate", 1)],
    "Gradient norm, before clipping": [("grad_norm", "norm", 1)],
    "Tokens a second": [("speed", "speed", 1)],
    "Peak memory, GiB": [("host_bytes", "RAM", 2**30), ("gpu_bytes", "GPU", 2**30)],
}


class History:
    """The finite figures of metrics.jsonl, kept in columns so that a long run is not parsed again for each report."""

    def __init__(self) -> None:
        self.step = 0
        # From each of these steps on, each parameter group had that share of its weights frozen.
        self.draws: dict[int, list[float]] = {}
        self._columns: defaultdict[str, array[float]] = defaultdict(lambda: array("d"))

    def add(self, line: Mapping[str, Any]) -> None:
        if "frozen_shares" in line:  # Such a line is written before the step that it names.
            self.draws[line["step"]] = line["frozen_shares"]
        else:
            self.step = line["step"]
        speed = {"speed": line["tokens"] / line["seconds"]} if line.get("seconds") else {}
        for name, value in {**line, **speed}.items():
            if isinstance(value, int | float) and name != "step":
                self._columns[name].extend((line["step"], value))

    def points(self, name: str) -> np.ndarray:
        """Returns an array of shape [points, 2], whose rows are a step and the figure's value."""
        return np.array(self._columns[name]).reshape(-1, 2)

    def values(self, name: str) -> np.ndarray:
        return self.points(name)[:, 1]


@dataclass(frozen=True)
class _Curve:
    """One curve of a chart. Its places are percentages of the plot, from the top left."""

    label: str
    line: list[tuple[float, float]]
    band: list[tuple[float, float]]  # Where points are means, this outlines the least and greatest values.
    dots: list[tuple[float, float, str]]


@dataclass(frozen=True)
class _Chart:
    title: str
    curves: list[_Curve]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def render(
    name: str,
    history: History,
    settings: Mapping[str, Any],
    summary_lines: list[str],
    plan_lines: list[str],
    predictions: Sequence[Prediction],
    pictures: Mapping[str, bytes],
) -> str:
    """Returns the page's HTML. `pictures` holds PNG files by title."""
    charts = [_chart(title, history) for title in _CHARTS]
    return _template().render(
        name=name,
        headlines=list(_headlines(history, settings.get("steps"))),
        charts=[chart for chart in charts if chart],
        settings={key: value for key, value in settings.items() if value not in (None, [])},
        summary="\n".join(summary_lines),
        plan="\n".join(plan_lines),
        predictions=predictions,
        pictures={title: base64.b64encode(png).decode() for title, png in pictures.items()},
    )


def figure(value: float) -> str:
    """Formats a number with about three significant digits, and with an exponent only if it is extreme."""
    if 100 <= value < 1e9:
        return f"{value:,.0f}"
    if 0.1 <= value < 100:
        return f"{value:.2f}"
    return f"{value:.3g}"


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("shoestring.report", ""),
        autoescape=True,
        finalize=lambda value: inert(str(value)),
        trim_blocks=True,
    )
    return environment.get_template("page.html.jinja")


def _headlines(history: History, steps: int | None) -> Iterator[tuple[str, str]]:
    """Yields the label and the text of each figure at the top of the page."""
    if history.values("perplexity").size:
        yield from _perplexity_headlines(history)
    test_perplexities = history.values("test_perplexity")
    if test_perplexities.size:
        yield "test perplexity", figure(test_perplexities[-1])

    if steps and steps != history.step:
        yield "steps", f"{history.step:,} of {steps:,}"
    else:
        yield "steps", f"{history.step:,}"
    skipped_steps = np.count_nonzero(history.values("skipped_units"))
    if skipped_steps:
        yield "steps with skipped updates", f"{skipped_steps:,}"
    frozen = history.values("frozen_parameters")
    if frozen.size:
        frozen_shares = frozen / (frozen + history.values("active_parameters"))
        yield "frozen, on average", f"{frozen_shares.mean():.0%}"

    step_seconds = history.values("seconds")
    if not step_seconds.size:
        return
    total_seconds = step_seconds.sum()
    yield "training time", duration(total_seconds)
    yield "tokens a second", f"{history.values('tokens').sum() / total_seconds:,.0f}"
    flops_per_second = history.values("flops") @ step_seconds / total_seconds
    if flops_per_second >= 1e12:
        yield "TFLOP/s", figure(flops_per_second / 1e12)
    else:
        yield "GFLOP/s", figure(flops_per_second / 1e9)
    for label, name in (("peak GPU memory", "gpu_bytes"), ("peak RAM", "host_bytes")):
        peak_bytes = history.values(name).max(initial=0)
        if peak_bytes:
            yield label, size(peak_bytes)


def _perplexity_headlines(history: History) -> Iterator[tuple[str, str]]:
    """Yields the perplexity before and after. The latter is of the weights in model/, which need not be the last."""
    by_step = dict(history.points("perplexity").tolist())
    first_step = min(by_step)
    last_step = max(by_step)
    model_step = dict(history.points("model_step").tolist()).get(history.step, last_step)
    shown_step = model_step if model_step in by_step else last_step
    before_and_after = [figure(by_step[step]) for step in sorted({first_step, shown_step})]
    if shown_step == last_step:
        yield "held-out perplexity", " → ".join(before_and_after)
    else:
        yield f"held-out perplexity; model/ holds step {shown_step:,.0f}", " → ".join(before_and_after)
        yield f"last, at step {last_step:,.0f}", figure(by_step[last_step])
    best_step = min(by_step, key=lambda step: by_step[step])
    if figure(by_step[best_step]) != figure(by_step[shown_step]):
        yield f"lowest, at step {best_step:,.0f}", figure(by_step[best_step])


def _chart(title: str, history: History) -> _Chart | None:
    """Lays out one chart, or returns None if the run has logged nothing but zeros for it."""
    series = {label: history.points(name) / (1, unit) for name, label, unit in _CHARTS[title]}
    series = {label: points for label, points in series.items() if points[:, 1].any()}
    if not series:
        return None
    values = np.concatenate([points[:, 1] for points in series.values()])
    # A figure that spans orders of magnitude would otherwise be one spike and a flat line.
    is_log = values.min() > 0 and values.max() > 30 * np.median(values)
    if is_log:
        y_ticks = _ticks(np.log10(values.min()), np.log10(values.max()), least_gap=1)
    else:
        y_ticks = _ticks(values.min() if title in ("Loss", "Held-out perplexity") else 0, values.max())
    last_step = max(history.step, 1)

    def place(steps: np.ndarray, heights: np.ndarray) -> list[tuple[float, float]]:
        if is_log:
            heights = np.log10(heights)
        from_left = 100 * steps / last_step
        from_top = 100 * ((y_ticks[-1] - heights) / (y_ticks[-1] - y_ticks[0]))
        return list(zip(from_left.round(2).tolist(), from_top.round(2).tolist(), strict=True))

    curves = [_curve(label, points, place) for label, points in series.items()]
    x_steps = [step for step in _ticks(0, last_step, least_gap=1) if step <= last_step]
    x_labels = [(100 * step / last_step, f"{step:,.0f}") for step in x_steps]
    y_places = np.linspace(100, 0, len(y_ticks)).tolist()
    y_labels = [(at, _tick_label(tick, is_log)) for at, tick in zip(y_places, y_ticks, strict=True)]
    return _Chart(title, curves, x_labels, y_labels)


def _curve(label: str, points: np.ndarray, place: Callable[..., list[tuple[float, float]]]) -> _Curve:
    """Lays out `points`, of shape [points, 2]. `place` turns steps and values into places in the plot."""
    bucket_starts = np.unique(np.linspace(0, len(points), _MOST_POINTS, endpoint=False).astype(int))
    bucket_sizes = np.diff([*bucket_starts, len(points)])
    steps, means = (np.add.reduceat(points, bucket_starts) / bucket_sizes[:, None]).T
    line = place(steps, means)

    band = []
    if len(bucket_starts) < len(points):
        least = place(steps, np.minimum.reduceat(points[:, 1], bucket_starts))
        greatest = place(steps, np.maximum.reduceat(points[:, 1], bucket_starts))
        band = least + greatest[::-1]

    dots = []
    if len(points) <= _MOST_DOTS:
        for (x, y), (step, value) in zip(line, points, strict=True):
            dots.append((x, y, f"step {step:,.0f}: {figure(value)}"))
    return _Curve(label, line, band, dots)


def _ticks(low: float, high: float, least_gap: float = 0) -> list[float]:
    """Returns about five evenly spaced round numbers that enclose the range."""
    rough_gap = max((high - low) / 5, abs(high) / 1000, least_gap) or 1
    power_of_ten = 10.0 ** math.floor(math.log10(rough_gap))
    round_gaps = [digit * power_of_ten for digit in (1, 2, 5, 10)]
    gap = min(each for each in round_gaps if each >= rough_gap)
    first = math.floor(low / gap)
    last = max(first + 1, math.ceil(high / gap - 1e-9))
    return [index * gap for index in range(first, last + 1)]


def _tick_label(tick: float, is_log: bool) -> str:
    """On a logarithmic axis, `tick` is the exponent of ten."""
    if is_log and abs(tick) > 4:
        return f"1e{tick:.0f}"
    value = 10**tick if is_log else tick
    if 0 < value < 0.01 or value >= 1e6:
        digits, exponent = f"{value:.3e}".split("e")
        return f"{float(digits):g}e{int(exponent)}"
    return f"{value:,g}"
