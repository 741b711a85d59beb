"""Third-party envs, adapted to Gymnasium and MlpPolicy. bsuite and MiniGrid are imported lazily."""

from importlib import import_module

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import FlattenObservation, TransformObservation, TransformReward

from . import pixels


def make_large_reward_cartpole():
    return TransformReward(gym.make("CartPole-v1"), lambda reward: 1000 * reward)


class RewardOutlier(gym.Wrapper):
    """Step 500 pays a million."""

    n_steps = 0

    def step(self, action):
        observation, reward, *others = super().step(action)
        self.n_steps += 1
        return observation, 1e6 if self.n_steps == 500 else reward, *others


def make_outlier_cartpole():
    return RewardOutlier(gym.make("CartPole-v1"))


class TerminalReward(gym.Wrapper):
    """A step that terminates the episode pays ``reward``."""

    def __init__(self, env, reward):
        super().__init__(env)
        self.reward = reward

    def step(self, action):
        observation, reward, terminated, *others = super().step(action)
        return observation, self.reward if terminated else reward, terminated, *others


def make_terminal_reward_env(name, reward):
    return TerminalReward(gym.make(name), reward)


def make_integer_cartpole():
    space = spaces.Box(-100_000, 100_000, (4,), np.int32)
    return TransformObservation(gym.make("CartPole-v1"), lambda state: np.rint(1000 * state).astype(np.int32), space)


def make_blackjack():
    env = gym.make("Blackjack-v1")  # SB3 does not support Tuple spaces
    return TransformObservation(env, np.array, spaces.MultiDiscrete([subspace.n for subspace in env.observation_space]))


def make_minigrid(name):
    """Return the env with its 7 x 7 x 3 view, as 147 bytes."""
    return FlattenObservation(pixels.make_minigrid(name))


class Bsuite(gym.Env):
    """
    ``factory`` is a name inside bsuite. It takes its seed when it is built, so a seeded reset rebuilds it.

    Where bsuite counts regret, the score is the negative regret, which excludes the reward noise.
    """

    def __init__(self, factory, takes_seed=True, **options):
        module, name = f"bsuite.{factory}".rsplit(".", 1)
        self.factory = getattr(import_module(module), name)
        self.takes_seed = takes_seed
        self.options = options
        self.inner = self._build(None)
        self.observation_space = spaces.Box(-np.inf, np.inf, (int(np.prod(self.inner.observation_spec().shape)),), np.float32)
        self.action_space = spaces.Discrete(self.inner.action_spec().num_values)

    def _build(self, seed):
        return self.factory(**self.options, **(dict(seed=seed) if self.takes_seed else {}))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.inner = self._build(seed)
        return self.inner.reset().observation.flatten(), {}

    def step(self, action):
        regret = self.inner.bsuite_info().get("total_regret")
        step = self.inner.step(int(action))
        info = {} if regret is None else dict(score=regret - self.inner.bsuite_info()["total_regret"])
        return step.observation.flatten(), float(step.reward), step.last(), False, info
