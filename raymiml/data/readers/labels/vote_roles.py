"""Find the columns of a table with a row per vote, and one that may say who voted."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from raymiml.core.errors import InputError, warn_of_data
from raymiml.data.label_lists import spelling_key
from raymiml.data.readers.ambiguity import AmbiguityError, Reading, ambiguity, with_commands
from raymiml.data.readers.bag_rows import factorize, joint_codes, n_distinct_per_code
from raymiml.data.readers.labels.label_cells import lists_names
from raymiml.data.readers.options import ReadOptions
from raymiml.data.readers.tables import usual_names as usual
from raymiml.data.readers.tables.column import Column
from raymiml.data.readers.tables.table import Table

_VOTE = re.compile("vote")
_ANSWER = re.compile(r"answer|response|value|mark|judge?ment|decision|(is_)?present")


def is_vote_column(column: Column) -> bool:
    """Tell whether a column is named as the one that says yes or no to a row's label."""
    is_answer = usual.is_named(column.name, _ANSWER) and column.is_mostly_marks
    return is_answer or usual.is_named(column.name, _VOTE)


def with_vote_column(table: Table, labels: list[str]) -> list[str]:
    """Add the column of votes to a lone column of names, or the names to the votes.

    Either one alone would be misread.
    """
    if len(labels) != 1 or (given := table[labels[0]]).is_lists:
        return labels
    others = [c for c in table.columns.values() if c is not given and not c.is_blank]
    if lists_names(given):
        return labels + [column.name for column in others if is_vote_column(column)][:1]
    names = [c.name for c in others if is_vote_column(given) and _names_one_label(c)]
    return names[:1] + labels


def _names_one_label(column: Column) -> bool:
    is_worded = usual.is_named(column.name, usual.LABEL_WORD)
    return is_worded and lists_names(column) and not column.is_lists


def find_single_votes(free: list[Column], annotator: Column, key: Column | None) -> list[str]:
    """Find the columns of the label and the vote, if each row is one vote.

    Either their names show that, or the labels tell apart the rows of one annotator and sample.

    key: the column that says which sample a row belongs to.
    """
    marks = [column for column in free if column.is_mostly_marks]
    named = [column for column in free if is_vote_column(column)]
    if len(votes := named or marks) != 1:
        return []
    others = [c for c in free if c not in votes and not c.is_lists and not c.is_nested]
    worded = list(filter(_names_one_label, others))
    if named and len(worded) == 1:
        return [worded[0].name, votes[0].name]
    if key is None:
        return []
    ballots = joint_codes(key.factorized[0], annotator.factorized[0])
    varying = [
        column
        for column in worded or others
        if (worded or (column.is_text and not column.is_unique))
        and n_distinct_per_code(column.factorized[0], ballots).max() > 1
    ]
    # A mark that is the same on all rows of a ballot may say something else of it.
    is_vote = named or n_distinct_per_code(votes[0].factorized[0], ballots).max() > 1
    return [varying[0].name, votes[0].name] if len(varying) == 1 and is_vote else []


def vote_readings(
    table: Table, key: str | None, labels: Sequence[str], options: ReadOptions
) -> list[Reading]:
    """Offer to read rows as votes, by each column whose annotators disagree on some sample.

    key: the column that says which sample a row belongs to.
    """
    if options.annotator or not key or not labels or table[key].is_unique:
        return []
    others = [column for name, column in table.columns.items() if name not in (key, *labels)]
    voters = [column for column in others if usual.is_named(column.name, usual.ANNOTATORS)]
    if not voters and len(labels) == 1 and table[labels[0]].is_lists:
        texts = [column for column in others if column.is_text and not column.is_nested]
        voters = [c for c in texts if _recurs_once_per_sample(c, table[key])]
    if not voters:
        return []
    samples = table[key].factorized[0]
    said = [_answer_codes(table[name]) for name in with_vote_column(table, list(labels))]
    answers = joint_codes(samples, *said)

    def disagree(voter: Column) -> bool:
        n_voters = n_distinct_per_code(voter.factorized[0], samples)[samples]
        return bool((n_distinct_per_code(voter.factorized[0], answers)[answers] < n_voters).any())

    return [
        Reading(f'the votes of the annotators in "{voter.name}"', {"annotator": voter.name})
        for voter in filter(disagree, voters)
    ]


def _answer_codes(column: Column) -> np.ndarray:
    """Give each row a code that it shares with those that list the same names, in any order."""
    codes, texts = column.factorized
    names = (map(spelling_key, re.findall(r"""[^;|,'"\[\]]+""", text)) for text in texts)
    return np.asarray(factorize([frozenset(row) - {""} for row in names])[0][codes])


def _recurs_once_per_sample(column: Column, key: Column) -> bool:
    is_other = usual.is_named(column.name, usual.TIMES, usual.GROUPS, usual.LABEL_WORD)
    recurs = np.bincount(column.factorized[0]).max() > 1
    return bool(recurs and not is_other and column.is_unique_within(key))


@contextmanager
def offering_votes(
    table: Table, key: str | None, labels: Sequence[str], options: ReadOptions
) -> Iterator[None]:
    """Add `annotator` to the block's refusal, or else warn, if the rows look like votes."""
    readings = vote_readings(table, key, labels, options)
    try:
        yield
    except AmbiguityError as error:
        raise ambiguity(error.problem, [*readings, *error.readings], options) from None
    except InputError as error:
        raise (ambiguity(str(error), readings, options) if readings else error) from None
    if readings:
        voter = readings[0].keywords["annotator"]
        problem = (
            f'{table.source}: the rows of one sample differ in "{voter}" and in their labels. '
            "If they are votes, one annotator's mistake becomes a label."
        )
        warn_of_data(with_commands(problem, readings, options))
