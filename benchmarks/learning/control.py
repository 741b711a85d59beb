"""Continuous control with the defaults, through Gymnasium's DiscretizeAction."""

import time

import gymnasium as gym
import torch as th
from gymnasium.wrappers import DiscretizeAction
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from benchmarks.harness import print_table
from benchmarks.records import measured
from sb3_dueling import DuelingDoubleDQN

# (task, bins, timesteps)
ROWS = [*(("Pendulum-v1", bins, 20_000) for bins in (5, 11, 25)), ("BipedalWalker-v3", 5, 1_000_000)]
SEEDS = range(200, 203)
EPISODES = {"Pendulum-v1": 500, "BipedalWalker-v3": 50}  # Pendulum's score depends strongly on the initial state


def train_and_score(task, bins, steps, seed):
    def make_env():
        return DiscretizeAction(gym.make(task), bins, multidiscrete=True)

    start = time.process_time()
    model = DuelingDoubleDQN("MlpPolicy", make_env(), seed=seed, device="cpu").learn(steps)
    seconds = time.process_time() - start
    score, _ = evaluate_policy(model, make_vec_env(make_env, 10, seed=1_000_000 + 10 * seed), EPISODES[task])
    return dict(score=round(float(score), 1), seconds=round(seconds, 1))


def print_tables():
    rows = []
    for task, bins, steps in ROWS:
        runs = [measured("control", train_and_score, task=task, bins=bins, steps=steps, seed=seed) for seed in SEEDS]
        rows.append(
            [task, bins, f"{steps:,}", *(", ".join(f"{run[name]:.0f}" for run in runs) for name in ("score", "seconds"))]
        )
    print_table(["Task", "Bins", "Steps", "Scores", "Seconds"], rows)


if __name__ == "__main__":
    th.set_num_threads(1)
    print_tables()
