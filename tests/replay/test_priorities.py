import numpy as np
import pytest
from helpers import RandomEnv, add_step, make_scalar_buffer, make_small_model
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.env_util import make_vec_env

from sb3_dueling import DuelingDoubleDQN


def make_buffer(td_errors, **settings):
    buffer = make_scalar_buffer(**settings)
    for state in range(len(td_errors)):
        add_step(buffer, state)
    buffer.update_priorities(np.arange(len(td_errors)), td_errors)
    return buffer


def get_leaf_priorities(buffer):
    return buffer.sampler.tree.leaves[: buffer.n_stored].tolist()


def test_newest_transition_is_sampled():
    buffer = make_scalar_buffer()
    add_step(buffer, 0)
    add_step(buffer, 1)
    assert np.bincount(buffer.sample(100).indices).tolist() == [50, 50]


def test_sampling_is_proportional_and_stratified():
    assert np.bincount(make_buffer([1, 4, 9, 16], alpha=0.5).sample(1000).indices).tolist() == [100, 200, 300, 400]


def test_uniform_sampling_ignores_td_errors():
    np.random.seed(0)
    sample = make_buffer([1, 100], prioritized=False).sample(4000)
    assert sample.indices.mean() == pytest.approx(0.5, abs=0.03)
    assert (sample.weights == 1).all()


def test_alpha_is_applied_once_to_new_transitions():
    buffer = make_buffer([16], alpha=0.5)
    add_step(buffer, 1)
    assert get_leaf_priorities(buffer) == [4, 4]


def test_new_transitions_get_max_priority():
    buffer = make_buffer([2.5])
    buffer.update_priorities([0], [0.5])
    add_step(buffer, 1)
    assert get_leaf_priorities(buffer) == [0.5, 2.5]


def test_priority_is_the_absolute_error():
    assert get_leaf_priorities(make_buffer([-3, 3])) == [3, 3]


@pytest.mark.parametrize("beta", [1.0, 0.5])
def test_importance_weights_are_normalized_per_batch(beta):
    indices, weights = make_buffer([1, 2, 4]).sampler.sample_indices(np.array([0.5, 0.5]), beta)
    assert indices.tolist() == [1, 2]
    assert weights.tolist() == pytest.approx([1, 0.5**beta])


@pytest.mark.parametrize(
    ("indices", "errors", "message"),
    [
        ([0, 1], [5, np.nan], "finite"),
        ([0, 1], [5, np.inf], "finite"),
        ([0, 2], [5, 5], "not within"),
        ([-1], [5], "not within"),
    ],
)
def test_invalid_update_leaves_priorities_unchanged(indices, errors, message):
    buffer = make_buffer([1, 2])
    with pytest.raises(ValueError, match=message):
        buffer.update_priorities(indices, errors)
    assert (get_leaf_priorities(buffer), buffer.sampler.tree.total, buffer.sampler.max_priority) == ([1, 2], 3, 2)


def test_transition_with_zero_td_error_is_still_sampled():
    buffer = make_small_model().learn(4).replay_buffer
    buffer.update_priorities(np.arange(4), np.zeros(4))
    assert set(buffer.sample(40).indices) == {0, 1, 2, 3}


def test_assigning_alpha_rescales_stored_priorities():
    buffer = make_buffer([4, 9])
    buffer.alpha = 0.5
    add_step(buffer, 2)
    assert get_leaf_priorities(buffer) == [2, 3, 3]


def test_buffer_size_not_divisible_by_n_envs():
    buffer = make_small_model(make_vec_env(RandomEnv, 3), buffer_size=10, learning_starts=100).learn(60).replay_buffer
    assert np.bincount(buffer.sample(90).indices).tolist() == [10] * 9


@pytest.mark.parametrize("n_envs", [1, 4])
def test_beta_anneals_to_one_and_survives_loading(n_envs, tmp_path):
    model = make_small_model(make_vec_env(RandomEnv, n_envs), train_freq=32, prioritized_replay_beta0=0.4)
    model.learn(1000, ConvertCallback(lambda *_: model.num_timesteps < 500))
    model.save(tmp_path / "model")
    assert DuelingDoubleDQN.load(tmp_path / "model").prioritized_replay_beta == pytest.approx(0.7)
    model.learn(1000)  # the last rollout overshoots
    assert model.replay_buffer.beta == model.logger.name_to_value["train/beta"] == 1


def test_late_priorities_skip_overwritten_transitions():
    buffer = make_buffer([1, 1, 1, 1], size=4)
    _, update_priorities = buffer.sample_batch(4)
    add_step(buffer, 4)
    update_priorities(np.float32([5, 6, 7, 8]), np.zeros(4, bool))
    assert get_leaf_priorities(buffer) == [1, 6, 7, 8]


@pytest.mark.parametrize("invalidate", [lambda buffer: buffer.resize(2), lambda buffer: buffer.reset()])
def test_late_priorities_are_dropped_once_the_indices_are_invalid(invalidate):
    buffer = make_buffer([1, 1, 1, 1], size=4)
    _, update_priorities = buffer.sample_batch(4)
    invalidate(buffer)
    add_step(buffer, 4)
    update_priorities(np.float32([5, 6, 7, 8]), np.zeros(4, bool))
    assert set(get_leaf_priorities(buffer)) == {1}
