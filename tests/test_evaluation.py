import math
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit
from stable_baselines3.common.atari_wrappers import ClipRewardEnv
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack, VecNormalize

from sb3_dueling import DuelingDoubleDQN
from sb3_dueling.evaluation import GreedyEvaluator, evaluate_overestimation


class FixedRewardEnv(gym.Env):
    """Step t has observation t and reward rewards[t] for any action. After the last reward it ends, or repeats that reward."""

    def __init__(self, rewards, end_type=None, first_action=0):
        self.observation_space = spaces.Box(0, np.inf, (1,))
        self.action_space = spaces.Discrete(2, start=first_action)
        self.rewards = rewards
        self.end_type = end_type
        self.actions = []

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.actions.append(int(action))
        reward = self.rewards[min(self.steps, len(self.rewards) - 1)]
        self.steps += 1
        end_type = self.end_type if self.steps == len(self.rewards) else None
        return np.array([self.steps], np.float32), reward, end_type == "terminated", end_type == "truncated", {}


def make_linear_model(env, q_value, slope=0.0, gamma=0.5, **kwargs):
    """Q of the second action is q_value + slope * observation, and Q of the first is 1 less."""
    policy_kwargs = dict(net_arch=[], stream_arch=[], layer_norm=False, dueling=False)
    model = DuelingDoubleDQN("MlpPolicy", env, gamma=gamma, policy_kwargs=policy_kwargs, device="cpu", **kwargs)
    model.q_net.q_net[0].load_state_dict(dict(weight=th.full((2, 1), slope), bias=th.tensor([q_value - 1.0, q_value])))
    return model


def test_returns_of_a_terminated_episode():
    env = FixedRewardEnv([1, 2, 4], "terminated")  # returns 3, 4, 4
    result = evaluate_overestimation(make_linear_model(env, 4, slope=1.0), env, 2)  # Q 4, 5, 6
    assert result == pytest.approx((5, 11 / 3, 4 / 3, 0, 6))


@pytest.mark.parametrize("limit", ["wrapper", "wrapper_not_disabled", "env_truncation", "none"])
@pytest.mark.parametrize("q_value", [10, 15, 7])
def test_time_limit_does_not_affect_measured_bias(limit, q_value):
    env = FixedRewardEnv([1] * 5, "truncated" if limit == "env_truncation" else None)  # each state's value is 1 / (1 - 0.9)
    env = TimeLimit(env, 5) if limit.startswith("wrapper") else env
    model = make_linear_model(env, q_value, gamma=0.9)
    result = evaluate_overestimation(model, env, 1, max_steps=50, past_time_limit=limit != "wrapper_not_disabled")
    assert (result.discounted_return, result.bias) == pytest.approx((10, q_value - 10), abs=1e-4)
    if limit in ("wrapper", "none"):
        assert result.unseen_share < 0.01
        assert result.n_steps == (5 if limit == "wrapper" else 50)
    else:
        assert result.unseen_share == pytest.approx(np.mean([0.9, 0.9**2, 0.9**3, 0.9**4]))


def make_late_reward_env():
    return TimeLimit(FixedRewardEnv([0, 0, 0, 8], "terminated"), 2)


@pytest.mark.parametrize("vec_env", [DummyVecEnv, partial(SubprocVecEnv, start_method="fork")])
@pytest.mark.filterwarnings("ignore:.*fork")
def test_rewards_beyond_time_limit_count_and_limit_is_restored(vec_env):
    env = vec_env([make_late_reward_env] * 2)
    result = evaluate_overestimation(make_linear_model(make_late_reward_env(), 5), env, 3)
    assert result == pytest.approx((5, 1.5, 3.5, 0, 6))  # returns 1 and 2
    env.reset()
    assert [env.step(np.zeros(2, int))[2].all() for _ in range(2)] == [False, True]
    env.close()


