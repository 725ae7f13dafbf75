"""The report's plots, as SVG. matplotlib is imported when the first is drawn."""

import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from raymiml.core.messages import printable
from raymiml.runs.report.page import Picture

Values = Sequence[float | None]

_BLUE, _ORANGE, _GREY = "#1f63a8", "#d98a1f", "#7d8893"
_MAX_NAMED, _LONGEST_NAME, _MAX_LISTED = 40, 24, 8
_SMALL = 3.4, 2.6
_STYLE: Any = {
    # The browser sets the text, with fonts for any script, and a `$` in a name is no formula.
    "svg.fonttype": "none",
    "text.parse_math": False,
    "svg.hashsalt": "raymiml",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}


def _drawn(draw: Callable[[Any], None], size: tuple[float, float], description: str) -> Picture:
    from matplotlib import style
    from matplotlib.figure import Figure

    content = io.BytesIO()
    # matplotlib warns of each letter that its own font lacks.
    with style.context(["default", _STYLE]), warnings.catch_warnings(action="ignore"):
        figure = Figure(size, layout="constrained")
        draw(figure.subplots())
        figure.savefig(content, format="svg", metadata={"Date": None})
    return Picture(content.getvalue(), "image/svg+xml", description)


def _names(values: Sequence[object]) -> list[str]:
    texts = (printable(str(value)).replace("\n", " ") for value in values)
    return [t if len(t) <= _LONGEST_NAME else t[: _LONGEST_NAME - 1] + "…" for t in texts]


def _plain_log(axis: Any) -> None:
    from matplotlib.ticker import LogLocator, NullFormatter

    low, high = axis.get_view_interval()
    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high / low < 300 else (1,)))
    axis.set_major_formatter("{x:,g}")
    axis.set_minor_formatter(NullFormatter())


def label_counts(names: Sequence[str], counts: np.ndarray) -> Picture:
    """Both in order, commonest first."""

    def draw(axes: Any) -> None:
        places = np.arange(1, len(counts) + 1)
        if len(counts) <= _MAX_NAMED:
            axes.bar_label(axes.bar(places, counts, color=_BLUE), fmt="{:,.0f}", fontsize=7)
            axes.set_xticks(places, _names(names), rotation=40, ha="right", rotation_mode="anchor")
        else:
            axes.stairs(counts, np.append(places, len(counts) + 1) - 0.5, fill=True, color=_BLUE)
            axes.set(yscale="log", ylim=(0.7, 1.5 * counts.max()), xlabel="labels, commonest first")
            _plain_log(axes.yaxis)
        axes.set_ylabel("samples")
        axes.margins(x=0.01, y=0.1)

    return _drawn(draw, (min(10, 3 + 0.4 * len(counts)), 2.8), "Samples per label")


def curves(lines: Mapping[str, Values], title: str, kept: int) -> Picture:
    """A value per epoch, with the epoch that was kept marked."""

    def draw(axes: Any) -> None:
        for (name, values), colour in zip(lines.items(), (_BLUE, _ORANGE, _GREY), strict=False):
            points = np.array(values, dtype=float)
            axes.plot(range(1, len(points) + 1), points, ".-", ms=3, lw=1, color=colour, label=name)
        axes.axvline(kept, color=_GREY, lw=0.8, ls=":")
        axes.set(xlabel="epoch", title=title)
        axes.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
        if len(lines) > 1:
            axes.legend()

    return _drawn(draw, _SMALL, title)


def heat_map(
    cells: Mapping[tuple[int, int], float], sides: Sequence[str], title: str, is_loss: bool
) -> Picture:
    """`cells` by row and column. Darker is better."""
    rows, columns = (sorted(set(side)) for side in zip(*cells, strict=True))
    grid = np.array([[cells.get((row, column), np.nan) for column in columns] for row in rows])

    def draw(axes: Any) -> None:
        mesh = axes.pcolormesh(grid, cmap="Blues_r" if is_loss else "Blues", edgecolors="white")
        for (row, column), value in np.ndenumerate(grid):
            if not np.isnan(value):
                ink = "white" if sum(mesh.to_rgba(value)[:3]) < 1.7 else "black"
                axes.text(column + 0.5, row + 0.5, f"{value:.3f}", ha="center", va="center", c=ink)
        axes.set_xticks(np.arange(len(columns)) + 0.5, columns)
        axes.set_yticks(np.arange(len(rows)) + 0.5, rows)
        axes.set(ylabel=sides[0], xlabel=sides[1], title=title)

    size = max(_SMALL[0], 0.8 + 0.55 * len(columns)), max(_SMALL[1], 0.8 + 0.25 * len(rows))
    return _drawn(draw, size, f"{title} by {' and '.join(sides)}")


def against_setting(
    setting: str, values: Sequence[Any], metric: str, scores: Values, best: int, scale: str | None
) -> Picture:
    """A dot per trial, and the one at `best` stands out. A range has a `scale`, a list has none."""
    are_numbers = all(type(value) in (int, float) for value in values)
    known = sorted(set(values)) if are_numbers else sorted({str(value) for value in values})

    def draw(axes: Any) -> None:
        places = values
        if not are_numbers or (not scale and len(known) <= _MAX_LISTED):
            places = [known.index(value if are_numbers else str(value)) for value in values]
            is_long = sum(map(len, _names(known))) > 36
            axes.set_xticks(range(len(known)), _names(known), rotation=30 * is_long)
            axes.set_xlim(-0.5, len(known) - 0.5)
        axes.plot(places, scores, "o", color=_BLUE, alpha=0.55, ms=5, mew=0)
        axes.plot(places[best], scores[best], "*", color=_ORANGE, ms=13)
        if scale == "log":
            axes.set_xscale("log")
            _plain_log(axes.xaxis)
        axes.set(xlabel=setting, ylabel=metric)
        axes.ticklabel_format(axis="y", useOffset=False)

    return _drawn(draw, _SMALL, f"{metric} by {setting}")


def by_model(scores: Mapping[str, Values], title: str) -> Picture:
    """A dot per split and a stroke at the mean. The first model stands out."""

    def draw(axes: Any) -> None:
        for place, values in enumerate(scores.values()):
            points = np.array(values, dtype=float)
            colour = _GREY if place else _BLUE
            axes.plot(points, [place] * len(points), "o", color=colour, alpha=0.45, ms=6, mew=0)
            axes.plot(np.nanmean(points), place, "|", color="black", ms=14)
        axes.set_yticks(range(len(scores)), _names(list(scores)))
        axes.set(title=title, ylim=(len(scores) - 0.5, -0.5))

    return _drawn(draw, (5, 0.8 + 0.28 * len(scores)), f"{title} of each model on each split")
