"""The curves, as SVG."""

import io
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ds_train.report.runs import RunRecord


@dataclass(frozen=True)
class Chart:
    title: str
    train_stat: str | None = None
    validation_stat: str | None = None
    is_logarithmic: bool = False


_CHARTS = (
    Chart("Loss", "loss", "loss", is_logarithmic=True),
    Chart("Character error rate (%)", validation_stat="cer"),
    Chart("Word error rate (%)", validation_stat="wer"),
    Chart("Accuracy (teacher-forced)", "acc", "acc"),
    Chart("Learning rate", "lr"),
    Chart("Throughput (seconds of audio per second)", "audio_seconds_per_second"),
)
_MARKERS = "os^Dv"


def charts(runs: Sequence[RunRecord]) -> Iterator[tuple[str, str]]:
    """The title and the SVG of each chart that has something to show."""
    from matplotlib import rc_context, ticker
    from matplotlib.figure import Figure

    for chart in _CHARTS:
        lines = [
            line
            for line in _lines(chart, runs)
            if any(value for _, value in line[1]) or (line[1] and chart.validation_stat)
        ]
        if not lines:
            continue
        # Text stays text in the SVG, so the browser's fonts show any script.
        with rc_context({"svg.fonttype": "none", "text.parse_math": False}), warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)
            figure = Figure(figsize=(5.6, 3.3))
            figure.subplots_adjust(left=0.13, right=0.97, top=0.95, bottom=0.15)
            axes = figure.subplots()
            drawn = [axes.plot(*zip(*points, strict=True), **style)[0] for _, points, style in lines]
            values = [value for _, points, _ in lines for _, value in points]
            if chart.is_logarithmic and 0 < min(values) < max(values) / 20:
                axes.set_yscale("log")
                axes.yaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
                axes.yaxis.set_minor_formatter(ticker.NullFormatter())
            elif min(values) >= 0 and chart.train_stat != "acc":
                axes.set_ylim(0, 1.08 * max(values) or 1)
            axes.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=True))
            axes.set_xlabel("optimizer step")
            axes.grid(alpha=0.25)
            axes.spines[["top", "right"]].set_visible(False)
            axes.legend(drawn, [label for label, _, _ in lines], frameon=False, fontsize=8)
            svg = io.StringIO()
            figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
        yield chart.title, svg.getvalue()


def _lines(chart: Chart, runs: Sequence[RunRecord]) -> Iterator[tuple[str, list[tuple[int, float]], dict]]:
    """A colour for each run, and a marker for each set. A run on its own gets a colour for each set."""
    for number, run in enumerate(runs):
        prefix = f"{run.label}: " if len(runs) > 1 else ""
        if chart.train_stat:
            points = run.curve("train", chart.train_stat)
            style = {"color": f"C{number}", "linewidth": 1, "alpha": 0.5 if chart.validation_stat else 1}
            yield f"{prefix}training", points, style | {"marker": "." if len(points) == 1 else ""}
        for place, name in enumerate(run.validation_sets if chart.validation_stat else ()):
            style = {
                "color": f"C{number if prefix else place + 1}",
                "marker": _MARKERS[place % len(_MARKERS)],
                "markersize": 4,
            }
            yield (
                prefix + name,
                run.curve("val", chart.validation_stat or "", name),
                style | {"linestyle": "--" if place else "-"},
            )
