"""`history_length`: the network's inputs, `predict`'s protocol, and the features that it works with."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from helpers import STABLE_ADAM_KWARGS, Counter, RandomEnv, Strict, legal_in, make_small_model, train_and_compare
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import ConvertCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

from sb3_dueling import DuelingDoubleDQN, MlpPolicy, ResumableCheckpointCallback, resume
from sb3_dueling.batch import map_arrays, to_device, to_numpy
from sb3_dueling.encoding import InputEncoder
from sb3_dueling.evaluation import GreedyEvaluator, evaluate_overestimation
from sb3_dueling.learners.numba.learner import NumbaLearner
from sb3_dueling.masks import VecMaskedObservations
from sb3_dueling.networks import ImageScaler
from sb3_dueling.plots import plot_episode, saliency_maps
from sb3_dueling.replay.columns import TURN_PASSED
from sb3_dueling.vec_envs import GymnasiumVecEnv

VECTOR = spaces.Box(-1, 1, (3,))
IMAGE = spaces.Box(0, 255, (2, 16, 16), np.uint8)
BOARD = spaces.Box(0, 1, (5, 5, 2), bool)
CASES = dict(
    vector=("MlpPolicy", VECTOR),
    doubles=("MlpPolicy", spaces.Box(-1, 1, (2, 2), np.float64)),
    categories=("MlpPolicy", spaces.Discrete(5, start=-2)),
    lookup=("MlpPolicy", spaces.Discrete(1100)),
    flags=("MlpPolicy", spaces.MultiBinary(3)),
    image=("CnnPolicy", IMAGE),
    board=("GridPolicy", BOARD),
    oblong_board=("CnnPolicy", spaces.Box(0, 1, (6, 7, 2), np.int8)),
    dict=("MultiInputPolicy", spaces.Dict(image=IMAGE, vector=VECTOR, category=spaces.Discrete(3))),
)


def make_case_model(name, action_space=None, **settings):
    policy, space = CASES[name]
    return make_small_model(RandomEnv(space, action_space), policy=policy, history_length=3, **settings)


def encode_steps(encoder, observations, actions):
    """Return the inputs for the last of ``observations``, which begin an episode."""
    observations = [np.asarray(each, encoder.observation_space.dtype)[None] for each in observations]
    state = encoder.history.start(observations[0])
    for observation, action in zip(observations, actions, strict=False):
        state = encoder.history.advance(state, observation, np.array([action]))
    return encoder.encode(observations[-1], state)[0]


@pytest.mark.parametrize(
    ("space", "observations", "expected"),
    [
        (spaces.Box(0, 1000, (1,)), [[900]], [0, 0, 900, 0, 0, 0, 0]),
        (spaces.Box(0, 1000, (1,)), [[900], [903]], [0, 3, 903, 0, 0, 0, 1]),
        (spaces.Box(0, 255, (1,), np.uint8), [[1], [9], [4], [6]], [-5, 2, 6, 1, 0, 0, 1]),
        (spaces.MultiBinary(2), [[1, 0], [0, 1]], [1, 0, 1, 0, 0, 1, 0, 0, 0, 1]),
        (spaces.Discrete(4, start=5), [5, 8], [0, 0, 3, 0, 2]),
    ],
)
def test_inputs_match_hand_computed_values(space, observations, expected):
    encoder = InputEncoder(space, spaces.Discrete(2, start=-1), 3)
    inputs = encode_steps(encoder, observations, [0, -1, 0][: len(observations) - 1])
    assert inputs.tolist() == expected
    assert inputs.shape == encoder.space.shape


@pytest.mark.parametrize(
    ("space", "shape", "channel_axis", "action_value"),
    [
        (spaces.Box(0, 255, (1, 8, 8), np.uint8), (5, 8, 8), 0, 170),
        (spaces.Box(0, 9, (8, 8, 1)), (8, 8, 5), 2, 2 / 3),
        (spaces.Box(0, 9, (5, 5, 1)), (6, 6, 5), 2, 2 / 3),  # without padding, any axis could be the channels
        (spaces.Box(0, 9, (4, 3)), (5, 4, 4), 0, 2 / 3),
    ],
)
def test_image_channels_are_action_planes_then_frames(space, shape, channel_axis, action_value):
    encoder = InputEncoder(space, spaces.Discrete(3), 3, preserves_spatial_layout=True)
    inputs = encode_steps(encoder, [np.full(space.shape, 4), np.full(space.shape, 7)], [1])
    assert inputs.shape == encoder.space.shape == shape
    assert ImageScaler(encoder.space, None).shape[0] == 5
    height, width = ImageScaler(space, None).shape[1:]
    planes = np.moveaxis(inputs, channel_axis, 0)[:, :height, :width].reshape(5, -1)
    np.testing.assert_allclose(planes.T, np.broadcast_to([0, action_value, 4, 4, 7], planes.T.shape), 1e-6)


@pytest.mark.parametrize("name", CASES)
def test_fast_path_matches_eager(name):
    settings = dict(gradient_steps=0, policy_kwargs=STABLE_ADAM_KWARGS | dict(noise_decay=0))
    fast, eager = (make_case_model(name, accelerate=accelerate, **settings).learn(60) for accelerate in (True, False))
    eager.replay_buffer = copy.deepcopy(fast.replay_buffer)
    for model in (fast, eager):
        model.set_random_seed(0)
    train_and_compare(fast, eager, steps=3)
    assert isinstance(fast._learners.learner, NumbaLearner)


@pytest.mark.parametrize("name", CASES)
def test_model_policy_and_copies_select_same_actions(name, tmp_path):
    model = make_case_model(name, spaces.MultiDiscrete([2, 3], start=[1, -1])).learn(40)
    model.save(tmp_path / "model")
    model.policy.save(tmp_path / "policy")
    agents = model.policy, DuelingDoubleDQN.load(tmp_path / "model"), MlpPolicy.load(tmp_path / "policy")
    env = model.get_env()
    observation = env.reset()
    state = None
    starts = np.ones(1, bool)
    for _ in range(10):
        action, next_state = model.predict(observation, state, starts, deterministic=True)
        for agent in agents:
            np.testing.assert_equal(agent.predict(observation, state, starts, deterministic=True), (action, next_state))
        q_values = model.q_values(observation, state, starts)[0]
        assert action[0].tolist() == [q_values[:2].argmax() + 1, q_values[2:].argmax() - 1]
        observation, _, starts, _ = env.step(action)
        state = next_state


@pytest.mark.parametrize("name", CASES)
def test_tensors_and_arrays_give_same_inputs(name):
    model = make_case_model(name).learn(5)
    encoder = model.policy.encoder
    state = model._collector.history_state
    tensor_state = tuple(map(th.as_tensor, state))
    inputs = encoder.encode(to_device(model._last_obs, th.device("cpu")), tensor_state)
    map_arrays(np.testing.assert_allclose, to_numpy(inputs), encoder.encode(model._last_obs, state))


def test_predict_restarts_only_flagged_rows():
    model = make_small_model(Counter(), history_length=3)
    first_actions, state = model.predict(np.array([[1], [11]]), None, np.ones(2, bool))
    original = copy.deepcopy(state)
    actions, next_state = model.predict(np.array([[2], [20]]), state, np.array([False, True]))
    assert next_state[0][..., 0].tolist() == [[1, 2], [20, 20]]
    assert next_state[1][..., 0].tolist() == [[first_actions[0] + 1, actions[0] + 1], [0, actions[1] + 1]]
    np.testing.assert_equal(state, original)


@pytest.mark.parametrize(
    ("state", "episode_start", "message"),
    [
        (None, None, r"both are None(.|\n)*action, state = model.predict\(observation, state, episode_start"),
        (None, False, "valid only at the start of an episode"),
        (None, [True, True], "2 flags, but there are 1 observations"),
        ((np.zeros((2, 2, 3)), np.zeros((2, 2, 1), int)), None, r"shapes \[\(1, 2, 3\), \(1, 2, 1\)\]"),
        (True, None, "must be what predict"),
    ],
)
def test_invalid_state_is_rejected(state, episode_start, message):
    model = make_case_model("vector")
    for method in (model.predict, model.policy.predict, model.q_values, model.value_and_advantages):
        with pytest.raises(ValueError, match=message):
            method(np.zeros(3, np.float32), state, episode_start)


class Recall(gym.Env):
    """The first observation is a cue, and the third action must repeat it."""

    observation_space = spaces.Discrete(3)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = int(self.np_random.integers(2))
        self.step_count = 0
        return self.cue, {}

    def step(self, action):
        self.step_count += 1
        return 2, float(self.step_count == 3 and action == self.cue), self.step_count == 3, False, {}


def test_recall_task_is_solved_and_evaluated_by_sb3():
    callback = EvalCallback(make_vec_env(Recall, 3, seed=0), eval_freq=600, n_eval_episodes=20, verbose=0)
    model = DuelingDoubleDQN("MlpPolicy", make_vec_env(Recall, 2), history_length=3, seed=0).learn(1200, callback)
    assert callback.last_mean_reward == 1
    assert {sum(episode.rewards) for episode in GreedyEvaluator(model, make_vec_env(Recall, 3)).run_episodes(12, 10, 0)} == {1}


def test_recall_task_is_solved_offline():
    episodes = [
        dict(
            observations=[cue, 2, 2, 2],
            actions=actions,
            rewards=[0, 0, float(actions[2] == cue)],
            terminations=[False, False, True],
            truncations=[False] * 3,
        )
        for cue, *actions in np.ndindex(2, 2, 2, 2)
    ]
    model = DuelingDoubleDQN("MlpPolicy", Recall(), history_length=3, seed=0).add_episodes(episodes).learn_offline(300)
    assert evaluate_policy(model, make_vec_env(Recall, seed=0), 20)[0] == 1


def test_padding_does_not_distort_input_statistics():
    model = make_small_model(RandomEnv(spaces.Box(1000, 1001, (1,))), history_length=4).learn(200)
    scaler = model.q_net.scaler
    assert (scaler.scale[:4] > 1).all()
    assert abs(scaler.shift[:3]).max() < 0.1


class MaskInObservation(gym.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.observation_space = spaces.Dict(state=env.observation_space, action_mask=spaces.Box(0, 1, (4,), np.int8))

    def observation(self, observation):
        return dict(state=observation, action_mask=legal_in(observation[0]).astype(np.int8))


@pytest.mark.parametrize("in_observation", [False, True])
def test_newest_mask_applies(in_observation):
    """``Strict`` asserts that each action is legal."""

    def make_env():
        return MaskInObservation(Strict()) if in_observation else Strict()

    model = make_small_model(make_env(), history_length=3).learn(60)
    env = make_vec_env(make_env, 2)
    for agent in (model, model.policy):
        evaluate_policy(agent, env if in_observation else VecMaskedObservations(env), 4)


def test_saliency_is_of_newest_observation():
    model = make_case_model("dict")
    observation = model.observation_space.sample()
    value_map, _ = saliency_maps(model, observation, episode_start=True)
    assert value_map["image"].shape == IMAGE.shape
    assert value_map["image"].any()
    assert value_map["vector"].any()


@pytest.mark.parametrize("name", ["categories", "oblong_board", "dict"])
def test_episode_plot_and_overestimation_run(name):
    pytest.importorskip("matplotlib")
    model = make_case_model(name)
    env = RandomEnv(CASES[name][1])
    assert plot_episode(model, env, n_frames=1, seed=0).axes
    assert np.isfinite(evaluate_overestimation(model, env, 2, seed=0).bias)


def test_overridden_policy_predict_gets_state():
    class Alternating(MlpPolicy):
        def predict(self, observation, state=None, episode_start=None, deterministic=False):
            return state[-1][:, -1, 0] % 2, state

    model = make_small_model(Counter(), policy=Alternating, history_length=2)
    state = None
    actions = []
    for step in range(4):
        action, state = model.predict(np.zeros(1), state, step == 0, deterministic=True)
        actions.append(action)
    assert actions == [0, 1, 0, 1]


def test_self_play_is_rejected():
    class TurnBased(Counter):
        def step(self, action):
            return *super().step(action)[:4], {TURN_PASSED: True}

    model = make_small_model(TurnBased(), history_length=2)
    with pytest.raises(ValueError, match=r"history_length=2.*self-play"):
        model.learn(10)
    assert model.replay_buffer.size() == 0


def test_scales_are_fitted_under_vec_normalize():
    env = VecNormalize(make_vec_env(lambda: RandomEnv(spaces.Box(1000, 1100, (2,))), 2))
    model = make_small_model(env, history_length=3).learn(200)
    assert abs(model.q_net.scaler.shift).max() < 3


def test_checkpoint_resumes_and_rejects_another_length(tmp_path):
    def learn_with_checkpoints(history_length, callbacks=()):
        callback = ResumableCheckpointCallback(20, tmp_path, resume=True)
        return make_small_model(history_length=history_length).learn(60, [callback, *callbacks])

    learn_with_checkpoints(3, [ConvertCallback(lambda variables, _: variables["self"].num_timesteps < 30)])
    for history_length in (1, 4):
        with pytest.raises(ValueError, match="history_length"):
            learn_with_checkpoints(history_length)
    model = resume(tmp_path, RandomEnv())
    assert (model.history_length, model.num_timesteps) == (3, 60)


def test_loaded_model_starts_new_episode(tmp_path):
    """The file does not hold the envs' histories."""
    model = make_small_model(Counter(), history_length=3).learn(2)
    model.save(tmp_path / "model")
    loaded = DuelingDoubleDQN.load(tmp_path / "model", model.get_env(), force_reset=False)
    loaded.learn(2, reset_num_timesteps=False)
    assert loaded.replay_buffer.observations[0, 0, 0] % 100 == 0


