"""Small envs, models and buffers that the tests share."""

import copy
from importlib.util import find_spec
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_dueling import DuelingDoubleDQN, PrioritizedReplayBuffer

HAS_LZ4 = find_spec("lz4") is not None
requires_lz4 = pytest.mark.skipif(not HAS_LZ4, reason="needs lz4")
FIXTURES = Path(__file__).parent / "fixtures"
SCALAR = spaces.Box(-np.inf, np.inf, (1,), np.float32)
VECTOR = spaces.Box(-1, 1, (3,), np.float32)
IMAGE = spaces.Box(0, 255, (36, 36, 1), np.uint8)
SPACES = dict(
    box=VECTOR,
    matrix=spaces.Box(-1, 1, (2, 3), np.float64),
    discrete=spaces.Discrete(5),
    multi_discrete=spaces.MultiDiscrete([3, 4]),
    multi_binary=spaces.MultiBinary(4),
    dict=spaces.Dict(a=VECTOR, b=spaces.Discrete(3), c=spaces.MultiDiscrete([2, 2])),
    image=IMAGE,
    dict_image=spaces.Dict(a=VECTOR, picture=IMAGE),
    board=spaces.Box(0, 1, (5, 4, 2), bool),
)


class RandomEnv(gym.Env):
    """Random observations from any space. An episode terminates at random, or is truncated after ``limit`` steps."""

    def __init__(self, observation_space=VECTOR, action_space=None, limit=7):
        self.observation_space = copy.deepcopy(observation_space)
        self.action_space = spaces.Discrete(3) if action_space is None else action_space
        self.limit = limit
        self.actions = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        self.steps = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.actions.append(np.asarray(action).tolist())
        self.steps += 1
        reward = float(self.np_random.normal() + np.sum(action))
        return self.observation_space.sample(), reward, bool(self.np_random.random() < 0.1), self.steps >= self.limit, {}


class Counter(gym.Env):
    """At step t of episode e, the observation is 100 e + t and the reward is ``rewards(e, t)``."""

    observation_space = SCALAR
    action_space = spaces.Discrete(2)

    def __init__(self, length=10, rewards=None, time_limit=False, first_episode=1):
        self.length = length
        self.rewards = rewards
        self.time_limit = time_limit
        self.episode = first_episode - 1

    def reset(self, *, seed=None, options=None):
        self.episode = self.episode + 1
        self.steps = 0
        return self.observe(), {}

    def observe(self):
        return np.array([100 * self.episode + self.steps], np.float32)

    def step(self, action):
        self.steps += 1
        reward = self.rewards(self.episode, self.steps) if self.rewards else float(action == (self.episode + self.steps) % 2)
        is_last_step = self.steps == self.length
        return self.observe(), reward, is_last_step and not self.time_limit, is_last_step and self.time_limit, {}


