"""The fast CPU learners against the eager reference."""

import copy
import gc
import multiprocessing
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import (
    SPACES,
    STABLE_ADAM_KWARGS,
    RandomEnv,
    StochasticExtractor,
    assert_same_weights,
    flatten_parameters,
    flatten_state,
    make_small_model,
    train_and_compare,
)
from torch import nn

from sb3_dueling import DivergenceError, PrioritizedReplayBuffer, learners
from sb3_dueling.learners import LearnerOptions, torch_internals
from sb3_dueling.learners.eager import EagerLearner
from sb3_dueling.learners.fused import FusedLearner
from sb3_dueling.learners.numba.learner import NumbaLearner, TwoThreadLearner
from sb3_dueling.learners.numba.matmul import matmul
from sb3_dueling.learners.numpy_inference import NumpyInference
from sb3_dueling.learners.selection import select_inference_backend, select_learner
from sb3_dueling.networks import ImpalaCNN


@pytest.mark.parametrize("seed", range(60))
def test_matmul(seed):
    rng = np.random.default_rng(seed)
    height, depth, width = rng.choice([1, 2, 5, 6, 7, 15, 16, 17, 32, 50, 72, 96], 3)
    left = np.asarray(rng.normal(size=(height, depth)), np.float32, order=rng.choice(["C", "F"]))
    right = np.asarray(rng.normal(size=(depth, width)), np.float32, order=rng.choice(["C", "F"]))
    if seed % 5 == 0:  # neither its rows nor its columns are contiguous
        right = np.repeat(right, 2, axis=1)[:, ::2]
    padded = np.ones((height + 2, width), np.float32)
    accumulate = bool(seed % 2)
    matmul(left, right, padded[1:-1], accumulate)
    np.testing.assert_allclose(padded[1:-1], left @ right + accumulate, atol=1e-4)
    assert (padded[[0, -1]] == 1).all()


def make_model_pair(space="box", n_actions=3, policy_kwargs=None, **settings):
    """Return a fast and an eager model with the same 300 steps stored."""
    return [
        make_small_model(
            RandomEnv(SPACES[space], spaces.Discrete(n_actions)),
            policy_kwargs=STABLE_ADAM_KWARGS | (policy_kwargs or {}),
            accelerate=accelerate,
            learning_starts=1000,
            **settings,
        ).learn(300)
        for accelerate in (True, False)
    ]


@pytest.mark.parametrize("seed", range(56))
def test_numba_matches_eager_on_random_networks(seed, request):
    rng = np.random.default_rng(seed)
    threaded = seed >= 42
    if threaded:
        request.getfixturevalue("two_threads")

    def choose_option(*options):
        return options[rng.integers(len(options))]

    policy_kwargs = dict(
        net_arch=choose_option([], [16], [33, 7], [20, 20, 20]),
        stream_arch=choose_option([], [], [9], [17, 5]),
        dueling=choose_option("mean", "max", "sum", False),
        layer_norm=choose_option(True, False),
        activation_fn=choose_option(nn.ReLU, nn.LeakyReLU, nn.Tanh, nn.ELU, nn.SiLU),
        optimizer_class=choose_option(th.optim.Adam, th.optim.AdamW),
        optimizer_kwargs=dict(eps=1e-4, weight_decay=choose_option(0, 0.1), betas=choose_option((0.9, 0.999), (0.5, 0.9))),
    )
    fast, eager = make_model_pair(
        ["box", "matrix", "discrete", "multi_discrete", "multi_binary", "dict", "board"][seed % 7],
        choose_option(2, 5, 19),
        policy_kwargs,
        batch_size=choose_option(16, 17, 37, 64) if threaded else choose_option(1, 8, 16, 37),
        td_target=choose_option("double", "target", "online"),
        loss=choose_option("huber", "mse"),
        max_grad_norm=choose_option(0.1, 10),
        tau=0.1,
        advantage_learning=choose_option(0, 0.9),
    )
    train_and_compare(fast, eager, steps=25)
    assert (
        type(fast._learners.learner) is (TwoThreadLearner if threaded else NumbaLearner)
        and type(eager._learners.learner) is EagerLearner
    )
    observations = fast.replay_buffer.sample_batch(5)[0].observations
    np.testing.assert_allclose(
        fast._learners.learner.compute_action_scores(observations),
        eager._learners.learner.compute_action_scores(observations),
        atol=1e-3,
    )
    for fast_state, eager_state in zip(*(model.policy.optimizer.state.values() for model in (fast, eager)), strict=True):
        th.testing.assert_close(fast_state, eager_state, atol=1e-4, rtol=1e-2)


