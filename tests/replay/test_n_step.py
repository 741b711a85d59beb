import warnings

import numpy as np
import pytest
from helpers import Counter, add_step, make_scalar_buffer, make_small_model, window
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.callbacks import StopTrainingOnMaxEpisodes
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_dueling import DuelingDoubleDQN, PrioritizedReplayBuffer


def compute_target(buffer, row, bootstrap=16):
    reward, discount, done, _ = window(buffer, row)
    return reward + (1 - done) * discount * bootstrap


def test_bootstrap_discount_matches_window_length():
    buffer = make_scalar_buffer()
    add_step(buffer, 0, 1)
    add_step(buffer, 1, 2)
    assert compute_target(buffer, 0) == 6
    add_step(buffer, 2, 4)
    add_step(buffer, 3, 100)
    assert compute_target(buffer, 0) == 5
    assert window(buffer, 0)[3] == 3


@pytest.mark.parametrize(
    ("ending", "handle_timeouts", "expected"), [("time_limit", True, 6), ("done", True, 2), ("time_limit", False, 2)]
)
def test_window_stops_at_episode_end(ending, handle_timeouts, expected):
    buffer = make_scalar_buffer(handle_timeout_termination=handle_timeouts)
    add_step(buffer, 0, 1)
    add_step(buffer, 1, 2, **{ending: True})
    add_step(buffer, 2, 100)
    assert compute_target(buffer, 0) == expected


def test_a_window_stops_at_the_write_position_and_wraps_around():
    buffer = make_scalar_buffer(size=4)
    for state in range(6):
        add_step(buffer, state, state + 1)
    assert window(buffer, 1) == (6, 0.5, 0, 6)
    assert window(buffer, 3) == (4 + 2.5 + 1.5, 0.125, 0, 6)


def test_last_transitions_of_episode_are_kept():
    buffer = make_scalar_buffer()
    add_step(buffer, 0, 0)
    add_step(buffer, 1, 1, done=True)
    assert buffer.n_stored == 2
    assert [window(buffer, row)[::2] for row in (0, 1)] == [(0.5, 1), (1, 1)]


def test_observation_discontinuity_ends_window():
    buffer = make_scalar_buffer()
    for state, reward in ((0, 1), (1, 2), (50, 100)):
        add_step(buffer, state, reward)
    assert window(buffer, 0) == (2, 0.25, 0, 2)


@pytest.mark.parametrize("size", [1, 2])
def test_buffer_shorter_than_n_steps(size):
    buffer = make_scalar_buffer(size=size)
    for state in range(4):
        add_step(buffer, state, 1)
    assert window(buffer, 0) == ((1, 0.5, 0, 4) if size == 1 else (1.5, 0.25, 0, 4))


def test_a_time_limit_bootstraps_from_the_final_observation():
    buffer = make_small_model(Counter(2, lambda episode, step: step, time_limit=True), n_steps=3).learn(8).replay_buffer
    assert window(buffer, 0) == (2, 0.25, 0, 102)


@pytest.mark.parametrize("buffer_class", [None, PrioritizedReplayBuffer, NStepReplayBuffer])
def test_n_steps_and_gamma_are_passed_to_buffer(buffer_class, tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model = make_small_model(Counter(), n_steps=3, replay_buffer_class=buffer_class).learn(8)
        assert window(model.replay_buffer, 0)[1] == 0.125
        model.save(tmp_path / "model")
        model = DuelingDoubleDQN.load(tmp_path / "model", Counter(), gamma=0.9).learn(8)
    assert window(model.replay_buffer, 0)[1] == pytest.approx(0.729)


def test_n_steps_is_rejected_for_unsupported_buffer_class():
    with pytest.raises(ValueError, match=r"n_steps=3.*ReplayBuffer"):
        make_small_model(n_steps=3, replay_buffer_class=ReplayBuffer)


class ConstantObservationEnv(Counter):
    """Always returns the observation 0, so that discontinuities cannot be detected from the observations."""

    def observe(self):
        return np.zeros(1, np.float32)


def make_constant_env(first_episode=1):
    return ConstantObservationEnv(10, lambda episode, step: step if episode == 1 else 100, first_episode=first_episode)


@pytest.mark.parametrize("scenario", ["learn", "set_env", "reload", "evaluation", "interrupt"])
def test_window_does_not_span_episodes(scenario, tmp_path):
    model = make_small_model(make_constant_env(), n_steps=3, train_freq=1)
    if scenario == "interrupt":

        def interrupt(*_):
            if model.num_timesteps == 3:
                raise KeyboardInterrupt
            return True

        with pytest.raises(KeyboardInterrupt):
            model.learn(10, interrupt)
    else:
        model.learn(2)
    if scenario == "set_env":
        model.set_env(make_constant_env(2))
    elif scenario == "evaluation":
        evaluate_policy(model, model.get_env(), 1)
    elif scenario == "reload":
        model.save(tmp_path / "model")
        model.save_replay_buffer(tmp_path / "buffer")
        model = DuelingDoubleDQN.load(tmp_path / "model", make_constant_env(2))
        model.load_replay_buffer(tmp_path / "buffer")
    model.learn(2, reset_num_timesteps=scenario == "learn")
    assert window(model.replay_buffer, 0)[:3] == (2, 0.25, 0)


def test_window_spans_continued_learn_calls():
    model = make_small_model(make_constant_env(), n_steps=3, train_freq=1).learn(2).learn(2, reset_num_timesteps=False)
    assert window(model.replay_buffer, 0)[:2] == (2.75, 0.125)


def test_stopping_callback_drops_no_transition():
    model = make_small_model(Counter(3, lambda episode, step: float(step == 3)), n_steps=3)
    model.learn(100, StopTrainingOnMaxEpisodes(1))
    assert model.replay_buffer.rewards[: model.replay_buffer.pos, 0].tolist() == [0, 0, 1]
    model.learn(4, reset_num_timesteps=False)
    assert model.replay_buffer.observations[:5, 0, 0].tolist() == [100, 101, 102, 200, 201]
