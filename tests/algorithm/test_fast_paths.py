"""The kernels that select actions, store a step and run all updates, against the general code that a subclass gets."""

from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from helpers import FLAT, SPACES, STABLE_ADAM_KWARGS, VECTOR, RandomEnv, Strict, assert_same_weights, make_small_model
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_dueling import DuelingDoubleDQN, PrioritizedReplayBuffer
from sb3_dueling.learners import DivergenceError
from sb3_dueling.learners.numba.learner import NumbaLearner


class GeneralBuffer(PrioritizedReplayBuffer):
    def add(self, *transition):
        super().add(*transition)


class GeneralDQN(DuelingDoubleDQN):
    def predict(self, *args, **kwargs):
        return super().predict(*args, **kwargs)


ENVS = dict(
    box=RandomEnv,
    float64=lambda: RandomEnv(SPACES["matrix"]),
    categories=lambda: RandomEnv(SPACES["multi_discrete"], spaces.Discrete(3, start=5)),
    dict=lambda: RandomEnv(spaces.Dict(a=VECTOR, b=spaces.Box(-1, 1, (2,)))),
    flat_actions=lambda: RandomEnv(VECTOR, FLAT),
    branched_actions=lambda: RandomEnv(VECTOR, spaces.MultiDiscrete([12, 13], start=[0, 2])),
    masks=Strict,
)
SETTINGS = dict(
    defaults={},
    # More updates than one kernel call runs, with a rate at which the weight decay interrupts it.
    many_updates=dict(train_freq=30, gradient_steps=70, learning_rate=3e-3),
    other_target=dict(td_target="target", loss="huber", cut_traces=False, target_update_interval=20, advantage_learning=0.5),
)


@pytest.mark.parametrize(
    ("env_name", "settings_name"), [*((name, "defaults") for name in ENVS), *(("box", name) for name in list(SETTINGS)[1:])]
)
@pytest.mark.parametrize("n_envs", [1, 3])
def test_fast_paths_match_general_paths(env_name, settings_name, n_envs):
    settings = dict(buffer_size=60, policy_kwargs=STABLE_ADAM_KWARGS) | SETTINGS[settings_name]
    fast = make_small_model(make_vec_env(ENVS[env_name], n_envs), **settings).learn(150)
    general = make_small_model(make_vec_env(ENVS[env_name], n_envs), GeneralDQN, replay_buffer_class=GeneralBuffer, **settings)
    general.learn(150)

    assert fast.replay_buffer.get_arrays() is not None
    assert general.replay_buffer.get_arrays() is None
    np.testing.assert_equal(dict(fast.replay_buffer.columns), dict(general.replay_buffer.columns))
    for name in ("observations", "next_observations", "last_indices"):
        np.testing.assert_equal(getattr(fast.replay_buffer, name), getattr(general.replay_buffer, name))
    np.testing.assert_allclose(fast.replay_buffer.sampler.tree.nodes, general.replay_buffer.sampler.tree.nodes, rtol=1e-4)
    assert fast.replay_buffer.sampler.max_priority == pytest.approx(general.replay_buffer.sampler.max_priority)
    assert_same_weights(fast, general, atol=1e-6)
    assert fast.logger.name_to_value == pytest.approx(general.logger.name_to_value)


MIXED_DICT = spaces.Dict(a=VECTOR, b=spaces.Box(0, 5, (2, 2)), c=VECTOR)


@pytest.mark.parametrize(
    ("space", "options"),
    [
        (VECTOR, {}),
        (VECTOR, dict(clip_obs=0.7, clip_reward=0.3, epsilon=0.1)),
        (VECTOR, dict(norm_obs=False)),
        (SPACES["matrix"], dict(norm_reward=False)),
        (MIXED_DICT, dict(norm_obs_keys=["b", "c"])),
    ],
)
def test_update_kernel_matches_vec_normalize(space, options, monkeypatch):
    def train_model(**settings):
        env = VecNormalize(make_vec_env(lambda: RandomEnv(space), 2), **options)
        return make_small_model(env, policy_kwargs=STABLE_ADAM_KWARGS, **settings).learn(150)

    general = train_model(replay_buffer_class=GeneralBuffer)
    monkeypatch.setattr(NumbaLearner, "step", None)  # the general path would fail
    assert_same_weights(train_model(), general, atol=1e-5)


class NegatedRewards(VecNormalize):
    def normalize_reward(self, reward):
        return -super().normalize_reward(reward)


@pytest.mark.parametrize("normalizer_class", [NegatedRewards, partial(VecNormalize, clip_obs=np.array([0.5, 1, 2]))])
def test_customized_vec_normalize_transforms_the_batches(normalizer_class):
    fast, general = (
        make_small_model(normalizer_class(make_vec_env(RandomEnv)), replay_buffer_class=buffer_class).learn(60)
        for buffer_class in (None, GeneralBuffer)
    )
    assert_same_weights(fast, general)


