"""Binary classification of a stream of independent rows. The score is the accuracy."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Rows(gym.Env):
    """
    A hyperplane separates the classes. The reward is 1 if correct, else -1. Episodes are truncated after 100 rows.

    ``steps`` counts over all episodes. If the distribution depends on it, evaluation starts at a later ``steps``.
    """

    WEIGHTS = np.array([1.0, -2.0, 0.5, 1.5, -1.0, 0.0, 0.0, 0.0])
    LENGTH = 100
    observation_space = spaces.Box(-np.inf, np.inf, (8,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, steps=0):
        self.steps = steps

    def get_features(self):
        return self.row

    def get_best_action(self):
        return int(self.row @ self.WEIGHTS > 0)

    def get_reward_scale(self):
        return 1.0

    def _next_row(self):
        self.row = self.np_random.standard_normal(len(self.WEIGHTS))
        return np.array(self.get_features(), self.observation_space.dtype)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode_steps = 0
        return self._next_row(), {}

    def step(self, action):
        is_correct = bool(action == self.get_best_action())
        reward = self.get_reward_scale() if is_correct else -self.get_reward_scale()
        self.steps += 1
        self.episode_steps += 1
        is_single_step = self.LENGTH == 1
        return (
            self._next_row(),
            reward,
            is_single_step,
            not is_single_step and self.episode_steps == self.LENGTH,
            dict(score=is_correct / self.LENGTH),
        )


class UnixTime(Rows):
    """One row per episode: a clock read ten times a second, and a signal that is mostly within ±1e-6."""

    WEIGHTS = np.ones(1)
    LENGTH = 1
    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)

    def get_features(self):
        return 1.7e9 + self.steps / 10, 5e-7 * self.row[0]


class FaultySensors(Rows):
    """One row per episode, from two sensors. One reads -9999 at step 100. The other has size 1e-4 until step 3,000, then 1."""

    WEIGHTS = np.ones(2)
    LENGTH = 1
    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float32)

    def _next_row(self):
        self.row = self.np_random.standard_normal(2) * (1, 1e-4 if self.steps < 3000 else 1)
        return np.array((-9999 if self.steps == 100 else self.row[0], self.row[1]), np.float32)


class LateRewards(Rows):
    """One row per episode. The reward scale is 0, then 0.01, then 100 with new weights. A flag indicates the weights."""

    WEIGHTS = np.array([1.0, 1.0, 0.0])
    LATE_WEIGHTS = np.array([0.0, -1.0, 1.0])
    LENGTH = 1
    SMALL_REWARD_STEP = 3000
    LARGE_REWARD_STEP = 8000
    observation_space = spaces.Box(-np.inf, np.inf, (4,), np.float32)

    def get_features(self):
        return *self.row, self.steps >= self.LARGE_REWARD_STEP

    def get_best_action(self):
        return int(self.row @ (self.WEIGHTS if self.steps < self.LARGE_REWARD_STEP else self.LATE_WEIGHTS) > 0)

    def get_reward_scale(self):
        return 0.0 if self.steps < self.SMALL_REWARD_STEP else 0.01 if self.steps < self.LARGE_REWARD_STEP else 100.0


class LargePenalty(Rows):
    """One row per episode, with a third action that costs 10,000."""

    WEIGHTS = np.ones(2)
    LENGTH = 1
    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float32)
    action_space = spaces.Discrete(3)

    def step(self, action):
        observation, reward, *others = super().step(action)
        return observation, -1e4 if action == 2 else reward, *others


class OffsetFeature(Rows):
    """One row per episode, whose only feature is 1.7e9 + 10 x."""

    WEIGHTS = np.ones(1)
    LENGTH = 1
    observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float64)

    def get_features(self):
        return 1.7e9 + 10 * self.row


class LevelShift(Rows):
    """One row per episode. The mean of one of its two features moves by 10,000 at step 2,000."""

    WEIGHTS = np.ones(2)
    LENGTH = 1
    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float32)

    def get_features(self):
        return self.row[0] + 1e4 * (self.steps >= 2000), self.row[1]


class Magnitudes(Rows):
    """One row per episode, whose only feature is 1 or 50 in one class, and 2 or 500 in the other."""

    WEIGHTS = np.array([1.0, 0.0])
    LENGTH = 1
    observation_space = spaces.Box(0, 500, (1,), np.float32)

    def get_features(self):
        return [((1, 2), (50, 500))[int(self.row[1] > 0)][self.get_best_action()]]
