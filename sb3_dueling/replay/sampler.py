"""Proportional prioritization (Schaul et al. 2016): index i is sampled with a mass of (|TD error| + eps)^alpha."""

import math

import numpy as np
from numba import float32, float64, int64

from sb3_dueling.jit import exact_kernel, shared_kernel
from sb3_dueling.replay.sum_tree import SumTree, fill_leaves, find_leaves, update_leaves


class PriorityError(ValueError):
    """Kernels cannot format a message, so it takes a TD error, its index and the number of stored transitions."""

    def __str__(self) -> str:
        td_error, index, n_stored = self.args
        if not 0 <= index < n_stored:
            return f"The index {index} is not within the {n_stored} stored transitions."
        return f"Priorities must be finite, but (|TD error| + eps) ** alpha is NaN or overflows for the TD error {td_error}."


class PrioritizedSampler:
    """The sampling distribution over ``capacity`` indices. New transitions get the maximum priority seen so far."""

    def __init__(self, capacity: int, alpha: float, eps: float) -> None:
        self._tree = SumTree(capacity)
        self._pending_start = self._pending_stop = 0  # new indices, which are inserted together when the tree is next read
        self.alpha = alpha
        self.eps = eps
        self.max_priority = 1.0  # before alpha is applied

    @property
    def tree(self) -> SumTree:
        if self._pending_start != self._pending_stop:
            self._insert_pending()
        return self._tree

    def add(self, start: int, count: int) -> None:
        if start != self._pending_stop:
            self._insert_pending()
            self._pending_start = start
        self._pending_stop = start + count

    def remove(self, indices: np.ndarray) -> None:
        """Exclude ``indices`` from sampling until they are added again."""
        self.tree.update(indices, np.zeros(len(indices)))

    def _insert_pending(self) -> None:
        fill_leaves(self._tree.nodes, self._pending_start, self._pending_stop, self.max_priority**self.alpha)
        self._pending_start = self._pending_stop

    def update(self, indices: np.ndarray, td_errors: np.ndarray, n_stored: int) -> None:
        max_priority = update_priorities(self.tree.nodes, indices, td_errors, self.alpha, self.eps, n_stored)
        self.max_priority = max(self.max_priority, max_priority)

    def sample_indices(self, uniforms: np.ndarray, beta: float) -> tuple[np.ndarray, np.ndarray]:
        """Return one index from each of ``len(uniforms)`` equal strata, and importance weights with a maximum of 1."""
        indices = np.empty(len(uniforms), np.int64)
        weights = np.empty(len(uniforms), np.float32)
        sample_stratified(self.tree.nodes, uniforms, beta, indices, weights)
        return indices, weights

    def compute_importance_weights(self, indices: np.ndarray, beta: float) -> np.ndarray:
        weights = np.empty(len(indices), np.float32)
        _compute_importance_weights(self.tree.nodes, indices, beta, weights)
        return weights

    def set_alpha(self, alpha: float, n_stored: int) -> None:
        """Rescale the stored masses. With a previous alpha of 0 they hold no information, and stay equal."""
        masses = self.tree.leaves[:n_stored]  # this also inserts the pending indices, with the previous alpha
        if self.alpha > 0:
            self.tree.update(np.arange(n_stored), np.where(masses > 0, masses ** (alpha / self.alpha), 0))
        self.alpha = alpha

    def rescale(self, factor: float, n_stored: int) -> None:
        """Multiply all priorities by ``factor``, after the unit of the TD errors has changed."""
        self.tree.update(np.arange(n_stored), self.tree.leaves[:n_stored] * factor**self.alpha)
        self.max_priority *= factor

    def compute_effective_size(self, n_stored: int) -> float:
        """The effective sample size: total^2 / the sum of squared masses."""
        return float(self.tree.total**2 / np.square(self.tree.leaves[:n_stored]).sum())

    def state_dict(self, n_stored: int) -> dict:
        return dict(masses=self.tree.leaves[:n_stored], max_priority=self.max_priority)

    def load_state_dict(self, state: dict) -> None:
        self.tree.update(np.arange(len(state["masses"])), state["masses"])
        self.max_priority = state["max_priority"]


@exact_kernel
def _compute_importance_weights(nodes: np.ndarray, indices: np.ndarray, beta: float, weights: np.ndarray) -> None:
    leaves = nodes[len(nodes) // 2 :]
    min_mass = np.inf
    for index in indices:
        min_mass = min(min_mass, leaves[index])
    for item in range(len(indices)):
        weights[item] = (min_mass / leaves[indices[item]]) ** beta  # N and the total cancel in (N * P)^-beta / its maximum


@exact_kernel
def update_priorities(
    nodes: np.ndarray, indices: np.ndarray, td_errors: np.ndarray, alpha: float, eps: float, n_stored: int
) -> float:
    """Return the maximum priority, or raise ``PriorityError`` with the tree unchanged."""
    masses = np.empty(len(indices), np.float64)
    max_priority = 0.0
    for item in range(len(indices)):
        priority = abs(np.float64(td_errors[item])) + eps
        masses[item] = priority**alpha
        max_priority = max(max_priority, priority)
        # Not isfinite(), which is optimized away for a sum when this inherits a calling kernel's fastmath flags.
        if not (0 <= indices[item] < n_stored and priority + masses[item] * n_stored < math.inf):
            raise PriorityError(td_errors[item], indices[item], n_stored)
    update_leaves(nodes, indices, masses)
    return max_priority


@shared_kernel(float64[::1], float64[::1], float64, int64[::1], float32[::1], decorator=exact_kernel)
def sample_stratified(nodes: np.ndarray, uniforms: np.ndarray, beta: float, indices: np.ndarray, weights: np.ndarray) -> None:
    if not nodes[1] > 0:
        raise ValueError("Every stored transition has priority 0: set `prioritized_replay_eps` above 0.")
    count = len(uniforms)
    for item in range(count):
        uniforms[item] = (item + uniforms[item]) * nodes[1] / count
    find_leaves(nodes, uniforms, indices)
    _compute_importance_weights(nodes, indices, beta, weights)
