"""Dot and scatter charts, drawn as SVG by Matplotlib."""

import contextlib
import io
import math
import textwrap
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib
from matplotlib.artist import Artist
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from gpiqa_ort.report.language_labels import create_language_labels
from gpiqa_ort.report.tables import escape_unprintable

# Okabe and Ito's palette, which stays distinct under colour blindness.
_COLORS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#000000")
_MARKERS = "osD^vPX"
_RC_PARAMS: Any = {
    "svg.fonttype": "none",  # the browser's fonts cover more scripts
    "svg.hashsalt": "gpiqa",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e4e4e4",
    "legend.frameon": False,
}
_REFERENCE_LINE: Any = {"color": "#777", "linestyle": "--", "linewidth": 0.9}
_MAX_LABEL_LENGTH = 44
_MAX_AXIS_LINE_LENGTH = 52
_LEGEND_WIDTH = 110  # in characters
_MAX_CATEGORY_COUNT = 300


@dataclass(frozen=True)
class Estimate:
    value: float
    interval: Sequence[float] | None = None

    @property
    def bounds(self) -> Sequence[float]:
        return self.interval or (self.value, self.value)


@dataclass(frozen=True)
class Chart:
    title: str
    svg: str


DotSeries = Mapping[str, Mapping[str, Estimate]]  # by series name, then by category


@contextlib.contextmanager
def _apply_style() -> Iterator[None]:
    # Matplotlib warns about each glyph that its bundled font lacks.
    with matplotlib.rc_context(_RC_PARAMS), warnings.catch_warnings(action="ignore"):
        yield


def _get_color_and_marker(series_index: int) -> tuple[str, str]:
    return _COLORS[series_index % len(_COLORS)], _MARKERS[series_index % len(_MARKERS)]


def _format_label(text: str) -> str:
    text = escape_unprintable(text)
    return text if len(text) <= _MAX_LABEL_LENGTH else "…" + text[1 - _MAX_LABEL_LENGTH :]


