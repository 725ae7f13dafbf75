import numpy as np
import pytest

from raymiml.evaluation.splits import stratified_split

SHARES = np.array([0.6, 0.2, 0.2])


def long_tailed(seed):
    return np.random.default_rng(seed).random((600, 12)) < 0.5 * 0.7 ** np.arange(12)


def counts(Y, parts):
    return np.array([Y[parts == part].sum(axis=0) for part in range(3)])


@pytest.mark.parametrize("seed", range(5))
def test_every_label_gets_its_share_of_each_part(seed):
    Y = long_tailed(seed)
    parts = stratified_split(Y, SHARES, np.random.default_rng(seed))
    assert np.bincount(parts).tolist() == [360, 120, 120]
    assert np.abs(counts(Y, parts) - np.outer(SHARES, Y.sum(axis=0))).max() <= 2.5


@pytest.mark.parametrize("seed", range(5))
def test_groups_stay_whole_and_a_label_of_few_groups_reaches_every_part(seed):
    Y, groups = long_tailed(seed), np.arange(600) % 30
    Y[:, -1] = groups < 5
    parts = stratified_split(Y, SHARES, np.random.default_rng(seed), groups.astype(str))
    assert all(len(set(parts[groups == group])) == 1 for group in range(30))
    assert counts(Y, parts)[:, -1].tolist() == [60, 20, 20]
    assert np.bincount(parts).tolist() == [360, 120, 120]


def test_the_seed_decides_the_split():
    first, again, other = (
        stratified_split(long_tailed(0), SHARES, np.random.default_rng(seed)) for seed in (1, 1, 2)
    )
    assert (first == again).all()
    assert (first != other).mean() > 0.3


def test_no_part_is_empty_unless_its_share_is_zero():
    rng = np.random.default_rng(0)
    assert set(stratified_split(np.ones((3, 1)), [0.9, 0.05, 0.05], rng)) == {0, 1, 2}
    assert set(stratified_split(np.ones((9, 1)), [0.8, 0, 0.2], rng)) == {0, 2}
    with pytest.raises(ValueError, match="2 groups cannot fill 3 parts"):
        stratified_split(np.ones((4, 1)), SHARES, rng, list("aabb"))
