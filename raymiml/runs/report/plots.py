"""The report's plots, as SVG. matplotlib is imported when the first is drawn."""

import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from raymiml.config.search_section import Range
from raymiml.core.credentials import without_credentials
from raymiml.core.errors import printable
from raymiml.data.kinds.base import EmbeddedMedia
from raymiml.evaluation import metrics

Values = Sequence[float | None]

_BLUE, _ORANGE, _GREY = "#1f63a8", "#d98a1f", "#7d8893"
_MAX_CURVE_STEPS, _MAX_GRID_SIDE = 1000, 400
_MAX_NAMED_BARS, _MAX_NAME_LENGTH, _MAX_CATEGORIES = 40, 24, 8
_WIDTH, _HEIGHT = 3.4, 2.6
_CENTRED = {"ha": "center", "va": "center"}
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


class ScoreAxis(NamedTuple):
    """A sweep's metric, its trials' scores, that of the defaults, and the margin of noise."""

    title: str
    scores: Sequence[float]
    defaults: float | None
    margin: float

    @property
    def limits(self) -> tuple[float, float]:
        """Room for all scores and for the noise, so that a lead within it looks small."""
        reference, room = self.defaults or self.scores[0], 1.5 * self.margin or 0.05
        low, high = min(*self.scores, reference - room), max(*self.scores, reference + room)
        padding = 0.06 * (high - low)
        return max(low, 0) - padding, min(high, 1) + padding


@contextmanager
def _new_axes(width: float = _WIDTH, height: float = _HEIGHT) -> Iterator[Any]:
    """Yield the axes of a new figure. The report's style holds within the block."""
    from matplotlib import style
    from matplotlib.figure import Figure

    # matplotlib warns of each letter that its own font lacks.
    with style.context(["default", _STYLE]), warnings.catch_warnings(action="ignore"):
        yield Figure((width, height), layout="constrained").subplots()


def _saved(axes: Any, description: str, form: str = "svg", dpi: int = 100) -> EmbeddedMedia:
    """Render the axes' figure. Call it inside `_new_axes`, whose style the output needs."""
    content, is_svg = io.BytesIO(), form == "svg"
    axes.figure.savefig(content, format=form, dpi=dpi, metadata={"Date": None} if is_svg else None)
    return EmbeddedMedia(content.getvalue(), f"image/{form}{'+xml' * is_svg}", description)


def _tick_labels(values: Sequence[object]) -> list[str]:
    """Convert values to short, printable texts of one line."""
    texts = (printable(without_credentials(str(v))).replace("\n", " ") for v in values)
    return [t if len(t) <= _MAX_NAME_LENGTH else t[: _MAX_NAME_LENGTH - 1] + "…" for t in texts]


def _format_log_axis(axis: Any) -> None:
    """Label a logarithmic axis with plain numbers, and not powers of ten."""
    from matplotlib.ticker import LogLocator, NullFormatter

    low, high = axis.get_view_interval()
    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high / low < 300 else (1,)))
    axis.set_major_formatter("{x:,g}")
    axis.set_minor_formatter(NullFormatter())


def label_counts(names: Sequence[str], counts: np.ndarray) -> EmbeddedMedia:
    """Plot the number of samples per label. Both arguments are sorted, commonest first."""
    with _new_axes(min(10, 3 + 0.4 * len(counts)), 2.8) as axes:
        positions = np.arange(1, len(counts) + 1)
        if len(counts) <= _MAX_NAMED_BARS:
            axes.bar_label(axes.bar(positions, counts, color=_BLUE), fmt="{:,.0f}", fontsize=7)
            ticks = _tick_labels(names)
            axes.set_xticks(positions, ticks, rotation=40, ha="right", rotation_mode="anchor")
        else:
            axes.stairs(counts, np.append(positions, len(counts) + 1) - 0.5, fill=True, color=_BLUE)
            axes.set(yscale="log", ylim=(0.7, 1.5 * counts.max()), xlabel="labels, commonest first")
            _format_log_axis(axes.yaxis)
        axes.set_ylabel("samples")
        axes.margins(x=0.01, y=0.1)
        return _saved(axes, "Samples per label")


