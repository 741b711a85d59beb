import io
import pickle
import random

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import RandomEnv, assert_same_weights, make_small_model
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize, VecTransposeImage

from sb3_dueling import DuelingDoubleDQN
from sb3_dueling.batch import map_arrays
from sb3_dueling.export import export_onnx

onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")

IMAGE = spaces.Box(0, 255, (36, 40, 3), np.uint8)
VECTOR = spaces.Box(10, 20, (3,))


def train_model(policy, env, n_steps=8, **policy_kwargs):
    return make_small_model(env, policy=policy, learning_starts=n_steps - 8, policy_kwargs=policy_kwargs).learn(n_steps)


def sample_batch(space, size):
    return map_arrays(lambda *rows: np.stack(rows), *(space.sample() for _ in range(size)))


def export_session(model, **kwargs):
    file = io.BytesIO()
    export_onnx(model, file, **kwargs)
    assert b'.py"' not in file.getvalue()
    assert b"site-packages" not in file.getvalue()  # no local paths
    return onnxruntime.InferenceSession(file.getvalue())


def assert_same_outputs(session, model, space, preprocess=lambda observations: observations):
    space.seed(1)
    for size in (1, 7):
        batch = sample_batch(space, size)
        inputs = {f"observation.{key}": batch[key] for key in batch} if isinstance(batch, dict) else {"observation": batch}
        actions, q_values = session.run(["action", "q_values"], inputs)
        np.testing.assert_allclose(q_values, model.q_values(preprocess(batch)), atol=2e-6, rtol=1e-5)
        np.testing.assert_array_equal(actions, model.predict(preprocess(batch), deterministic=True)[0])
    assert np.ptp(q_values, axis=0).max() > 1e-4  # so the Q-values depend on the inputs


def test_export_standardizes_inputs_and_does_not_modify_the_model(tmp_path):
    model = train_model("MlpPolicy", RandomEnv(VECTOR), 300, standardize_inputs=True)
    reference_model = train_model("MlpPolicy", RandomEnv(VECTOR), 300, standardize_inputs=True)
    assert model.q_net.q_net[0].shift.min() > 10
    rng_states = pickle.dumps((random.getstate(), np.random.get_state(), th.get_rng_state().numpy()))
    export_onnx(model, tmp_path / "new" / "policy")
    assert rng_states == pickle.dumps((random.getstate(), np.random.get_state(), th.get_rng_state().numpy()))
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["policy.onnx"]
    assert model.q_net.training == reference_model.q_net.training
    session = onnxruntime.InferenceSession(tmp_path / "new" / "policy.onnx")
    assert [(node.name, node.shape) for node in session.get_inputs()] == [("observation", ["batch", 3])]
    assert_same_outputs(session, reference_model, VECTOR)
    for trained_model in (model, reference_model):
        trained_model.learn(10, reset_num_timesteps=False)
    assert_same_weights(model, reference_model)


def test_quantile_head_exports_its_mean():
    model = train_model("MlpPolicy", RandomEnv(VECTOR), 40, n_quantiles=5)
    assert_same_outputs(export_session(model), model, VECTOR)


def test_channel_order_follows_env_or_channels_last():
    model = train_model("CnnPolicy", RandomEnv(IMAGE), stream_arch=[16])
    assert_same_outputs(export_session(model), model, IMAGE)
    model.env = None
    with pytest.raises(ValueError, match="pass `channels_last`"):
        export_session(model)
    assert_same_outputs(export_session(model, channels_last=False), model, model.observation_space)


def test_dict_of_every_space_exports_under_vec_normalize():
    space = spaces.Dict(
        image=IMAGE,
        normalized_image=spaces.Box(0, 255, (4, 5, 1), np.uint8),
        vector=spaces.Box(1e8, 1e8 + 1, (2,), np.float64),
        action=spaces.Discrete(3),  # named like an output
        categories=spaces.MultiDiscrete([2, 3]),
        flags=spaces.MultiBinary(2),
    )
    transposer = VecTransposeImage(DummyVecEnv([lambda: RandomEnv(space)]))
    env = VecNormalize(transposer, norm_obs_keys=["vector", "normalized_image"], clip_obs=1.0)
    model = train_model("MultiInputPolicy", env)
    env.obs_rms["vector"].mean[:] = 1e8 + 0.5  # not representable in float32
    env.obs_rms["vector"].var[:] = 0.1
    assert_same_outputs(
        export_session(model), model, space, lambda batch: env.normalize_obs(transposer.transpose_observations(batch))
    )


