"""Turn the rows of a table, a second file or a trusted file into a row of labels per sample."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from raymiml.core import limits
from raymiml.core.errors import InputError, counted, did_you_mean, quoted, warn_of_data
from raymiml.data.dataset import LabeledData
from raymiml.data.label_lists import (
    LabelMatrix,
    NameLists,
    from_lists,
    in_natural_order,
    join_spellings,
    numbered_labels,
    spelling_key,
)
from raymiml.data.readers.bag_rows import RowGrouping, factorize, joint_codes, n_distinct_per_code
from raymiml.data.readers.labels.label_cells import ParsedRows, RowNames, parse_labels, union
from raymiml.data.readers.options import Reading, ReadOptions, ambiguity
from raymiml.data.readers.tables.cells import Column
from raymiml.data.readers.tables.label_roles import annotators_of, refuse_votes, vote_readings
from raymiml.data.readers.tables.table import Table
from raymiml.data.votes.consensus import FileVotes, SampleVotes, Votes, consensus

log = logging.getLogger(__name__)

# Those of Mechanical Turk and Toloka. Any other status may be about the sample, and not the row.
_ASSIGNMENT_STATUS = re.compile(r"assignment[_:]?status")
_STATUS = re.compile(r"((review|approval|submission|annotation|vote)_)?status")
_STATES = {"", "approved", "accepted", "submitted", "pending", "rejected"}
_NONE = re.compile(r"(?i)no[ _-]?(finding|call|label|tag)s?|none|nothing")
# Beside other labels, these say something of their own: "no helmet" does beside "rider".
_NONE_IF_ALONE = re.compile(r"(?i)no[ _-].+|normal|healthy|negative|background")


def read_labels(
    table: Table,
    columns: Sequence[str],
    grouping: RowGrouping,
    options: ReadOptions,
    key: str | None,
    joins: bool,
) -> LabelMatrix:
    """Read a row of labels per sample. With an annotator's column, they are a consensus of votes.

    key: the column that says which sample a row belongs to.
    joins: a sample gets the names of all its rows. Otherwise they have to agree, as marks do.
    """
    if options.annotator:
        return _read_votes(table, columns, grouping, options)
    if joins and key:
        refuse_votes(table, key, columns, options)
    rows = parse_labels(table, columns, grouping.sample_of_row, options, joins)
    if isinstance(rows, RowNames) and rows.marks is not None:
        return from_entries(rows, table, grouping, options)
    if isinstance(rows, RowNames) and joins:
        labels = _as_matrix(_joined(rows, table, grouping), table, options)
        if table.is_events:
            # A call that nobody has named may be of any label that the sample does not have.
            unsure = np.unique(grouping.sample_of_row[~rows.is_checked])
            labels.Y[unsure] = np.where(labels.Y[unsure] == 1, 1, np.nan)
        return labels
    if isinstance(rows, LabelMatrix) and len(rows.Y) == len(grouping.ids):
        return rows
    try:
        if isinstance(rows, LabelMatrix):
            names = rows.names or numbered_labels(rows.Y.shape[1])
            return rows._replace(Y=grouping.per_sample(rows.Y, names, table.place))
        keys = [row if row is None else frozenset(map(spelling_key, row)) for row in rows.lists]
        answers = factorize(keys)[0][rows.codes, None]
        grouping.per_sample(answers, [" and ".join(columns)], table.place, hint="")
    except InputError as error:
        readings = vote_readings(table, key, columns, options)
        if isinstance(rows, RowNames) and options.path:
            joined = "the labels of all its rows, name this same file with --labels"
            readings += [Reading(joined, {"labels": options.path, "label_columns": [*columns]})]
        raise ambiguity(str(error).strip(), readings, options) from None
    used, codes = np.unique(rows.codes[grouping.first_rows], return_inverse=True)
    labels = _as_matrix([rows.lists[code] for code in used], table, options)
    limits.require_numbers(len(codes) * len(labels.names), table.source)
    return labels._replace(Y=labels.Y[codes])


def from_entries(
    rows: RowNames, table: Table, grouping: RowGrouping, options: ReadOptions
) -> LabelMatrix:
    """Collect rows that each mark one label of one sample."""
    assert rows.marks is not None
    names = _as_matrix([union(rows.lists)], table, options).names
    limits.require_numbers(len(grouping.ids) * len(names), table.source)
    column_of = {name: column for column, name in enumerate(names)}
    columns = np.array([column_of[row[0]] if row else -1 for row in rows.lists])[rows.codes]
    marked = np.flatnonzero(rows.is_checked & (columns >= 0))
    entries, unlisted = (grouping.sample_of_row[marked], columns[marked]), rows.unlisted(options)
    Y = np.full((len(grouping.ids), len(names)), unlisted, dtype=np.float32)
    Y[grouping.sample_of_row[columns >= 0], columns[columns >= 0]] = np.nan
    Y[entries] = rows.marks[marked]
    for row in marked[Y[entries] != rows.marks[marked]][:1]:
        raise InputError(
            f'{table.place(int(row))}: the rows of "{grouping.ids[grouping.sample_of_row[row]]}" '
            f'disagree on "{names[columns[row]]}". Keep one.'
        )
    return LabelMatrix(Y, names, is_open=True, unlisted=unlisted)


def _joined(rows: RowNames, table: Table, grouping: RowGrouping) -> NameLists:
    """Give each sample the names of all its rows."""
    codes = rows.codes[grouping.order]
    if len(codes) == len(grouping.ids):
        return [rows.lists[code] for code in codes.tolist()]
    log.info("%s: a sample with several rows gets the labels of them all.", table.source)
    own = (dict.fromkeys(cells.tolist()) for cells in grouping.split(codes))
    return [union([rows.lists[code] for code in cells]) for cells in own]


def _as_matrix(lists: NameLists, table: Table, options: ReadOptions) -> LabelMatrix:
    """Build the matrix. If a later file names no label, one of training's shows what is checked."""
    labels = from_lists(lists, table.source, table.label_names)
    if options.expected_labels and all(map(options.means_none, labels.names)):
        emptied = [row and [] for row in lists]
        return from_lists(emptied, table.source, options.expected_labels)._replace(is_open=True)
    # Without any column, the matrix could not show which samples are not checked.
    return labels._replace(is_open=bool(labels.names) or None not in lists)


