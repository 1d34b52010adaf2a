"""report.html: one file, with no script, that opens offline."""

import base64
import math
from array import array
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import jinja2
import numpy as np

from shoestring.report.samples import Prediction
from shoestring.terminal import duration, inert, size

_MOST_POINTS = 300
_MOST_DOTS = 30
_CHARTS = {  # title: the figure, label and unit of each curve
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
        self.draws: dict[int, list[float]] = {}  # each unit's frozen share, from that step on
        self._columns: defaultdict[str, array[float]] = defaultdict(lambda: array("d"))

    def add(self, line: Mapping[str, Any]) -> None:
        if "frozen_shares" in line:  # written before the step that it names
            self.draws[line["step"]] = line["frozen_shares"]
        else:
            self.step = line["step"]
        speed = {"speed": line["tokens"] / line["seconds"]} if line.get("seconds") else {}
        for name, value in {**line, **speed}.items():
            if isinstance(value, int | float) and name != "step":
                self._columns[name].extend((line["step"], value))

    def points(self, name: str) -> np.ndarray:
        """Rows of a step and a value."""
        return np.array(self._columns[name]).reshape(-1, 2)

    def values(self, name: str) -> np.ndarray:
        return self.points(name)[:, 1]


@dataclass(frozen=True)
class _Curve:
    """Places are percentages of the plot, from its top left."""

    label: str
    line: list[tuple[float, float]]
    band: list[tuple[float, float]]  # the outline of the least and greatest values, where a point is a mean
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
    return _template().render(
        name=name,
        headlines=list(_headlines(history, settings.get("steps"))),
        charts=[chart for title in _CHARTS if (chart := _chart(title, history))],
        settings={key: value for key, value in settings.items() if value not in (None, [])},
        summary="\n".join(summary_lines),
        plan="\n".join(plan_lines),
        predictions=predictions,
        pictures={title: base64.b64encode(png).decode() for title, png in pictures.items()},
    )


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
    if len(history.values("perplexity")):
        yield from _perplexity_headlines(history)
    if len(test := history.values("test_perplexity")):
        yield "test perplexity", figure(test[-1])
    yield "steps", f"{history.step:,}" + (f" of {steps:,}" if steps and steps != history.step else "")
    if skipped := np.count_nonzero(history.values("skipped_units")):
        yield "steps with skipped updates", f"{skipped:,}"
    if len(frozen := history.values("frozen_parameters")):
        yield "frozen, on average", f"{(frozen / (frozen + history.values('active_parameters'))).mean():.0%}"
    if len(seconds := history.values("seconds")):
        flops = history.values("flops") @ seconds / seconds.sum()
        yield "training time", duration(seconds.sum())
        yield "tokens a second", f"{history.values('tokens').sum() / seconds.sum():,.0f}"
        yield ("TFLOP/s", figure(flops / 1e12)) if flops >= 1e12 else ("GFLOP/s", figure(flops / 1e9))
        for tier, name in (("GPU memory", "gpu_bytes"), ("RAM", "host_bytes")):
            if peak_bytes := history.values(name).max(initial=0):
                yield f"peak {tier}", size(peak_bytes)


def _perplexity_headlines(history: History) -> Iterator[tuple[str, str]]:
    """The first is before and after. "After" is for the weights in model/, which need not be the last."""
    by_step = dict(history.points("perplexity").tolist())
    first_step, last_step = min(by_step), max(by_step)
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
        down = (y_ticks[-1] - (np.log10(heights) if is_log else heights)) / (y_ticks[-1] - y_ticks[0])
        return list(zip((100 * steps / last_step).round(2).tolist(), (100 * down).round(2).tolist(), strict=True))

    curves = []
    for label, points in series.items():
        starts = np.unique(np.linspace(0, len(points), _MOST_POINTS, endpoint=False).astype(int))
        steps, means = (np.add.reduceat(points, starts) / np.diff([*starts, len(points)])[:, None]).T
        low, high = (place(steps, extreme.reduceat(points[:, 1], starts)) for extreme in (np.minimum, np.maximum))
        line = place(steps, means)
        dots = [
            (*at, f"step {step:,.0f}: {figure(value)}")
            for at, (step, value) in zip(line, points if len(points) <= _MOST_DOTS else (), strict=False)
        ]
        curves.append(_Curve(label, line, low + high[::-1] if len(starts) < len(points) else [], dots))
    x_ticks = [(100 * step / last_step, f"{step:,.0f}") for step in _ticks(0, last_step, 1) if step <= last_step]
    labels = [f"1e{tick:.0f}" if is_log and abs(tick) > 4 else _tick(10**tick if is_log else tick) for tick in y_ticks]
    return _Chart(title, curves, x_ticks, list(zip(np.linspace(100, 0, len(labels)).tolist(), labels, strict=True)))


def _ticks(low: float, high: float, least_gap: float = 0) -> list[float]:
    """Round numbers that enclose the range."""
    rough = max((high - low) / 5, abs(high) / 1000, least_gap) or 1
    gap = next(gap for digit in (1, 2, 5, 10) if (gap := digit * 10.0 ** math.floor(math.log10(rough))) >= rough)
    first = math.floor(low / gap)
    return [index * gap for index in range(first, max(first + 1, math.ceil(high / gap - 1e-9)) + 1)]


def _tick(value: float) -> str:
    if 0 < value < 0.01 or value >= 1e6:
        digits, exponent = f"{value:.3e}".split("e")
        return f"{float(digits):g}e{int(exponent)}"
    return f"{value:,g}"


def figure(value: float) -> str:
    return f"{value:,.0f}" if 100 <= value < 1e9 else f"{value:.2f}" if 0.1 <= value < 100 else f"{value:.3g}"
