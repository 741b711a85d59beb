"""The zoo's commands with a history, and with observation spaces that SB3 does not support."""

from pathlib import Path

import gymnasium as gym
import pytest
from gymnasium import spaces
from helpers import VECTOR, RandomEnv
from test_zoo import run_script, set_up_zoo, train, write_config  # noqa: F401  # the fixture applies here too

EVALUATION_ARGUMENTS = ["--eval-freq", 30, "--eval-episodes", 1]


@pytest.mark.parametrize("env_id", ["CartPoleNoVel-v1", "PendulumNoVel-v1"])
def test_history_recipe_trains_and_enjoys(env_id, capsys):
    config = Path(__file__).parents[2] / "hyperparams" / "history.yml"
    run_script("train", "--conf", config, "-n", 120, "--eval-freq", 110, "--eval-episodes", 1, env=env_id)
    run_script("enjoy", "--no-render", "-n", 510, env=env_id)
    output = capsys.readouterr().out
    assert "'history_length': 8" in output or "('history_length', 8)" in output
    assert "Mean reward" in output


@pytest.mark.parametrize(
    ("policy", "space"),
    [
        ("MlpPolicy", spaces.Tuple([spaces.Discrete(3, start=1), VECTOR])),
        ("MultiInputPolicy", spaces.Dict(arm=spaces.Dict(joints=VECTOR), goal=spaces.Tuple([VECTOR]))),
    ],
)
def test_structured_observations_train_and_enjoy(policy, space, monkeypatch, capsys):
    monkeypatch.setitem(gym.registry, "Nested-v0", gym.envs.registration.EnvSpec("Nested-v0", lambda: RandomEnv(space)))
    write_config(policy=policy, n_envs=2)
    assert train(*EVALUATION_ARGUMENTS, env="Nested-v0")._n_updates > 0
    run_script("enjoy", "--no-render", "-n", 60, env="Nested-v0")
    assert "Mean reward" in capsys.readouterr().out
