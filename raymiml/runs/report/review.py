"""The part of a page in which a reviewer says, row after row, whether a label is present."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from raymiml.core.messages import counted, listing
from raymiml.data.dataset import LabeledData, bag_sizes, kind_of, loaded
from raymiml.data.kinds.base import digest
from raymiml.data.kinds.recordings import part_around
from raymiml.data.readers.tables.cells import as_text
from raymiml.estimators.fitted import FittedModel
from raymiml.labels.noise_rates import rank_suspects
from raymiml.runs.inputs.data_splits import DataSplits
from raymiml.runs.report.heat_maps import heat_map
from raymiml.runs.report.page import Aim, EmbeddedMedia, ReviewForm, ReviewRow, Section, render
from raymiml.runs.report.previews import clip_of, excerpt_of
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
    notes: Sequence[str],
    arguments: Sequence[str],
    locate: Locate | None = None,
    with_details: bool = False,
) -> Section:
    """List an audit's likeliest errors, and the entries that teach most.

    config: the model's settings and its encoder's config, by which the samples are shown.
    arguments: the audit's data and flags, for the commands that come next.
    locate: gives the entries' places, as a `Question` has them.
    with_details: show all carried columns, and the folders in ids.
    """
    suspects = [
        entry for entry in rank_suspects(p_wrong, N_SHOWN) if p_wrong[entry] >= _MIN_P_WRONG
    ]
    drawn = list(to_check[: min(N_SHOWN, 1 + int(_MAX_DRAWN_SHARE * p_wrong.size))])
    if not (entries := list(dict.fromkeys([*suspects, *drawn]))):
        return Section("suspects", "Labels to check", [*notes, "Every entry has been checked."])
    samples = _take_samples(list(splits.by_name().values()), sorted({row for row, _ in entries}))
    places = locate(entries) if locate else {}
    ids = splits.entry_ids if with_details else without_shared_folder(splits.entry_ids)
    questions = [Question(samples[e[0]], e[1], float(p_wrong[e]), places.get(e)) for e in entries]
    names, label_names = [ids[row] for row, _ in entries], splits.train.label_names
    rows, cells = _rows(questions, names, label_names, config, with_details), []
    for number, (sample, label, chance, _) in enumerate(questions):
        given = int(sample.Y[0, label])
        note = f"Given as {'present' if given else 'absent'}"
        note += f", {chance:.0%} likely wrong" * (number < len(suspects))
        rows[number] = rows[number]._replace(note=note, given=given)
        cells.append([names[number], label_names[label], given])
    aims = [
        Aim("Clean these labels", "The likeliest errors come first.", range(len(suspects))),
        Aim(
            "Teach the model",
            "A draw from all labels. Your answers also correct the labels that nobody checks.",
            list(map(entries.index, drawn)),
        ),
    ]

    def commands(file_name: str, key: str) -> dict[str, tuple[str, list[str]]]:
        leads = {
            "train": "Put it beside the data, and train in that folder:",
            "audit": "Or find what to check next:",
        }
        return {
            verb: (
                lead,
                ["raymiml", verb, *arguments, "--trusted", file_name, "-o", f"{verb}-{key}"],
            )
            for verb, lead in leads.items()
        }

    form = _form(rows, aims, ["id", "label", "given"], cells, splits.fingerprints, commands)
    return Section("suspects", "Labels to check", notes, review=form)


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
    names = [question.sample.ids[0] for question in questions]
    rows = _rows(questions, names, model.schema.label_names, model.encoder_config, False)
    rows = [r._replace(note=f"Score {q.chance:.2f}") for r, q in zip(rows, questions, strict=True)]
    notes = [f"These are the first {len(rows):,} rows of to_check.csv."]
    if model.source_kind.is_timed:
        notes.append("Answer for the marked window only. The sound around it is there to help.")

    def commands(file_name: str, key: str) -> dict[str, tuple[str, list[str]]]:
        train = ["raymiml", "train", *arguments, "--trusted", file_name, "-o", f"train-{key}"]
        evaluate = ["raymiml", "evaluate", model_path, file_name]
        return {
            "train": ("Put it where you ran “raymiml suggest”, and train again there:", train),
            "evaluate": ("Or see each label's precision against its score:", evaluate),
        }

    form = _form(rows, [Aim("", "", range(len(rows)))], header, cells, model.key, commands)
    return render(title, lead, [Section("suspects", "Labels to check", notes, review=form)])


def _form(
    rows: Sequence[ReviewRow],
    aims: Sequence[Aim],
    header: Sequence[str],
    cells: Sequence[Sequence[object]],
    source: object,
    commands: Callable[[str, str], Mapping[str, tuple[str, list[str]]]],
) -> ReviewForm:
    lines = [[csv_lines([[*own, mark]]).decode() for mark in (0, 1)] for own in cells]
    key, first_line = digest([], [source, lines]), csv_lines([[*header, "checked"]]).decode()
    file_name, aims = f"checked-{key[:6]}.csv", [aim for aim in aims if aim.rows]
    return ReviewForm(rows, aims, first_line, lines, key, file_name, commands(file_name, key[:6]))


def _rows(
    questions: Sequence[Question],
    names: Sequence[str],
    label_names: Sequence[str],
    config: Mapping[str, Any],
    with_details: bool,
) -> list[ReviewRow]:
    """Show each question's sample, within what a page can hold."""
    kind = kind_of(questions[0].sample)
    contents = [q.sample.X[0] if kind.encoder else None for q in questions]
    distinct = list(dict.fromkeys(contents))
    n_bytes = min(_PICTURE_BYTES, _TOTAL_BYTES // len(distinct))
    jpegs = dict(
        zip(distinct, kind.load_thumbnails(distinct, _PICTURE_SIDE, n_bytes, config), strict=True)
    )
    clip, rows = cache(partial(clip_of, config=config)), []
    for (sample, label, _, place), name, content in zip(questions, names, contents, strict=True):
        row = ReviewRow(
            _shortened(name), _shortened(label_names[label]), _describe(sample, with_details)
        )
        if jpeg := jpegs[content]:
            picture = EmbeddedMedia(jpeg, "image/jpeg", row.id)
            over = None if place is None else heat_map(place, row.label, picture)
            row = row._replace(picture=picture, heat_map=over)
        elif place is not None and kind.is_timed:
            length = float(place[1] - place[0])
            seconds = max(_TOTAL_SECONDS / len(questions), min(_MIN_CONTEXT * length, length + 2))
            part = part_around(str(content), place, min(_MAX_SECONDS, seconds))
            edges = (np.array(place) - part.start) / max((part.end or 0) - part.start, 1e-9)
            row = row._replace(clip=clip(part), marked=edges.clip(0, 1).round(4).tolist())
        elif place is not None and isinstance(content, str):
            row = row._replace(
                excerpt=excerpt_of(content, place, _TOTAL_CHARACTERS // len(distinct))
            )
        rows.append(row)
    return rows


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


def _describe(sample: LabeledData, with_details: bool) -> list[tuple[str, str]]:
    """List what is known of one sample, as titles and texts."""
    facts = []
    if sample.Y is not None:
        given = [sample.label_names[n] for n in np.flatnonzero(sample.Y[0] == 1)]
        facts.append(("Labels given", listing(given) or "none"))
    facts += [("Group", sample.groups[0])] if sample.groups else []
    if kind_of(sample).has_instances and sample.n_features:
        facts.append(("Size", counted(bag_sizes(sample)[0], "instance")))
    origin = sample.origin
    if origin.carried and origin.rows and len(origin.rows[0]):
        carried = origin.carried.take(origin.rows[0] - 1)
        for name in shown_columns(carried.column_names, with_details)[:_MAX_COLUMNS]:
            values = dict.fromkeys(filter(None, map(as_text, carried[name].to_pylist())))
            facts += [(name, listing(values, _MAX_VALUES))] if values else []
    return [(_shortened(title), _shortened(text)) for title, text in facts]


def _shortened(text: str) -> str:
    return text if len(text) <= _MAX_CHARACTERS else f"{text[:_MAX_CHARACTERS]}…"
