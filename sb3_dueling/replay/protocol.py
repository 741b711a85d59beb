"""The interface between a learner and the data that it trains on."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
from stable_baselines3.common.vec_env import VecNormalize

from sb3_dueling.batch import Batch

# Takes a batch's TD errors and its off-policy flags, both (batch,). The call may come after further transitions were stored.
PriorityUpdate = Callable[[np.ndarray, np.ndarray], None]


class WindowColumns(NamedTuple):
    """What n-step returns are computed from. The arrays are flat, and an optional one that is unused is empty."""

    rewards: np.ndarray
    dones: np.ndarray
    timeouts: np.ndarray
    discontinuities: np.ndarray  # True where the env's next row does not continue this one
    off_policy: np.ndarray  # True where a transition may begin a window, but not continue one
    turn_passed: np.ndarray  # True where the opponent acts next, which negates the later rewards and the discount (negamax)
    n_envs: int
    last_row: int  # the row that was written last
    gamma: float
    reward_baseline: float  # subtracted from each reward


class ReplayArrays(NamedTuple):
    """A prioritized buffer as a kernel reads it. The first axis of each array is the index ``row * n_envs + env``."""

    observations: tuple[tuple[np.ndarray, np.ndarray], ...]  # each part's observations and next observations, flattened
    actions: np.ndarray
    masks: np.ndarray  # empty if the env has none
    next_masks: np.ndarray
    windows: WindowColumns
    n_steps: int
    sum_tree: np.ndarray
    alpha: float
    beta: float
    eps: float


class ReplaySource(Protocol):
    """Implemented by ``PrioritizedReplayBuffer``, ``ReplayBufferAdapter``, ``MixedReplaySampler`` and ``ClippedReplay``."""

    def sample_batch(
        self, batch_size: int, env: VecNormalize | None, rng: np.random.Generator
    ) -> tuple[Batch, PriorityUpdate]:
        """Return a batch with n-step returns and importance weights, and the function that updates its priorities."""
        ...


def skip_priority_update(td_errors: np.ndarray, off_policy: np.ndarray) -> None:
    """The ``PriorityUpdate`` of a source that has no priorities."""
