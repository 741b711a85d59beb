"""Observation spaces that SB3 does not support: Tuple, nested Dict, categories with a start or with several axes."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array
from helpers import VECTOR, RandomEnv, assert_same_weights, make_small_model
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize

from sb3_dueling import DuelingDoubleDQN
from sb3_dueling.evaluation import evaluate_overestimation
from sb3_dueling.masks import VecMaskedObservations
from sb3_dueling.nesting import FlatDictObservation

IMAGE = spaces.Box(0, 255, (12, 12, 3), np.uint8)
SPACES = dict(
    tuple=spaces.Tuple([spaces.Discrete(4, start=1), VECTOR, IMAGE]),
    tuple_with_dict=spaces.Tuple([VECTOR, spaces.Dict(flag=spaces.MultiBinary(2))]),  # it looks like (observation, info)
    nested=spaces.Dict(arm=spaces.Dict(joints=VECTOR, grip=spaces.Tuple([spaces.Discrete(2), VECTOR])), goal=VECTOR),
    discrete=spaces.Discrete(4, start=-7),
    multi_discrete=spaces.MultiDiscrete([[2, 3, 4], [3, 2, 2]], start=[[1, 0, -1], [0, 5, 0]]),
)


def make_model(env, space, **settings):
    return make_small_model(env, policy="MultiInputPolicy" if hasattr(space, "spaces") else "MlpPolicy", **settings)


def stack_observations(space, observations):
    return concatenate(space, observations, create_empty_array(space, len(observations)))


@pytest.mark.parametrize("history_length", [1, 2])
@pytest.mark.parametrize("space", SPACES.values(), ids=SPACES)
@pytest.mark.filterwarnings("ignore:Training and eval env are not of the same type")
def test_raw_env_works_without_wrapper(space, history_length, tmp_path):
    callback = EvalCallback(Monitor(RandomEnv(space)), n_eval_episodes=1, eval_freq=20, verbose=0)
    model = make_model(RandomEnv(space), space, history_length=history_length).learn(24, callback)
    assert np.isfinite(callback.last_mean_reward)
    evaluate_policy(model, Monitor(RandomEnv(space)), 1)
    evaluate_overestimation(model, RandomEnv(space), 1)
    model.save(tmp_path / "model")
    loaded = DuelingDoubleDQN.load(tmp_path / "model")
    observations = [space.sample() for _ in range(3)]
    q_values = model.q_values(stack_observations(space, observations), episode_start=True)
    for observation, expected in zip(observations, q_values, strict=True):
        np.testing.assert_allclose(loaded.q_values(observation, episode_start=True), expected, atol=1e-5)
        for predictor in (loaded, loaded.policy):
            assert predictor.predict(observation, episode_start=True, deterministic=True)[0] == expected.argmax()
    DuelingDoubleDQN.load(tmp_path / "model", RandomEnv(space)).learn(4)


@pytest.mark.parametrize("kind", ["sb3", *AutoresetMode])
@pytest.mark.parametrize("name", ["tuple", "nested"])
def test_vector_env_matches_flattened_envs(name, kind):
    space = SPACES[name]
    models = []
    for factory in (lambda: RandomEnv(space), lambda: FlatDictObservation(RandomEnv(space))):
        env = make_vec_env(factory, 2) if kind == "sb3" else SyncVectorEnv([factory] * 2, autoreset_mode=kind)
        models.append(make_model(env, space).learn(40))
    assert_same_weights(*models)


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_subprocess_envs_with_nested_space():
    space = SPACES["nested"]
    env = make_vec_env(lambda: RandomEnv(space), 2, vec_env_cls=SubprocVecEnv, vec_env_kwargs=dict(start_method="fork"))
    try:
        evaluate_policy(make_model(env, space).learn(24), env, 2)
    finally:
        env.close()


@pytest.mark.parametrize("buffer_class", [None, ReplayBuffer])
def test_category_start_does_not_change_q_values(buffer_class):
    shifted_env = RandomEnv(spaces.MultiDiscrete([3, 4], start=[5, -2]))
    shifted = make_small_model(shifted_env, replay_buffer_class=buffer_class).learn(40)
    reference = make_small_model(RandomEnv(spaces.MultiDiscrete([3, 4])), replay_buffer_class=buffer_class).learn(40)
    np.testing.assert_allclose(shifted.q_values(np.array([7, -2])), reference.q_values(np.array([2, 0])), atol=1e-5)


def test_blackjack_is_learned_with_mlp_policy():
    model = DuelingDoubleDQN("MlpPolicy", "Blackjack-v1", seed=0).learn(3000)
    assert list(model.observation_space) == ["0", "1", "2"]
    assert [model.predict((total, 10, 0), deterministic=True)[0] for total in (20, 21)] == [0, 0]


@pytest.mark.parametrize("per_step", [True, False])
@pytest.mark.parametrize("space", SPACES.values(), ids=SPACES)
def test_add_episodes_takes_raw_observations(space, per_step):
    observations = [space.sample() for _ in range(3)]
    episode = dict(actions=[0, 1], rewards=[0, 1], terminations=[False, True], truncations=[False, False])
    episode["observations"] = observations if per_step else stack_observations(space, observations)
    model = make_model(RandomEnv(space), space).add_episodes([episode]).learn_offline(2)
    samples = model.replay_buffer.offline_dataset._get_samples(np.arange(2))
    expected = model.q_values(stack_observations(space, observations[:2]))
    np.testing.assert_allclose(model.q_net(samples.observations).detach(), expected, atol=1e-5)


def test_masks_apply_to_tuple_observations():
    class OneLegalActionEnv(RandomEnv):
        def action_masks(self):
            return np.array([False, False, True])

    space = spaces.Tuple([spaces.Discrete(2), VECTOR])
    envs = [make_vec_env(lambda: OneLegalActionEnv(space)) for _ in range(2)]
    model = make_model(envs[0], space).learn(24, EvalCallback(envs[1], eval_freq=20, verbose=0))
    evaluate_policy(model, VecMaskedObservations(envs[1]), 2)
    assert [set(env.get_attr("actions")[0]) for env in envs] == [{2}, {2}]


@pytest.mark.parametrize(
    "subspace",
    [spaces.Sequence(VECTOR), spaces.Graph(VECTOR, None), spaces.Text(5), spaces.OneOf([VECTOR, spaces.Discrete(2)])],
    ids=lambda subspace: type(subspace).__name__,
)
@pytest.mark.parametrize(
    "nest", [lambda subspace: subspace, lambda subspace: spaces.Tuple([VECTOR, spaces.Dict(extra=subspace)])]
)
def test_variable_size_space_is_rejected(subspace, nest):
    with pytest.raises(ValueError, match=rf"={type(subspace).__name__}\(.*fixed size"):
        DuelingDoubleDQN("MlpPolicy", RandomEnv(nest(subspace)))
    with pytest.raises(ValueError, match="fixed size"):
        make_vec_env(lambda: RandomEnv(nest(subspace)))


@pytest.mark.parametrize(
    ("name", "observation", "message"),
    [
        ("discrete", 0, r"observation=0 is outside of its space, Discrete\(4, start=-7\)"),
        ("multi_discrete", [[1, 0, -1], [0, 4, 0]], r"observation\[1\]\[1\]=4 is outside"),
        ("tuple", (1, np.zeros(3)), r"must have the parts \['0', '1', '2'\]"),
        ("nested", dict(goal=np.zeros(3)), "must have the parts .*'arm/grip/0'"),
        ("tuple", ((1, np.zeros(3), IMAGE.sample()), {}), "mixing Gym API"),
    ],
)
def test_invalid_observation_is_rejected(name, observation, message):
    with pytest.raises(ValueError, match=message):
        make_model(RandomEnv(SPACES[name]), SPACES[name]).predict(observation)


def test_unsupported_combinations_are_rejected():
    with pytest.raises(ValueError, match="same path"):
        FlatDictObservation(RandomEnv(spaces.Dict({"a": spaces.Dict(b=VECTOR), "a/b": VECTOR})))
    with pytest.raises(ValueError, match=r"one axis.*ReplayBuffer"):
        make_small_model(RandomEnv(SPACES["multi_discrete"]), replay_buffer_class=ReplayBuffer)
    with pytest.raises(ValueError, match="FlatDictObservation"):
        DuelingDoubleDQN("MlpPolicy", VecNormalize(make_vec_env(lambda: gym.make("Blackjack-v1")), norm_obs=False))


def test_mlp_policy_takes_a_vec_env_of_a_tuple_with_a_dict():
    space = spaces.Tuple([spaces.Box(0, 1, (2,)), spaces.Dict(a=spaces.Discrete(2))])
    model = DuelingDoubleDQN("MlpPolicy", make_vec_env(lambda: RandomEnv(space)))
    assert model.q_values(space.sample()).shape == (3,)