def test_time_limit_is_restored_after_an_error():
    env = TimeLimit(FixedRewardEnv([]), 2)
    with pytest.raises(IndexError):
        evaluate_overestimation(make_linear_model(env, 0), env)
    assert env._max_episode_steps == 2


def test_truncation_is_terminal_without_timeout_handling():
    env = make_late_reward_env()
    model = make_linear_model(env, 5, replay_buffer_kwargs=dict(handle_timeout_termination=False))
    assert evaluate_overestimation(model, env, 1) == pytest.approx((5, 0, 5, 0, 2))


def test_overestimation_runs_one_forward_pass_per_step():
    env = FixedRewardEnv([1, 2, 4], "terminated")
    model = make_linear_model(env, 4)
    calls = []
    model.q_net.features_extractor.register_forward_hook(lambda *_: calls.append(None))
    assert evaluate_overestimation(model, env, 1).n_steps == len(calls) == 3


@pytest.mark.parametrize(("gamma", "expected"), [(0, 1.5), (1, 2.5)])
def test_extreme_discounts(gamma, expected):
    env = FixedRewardEnv([1, 2], "terminated")
    assert evaluate_overestimation(make_linear_model(env, 0, gamma=gamma), env, 1).discounted_return == pytest.approx(expected)


def test_infinite_undiscounted_return_gives_nan():
    env = FixedRewardEnv([1])
    with pytest.warns(UserWarning, match="No return could be measured"):
        assert math.isnan(evaluate_overestimation(make_linear_model(env, 0, gamma=1), env, 1, max_steps=5).bias)


def test_short_episodes_are_not_over_represented():
    env = DummyVecEnv([lambda: FixedRewardEnv([1], "terminated"), lambda: FixedRewardEnv([1, 1, 1], "terminated")])
    episodes = GreedyEvaluator(make_linear_model(FixedRewardEnv([1]), 0), env).run_episodes(5, 10)
    assert [len(episode.rewards) for episode in episodes] == [1, 3, 1, 3, 1]


def test_clipped_rewards_count_and_unclipped_env_is_rejected():
    env = FixedRewardEnv([5, -3], "terminated")
    model = make_linear_model(ClipRewardEnv(env), 0)
    assert evaluate_overestimation(model, ClipRewardEnv(env), 1).discounted_return == pytest.approx((0.5 - 1) / 2)
    with pytest.raises(ValueError, match="trains with `clip_reward=True`"):
        evaluate_overestimation(model, env)


def make_normalized_env(env, **kwargs):
    return VecNormalize(DummyVecEnv([lambda: env]), **kwargs)


@pytest.mark.parametrize(
    "wrap", [lambda env: env, make_normalized_env, partial(make_normalized_env, norm_reward=False, training=False)]
)
def test_training_statistics_are_applied_and_not_updated(wrap):
    training_env = make_normalized_env(FixedRewardEnv([1]), clip_reward=3)
    training_env.obs_rms.mean[:] = -2
    training_env.obs_rms.var[:] = 4
    training_env.ret_rms.var = 4.0
    env = wrap(FixedRewardEnv([2, 100], "terminated"))  # rewards 1, 3 and observations 1, 1.5
    result = evaluate_overestimation(make_linear_model(training_env, 0, slope=1.0), env, 1)
    assert (result.predicted_q, result.discounted_return) == pytest.approx((1.25, (2.5 + 3) / 2))
    for vec_env in (training_env, env):
        assert not isinstance(vec_env, VecNormalize) or vec_env.obs_rms.count + vec_env.ret_rms.count < 1


def test_loaded_model_uses_env_statistics_or_warns(tmp_path):
    env = make_normalized_env(FixedRewardEnv([2, 2, 2], "terminated"))
    model = make_linear_model(env, 0, slope=1.0, learning_starts=100).learn(8)
    model.save(tmp_path / "model")
    loaded = DuelingDoubleDQN.load(tmp_path / "model", device="cpu")
    assert evaluate_overestimation(loaded, env, 1) == evaluate_overestimation(
        model, FixedRewardEnv([2, 2, 2], "terminated"), 1
    )
    with pytest.warns(UserWarning, match="trained under VecNormalize"):
        evaluate_overestimation(loaded, FixedRewardEnv([2], "terminated"), 1)