class StochasticExtractor(BaseFeaturesExtractor):
    """An extractor with BatchNorm and Dropout."""

    def __init__(self, observation_space):
        super().__init__(observation_space, 8)
        self.layers = nn.Sequential(nn.Linear(observation_space.shape[0], 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.ReLU())

    def forward(self, observations):
        return self.layers(observations)


def get_policy_name(space):
    if isinstance(space, spaces.Dict):
        return "MultiInputPolicy"
    return {IMAGE.shape: "CnnPolicy", SPACES["board"].shape: "GridPolicy"}.get(space.shape, "MlpPolicy")


def make_small_model(env=None, algorithm=DuelingDoubleDQN, **settings):
    """Return a small model, with explicit values for all settings that the tests rely on."""
    env = RandomEnv() if env is None else env
    defaults = dict(
        learning_rate=1e-3,
        buffer_size=500,
        learning_starts=16,
        batch_size=8,
        gamma=0.5,
        train_freq=4,
        gradient_steps=1,
        seed=0,
        device="cpu",
    )
    policy_kwargs = dict(net_arch=[16]) | settings.pop("policy_kwargs", {})
    policy = settings.pop("policy", get_policy_name(env.observation_space))
    model = algorithm(policy, env, policy_kwargs=policy_kwargs, **defaults | settings)
    model.set_logger(Logger(None, []))
    return model


def make_scalar_buffer(size=8, n_envs=1, **settings):
    """Return a buffer of scalar observations, with constants that make expected values easy to compute."""
    settings = dict(alpha=1.0, beta=1.0, eps=0.0, gamma=0.5, n_steps=3) | settings
    return PrioritizedReplayBuffer(size, SCALAR, spaces.Discrete(2), "cpu", n_envs, **settings)


def add_step(buffer, state, reward=0.0, done=False, time_limit=False):
    """Add a transition from ``state`` to ``state + 1``."""
    obs = np.array([[state]], np.float32)
    info = {"TimeLimit.truncated": time_limit}
    buffer.add(obs, obs + 1, np.array([0]), np.array([reward]), np.array([done or time_limit]), [info])


def window(buffer, row):
    """Return (n-step return, discount, done, next observation) for ``row`` of a single-env buffer."""
    sample = buffer._get_samples(np.array([row]))
    return tuple(field.item() for field in (sample.rewards, sample.discounts, sample.dones, sample.next_observations))


def flatten_state(module):
    return th.cat([tensor.detach().cpu().flatten().float() for tensor in module.state_dict().values()])


def flatten_parameters(module):
    """Return the parameters as one vector. It excludes the normalization buffers, which get no gradients."""
    return th.cat([parameter.flatten() for parameter in module.parameters()]).detach().cpu()


def assert_same_weights(first, second, atol=0.0):
    th.testing.assert_close(flatten_state(first.policy), flatten_state(second.policy), rtol=0, atol=atol)


# A larger epsilon, or Adam would amplify the rounding noise in a gradient that is 0.
STABLE_ADAM_KWARGS = dict(optimizer_kwargs=dict(eps=1e-4))


def train_and_compare(fast, eager, steps=10):
    for model in (fast, eager):
        th.manual_seed(0)
        model.train(steps, model.batch_size)
    assert_same_weights(fast, eager, atol=3e-5)
    for key in ("train/loss", "train/q_mean", "train/td_error"):
        assert fast.logger.name_to_value[key] == pytest.approx(eager.logger.name_to_value[key], rel=1e-3, abs=1e-5)


FLAT = spaces.MultiDiscrete([2, 3], start=[-1, 5])
BRANCHED = spaces.MultiDiscrete([5, 7, 1, 4], start=[0, -3, 9, 1])


class Puzzle(gym.Env):
    """A one-step env with the observation -1 or 1 and the reward ``pay(observation, action)``."""

    observation_space = spaces.Box(-1, 1, (1,))

    def __init__(self, action_space, pay):
        self.action_space = action_space
        self.pay = pay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign = self.np_random.choice([-1, 1])
        return np.float32([self.sign]), {}

    def step(self, action):
        return np.float32([0]), float(self.pay(self.sign, action)), True, False, {}


class Quiz(gym.Env):
    """
    A one-step env whose correct action is whether the sum of two signals is positive.

    ``show(signals, step)`` returns the observation and ``stake(step)`` the reward's magnitude, so units can vary over time.
    """

    action_space = spaces.Discrete(2)

    def __init__(self, show=lambda signals, _: signals, stake=lambda _: 1.0, dtype=np.float32):
        self.show = show
        self.stake = stake
        self.steps = 0
        bounds = (np.iinfo(dtype).min, np.iinfo(dtype).max) if np.dtype(dtype).kind in "iu" else (-np.inf, np.inf)
        self.observation_space = spaces.Box(*bounds, np.shape(show(np.zeros(2), 0)), dtype)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.signals = self.np_random.standard_normal(2)
        return self.observe(self.signals), {}

    def observe(self, signals):
        return np.array(self.show(signals, self.steps)).astype(self.observation_space.dtype)

    def step(self, action):
        reward = self.stake(self.steps) * (1 if action == (self.signals.sum() > 0) else -1)
        self.steps += 1
        return self.observe(self.signals), reward, True, False, {}

    def accuracy(self, model):
        signals = np.random.default_rng(1).standard_normal((500, 2))
        return np.mean(model.predict(np.array([*map(self.observe, signals)]), deterministic=True)[0] == (signals.sum(1) > 0))


def legal_in(state):
    state = np.asarray(state, int)[..., None]
    return (np.arange(4) + state + state // 100) % 4 < 2


class Strict(Counter):
    """The state determines which two of four actions are legal. ``step`` asserts that the action is legal."""

    action_space = spaces.Discrete(4)

    def __init__(self, length=5, time_limit=True):
        super().__init__(length, time_limit=time_limit)

    def action_masks(self):
        return legal_in(self.observe()[0])

    def step(self, action):
        assert self.action_masks()[action], "an illegal action"
        return super().step(action)
