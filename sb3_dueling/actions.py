"""How an env's actions map to the network's outputs."""

import math
from collections.abc import Callable
from itertools import accumulate, groupby
from operator import mul

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_dueling import td
from sb3_dueling.td import Array

MAX_FLAT_ACTIONS = 128
ActionSpace = spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary


class ActionEncoding:
    """
    An action has one or more parts, each with its choices. Masks and ``q_values`` concatenate all ``n_choices``.

    The network's ``n_outputs`` are divided at ``branch_offsets`` into one branch for each part, or one for all combinations.
    Internally, an action is a zero-based index into each branch: (batch,) for one branch, otherwise (batch, branches).
    The methods take arrays or tensors.

    :param max_flat_actions: Up to this many combinations, each has its own output
    """

    def __init__(self, space: spaces.Space, max_flat_actions: int = MAX_FLAT_ACTIONS) -> None:
        space = check_action_space(space)
        self.shape: tuple[int, ...] = space.shape or ()
        self.dtype = space.dtype
        self.is_discrete = isinstance(space, spaces.Discrete)
        self.part_sizes = _get_part_sizes(space)
        self.part_starts = np.zeros(len(self.part_sizes), np.int64) + np.ravel(getattr(space, "start", 0)).astype(np.int64)
        self._start = int(self.part_starts[0])
        self.part_offsets = np.cumsum([0, *self.part_sizes[:-1]])  # the index of each part's first choice
        self.is_flat = len(self.part_sizes) > 1 and all(
            count <= max_flat_actions for count in accumulate(self.part_sizes, mul)
        )
        self.branch_offsets = (0, *accumulate([math.prod(self.part_sizes)] if self.is_flat else self.part_sizes))
        self.n_outputs = self.branch_offsets[-1]
        self.n_choices = sum(self.part_sizes)
        self.n_branches = len(self.branch_offsets) - 1
        # The size and the number of branches in each run of equally large ones.
        self._branch_runs = [(size, len(list(run))) for size, run in groupby(np.diff(self.branch_offsets).tolist())]
        self.part_strides = np.ones(len(self.part_sizes), np.int64)  # within the part's branch
        if self.is_flat:
            self._combinations = np.array(list(np.ndindex(*self.part_sizes)))  # (n_outputs, parts)
            self.part_strides = np.array([math.prod(self.part_sizes[part + 1 :]) for part in range(len(self.part_sizes))])

    def to_env(self, indices: Array) -> Array:
        if self.is_discrete:
            return indices + self._start if self._start else indices
        actions = (self.to_parts(indices) + _convert_like(self.part_starts, indices)).reshape(-1, *self.shape)
        return actions.astype(self.dtype) if isinstance(actions, np.ndarray) else actions

    def to_parts(self, indices: Array) -> Array:
        """Return each part's zero-based choice, with shape (batch, parts)."""
        return (
            _convert_like(self._combinations, indices)[indices] if self.is_flat else indices.reshape(-1, len(self.part_sizes))
        )

    def from_env(self, actions: Array) -> Array:
        if len(self.part_sizes) == 1:
            return actions.reshape(-1) - self._start if self._start else actions.reshape(-1)
        parts = actions.reshape(-1, len(self.part_sizes)) - _convert_like(self.part_starts, actions)
        return (parts * _convert_like(self.part_strides, actions)).sum(1) if self.is_flat else parts

    def to_output_masks(self, masks: Array | None) -> Array | None:
        """Convert masks over choices, (batch, n_choices), to masks over outputs, (batch, n_outputs)."""
        if masks is None or not self.is_flat:
            return masks
        legal = masks[:, _convert_like(self._combinations + self.part_offsets, masks)].all(2)
        return np.ascontiguousarray(legal) if isinstance(legal, np.ndarray) else legal  # avoids a Numba recompilation

    def one_hot_encode(self, indices: np.ndarray) -> np.ndarray:
        """Return a boolean array of shape (batch, n_outputs), with one True per branch."""
        one_hot = np.zeros((len(indices), self.n_outputs), bool)
        np.put_along_axis(one_hot, indices.reshape(len(indices), -1) + self.branch_offsets[:-1], True, axis=1)
        return one_hot

    def select_greedy_actions(self, scores: Array, masks: Array | None = None) -> Array:
        """Return the best legal action. ``scores`` and ``masks`` have shape (batch, n_outputs)."""
        if self.n_branches == 1:
            return td.select_greedy_actions(scores, masks)
        if masks is not None and masks.shape != scores.shape:  # one mask for all rows
            masks = np.broadcast_to(masks, scores.shape) if isinstance(masks, np.ndarray) else masks.expand_as(scores)
        return self.map_branches(td.select_greedy_actions, scores, masks)

    def compute_choice_values(self, q_values: th.Tensor) -> th.Tensor:
        """Return each choice's Q-value, maximized over the other parts: (batch, n_outputs) -> (batch, n_choices)."""
        if self.is_flat:
            shapes = [
                (-1, self.n_outputs // (size * stride), size, stride)
                for size, stride in zip(self.part_sizes, self.part_strides.tolist(), strict=True)
            ]
            return th.cat([q_values.reshape(shape).amax((1, 3)) for shape in shapes], 1)
        if self.n_branches == 1:
            return q_values
        maxima = self.map_branches(lambda branch: branch.amax(1), q_values)
        gaps = self.map_branches(lambda branch: branch - branch.amax(1, keepdim=True), q_values)
        return (maxima.sum(1, keepdim=True) + gaps) / self.n_branches

    def map_branches(self, function: Callable, *arrays: Array, actions: Array | None = None) -> Array:
        """
        Apply ``function`` to each branch, and concatenate each row's results. Equally large branches share one call.

        :param function: Takes a (rows, branch size) part of each array, then any actions as (rows,)
        :param arrays: Each (batch, n_outputs), or None
        :param actions: (batch, branches)
        """
        results = []
        start = first_branch = 0
        for size, count in self._branch_runs:
            columns = slice(start, start + size * count)
            parts = [None if array is None else array[:, columns].reshape(-1, size) for array in arrays]
            if actions is not None:
                parts.append(actions[:, first_branch : first_branch + count].reshape(-1))
            result = function(*parts)
            results.append(result.reshape(-1, count * math.prod(result.shape[1:])))
            start = columns.stop
            first_branch += count
        if len(results) == 1:
            return results[0]
        return np.concatenate(results, 1) if isinstance(results[0], np.ndarray) else th.cat(results, 1)


def check_action_space(space: spaces.Space) -> ActionSpace:
    if not isinstance(space, ActionSpace):
        hint = (
            "Wrap the env in gymnasium.wrappers.DiscretizeAction(env, bins=5, multidiscrete=True)"
            if isinstance(space, spaces.Box)
            else "Map integers to the actions with a gymnasium.ActionWrapper"
        )
        raise ValueError(f"action_space={space} must be Discrete, MultiDiscrete or MultiBinary. {hint}.")
    return space


def count_choices(space: spaces.Space) -> int:
    """Return the number of flags in a mask."""
    return sum(_get_part_sizes(check_action_space(space)))


def _get_part_sizes(space: ActionSpace) -> list[int]:
    if isinstance(space, spaces.Discrete):
        return [int(space.n)]
    if isinstance(space, spaces.MultiBinary):
        return [2] * math.prod(space.shape)
    return space.nvec.ravel().tolist()


def _convert_like(constant: np.ndarray, values: Array) -> Array:
    return constant if isinstance(values, np.ndarray) else th.as_tensor(constant, device=values.device)
