"""The part of a page in which a reviewer says, row after row, whether a label is present."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from raymiml.core.errors import counted, listing
from raymiml.data.dataset import LabeledData, bag_sizes, kind_of, loaded
from raymiml.data.kinds.base import EmbeddedMedia, digest
from raymiml.data.kinds.recordings import part_around
from raymiml.data.readers.tables.cells import as_text
from raymiml.estimators.fitted import FittedModel
from raymiml.labels.noise_rates import rank_suspects
from raymiml.runs.inputs.data_splits import DataSplits
from raymiml.runs.report.page import Section, render
from raymiml.runs.report.previews import clip_of, excerpt_of, heat_map, names_given
from raymiml.runs.report.privacy import shown_columns, without_shared_folder
from raymiml.storage.tables import csv_lines

N_SHOWN = 200
# A suspect with a lower chance to be wrong is not worth an answer.
_MIN_P_WRONG = 0.05
# Of all entries: the most that are drawn to teach a model. The rest would be answered for nothing.
_MAX_DRAWN_SHARE = 0.25
# What all rows together may hold. As base64, that is 8 MB of pictures, or 10 MB of sound.
_TOTAL_BYTES, _TOTAL_SECONDS, _TOTAL_CHARACTERS = 6_000_000, 1200, 8_000_000
_PICTURE_SIDE, _PICTURE_BYTES, _MAX_SECONDS = 480, 30_000, 30
# A clip has at least so many times the marked length, for the sound around that.
_MIN_CONTEXT = 3
# The key that plays a clip starts this long before the marked window.
_LEAD_SECONDS = 1
_MAX_COLUMNS, _MAX_VALUES, _MAX_CHARACTERS = 8, 4, 300

Entry = tuple[int, int]
Locate = Callable[[Sequence[Entry]], Mapping[Entry, np.ndarray]]


class Question(NamedTuple):
    """Whether a label is present in a data set's one sample.

    chance: that the given mark is wrong or, without one, that the label is present.
    place: the label's best span in a recording or a text, or its scores in a picture's cells.
    """

    sample: LabeledData
    label: int
    chance: float
    place: Any = None


def review_section(
    splits: DataSplits,
    config: Mapping[str, Any],
    p_wrong: np.ndarray,
    to_check: Sequence[Entry],
    errors: str,
    arguments: Sequence[str],
    locate: Locate | None = None,
    with_details: bool = False,
) -> Section:
    """List an audit's likeliest errors, and the entries that teach most.

    config: the model's settings and its encoder's config, by which the samples are shown.
    errors: says how many labels may be wrong.
    arguments: the audit's data and flags, for the commands that come next.
    locate: gives the entries' places, as a `Question` has them.
    with_details: show all carried columns, and the folders in ids.
    """
    ranked, train = rank_suspects(p_wrong, N_SHOWN), splits.train
    suspects = [entry for entry in ranked if p_wrong[entry] >= _MIN_P_WRONG]
    drawn = list(to_check[: min(N_SHOWN, 1 + int(_MAX_DRAWN_SHARE * p_wrong.size))])
    content: dict[str, Any] = {"errors": errors, "has_trusted": train.trusted is not None}
    if entries := list(dict.fromkeys([*suspects, *drawn])):
        samples = _take_samples(list(splits.by_name().values()), sorted({r for r, _ in entries}))
        places = locate(entries) if locate else {}
        ids = splits.entry_ids if with_details else without_shared_folder(splits.entry_ids)
        asked = [Question(samples[e[0]], e[1], float(p_wrong[e]), places.get(e)) for e in entries]
        cells = [(ids[r], train.label_names[n], int(samples[r].Y[0, n])) for r, n in entries]
        rows = _rows(asked, [cell[:2] for cell in cells], config, with_details)
        content |= {
            "rows": [row | {"given": cell[2]} for row, cell in zip(rows, cells, strict=True)],
            "download": _download(["id", "label", "given"], cells, splits.fingerprints),
            "n_suspects": len(suspects),
            "drawn": list(map(entries.index, drawn)),
        }
    return Section("audit", "Labels to check", arguments=arguments, **content)


def suggestions_page(
    title: str,
    lead: str,
    model: FittedModel,
    questions: Sequence[Question],
    header: Sequence[str],
    cells: Sequence[Sequence[object]],
    model_path: str,
    arguments: Sequence[str],
) -> str:
    """Render the page of `suggest`. `header` and `cells` are those of its to_check.csv."""
    names = [(q.sample.ids[0], model.schema.label_names[q.label]) for q in questions]
    section = Section(
        "suggestions",
        "Labels to check",
        rows=list(_rows(questions, names, model.encoder_config, False)),
        download=_download(header, cells, model.key),
        is_timed=model.source_kind.is_timed,
        model_path=model_path,
        arguments=arguments,
    )
    return render(title, lead, [section])


def _download(
    header: Sequence[str], cells: Sequence[Sequence[object]], source: object
) -> dict[str, Any]:
    """Give review.js the file's first line, and each row's line for the answers 0 and 1.

    The key tells this page's stored answers from those of any other.
    """
    lines = [[csv_lines([[*own, mark]]).decode() for mark in (0, 1)] for own in cells]
    key, first_line = digest([], [source, lines]), csv_lines([[*header, "checked"]]).decode()
    return {"key": key, "fileName": f"checked-{key[:6]}.csv", "header": first_line, "lines": lines}


def _rows(
    questions: Sequence[Question],
    names: Sequence[tuple[str, str]],
    config: Mapping[str, Any],
    with_details: bool,
) -> Iterator[dict[str, Any]]:
    """Show each question's sample, within what a page can hold. `names` are its id and label."""
    kind = kind_of(questions[0].sample)
    contents = [q.sample.X[0] if kind.encoder else None for q in questions]
    distinct = list(dict.fromkeys(contents))
    n_bytes = min(_PICTURE_BYTES, _TOTAL_BYTES // len(distinct))
    thumbnails = kind.load_thumbnails(distinct, _PICTURE_SIDE, n_bytes, config)
    jpegs = dict(zip(distinct, thumbnails, strict=True))
    clip = cache(partial(clip_of, config=config))
    for (sample, _, chance, place), own, content in zip(questions, names, contents, strict=True):
        name, label = map(_shortened, own)
        row: dict[str, Any] = {"id": name, "label": label, "chance": chance}
        if jpeg := jpegs[content]:
            row["picture"] = EmbeddedMedia(jpeg, "image/jpeg", name)
            row["heat_map"] = None if place is None else heat_map(place, label, row["picture"])
        elif place is not None and kind.is_timed:
            length = float(place[1] - place[0])
            seconds = max(_TOTAL_SECONDS / len(questions), min(_MIN_CONTEXT * length, length + 2))
            part = part_around(str(content), place, min(_MAX_SECONDS, seconds))
            edges = (np.array(place) - part.start) / max((part.end or 0) - part.start, 1e-9)
            row["sound"], row["spectrogram"] = clip(part)
            row["window"] = edges.clip(0, 1).round(4).tolist()
            row["start"] = round(max(0, float(place[0]) - part.start - _LEAD_SECONDS), 2)
        elif place is not None and isinstance(content, str):
            row["excerpt"] = excerpt_of(content, place, _TOTAL_CHARACTERS // len(distinct))
        yield row | {"facts": [tuple(map(_shortened, f)) for f in _facts(sample, with_details)]}


def _take_samples(parts: list[LabeledData], rows: list[int]) -> dict[int, LabeledData]:
    """Take samples by their rows through all parts, with the columns that shards carry."""
    samples, start = dict[int, LabeledData](), 0
    for part in parts:
        if own := [row for row in rows if start <= row < start + len(part)]:
            taken = part[np.array(own) - start]
            if "carried" in part.origin.columns:
                taken = loaded(taken, with_instance_columns=True)
            samples |= {row: taken[number] for number, row in enumerate(own)}
        start += len(part)
    return samples


def _facts(sample: LabeledData, with_details: bool) -> Iterator[tuple[str, str]]:
    """Yield what is known of one sample, as titles and texts."""
    if sample.Y is not None:
        yield "Labels given", listing(names_given(sample, sample.Y[0])) or "none"
    if sample.groups:
        yield "Group", sample.groups[0]
    if kind_of(sample).has_instances and sample.n_features:
        yield "Size", counted(bag_sizes(sample)[0], "instance")
    origin = sample.origin
    if origin.carried and origin.rows and len(origin.rows[0]):
        carried = origin.carried.take(origin.rows[0] - 1)
        for name in shown_columns(carried.column_names, with_details)[:_MAX_COLUMNS]:
            if values := dict.fromkeys(filter(None, map(as_text, carried[name].to_pylist()))):
                yield name, listing(values, _MAX_VALUES)


def _shortened(text: str) -> str:
    return text if len(text) <= _MAX_CHARACTERS else f"{text[:_MAX_CHARACTERS]}…"