@pytest.mark.parametrize(
    ("n_threads", "width", "batch_size", "expected"),
    [
        (1, 256, 64, NumbaLearner),
        (2, 64, 32, NumbaLearner),
        (2, 128, 64, NumbaLearner),
        (2, 256, 64, TwoThreadLearner),
        (2, 512, 16, NumbaLearner),
        (16, 1024, 256, FusedLearner),
    ],
)
def test_second_thread_is_used_only_if_available_and_faster(n_threads, width, batch_size, expected, monkeypatch):
    monkeypatch.setattr(th, "get_num_threads", lambda: n_threads)
    model = make_small_model(policy_kwargs=dict(net_arch=[width] * 2), batch_size=batch_size)
    assert type(model._learners.get_learner(model.policy)) is expected


def test_learner_is_reselected_when_thread_count_changes(monkeypatch):
    model = make_small_model(policy_kwargs=dict(net_arch=[256, 256]), batch_size=128).learn(20)
    for n_threads, expected in ((2, TwoThreadLearner), (1, NumbaLearner)):
        monkeypatch.setattr(th, "get_num_threads", lambda n=n_threads: n)
        model.train(1, 64)
        assert type(model._learners.learner) is expected


@pytest.mark.parametrize("model", range(2), ids=["fast", "eager"])
def test_nan_in_target_output_raises_divergence_error(model):
    model = make_model_pair(td_target="target", policy_kwargs=dict(dueling=False))[model]
    model.q_net_target.q_net[-1].bias.data[1] = np.nan
    with pytest.raises(DivergenceError):
        model.train(1, 8)


def test_single_mask_is_broadcast_over_batch(two_threads):
    class SingleMaskBuffer(PrioritizedReplayBuffer):
        def sample(self, batch_size, env=None):
            np.random.seed(0)
            return super().sample(batch_size, env)._replace(next_masks=th.tensor([[0, 1, 1]]))

    train_and_compare(*make_model_pair(replay_buffer_class=SingleMaskBuffer, batch_size=40))


def test_worker_thread_exits_when_model_is_deleted(two_threads):
    model = make_small_model(batch_size=32).learn(40)
    thread = model._learners.learner._worker.thread
    assert thread in threading.enumerate()
    del model
    gc.collect()
    thread.join(10)
    assert not thread.is_alive()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_process_trains_without_worker_thread(two_threads):
    model = make_small_model(batch_size=32).learn(40)
    child = multiprocessing.get_context("fork").Process(target=model.learn, args=(40,), daemon=True)
    child.start()
    child.join(30)
    assert child.exitcode == 0


@pytest.mark.parametrize("sample_index", [0, 31])
def test_out_of_range_action_is_rejected_on_both_threads(sample_index, two_threads, monkeypatch):
    model = make_small_model(batch_size=32).learn(40)
    batch, update_priorities = model.replay_buffer.sample_batch(32)
    batch.actions[sample_index] = 3
    before = flatten_state(model.policy)
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="not in the action space"):
        patch.setattr(model.replay_buffer, "sample_batch", lambda *_: (batch, update_priorities))
        model.train(1, 32)
    assert flatten_state(model.policy).equal(before)
    model.train(1, 32)
    assert not flatten_state(model.policy).equal(before)


def test_complete_runs_match_eager():
    fast, eager = (
        make_small_model(policy_kwargs=STABLE_ADAM_KWARGS, accelerate=accelerate, train_freq=1).learn(400)
        for accelerate in (True, False)
    )
    assert fast.env.get_attr("actions") == eager.env.get_attr("actions")
    assert_same_weights(fast, eager, atol=1e-4)


class UnusedLayerExtractor(StochasticExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space)
        self.never_used = nn.Linear(2, 2)


class MyReLU(nn.ReLU):
    def forward(self, inputs):
        return 2 * super().forward(inputs)


