"""
The CUDA graph learner, on a GPU if one is available. On the CPU a traced function replaces the graph:
like a capture, it records the tensor operations and freezes every Python value.
"""

import random
import shutil
from functools import partial

import numpy as np
import pytest
import torch as th
from helpers import (
    SPACES,
    Counter,
    RandomEnv,
    StochasticExtractor,
    assert_same_weights,
    flatten_parameters,
    flatten_state,
    make_small_model,
)
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.utils import LinearSchedule
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from sb3_dueling import DivergenceError, DuelingDoubleDQN, PrioritizedReplayBuffer, ResumableCheckpointCallback
from sb3_dueling.learners import StepSettings, base, selection, supported_modules
from sb3_dueling.learners.cuda import capture
from sb3_dueling.learners.cuda.learner import CudaGraphLearner
from sb3_dueling.learners.fused import FusedLearner
from sb3_dueling.networks.scaling import ColumnStatistics
from sb3_dueling.policies import DuelingDQNPolicy
from sb3_dueling.replay import pools
from sb3_dueling.replay.pools import DevicePool

STABLE_ADAM_KWARGS = dict(optimizer_kwargs=dict(eps=1e-3))
# These synchronize with the device to get their result's size, or upload a tensor created on the host.
HOST_SYNC_OPERATIONS = (th.ops.aten.nonzero.default, th.ops.aten.masked_select.default, th.ops.aten.lift_fresh.default)


class OperationRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        # one_hot reads integer scalars, but only on a CPU.
        reads_scalar = operation is th.ops.aten._local_scalar_dense.default and args[0].dtype != th.long
        if reads_scalar or operation in HOST_SYNC_OPERATIONS:
            raise RuntimeError("operation not permitted when stream is capturing")
        result = operation(*args, **(kwargs or {}))
        self.calls.append((operation, args, kwargs or {}, result))
        return result


def capture_on_cpu(function, device):
    with OperationRecorder() as recorder:
        output = function()

    @th.no_grad()
    def launch():
        replayed_tensors = {}
        for operation, args, kwargs, recorded_result in recorder.calls:
            args, kwargs = tree_map(
                lambda leaf: replayed_tensors.get(id(leaf), leaf) if th.is_tensor(leaf) else leaf, (args, kwargs)
            )
            replayed_tensors.update(
                zip(map(id, tree_leaves(recorded_result)), tree_leaves(operation(*args, **kwargs)), strict=True)
            )
        output.copy_(replayed_tensors[id(output)])

    return launch, output


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request, monkeypatch):
    if request.param == "cuda":
        monkeypatch.setattr(th.backends.cudnn, "allow_tf32", False)
        return "cuda"

    monkeypatch.setattr(capture, "capture", capture_on_cpu)
    monkeypatch.setattr(selection, "_is_on_gpu", lambda policy: True)
    return "cpu"


def make_model_pair(device, space="box", policy_kwargs=None, **settings):
    settings |= dict(device=device, learning_starts=1000, policy_kwargs=STABLE_ADAM_KWARGS | (policy_kwargs or {}))
    return [
        make_small_model(RandomEnv(SPACES[space]), accelerate=accelerate, **settings).learn(60) for accelerate in (True, False)
    ]


def train_stepwise(model, steps=3, batch_size=8):
    """Run one update per ``train`` call, so that the pipeline does not delay priority updates."""
    random.seed(1)
    th.manual_seed(1)
    for _ in range(steps):
        model.train(1, batch_size)


def train_and_compare(models, steps=3, batch_size=8, atol=1e-4):
    for model in models:
        train_stepwise(model, steps, batch_size)
    assert_same_weights(*models, atol=atol)


@pytest.mark.filterwarnings("error:This network cannot be captured")
@pytest.mark.parametrize("space", ["box", "dict", "board", "image", "dict_image"])
def test_replays_match_eager_and_warm_up_does_not_train(device, space):
    graph, eager = make_model_pair(device, space)
    train_and_compare([graph, eager])
    assert {state["step"].item() for state in graph.policy.optimizer.state.values()} == {3}
    for _ in range(3):
        state = SPACES[space].sample()
        assert graph.predict(state, deterministic=True)[0] == eager.predict(state, deterministic=True)[0]
    assert len(graph._learners.learner._step_graphs) == len(graph._learners.learner._acting_graphs) == 1
    if device == "cuda":  # callbacks see the gradients of the latest replay
        for actual, expected in zip(graph.q_net.parameters(), eager.q_net.parameters(), strict=True):
            th.testing.assert_close(actual.grad, expected.grad, atol=1e-3, rtol=1e-2)


