"""Draws the report's curves as SVG."""

import io
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from ds_train.metrics.stats import (
    ACCURACY,
    CER,
    INSERTED_WORDS,
    LONG_WER,
    LOSS,
    NO_SPEECH,
    STANDARD_METRICS,
    WER,
    metric,
)
from ds_train.monitoring.report.runs import RunRecord

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True)
class Chart:
    """One chart of the report: which stats of metrics.jsonl it draws against the step."""

    title: str
    train_stat: str | None = None
    validation_stat: str | None = None
    is_logarithmic: bool = False  # only if the values span a wide range


@dataclass(frozen=True)
class _Line:
    label: str
    points: tuple[tuple[int, float], ...]  # step and value
    style: dict[str, Any] = field(hash=False)  # arguments of matplotlib's `plot`

    @property
    def steps(self) -> list[int]:
        """The step of each point on the curve."""
        return [step for step, _ in self.points]

    @property
    def values(self) -> list[float]:
        """The value of each point on the curve."""
        return [value for _, value in self.points]


_CHARTS = (
    Chart(LOSS.title, LOSS.name, LOSS.name, is_logarithmic=True),
    *(Chart(f"{rate.title} ({rate.unit})", validation_stat=rate.name) for rate in (WER, CER)),
    Chart(metric(INSERTED_WORDS).title, validation_stat=INSERTED_WORDS),
    Chart(f"{LONG_WER.title} ({LONG_WER.unit})", validation_stat=LONG_WER.name),
    Chart(NO_SPEECH.title, validation_stat=NO_SPEECH.name),
    Chart(ACCURACY.title, ACCURACY.name, ACCURACY.name),
    Chart("Learning rate", "lr"),
    Chart("Throughput (seconds of audio per second)", "audio_seconds_per_second"),
)
_MARKERS = "os^Dv"  # circle, square, triangle, diamond, triangle pointing down
_LOG_SCALE_RATIO = 20  # of the largest value to the smallest
_HEADROOM = 1.08  # keeps the highest point off the top edge


def charts(runs: Sequence[RunRecord]) -> Iterator[tuple[str, str]]:
    """Yield the title and the SVG of each chart that has data."""
    own_stats = sorted({run.ledger.ranked_by for run in runs} - STANDARD_METRICS.keys())
    for chart in [*_CHARTS, *(Chart(metric(stat).title, stat, stat) for stat in own_stats)]:
        lines = [line for line in _lines(chart, runs) if _is_worth_drawing(line, chart)]
        if lines:
            yield chart.title, _draw(chart, tuple(lines))


def _is_worth_drawing(line: _Line, chart: Chart) -> bool:
    """Return whether a line has data to show.

    An error rate of zero is a result, but a throughput of zero only means that the data is not audio.
    """
    if chart.validation_stat:
        return bool(line.points)
    return any(line.values)


@lru_cache(maxsize=len(_CHARTS) + 1)  # the page is written again after a save, with the same curves
def _draw(chart: Chart, lines: tuple[_Line, ...]) -> str:
    """Plot the lines with matplotlib, and return the chart as SVG text."""
    # matplotlib is slow to import, and every run imports this module when it starts.
    from matplotlib import rc_context, ticker
    from matplotlib.figure import Figure

    # Text stays text in the SVG, so the browser's fonts show any script.
    with rc_context({"svg.fonttype": "none", "text.parse_math": False}), warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # about glyphs that matplotlib's own font lacks
        figure = Figure(figsize=(5.6, 3.3))
        figure.subplots_adjust(left=0.13, right=0.97, top=0.95, bottom=0.15)
        axes = figure.subplots()

        handles = []
        values = []
        for line in lines:
            handles += axes.plot(line.steps, line.values, **line.style)
            values += line.values

        _scale_y_axis(axes, chart, min(values), max(values))
        axes.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=True))
        axes.set_xlabel("optimizer step")
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(handles, [line.label for line in lines], frameon=False, fontsize=8)

        svg = io.StringIO()
        figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return svg.getvalue()


def _scale_y_axis(axes: "Axes", chart: Chart, lowest: float, highest: float) -> None:
    """Set the y axis: logarithmic for a wide range of losses, and otherwise starting from zero.

    Accuracy keeps matplotlib's own limits, because its changes are small.
    """
    from matplotlib import ticker

    if chart.is_logarithmic and 0 < lowest < highest / _LOG_SCALE_RATIO:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
        axes.yaxis.set_minor_formatter(ticker.NullFormatter())
    elif lowest >= 0 and chart.train_stat != ACCURACY.name:
        top = _HEADROOM * highest
        axes.set_ylim(0, top or 1)  # an axis needs a height even if every value is zero


def _lines(chart: Chart, runs: Sequence[RunRecord]) -> Iterator[_Line]:
    """Yield a chart's training and validation lines for every run.

    Each run has a colour, and each validation set a marker. If there is only one run, each set has a colour too.
    """
    compares_runs = len(runs) > 1
    for run_index, run in enumerate(runs):
        prefix = ""
        if compares_runs:
            prefix = f"{run.label}: "

        if chart.train_stat:
            points = run.curve("train", chart.train_stat)
            yield _Line(f"{prefix}training", tuple(points), _training_style(chart, run_index, len(points)))

        if chart.validation_stat:
            for set_index, set_name in enumerate(run.validation_sets):
                points = run.curve("val", chart.validation_stat, set_name)
                yield _Line(prefix + set_name, tuple(points), _validation_style(run_index, set_index, compares_runs))


def _training_style(chart: Chart, run_index: int, point_count: int) -> dict[str, Any]:
    """Return the arguments of matplotlib's `plot` for a training curve."""
    style = {"color": f"C{run_index}", "linewidth": 1, "alpha": 1, "marker": ""}
    if chart.validation_stat:
        style["alpha"] = 0.5  # lets the validation curves stand out
    if point_count == 1:
        style["marker"] = "."  # one point makes no line
    return style


def _validation_style(run_index: int, set_index: int, compares_runs: bool) -> dict[str, Any]:
    """Return the arguments of matplotlib's `plot` for a validation curve."""
    style = {"color": f"C{run_index}", "marker": _MARKERS[set_index % len(_MARKERS)], "markersize": 4, "linestyle": "-"}
    if not compares_runs:
        style["color"] = f"C{set_index + 1}"  # C0 is the training curve's
    if set_index > 0:
        style["linestyle"] = "--"  # only the first set, which ranks the checkpoints, is solid
    return style
