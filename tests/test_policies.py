import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import SPACES, RandomEnv, flatten_parameters, make_small_model
from stable_baselines3.common.torch_layers import NatureCNN
from torch import nn

from sb3_dueling import CnnPolicy, GridPolicy, MlpPolicy, MultiInputPolicy, NatureCnnPolicy
from sb3_dueling.networks import GridCNN

STATES = np.random.default_rng(0).uniform(-1, 1, (6, 3)).astype(np.float32)


@pytest.mark.parametrize(("dueling", "reduction"), [("mean", np.mean), ("max", np.max), (False, np.mean), ("sum", None)])
def test_value_and_advantages_sum_to_q(dueling, reduction):
    model = make_small_model(policy_kwargs=dict(dueling=dueling))
    q_values = model.q_values(STATES)
    values, advantages = model.value_and_advantages(STATES)
    np.testing.assert_allclose(values + advantages, q_values, atol=1e-6)
    if reduction:
        np.testing.assert_allclose(values[:, 0], reduction(q_values, axis=1), atol=1e-6)
    np.testing.assert_allclose(model.q_values(STATES[2]), q_values[2], atol=1e-6)  # independent of the batch


def test_uncentered_streams_are_not_identifiable():
    model = make_small_model(policy_kwargs=dict(dueling="sum"))
    before = model.q_values(STATES)
    head = model.q_net.head
    head.value[-1].bias.data += 10
    head.advantage[-1].bias.data -= 10
    np.testing.assert_allclose(model.q_values(STATES), before, atol=1e-5)


def test_value_stream_does_not_affect_advantages():
    model = make_small_model(policy_kwargs=dict(stream_arch=[8]))
    before = model.q_values(STATES)
    model.q_net.head.value[0].weight.data.normal_()
    shifts = model.q_values(STATES) - before
    assert np.abs(shifts).max() > 0.01
    np.testing.assert_allclose(np.ptp(shifts, axis=1), 0, atol=1e-6)


def get_linear_shapes(**policy_kwargs):
    policy = NatureCnnPolicy(spaces.Box(0, 255, (4, 84, 84), np.uint8), spaces.Discrete(6), lambda _: 0.0, **policy_kwargs)
    return [tuple(module.weight.shape) for module in policy.q_net.modules() if isinstance(module, th.nn.Linear)]


def test_nature_streams_split_after_the_convolutions():
    assert get_linear_shapes() == [(512, 3136), (1, 512), (512, 3136), (6, 512)]
    assert get_linear_shapes(dueling=False) == [(512, 3136), (6, 512)]
    assert get_linear_shapes(features_extractor_class=NatureCNN) == [(512, 3136), (1, 512), (6, 512)]
    assert get_linear_shapes(features_extractor_kwargs=dict(features_dim=32)) == [(32, 3136), (1, 32), (6, 32)]


@pytest.mark.parametrize("name", SPACES)
def test_q_values_accepts_the_same_inputs_as_predict(name):
    model = make_small_model(RandomEnv(SPACES[name]))
    single_observation = SPACES[name].sample()  # channels last
    batch = model.env.reset()  # channels first
    for observation, shape in ((single_observation, (3,)), (batch, (1, 3))):
        q_values = model.q_values(observation)
        assert q_values.shape == shape
        action = model.predict(observation, deterministic=True)[0]
        assert action.shape == shape[:-1]
        assert action == q_values.argmax(-1) == model.policy.predict(observation)[0]


@pytest.mark.parametrize("name", ["box", "image", "dict", "board"])
def test_policy_and_network_save_and_load(name, tmp_path):
    model = make_small_model(
        RandomEnv(SPACES[name]), policy_kwargs=dict(dueling="max", stream_arch=[5], layer_norm=True)
    ).learn(20)
    tensor, _ = model.policy.obs_to_tensor(SPACES[name].sample())
    model.policy.save(tmp_path / "policy")
    model.q_net.save(tmp_path / "q_net")
    for network in (
        type(model.policy).load(tmp_path / "policy", "cpu").q_net,
        type(model.q_net).load(tmp_path / "q_net", "cpu"),
    ):
        th.testing.assert_close(network(tensor), model.q_net(tensor))


