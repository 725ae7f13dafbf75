import numpy as np
import pytest

from raymiml.imimlc import coding


def naive_code(subtasks, n_labels):
    columns = []
    for subtask in subtasks:
        for positive in subtask:
            columns.append(
                [1 if c == positive else -1 if c in subtask else 0 for c in range(n_labels)]
            )
    return np.array(columns).T


@pytest.fixture
def subtasks():
    return coding.draw_subtasks(7, 3, 6, np.random.default_rng(0))


@pytest.mark.parametrize(("n_labels", "k", "d"), [(7, 3, 3), (5, 3, 10), (4, 4, 1), (40, 2, 20)])
def test_subtasks_are_distinct_and_cover_every_label(n_labels, k, d):
    for seed in range(10):
        drawn = coding.draw_subtasks(n_labels, k, d, np.random.default_rng(seed))
        assert drawn.shape == (d, k)
        assert len({frozenset(row) for row in drawn if len(set(row)) == k}) == d
        assert set(drawn.ravel()) == set(range(n_labels))


def test_sizes_are_brought_to_what_the_labels_allow():
    assert coding.feasible_size(5, 3, 20) == (3, 10)
    assert coding.feasible_size(2, 6, 8) == (2, 1)
    assert coding.feasible_size(10, 3, 1) == (3, 4)


def test_code_matrix_is_one_against_all_inside_each_subtask(subtasks):
    np.testing.assert_array_equal(
        coding.code_matrix(subtasks, 7).toarray(), naive_code(subtasks, 7)
    )


def test_column_targets_equal_a_loop(subtasks):
    Y = np.random.default_rng(1).choice([0, 1, np.nan], (200, 7), p=[0.7, 0.2, 0.1])
    targets = coding.column_targets(Y, subtasks)
    for column, codeword in enumerate(naive_code(subtasks, 7).T):
        for bag, labels in enumerate(Y):
            positive = labels[codeword == 1][0]
            negative = positive == 0 and (1 in labels[codeword == -1] or 1 not in labels)
            assert targets[column, bag] == (1 if positive == 1 else -1 if negative else 0)


def test_soft_labels_are_equations_2_and_3(subtasks):
    margins = np.random.default_rng(2).normal(size=(20, subtasks.size))
    soft = coding.soft_labels(margins, coding.code_matrix(subtasks, 7))
    for bag, signs in enumerate(np.sign(margins)):
        for label, codeword in enumerate(naive_code(subtasks, 7)):
            n_zeros = sum(codeword == 0)
            valid_distance = sum(codeword != signs) - n_zeros
            assert soft[bag, label] == pytest.approx(1 - valid_distance / (subtasks.size - n_zeros))
