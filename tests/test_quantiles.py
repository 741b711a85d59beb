import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import (
    SCALAR,
    SPACES,
    STABLE_ADAM_KWARGS,
    RandomEnv,
    Strict,
    assert_same_weights,
    make_small_model,
    train_and_compare,
)
from stable_baselines3.common.env_util import make_vec_env

from sb3_dueling import DuelingDoubleDQN, quantiles
from sb3_dueling.learners.numba.learner import NumbaLearner
from sb3_dueling.networks import DuelingQNetwork


def compute_quantiles(model, observations):
    with th.no_grad():
        return model.q_net(th.as_tensor(observations), return_quantiles=True).numpy()


def test_quantile_huber_loss_matches_expected_value():
    # Levels 0.25 and 0.75. The loss of an error e is |e| - 0.05 above the threshold, and e^2 / 0.2 below it.
    loss = quantiles.compute_quantile_huber_loss(th.tensor([[0.0, 2.0]]), th.tensor([[1.0, 2.05]]))
    assert loss.item() == pytest.approx((0.25 * 0.95 + 0.25 * 2.0 + 0.25 * 0.95 + 0.75 * 0.0125) / 4)


def test_gather_actions_averages_the_branches():
    values = th.tensor([[[0.0, 1, 2, 3, 4], [10, 11, 12, 13, 14]]])
    assert quantiles.gather_actions(values, th.tensor([[1, 2]]), (0, 2, 5)).tolist() == [[2.5, 12.5]]


@pytest.mark.parametrize("dueling", ["mean", "max", "sum", False])
@pytest.mark.parametrize("architecture", [dict(net_arch=[]), dict(stream_arch=[5]), dict(gap_gain=1)])
def test_q_values_are_the_mean_of_the_quantiles(dueling, architecture):
    model = make_small_model(policy_kwargs=dict(n_quantiles=7, dueling=dueling, **architecture)).learn(60)
    observations = model.replay_buffer.observations[:20, 0]
    values = compute_quantiles(model, observations)
    q_values = model.q_values(observations)
    assert values.shape == (20, 7, 3)
    np.testing.assert_allclose(values.mean(1), q_values, atol=1e-5)
    np.testing.assert_allclose(sum(model.value_and_advantages(observations)), q_values, atol=1e-5)
    np.testing.assert_array_equal(model.predict(observations, deterministic=True)[0], q_values.argmax(1))


def test_new_reward_scale_preserves_the_quantiles():
    model = make_small_model(policy_kwargs=dict(n_quantiles=4)).learn(60)
    observations = model.replay_buffer.observations[:20, 0]
    expected = compute_quantiles(model, observations)
    model.q_net.set_reward_scale(3 * model.q_net.reward_scale.item())
    np.testing.assert_allclose(compute_quantiles(model, observations), expected, atol=1e-4)


class StochasticRewardEnv(gym.Env):
    """The second reward is 1 for action 0, 10 with probability 1/4 for action 1, and 100 for the illegal action 2."""

    observation_space = SCALAR
    action_space = spaces.Discrete(3)

    def action_masks(self):
        return np.array([True, True, False])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        reward = [1.0, 10.0 * (self.np_random.random() < 0.25), 100.0][action] if self.steps == 2 else 0.0
        return np.ones(1, np.float32), reward, self.steps == 2, False, {}


def test_return_distribution_is_learned_through_the_masked_double_target():
    model = make_small_model(
        make_vec_env(StochasticRewardEnv, 8),
        learning_rate=lambda progress: 1e-2 * progress,
        buffer_size=10_000,
        batch_size=128,
        train_freq=1,
        gradient_steps=2,
        n_steps=1,
        exploration_final_eps=1.0,
        policy_kwargs=dict(n_quantiles=4, gap_gain=1),
    )
    model.q_net_target.q_net[-1].advantage[0].bias.data.view(4, 3)[:, 2] = 10
    model.learn(5000)
    first_quantiles, second_quantiles = np.sort(compute_quantiles(model, np.array([[0], [1]], np.float32)), axis=1)
    np.testing.assert_allclose(second_quantiles[:, 0], 1, atol=0.3)
    np.testing.assert_allclose(second_quantiles[:, 1].mean(), 2.5, atol=0.4)
    assert np.abs(second_quantiles[:3, 1]).max() < 1 and second_quantiles[-1, 1] > 9
    np.testing.assert_allclose(first_quantiles[[0, -1], 0], 0.5 * second_quantiles[[0, -1], 1], atol=0.7)
    assert len(set(model.replay_buffer.sampler.tree.leaves)) > 10


