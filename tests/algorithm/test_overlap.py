"""Updates that overlap with env steps."""

import numpy as np
import pytest
from helpers import RandomEnv, assert_same_weights, make_small_model
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnvWrapper, VecMonitor

from sb3_dueling import DuelingDoubleDQN
from sb3_dueling.callbacks import ReplayHealthCallback


class BackgroundVecEnv(DummyVecEnv):
    steps_in_background = True

    def __init__(self):
        super().__init__([RandomEnv])
        self.events = []

    def step_async(self, actions):
        self.events.append("send")
        super().step_async(actions)

    def step_wait(self):
        self.events.append("wait")
        return super().step_wait()


class StepOverrideWrapper(VecEnvWrapper):
    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        return self.venv.step_wait()

    def step(self, actions):
        return super().step(actions)


class TrainOverrideDQN(DuelingDoubleDQN):
    def train(self, gradient_steps, batch_size):
        super().train(gradient_steps, batch_size)


class DeferredTrainingDQN(DuelingDoubleDQN):
    """A synchronous reference that defers each ``train`` call until the next action is selected."""

    pending_arguments = None

    def train(self, **arguments):
        self.pending_arguments = arguments
        self._n_train_calls += 1  # otherwise the model would update the target network itself

    def _sample_action(self, *args):
        actions = super()._sample_action(*args)
        self.run_pending_updates()
        return actions

    def run_pending_updates(self):
        if self.pending_arguments:
            super().train(**self.pending_arguments)
        self.pending_arguments = None


def record_events(wrap=lambda env: env, model_class=DuelingDoubleDQN, **settings):
    env = BackgroundVecEnv()
    model = model_class("MlpPolicy", wrap(env), learning_starts=1, train_freq=2, gradient_steps=1, n_steps=1, **settings)
    sample_batch = model.replay_buffer.sample_batch
    model.replay_buffer.sample_batch = lambda *args: env.events.append("train") or sample_batch(*args)
    model.learn(4)
    return " ".join(env.events)


@pytest.mark.parametrize("wrap", [lambda env: env, VecMonitor])
def test_updates_run_during_next_step_and_after_last_step(wrap):
    assert record_events(wrap) == "send wait send wait send train wait send wait train"


@pytest.mark.parametrize(
    "overrides", [dict(accelerate=False), dict(model_class=TrainOverrideDQN), dict(wrap=StepOverrideWrapper)]
)
def test_dqn_order_is_kept_for_overrides_and_without_acceleration(overrides):
    assert record_events(**overrides) == "send wait send wait train send wait send wait train"


def test_collect_rollouts_assigned_on_instance_still_trains():
    model = make_small_model(BackgroundVecEnv())
    update_counts = []

    def collect_rollouts(*args, **kwargs):
        update_counts.append(model._n_updates)
        return DuelingDoubleDQN.collect_rollouts(model, *args, **kwargs)

    model.collect_rollouts = collect_rollouts
    model.learn(32)
    assert update_counts == [0, 0, 0, 0, 0, 1, 2, 3]


def test_update_is_skipped_after_callback_resets_buffer():
    class BufferResetCallback(BaseCallback):
        def _on_rollout_start(self):
            if self.num_timesteps == 24:
                self.model.replay_buffer.reset()

        def _on_step(self):
            return True

    assert make_small_model(BackgroundVecEnv()).learn(32, BufferResetCallback())._n_updates == 3  # after 20, 28 and 32 steps


def test_batch_ages_are_recorded_at_sampling_time():
    model = make_small_model(BackgroundVecEnv())
    callback = ReplayHealthCallback()
    sampled_ages = []
    buffer = model.replay_buffer
    learner = model._learners.get_learner(model.policy)
    run_updates = learner.run_updates
    learner.run_updates = lambda *args: run_updates(*args) or sampled_ages.append(buffer.ages(buffer.last_indices))
    model.learn(40, callback)
    np.testing.assert_array_equal(callback._ages, sampled_ages[:-1])


def make_atari_env():
    return pytest.importorskip("sb3_dueling.envs.atari").AtariVecEnv("ALE/Breakout-v5", 2, seed=0, screen_size=20)


def test_overlapped_atari_training_matches_synchronous_reference():
    def train_model(model_class):
        env = make_atari_env()
        settings = dict(learning_starts=20, train_freq=1, gradient_steps=1, batch_size=8, n_steps=3, learning_rate=1e-2)
        return model_class("CnnPolicy", env, seed=0, buffer_size=200, **settings).learn(120)

    model = train_model(DuelingDoubleDQN)
    reference = train_model(DeferredTrainingDQN)
    reference.run_pending_updates()
    assert model._collector.steps_in_background and model._n_updates == reference._n_updates == 50
    np.testing.assert_array_equal(model.replay_buffer.actions[:60], reference.replay_buffer.actions[:60])
    assert_same_weights(model, reference)


def test_learn_works_after_keyboard_interrupt_in_update():
    model = make_small_model(make_atari_env(), train_freq=1)

    def raise_interrupt(*args):
        raise KeyboardInterrupt

    model.replay_buffer.sample_batch = raise_interrupt
    with pytest.raises(KeyboardInterrupt):
        model.learn(100)
    del model.replay_buffer.sample_batch
    games = model.env._vector_env
    assert model.learn(40, reset_num_timesteps=False)._n_updates > 0
    assert model.env._vector_env is games  # so their seeds are preserved
    model.env.step_async([0, 0])
    model.env.close()
