"""Read a table's rows as annotators' votes, and give their consensus as the labels."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from raymiml.core import limits
from raymiml.core.errors import InputError, warn_of_data
from raymiml.core.messages import counted, quoted
from raymiml.data.label_lists import (
    LabelMatrix,
    from_lists,
    in_natural_order,
    join_spellings,
    spelling_key,
)
from raymiml.data.readers.bag_rows import RowGrouping, joint_codes, n_distinct_per_code
from raymiml.data.readers.labels.label_cells import RowNames, parse_labels
from raymiml.data.readers.labels.no_label import true_labels
from raymiml.data.readers.labels.rejected_rows import counted_rows
from raymiml.data.readers.labels.vote_roles import annotators_of
from raymiml.data.readers.options import ReadOptions
from raymiml.data.readers.tables.column import Column
from raymiml.data.readers.tables.table import Table
from raymiml.data.votes.consensus import FileVotes, SampleVotes, consensus
from raymiml.data.votes.layout import Votes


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


def read_votes(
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
            f"{table.source}: no entry has the votes of two annotators, so each vote is taken as "
            "it is. If there should be, check --annotator and --id: the ids are such as "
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
    votes: Votes,
    parsed: LabelMatrix | RowNames,
    column: Column,
    samples: np.ndarray,
    ids: list[str],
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
