"""The env's units, and outliers in its values, must not change what is learned."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.wrappers import TransformReward
from helpers import Quiz, RandomEnv, make_small_model
from stable_baselines3 import DQN

from sb3_dueling import DuelingDoubleDQN
from sb3_dueling.networks.scaling import ColumnStatistics, _compute_statistics


def train_model(env, n_steps=4000, **settings):
    return DuelingDoubleDQN("MlpPolicy", env, seed=0, device="cpu", **settings).learn(n_steps)


@pytest.mark.parametrize("accelerate", [True, False])
@pytest.mark.parametrize("factor", [2.0**-21, 2.0**17])
def test_rewards_times_a_power_of_two_give_the_same_run(factor, accelerate):
    def train_with_factor(factor):
        env = TransformReward(RandomEnv(), lambda reward: factor * reward * (len(env.unwrapped.actions) > 130))
        return train_model(env, 600, accelerate=accelerate), env.unwrapped.actions

    unscaled, unscaled_actions = train_with_factor(1)
    scaled, scaled_actions = train_with_factor(factor)
    observation = np.ones(3, np.float32)
    assert unscaled_actions == scaled_actions
    assert (scaled.q_values(observation) == factor * unscaled.q_values(observation)).all()
    np.testing.assert_allclose(sum(scaled.value_and_advantages(observation)), scaled.q_values(observation), rtol=1e-4)
    for key in ("train/q_mean", "train/td_error"):
        assert scaled.logger.name_to_value[key] == pytest.approx(factor * unscaled.logger.name_to_value[key])


REWARD_SCALES = dict(
    large=lambda _: 1e6,
    small=lambda _: 1e-6,
    late=lambda step: 1e4 * (step > 2000),
    tiny_at_first=lambda step: 1.0 if step > 2000 else 1e-22,
    growing=lambda step: 1e3 if step > 2000 else 1e-2,
)


@pytest.mark.parametrize("reward_scale", REWARD_SCALES.values(), ids=REWARD_SCALES)
def test_q_is_in_the_units_of_the_rewards(reward_scale):
    env = Quiz(lambda signals, step: [*signals, step > 2000], reward_scale)
    model = train_model(env, 6000)
    assert env.accuracy(model) > 0.95
    incorrect_q, correct_q = model.q_values(env.observe([1.0, 1.0])) / reward_scale(6000)
    assert correct_q == pytest.approx(1, abs=0.05)
    assert incorrect_q == pytest.approx(-1, abs=0.2)  # this action is rarely selected


INPUTS = dict(
    thousandths=(lambda signals, _: 1000 * signals, np.int32),
    bytes=(lambda signals, _: np.clip(200 + 10 * signals, 0, 255).round(), np.uint8),
    tiny=(lambda signals, _: signals * (1e-6, 1e-12), np.float32),
    unix_time=(lambda signals, step: [1.7e9 + step, *signals], np.float64),
    one_outlier=(lambda signals, step: [-9999 if step == 100 else signals[0], signals[1]], np.float32),
    huge_outliers=(lambda signals, step: [1e12 * signals[0] if step % 150 == 7 else signals[0], signals[1]], np.float32),
    often_missing=(lambda signals, step: [-9999 if step % 10 == 7 else signals[0], signals[1]], np.float32),
    growing_spread=(lambda signals, step: signals * (1, 1e-4 if step < 1500 else 1), np.float32),
    constant_at_first=(lambda signals, step: signals * (1, 1e-5 * (step > 1500)), np.float32),
)


@pytest.mark.parametrize(("transform", "dtype"), INPUTS.values(), ids=INPUTS)
def test_learning_is_invariant_to_input_units(transform, dtype):
    env = Quiz(transform, dtype=dtype)
    assert env.accuracy(train_model(env, 5000)) > 0.94


@pytest.mark.parametrize(
    ("samples", "center", "spread"),
    [
        ([5] * 100, 5, 0),
        ([1, 3] * 50, 2, 1),
        # The median is 1 and the nearest other value is 3, so outliers count as -3 or 5.
        ([1, 3] * 49 + [-9999, 1e9], 1.98, 1.3196**0.5),
        ([1, 3] * 40 + [-9999] * 20, 1, 4.8**0.5),
        ([1, 3] * 35 + [-9999, -8888, 1e6] * 10, 1.3, 6.11**0.5),
        # A sparse row is centered on its frequent value, and only a value far beyond the others is an outlier.
        ([0] * 999 + [7], 0, 0.7),
        ([0] * 996 + [-7, -6.5, -6, 20], 0, 2.7),
        ([0] * 996 + [1, 1, 1, 1e6], 0, 0.3),
    ],
)
def test_center_and_spread_match_expected_values(samples, center, spread):
    assert np.ravel(_compute_statistics(np.array([samples], np.float32))[:2]) == pytest.approx([center, spread])


@pytest.mark.parametrize("layout", [{}, dict(net_arch=[]), dict(dueling=False), dict(net_arch=[], stream_arch=[4])], ids=str)
def test_refitting_scales_preserves_q(layout):
    model = make_small_model(policy_kwargs=layout).learn(100)
    network = model.q_net
    observations = np.random.default_rng(0).uniform(-1, 1, (20, 3))
    network.q_net[-1].apply(lambda layer: layer.bias.data.normal_(std=5) if type(layer) is th.nn.Linear else None)
    expected_q_values = model.q_values(observations)
    network.set_reward_scale(3.7)
    statistics = ColumnStatistics(np.array([0.3, -2.0, 0.0]), np.array([2.0, 0.6, 0.6]), np.zeros(3, bool))
    network.scaler.refit(statistics, network.get_linear_layers(0))
    assert network.scaler.shift[:2].tolist() == pytest.approx([0.3, -2])
    assert network.scaler.scale[0] == 0.5
    np.testing.assert_allclose(model.q_values(observations), expected_q_values, atol=1e-4)


@pytest.mark.parametrize("factor", [1e-9, 1e9])
@pytest.mark.parametrize(("was_expanded", "is_expanded"), [(False, True), (True, True), (True, False)])
def test_changing_the_expansion_preserves_the_reference_q(factor, was_expanded, is_expanded):
    network = make_small_model(policy_kwargs=dict(dueling=False)).learn(100).q_net
    network.set_reward_scale(1.0, was_expanded)
    network.q_net[-1].weight.data.zero_()
    network.q_net[-1].bias.data.copy_(th.tensor([30.0, -40, 1]))
    expected = network(th.zeros(1, 3))[0]
    network.set_reward_scale(factor * network.reward_scale.item(), is_expanded, reference_output=30)
    assert bool(network.curvature) == is_expanded
    q_values = network(th.zeros(1, 3))[0]
    assert q_values[0].item() == pytest.approx(expected[0].item(), rel=1e-3)
    assert q_values.argmax() == 0 and q_values.isfinite().all()


def test_first_reward_scale_preserves_q_of_sb3_weights():
    env = TransformReward(RandomEnv(), lambda reward: 1000 * reward)
    observation = np.ones(3, np.float32)
    sb3_model = DQN("MlpPolicy", env, device="cpu")
    policy_kwargs = dict(dueling=False, layer_norm=False, net_arch=[64, 64])
    model = make_small_model(env, policy_kwargs=policy_kwargs, learning_rate=1e-20)
    model.set_parameters(sb3_model.get_parameters())
    assert model.learn(40).q_net.reward_scale > 100
    expected = sb3_model.q_net(th.from_numpy(observation)[None]).detach()[0]
    np.testing.assert_allclose(model.q_values(observation), expected, atol=1e-5)


def test_scale_rewards_can_be_turned_off():
    model = make_small_model(TransformReward(RandomEnv(), lambda reward: 1000 * reward), scale_rewards=False).learn(40)
    assert model.q_net.reward_scale == 1
    assert model.logger.name_to_value["train/loss"] > 1e4


def test_a_frozen_policy_keeps_its_scales():
    model = make_small_model(Quiz()).learn(40)
    model.set_env(Quiz(lambda signals, _: 1000 * signals, lambda _: 1000))
    model.learning_rate = 0
    initial_state = {name: tensor.clone() for name, tensor in model.q_net.state_dict().items()}
    th.testing.assert_close(model.learn(600).q_net.state_dict(), initial_state, rtol=0, atol=0)


def test_only_box_parts_are_standardized():
    space = spaces.Dict(a=spaces.Discrete(2), b=spaces.Box(100, 300, (1,), np.int64), c=spaces.MultiBinary(1))
    scaler = make_small_model(RandomEnv(space), learning_starts=400).learn(404).q_net.scaler
    assert (scaler.origin + scaler.shift).tolist() == pytest.approx([0, 0, 200, 0], rel=0.05)
    assert scaler.scale.tolist() == pytest.approx([1, 1, 12**0.5 / 200, 1], rel=0.1)


@pytest.mark.parametrize("dueling", ["mean", False])
def test_value_and_advantages_gradients_match_finite_differences(dueling):
    network = make_small_model(policy_kwargs=dict(dueling=dueling, activation_fn=th.nn.Tanh)).q_net
    states = th.rand(4, 3, requires_grad=True)
    perturbation = th.tensor([1e-3, 0, 0])
    (gradients,) = th.autograd.grad(sum(network.value_and_advantages(states))[:, 1].sum(), states)
    th.testing.assert_close(
        gradients[:, 0], (network(states + perturbation) - network(states - perturbation))[:, 1] / 2e-3, atol=2e-3, rtol=0
    )
