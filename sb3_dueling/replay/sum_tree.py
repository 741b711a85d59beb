"""A sum tree in one flat array: node n has the children 2n and 2n + 1, and the leaves fill the second half."""

import numpy as np

from sb3_dueling.jit import exact_kernel


class SumTree:
    """Finds the index at a given cumulative mass, and changes masses, in logarithmic time."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.nodes = np.zeros(2 << (capacity - 1).bit_length())

    @property
    def total(self) -> float:
        return self.nodes[1]

    @property
    def leaves(self) -> np.ndarray:
        return self.nodes[len(self.nodes) // 2 :][: self.capacity]

    def update(self, indices: np.ndarray, masses: np.ndarray) -> None:
        """Set leaves, which must exist. Where an index repeats, its last mass is kept."""
        update_leaves(self.nodes, np.asarray(indices, np.int64), np.asarray(masses, np.float64))


@exact_kernel
def update_leaves(nodes: np.ndarray, indices: np.ndarray, masses: np.ndarray) -> None:
    first_leaf = len(nodes) // 2
    for item in range(len(indices)):
        nodes[first_leaf + indices[item]] = masses[item]
    # Level by level, so that the batch's cache misses overlap. Parents are recomputed, so no rounding accumulates.
    shift = 1
    while first_leaf >> shift:
        for index in indices:
            node = np.uint64((first_leaf + index) >> shift)
            nodes[node] = nodes[node + node] + nodes[node + node + np.uint64(1)]
        shift += 1


@exact_kernel
def fill_leaves(nodes: np.ndarray, start: int, stop: int, mass: float) -> None:
    """Give the leaves from ``start`` to ``stop`` one mass."""
    first_node = len(nodes) // 2 + start
    last_node = len(nodes) // 2 + stop - 1
    for node in range(first_node, last_node + 1):
        nodes[node] = mass
    while first_node > 1 and start < stop:
        first_node //= 2
        last_node //= 2
        for node in range(first_node, last_node + 1):
            nodes[node] = nodes[2 * node] + nodes[2 * node + 1]


@exact_kernel
def find_leaves(nodes: np.ndarray, targets: np.ndarray, leaves: np.ndarray) -> None:
    """For each target in [0, total], the leaf whose interval holds it, which is never an empty one. Overwrites ``targets``."""
    first_leaf = len(nodes) // 2
    leaves.fill(1)
    width = 1
    while width < first_leaf:
        for item in range(len(targets)):
            left_child = np.uint64(2 * leaves[item])
            is_right_child = (targets[item] >= nodes[left_child]) & (nodes[left_child + np.uint64(1)] > 0)
            targets[item] -= nodes[left_child] * is_right_child
            leaves[item] = 2 * leaves[item] + is_right_child
        width *= 2
    for item in range(len(leaves)):
        leaves[item] -= first_leaf
