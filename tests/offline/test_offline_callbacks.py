"""Callbacks and the progress bar of ``learn_offline``."""

import numpy as np
import pytest
from helpers import Counter, Strict, make_small_model
from stable_baselines3.common import callbacks
from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env

from sb3_dueling import DuelingDoubleDQN, ResumableCheckpointCallback

EPISODE = dict(
    observations=np.float32([[100], [101], [102]]),
    actions=[0, 1],
    rewards=[1.0, 0.0],
    terminations=[False, True],
    truncations=[False, False],
)


def make_offline_model(env_class=Counter):
    return make_small_model(make_vec_env(env_class, 2)).add_episodes([EPISODE])


@pytest.mark.filterwarnings("error", "ignore::ResourceWarning")  # an earlier test's file may be finalized during this one
def test_callback_steps_are_gradient_steps(tmp_path):
    evaluator = EvalCallback(make_vec_env(Strict), eval_freq=3, n_eval_episodes=2, log_path=tmp_path, verbose=0)
    model = make_offline_model(Strict).learn_offline(7, callback=[evaluator, CheckpointCallback(3, tmp_path)])
    assert evaluator.evaluations_timesteps == [3, 6]
    checkpoint = DuelingDoubleDQN.load(tmp_path / "rl_model_6_steps")
    assert (checkpoint._n_updates, checkpoint.num_timesteps) == (6, 0)
    assert (model._n_updates, model.num_timesteps) == (7, 0)


def test_callback_stops_training():
    model = make_offline_model().learn_offline(10, callback=lambda variables, _: variables["step"] < 4)
    assert model._n_updates == 4


def test_callback_does_not_change_the_result():
    evaluator = EvalCallback(make_vec_env(Counter), eval_freq=2, n_eval_episodes=1, verbose=0)
    weights = [
        make_offline_model().learn_offline(6, callback=callback).policy.parameters_to_vector()
        for callback in (None, evaluator)
    ]
    np.testing.assert_array_equal(*weights)


def test_progress_bar_counts_gradient_steps(monkeypatch):
    counts = []

    class RecordingBar:
        def __init__(self, total):
            counts.append(total)
            self.update = counts.append
            self.refresh = lambda: None
            self.close = lambda: None

    monkeypatch.setattr(callbacks, "tqdm", RecordingBar)
    make_offline_model().learn_offline(2).learn_offline(3, progress_bar=True)
    assert counts == [3, 1, 1, 1]


def test_resumable_checkpoint_callback_is_rejected(tmp_path):
    with pytest.raises(ValueError, match=r"resumes only learn\(\)"):
        make_offline_model().learn_offline(2, callback=[ResumableCheckpointCallback(1, tmp_path / "run")])
    assert not (tmp_path / "run").exists()