@pytest.mark.parametrize(
    ("space", "policy_kwargs", "learner", "reason"),
    [
        ("box", dict(features_extractor_class=StochasticExtractor), NumbaLearner, "StochasticExtractor"),
        ("box", dict(activation_fn=MyReLU), FusedLearner, "MyReLU"),
        ("image", dict(features_extractor_class=ImpalaCNN), NumbaLearner, "ImpalaCNN"),
        ("dict_image", {}, NumbaLearner, "DictExtractor"),
        (
            "box",
            dict(features_extractor_class=UnusedLayerExtractor, optimizer_kwargs=dict(eps=1e-4, weight_decay=1)),
            NumbaLearner,
            "UnusedLayerExtractor",
        ),
        ("box", dict(features_extractor_class=UnusedLayerExtractor, activation_fn=nn.GELU), FusedLearner, "GELU"),
        ("image", dict(activation_fn=nn.GELU), FusedLearner, "GELU"),
        ("box", dict(optimizer_class=th.optim.RMSprop), EagerLearner, "RMSprop"),
        ("box", dict(optimizer_kwargs=dict(amsgrad=True)), EagerLearner, "amsgrad"),
    ],
)
def test_unsupported_component_falls_back_to_torch_and_logs_reason(space, policy_kwargs, learner, reason, capsys):
    fast, eager = make_model_pair(space, policy_kwargs=policy_kwargs, verbose=1, max_grad_norm=1)
    train_and_compare(fast, eager, steps=5)
    assert type(fast._learners.learner) is learner
    assert sum(reason in line for line in capsys.readouterr().out.splitlines() if line.startswith("Learner")) == 1


def get_first_layer(model):
    return model.q_net.q_net[1]


def reset_exp_avg(model):
    state = model.policy.optimizer.state[get_first_layer(model).weight]
    state["exp_avg"] = th.zeros_like(state["exp_avg"])


CHANGES = dict(
    in_place=lambda model: get_first_layer(model).weight.data.mul_(0.5),
    new_memory=lambda model: nn.utils.vector_to_parameters(flatten_parameters(model.policy) / 2, model.policy.parameters()),
    set_parameters=lambda model: model.set_parameters(
        make_small_model(seed=5, policy_kwargs=STABLE_ADAM_KWARGS).get_parameters()
    ),
    freeze=lambda model: get_first_layer(model).requires_grad_(False),
    forward_hook=lambda model: get_first_layer(model).register_forward_hook(lambda module, inputs, output: output.abs()),
    gradient_hook=lambda model: get_first_layer(model).weight.register_hook(lambda gradient: -gradient),
    patched_forward=lambda model: setattr(model.q_net.q_net[3], "forward", th.sin),
    new_module=lambda model: model.q_net.q_net.__setitem__(3, nn.Tanh()),
    new_weight=lambda model: setattr(get_first_layer(model), "weight", nn.Parameter(th.eye(16, 3))),
    new_optimizer=lambda model: setattr(model.policy, "optimizer", th.optim.SGD(model.q_net.parameters(), lr=0.1)),
    new_betas=lambda model: model.policy.optimizer.param_groups[0].update(betas=(0.1, 0.5)),
    cleared_state=lambda model: model.policy.optimizer.state.clear(),
    new_moment=reset_exp_avg,
    new_settings=lambda model: model._change_settings(gamma=0.1, tau=0.5, loss="mse", n_steps=2, prioritized_replay=False),
)


@pytest.mark.parametrize("change", CHANGES)
def test_modification_between_steps_takes_effect(change):
    fast, eager = make_model_pair()
    train_and_compare(fast, eager, steps=3)
    for model in (fast, eager):
        CHANGES[change](model)
    observations = fast.replay_buffer.observations[:50, 0]
    np.testing.assert_array_equal(fast.predict(observations, deterministic=True)[0], eager.q_values(observations).argmax(1))
    train_and_compare(fast, eager, steps=3)


def test_deep_copy_trains_independently():
    fast, eager = make_model_pair()
    clone = copy.deepcopy(fast)
    clone.train(5, 8)
    assert_same_weights(fast, eager)
    eager.train(5, 8)
    assert_same_weights(clone, eager, atol=3e-5)


def test_bfloat16_stays_close_and_keeps_float32_weights():
    bfloat16_model, _ = make_model_pair(bfloat16=True)
    float32_model, _ = make_model_pair()
    for model in (bfloat16_model, float32_model):
        model.train(1, 64)
    losses = [model.logger.name_to_value["train/loss"] for model in (bfloat16_model, float32_model)]
    assert losses[0] != losses[1] and losses[0] == pytest.approx(losses[1], rel=0.05)
    assert {parameter.dtype for parameter in bfloat16_model.policy.parameters()} == {th.float32}


