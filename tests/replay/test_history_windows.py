"""The histories that replay assembles, against a reference that records every episode in a list."""

import copy
import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from helpers import RandomEnv, make_small_model
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_dueling import DuelingDoubleDQN
from sb3_dueling.replay import pools

LENGTH = 4


class Recorder(gym.Env):
    """Each observation is a unique number. ``windows`` maps it to the inputs that the network must get there."""

    observation_space = spaces.Box(0, np.inf, (1,))
    action_space = spaces.Discrete(2, start=3)

    def __init__(self, windows):
        self.windows = windows

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_ids = []
        self.actions = []
        return self.record_observation(), {}

    def step(self, action):
        self.actions.append([action == 3, action == 4])
        return self.record_observation(), 1.0, self.np_random.random() < 0.1, len(self.actions) == 9, {}

    def record_observation(self):
        self.step_ids.append(len(self.windows))
        step_ids = ([self.step_ids[0]] * LENGTH + self.step_ids)[-LENGTH:]
        actions = ([[0, 0]] * LENGTH + self.actions)[1 - LENGTH :]
        self.windows.append([*np.diff(step_ids), step_ids[-1], *np.ravel(actions)])
        return np.float32(step_ids[-1:])


class Image(gym.ObservationWrapper):
    observation_space = spaces.Box(0, np.inf, (1, 8, 8))

    def observation(self, observation):
        return np.full((1, 8, 8), observation[0], np.float32)


def make_env(kind, windows):
    factories = [lambda: Recorder(windows)] * 3
    return DummyVecEnv(factories) if kind == "sb3" else SyncVectorEnv(factories, autoreset_mode=kind)


def assert_inputs_match(inputs, windows):
    inputs = np.asarray(inputs)
    np.testing.assert_array_equal(inputs, np.array(windows)[inputs[:, LENGTH - 1].astype(int)])


def assert_samples_match(buffer, windows):
    samples = buffer.sample(1000)
    assert_inputs_match(samples.observations, windows)
    assert_inputs_match(samples.next_observations, windows)
    return samples


@pytest.mark.parametrize("prioritized", [True, False])
@pytest.mark.parametrize("kind", ["sb3", *AutoresetMode])
def test_sampled_histories_match_reference(kind, prioritized):
    windows = []
    settings = dict(buffer_size=90, gradient_steps=0, prioritized_replay=prioritized, cut_traces=False)
    model = make_small_model(make_env(kind, windows), policy="MlpPolicy", history_length=LENGTH, **settings)
    # Each learn() call makes a discontinuity. The ring wraps, shrinks and grows.
    for n_steps, buffer_size in ((36, 90), (36, 90), (48, 90), (12, 60), (12, 150), (120, 150)):
        model.learn(n_steps)
        model.buffer_size = buffer_size
        samples = assert_samples_match(model.replay_buffer, windows)
    skipped = model.replay_buffer.columns.get("skipped", np.zeros((50, 3), bool))
    is_sampleable = ~np.roll(skipped, -model.replay_buffer.pos, 0)[LENGTH - 1 :]
    assert len(set(samples.indices)) == is_sampleable.sum()
    assert_samples_match(pickle.loads(pickle.dumps(model.replay_buffer)), windows)


@pytest.mark.parametrize("kind", ["sb3", *AutoresetMode])
def test_actor_sees_histories_of_reference(kind):
    windows = []
    actor_inputs = []

    class Spy(DuelingDoubleDQN):
        def predict(self, observation, state=None, episode_start=None, deterministic=False):
            is_acting = ~getattr(self.env, "is_reset_pending", np.zeros(3, bool))
            actor_inputs.append(self.policy.encoder.encode(observation, state)[is_acting])
            return super().predict(observation, state, episode_start, deterministic)

    model = make_small_model(make_env(kind, windows), Spy, policy="MlpPolicy", history_length=LENGTH)
    model.learn(60).learn(60, reset_num_timesteps=False).learn(60)
    assert_inputs_match(np.concatenate(actor_inputs), windows)


def test_each_observation_of_history_is_normalized():
    windows = []
    env = VecNormalize(make_env("sb3", windows))
    model = make_small_model(env, history_length=LENGTH, gradient_steps=0).learn(120)
    indices = np.arange(120)
    raw_samples = model.replay_buffer._get_samples(indices)
    normalized = model.replay_buffer._get_samples(indices, env)
    for name in ("observations", "next_observations"):
        expected = getattr(raw_samples, name).numpy().copy()
        expected[:, LENGTH - 1] -= env.obs_rms.mean
        expected[:, :LENGTH] /= np.sqrt(env.obs_rms.var)
        np.testing.assert_allclose(getattr(normalized, name), expected, atol=1e-5)
    state = model._collector.get_policy_state()
    np.testing.assert_allclose(model.policy.encoder.encode(model._last_obs, state)[:, LENGTH - 1 : LENGTH], model._last_obs)
    assert abs(state[0]).max() < 3


def test_frames_are_stored_once_and_stacked_in_order():
    windows = []
    model = make_small_model(Image(Recorder(windows)), policy="CnnPolicy", history_length=LENGTH, gradient_steps=0).learn(40)
    assert model.replay_buffer.storages[None].n_used_slots <= len(windows)
    samples = model.replay_buffer.sample(200)
    for images in (samples.observations, samples.next_observations):
        actions, step_ids = images[:, :, 0, 0].split([LENGTH - 1, LENGTH], 1)
        one_hot = th.stack([actions == 0.5, actions == 1], 2).flatten(1)
        assert_inputs_match(th.cat([step_ids.diff(), step_ids[:, -1:], one_hot], 1), windows)


def test_device_frames_give_same_histories(monkeypatch):
    env = RandomEnv(spaces.Box(0, 255, (1, 16, 16), np.uint8))
    buffer = make_small_model(env, policy="CnnPolicy", history_length=LENGTH, gradient_steps=0).learn(20).replay_buffer
    expected = buffer.read_observations(np.arange(20))
    monkeypatch.setattr(pools, "get_device_memory_budget", lambda device: 10**6)
    buffer.storages[None].move_to(th.device("cpu"), 20, 40)
    assert isinstance(buffer.sample_batch(2)[0].observations, th.Tensor)
    np.testing.assert_array_equal(buffer.read_observations(np.arange(20)), expected)


def test_offline_histories_match_reference(tmp_path):
    windows = []
    env = Recorder(windows)
    episodes = []
    for actions in ([3, 4, 4, 3, 4], [4], [4, 3, 3]):
        observations = [env.reset(seed=0)[0], *(env.step(action)[0] for action in actions)]
        flags = [False] * len(actions)
        episodes.append(dict(observations=observations, actions=actions, rewards=flags, terminations=flags, truncations=flags))
    model = make_small_model(env, history_length=LENGTH).add_episodes(episodes).learn_offline(2)
    assert_samples_match(model.replay_buffer.offline_dataset, windows)
    assert_samples_match(copy.deepcopy(model).replay_buffer.offline_dataset, windows)
    # A buffer holds no history, so a model with any length can load it.
    make_small_model(env).add_episodes(episodes).save_replay_buffer(tmp_path / "buffer")
    model = make_small_model(env, history_length=LENGTH)
    model.load_replay_buffer(tmp_path / "buffer")
    assert_samples_match(model.replay_buffer.offline_dataset, windows)