@pytest.mark.filterwarnings("error:This network cannot be captured")
@pytest.mark.parametrize("bfloat16", [False, True])
def test_residual_network_with_quantile_head_is_captured(device, bfloat16):
    policy_kwargs = dict(n_quantiles=4, features_extractor_kwargs=dict(filters=(8,), patch_size=4, group_norm=False))
    graph, eager = make_model_pair(device, "image", policy_kwargs, policy="ImpalaCnnPolicy", bfloat16=bfloat16)
    train_and_compare([graph, eager], atol=2e-3 if bfloat16 else 1e-4)
    assert len(graph._learners.learner._step_graphs) == 1


@pytest.mark.filterwarnings("error:This network cannot be captured")
def test_hyperparameter_changes_apply_to_graph(device):
    models = make_model_pair(device, learning_rate=LinearSchedule(1e-2, 0, 1))
    for progress in (1.0, 0.5, 0.1):  # moves the learning rate and beta
        for model in models:
            model._current_progress_remaining = progress
        train_and_compare(models)
    assert len(models[0]._learners.learner._step_graphs) == 1
    train_and_compare(models, batch_size=5)
    for model in models:
        model.tau = 0.5
    train_and_compare(models)


@pytest.mark.filterwarnings("error:This network cannot be captured")
@pytest.mark.parametrize("n_steps", [0, 40])  # without and with an optimizer's state
def test_set_parameters_keeps_graphs(device, n_steps):
    models = make_model_pair(device)
    train_and_compare(models)
    learner = models[0]._learners.learner
    graphs = dict(learner._step_graphs)
    parameters = (
        make_small_model(seed=3, learning_rate=5e-3, policy_kwargs=STABLE_ADAM_KWARGS, accelerate=False)
        .learn(n_steps)
        .get_parameters()
    )
    for model in models:
        with pytest.raises(ValueError, match="do not match"):
            model.set_parameters({"policy.optimizer": parameters["policy.optimizer"]})
        model.set_parameters(parameters)
    train_and_compare(models)
    assert models[0]._learners.learner is learner and learner._step_graphs == graphs
    th.testing.assert_close(
        *(model.policy.optimizer.state_dict()["state"] for model in models), atol=1e-4, rtol=1e-2, check_device=False
    )


def test_loading_amsgrad_optimizer_disables_graphs(device):
    models = make_model_pair(device)
    train_and_compare(models)
    other = make_small_model(policy_kwargs=dict(optimizer_kwargs=dict(eps=1e-3, amsgrad=True)))
    for model in models:
        model.set_parameters(other.get_parameters())
    train_and_compare(models)
    assert not isinstance(models[0]._learners.learner, FusedLearner)


@pytest.mark.filterwarnings("error:This network cannot be captured")
def test_in_place_scale_changes_apply_to_graphs(device):
    graph, eager = models = make_model_pair(device, advantage_learning=0.5)
    states = eager.replay_buffer.observations[:50, 0]
    train_and_compare(models)
    learner = graph._learners.learner
    learner.compute_action_scores(states)
    graphs = learner._step_graphs | learner._acting_graphs
    for network in (network for model in models for network in (model.q_net, model.q_net_target)):
        network.set_reward_scale(7.0)
        network.gap_gain.fill_(2.0)
        network.scaler.refit(
            ColumnStatistics(np.full(3, 0.5), np.full(3, 3.0), np.zeros(3, bool)), network.get_linear_layers(0)
        )
        network.scaler.limit.fill_(0.2)
    train_and_compare(models)
    for key in ("train/loss", "train/q_mean"):
        assert graph.logger.name_to_value[key] == pytest.approx(eager.logger.name_to_value[key], rel=1e-3)
    np.testing.assert_allclose(
        learner.compute_action_scores(states), eager._learners.learner.compute_action_scores(states), atol=1e-3
    )
    assert graph._learners.learner is learner and learner._step_graphs | learner._acting_graphs == graphs


