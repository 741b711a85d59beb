from functools import cache

import numpy as np
import pytest
from gymnasium import spaces
from helpers import SPACES, Counter, RandomEnv, flatten_state, make_small_model
from stable_baselines3.common.env_util import make_vec_env

from sb3_dueling.collection.exploration import MAX_COUNT_DIFFERENCE, Exploration
from sb3_dueling.config import DefaultsContext, DQNConfig

GREEDY_ACTION = 4  # masked, so it is never a random action


@cache
def make_config(**settings):
    settings = dict(round_robin=False, per_episode=False) | settings
    return DQNConfig.resolve({f"exploration_{name}": value for name, value in settings.items()}, DefaultsContext(1, False))


def sample_actions(n_envs, max_hold, epsilon, n_steps):
    exploration = Exploration(n_envs, (0, 5))
    rng = np.random.default_rng(0)
    actions = np.full((n_steps, n_envs), GREEDY_ACTION)
    for row in actions:
        exploration.explore(
            row, epsilon, np.tile(np.arange(5) != GREEDY_ACTION, (n_envs, 1)), None, make_config(max_hold=max_hold), rng
        )
    return actions


@pytest.mark.parametrize("max_hold", [1, 60])
@pytest.mark.parametrize("epsilon", [0, 0.1, 0.5, 1])
def test_epsilon_is_the_fraction_of_random_steps(max_hold, epsilon):
    assert np.mean(sample_actions(20, max_hold, epsilon, 2000) != GREEDY_ACTION) == pytest.approx(epsilon, abs=0.015)


@pytest.mark.parametrize(("max_hold", "repeat_fraction"), [(1, 0.25), (2, 1 / 6 + 5 / 6 * 0.25)])
def test_holds_repeat_actions(max_hold, repeat_fraction):
    actions = sample_actions(20, max_hold, 1, 1000)  # with a cap of 2, holds last 1.2 steps on average
    assert np.mean(actions[1:] == actions[:-1]) == pytest.approx(repeat_fraction, abs=0.015)


def test_a_hold_ends_with_its_episode():
    model = make_small_model(Counter(1), exploration_max_hold=1000, learning_starts=1000).learn(400)
    assert np.mean(np.diff(model.replay_buffer.actions[:400, 0, 0]) == 0) == pytest.approx(0.5, abs=0.08)


def test_envs_explore_independently():
    settings = dict(exploration_initial_eps=0.3, exploration_final_eps=0.3, learning_starts=0)
    model = make_small_model(make_vec_env(RandomEnv, 8), gradient_steps=0, buffer_size=4000, **settings)
    model.q_net.q_net[-1].advantage[-1].bias.data[0] = 1000
    model.learn(4000)
    predicted = np.array([model.predict(model._last_obs)[0] for _ in range(500)])
    for actions in (model.replay_buffer.actions[..., 0], predicted):
        assert np.mean((actions != 0).any(axis=1)) == pytest.approx(1 - 0.8**8, abs=0.06)


@pytest.mark.parametrize("accelerate", [True, False])
def test_equal_seeds_give_equal_runs(accelerate):
    models = [make_small_model(make_vec_env(RandomEnv, 2), seed=seed, accelerate=accelerate) for seed in (1, 1, 2)]
    weights, same_seed_weights, other_seed_weights = (flatten_state(model.learn(100).policy) for model in models)
    assert weights.equal(same_seed_weights)
    assert not weights.equal(other_seed_weights)


def get_stored_actions(model):
    """Return the actions of each stored observation, in the order of steps and then of envs."""
    buffer = model.replay_buffer
    actions_by_observation = {}
    for row, env in np.ndindex(buffer.pos, model.n_envs):
        parts = buffer.observations.values() if isinstance(buffer.observations, dict) else [buffer.observations]
        actions_by_observation.setdefault(repr([part[row, env] for part in parts]), []).append(buffer.actions[row, env, 0])
    return list(actions_by_observation.values())


