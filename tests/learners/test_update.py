"""One gradient step and the target network, on each learner."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import (
    IMAGE,
    Counter,
    RandomEnv,
    StochasticExtractor,
    add_step,
    flatten_parameters,
    flatten_state,
    make_small_model,
)
from stable_baselines3 import DQN
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_dueling import DivergenceError, DuelingDoubleDQN

parametrize_accelerate = pytest.mark.parametrize("accelerate", [True, False])


@parametrize_accelerate
@pytest.mark.parametrize("replay_buffer_class", [None, ReplayBuffer])
def test_update_matches_dqn_with_all_features_disabled(accelerate, replay_buffer_class):
    shared_settings = dict(learning_starts=100, target_update_interval=1000, max_grad_norm=0.3)
    reference = make_small_model(algorithm=DQN, **shared_settings).learn(40)
    dueling_model = make_small_model(
        **shared_settings,
        td_target="target",
        prioritized_replay=False,
        n_steps=1,
        loss="huber",
        scale_rewards=False,
        policy_kwargs=dict(dueling=False, layer_norm=False),
        replay_buffer_class=replay_buffer_class,
        accelerate=accelerate,
    )
    reference.q_net_target.q_net[0].weight.data.normal_()
    dueling_model.set_parameters(reference.get_parameters())
    for _ in range(3):
        batch = reference.replay_buffer.__class__.sample(reference.replay_buffer, 8)
        for model in (reference, dueling_model):
            model.replay_buffer.sample = lambda *_, batch=batch, **__: batch
            model.train(1, 8)
        assert dueling_model.logger.name_to_value["train/loss"] == pytest.approx(
            reference.logger.name_to_value["train/loss"], rel=1e-5
        )
        th.testing.assert_close(
            flatten_parameters(dueling_model.policy), flatten_parameters(reference.policy), rtol=0, atol=1e-6
        )


def make_tabular_model(online, target, **options):
    """Return a model whose Q is linear in the state. ``online`` and ``target`` are its values at states 0 and 1."""
    policy_kwargs = dict(net_arch=[], dueling=False, layer_norm=False, gap_gain=options.pop("gap_gain", 1))
    options = dict(scale_rewards=False) | options
    model = make_small_model(
        Counter(), policy_kwargs=policy_kwargs, prioritized_replay_eps=0, prioritized_replay_alpha=1, **options
    )
    for network, (q_at_zero, q_at_one) in ((model.q_net, online), (model.q_net_target, target)):
        network.q_net[0].bias.data[:] = th.tensor(q_at_zero)
        network.q_net[0].weight.data[:, 0] = th.tensor(q_at_one) - th.tensor(q_at_zero)
    return model


@parametrize_accelerate
@pytest.mark.parametrize(("td_target", "expected"), [("double", 2.5), ("target", 5), ("online", 1)])
def test_td_target_variants(accelerate, td_target, expected):
    model = make_tabular_model([[20, 1], [1, 2]], [[0, 0], [10, 5]], td_target=td_target, accelerate=accelerate)
    add_step(model.replay_buffer, 0)
    model.train(1, 1)
    logged = model.logger.name_to_value
    assert logged["train/q_mean"] == 20
    assert logged["train/td_error"] == model.replay_buffer.sampler.tree.total == 20 - expected


@parametrize_accelerate
@pytest.mark.parametrize(("q_at_zero", "expected"), [([20, 1], 2.5), ([20, 28], 2.5 - 0.75 * 8)], ids=["best", "gap of 8"])
def test_advantage_learning_lowers_target_by_fraction_of_gap(accelerate, q_at_zero, expected):
    model = make_tabular_model([q_at_zero, [1, 2]], [[0, 100], [10, 5]], advantage_learning=0.75, accelerate=accelerate)
    add_step(model.replay_buffer, 0)
    model.train(1, 1)
    assert model.logger.name_to_value["train/td_error"] == 20 - expected
    assert model.q_net.q_net[0].bias[1] == q_at_zero[1]  # no gradient flows through the gap


@parametrize_accelerate
def test_advantage_learning_preserves_max_value_and_widens_gap(accelerate):
    options = dict(advantage_learning=0.75, prioritized_replay=False, learning_rate=0.02, accelerate=accelerate)
    model = make_tabular_model([[0, 0], [0, 0]], [[0, 0], [0, 0]], **options)
    for action, reward in enumerate([2, 1.5]):
        add_step(model.replay_buffer, 0, reward, done=True)
        model.replay_buffer.actions[action] = action
    model.train(1000, 8)
    assert model.q_values(np.zeros(1, np.float32)) == pytest.approx([2, 2 - 0.5 / (1 - 0.75)], abs=0.01)


@parametrize_accelerate
@pytest.mark.parametrize(("reward", "output"), [(1.9, 1.0), (-1, -5.0)], ids=["small", "wide"])
def test_gap_gain_widens_small_gaps_only_in_internal_outputs(accelerate, reward, output):
    options = dict(gap_gain=10, prioritized_replay=False, learning_rate=0.02, accelerate=accelerate)
    model = make_tabular_model([[0, 0], [0, 0]], [[0, 0], [0, 0]], **options)
    for action, action_reward in enumerate([2, reward]):
        add_step(model.replay_buffer, 0, action_reward, done=True)
        model.replay_buffer.actions[action] = action
    model.train(1000, 8)
    assert model.q_values(np.zeros(1, np.float32)) == pytest.approx([2, reward], abs=0.01)
    assert model.q_net.q_net[0].bias.tolist() == pytest.approx([2, output], abs=0.05)


@parametrize_accelerate
@pytest.mark.parametrize(("gap", "cut_traces", "target"), [(3, True, 1 + 0.5 * 6), (0.5, True, 2), (3, False, 2)])
def test_n_step_return_is_cut_before_non_greedy_action(accelerate, gap, cut_traces, target):
    """The rewards are 1 and 2. The second step is terminal, and the greedy action in its state has a value of 6."""
    table = [[0, 0], [6 - gap, 6]]
    model = make_tabular_model(table, table, learning_rate=0, n_steps=2, cut_traces=cut_traces, accelerate=accelerate)
    add_step(model.replay_buffer, 0, 1)
    add_step(model.replay_buffer, 1, 2, done=True)
    for _ in range(2):  # the first update finds the gap
        model.replay_buffer.update_priorities([0, 1], [1, 1])
        model.train(1, 2)
    assert model.replay_buffer.sampler.tree.leaves[0] == pytest.approx(target)


@parametrize_accelerate
def test_importance_weights_affect_loss_but_not_priorities(accelerate):
    model = make_tabular_model(
        [[0, 0], [0, 0]], [[0, 0], [0, 0]], loss="mse", prioritized_replay_beta0=1, accelerate=accelerate
    )
    add_step(model.replay_buffer, 0, 3, done=True)
    add_step(model.replay_buffer, 0, -3, done=True)
    model.replay_buffer.update_priorities([0, 1], [1, 4])
    model.train(1, 5)  # samples item 0 once, with weight 1, and item 1 four times, with weight 0.25
    assert model.logger.name_to_value["train/loss"] == pytest.approx(9 * 2 / 5)
    assert model.replay_buffer.sampler.tree.leaves[:2].tolist() == [3, 3]


@parametrize_accelerate
def test_soft_updates_follow_each_gradient_step(accelerate):
    model = make_tabular_model([[1, 1], [1, 1]], [[0, 0], [0, 0]], tau=0.1, learning_rate=0, accelerate=accelerate)
    add_step(model.replay_buffer, 0)
    for expected in (0.1, 0.19):
        model.train(1, 1)
        assert model.q_net_target.q_net[0].bias.tolist() == pytest.approx([expected] * 2)


@parametrize_accelerate
def test_target_update_interval_counts_env_steps(accelerate):
    options = dict(tau=0.5, target_update_interval=5, train_freq=4, learning_rate=0, accelerate=accelerate)
    model = make_tabular_model([[1, 1], [1, 1]], [[0, 0], [0, 0]], **options).learn(40)
    assert model.q_net_target.q_net[0].bias.tolist() == [1 - 0.5**8] * 2


def test_tau_and_target_update_interval_defaults(tmp_path):
    def get_update_rule(model):
        return model.tau, model.target_update_interval

    default_tau = 0.06
    assert get_update_rule(make_small_model()) == (default_tau, None)
    assert get_update_rule(make_small_model(tau=1.0)) == (1, 10_000)
    assert get_update_rule(make_small_model(tau=0.3)) == (0.3, None)
    assert get_update_rule(make_small_model(target_update_interval=7)) == (1, 7)
    for saved_settings, overrides, expected in [
        ({}, dict(target_update_interval=7), (1, 7)),
        (dict(tau=0.3), dict(target_update_interval=7), (0.3, 7)),
        (dict(target_update_interval=7), dict(target_update_interval=None), (default_tau, None)),
    ]:
        make_small_model(**saved_settings).save(tmp_path / "model")
        assert get_update_rule(DuelingDoubleDQN.load(tmp_path / "model", **overrides)) == expected


@parametrize_accelerate
def test_online_and_target_networks_share_no_parameters(accelerate):
    model = make_small_model(RandomEnv(IMAGE), target_update_interval=1000, accelerate=accelerate)
    before = flatten_parameters(model.q_net_target)
    model.learn(20)
    assert th.equal(flatten_parameters(model.q_net_target), before)
    assert not th.equal(flatten_parameters(model.q_net), before)


@parametrize_accelerate
@pytest.mark.parametrize("update_rule", [dict(tau=0.1), dict(target_update_interval=1)])
def test_batch_norm_and_dropout(accelerate, update_rule):
    model = make_small_model(
        policy_kwargs=dict(features_extractor_class=StochasticExtractor), accelerate=accelerate, **update_rule
    ).learn(40)
    model._on_step()
    online, target = (network.features_extractor.layers[1] for network in (model.q_net, model.q_net_target))
    assert online.num_batches_tracked == model._n_updates > 0  # the forward pass on next states is not counted
    assert th.equal(online.running_mean, target.running_mean)
    states = th.rand(5, 3)
    assert th.equal(model.q_net_target(states), model.q_net_target(states))
    assert len({model.predict(states.numpy(), deterministic=True)[0].tobytes() for _ in range(20)}) == 1


@pytest.mark.parametrize("options", [{}, dict(accelerate=False), dict(bfloat16=True)])
def test_diverged_step_preserves_weights_and_priorities(options):
    model = make_small_model(loss="mse", **options).learn(20)
    model.replay_buffer.rewards[:] = 1e30
    weights = flatten_state(model.q_net)
    priorities = model.replay_buffer.sampler.tree.nodes.copy()
    with np.errstate(all="ignore"), pytest.raises(DivergenceError, match="diverged"):
        model.train(1, 8)
    assert th.equal(flatten_state(model.q_net), weights)
    np.testing.assert_array_equal(model.replay_buffer.sampler.tree.nodes, priorities)


@parametrize_accelerate
def test_batch_size_one_with_single_action(accelerate):
    model = make_small_model(
        RandomEnv(action_space=spaces.Discrete(1)), batch_size=1, buffer_size=2, n_steps=3, accelerate=accelerate
    )
    before = flatten_state(model.q_net)
    after = flatten_state(model.learn(40).q_net)
    assert after.isfinite().all() and not th.equal(before, after)
