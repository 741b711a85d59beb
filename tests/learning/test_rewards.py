"""Rewards of very different sizes, outliers and constant offsets must not change what is learned."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from helpers import Puzzle
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

from benchmarks.suite.tasks import TASKS
from sb3_dueling import DuelingDoubleDQN
from sb3_dueling.reward_scaling import compute_min_scale, compute_reward_scales, exceeds_rewards, find_outlier_limit


class PenalizedBandit(gym.Env):
    """The action that matches the sign of the observations' sum pays 1, and action 2 costs ``penalty``."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,))
    action_space = spaces.Discrete(3)

    def __init__(self, penalty):
        self.penalty = penalty

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation = self.np_random.standard_normal(2, np.float32)
        return self.observation, {}

    def step(self, action):
        reward = -self.penalty if action == 2 else float(action == (self.observation.sum() > 0))
        return self.observation, reward, True, False, {}


@pytest.mark.parametrize("penalty", [1e4, 1e8])
def test_small_rewards_are_learned_beside_a_large_penalty(penalty, seed=0):
    model = DuelingDoubleDQN("MlpPolicy", PenalizedBandit(penalty), seed=seed, device="cpu").learn(20_000)
    observations = np.random.default_rng(0).standard_normal((500, 2), np.float32)
    assert np.mean(model.predict(observations, deterministic=True)[0] == (observations.sum(1) > 0)) > 0.97
    assert np.median(model.q_values(observations)[:, 2]) == pytest.approx(-penalty, rel=0.1)


def train_and_score(task_name, seed):
    task = TASKS[task_name]
    model = DuelingDoubleDQN("MlpPolicy", task.make(), seed=seed, device="cpu").learn(task.steps)
    score, _ = evaluate_policy(model, make_vec_env(task.make_for_evaluation, 5, seed=0), 5)
    return model, task.normalize_score(score)


def test_large_penalty_that_is_bootstrapped_is_learned_without_expansion(seed=0):
    model, score = train_and_score("fall-penalty", seed)
    assert not model.q_net.curvature and not model.q_net_target.curvature
    assert score > 0.8


def test_expansion_ends_after_the_large_rewards_have_become_rare():
    model = DuelingDoubleDQN("MlpPolicy", "CartPole-v1", seed=0, device="cpu").learn(200)
    for network in (model.q_net, model.q_net_target):
        network.set_reward_scale(1.0, is_expanded=True)
    assert not model.learn(3000).q_net.curvature


def test_expansion_continues_while_all_rewards_are_zero():
    model = DuelingDoubleDQN("MlpPolicy", "CartPole-v1", seed=0, device="cpu").learn(200)
    for network in (model.q_net, model.q_net_target):
        network.set_reward_scale(1.0, is_expanded=True)
    model.replay_buffer = None
    model.set_env(gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda _: 0.0))
    model.learn(1500)
    assert model.q_net.curvature and not model._scale_fitter.has_large_values


def test_rare_goal_bonus_sets_the_reward_scale(seed=4):
    model, score = train_and_score("goal-bonus", seed)
    assert model.q_net.reward_scale == 100
    assert score > 0.8


@pytest.mark.parametrize(("rewards", "limit", "expected"), [([-1, 50], None, 5), ([1, -50], None, 0.1), ([1, 1e6], 100, 10)])
def test_min_scale_is_a_tenth_of_the_largest_reward(rewards, limit, expected):
    assert compute_min_scale(np.float32(rewards), limit) == expected


@pytest.mark.parametrize(("values", "limit", "expected"), [([0, -6], None, False), ([0, -8], None, True), ([0, -6], 8, True)])
def test_values_are_compared_with_rewards_by_mean_square(values, limit, expected):
    assert exceeds_rewards(np.float32(values), np.float32([1, 0, 0, -10]), limit) == expected


def test_one_reward_outlier_does_no_lasting_harm(seed=0):
    assert train_and_score("reward-outlier", seed)[1] > 0.8


@pytest.mark.parametrize("sign", [1, -1])
def test_rare_large_reward_counts_at_its_mean(sign, seed=0):
    """Action 0 pays 1000 in every hundredth of its steps, for a mean of 9.01. Action 1 always pays 3."""
    counter = iter(range(1, 10**6))
    env = Puzzle(spaces.Discrete(2), lambda _, action: sign * (3 if action else -1 if next(counter) % 100 else 1000))
    model = DuelingDoubleDQN("MlpPolicy", env, seed=seed, device="cpu").learn(15_000)
    assert model.q_values(np.float32([[-1], [1]])).mean(0) == pytest.approx([9.01 * sign, 3 * sign], rel=0.35)


