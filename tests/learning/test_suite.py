"""The benchmark suite's built-in envs and scoring. These tests need neither bsuite nor MiniGrid."""

import gymnasium as gym
import numpy as np
import pytest

from benchmarks.suite import streams, tabular
from benchmarks.suite.report import print_normalized_scores
from benchmarks.suite.scoring import compute_standard_error, evaluate_controller
from benchmarks.suite.tasks import HELD_OUT, TASKS, TUNING

BUILT_IN_TASKS = [name for name, task in TASKS.items() if task.source == "ours"]
TABULAR_TASKS = [
    name for name in BUILT_IN_TASKS if isinstance(TASKS[name].make, type) and issubclass(TASKS[name].make, tabular.Tabular)
]


def test_one_third_of_tasks_are_held_out_and_half_are_third_party():
    assert len(TUNING) + len(HELD_OUT) == 3 * len(HELD_OUT) >= 24
    assert len(BUILT_IN_TASKS) <= len(TASKS) / 2


@pytest.mark.parametrize("name", BUILT_IN_TASKS)
def test_reference_policies_reach_reference_scores(name):
    task = TASKS[name]
    assert task.normalize_score(evaluate_controller(task, task.best_policy, 10).mean()) == pytest.approx(1, abs=1e-5)
    scores = evaluate_controller(task, task.poor_policy, 200)
    assert task.normalize_score(scores.mean()) == pytest.approx(
        0, abs=1e-5 + 3 * compute_standard_error(scores) / (task.best - task.poor)
    )


@pytest.mark.parametrize("name", TABULAR_TASKS)
def test_score_equals_return_in_expectation(name):
    env = gym.wrappers.RecordEpisodeStatistics(TASKS[name].make())
    env.reset(seed=0)
    env.action_space.seed(0)
    errors = []
    score = 0
    while len(errors) < 300:
        observation, _, terminated, _, info = env.step(env.action_space.sample())
        assert observation in env.observation_space
        score += info["score"]
        if terminated:
            errors.append(score - info["episode"]["r"])
            score = 0
            env.reset()
    assert abs(np.mean(errors)) <= 3 * compute_standard_error(np.array(errors))


@pytest.mark.parametrize("name", BUILT_IN_TASKS)
def test_seed_determines_episode(name):
    def run_first_step():
        env = TASKS[name].make()
        return env.reset(seed=3)[0], *env.step(1)[:3]

    np.testing.assert_equal(run_first_step(), run_first_step())


def test_distribution_shifts_occur_in_training_and_persist_in_evaluation():
    assert streams.FaultySensors(100).reset(seed=0)[0][0] == -9999
    assert abs(streams.FaultySensors().reset(seed=0)[0][1]) < 1e-3 < abs(streams.FaultySensors(3000).reset(seed=0)[0][1])
    assert [streams.LateRewards(steps).get_reward_scale() for steps in (0, 3000, 8000)] == [0, 0.01, 100]
    assert TASKS["late-rewards"].make_for_evaluation().get_reward_scale() == 100


def test_report_prints_normalized_scores(capsys):
    scores = {("ours", "ladder"): (1, 0.5), ("ours", "cartpole"): (500,), ("ppo", "ladder"): (0,), ("ppo", "cartpole"): (261,)}
    scores["dqn", "ladder"] = (1,)
    results = [
        dict(agent=agent, task=task, seed=seed, score=score, cpu_seconds=2)
        for (agent, task), runs in scores.items()
        for seed, score in enumerate(runs)
    ]
    print_normalized_scores(results, ["ours", "dqn", "ppo"], ["ladder", "cartpole"])
    assert capsys.readouterr().out.splitlines()[3:] == [
        "| ladder | 0.50 | 1.00 | -1.00 | -0.50 |",
        "| cartpole | 1.00 |  | 0.50 | +0.50 |",
        "| **Mean, tuning** (2 tasks) | 0.75 |  | -0.25 |  |",
        "| **Mean, all** (2 tasks) | 0.75 |  | -0.25 |  |",
        "| **Mean, each run clipped to 0 to 1** | 0.75 |  | 0.25 |  |",
        "| **Lowest** | 0.50 (ladder) |  | -1.00 (ladder) |  |",
        "| **CPU seconds a seed** | 4 |  | 4 |  |",
    ]