def test_capture_restores_boolean_and_large_tensors(device):
    flags = th.tensor([True, False], device=device)
    limits = th.full((2,), 1e30, device=device)

    def function(inputs):
        flags.logical_not_()
        return inputs.clamp(-limits, limits) * flags

    replay = capture.capture_verified_graph(function, th.ones(2, device=device), [[flags, limits]], th.device(device))
    assert flags.tolist() == [True, False] and (limits == 1e30).all()
    assert replay(th.full((2,), 3.0, device=device)).tolist() == [0, 3]


class HostSyncExtractor(FlattenExtractor):
    def forward(self, observations):
        return observations / max(observations.abs().max().item(), 1.0)


class RandomScaleExtractor(FlattenExtractor):
    def forward(self, observations):
        return observations * random.random()


class CustomReLU(nn.ReLU):
    pass


class CallCountingExtractor(FlattenExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space)
        self.calls = 0

    def forward(self, observations):
        self.calls += 1
        return observations + self.calls


@pytest.mark.parametrize(
    "module", [HostSyncExtractor, RandomScaleExtractor, CallCountingExtractor, StochasticExtractor, CustomReLU]
)
def test_unsupported_module_is_not_captured(device, module, capsys):
    keyword = "activation_fn" if module is CustomReLU else "features_extractor_class"
    models = make_model_pair(device, policy_kwargs={keyword: module}, verbose=1)
    train_and_compare(models)
    assert type(models[0]._learners.learner) is FusedLearner
    assert f"because {module.__name__} is not known" in capsys.readouterr().out


def test_unsupported_module_in_target_network_prevents_capture(device):
    model, _ = make_model_pair(device)
    model.q_net_target.q_net[3] = CustomReLU()
    assert type(model._learners.get_learner(model.policy)) is FusedLearner


@pytest.mark.parametrize(
    ("extractor", "cause"), [(HostSyncExtractor, "stream is capturing"), (CallCountingExtractor, "first replay differs")]
)
def test_failed_capture_falls_back_to_eager_and_warns_once(device, extractor, cause, monkeypatch):
    if device == "cuda" and extractor is HostSyncExtractor:
        pytest.skip("a capture that fails half way can spoil CUDA's state for the other tests")
    monkeypatch.setattr(
        "sb3_dueling.learners.cuda.learner.CAPTURABLE_MODULES", supported_modules.CAPTURABLE_MODULES | {extractor}
    )
    graph, eager = make_model_pair(device, policy_kwargs=dict(features_extractor_class=extractor, layer_norm=False))
    with pytest.warns(UserWarning, match=cause) as warnings:
        train_stepwise(graph)
        graph.train(1, 5)
    assert sum("CUDA graph" in str(warning.message) for warning in warnings) == 1 and not graph._learners.learner._step_graphs
    if extractor is HostSyncExtractor:
        train_stepwise(eager)
        eager.train(1, 5)
        assert_same_weights(graph, eager, atol=1e-4)


@pytest.mark.filterwarnings("error:This network cannot be captured")
def test_predictions_do_not_invalidate_training_graph(device):
    model, _ = make_model_pair(device)
    with th.inference_mode():
        model.predict(np.zeros((1, 3), np.float32), deterministic=True)
    for size in range(1, 9):
        model.predict(np.zeros((size, 3), np.float32), deterministic=True)
    for size in range(1, 1 + CudaGraphLearner.MAX_GRAPHS):
        model.train(1, size)
    assert len(model._learners.learner._step_graphs) == CudaGraphLearner.MAX_GRAPHS
    with pytest.warns(UserWarning, match="keeps changing"):
        model.train(1, 20)


