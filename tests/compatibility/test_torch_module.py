"""Scripts that treat the policy as an ordinary torch module."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import SPACES, RandomEnv, assert_same_weights, make_small_model

from sb3_dueling import DuelingDoubleDQN

WIDE_BOX = spaces.Box(np.float32([0, -50, 5]), np.float32([1, 50, 6]))


@pytest.mark.parametrize("space", ["box", "dict_image", "board"])
def test_state_dicts_can_be_averaged_and_mutated(space):
    model = make_small_model(RandomEnv(SPACES[space])).learn(24)
    observation = model.observation_space.sample()
    expected = model.q_values(observation)
    state = model.policy.state_dict()
    assert {th.rand_like(value).dtype for value in state.values()} == {th.float32}
    model.policy.load_state_dict({name: th.stack([value, value]).mean(0) for name, value in state.items()})
    np.testing.assert_array_equal(model.q_values(observation), expected)


@pytest.mark.parametrize("space", [WIDE_BOX, SPACES["image"], spaces.Discrete(2000)])
def test_parameter_vector_transfers_the_q_values(space):
    source = make_small_model(RandomEnv(space)).learn(40)
    destination = make_small_model(RandomEnv(space), seed=1)
    destination.policy.load_from_vector(source.policy.parameters_to_vector())
    observations = source.replay_buffer.observations[:40, 0].reshape(40, *source.observation_space.shape)
    np.testing.assert_array_equal(destination.q_values(observations), source.q_values(observations))


def test_vector_of_the_parameters_alone_keeps_the_buffers():
    policy = make_small_model().learn(40).policy
    reward_scale = policy.q_net.reward_scale.item()
    policy.load_from_vector(np.zeros(sum(parameter.numel() for parameter in policy.parameters())))
    assert policy.q_net.reward_scale == reward_scale and not any(parameter.any() for parameter in policy.parameters())
    with pytest.raises(ValueError, match="`vector` has 3 values"):
        policy.load_from_vector(np.zeros(3))


@pytest.mark.parametrize("space", [WIDE_BOX, SPACES["image"]])
@pytest.mark.parametrize("reload", [False, True])
def test_learn_preserves_pretrained_network(space, reload, tmp_path):
    model = make_small_model(RandomEnv(space), learning_rate=1e-9)
    model.observation_space.seed(0)
    observations = np.stack([model.observation_space.sample() for _ in range(32)])
    optimizer = th.optim.Adam(model.q_net.parameters(), 1e-2)
    for _ in range(10):
        optimizer.zero_grad()
        th.nn.functional.cross_entropy(model.q_net(th.as_tensor(observations)), th.arange(32) % 3).backward()
        optimizer.step()
    model.q_net_target.load_state_dict(model.q_net.state_dict() | dict(model.q_net_target.named_buffers()))
    expected = model.q_values(observations)
    if reload:
        model.save(tmp_path / "model")
        model = DuelingDoubleDQN.load(tmp_path / "model", RandomEnv(space))
    np.testing.assert_allclose(model.learn(200).q_values(observations), expected, atol=1e-2)
    assert th.allclose(model.q_net_target(th.as_tensor(observations)), th.as_tensor(expected), atol=1e-2)


@pytest.mark.parametrize("n_quantiles", [None, 3])
def test_q_net_has_the_true_input_gradient(n_quantiles):
    model = make_small_model(policy_kwargs=dict(activation_fn=th.nn.Tanh, n_quantiles=n_quantiles)).learn(60)
    observations = th.as_tensor(model.replay_buffer.observations[:5, 0]).requires_grad_()
    for action in range(3):
        (gradient,) = th.autograd.grad(model.q_net(observations)[:, action].sum(), observations)
        for feature, offset in enumerate(1e-3 * th.eye(3)):
            difference = model.q_net(observations + offset) - model.q_net(observations - offset)
            th.testing.assert_close(gradient[:, feature], difference[:, action] / 2e-3, atol=5e-3, rtol=1e-2)


def test_gradient_without_a_weight_change_is_not_pretraining():
    model = make_small_model()
    reference = make_small_model()
    model.q_net(th.zeros(1, 3)).sum().backward()
    assert_same_weights(model.learn(40), reference.learn(40))