@pytest.mark.parametrize(("batch_size", "expected"), [(8, 1), (20_000, 2)])
def test_torch_thread_limit_applies_to_small_batches_and_calling_thread_only(batch_size, expected):
    thread_counts = set()
    executor = ThreadPoolExecutor(1)

    class ThreadCountRecorder(StochasticExtractor):
        def forward(self, observations):
            thread_counts.add((th.get_num_threads(), executor.submit(th.get_num_threads).result()))
            return super().forward(observations)

    th.set_num_threads(2)
    try:
        make_small_model(policy_kwargs=dict(features_extractor_class=ThreadCountRecorder), batch_size=batch_size).learn(20)
        assert thread_counts == {(expected, 2)} and th.get_num_threads() == 2
    finally:
        th.set_num_threads(1)


def flushes_denormals():
    return bool(th.tensor(1e-40) * 1.5 == 0)


def test_flushes_denormals_detects_flush_mode():
    if not th.set_flush_denormal(True):
        pytest.skip("this processor cannot flush denormals")
    try:
        assert flushes_denormals()
    finally:
        th.set_flush_denormal(False)


def test_no_process_wide_setting_changes():
    def read_settings():
        return th.get_num_threads(), th.is_grad_enabled(), th.get_float32_matmul_precision(), np.geterr()

    before = read_settings()
    for space in ("box", "image"):
        make_small_model(RandomEnv(SPACES[space])).learn(24)
    assert read_settings() == before and not flushes_denormals()


@pytest.mark.parametrize("accelerate", [True, False])
@pytest.mark.parametrize("activation_fn", [nn.ReLU, nn.GELU], ids=["numba", "fused"])
def test_tau_zero_leaves_target_unchanged(activation_fn, accelerate):
    model = make_small_model(policy_kwargs=dict(activation_fn=activation_fn)).learn(40)
    learner, _ = select_learner(model.policy, LearnerOptions(8, accelerate, False))
    online = flatten_state(model.q_net)
    target = flatten_state(model.q_net_target)
    learner.step(model.replay_buffer.sample_batch(8)[0], learners.StepSettings("double", 0.0, "huber", 10, 0.0))()
    learner.update_target(0.0)
    assert flatten_state(model.q_net_target).equal(target) and not flatten_state(model.q_net).equal(online)


@pytest.mark.parametrize("accelerate", [True, False])
def test_step_returns_batch_means(accelerate):
    model = make_small_model(scale_rewards=False).learn(40)
    batch = model.replay_buffer.sample_batch(8)[0]
    q_taken = model.q_values(batch.observations)[range(8), batch.actions]
    learner, _ = select_learner(model.policy, LearnerOptions(8, accelerate, False))
    result = learner.step(batch._replace(discounts=0 * batch.discounts), learners.StepSettings("double", 0, "mse", 10, 0))()
    errors = q_taken - batch.returns
    np.testing.assert_allclose(result.td_errors, errors, atol=1e-5)
    expected = (q_taken.mean(), abs(errors).mean(), (batch.weights * errors**2).mean())
    assert (result.q_mean, result.abs_td_error_mean, result.loss) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("missing", ["attribute", "module"])
def test_missing_torch_internals_select_eager_learner(missing, monkeypatch):
    if missing == "attribute":
        monkeypatch.setattr(torch_internals, "_MODULE_HOOKS", ("_renamed_hooks",))
    else:
        monkeypatch.setattr(torch_internals, "import_module", lambda name: __import__(f"{name}_renamed"))
    fast, eager = make_model_pair()
    train_and_compare(fast, eager, steps=3)
    learner, reason = select_learner(fast.policy, LearnerOptions(8, True, False))
    assert (
        type(learner) is type(select_inference_backend(fast.policy, LearnerOptions(1, True, False))) is EagerLearner
        and "_renamed" in reason
    )


def test_missing_numba_selects_fused_learner(monkeypatch):
    policy = make_small_model().policy
    for name in [name for name in sys.modules if name.startswith(("sb3_dueling.learners.numba.", "sb3_dueling.jit"))]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "numba", None)
    learner, reason = select_learner(policy, LearnerOptions(8, True, False))
    assert type(learner) is FusedLearner and "Numba cannot be imported" in reason


