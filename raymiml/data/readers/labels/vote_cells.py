"""Read a table's rows as annotators' votes, and give their consensus as the labels."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from scipy import sparse

from raymiml.core import limits
from raymiml.core.errors import InputError, warn_of_data
from raymiml.core.messages import counted, quoted
from raymiml.data.label_lists import (
    LabelMatrix,
    NameLists,
    in_natural_order,
    join_spellings,
    spelling_key,
)
from raymiml.data.readers.bag_rows import RowGrouping, joint_codes, n_distinct_per_code
from raymiml.data.readers.labels.label_cells import parse_labels
from raymiml.data.readers.labels.no_label import true_labels
from raymiml.data.readers.labels.rejected_rows import counted_rows
from raymiml.data.readers.labels.vote_roles import annotators_of
from raymiml.data.readers.options import ReadOptions
from raymiml.data.readers.tables.table import Table
from raymiml.data.votes.consensus import FileVotes, SampleVotes, consensus
from raymiml.data.votes.layout import Votes


class VoteTable:
    """The rows of a table that count as votes, with the sample and the annotator of each.

    rows: their places in the whole table.
    """

    def __init__(self, table: Table, grouping: RowGrouping, options: ReadOptions) -> None:
        self.rows = counted_rows(table, options)
        self.table, self.options = table.take(self.rows), options
        self.ids, self.samples = grouping.ids, grouping.sample_of_row[self.rows]
        self.column = table.require(str(options.annotator))
        self.annotators, self.annotator_names = annotators_of(self.table[self.column])

    def read(self, columns: Sequence[str]) -> LabelMatrix:
        """Read the label columns, in whichever form they hold the votes."""
        rows = parse_labels(self.table, columns, self.samples, self.options, joins=True)
        if isinstance(rows, LabelMatrix):
            # What a format has decoded still has the rejected rows, and each spelling apart.
            if self.table.labels:
                Y, names, _ = join_spellings(rows.Y[self.rows], rows.names, self.table.source)
                rows = rows._replace(Y=Y, names=names)
            return self._of_marks(rows)
        ticks, names = self._ticks(rows.codes, rows.lists)
        is_cast = rows.is_checked
        if rows.marks is None:
            self._require_annotators(np.array([bool(row) for row in rows.lists])[rows.codes])
            if any(len(row or ()) > 1 for row in rows.lists):
                self._warn_of_repeats(rows.codes, "The labels of them all count, as one ballot.")
            return self._of_ballots(is_cast, ticks.row, ticks.col, names)
        self._require_annotators(is_cast)
        if np.isnan(rows.unlisted(self.options)):
            own, labels = (index[is_cast[ticks.row]] for index in ticks.coords)
            found = self._of_votes(own, labels, rows.marks[own], names)
            return found._replace(is_open=True, unlisted=np.nan)
        is_yes = rows.marks[ticks.row] == 1
        return self._of_ballots(is_cast, ticks.row[is_yes], ticks.col[is_yes], names)

    def _of_marks(self, marks: LabelMatrix) -> LabelMatrix:
        """Find the consensus of a row of marks for each of `rows`. NaN is no vote."""
        self._require_annotators((marks.Y == 1).any(axis=1))
        kept = true_labels(marks.names, self.table.source, self.options)
        Y, names = marks.Y[:, kept], [marks.names[n] for n in kept]
        is_cast = ~np.isnan(Y)
        if (is_cast == is_cast.any(axis=1, keepdims=True)).all():
            rows, labels = np.nonzero(Y == 1)
            found = self._of_ballots(is_cast.any(axis=1), rows, labels, names, averages=True)
        else:
            rows, labels = np.nonzero(is_cast)
            found = self._of_votes(rows, labels, Y[rows, labels], names)
        return found._replace(is_open=marks.is_open, is_unnamed=marks.is_unnamed)

    def _ticks(self, codes: np.ndarray, lists: NameLists) -> tuple[sparse.coo_array, list[str]]:
        """Mark the labels that each row names. A label is called by its commonest spelling."""
        counts: Counter[str] = Counter()
        for row, n_rows in zip(lists, np.bincount(codes, minlength=len(lists)), strict=True):
            counts.update(dict.fromkeys(row or (), n_rows))
        spellings = sorted(counts, key=lambda name: (counts[name], -len(name), name))
        names = in_natural_order({spelling_key(name): name for name in spellings}.values())
        names = [names[n] for n in true_labels(names, self.table.source, self.options)]
        place = {spelling_key(name): column for column, name in enumerate(names)}
        columns = {name: place[key] for name in counts if (key := spelling_key(name)) in place}
        pairs = [(n, columns[x]) for n, row in enumerate(lists) for x in row or () if x in columns]
        index = tuple(np.array(pairs, dtype=int).reshape(-1, 2).T)
        ticks = sparse.csr_array((np.ones(len(pairs)), index), shape=(len(lists), len(names)))
        return ticks.sign()[codes].tocoo(), names

    @property
    def _has_annotator(self) -> np.ndarray:
        return np.asarray(np.array(list(map(bool, self.annotator_names)))[self.annotators])

    def _require_annotators(self, is_vote: np.ndarray) -> None:
        """Refuse a vote by nobody. Any other row without an annotator is not yet voted on."""
        for row in np.flatnonzero(is_vote & ~self._has_annotator)[:1]:
            raise InputError(
                f'{self.table.place(int(row))}: column "{self.column}" is empty, so it is not '
                "known whose vote this is. Fill it in or remove the row."
            )

    def _warn_of_repeats(self, answers: np.ndarray, outcome: str) -> None:
        ballots = joint_codes(self.samples, self.annotators)
        is_changed = n_distinct_per_code(answers, ballots) > 1
        for row in np.flatnonzero(is_changed[ballots] & self._has_annotator)[:1]:
            self._warn_of_change(self.samples[row], self.annotators[row], is_changed.sum(), outcome)

    def _warn_of_change(self, sample: int, annotator: int, n_cases: int, outcome: str) -> None:
        warn_of_data(
            f'{self.table.source}: the rows of annotator "{self.annotator_names[annotator]}" for '
            f'"{self.ids[sample]}" differ ({counted(n_cases, "such case")}). {outcome} If one '
            "corrects another, keep only that one."
        )

    def _shape(self, names: list[str]) -> tuple[int, int, int]:
        if not names:
            raise InputError(f"{self.table.source}: no vote names a label. Check --labels.")
        limits.require_numbers(8 * len(self.ids) * len(names), self.table.source)
        return len(self.ids), len(self.annotator_names), len(names)

    def _of_votes(
        self, rows: np.ndarray, labels: np.ndarray, marks: np.ndarray, names: list[str]
    ) -> LabelMatrix:
        kept = self._has_annotator[rows]
        index = self.samples[rows[kept]], self.annotators[rows[kept]], labels[kept]
        votes = Votes.of_marks(index, marks[kept], self._shape(names), self.annotator_names)
        return self._consensus(votes, names)

    def _of_ballots(
        self,
        is_cast: np.ndarray,
        rows: np.ndarray,
        labels: np.ndarray,
        names: list[str],
        averages: bool = False,
    ) -> LabelMatrix:
        is_cast = is_cast & self._has_annotator
        ballots = self.samples[is_cast], self.annotators[is_cast]
        ticks = self.samples[rows], self.annotators[rows], labels
        votes = Votes.of_ballots(ballots, ticks, self._shape(names), self.annotator_names, averages)
        return self._consensus(votes, names)._replace(is_open=True)

    def _consensus(self, votes: Votes, names: list[str]) -> LabelMatrix:
        if len(split := np.flatnonzero(votes.present.data < 1)):
            sample, annotator, _ = (codes[split[0]] for codes in votes.index_of(votes.present))
            self._warn_of_change(sample, annotator, len(split), "They share one vote.")
        file = FileVotes(votes, names, consensus(votes))
        Y, weights, annotators = file.consensus
        if np.isnan(annotators.sensitivity).all() and not self.options.schema:
            warn_of_data(
                f"{self.table.source}: no entry has the votes of two annotators, so each vote is "
                f"taken as it is. If there should be, check --annotator and --id: the ids are such "
                f"as {quoted(self.ids[:3])}."
            )
        own = [SampleVotes(file, row) for row in range(len(Y))]
        return LabelMatrix(Y, names, weights=weights.copy(), annotators=annotators, votes=own)