def curves(lines: Mapping[str, Values], title: str, kept_epoch: int) -> EmbeddedMedia:
    """Plot values per epoch, with a vertical line at the epoch that was kept."""
    with _new_axes() as axes:
        for (name, values), colour in zip(lines.items(), (_BLUE, _ORANGE, _GREY), strict=False):
            points = np.array(values, dtype=float)
            axes.plot(range(1, len(points) + 1), points, ".-", ms=3, lw=1, color=colour, label=name)
        axes.axvline(kept_epoch, color=_GREY, lw=0.8, ls=":")
        axes.set(xlabel="epoch", title=title)
        axes.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
        if len(lines) > 1:
            axes.legend()
        return _saved(axes, title)


def precision_recall(entries: Mapping[str, Sequence[np.ndarray]], title: str) -> EmbeddedMedia:
    """Plot a curve for each name's marks, scores and decisions, with a dot at the decisions."""
    with _new_axes(_WIDTH + 1.6 * (len(entries) > 1), 3) as axes:
        lines = []
        for marks, scores, decisions in entries.values():
            is_checked = ~np.isnan(marks)
            is_present, is_named = marks[is_checked] == 1, decisions[is_checked]
            precision, recall = metrics.precision_recall_steps(marks, scores, _MAX_CURVE_STEPS)
            lines += axes.plot(recall, precision, lw=1.2, drawstyle="steps-post")
            if is_named.any():
                point = is_named[is_present].mean(), is_present[is_named].mean()
                axes.plot(*point, "o", color=lines[-1].get_color(), mec="white", ms=7, zorder=3)
        axes.set(xlabel="recall", ylabel="precision", xlim=(0, 1.03), ylim=(0, 1.03))
        axes.set_title(_tick_labels([title])[0])
        if len(entries) > 1:
            axes.figure.legend(lines, _tick_labels(list(entries)), loc="outside right center")
        return _saved(axes, f"Precision against recall: {title}")


def heat_map(
    cells: Mapping[tuple[int, int], float], names: Sequence[str], axis: ScoreAxis, is_loss: bool
) -> EmbeddedMedia:
    """Plot scores that are keyed by row and column as a heat map. Darker is better."""
    rows, columns = (sorted(set(side)) for side in zip(*cells, strict=True))
    grid = np.array([[cells.get((row, column), np.nan) for column in columns] for row in rows])
    size = max(_WIDTH, 0.8 + 0.55 * len(columns)), max(_HEIGHT, 0.8 + 0.25 * len(rows))
    with _new_axes(*size) as axes:
        colours, (low, high) = "Blues_r" if is_loss else "Blues", axis.limits
        mesh = axes.pcolormesh(grid, cmap=colours, vmin=low, vmax=high, edgecolors="white")
        for (row, column), value in np.ndenumerate(grid):
            if not np.isnan(value):
                colour = "white" if sum(mesh.to_rgba(value)[:3]) < 1.7 else "black"
                axes.text(column + 0.5, row + 0.5, f"{value:.3f}", c=colour, **_CENTRED)
        axes.set_xticks(np.arange(len(columns)) + 0.5, columns)
        axes.set_yticks(np.arange(len(rows)) + 0.5, rows)
        axes.set(ylabel=names[0], xlabel=names[1], title=f"Best {axis.title}")
        return _saved(axes, f"Best {axis.title} by {' and '.join(names)}")


def against_setting(
    setting: str, space: list[Any] | Range, values: Sequence[Any], scores: Values, axis: ScoreAxis
) -> EmbeddedMedia:
    """Plot the trials' scores against one setting, beside the defaults'. The first is the best."""
    are_numbers = all(type(value) in (int, float) for value in values)
    positions = values if are_numbers else list(map(str, values))
    categories = sorted(set(positions))
    with _new_axes() as axes:
        if not are_numbers or (isinstance(space, list) and len(categories) <= _MAX_CATEGORIES):
            positions, ticks = list(map(categories.index, positions)), _tick_labels(categories)
            is_long = sum(map(len, ticks)) > 36
            axes.set_xticks(range(len(ticks)), ticks, rotation=30 * is_long)
            axes.set_xlim(-0.5, len(ticks) - 0.5)
        if axis.defaults is not None:
            axes.axhspan(axis.defaults - axis.margin, axis.defaults + axis.margin, color="#e6eaee")
            axes.axhline(axis.defaults, color=_GREY, lw=1, ls="--")
        axes.plot(positions, scores, "o", color=_BLUE, alpha=0.55, ms=5, mew=0)
        axes.plot(positions[0], scores[0], "*", color=_ORANGE, ms=13)
        if isinstance(space, Range) and space.log:
            axes.set_xscale("log")
            _format_log_axis(axes.xaxis)
        axes.set(xlabel=setting, ylabel=axis.title, ylim=axis.limits)
        axes.ticklabel_format(axis="y", useOffset=False)
        return _saved(axes, f"{axis.title} by {setting}")