class _Cast(NamedTuple):
    """The row, the label and the mark of each vote that a table spells out.

    is_ballot: marks the rows that vote absent on every other label, if rows do that.
    averages: one annotator's several ballots count as their mean, and not as their union.
    """

    names: list[str]
    rows: np.ndarray
    labels: np.ndarray
    marks: np.ndarray
    is_ballot: np.ndarray | None
    averages: bool = False


def _read_votes(
    table: Table, columns: Sequence[str], grouping: RowGrouping, options: ReadOptions
) -> LabelMatrix:
    """Find the consensus of the rows that are not rejected, in whichever form they hold votes."""
    kept, column = counted_rows(table, options), table.require(str(options.annotator))
    decoded = table.labels and table.labels._replace(Y=table.labels.Y[kept])
    table, samples = replace(table.take(kept), labels=decoded), grouping.sample_of_row[kept]
    parsed = parse_labels(table, columns, samples, options, joins=True)
    if isinstance(parsed, RowNames):
        cast = _from_names(parsed, table, options)
    else:
        cast = _from_marks(parsed, table, options)
    limits.require_numbers(8 * len(grouping.ids) * len(cast.names), table.source)
    votes = _collect(cast, table, column, samples, len(grouping.ids))
    _warn_of_changes(votes, parsed, table[column], samples, grouping.ids)
    file = FileVotes(votes, cast.names, consensus(votes))
    Y, weights, annotators = file.consensus
    if np.isnan(annotators.sensitivity).all() and not options.schema:
        warn_of_data(
            f"{table.source}: no label of any sample has the votes of two annotators, so each vote "
            "is taken as it is. If some should, check --annotator and --id: the ids are such as "
            f"{quoted(grouping.ids[:3])}."
        )
    if isinstance(parsed, RowNames):
        parsed = LabelMatrix(Y, [], is_open=True, unlisted=parsed.unlisted(options))
    own = [SampleVotes(file, row) for row in range(len(Y))]
    found = parsed._replace(Y=Y, names=cast.names, weights=weights.copy())
    return found._replace(annotators=annotators, votes=own)


