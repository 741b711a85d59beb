"""Small versions of the experiments in benchmarks/. The tolerances allow for rounding differences between CPUs."""

import numpy as np
import pytest

from benchmarks import figures
from benchmarks.theory import cliffwalk, dueling, overestimation

SEEDS = range(3)


def test_confidence_interval_uses_students_t():
    mean, half_width = figures.compute_mean_and_interval([[1.0, 5.0], [2.0, 5.0], [3.0, 5.0]])
    assert mean == pytest.approx([2, 5])
    assert half_width == pytest.approx([4.303 / np.sqrt(3), 0], abs=1e-3)


def test_coin_task_true_values():
    rewards = overestimation.sample_coin_rewards(seed=0)
    task = dueling.Task(overestimation.make_ring_transitions(rewards.mean(2, keepdims=True)), overestimation.GAMMA, updates=0)
    assert dueling.compute_true_q_values(task) == pytest.approx(overestimation.TRUE_VALUE)
    assert overestimation.compute_empirical_value(rewards) == pytest.approx(overestimation.TRUE_VALUE)


def test_corridor_true_values():
    q_values = dueling.compute_true_q_values(dueling.make_corridor_task(5, seed=0))
    assert q_values[-1] == pytest.approx([1, 0.81, 0.9, 0.9, 0.9])  # the goal, back, two walls, nothing
    assert q_values[0].max() == pytest.approx(0.9**19)


def test_cliffwalk_contains_every_action_sequence():
    transitions = cliffwalk.make_transitions(3)
    assert len(transitions) == 8 + 4 + 2
    assert [row for row in transitions if row[2]] == [(2, 0, 1.0, 0, True)]
    assert cliffwalk.compute_true_q_values(3) == pytest.approx(np.array([[4 / 9, 0], [0, 2 / 3], [1, 0]]))


@pytest.mark.parametrize("n_actions", dueling.ACTION_COUNTS)
def test_plain_network_has_equal_parameter_count(n_actions):
    models = [dueling.make_model(dueling.make_ring_task(n_actions, 0), head, 0) for head in ("mean", False)]
    dueling_size, plain_size = (sum(weights.numel() for weights in model.q_net.parameters()) for model in models)
    assert dueling_size <= plain_size < 1.02 * dueling_size


def test_double_target_overestimates_least():
    def compute_bias(td_target):
        rewards = overestimation.sample_coin_rewards(seed=0)
        runs = [overestimation.record_predicted_values(td_target, overestimation.HARD, rewards, seed, 2000) for seed in SEEDS]
        return np.mean([values[len(values) // 2 :] for values in runs]) - overestimation.TRUE_VALUE

    double = compute_bias("double")
    single_bias = min(compute_bias("target"), compute_bias("online"))
    assert single_bias > 0.7
    assert abs(double) < 0.75 * single_bias


def test_dueling_learns_faster_with_many_redundant_actions():
    def compute_mean_error(head):
        return np.mean([dueling.compute_errors(dueling.make_ring_task(20, seed), head, seed, 300)[0, 2:] for seed in SEEDS])

    assert compute_mean_error("mean") < 0.75 * compute_mean_error(False)


def test_only_centering_makes_v_identifiable():
    mean, maximum, uncentered = (
        np.mean([dueling.compute_errors(dueling.make_ring_task(5, seed), head, seed, 1500)[:, -1] for seed in SEEDS], 0)
        for head in ("mean", "max", "sum")
    )
    q, v_from_max, v_from_mean = range(3)
    assert max(mean[q], maximum[q], uncentered[q]) < 0.1
    assert mean[v_from_mean] < 0.05 and maximum[v_from_max] < 0.1
    assert min(uncentered[v_from_max], uncentered[v_from_mean]) > 0.15


def test_prioritized_replay_converges_faster_on_cliffwalk():
    uniform, prioritized = (
        np.mean([cliffwalk.count_updates_to_converge(12, alpha, seed) for seed in SEEDS]) for alpha in (None, 0.6)
    )
    assert prioritized < 0.8 * uniform