def by_model(scores: Mapping[str, Values], title: str) -> EmbeddedMedia:
    """Plot each model's score on every split, and its mean. The first model is highlighted."""
    with _new_axes(5, 0.8 + 0.28 * len(scores)) as axes:
        for position, values in enumerate(scores.values()):
            points = np.array(values, dtype=float)
            colour = _GREY if position else _BLUE
            axes.plot(points, [position] * len(points), "o", color=colour, alpha=0.45, ms=6, mew=0)
            axes.plot(np.nanmean(points), position, "|", color="black", ms=14)
        axes.set_yticks(range(len(scores)), _tick_labels(list(scores)))
        axes.set(title=title, ylim=(len(scores) - 0.5, -0.5))
        return _saved(axes, f"{title} of each model on each split")


def slide(boxes: np.ndarray, probabilities: np.ndarray) -> EmbeddedMedia:
    """Draw a slide's patches on a grid, with the highest probability in each cell, from 0 to 1."""
    corner = boxes[:, :2].min(axis=0)
    step = max(boxes[0, 2] - boxes[0, 0], np.ptp(boxes[:, :2], axis=0).max() / _MAX_GRID_SIDE)
    columns, rows = np.round((boxes[:, :2] - corner) / step).astype(int).T
    grid = np.full((rows.max() + 1, columns.max() + 1), np.nan)
    np.fmax.at(grid, (rows, columns), probabilities)
    right, bottom = corner + step * np.array(grid.shape[::-1])
    with _new_axes(4, 3.2) as axes:
        place = {"extent": (corner[0], right, bottom, corner[1]), "interpolation": "nearest"}
        axes.figure.colorbar(axes.imshow(grid, cmap="viridis", vmin=0, vmax=1, **place), shrink=0.8)
        axes.locator_params(nbins=4)
        return _saved(axes, "A heat map of a slide's patches", "png", dpi=120)


def spectrogram(
    pieces: Sequence[tuple[float, float, np.ndarray, float]],
    frequencies: np.ndarray,
    events: Sequence[Mapping[str, Any]],
    given: Sequence[str],
) -> EmbeddedMedia:
    """Draw what `spectrogram_pieces` gives, and the events above it."""
    first, window = pieces[0][0], pieces[0][1] - pieces[0][0]
    shown = first, max(pieces[-1][3], first + window / 10)
    events = [event for event in events if event["start"] < shown[1] and event["end"] > shown[0]]
    labels = list(dict.fromkeys(event["label"] for event in events))[:_MAX_CATEGORIES]
    n_bands = len(frequencies)
    lane = n_bands / 8
    low, high = np.quantile(np.hstack([piece[2] for piece in pieces]), [0.25, 0.999])
    with _new_axes(9, 0.55 + 0.22 * (8 + len(labels))) as axes:
        for start, end, decibels, _ in pieces:
            place = {"extent": (start, end, 0, n_bands), "origin": "lower", "aspect": "auto"}
            axes.imshow(decibels, cmap="Greys", vmin=low, vmax=max(high, low + 1), **place)
        for event in (event for event in events if event["label"] in labels):
            height = n_bands + lane * (labels.index(event["label"]) + 0.5)
            start, end = max(event["start"], shown[0]), min(event["end"], shown[1])
            colour = _BLUE if event["label"] in given else _ORANGE
            axes.barh(height, end - start, 0.8 * lane, start, color=colour)
            text = f"{event['score']:.2f}"
            axes.text((start + end) / 2, height, text, color="white", size=8, **_CENTRED)
        bands = np.linspace(0, n_bands - 1, 6).astype(int)[:-1]
        ticks = [f"{frequencies[band] / 1000:.2g} kHz" for band in bands]
        heights = n_bands + lane * (np.arange(len(labels)) + 0.5)
        axes.set_yticks([*bands, *heights], ticks + _tick_labels(labels))
        axes.set(xlim=shown, ylim=(0, n_bands + lane * len(labels)), xlabel="Seconds")
        return _saved(axes, "A spectrogram with its detections", "jpeg", dpi=110)