def test_inference_does_not_import_numba():
    script = """
import importlib.util, sys, gymnasium, numpy
sys.modules["sb3_dueling"] = importlib.util.module_from_spec(importlib.util.find_spec("sb3_dueling"))  # without the model
from sb3_dueling.learners.selection import LearnerOptions, select_inference_backend
from sb3_dueling.policies import MlpPolicy
policy = MlpPolicy(gymnasium.spaces.Box(0, 1, (2,)), gymnasium.spaces.Discrete(3), lambda _: 0.0)
backend = select_inference_backend(policy, LearnerOptions(1))
print(backend.compute_action_scores(numpy.zeros((1, 2))).shape, "numba" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "(1, 3) False"


@pytest.mark.parametrize("seed", range(30))
def test_numpy_inference_matches_eager(seed):
    space = ["box", "matrix", "discrete", "multi_discrete", "multi_binary", "dict"][seed % 6]
    policy_kwargs = dict(
        activation_fn=[nn.ReLU, nn.LeakyReLU, nn.Tanh, nn.ELU, nn.SiLU][seed % 5],
        dueling=["mean", "max", "sum", False][seed % 4],
        stream_arch=[7] * (seed % 7 > 3),
        layer_norm=seed < 20,
    )
    model = make_small_model(RandomEnv(SPACES[space]), policy_kwargs=policy_kwargs, learning_starts=100).learn(20)
    backend = select_inference_backend(model.policy, LearnerOptions(1, True, False))
    for name, tensor in model.q_net.state_dict().items():  # in place, so that the backend's views reflect it
        if tensor.is_floating_point():
            tensor.uniform_(0.1, 1) if name.endswith("limit") else tensor.normal_(std=0.5)
    assert type(backend) is NumpyInference and backend.is_current()
    for size in (1, 7):
        observations = model.replay_buffer.sample_batch(size)[0].observations
        np.testing.assert_allclose(
            backend.compute_action_scores(observations),
            EagerLearner(model.policy).compute_action_scores(observations),
            atol=1e-4,
        )


@pytest.mark.parametrize("state", [-1, 5])
def test_numpy_inference_rejects_out_of_range_category(state):
    backend = select_inference_backend(make_small_model(RandomEnv(SPACES["discrete"])).policy, LearnerOptions(1, True, False))
    with pytest.raises(ValueError, match="outside of its space"):
        backend.compute_action_scores(np.array([0, state]))


@pytest.mark.parametrize(
    ("space", "activation_fn", "accelerate", "bfloat16"),
    [
        ("image", nn.ReLU, True, False),
        ("box", MyReLU, True, False),
        ("box", nn.ReLU, False, False),
        ("box", nn.ReLU, True, True),
    ],
)
def test_unsupported_networks_use_eager_inference(space, activation_fn, accelerate, bfloat16):
    policy = make_small_model(RandomEnv(SPACES[space]), policy_kwargs=dict(activation_fn=activation_fn)).policy
    assert type(select_inference_backend(policy, LearnerOptions(1, accelerate, bfloat16))) is EagerLearner


@pytest.mark.parametrize(
    "change", ["new_memory", "forward_hook", "patched_forward", "new_module", "new_weight", "new_network"]
)
def test_numpy_inference_detects_modification(change):
    model = make_small_model()
    backend = select_inference_backend(model.policy, LearnerOptions(1, True, False))
    (CHANGES | dict(new_network=lambda model: setattr(model.policy, "q_net", model.policy.make_q_net())))[change](model)
    assert not backend.is_current()


def test_hooks_on_unrelated_modules_do_not_invalidate_learner():
    model = make_small_model()
    learner, _ = select_learner(model.policy, LearnerOptions(8, True, False))
    nn.Identity().register_forward_hook(print)
    assert learner.is_current()
    with get_first_layer(model).register_forward_hook(print):
        assert not learner.is_current()
        learner, _ = select_learner(model.policy, LearnerOptions(8, True, False))
        assert learner.is_current()
    assert not learner.is_current()


@pytest.mark.parametrize(("width", "acts_in_numpy"), [(16, True), (512, False)])
def test_only_small_eager_networks_act_in_numpy(width, acts_in_numpy):
    model = make_small_model(policy_kwargs=dict(net_arch=[width] * 2, optimizer_class=th.optim.RMSprop), batch_size=64)
    assert (model._learners.get_learner(model.policy).inference_backend is not None) == acts_in_numpy