@pytest.mark.parametrize(("env_name", "settings_name"), [("box", "many_updates"), ("masks", "other_target")])
@pytest.mark.parametrize("batch_size", [8, 37])
def test_two_thread_kernel_matches_general_path(env_name, settings_name, batch_size, two_threads):
    settings = dict(batch_size=batch_size, policy_kwargs=STABLE_ADAM_KWARGS) | SETTINGS[settings_name]
    fast, repeated, general = (
        make_small_model(ENVS[env_name](), replay_buffer_class=buffer_class, **settings).learn(120)
        for buffer_class in (None, None, GeneralBuffer)
    )
    assert len(fast._learners.learner._shards) == (2 if batch_size > 16 else 1)
    assert_same_weights(fast, repeated)
    assert_same_weights(fast, general, atol=1e-5)
    assert fast.logger.name_to_value == pytest.approx(general.logger.name_to_value, rel=1e-4)


@pytest.mark.parametrize("invalid_rows", [slice(0, 16), slice(48, 64), slice(None)], ids=["first", "second", "both"])
def test_error_on_either_thread_is_raised_and_training_can_continue(invalid_rows, two_threads):
    model = make_small_model(learning_starts=100).learn(64)
    actions = model.replay_buffer.actions
    actions[invalid_rows] += 7  # equal priorities give each transition its own stratum
    with pytest.raises(ValueError, match="not in the action space"):
        model.train(3, 64)
    actions[invalid_rows] -= 7
    model.train(3, 64)
    assert {state["step"].item() for state in model.policy.optimizer.state.values()} == {3}


def make_started_buffer(**settings):
    buffer = PrioritizedReplayBuffer(10, VECTOR, spaces.Discrete(2), "cpu", **settings)
    obs = np.zeros((1, 3), np.float32)
    step = dict(obs=obs, next_obs=obs, action=np.array([1]), reward=np.ones(1), done=np.array([False]))
    buffer.add(**step, infos=[{}])
    return buffer, step


def test_try_append_rejects_unsupported_steps():
    buffer, step = make_started_buffer()
    obs = step["obs"]
    changes = [dict(done=np.array([True])), dict(reward=np.array([np.inf])), dict(obs=obs + 1), dict(next_obs=obs + np.nan)]
    for change in [*changes, dict(next_obs=obs[:, :2]), dict(obs=obs.astype(float)), dict(action=np.array([1, 1]))]:
        assert not buffer.try_append(**step | change)
    assert buffer.pos == 1
    assert not buffer.rewards[1:].any()
    assert buffer.try_append(**step)
    assert buffer.rewards[:3, 0].tolist() == [1, 1, 0]


def test_update_kernel_stops_at_divergence():
    model, reference = (make_small_model().learn(40) for _ in range(2))
    model.replay_buffer.next_observations[:] = np.nan
    with pytest.raises(DivergenceError):
        model.train(5, 8)
    assert_same_weights(model, reference)


@pytest.mark.parametrize("env", [RandomEnv(spaces.Box(-1, 1, (9,))), RandomEnv(VECTOR, FLAT)], ids=["observations", "actions"])
def test_update_kernel_rejects_buffer_of_other_spaces(env):
    model = make_small_model().learn(40)
    model.replay_buffer = make_small_model(env).learn(40).replay_buffer
    with pytest.raises(ValueError, match="space"):
        model.train(1, 8)


@pytest.mark.parametrize("dtype", [np.float16, object])
def test_try_append_rejects_reward_dtype_without_kernel(dtype):
    buffer, step = make_started_buffer()
    assert not buffer.try_append(**step | dict(reward=np.ones(1, dtype)))


def test_try_append_rejects_row_outside_of_arrays():
    buffer, step = make_started_buffer()
    buffer.buffer_size = 20
    buffer.pos = 10
    assert not buffer.try_append(**step)


def test_try_append_rejects_step_after_alpha_changes():
    buffer, step = make_started_buffer(alpha=0.0)
    buffer.alpha = 0.5
    assert not buffer.try_append(**step)


def test_updates_read_dict_observations_by_key():
    subspaces = [("a", VECTOR), ("b", VECTOR)]
    models = [make_small_model(RandomEnv(spaces.Dict(subspaces)), policy_kwargs=STABLE_ADAM_KWARGS) for _ in range(2)]
    for model, buffer_subspaces in zip(models, (subspaces, subspaces[::-1]), strict=True):
        buffer = PrioritizedReplayBuffer(20, spaces.Dict(buffer_subspaces), model.action_space, "cpu")
        for a, b in np.random.default_rng(0).uniform(-1, 1, (10, 2, 1, 3)):
            buffer.add(dict(a=a, b=b), dict(a=-a, b=-b), np.array([1]), a[:, 0], np.array([False]), [{}])
        model.replay_buffer = buffer
        model.train(3, 8)
        assert buffer.get_arrays() is not None
    assert_same_weights(*models)


def test_updates_with_only_next_masks_use_general_path():
    model = make_small_model().learn(40)
    model.replay_buffer.columns["next_masks"][:, :, 0] = False
    assert model.replay_buffer.get_arrays() is None
    model.train(2, 8)


def test_update_kernel_terminates_with_nan_learning_rate():
    model = make_small_model().learn(40)
    model.lr_schedule = lambda _: np.nan
    with pytest.raises(DivergenceError):
        model.train(5, 8)


def test_update_kernel_rejects_priority_overflow():
    model = make_small_model(prioritized_replay_alpha=1, prioritized_replay_eps=1e308, learning_starts=100).learn(40)
    with pytest.raises(ValueError, match="Priorities must be finite"):
        model.train(1, 8)
