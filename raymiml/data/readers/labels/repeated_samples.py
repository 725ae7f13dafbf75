"""Keep one copy of a sample whose features are repeated on the row of each vote."""

from collections.abc import Sequence

import numpy as np

from raymiml.core.messages import quoted
from raymiml.data.readers.ambiguity import Reading, ambiguity
from raymiml.data.readers.bag_rows import RowGrouping, joint_codes, n_distinct_per_code
from raymiml.data.readers.labels.label_cells import is_vote_column
from raymiml.data.readers.labels.vote_roles import annotators_of
from raymiml.data.readers.options import ReadOptions
from raymiml.data.readers.tables.feature_cells import feature_columns, feature_matrix
from raymiml.data.readers.tables.roles import ColumnRoles
from raymiml.data.readers.tables.table import Table
from raymiml.data.readers.tables.usual_names import LABEL_WORD, is_named


def _row_codes(matrix: np.ndarray) -> np.ndarray:
    """Number the distinct rows in order of appearance."""
    seen: dict[bytes, int] = {}
    return np.array([seen.setdefault(row.tobytes(), len(seen)) for row in matrix])


def group_by_features(table: Table, roles: ColumnRoles, rows: RowGrouping) -> RowGrouping:
    """Make one sample of the `rows` that have the same features. It is named after the first."""
    columns = feature_columns(table, roles.features, roles.nominal)
    codes = _row_codes(feature_matrix(columns, rows, table)[0])
    return RowGrouping.of(codes, [rows.ids[n] for n in np.unique(codes, return_index=True)[1]])


def first_copies(
    matrix: np.ndarray,
    table: Table,
    roles: ColumnRoles,
    grouping: RowGrouping,
    options: ReadOptions,
) -> np.ndarray:
    """Mark the rows to keep of a matrix that is sorted by sample.

    A sample whose rows differ is a bag, and each of its annotators must have all its instances.
    """

    def codes(names: Sequence[str | None]) -> list[np.ndarray]:
        return [table[name].factorized[0][grouping.order] for name in names if name]

    samples = grouping.sample_of_row[grouping.order]
    instances = joint_codes(samples, _row_codes(matrix))
    if instances.max() + 1 == len(grouping.ids):
        return np.isin(np.arange(len(matrix)), grouping.starts)
    instances = joint_codes(instances, *codes([roles.instance]))
    annotators = annotators_of(table[str(roles.annotator)])[0][grouping.order]
    n_annotators = n_distinct_per_code(annotators, samples)[samples]
    for row in np.flatnonzero(n_distinct_per_code(annotators, instances)[instances] < n_annotators)[
        :1
    ]:
        _refuse_differing_rows(table, roles, grouping.ids[samples[row]], options)
    # Instances of one bag may be equal. There are as many as every answer repeats.
    votes = [name for name, column in table.columns.items() if is_vote_column(column)]
    labels = roles.labels or [n for n in roles.carried if is_named(n, LABEL_WORD)]
    answers = joint_codes(instances, annotators, *codes([*labels, *votes]))
    n_copies = np.full(instances.max() + 1, len(matrix))
    np.minimum.at(n_copies, instances, np.bincount(answers)[answers])
    by_instance = RowGrouping.of(instances, [])
    rank = np.argsort(by_instance.order) - by_instance.starts[instances]
    return np.asarray(rank < n_copies[instances])


def _refuse_differing_rows(
    table: Table, roles: ColumnRoles, sample: str, options: ReadOptions
) -> None:
    key = table[roles.id] if roles.id else None
    alike = [name for name in roles.features if table[name].is_constant_within(key)]
    differing = [name for name in roles.features if name not in alike]
    problem = (
        f'{table.source}: the annotators of "{sample}" have rows with different features, in '
        f"{quoted(differing, 4)}. Repeat the whole sample for each annotator, or give the votes "
        "in a file of their own with --labels."
    )
    readings = [Reading("the other features alone", {"features": table.as_patterns(alike)})]
    raise ambiguity(problem, readings if len(alike) >= len(differing) else [], options)