def test_architecture_includes_every_default():
    assert GridPolicy(SPACES["board"], spaces.Discrete(3), lambda _: 0.0).architecture == dict(
        n_quantiles=None,
        features_extractor_class=GridCNN,
        features_extractor_kwargs=dict(filters=64, maps=4, channels_first=False),
        max_flat_actions=128,
        net_arch=[128],
        activation_fn=nn.ReLU,
        dueling="mean",
        stream_arch=[],
        layer_norm=True,
        standardize_inputs=False,
        gap_gain=10,
        noise_decay=40,
    )


@pytest.mark.parametrize("name", ["box", "image", "dict_image", "board"])
def test_architecture_is_independent_of_changed_defaults(name, monkeypatch, tmp_path):
    policy = make_small_model(RandomEnv(SPACES[name]), policy_kwargs=dict(net_arch=None)).policy
    policy.save(tmp_path / "policy")
    monkeypatch.setattr(type(policy), "default_extractor_class", NatureCNN)
    monkeypatch.setattr(GridCNN.__init__, "__defaults__", (8, 1, True))
    other_defaults = dict(dueling=False, stream_arch=[3], layer_norm=not policy.architecture["layer_norm"])
    monkeypatch.setattr(MlpPolicy.__init__, "__kwdefaults__", other_defaults | dict(standardize_inputs=False))
    rebuilt = type(policy)(policy.observation_space, policy.action_space, lambda _: 0.0, **policy.architecture)
    assert repr(rebuilt) == repr(type(policy).load(tmp_path / "policy", "cpu")) == repr(policy)


@pytest.mark.parametrize(
    ("policy_class", "space", "earlier_kwargs"),
    [
        (GridPolicy, spaces.Box(0, 1, (3, 8, 8)), dict(channels_first=False)),
        (CnnPolicy, spaces.Box(0, 255, (1, 64, 64), np.uint8), dict(max_side=64, first_stride=2)),
        (MultiInputPolicy, spaces.Dict(board=spaces.Box(0, 1, (3, 8, 8))), dict(grid_cnn=False)),
    ],
)
def test_policy_file_without_the_keywords_of_format_4_keeps_its_network(policy_class, space, earlier_kwargs, tmp_path):
    settings = dict(features_extractor_kwargs=earlier_kwargs, max_flat_actions=32)
    policy = policy_class(space, spaces.MultiDiscrete([6, 6]), lambda _: 0.0, **settings)
    data = policy._get_constructor_parameters()
    del data["max_flat_actions"]
    data["features_extractor_kwargs"].pop(list(earlier_kwargs)[-1])
    th.save(dict(state_dict=policy.state_dict(), data=data), tmp_path / "policy")
    assert repr(policy_class.load(tmp_path / "policy", "cpu")) == repr(policy)


class ResidualModule(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden_layer = nn.Linear(3, 8)
        self.output_layer = nn.Linear(8, 3)

    def forward(self, features):
        return features + self.output_layer(self.hidden_layer(features).tanh())


class ResidualPolicy(MlpPolicy):
    def make_q_net(self):
        network = super().make_q_net()
        network.q_net = ResidualModule()
        return network


@pytest.mark.parametrize("accelerate", [True, False])
@pytest.mark.parametrize("replacement", ["subclass", "assignment"])
def test_custom_module_can_replace_q_layers(replacement, accelerate):
    settings = dict(accelerate=accelerate, scale_rewards=False, policy_kwargs=dict(gap_gain=1))
    model = make_small_model(policy=ResidualPolicy if replacement == "subclass" else MlpPolicy, **settings).learn(20)
    if replacement == "assignment":
        model.q_net.q_net = ResidualModule()
        model.q_net_target.q_net = ResidualModule()
    before = [flatten_parameters(network) for network in (model.q_net, model.q_net_target)]
    model.learn(300)
    assert (flatten_parameters(model.q_net) != before[0]).all()
    assert (flatten_parameters(model.q_net_target) != before[1]).any()
    assert len(model.policy.optimizer.state_dict()["state"]) == 4
    expected = model.q_net.q_net(th.tensor(STATES)).numpy(force=True)
    np.testing.assert_allclose(model.q_values(STATES), expected, atol=1e-6)
    np.testing.assert_allclose(sum(model.value_and_advantages(STATES)), expected, atol=1e-6)
    np.testing.assert_array_equal(model.predict(STATES, deterministic=True)[0], expected.argmax(1))
