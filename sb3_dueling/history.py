"""The state of a policy with a ``history_length``: each env's earlier observations, and the actions taken in them."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch as th
from gymnasium import spaces
from numpy.typing import ArrayLike

from sb3_dueling.actions import ActionEncoding
from sb3_dueling.arrays import convert_like, get_array_module
from sb3_dueling.spaces import get_part, get_subspaces, join_parts
from sb3_dueling.type_aliases import Array, Observations

type State = tuple[np.ndarray, ...]

_EXAMPLE_LOOP = """
    state = None
    episode_start = np.ones(env.num_envs, bool)
    observation = env.reset()
    while True:
        action, state = model.predict(observation, state, episode_start, deterministic=True)
        observation, reward, episode_start, info = env.step(action)

With a Gymnasium env, pass `state=None, episode_start=True` after each reset, and then the returned `state`."""


class History:
    """
    Creates and advances a ``State``, which holds the ``length - 1`` steps before an observation, oldest first:

    - for each part of the observation, (batch, length - 1, *shape). Before an episode's start, the first observation repeats,
      since zeros would distort the statistics of a feature with a large offset.
    - then the actions, (batch, length - 1, action parts), counted from 1. Before an episode's start they are 0.

    No method modifies its arguments. ``restart`` and ``advance`` take arrays or tensors.
    """

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space, length: int) -> None:
        self.length = length
        self.subspaces = get_subspaces(observation_space)
        actions = ActionEncoding(action_space)
        self.action_offsets = 1 - actions.part_starts
        self.shapes = [(length - 1, *(space.shape or ())) for space in self.subspaces.values()]
        self.shapes.append((length - 1, len(actions.part_sizes)))

    def list_parts[T: Array](self, observations: T | Mapping[str, T]) -> list[T]:
        return [get_part(observations, key) for key in self.subspaces]

    def start(self, observations: Observations) -> State:
        """Return the state for observations that each begin an episode."""
        parts = [part[:, None].repeat(self.length - 1, 1) for part in self.list_parts(observations)]
        return *parts, np.zeros((len(parts[0]), *self.shapes[-1]), np.int64)

    def restart[T: (np.ndarray, th.Tensor)](
        self, state: Sequence[T], observations: T | Mapping[str, T], episode_starts: T
    ) -> tuple[T, ...]:
        """Apply ``start`` to the rows that the boolean ``episode_starts`` marks."""
        where = get_array_module(episode_starts).where
        initial_values = [*(part[:, None] for part in self.list_parts(observations)), 0]
        return tuple(
            where(episode_starts.reshape(-1, *[1] * (array.ndim - 1)), initial_value, array)
            for array, initial_value in zip(state, initial_values, strict=True)
        )

    def advance[T: (np.ndarray, th.Tensor)](
        self, state: Sequence[T], observations: T | Mapping[str, T], actions: T
    ) -> tuple[T, ...]:
        """Return the state after the env's ``actions`` were taken in ``observations``."""
        concatenate = get_array_module(actions).concatenate
        one_based_actions = actions.reshape(-1, len(self.action_offsets)) + convert_like(self.action_offsets, actions)
        latest_values: list[T] = self.list_parts(observations)
        latest_values.append(one_based_actions)
        return tuple(
            concatenate([array[:, 1:], latest[:, None]], 1) for array, latest in zip(state, latest_values, strict=True)
        )

    def map_observations(self, function: Callable[[Observations], Observations], state: State) -> State:
        observations = join_parts(dict(zip(self.subspaces, state[:-1], strict=True)))
        return *self.list_parts(function(observations)), state[-1]

    def resolve_state(
        self, state: State | None, episode_start: ArrayLike | None, observations: Observations, n_rows: int
    ) -> State:
        """Validate the arguments of ``predict``, and return the state that precedes ``observations``."""
        if state is None and episode_start is None:
            raise ValueError(
                f"With `history_length={self.length}`, an observation needs its `state` or its `episode_start`, "
                f"but both are None. Pass the state that predict() returns:\n{_EXAMPLE_LOOP}"
            )
        starts = None if episode_start is None else np.ravel(episode_start).astype(bool)
        if starts is not None and len(starts) not in (1, n_rows):
            raise ValueError(f"`episode_start` has {len(starts)} flags, but there are {n_rows} observations.")
        if state is None:
            if starts is None or not starts.all():
                raise ValueError(
                    f"With `history_length={self.length}`, `state=None` is valid only at the start of an episode, but "
                    f"`episode_start={episode_start!s}`. Pass the state that predict() returns:\n{_EXAMPLE_LOOP}"
                )
            return self.start(observations)
        expected_shapes = [(n_rows, *shape) for shape in self.shapes]
        actual_shapes = [getattr(array, "shape", None) for array in state] if isinstance(state, tuple | list) else type(state)
        if actual_shapes != expected_shapes:
            raise ValueError(
                f"`state` must be what predict() returned for the same {n_rows} env(s): a tuple of arrays with the shapes "
                f"{expected_shapes}. Got {actual_shapes}."
            )
        return self.restart(state, observations, starts) if starts is not None and starts.any() else tuple(state)
