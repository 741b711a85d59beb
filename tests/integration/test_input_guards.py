"""Inputs and settings that must give the right result or a clear error."""

import os
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from helpers import SPACES, VECTOR, RandomEnv, make_small_model
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_dueling import DuelingDoubleDQN, policies


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("n_rows", [2, 20])
def test_predict_rejects_non_finite_observation(value, n_rows):
    values = np.zeros((n_rows, 3), np.float32)
    values[1, 2] = value
    for space, batch in ((VECTOR, values), (spaces.Dict(a=SPACES["box"]), dict(a=values))):
        model = make_small_model(RandomEnv(space))
        for predictor in (model, model.policy):
            with pytest.raises(ValueError, match=r"non-finite observation.* in row 1"):
                predictor.predict(batch)


def test_learn_rejects_normalized_observations_after_training_without_them():
    model = make_small_model().learn(24)
    model.set_env(VecNormalize(make_vec_env(RandomEnv)))
    with pytest.raises(ValueError, match=r"trained on raw observations.*norm_obs=False"):
        model.learn(8)
    model.set_env(VecNormalize(make_vec_env(RandomEnv), norm_obs=False))
    assert model.learn(8).num_timesteps == 8


def test_learn_accepts_vec_normalize_after_a_direct_train_call():
    model = make_small_model(VecNormalize(make_vec_env(RandomEnv)))
    model.replay_buffer = make_small_model().learn(24).replay_buffer
    model.train(5, 8)
    assert model.learn(8).num_timesteps == 8


def test_learn_requires_vec_normalize_after_training_with_it(tmp_path):
    env = VecNormalize(make_vec_env(RandomEnv))
    make_small_model(env).learn(8).save(tmp_path / "model")
    env.save(tmp_path / "statistics")
    model = DuelingDoubleDQN.load(tmp_path / "model", RandomEnv())
    for _ in range(2):
        with pytest.raises(ValueError, match=r"trained under VecNormalize.*VecNormalize.load"):
            model.learn(8)
    model.set_env(VecNormalize.load(tmp_path / "statistics", make_vec_env(RandomEnv)))
    assert model.learn(8).num_timesteps == 8


@pytest.mark.parametrize(
    ("observation_space", "action_space"),
    [
        (VECTOR, spaces.Discrete(10**7)),
        (spaces.Discrete(10**7), spaces.Discrete(2)),
        (spaces.MultiDiscrete([5 * 10**6] * 2), spaces.Discrete(2)),
        (spaces.Box(0, 1, (10**7,), np.uint8), spaces.Discrete(2)),
    ],
)
def test_oversized_space_is_rejected(observation_space, action_space):
    env = gym.Env()
    env.observation_space = observation_space
    env.action_space = action_space
    with pytest.raises(ValueError, match=r"has 10,000,000 .* The limit is 7,812,500"):
        DuelingDoubleDQN("MlpPolicy", env)


def test_size_limit_allows_narrow_networks_and_large_images():
    policies.check_network_size(policies.MlpPolicy, {}, spaces.Discrete(10**6), spaces.Discrete(10**6))
    policies.check_network_size(policies.MlpPolicy, dict(net_arch=[]), spaces.Discrete(10**7), spaces.Discrete(4))
    policies.check_network_size(policies.CnnPolicy, {}, spaces.Box(0, 255, (3, 2000, 2000), np.uint8), spaces.Discrete(4))


TRAINING_SCRIPT = """
import numpy as np
from helpers import IMAGE, VECTOR, RandomEnv, make_small_model

for space in (VECTOR, IMAGE):
    model = make_small_model(RandomEnv(space), n_steps=3, exploration_round_robin=True).learn(40)
    assert model._n_updates and model._learners.learner.uses_torch
    assert np.isfinite(model.logger.name_to_value["train/loss"])
np.testing.assert_array_equal(model.replay_buffer.next_observations[39], model._last_obs)
"""


def test_learn_with_jit_disabled():
    tests_directory = Path(__file__).parents[1]
    search_path = os.pathsep.join([str(tests_directory), str(tests_directory.parent)])
    variables = os.environ | dict(NUMBA_DISABLE_JIT="1", PYTHONPATH=search_path)
    subprocess.run([sys.executable, "-W", "error::RuntimeWarning", "-c", TRAINING_SCRIPT], env=variables, check=True)