def test_length_cannot_change(tmp_path):
    model = make_small_model(history_length=3)
    model.save(tmp_path / "model")
    model.history_length = 3
    with pytest.raises(ValueError, match="history_length=2"):
        model.history_length = 2
    with pytest.raises(ValueError, match="history_length=2"):
        DuelingDoubleDQN.load(tmp_path / "model", history_length=2)
    with pytest.raises(ValueError, match="history_length"):
        model.replay_buffer = ReplayBuffer(100, model.observation_space, model.action_space)
    assert model.history_length == 3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(history_length=0), "history_length=0"),
        (dict(history_length=2.5), "history_length=2.5"),
        (dict(history_length=2, replay_buffer_class=ReplayBuffer), "history_length=2.*ReplayBuffer"),
        (dict(history_length=8, buffer_size=15), "buffer_size=15.*history_length=8"),
    ],
)
def test_unsupported_settings_are_rejected(settings, message):
    with pytest.raises(ValueError, match=message):
        DuelingDoubleDQN("MlpPolicy", RandomEnv(), **settings)


def test_eval_env_that_resets_in_own_step_is_rejected():
    """SB3 would flag an episode's final observation as the next one's start."""
    callback = EvalCallback(GymnasiumVecEnv(SyncVectorEnv([RandomEnv])))
    with pytest.raises(ValueError, match="SAME_STEP"):
        make_small_model(history_length=3).learn(10, callback)