def test_masks_and_action_start_are_applied():
    env = FixedRewardEnv([0, 0], "terminated", first_action=-1)
    env.action_masks = lambda: np.array([True, env.steps == 0])
    assert evaluate_overestimation(make_linear_model(env, 5), env, 1).predicted_q == pytest.approx((5 + 4) / 2)
    assert env.actions == [0, -1]


def test_dict_observations_with_images_and_a_seed():
    def make_env():
        space = spaces.Dict(image=spaces.Box(0, 255, (36, 36, 1), np.uint8), state=spaces.Box(-9, 9, (4,)))
        image = np.arange(36 * 36, dtype=np.uint8).reshape(36, 36, 1)
        return gym.wrappers.TransformObservation(gym.make("CartPole-v1"), lambda state: dict(image=image, state=state), space)

    model = DuelingDoubleDQN("MultiInputPolicy", make_env(), gamma=0.5, seed=0)
    env = make_env()
    q_values = []
    done = False
    observation, _ = env.reset(seed=3)
    while not done:
        q_values.append(model.q_values(observation).max())
        observation, _, done, _, _ = env.step(model.predict(observation, deterministic=True)[0])
    returns = [2 - 0.5**n_steps_left for n_steps_left in range(len(q_values))]
    result = evaluate_overestimation(model, env, 1, seed=3)
    assert (result.predicted_q, result.discounted_return) == pytest.approx((np.mean(q_values), np.mean(returns)), abs=1e-5)


@pytest.mark.parametrize("native", [False, True])
def test_atari_life_is_an_episode(native):
    atari = pytest.importorskip("sb3_dueling.envs.atari")

    def make_env(**kwargs):
        if native:
            return atari.AtariVecEnv("BreakoutNoFrameskip-v4", seed=0, **kwargs)
        return VecFrameStack(make_atari_env("BreakoutNoFrameskip-v4", seed=0, wrapper_kwargs=kwargs), 4)

    env = make_env()
    model = DuelingDoubleDQN("CnnPolicy", env, seed=0, policy_kwargs=dict(stream_arch=[]))
    evaluator = GreedyEvaluator(model, env)
    assert [episode.terminated for episode in evaluator.run_episodes(2, 300)] == [True, True]  # a game has five lives
    env.reset()
    assert env.step(np.zeros(1, int))[3][0]["lives"] == 5  # the next user of the env starts a new game
    with pytest.raises(ValueError, match="`terminal_on_life_loss=False`"):
        evaluate_overestimation(model, make_env(terminal_on_life_loss=False))


def test_trained_model_has_no_bias():
    def make_env():
        return TimeLimit(FixedRewardEnv([1]), 4)

    settings = dict(learning_rate=0.02, tau=0.2, n_steps=1, learning_starts=20, train_freq=1, batch_size=32, seed=0)
    model = make_linear_model(make_env(), 6, **settings)
    assert evaluate_overestimation(model, make_env(), 1).bias == pytest.approx(4)
    assert evaluate_overestimation(model.learn(1000), make_env(), 1).bias == pytest.approx(0, abs=0.05)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(n_eval_episodes=0), "n_eval_episodes=0"),
        (dict(max_steps=1.5), "max_steps=1.5"),
        (dict(past_time_limit="no"), "past_time_limit='no'"),
        (dict(seed=-1), "seed=-1"),
        (dict(env=None), "env=None"),
        (dict(env="CartPole-v1"), "wrappers of the training env"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, message):
    with pytest.raises(ValueError, match=message):
        evaluate_overestimation(make_linear_model(FixedRewardEnv([1]), 0), **dict(env=FixedRewardEnv([1])) | arguments)