def _from_marks(marks: LabelMatrix, table: Table, options: ReadOptions) -> _Cast:
    """Take a row of marks for a ballot if none has gaps, and else each mark for a vote."""
    Y, names = marks.Y, marks.names
    if marks.is_open:
        Y, names, _ = join_spellings(Y, names, table.source)
    kept = true_labels(names, table.source, options)
    Y, names = Y[:, kept], [names[n] for n in kept]
    is_ballot = ~np.isnan(Y).all(axis=1)
    has_gaps = np.isnan(Y[is_ballot]).any()
    rows, labels = np.nonzero(~np.isnan(Y) if has_gaps else Y == 1)
    return _Cast(names, rows, labels, Y[rows, labels], None if has_gaps else is_ballot, True)


def _from_names(named: RowNames, table: Table, options: ReadOptions) -> _Cast:
    """List the labels that each row names. A label is called by its commonest spelling."""
    codes, lists, marks = named
    counts: Counter[str] = Counter()
    for row, n_rows in zip(lists, np.bincount(codes, minlength=len(lists)), strict=True):
        counts.update(dict.fromkeys(row or (), n_rows))
    spellings = sorted(counts, key=lambda name: (counts[name], -len(name), name))
    names = in_natural_order({spelling_key(name): name for name in spellings}.values())
    if declared := table.label_names or (not names and options.expected_labels):
        names = from_lists([list(counts)], table.source, declared).names
    names = [names[n] for n in true_labels(names, table.source, options)]
    place = {key(name): n for key in (spelling_key, str) for n, name in enumerate(names)}
    columns = {name: place.get(name, place.get(spelling_key(name), -1)) for name in counts}
    pairs = [(n, columns[x]) for n, row in enumerate(lists) for x in row or () if columns[x] >= 0]
    index = tuple(np.array(pairs, dtype=int).reshape(-1, 2).T)
    ticks = sparse.csr_array((np.ones(len(pairs)), index), shape=(len(lists), len(names)))
    rows, labels = ticks[codes].tocoo().coords
    own = np.ones(len(rows)) if marks is None else marks[rows]
    is_ballot = named.is_checked if named.unlisted(options) == 0 else None
    is_kept = ~np.isnan(own) if is_ballot is None else own == 1
    return _Cast(names, rows[is_kept], labels[is_kept], own[is_kept], is_ballot)


def _collect(cast: _Cast, table: Table, column: str, samples: np.ndarray, n_samples: int) -> Votes:
    """Give each vote its annotator. A row with none, that ticks nothing, is not yet voted on."""
    if not cast.names:
        raise InputError(f"{table.source}: no vote names a label. Check --labels.")
    annotators, names = annotators_of(table[column])
    is_signed = np.array(list(map(bool, names)))[annotators]
    for row in cast.rows[~is_signed[cast.rows]][:1]:
        raise InputError(
            f'{table.place(int(row))}: column "{column}" is empty, so it is not known whose vote '
            "this is. Fill it in or remove the row."
        )
    index = samples[cast.rows], annotators[cast.rows], cast.labels
    shape = n_samples, len(names), len(cast.names)
    if cast.is_ballot is None:
        return Votes.of_marks(index, cast.marks, shape, names)
    ballots = samples[cast.is_ballot & is_signed], annotators[cast.is_ballot & is_signed]
    return Votes.of_ballots(ballots, index, shape, names, cast.averages)


