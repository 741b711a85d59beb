"""Selects actions from action scores: masking, greedy selection and exploration."""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from sb3_dueling.actions import ActionEncoding
from sb3_dueling.config import DQNConfig
from sb3_dueling.learners import Learner
from sb3_dueling.td import Array

if TYPE_CHECKING:
    from sb3_dueling.collection.exploration import Exploration


class Actor:
    """
    Selects actions for any batch of observations. Between ``begin_step`` and ``end_step`` it acts for the training envs:
    it applies their masks and uses per-env exploration state.
    """

    def __init__(self, actions: ActionEncoding, config: DQNConfig) -> None:
        self.actions = actions
        self.config = config
        self.n_envs = config.context.n_envs
        self.rng = np.random.default_rng()
        self.is_collecting = False
        self.step_masks: np.ndarray | None = None
        self._step_observations: Array = None

    @cached_property
    def exploration(self) -> "Exploration":
        from sb3_dueling.collection.exploration import Exploration  # deferred: predict() does not need Numba

        return Exploration(self.n_envs, self.actions.branch_offsets)

    def seed(self, seed: int | None) -> None:
        # Use a stream distinct from that of an env with the same seed. With no seed, derive one from NumPy's global RNG.
        self.rng = np.random.default_rng(np.random.randint(2**31, size=4) if seed is None else [seed, 1])

    def begin_step(self, raw_observations: Array, masks: np.ndarray | None) -> None:
        self.is_collecting = True
        self.step_masks = masks
        self._step_observations = raw_observations

    def end_step(self) -> None:
        self.is_collecting = False

    def sample_random_actions(self) -> np.ndarray:
        """Return a random legal action for each training env."""
        return self.select_actions(None, self.n_envs, self.step_masks, 1.0, None)

    def select_actions(
        self, batch: Array, n_rows: int, masks: np.ndarray | None, epsilon: float | None, compute_scores: Callable | None
    ) -> np.ndarray:
        """Return ε-greedy actions, or greedy ones if ``epsilon`` is None. ``compute_scores`` takes (batch, deterministic)."""
        actions = self.actions
        masks = actions.to_output_masks(masks)
        if epsilon == 1 or compute_scores is None:  # exploration overwrites every index
            indices = np.zeros(n_rows if actions.n_branches == 1 else (n_rows, actions.n_branches), np.int64)
        else:
            indices = actions.select_greedy_actions(compute_scores(batch, epsilon is None), masks)
        if epsilon is not None and self.is_collecting and n_rows == self.n_envs:
            self.exploration.explore(indices, epsilon, masks, self._step_observations, self.config, self.rng)
        elif epsilon:
            is_random = self.rng.random(indices.shape) < 1 - (1 - epsilon) ** (1 / actions.n_branches)
            if is_random.any():
                indices[is_random] = actions.select_greedy_actions(self.rng.random((n_rows, actions.n_outputs)), masks)[
                    is_random
                ]
        return actions.to_env(indices)

    def select_training_actions(
        self, learner: Learner, inputs: Array, raw_observations: Array, masks: np.ndarray | None, epsilon: float
    ) -> np.ndarray:
        """``select_actions`` for the training envs, without ``begin_step`` and ``end_step``."""
        masks = None if masks is None else self.actions.to_output_masks(masks)
        indices = learner.select_greedy_actions(inputs, masks)
        self.exploration.explore(indices, epsilon, masks, raw_observations, self.config, self.rng)
        return self.actions.to_env(indices)

    def state_dict(self) -> dict[str, Any]:
        return dict(rng=self.rng.bit_generator.state, known_states=self.exploration.get_count_table())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rng.bit_generator.state = state["rng"]
        vars(self).pop("exploration", None)
        self.exploration.load_count_table(state["known_states"])