def make_episodes(offset, length, terminates):
    """Action 1 pays 5 more than action 0, and is in a fifth of the steps."""
    rng = np.random.default_rng(0)
    ends = np.arange(length) == length - 1
    return [
        dict(
            observations=rng.uniform(-1, 1, (length + 1, 1)).astype(np.float32),
            actions=actions,
            rewards=offset + 5.0 * actions,
            terminations=ends & terminates,
            truncations=ends & (not terminates),
        )
        for actions in (rng.random((2000 // length, length)) < 0.2).astype(int)
    ]


def train_offline(episodes, **settings):
    model = DuelingDoubleDQN("MlpPolicy", Puzzle(spaces.Discrete(2), None), seed=0, device="cpu", **settings)
    return model.add_episodes(episodes).learn_offline(1000)


OBSERVATIONS = np.linspace(-1, 1, 50, dtype=np.float32)[:, None]


@pytest.mark.parametrize(("length", "terminates", "horizon"), [(1, True, 1), (2, True, 1.25), (10, False, 2)])
def test_offline_policy_is_invariant_to_a_reward_offset(length, terminates, horizon):
    expected = train_offline(make_episodes(0, length, terminates), gamma=0.5).q_values(OBSERVATIONS)
    assert (expected.argmax(1) == 1).all()
    for offset in (100, -10_000):
        q_values = train_offline(make_episodes(offset, length, terminates), gamma=0.5).q_values(OBSERVATIONS)
        assert (q_values.argmax(1) == 1).all()
        np.testing.assert_allclose(q_values - offset * horizon, expected, atol=0.3)


def test_reward_offset_counts_where_episode_lengths_differ():
    """Action 1 pays 3 and ends the episode. Action 0 pays 2 and leads to another 2."""
    short_episode = dict(observations=[[0.0], [0.0]], actions=[1], rewards=[3], terminations=[True], truncations=[False])
    long_episode = dict(
        observations=[[0.0], [1.0], [0.0]], actions=[0, 0], rewards=[2, 2], terminations=[0, 1], truncations=[0, 0]
    )
    q_values = train_offline([short_episode, long_episode] * 50, gamma=1.0, cql_weight=0).q_values(np.float32([0]))
    assert q_values == pytest.approx([4, 3], abs=0.1)


@pytest.mark.parametrize(("offset", "large_reward", "period"), [(0, -1e4, 3), (100, 1e7, 10**6)])
def test_offline_learning_resolves_small_rewards_beside_large_ones(offset, large_reward, period):
    """Every ``period``-th episode takes action 2, which pays ``large_reward``."""
    episodes = make_episodes(offset, 1, True)
    for episode in episodes[1::period]:
        episode.update(actions=[2], rewards=[large_reward])
    model = DuelingDoubleDQN("MlpPolicy", Puzzle(spaces.Discrete(3), None), seed=0, device="cpu")
    q_values = model.add_episodes(episodes).learn_offline(1500).q_values(OBSERVATIONS)
    assert np.median(q_values[:, :2], 0) == pytest.approx([offset, offset + 5], abs=1.5)


def test_offline_policy_is_invariant_to_a_reward_offset_under_vec_normalize():
    env = VecNormalize(make_vec_env(lambda: Puzzle(spaces.Discrete(2), None)), norm_obs=False)
    model = DuelingDoubleDQN("MlpPolicy", env, seed=0, device="cpu").add_episodes(make_episodes(100, 1, True))
    assert model.learn_offline(1000).predict(OBSERVATIONS, deterministic=True)[0].all()


def test_online_learning_keeps_the_offline_policy_under_a_reward_offset():
    env = Puzzle(spaces.Discrete(2), lambda _, action: 10_000 + 5 * action)
    model = DuelingDoubleDQN("MlpPolicy", env, seed=0, device="cpu").add_episodes(make_episodes(10_000, 1, True))
    q_values = model.learn_offline(1000).learn(600).q_values(np.float32([[-1], [1]]))
    np.testing.assert_allclose(q_values, [[10_000, 10_005]] * 2, atol=1)


@pytest.mark.parametrize(
    ("rewards", "expected"),
    [
        ([0, 1, -3, 0], (2, 2)),
        ([1, -1, -1e4, -1e4], (5000.5, 1)),
        ([1, 1, 1, 1e9], (25.75, 1)),  # a single outlier counts as 100
        ([1e-16, -2e-16] * 9 + [1], (1, 1)),  # rounding errors count as 0
        ([0, 0], (0, 0)),
    ],
)
def test_reward_scales_match_expected_values(rewards, expected):
    rewards = np.float32(rewards)
    assert compute_reward_scales(rewards, find_outlier_limit(rewards)) == pytest.approx(expected)


def test_large_cql_weight_selects_the_most_frequent_action():
    model = train_offline(make_episodes(100, 1, True), cql_weight=10)
    assert not model.predict(OBSERVATIONS, deterministic=True)[0].any()