def _warn_of_changes(
    votes: Votes, parsed: ParsedRows, column: Column, samples: np.ndarray, ids: list[str]
) -> None:
    """Warn where an annotator's rows for one sample contradict each other."""
    changed = [codes[votes.present.data < 1] for codes in votes.index_of(votes.present)[:2]]
    outcome = "They share one vote."
    if isinstance(parsed, RowNames) and any(len(row or ()) > 1 for row in parsed.lists):
        pairs = joint_codes(samples, annotators := annotators_of(column)[0])
        differs = (n_distinct_per_code(parsed.codes, pairs) > 1)[pairs]
        changed = [samples[differs], annotators[differs]]
        outcome = "The labels of them all count, as one ballot."
    if cases := list(dict.fromkeys(zip(*changed, strict=True))):
        sample, annotator = ids[cases[0][0]], votes.annotator_names[cases[0][1]]
        warn_of_data(
            f'{column.source}: the rows of annotator "{annotator}" for "{sample}" differ '
            f"({counted(len(cases), 'such case')}). {outcome} If one corrects another, keep only "
            "that one."
        )


def counted_rows(table: Table, options: ReadOptions) -> np.ndarray:
    """List the rows that a crowd platform has not rejected."""
    is_rejected = np.zeros(table.cells.num_rows, dtype=bool)
    labels = map(table.find, [*(options.labels or ()), *(options.label_columns or ())])
    for column in table.apart_from(*labels):
        word = word_for_rejected(column, options)
        if word and (is_marked := column.map(str.lower) == word).any():
            n_rows = counted(is_marked.sum(), "row")
            log.info('%s: %s left out, as "%s" is %s.', table.source, n_rows, column.name, word)
            is_rejected |= is_marked
    if is_rejected.all():
        raise InputError(f"{table.source}: every row is rejected, so no label is left.")
    return np.flatnonzero(~is_rejected)


def word_for_rejected(column: Column, options: ReadOptions) -> str | None:
    """Give the cell by which a column rejects a row, if it is such a column."""
    if options.annotator and column.is_named(_STATUS):
        return "rejected" if _STATES.issuperset(map(str.lower, column.distinct)) else None
    if column.is_named(_ASSIGNMENT_STATUS):
        return "rejected"
    return "true" if column.name == "_tainted" else None


def without_no_label(data: LabeledData, options: ReadOptions) -> LabeledData:
    """Remove the labels that `no_label` names. If it names none, look for such a label."""
    # Such words were taken out of votes before they were counted.
    if data.Y is None or (data.origin.annotators and options.no_label):
        return data
    kept = true_labels(data.label_names, data.origin.source, options)
    if len(kept) == len(data.label_names):
        is_settled = options.schema or "" in (options.no_label or ())
        if data.origin.has_open_labels and not is_settled:
            _question_words(data, options)
        return data
    if not len(kept) and np.isnan(data.Y).any():
        return replace(data, Y=None, label_names=None)
    return replace(data, Y=data.Y[:, kept], label_names=[data.label_names[n] for n in kept])


def true_labels(names: list[str], source: str, options: ReadOptions) -> np.ndarray:
    """List the places of the names that are no word for no label. Warn of a word that is unused."""
    for word in filter(None, () if options.schema else options.no_label or ()):
        if spelling_key(word) not in map(spelling_key, names):
            hint = did_you_mean(word, names)
            warn_of_data(f'{source}: no sample says "{word}" for no label. {hint}')
    return np.flatnonzero([not options.means_none(name) for name in names])


def _question_words(data: LabeledData, options: ReadOptions) -> None:
    """Refuse names that may mean none. Where no sample has two labels, they are classes."""
    present = data.Y == 1
    if not (has_several := present.sum(axis=1) > 1).any():
        return
    words = [
        name
        for name, is_beside in zip(data.label_names, present[has_several].any(axis=0), strict=True)
        if _NONE.fullmatch(name) or (_NONE_IF_ALONE.fullmatch(name) and not is_beside)
    ]
    if words:
        readings = [Reading(f'"{word}" as no label', {"no_label": [word]}) for word in words]
        readings += [Reading("all these as no label", {"no_label": words})] * (len(words) > 1)
        readings.append(Reading(f"{quoted(words)} as a label", {"no_label": [""]}))
        problem = f"{data.origin.source}: {quoted(words)} could be a label, or may mean none."
        raise ambiguity(problem, readings, options)