def test_masks_apply_to_actions_with_negative_start():
    model = train_model("MlpPolicy", RandomEnv(spaces.Discrete(5), spaces.Discrete(4, start=-2)), dueling="max")
    observations = np.arange(5)
    q_values = model.q_values(observations)
    masks = q_values < q_values.max(1, keepdims=True)
    session = export_session(model, action_masks=True)
    actions, exported_q = session.run(None, dict(observation=observations, action_masks=masks))
    np.testing.assert_array_equal(actions, q_values.argsort(1)[:, -2] - 2)
    np.testing.assert_allclose(exported_q, q_values, atol=1e-5)
    assert [node.shape[0] for node in session.get_inputs() + session.get_outputs()] == ["batch"] * 4


@pytest.mark.filterwarnings("error:The model was trained under")
def test_loaded_model_needs_its_statistics(tmp_path):
    env = VecNormalize(DummyVecEnv([lambda: RandomEnv(VECTOR)]))
    train_model("MlpPolicy", env, dueling=False).save(tmp_path / "model")
    env.save(tmp_path / "statistics.pkl")
    model = DuelingDoubleDQN.load(tmp_path / "model")
    with pytest.raises(UserWarning, match="pass `vec_normalize`"):
        export_session(model)
    statistics = VecNormalize.load(tmp_path / "statistics.pkl", DummyVecEnv([lambda: RandomEnv(VECTOR)]))
    assert_same_outputs(export_session(model, vec_normalize=statistics), model, VECTOR, env.normalize_obs)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(channels_last=True), "holds no image"),
        (dict(action_masks=np.ones(4)), "True or False"),
        (dict(vec_normalize="statistics.pkl"), "VecNormalize.load"),
        (dict(vec_normalize=VecNormalize(DummyVecEnv([lambda: RandomEnv(spaces.Box(0, 1, (1,)))]))), r"for the shape \(1,\)"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, message):
    with pytest.raises(ValueError, match=message):
        export_session(DuelingDoubleDQN("MlpPolicy", RandomEnv(VECTOR)), **arguments)


def test_export_takes_flattened_and_shifted_observations():
    categories = spaces.MultiDiscrete([[2, 3], [3, 2]], start=[[1, 0], [-4, 0]])
    space = spaces.Tuple([spaces.Discrete(4, start=3), spaces.Dict(board=categories, position=VECTOR)])
    model = train_model("MlpPolicy", RandomEnv(space))
    session = export_session(model)
    assert [node.name for node in session.get_inputs()] == ["observation.0", "observation.1/board", "observation.1/position"]
    assert_same_outputs(session, model, model.observation_space)


@pytest.mark.parametrize(
    ("policy", "space", "normalizes"),
    [
        ("MlpPolicy", VECTOR, True),
        ("CnnPolicy", spaces.Box(0, 255, (1, 8, 8), np.uint8), False),
        ("MultiInputPolicy", spaces.Dict(flags=spaces.Box(0, 1, (2,), bool), state=spaces.Discrete(3, start=1)), False),
    ],
)
def test_export_with_history_matches_predict(policy, space, normalizes):
    env = DummyVecEnv([lambda: RandomEnv(space, spaces.Discrete(3, start=-1))])
    env = VecNormalize(env) if normalizes else env
    model = make_small_model(env, policy=policy, history_length=3).learn(24)
    session = export_session(model, action_masks=True)
    dtypes = {"tensor(float)": np.float32, "tensor(int32)": np.int32, "tensor(int64)": np.int64}
    state_inputs = [node for node in session.get_inputs() if node.name.startswith("state.")]
    onnx_state = [np.zeros((3, *node.shape[1:]), dtypes[node.type]) for node in state_inputs]
    state = None
    masks = ~np.eye(3, dtype=bool)
    space.seed(0)
    for starts in np.array([[1, 1, 1], [0, 0, 0], [0, 1, 0], [0, 0, 1], [0, 0, 0]], bool):
        batch = sample_batch(space, 3)
        inputs = {f"observation.{key}": batch[key] for key in batch} if isinstance(batch, dict) else {"observation": batch}
        inputs |= {node.name: array for node, array in zip(state_inputs, onnx_state, strict=True)}
        actions, q_values, *onnx_state = session.run(None, inputs | dict(episode_start=starts, action_masks=masks))
        batch = env.normalize_obs(batch) if normalizes else batch
        np.testing.assert_allclose(q_values, model.q_values(batch, state, starts), atol=1e-5)
        expected_actions, state = model.predict(batch, state, starts, deterministic=True, action_masks=masks)
        np.testing.assert_array_equal(actions, expected_actions)
