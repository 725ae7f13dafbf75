"""The section of an audit's report in which a reviewer checks the suspects."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from raymiml.core.messages import counted, listing
from raymiml.data.dataset import LabeledData, bag_sizes, kind_of, loaded
from raymiml.data.kinds.base import digest
from raymiml.data.readers.tables.cells import as_text
from raymiml.labels.noise_rates import rank_suspects
from raymiml.runs.inputs.data_splits import DataSplits
from raymiml.runs.report.heat_maps import heat_map
from raymiml.runs.report.page import EmbeddedMedia, ReviewForm, Section, Suspect
from raymiml.runs.report.privacy import shown_columns, without_shared_folder
from raymiml.storage.tables import csv_lines

_N_SUSPECTS = 200
# As base64, 200 pictures of this size take 8 MB.
_PICTURE_SIDE, _PICTURE_BYTES = 480, 30_000
_MAX_COLUMNS, _MAX_VALUES, _MAX_CHARACTERS = 8, 4, 300

Entry = tuple[int, int]
Locate = Callable[[Sequence[Entry]], Mapping[Entry, np.ndarray]]


def review_section(
    splits: DataSplits,
    settings: Mapping[str, Any],
    p_wrong: np.ndarray,
    notes: Sequence[str],
    arguments: Sequence[str],
    locate: Locate | None = None,
    with_details: bool = False,
) -> Section:
    """List the likeliest errors, each with its sample and two buttons.

    settings: the model's, by which the samples are shown.
    arguments: the audit's data and flags, for the commands that come next.
    locate: gives each entry's best span in its recording or text, or its picture's cell scores.
    with_details: show all carried columns, and the folders in ids.
    """
    parts = list(splits.by_name().values())
    entries, kind = rank_suspects(p_wrong, _N_SUSPECTS), kind_of(splits.train)
    if not entries:
        return Section("suspects", "Suspect labels", [*notes, "Every entry has been checked."])
    samples = _take_samples(parts, sorted({row for row, _ in entries}))
    shown = [sample.X[0] if kind.is_file else None for sample in samples.values()]
    jpegs = kind.load_thumbnails(shown, _PICTURE_SIDE, _PICTURE_BYTES, settings)
    pictures = dict(zip(samples, jpegs, strict=True))
    ids = splits.entry_ids if with_details else without_shared_folder(splits.entry_ids)
    suspects, lines, places = [], [], locate(entries) if locate else {}
    for row, label in entries:
        sample, name, jpeg = samples[row], ids[row], pictures[row]
        cells = name, sample.label_names[label], int(sample.Y[0, label])
        picture = EmbeddedMedia(jpeg, "image/jpeg", _shortened(name)) if jpeg else None
        texts, chance = (_shortened(name), _shortened(cells[1])), float(p_wrong[row, label])
        suspect = Suspect(*texts, bool(cells[2]), chance, _describe(sample, with_details), picture)
        if (place := places.get((row, label))) is not None and kind.has_spans:
            suspect = suspect._replace(preview=kind.preview(sample.X[0], [*place], len(entries)))
        elif place is not None and picture:
            suspect = suspect._replace(heat_map=heat_map(place, texts[1], picture))
        suspects.append(suspect)
        lines.append([csv_lines([[*cells, mark]]).decode() for mark in (0, 1)])
    key = digest([], [splits.fingerprints, lines])
    file_name = f"checked-{key[:6]}.csv"
    commands = [
        ["raymiml", verb, *arguments, "--trusted", file_name, "-o", f"{verb}-{key[:6]}"]
        for verb in ("train", "audit")
    ]
    header = csv_lines([["id", "label", "given", "checked"]]).decode()
    form = ReviewForm(suspects, header, lines, key, file_name, *commands)
    return Section("suspects", "Suspect labels", notes, review=form)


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
    given = [sample.label_names[n] for n in np.flatnonzero(sample.Y[0] == 1)]
    facts = [("Labels given", listing(given) or "none")]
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