@pytest.mark.parametrize(
    ("space", "action_space"),
    [("box", spaces.MultiDiscrete([6, 7])), ("dict", spaces.MultiBinary(2)), ("image", spaces.Discrete(3, start=-1))],
)
def test_fast_learner_matches_eager_and_the_model_reloads(space, action_space, tmp_path):
    policy_kwargs = dict(n_quantiles=5, optimizer_kwargs=dict(eps=1e-3))
    accelerated, eager = (
        make_small_model(RandomEnv(SPACES[space], action_space), policy_kwargs=policy_kwargs, accelerate=accelerate).learn(40)
        for accelerate in (True, False)
    )
    assert_same_weights(accelerated, eager, atol=1e-4)
    accelerated.save(tmp_path / "model")
    accelerated.policy.save(tmp_path / "policy")
    assert_same_weights(DuelingDoubleDQN.load(tmp_path / "model"), accelerated)
    assert type(accelerated.policy).load(tmp_path / "policy").q_net.n_quantiles == 5


@pytest.mark.parametrize("seed", range(16))
def test_numba_matches_eager_on_random_heads(seed):
    rng = np.random.default_rng(seed)

    def choose_option(*options):
        return options[rng.integers(len(options))]

    make_env = choose_option(RandomEnv, Strict, lambda: RandomEnv(action_space=spaces.MultiDiscrete([12, 13])))
    policy_kwargs = STABLE_ADAM_KWARGS | dict(
        n_quantiles=choose_option(1, 5, 19),
        dueling=choose_option("mean", "max", "sum", False),
        net_arch=choose_option([], [16]),
        stream_arch=choose_option([], [9]),
    )
    settings = dict(td_target=choose_option("double", "target", "online"), batch_size=choose_option(1, 8, 37), tau=0.1)
    fast, eager = (
        make_small_model(make_env(), policy_kwargs=policy_kwargs, accelerate=accelerate, learning_starts=1000, **settings)
        for accelerate in (True, False)
    )
    for model in (fast, eager):
        model.learn(200).train(1, 8)  # fits the scales
        for network in (model.q_net, model.q_net_target):
            network.curvature.fill_(0.8 * (seed % 2))
    train_and_compare(fast, eager, steps=25)
    assert type(fast._learners.learner) is NumbaLearner
    assert fast.logger.name_to_value["train/loss"] == pytest.approx(eager.logger.name_to_value["train/loss"], rel=1e-3)


@pytest.mark.parametrize("n_quantiles", [None, 3])
@pytest.mark.parametrize("dueling", ["sum", False])
def test_output_layer_stays_float32_under_autocast(n_quantiles, dueling):
    model = make_small_model(policy_kwargs=dict(n_quantiles=n_quantiles, dueling=dueling, gap_gain=1))
    for layer in model.q_net.get_linear_layers(-1):
        layer.bias.data.fill_(1001)  # bfloat16 has steps of 4 here
    observations = th.rand(5, 3)
    with th.no_grad(), th.autocast("cpu", th.bfloat16):
        q_values = model.q_net(observations)
    np.testing.assert_allclose(q_values, model.q_values(observations.numpy()), atol=0.05)


@pytest.mark.parametrize("value", [0, -1, 2.5, True, "many", 10**6])
def test_invalid_n_quantiles_is_rejected(value):
    with pytest.raises(ValueError, match="n_quantiles="):
        make_small_model(policy_kwargs=dict(n_quantiles=value))


def test_quantiles_need_a_quantile_head():
    with pytest.raises(ValueError, match="n_quantiles"):
        compute_quantiles(make_small_model(), np.zeros((1, 3), np.float32))


def test_custom_forward_must_return_quantiles(monkeypatch):
    monkeypatch.setattr(DuelingQNetwork, "forward", lambda self, obs: obs)
    with pytest.raises(ValueError, match="return_quantiles"):
        make_small_model(policy_kwargs=dict(n_quantiles=3))


@pytest.mark.parametrize("dueling", ["mean", False])
@pytest.mark.parametrize("batch_size", [1, 5])
def test_numpy_scores_match_eager(dueling, batch_size):
    policy_kwargs = dict(n_quantiles=4, dueling=dueling, optimizer_class=th.optim.RMSprop)  # not for the Numba backend
    model = make_small_model(policy_kwargs=policy_kwargs).learn(40)
    learner = model._learners.learner
    observations = model.replay_buffer.observations[:batch_size, 0]
    assert learner.inference_backend is not None
    expected = learner.launch_action_scores(observations).numpy()
    np.testing.assert_allclose(learner.compute_action_scores(observations), expected, atol=1e-5)