def _add_legend(figure: Figure, handles: Mapping[str, Artist]) -> None:
    labels = list(map(_format_label, handles))
    column_count = max(1, _LEGEND_WIDTH // (max(map(len, labels)) + 8))
    figure.legend(list(handles.values()), labels, loc="outside upper right", ncols=column_count)


def _render_svg(figure: Figure) -> str:
    buffer = io.StringIO()
    figure.savefig(
        buffer, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
    )
    return buffer.getvalue()


def fits_dot_chart(series: DotSeries) -> bool:
    """Return whether `series` has any category, and few enough to be legible."""
    return 0 < max(map(len, series.values())) <= _MAX_CATEGORY_COUNT


def label_languages(series: DotSeries) -> DotSeries:
    """Replace each language code in `series` with a name that is unique among them."""
    labels = create_language_labels(code for estimates in series.values() for code in estimates)
    return {
        series_name: {labels[code]: estimate for code, estimate in estimates.items()}
        for series_name, estimates in series.items()
    }


def draw_dot_chart(
    title: str, x_label: str, series: DotSeries, reference_x: float, min_x: float | None = None
) -> Chart:
    """Draw one row per category, one dot and interval per series, and a line at `reference_x`."""
    categories = dict.fromkeys(category for estimates in series.values() for category in estimates)
    row_indices = {category: index for index, category in enumerate(categories)}
    with _apply_style():
        height = 0.9 + 0.2 * len(series) + len(categories) * (0.14 + 0.07 * len(series))
        figure = Figure((8, height), layout="constrained")
        axes = figure.add_subplot()
        handles = {}
        for series_index, (name, estimates) in enumerate(series.items()):
            if not estimates:
                continue
            color, marker = _get_color_and_marker(series_index)
            y_offset = 0.7 * ((series_index + 0.5) / len(series) - 0.5)
            y_values = [row_indices[category] + y_offset for category in estimates]
            x_values = [estimate.value for estimate in estimates.values()]
            lower_bounds = [estimate.bounds[0] for estimate in estimates.values()]
            upper_bounds = [estimate.bounds[1] for estimate in estimates.values()]
            axes.hlines(y_values, lower_bounds, upper_bounds, color, linewidth=1.2)
            [handles[name]] = axes.plot(x_values, y_values, marker, color=color, markersize=4.5)
        axes.axvline(reference_x, **_REFERENCE_LINE)
        axes.set_xlim(left=min_x)
        axes.set_yticks(range(len(categories)), list(map(_format_label, categories)))
        axes.set(xlabel=x_label, ylim=(len(categories) - 0.5, -0.5))
        axes.tick_params(labeltop=len(categories) > 30)
        axes.grid()
        _add_legend(figure, handles)
        return Chart(title, _render_svg(figure))


def draw_scatter_chart(
    title: str,
    panels: Mapping[tuple[str, str], Mapping[str, tuple[float, Estimate]]],
    limits: Mapping[str, float],
) -> Chart:
    """Draw one subplot per (x label, y label) key of `panels`, with one (x, y) point per series.

    A subplot whose y label is in `limits` has a horizontal line at that value.
    """
    series_names = list(dict.fromkeys(name for points in panels.values() for name in points))
    column_count = min(len(panels), 2)
    row_count = math.ceil(len(panels) / column_count)
    with _apply_style():
        figure = Figure((8, 2.8 * row_count + 0.1 * len(series_names)), layout="constrained")
        handles = {}
        for index, ((x_label, y_label), points) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(row_count, column_count, index, ylabel=y_label)
            lines = textwrap.wrap(escape_unprintable(x_label), _MAX_AXIS_LINE_LENGTH, max_lines=3)
            axes.set_xlabel("\n".join(lines))
            for name, (x, estimate) in points.items():
                color, marker = _get_color_and_marker(series_names.index(name))
                lower, upper = estimate.bounds
                axes.vlines(x, lower, upper, color, linewidth=1.2)
                [handles[name]] = axes.plot(x, estimate.value, marker, color=color)
            if y_label in limits:
                line = axes.axhline(limits[y_label], **_REFERENCE_LINE)
                axes.annotate("limit", (0.99, 1), xycoords=line, ha="right", va="bottom")
            axes.set_xlim(0, 1.1 * max(x for x, _ in points.values()) or 1)
            axes.grid()
        _add_legend(figure, handles)
        return Chart(title, _render_svg(figure))


def draw_size_curve(
    title: str,
    points: Mapping[str, tuple[float, Estimate]],
    max_kl: float,
    worst_languages: Mapping[str, float],
    recommended_name: str | None,
) -> Chart:
    """Draw each (size in MB, positive KL) of `points` on a curve, with a logarithmic y axis.

    `worst_languages` has the largest KL of any language, for the points that have several.
    """
    names = sorted(points, key=lambda name: points[name][0])
    sizes = [points[name][0] for name in names]
    # The names of a sweep's exports differ only in their suffixes.
    stems = {name.rpartition("-")[0] for name in names}
    prefix = f"{stems.pop()}-" if len(stems) == 1 else ""
    with _apply_style():
        figure = Figure((8, 4), layout="constrained")
        axes = figure.add_subplot(xlabel="size, MB", ylabel="KL, nats per token", yscale="log")
        handles: dict[str, Artist] = {}
        [handles["all items, with the 95% interval"]] = axes.plot(
            sizes, [points[name][1].value for name in names], "o-", color=_COLORS[0]
        )
        for name, (size, kl) in points.items():
            axes.vlines(size, max(kl.bounds[0], kl.value / 10), kl.bounds[1], _COLORS[0])
            label = axes.annotate(
                _format_label(name.removeprefix(prefix)),
                (size, kl.value),
                (-7, -9),
                textcoords="offset points",
            )
            label.set(ha="right", va="top", fontsize=8, in_layout=False)
            if name == recommended_name:
                label.set(color=_COLORS[2], fontweight="bold")
                [handles["recommended"]] = axes.plot(
                    size, kl.value, "o", color=_COLORS[2], markersize=14, fillstyle="none", mew=2
                )
        if worst_names := [name for name in names if name in worst_languages]:
            [handles["worst language"]] = axes.plot(
                [points[name][0] for name in worst_names],
                [worst_languages[name] for name in worst_names],
                "^:",
                color=_COLORS[1],
                markersize=4.5,
            )
        if max_kl:
            handles[f"limit, {max_kl:g}"] = axes.axhline(max_kl, **_REFERENCE_LINE)
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(NullFormatter())
        axes.margins(0.12, 0.15)
        axes.grid()
        figure.legend(list(handles.values()), list(handles), loc="outside upper right", ncols=4)
        return Chart(title, _render_svg(figure))
