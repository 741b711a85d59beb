"""Large discrete observations, which use a lookup layer instead of a one-hot encoding."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import IMAGE, VECTOR, RandomEnv, assert_same_weights, flatten_parameters, make_small_model

from sb3_dueling import DuelingDoubleDQN
from sb3_dueling.batch import map_arrays, to_device
from sb3_dueling.export import export_onnx
from sb3_dueling.learners import LearnerOptions
from sb3_dueling.learners.fused import FusedLearner
from sb3_dueling.learners.numba.learner import NumbaLearner
from sb3_dueling.learners.numpy_inference import NumpyInference
from sb3_dueling.learners.selection import select_learner
from sb3_dueling.networks import lookup

LARGE = spaces.Discrete(1500)
MIXED = spaces.Dict(a=LARGE, b=VECTOR, c=spaces.Discrete(3), d=spaces.MultiDiscrete([2, 1200]))
CASES = dict(
    discrete=(LARGE, {}),
    multi_discrete=(spaces.MultiDiscrete([1100, 4]), dict(layer_norm=False, dueling=False)),
    dict=(MIXED, {}),
    no_trunk=(MIXED, dict(net_arch=[], stream_arch=[8])),
    image=(spaces.Dict(a=LARGE, picture=IMAGE), dict(net_arch=[])),
)


def make_model(case, architecture=None, **settings):
    space, policy_kwargs = CASES[case]
    # A larger epsilon, or Adam would amplify the rounding noise in a gradient that is 0.
    policy_kwargs = policy_kwargs | dict(optimizer_kwargs=dict(eps=1e-4)) | (architecture or {})
    return make_small_model(RandomEnv(space), policy_kwargs=policy_kwargs, **settings)


def get_stored_observations(model):
    return map_arrays(
        lambda part: part[:8, 0, 0] if part.shape[2:] == (1,) else np.array(part[:8, 0]), model.replay_buffer.observations
    )


@pytest.mark.parametrize("case", CASES)
def test_one_hot_model_loads_as_lookup_and_continues_training(case, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(lookup, "MAX_ONE_HOT_CATEGORIES", 10**9)
        one_hot_model = make_model(case, accelerate=False).learn(60)
    one_hot_model.save(tmp_path / "model")
    lookup_model = DuelingDoubleDQN.load(tmp_path / "model", RandomEnv(CASES[case][0]), device="cpu", accelerate=True)
    observations = get_stored_observations(one_hot_model)
    assert lookup_model.q_net.lookups and not one_hot_model.q_net.lookups
    np.testing.assert_allclose(lookup_model.q_values(observations), one_hot_model.q_values(observations), atol=1e-5)
    np.testing.assert_array_equal(flatten_parameters(lookup_model.policy), flatten_parameters(one_hot_model.policy))
    assert type(lookup_model.learn(40)._learners.learner) is NumbaLearner


@pytest.mark.parametrize("case", CASES)
def test_eager_lookup_training_matches_one_hot_training(case, monkeypatch):
    lookup_model = make_model(case, accelerate=False, learning_starts=39).learn(48)
    monkeypatch.setattr(lookup, "MAX_ONE_HOT_CATEGORIES", 10**9)
    one_hot_model = make_model(case, accelerate=False, learning_starts=39).learn(48)
    np.testing.assert_allclose(flatten_parameters(lookup_model.policy), flatten_parameters(one_hot_model.policy), atol=3e-5)


@pytest.mark.parametrize(
    ("case", "steps", "noise_decay", "tolerance"),
    [*((case, 20, 0, 3e-5) for case in CASES), ("discrete", 200, 0, 5e-4), ("discrete", 200, 10, 5e-3)],
)
def test_numba_matches_eager(case, steps, noise_decay, tolerance):
    """In 200 steps many columns are deactivated and reactivated. The smooth activation keeps small differences small."""
    architecture = dict(noise_decay=noise_decay, activation_fn=th.nn.Tanh)
    settings = dict(learning_starts=1000, prioritized_replay=False, cut_traces=False, tau=0.02)
    fast, eager = (
        make_model(case, architecture, accelerate=accelerate, **settings).learn(300) for accelerate in (True, False)
    )
    for model in (fast, eager):
        model.train(steps, 8)
    learner = fast._learners.learner
    assert type(learner) is NumbaLearner
    if steps == 200:
        (columns,) = learner.adam.lazy_columns.values()
        assert len(columns.active_columns) < len(np.unique(fast.replay_buffer.observations[:300]))
        all_categories = np.arange(LARGE.n)
        columns.prepare(fast.replay_buffer.sample_batch(1)[0]._replace(next_observations=all_categories), fast.tau)
    assert_same_weights(fast, eager, atol=tolerance)
    for fast_state, eager_state in zip(*(model.policy.optimizer.state.values() for model in (fast, eager)), strict=True):
        th.testing.assert_close(fast_state["exp_avg_sq"], eager_state["exp_avg_sq"], atol=1e-8, rtol=100 * tolerance)
    observations = get_stored_observations(fast)
    expected = fast.q_net.compute_action_scores(to_device(observations, fast.device))
    for backend in [learner] if case == "image" else [learner, NumpyInference(fast.policy)]:
        np.testing.assert_allclose(backend.compute_action_scores(observations), expected.detach(), atol=1e-4)


def test_weight_decay_selects_fused_learner():
    architecture = dict(optimizer_kwargs=dict(eps=1e-4, weight_decay=0.1))
    fast, eager = (
        make_model("dict", architecture, accelerate=accelerate, learning_starts=39).learn(60) for accelerate in (True, False)
    )
    assert type(fast._learners.learner) is FusedLearner
    assert_same_weights(fast, eager, atol=3e-5)


def test_deferred_updates_survive_save_and_load(tmp_path):
    saved = make_model("discrete", learning_starts=1000, prioritized_replay=False, cut_traces=False).learn(300)
    saved.train(100, 8)
    saved.save(tmp_path / "model")
    saved.save_replay_buffer(tmp_path / "buffer")
    loaded = DuelingDoubleDQN.load(tmp_path / "model", device="cpu")
    loaded.load_replay_buffer(tmp_path / "buffer")
    for model in (saved, loaded):
        model.set_logger(saved.logger)
        model._actor.rng = np.random.default_rng(0)
        model.train(50, 8)
    assert_same_weights(saved, loaded)


@pytest.mark.parametrize("category", [-1, 1100])
def test_out_of_range_category_is_rejected(category):
    model = make_model("multi_discrete")
    state = np.array([[category, 0]])
    for backend in (NumpyInference(model.policy), select_learner(model.policy, LearnerOptions(8, True, False))[0]):
        with pytest.raises(ValueError, match="outside of its space"):
            backend.compute_action_scores(state)
    with pytest.raises(ValueError, match="outside of its space"):
        model.q_values(state)
    with pytest.raises(IndexError):
        model.q_net(th.as_tensor(state))


def test_onnx_export_matches_q_values(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    model = make_model("dict").learn(40)
    export_onnx(model, tmp_path / "model.onnx")
    observations = get_stored_observations(model)
    inputs = {f"observation.{key}": part.reshape(8, *MIXED[key].shape) for key, part in observations.items()}
    (q_values,) = runtime.InferenceSession(tmp_path / "model.onnx").run(["q_values"], inputs)
    np.testing.assert_allclose(q_values, model.q_values(observations), atol=1e-4)


class Corridor(gym.Env):
    """Eight of 100,000 states. In each, one action advances and the other ends the episode."""

    observation_space = spaces.Discrete(100_000)
    action_space = spaces.Discrete(2)
    STATES = np.arange(9) * 12_345
    CORRECT_ACTIONS = (0, 1, 1, 0, 1, 0, 0, 1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = int(self.np_random.integers(8))
        return self.STATES[self.position], {}

    def step(self, action):
        is_correct = action == self.CORRECT_ACTIONS[self.position]
        self.position += int(is_correct)
        return self.STATES[self.position], float(self.position == 8), bool(self.position == 8 or not is_correct), False, {}


def test_learns_sparse_states_of_large_space():
    model = DuelingDoubleDQN("MlpPolicy", Corridor(), policy_kwargs=dict(net_arch=[32]), seed=0, device="cpu").learn(3000)
    assert tuple(model.predict(Corridor.STATES[:8], deterministic=True)[0]) == Corridor.CORRECT_ACTIONS
    (columns,) = model._learners.learner.adam.lazy_columns.values()
    assert len(columns.active_columns) <= 8


def test_hard_update_applies_deferred_decay():
    models = [make_model("discrete", accelerate=accelerate) for accelerate in (True, False)]
    for model in models:
        learner = model._learners.get_learner(model.policy)
        learner.decay_weights(model.q_net.lookups[0], 0.5)
        learner.update_target(1.0)
    assert_same_weights(*models, atol=1e-7)


def test_numba_backend_is_kept_after_load_from_vector():
    model = make_model("discrete").learn(20)
    model.policy.load_from_vector(model.policy.parameters_to_vector())
    assert type(model.learn(20)._learners.learner) is NumbaLearner
