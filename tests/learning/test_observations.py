"""The default preprocessing loses no information, and follows the data that are trained on."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import Quiz, RandomEnv, make_small_model
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.envs import BitFlippingEnv

from sb3_dueling import DuelingDoubleDQN
from sb3_dueling.networks import Standardizer


class Classification(gym.Env):
    """A one-step env that pays 1 for the label. ``sample(rng, step)`` returns an observation and its label."""

    action_space = spaces.Discrete(2)

    def __init__(self, observation_space, sample):
        self.observation_space = observation_space
        self.sample = sample
        self.n_steps = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        observation, self.label = self.sample(self.np_random, self.n_steps)
        self.observation = np.asarray(observation, self.observation_space.dtype)
        return self.observation, {}

    def step(self, action):
        self.n_steps += 1
        return self.observation, float(action == self.label), True, False, {}

    def compute_accuracy(self, model):
        rng = np.random.default_rng(1)
        observations, labels = zip(*(self.sample(rng, self.n_steps) for _ in range(100)), strict=True)
        return np.mean(model.predict(np.array(observations, self.observation_space.dtype), deterministic=True)[0] == labels)


class FixedGoalGrid(gym.Env):
    """The goal is always the far corner."""

    action_space = spaces.Discrete(4)
    MOVES = np.array([[0, 1], [1, 0], [0, -1], [-1, 0]])

    def __init__(self, size, cell_width):
        self.size = size
        self.cell_width = cell_width
        box = spaces.Box(0, size * cell_width, (2,))
        self.observation_space = spaces.Dict(observation=box, achieved_goal=box, desired_goal=box)

    def observe(self):
        position = np.float32(self.cell * self.cell_width)
        goal = np.full(2, (self.size - 1) * self.cell_width, np.float32)
        return dict(observation=position, achieved_goal=position, desired_goal=goal)

    def reset(self, *, seed=None, options=None):
        self.cell = np.zeros(2, int)
        self.n_steps = 0
        return self.observe(), {}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -np.float32((achieved_goal != desired_goal).any(-1))

    def step(self, action):
        self.cell = np.clip(self.cell + self.MOVES[action], 0, self.size - 1)
        self.n_steps += 1
        observation = self.observe()
        reward = float(self.compute_reward(observation["achieved_goal"], observation["desired_goal"], {}))
        return observation, reward, reward == 0, self.n_steps == 4 * self.size, dict(is_success=reward == 0)


def train_model(env, n_steps, policy="MlpPolicy", seed=0, **settings):
    return DuelingDoubleDQN(policy, env, seed=seed, device="cpu", **settings).learn(n_steps)


@pytest.mark.parametrize("labels", [(0, 1, 0, 1), (0, 0, 1, 0)])
def test_values_of_very_different_sizes_stay_distinct(labels, seed=0):
    def sample(rng, _):
        index = rng.integers(4)
        return [(1, 2, 50, 500)[index]], labels[index]

    env = Classification(spaces.Box(0, 500, (1,)), sample)
    assert env.compute_accuracy(train_model(env, 3000, seed=seed)) == 1


@pytest.mark.parametrize("seed", range(10))
def test_standardizer_is_strictly_monotone(seed):
    rng = np.random.default_rng(seed)
    samples = rng.standard_normal((200, 1)) * 10.0 ** rng.integers(-6, 6)
    samples = np.where(rng.random((200, 1)) < rng.random(), -9999, samples.round(rng.integers(-3, 9)))
    scaler = Standardizer(spaces.Box(-np.inf, np.inf, (1,)))
    scaler.refit(scaler.compute_statistics(samples), [])
    magnitudes = np.geomspace(1e-2, 1e20, 300) / scaler.scale.item()
    inputs = np.unique(np.float32(scaler.shift.item() + np.concatenate([-magnitudes, magnitudes])))
    assert (scaler(th.from_numpy(inputs)[:, None]).diff(dim=0) > 0).all()


SPARSE_FEATURES = dict(
    rare_steps=lambda rng: rng.uniform(-30, 30, 1000) * (rng.random(1000) < 0.005),
    rare_cluster=lambda rng: rng.uniform(10, 12, 1000) * (rng.random(1000) < 0.012),
    flag_with_rare_steps=lambda rng: np.where(
        rng.random(1000) < 0.005, rng.uniform(-30, 30, 1000), rng.integers(2, size=1000)
    ),
)


@pytest.mark.parametrize("draw_samples", SPARSE_FEATURES.values(), ids=SPARSE_FEATURES)
def test_sampling_noise_in_a_sparse_feature_does_not_keep_refitting_it(draw_samples):
    rng = np.random.default_rng(0)
    scaler = Standardizer(spaces.Box(-np.inf, np.inf, (1,)))
    fits = []
    for _ in range(200):
        scaler.refit(scaler.compute_statistics(draw_samples(rng)[:, None]), [])
        fits.append((scaler.shift.item(), scaler.scale.item()))
    assert len(set(fits)) <= 5


def draw_rare_flags(rng):
    return 1.0 * (rng.random(1000) < 0.01)


@pytest.mark.parametrize(
    ("earlier_samples", "draw_samples", "low"),
    [
        ([0] * 999 + [-9999], draw_rare_flags, 0),
        ([0] * 990 + [1] * 10, lambda rng: 1000 + draw_rare_flags(rng), 1000),
        ([0] * 1000, lambda rng: np.where(rng.random(1000) < 0.6, -9999, draw_rare_flags(rng)), 0),
        ([0] * 1000, lambda rng: np.where(rng.random(1000) < 0.99, -9999, rng.random(1000)), 0),
    ],
    ids=["after_an_outlier", "after_a_level_shift", "flag_beside_a_sentinel", "values_beside_a_sentinel"],
)
def test_rare_values_of_a_sparse_feature_stay_separated(earlier_samples, draw_samples, low):
    rng = np.random.default_rng(0)
    scaler = Standardizer(spaces.Box(-np.inf, np.inf, (1,)))
    for samples in [earlier_samples, *(draw_samples(rng) for _ in range(5))]:
        scaler.refit(scaler.compute_statistics(np.array(samples)[:, None]), [])
    assert scaler(th.tensor([[low], [low + 1.0]])).diff(dim=0).item() > 0.5


@pytest.mark.parametrize("accelerate", [True, False])
@pytest.mark.parametrize(("dtype", "offset"), [(np.float64, 1.7e9), (np.float64, -3e14), (np.int64, 2**50), (np.int32, 2**30)])
def test_q_values_are_invariant_to_an_input_offset(dtype, offset, accelerate):
    def compute_q_values(offset):
        env = Quiz(lambda signals, _: offset + (10 * signals).round(), dtype=dtype)
        model = make_small_model(env, accelerate=accelerate).learn(100)
        observations = np.array([*map(env.observe, np.random.default_rng(0).standard_normal((20, 2)))])
        return model.q_values(observations), model.predict(observations, deterministic=True)[0]

    expected_q_values, _ = compute_q_values(0)
    q_values, actions = compute_q_values(offset)
    if abs(offset) < 2**31:  # beyond that, the float32 shift is only within a few spreads of the center
        np.testing.assert_allclose(q_values, expected_q_values, atol=1e-3)
    assert len(np.unique(q_values, axis=0)) == 20
    assert (actions == q_values.argmax(1)).all()


@pytest.mark.parametrize("factor", [2.0**-30, 2.0**40])
def test_inputs_times_a_power_of_two_give_the_same_q_values(factor):
    def compute_q_values(factor):
        env = Quiz(lambda signals, _: factor * signals)
        return train_model(env, 800).q_values(env.observe(np.array([0.5, -9.0])))

    assert (compute_q_values(factor) == compute_q_values(1)).all()


def test_level_shift_of_a_feature_is_followed(seed=0):
    env = Quiz(lambda signals, step: np.add(signals, (1e4 * (step >= 2000), 0)))
    assert env.accuracy(train_model(env, 6000, seed=seed)) > 0.94


def test_features_of_a_new_env_are_followed(seed=0):
    model = train_model(Quiz(lambda signals, _: 0.5 + signals / 6), 5000, seed=seed)
    env = Quiz(lambda signals, _: 100.5 - signals / 6)
    model.set_env(env)
    assert env.accuracy(model.learn(4000)) > 0.94


@pytest.mark.parametrize("constant_level", [0.0, 0.7, 3.0])
def test_becoming_constant_is_not_a_level_shift(constant_level):
    rng = np.random.default_rng(0)
    samples = np.concatenate([rng.standard_normal(980), constant_level + 1e-7 * rng.standard_normal(120)])
    statistics = Standardizer(spaces.Box(-np.inf, np.inf, (1,))).compute_statistics(samples[:, None], n_recent=100)
    assert statistics.spreads[0] == pytest.approx(samples.std(), rel=0.1)


def test_second_level_shift_is_followed():
    samples = np.repeat([0, 1e4, 2e4], [500, 400, 200]) + np.random.default_rng(0).standard_normal(1100)
    statistics = Standardizer(spaces.Box(-np.inf, np.inf, (1,))).compute_statistics(samples[:, None], n_recent=100)
    assert (statistics.centers[0], statistics.spreads[0]) == pytest.approx((2e4, 1), abs=0.3)


def test_alternating_levels_keep_one_fit():
    env = Quiz(lambda signals, step: [*signals, 5 * (step // 700 % 2) + signals[0] / 100])
    model = make_small_model(env, buffer_size=10_000, train_freq=50).learn(2200)
    expected = model.q_net.scaler.scale.clone()
    for _ in range(4):
        assert model.learn(350).q_net.scaler.scale.equal(expected)


def test_refit_preserves_a_pretrained_network_far_from_the_data():
    model = make_small_model(RandomEnv(), learning_rate=1e-12)
    inputs = 300 * th.randn(20, 3)
    model.q_net(inputs).sum().backward()
    th.optim.SGD(model.q_net.parameters(), 1e-3).step()
    expected = model.q_values(inputs.numpy())
    np.testing.assert_allclose(model.learn(100).q_values(inputs.numpy()), expected, atol=1e-4)


def test_her_learns_bit_flipping(seed=0):
    settings = dict(
        replay_buffer_class=HerReplayBuffer, train_freq=1, gradient_steps=1, buffer_size=10_000, learning_rate=1e-3, gamma=0.95
    )
    model = train_model(BitFlippingEnv(10, max_steps=10), 1500, "MultiInputPolicy", seed, **settings)
    assert np.mean(list(model.ep_success_buffer)[-50:]) > 0.9


def test_her_goals_are_invariant_to_their_units():
    def compute_q_values(cell_width):
        env = FixedGoalGrid(15, cell_width)
        model = train_model(env, 600, "MultiInputPolicy", replay_buffer_class=HerReplayBuffer, buffer_size=1000)
        observation = env.reset()[0]
        return [model.q_values(observation | dict(desired_goal=np.float32([goal, 0]) * cell_width)) for goal in (1, 2, 14)]

    q_values = compute_q_values(64)
    np.testing.assert_array_equal(q_values, compute_q_values(1))
    assert len(np.unique(q_values, axis=0)) == 3


@pytest.mark.parametrize("shape", [(210, 160, 1)])
def test_cnn_policy_reads_every_pixel_of_a_large_image(shape, seed=0):
    def sample(rng, _):
        image = np.zeros(shape, np.uint8)
        label = rng.integers(2)
        image[100, 80 + label] = 255
        return image, label

    env = Classification(spaces.Box(0, 255, shape, np.uint8), sample)
    assert env.compute_accuracy(train_model(env, 500, "CnnPolicy", seed, learning_starts=100, buffer_size=500)) == 1


def test_image_channel_that_varies_late_gets_its_own_scale(seed=0):
    def sample(rng, step):
        image = np.zeros((2, 8, 8))
        image[0] = rng.uniform(0, 1000, (8, 8))
        label = rng.integers(2)
        image[1, 3, 2 + 3 * label] = step >= 800
        return image, label

    env = Classification(spaces.Box(0, 1000, (2, 8, 8)), sample)
    assert env.compute_accuracy(train_model(env, 2500, "CnnPolicy", seed, buffer_size=2500)) == 1


def test_low_contrast_board_is_scaled(seed=0):
    def sample(rng, _):
        board = np.full((12, 12, 1), 0.5)
        row, column = rng.integers(12, size=2)
        board[row, column] = 0.51
        return board, row >= 6

    env = Classification(spaces.Box(0, 1, (12, 12, 1)), sample)
    assert env.compute_accuracy(train_model(env, 3000, "CnnPolicy", seed)) > 0.9


@pytest.mark.parametrize("accelerate", [True, False])
def test_scalar_box_is_one_feature(accelerate):
    model = make_small_model(RandomEnv(spaces.Box(-1, 1, ())), accelerate=accelerate).learn(40)
    assert (
        model.q_values(np.float32([0.5, -1])).argmax(1).tolist()
        == model.predict(np.float32([0.5, -1]), deterministic=True)[0].tolist()
    )
