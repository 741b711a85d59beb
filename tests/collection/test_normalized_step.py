"""``step_normalized`` against SB3's own ``VecNormalize.step``."""

import pickle
from unittest.mock import Mock

import numpy as np
import pytest
from gymnasium import spaces
from helpers import VECTOR, RandomEnv, make_small_model
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecNormalize

from sb3_dueling.collection import normalized_step
from sb3_dueling.collection.normalized_step import step_normalized
from sb3_dueling.masks import VecMaskedObservations
from sb3_dueling.spaces import split_parts

CASES = dict(
    vector=(VECTOR, {}),
    clipped=(VECTOR, dict(clip_obs=0.7, clip_reward=0.3, epsilon=0.1, gamma=0.5)),
    frozen=(VECTOR, dict(training=False)),
    only_rewards=(VECTOR, dict(norm_obs=False)),
    only_observations=(spaces.Box(1e6, 1e6 + 1, (2, 3), np.float64), dict(norm_reward=False)),
    integers=(spaces.Box(0, 255, (1, 4, 4), np.uint8), {}),
    empty_part=(spaces.Dict(a=VECTOR, b=spaces.Box(0, 1, (0,))), {}),
    dict=(spaces.Dict(a=VECTOR, b=spaces.Box(0, 5, (2, 2)), c=spaces.Discrete(3)), dict(norm_obs_keys=["b"])),
)


def make_normalizer(space=VECTOR, n_envs=2, **options):
    env = VecNormalize(make_vec_env(lambda: RandomEnv(space), n_envs, seed=0), **options)
    env.reset()
    return env


def assert_close(actual, expected):
    assert split_parts(actual).keys() == split_parts(expected).keys()
    for key, part in split_parts(expected).items():
        np.testing.assert_allclose(split_parts(actual)[key], part, rtol=1e-4, atol=1e-5, strict=True)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("n_envs", [1, 5])
def test_step_matches_vec_normalize(case, n_envs):
    space, options = CASES[case]
    fast = make_normalizer(space, n_envs, **options)
    reference = make_normalizer(space, n_envs, **options)
    fast.ret_rms.var = reference.ret_rms.var = 2.0  # a script may assign a float
    actions = np.zeros(n_envs, np.int64)
    episode_count = 0
    for _ in range(60):
        observations, rewards, dones, infos = step_normalized(fast, actions)
        expected_observations, expected_rewards, expected_dones, expected_infos = reference.step(actions)
        assert_close(observations, expected_observations)
        assert_close(rewards, expected_rewards)
        np.testing.assert_equal(dones, expected_dones)
        for index in np.flatnonzero(dones):
            assert_close(infos[index]["terminal_observation"], expected_infos[index]["terminal_observation"])
            episode_count += 1
    assert episode_count

    for name in ("old_obs", "old_reward", "returns"):
        np.testing.assert_equal(getattr(fast, name), getattr(reference, name))
    for name in ("ret_rms", "obs_rms") if fast.norm_obs else ("ret_rms",):
        for key, statistics in split_parts(getattr(reference, name)).items():
            assert_close(vars(split_parts(getattr(fast, name))[key]), vars(statistics))


def test_earlier_statistics_are_not_overwritten():
    env = make_normalizer()
    mean = env.obs_rms.mean
    expected = mean.copy()
    step_normalized(env, np.zeros(2, np.int64))
    np.testing.assert_equal(mean, expected)


def test_statistics_of_a_removed_key_are_still_updated():
    env = make_normalizer(spaces.Dict(a=VECTOR, b=VECTOR))
    env.norm_obs_keys = ["a"]
    observations, *_ = step_normalized(env, np.zeros(2, np.int64))
    np.testing.assert_equal(observations["b"], env.old_obs["b"])
    assert env.obs_rms["b"].count == env.obs_rms["a"].count


@pytest.mark.parametrize("get_owner", [type, lambda instance: instance], ids=["class", "instance"])
def test_patched_methods_are_called(get_owner, monkeypatch):
    env = make_normalizer()
    count = env.obs_rms.count
    with monkeypatch.context() as patches:
        patches.setattr(get_owner(env.obs_rms), "update", lambda *_: None)
        step_normalized(env, np.zeros(2, np.int64))
    assert env.obs_rms.count == count

    env = make_normalizer()
    monkeypatch.setattr(get_owner(env), "normalize_reward", lambda *_: np.full(2, 7.0))
    assert step_normalized(env, np.zeros(2, np.int64))[1].tolist() == [7, 7]


def test_return_statistics_may_have_an_axis():
    env = make_normalizer()
    env.ret_rms = RunningMeanStd(shape=(1,))
    rewards = step_normalized(env, np.zeros(2, np.int64))[1]
    assert_close(rewards, env.normalize_reward(env.old_reward))


@pytest.mark.parametrize("accelerate", [False, True])
@pytest.mark.parametrize("wrap_env", [lambda env: env, VecMaskedObservations], ids=["outermost", "as_in_the_zoo"])
def test_learn_uses_the_kernels_only_with_accelerate(accelerate, wrap_env, monkeypatch):
    wait_for_step = Mock(wraps=normalized_step._wait_for_step)
    monkeypatch.setattr(normalized_step, "_wait_for_step", wait_for_step)
    env = make_normalizer()
    make_small_model(wrap_env(env), accelerate=accelerate).learn(32, callback=lambda *_: pickle.dumps(env))
    assert wait_for_step.call_count == (16 if accelerate else 0)
    assert env.ret_rms.count == pytest.approx(32, abs=1e-3)