@pytest.mark.parametrize("backend", ["graph", "numba", "fused", "eager"])
@pytest.mark.parametrize("load_in_inference_mode", [False, True])
def test_model_learns_after_inference_mode(device, backend, load_in_inference_mode, tmp_path, monkeypatch):
    if backend != "graph":
        monkeypatch.undo()
    policy_kwargs = dict(activation_fn=CustomReLU if backend == "fused" else nn.ReLU)
    make_small_model(policy_kwargs=policy_kwargs, accelerate=backend != "eager").save(tmp_path / "model")
    with th.inference_mode(load_in_inference_mode):
        model = DuelingDoubleDQN.load(tmp_path / "model", RandomEnv(), device=device)
    for _ in range(2):
        with th.inference_mode():
            model.set_parameters(tmp_path / "model")
            model._learners.get_learner(model.policy)  # as a first prediction does on a GPU
            model.predict(np.zeros(3, np.float32), deterministic=True)
        before = flatten_parameters(model.q_net)
        assert not th.equal(flatten_parameters(model.learn(24).q_net), before)


def test_diverged_replay_preserves_weights(device):
    model, _ = make_model_pair(device, loss="mse")
    model.train(1, 8)
    model.replay_buffer.rewards[:] = 1e30
    before = flatten_state(model.q_net)
    with pytest.raises(DivergenceError):
        model.train(1, 8)
    assert th.equal(flatten_state(model.q_net), before)


@pytest.mark.filterwarnings("error:This network cannot be captured")
def test_tensor_derived_from_weight_does_not_break_capture(device):
    models = make_model_pair(device)
    derived_tensors = [parameter.clone() for parameter in models[0].q_net.parameters()]
    train_and_compare(models)
    assert all(tensor.grad_fn for tensor in derived_tensors) and len(models[0]._learners.learner._step_graphs) == 1


def count_pending_updates(model):
    return len(model._learners.learner._pending) if model._learners.learner else 0


def test_updates_stay_pending_during_env_steps(device):
    model = make_small_model(make_vec_env(RandomEnv, 2), device=device, train_freq=1, gradient_steps=3)
    pending_counts = []
    step = model.env.step
    model.env.step = lambda actions: pending_counts.append(count_pending_updates(model)) or step(actions)
    model.learn(100)
    assert pending_counts[10:] == [3] * 40 and count_pending_updates(model) == 0


def test_pending_update_count_is_bounded(device, monkeypatch):
    monkeypatch.setattr(base, "MAX_PENDING_UPDATES", 2)
    model = make_small_model(device=device, gradient_steps=7)
    pending_counts = []
    model.learn(32, lambda *_: pending_counts.append(count_pending_updates(model)) or True)
    assert max(pending_counts) == 2


class DelayedPriorityBuffer(PrioritizedReplayBuffer):
    """A reference for the pipeline, which defers priority updates until ``flush``."""

    delayed = ()

    def sample_batch(self, *args):
        batch, update = super().sample_batch(*args)
        return batch, lambda *results: setattr(self, "delayed", (*self.delayed, partial(update, *results)))

    def flush(self):
        for update in self.delayed:
            update()
        self.delayed = ()


@pytest.mark.filterwarnings("error:This network cannot be captured")
@pytest.mark.parametrize("space", ["box", "image"])
@pytest.mark.parametrize("policy_kwargs", [{}, dict(activation_fn=CustomReLU)], ids=["graph", "fused"])
def test_pipeline_matches_eager_with_priorities_delayed_by_one_call(device, space, policy_kwargs, monkeypatch):
    monkeypatch.setattr(pools, "get_device_memory_budget", lambda device: 10**9)
    policy_kwargs = policy_kwargs | dict(noise_decay=0)
    pipelined, eager = make_model_pair(
        device, space, policy_kwargs, replay_buffer_class=DelayedPriorityBuffer, n_steps=3, cut_traces=True
    )
    pipelined.replay_buffer.sample_batch = partial(PrioritizedReplayBuffer.sample_batch, pipelined.replay_buffer)
    learners = [model._learners.get_learner(model.policy) for model in (pipelined, eager)]
    assert [learner.asynchronous for learner in learners] == [True, False]
    for model, learner in zip((pipelined, eager), learners, strict=True):
        rng = np.random.default_rng(0)
        for _ in range(4):
            learner.run_updates(model.replay_buffer, 3, 8, StepSettings("double", 0.0, "mse", 10, 0.1), None, rng)
            model.replay_buffer.flush()
        learner.finish_updates()
    assert_same_weights(pipelined, eager, atol=2e-4)
    np.testing.assert_allclose(*(model.replay_buffer.sampler.tree.leaves for model in (pipelined, eager)), atol=1e-2)
    assert len(set(eager.replay_buffer.sampler.tree.leaves)) > 20


