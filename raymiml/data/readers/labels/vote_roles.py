"""Find the columns of a table with a row per vote, and refuse votes that are not weighed."""

import re
from collections.abc import Sequence
from itertools import islice

import numpy as np

from raymiml.data.label_lists import spelling_key
from raymiml.data.readers.ambiguity import Reading, ambiguity
from raymiml.data.readers.bag_rows import factorize, joint_codes, n_distinct_per_code
from raymiml.data.readers.labels.label_cells import is_vote_column, lists_names
from raymiml.data.readers.options import NO_ANNOTATOR, ReadOptions
from raymiml.data.readers.tables import usual_names as usual
from raymiml.data.readers.tables.column import Column
from raymiml.data.readers.tables.table import Table

# Like a time, these say where in its sample a row belongs.
_PLACE = re.compile(
    r"(second|sec|minute|frame|window|segment|instance|call|selection|index)s?(_?(id|no|number))?"
)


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


def annotators_of(column: Column) -> tuple[np.ndarray, list[str]]:
    """Give each row's annotator as a code, and the names. Spellings of one become the first."""
    codes, texts = column.factorized
    merged = factorize(list(map(spelling_key, texts)))[0]
    return merged[codes], [texts[n] for n in np.unique(merged, return_index=True)[1]]


def refuse_votes(
    table: Table, key: str | None, labels: Sequence[str], options: ReadOptions
) -> None:
    """Refuse to join a sample's rows if they look like votes, as one slip would become a label.

    key: the column that says which sample a row belongs to.
    """
    if not (key and options.may_hold_votes) or table[key].is_unique:
        return
    readings = vote_readings(table, key, labels, options)
    if not readings and len(labels) == 1 and table[labels[0]].is_lists:
        n_lists = n_distinct_per_code(_answer_codes(table[labels[0]]), table[key].factorized[0])
        if np.mean(n_lists > 1) < 1 / 3 or _are_events(table, key, labels):
            return
    elif not readings:
        return
    problem = (
        f"{table.source}: the rows of one sample disagree on its labels, as the votes of several "
        "annotators do. To weigh them, name the column that says who voted with --annotator."
    )
    joined = Reading("every label that any row gives", {"annotator": NO_ANNOTATOR})
    raise ambiguity(problem, [*readings, joined], options)


def vote_readings(
    table: Table, key: str | None, labels: Sequence[str], options: ReadOptions
) -> list[Reading]:
    """Offer to read rows as votes, by each column whose annotators disagree on some sample."""
    if options.annotator or not (options.may_hold_votes and key and labels) or table[key].is_unique:
        return []
    samples, said = table[key].factorized[0], with_vote_column(table, list(labels))
    answers = joint_codes(samples, *(_answer_codes(table[name]) for name in said))
    others = [column for name, column in table.columns.items() if name not in (key, *said)]
    voters = [column for column in others if usual.is_named(column.name, usual.ANNOTATORS)]
    if not voters:
        # Among rows of calls or boxes, it takes three names per sample to suggest voters.
        are_events = _are_events(table, key, said)
        others = [c for c in others if c.is_text or not (are_events or c.is_fractional)]
        voters = [c for c in others if _acts_as_voter(c, samples, answers, 2 + are_events)]

    def disagree(voter: Column) -> bool:
        codes = annotators_of(voter)[0]
        n_voters = n_distinct_per_code(codes, samples)[samples]
        return bool((n_distinct_per_code(codes, answers)[answers] < n_voters).any())

    return [
        Reading(f'the votes of the annotators in "{voter.name}"', {"annotator": voter.name})
        for voter in filter(disagree, voters)
    ]


def _answer_codes(column: Column) -> np.ndarray:
    """Give each row a code that it shares with those that list the same names, in any order."""
    codes, texts = column.factorized
    names = (map(spelling_key, re.findall(r"""[^;|,'"\[\]]+""", text)) for text in texts)
    return np.asarray(factorize([frozenset(row) - {""} for row in names])[0][codes])


def _are_events(table: Table, key: str, labels: Sequence[str]) -> bool:
    """Tell whether a sample's rows differ in a place, or in three numbers, as calls or boxes do."""
    numbers = (c for name, c in table.columns.items() if c.is_numeric and name not in labels)
    varying = list(islice((c for c in numbers if not c.is_constant_within(table[key])), 3))
    has_place = any(usual.is_named(c.name, usual.TIMES, _PLACE) for c in varying)
    return table.is_events or has_place or len(varying) == 3


def _acts_as_voter(column: Column, samples: np.ndarray, answers: np.ndarray, n_least: int) -> bool:
    """Tell whether a column's values behave as annotators do, whatever it is called.

    They recur, and most samples have `n_least` of them. Each gives an answer once, and some agree.
    """
    if column.is_nested or usual.is_named(column.name, usual.TIMES, usual.LABEL_WORD, _PLACE):
        return False
    codes = column.factorized[0]
    if 3 * len(column.distinct) > 2 * len(codes):
        return False
    if np.median(n_distinct_per_code(codes, samples)) < n_least:
        return False
    n_votes, n_answers = joint_codes(answers, codes).max() + 1, answers.max() + 1
    return bool(n_votes > 0.9 * len(codes) and n_answers < 0.9 * n_votes)