@pytest.mark.parametrize("n_envs", [1, 3])
@pytest.mark.parametrize(
    "space",
    [spaces.Discrete(5), spaces.Box(-1, 0, (2,), np.int8), spaces.Dict(a=spaces.MultiBinary(2), b=spaces.MultiDiscrete([2]))],
    ids=str,
)
@pytest.mark.parametrize("round_robin", [None, False])
def test_round_robin_cycles_actions_per_state_across_learn_calls(round_robin, space, n_envs):
    env = make_vec_env(lambda: RandomEnv(space, action_space=spaces.Discrete(4, start=-1)), n_envs)
    settings = dict(exploration_round_robin=round_robin, exploration_per_episode=False)
    model = make_small_model(env, learning_starts=1000, **settings)
    sequences = get_stored_actions(model.learn(120).learn(120))
    rounds = [tuple(actions[start : start + 4]) for actions in sequences for start in range(0, len(actions) - 3, 4)]
    assert all(set(round_actions) == {-1, 0, 1, 2} for round_actions in rounds) is (round_robin is None)
    assert len(set(rounds)) > 15  # of the 24 orders


def test_round_robin_counts_greedy_actions_up_to_a_cap():
    settings = dict(exploration_initial_eps=0.2, exploration_final_eps=0.2, learning_starts=0)
    model = make_small_model(RandomEnv(spaces.Discrete(1)), gradient_steps=0, buffer_size=5000, **settings)
    for greedy_action in (0, 1):
        model.q_net.q_net[-1].advantage[-1].bias.data[greedy_action] = 1000 * (1 + greedy_action)
        model.learn(2000)
    (actions,) = np.array(get_stored_actions(model))
    assert np.mean(actions[:2000] != 0) == pytest.approx(0.2, abs=0.025)  # uniform sampling would give 0.13
    actions_before_retry = actions[2000 : 2000 + np.argmax(actions[2000:] == 0)]
    assert np.sum(actions_before_retry == 2) == pytest.approx(MAX_COUNT_DIFFERENCE, abs=5)


def test_round_robin_respects_masks_and_bounds_the_count_table(monkeypatch):
    monkeypatch.setattr("sb3_dueling.collection.exploration.MAX_STATES", 2)
    exploration = Exploration(3, (0, 80))
    rng = np.random.default_rng(0)
    actions = np.zeros((20, 2, 3), np.int64)
    for row in actions.reshape(-1, 3):
        exploration.explore(
            row, 1.0, np.tile(np.isin(range(80), [1, 70]), (3, 1)), np.array([7, 8, 9]), make_config(round_robin=True), rng
        )
    assert (np.sort(actions, axis=1) == [[1], [70]]).all((0, 1)).tolist() == [True, True, False]
    assert len(exploration.get_count_table()) == 2


def test_callback_can_change_exploration_settings():
    def disable_round_robin(local_variables, _):
        local_variables["self"].exploration_round_robin = False
        local_variables["self"].exploration_max_hold = 1
        return True

    model = make_small_model(RandomEnv(spaces.Discrete(1)), learning_starts=2000, buffer_size=2000, exploration_max_hold=1000)
    (actions,) = get_stored_actions(model.learn(1500, disable_round_robin))
    assert np.mean(np.diff(actions) == 0) == pytest.approx(1 / 3, abs=0.04)


@pytest.mark.parametrize("space", SPACES)
def test_round_robin_is_the_default_except_for_images(space):
    expected = "image" not in space
    assert make_small_model(RandomEnv(SPACES[space])).exploration_round_robin is expected


@pytest.mark.parametrize("epsilon", [0, 0.05, 0.5, 1])
def test_per_episode_epsilon_has_the_configured_mean(epsilon):
    exploration = Exploration(2000, (0, 5))
    rng = np.random.default_rng(0)
    actions = np.full((100, 2000), GREEDY_ACTION)
    for row in actions:
        exploration.explore(
            row, epsilon, np.tile(np.arange(5) != GREEDY_ACTION, (2000, 1)), None, make_config(per_episode=True), rng
        )
    random_fractions = np.mean(actions != GREEDY_ACTION, axis=0)
    assert random_fractions.mean() == pytest.approx(epsilon, abs=0.015)
    if epsilon == 0.05:  # with one ε for all, 0.95^100 of them would have no random step
        assert np.mean(random_fractions == 0) > 0.7


def test_per_episode_epsilon_is_the_default_only_with_the_default_schedule():
    assert make_small_model(exploration_final_eps=0.1).exploration_per_episode
    assert not make_small_model(exploration_fraction=0.1).exploration_per_episode