def test_saving_applies_pending_priorities(device, tmp_path):
    model = make_small_model(device=device, train_freq=1)
    pending_counts = []

    def save_buffer(*_):
        pending_counts.append(count_pending_updates(model))
        model.save_replay_buffer(tmp_path / "buffer")
        return count_pending_updates(model) == 0

    assert model.learn(24, save_buffer).num_timesteps == 24 and pending_counts[-1] == 1


@pytest.mark.parametrize("accelerate", [True, False])
@pytest.mark.parametrize("value", [-1, 5])
def test_index_outside_space_raises_value_error(device, accelerate, value):
    model = make_small_model(RandomEnv(SPACES["discrete"]), device=device, accelerate=accelerate).learn(40)
    for method in (partial(model.predict, deterministic=True), model.q_values, model.policy.predict):
        with pytest.raises(ValueError, match=rf"observation={value} is outside of its space, Discrete\(5\)"):
            method(np.array([0, value]))
    for column in (model.replay_buffer.next_observations, model.replay_buffer.actions):
        column[:] = value
        with pytest.raises(ValueError, match=r"outside of its space|not in the action space"):
            model.train(1, 8)
        column[:] = 0
    model.train(1, 8)  # the device is still usable


def test_overridden_predict_is_called_at_every_step(device):
    class ConstantActionPolicy(DuelingDQNPolicy):
        def _predict(self, observation, deterministic=True):
            return th.ones(len(observation), dtype=th.long)

    greedy_settings = dict(exploration_initial_eps=0, exploration_final_eps=0, learning_starts=0)
    model = DuelingDoubleDQN(
        ConstantActionPolicy, RandomEnv(), device=device, train_freq=1, batch_size=8, **greedy_settings
    ).learn(40)
    assert model._n_updates > 10 and (model.replay_buffer.actions[:40] == 1).all()


@pytest.mark.parametrize("train_freq", [1, 4, 5])
def test_resumed_run_equals_uninterrupted_run(device, train_freq, tmp_path):
    def make_model(first_episode=1):
        return make_small_model(Counter(length=10, first_episode=first_episode), device=device, train_freq=train_freq)

    uninterrupted = make_model().learn(80, ResumableCheckpointCallback(50, tmp_path))
    shutil.rmtree(tmp_path / "checkpoint_2_80_steps")
    resumed = make_model(first_episode=6).learn(80, ResumableCheckpointCallback(50, tmp_path, resume=True))
    assert resumed._n_updates == uninterrupted._n_updates
    assert_same_weights(resumed, uninterrupted, atol=1e-6)


@pytest.mark.cuda
@pytest.mark.filterwarnings("error:This network cannot be captured")
@pytest.mark.parametrize("bfloat16", [False, True])
def test_training_moves_between_devices(bfloat16, tmp_path):
    model = make_small_model(RandomEnv(SPACES["image"]), device="cuda", bfloat16=bfloat16).learn(60)
    assert isinstance(model.replay_buffer.storages[None].pool, DevicePool)
    for device in ("cpu", "cuda"):
        model.save(tmp_path / "model")
        model.save_replay_buffer(tmp_path / "buffer")
        loaded = DuelingDoubleDQN.load(tmp_path / "model", RandomEnv(SPACES["image"]), device=device)
        loaded.load_replay_buffer(tmp_path / "buffer")
        assert_same_weights(loaded, model)
        np.testing.assert_array_equal(loaded.replay_buffer.observations, model.replay_buffer.observations)
        model = loaded.learn(20, reset_num_timesteps=False)
        assert model.replay_buffer.sample(2).observations.device.type == device
        assert {state["step"].item() for state in model.policy.optimizer.state.values()} == {model._n_updates}
