import numpy as np
import pytest

from sb3_dueling.replay.sum_tree import SumTree, fill_leaves, find_leaves


def make_tree(priorities, capacity=None):
    tree = SumTree(capacity or len(priorities))
    tree.update(np.arange(len(priorities)), priorities)
    return tree


def find_leaf_indices(tree, targets):
    leaves = np.empty(len(targets), np.int64)
    find_leaves(tree.nodes, np.array(targets, np.float64), leaves)
    return leaves


def test_rounding_errors_do_not_accumulate():
    tree = make_tree([1, 1, 1, 1])
    tree.update([2], [1e17])
    tree.update([2], [1])
    assert tree.total == 4


def test_zero_priority_leaf_is_never_returned():
    tree = make_tree([0, 0.1, 0.2], capacity=8)
    assert find_leaf_indices(tree, [0, tree.total, np.nextafter(tree.total, 0)]).tolist() == [1, 2, 2]


def test_interval_edges():
    assert np.bincount(find_leaf_indices(make_tree([10, 5, 2]), np.arange(17))).tolist() == [10, 5, 2]


def test_capacity_one():
    tree = make_tree([3.0])
    assert tree.total == 3
    assert find_leaf_indices(tree, [0, 3]).tolist() == [0, 0]


def test_duplicate_indices_keep_total_consistent():
    tree = make_tree([1, 1, 1])
    tree.update([1, 1, 2], [5, 7, 2])
    assert tree.leaves.tolist() == [1, 7, 2]
    assert tree.total == 10


@pytest.mark.parametrize("capacity", [2, 3, 7, 64, 65, 1000])
def test_find_leaves_matches_cumulative_sum(capacity):
    rng = np.random.default_rng(capacity)
    tree = make_tree(np.ones(capacity))
    priorities = np.ones(capacity)
    for _ in range(20):
        indices = rng.integers(1, capacity, 9)
        new_priorities = rng.integers(0, 5, 9)
        tree.update(indices, new_priorities)
        priorities[indices] = new_priorities
        start, stop = sorted(rng.integers(capacity + 1, size=2))
        fill_leaves(tree.nodes, start, stop, 2.0)
        priorities[start:stop] = 2
        targets = rng.random(30) * priorities.sum()
        assert tree.total == priorities.sum()
        np.testing.assert_array_equal(
            find_leaf_indices(tree, targets), np.searchsorted(priorities.cumsum(), targets, side="right")
        )
