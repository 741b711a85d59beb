"""The long Atari recipe for CPUs on Breakout: the zoo command's CPU time, and the last model's score in greedy games."""

import numpy as np

from benchmarks.atari.cpu_recipe import train_and_score
from benchmarks.harness import print_table
from benchmarks.records import measured

JOBS = [dict(game="BreakoutNoFrameskip-v4", recipe="atari_cpu_long", steps=2_400_000, threads=1, seed=400)]


def print_tables():
    rows = []
    for job in JOBS:
        result = measured("atari_cpu", train_and_score, **job)
        scores = [f"{statistic(result['scores']):.0f}" for statistic in (np.mean, np.min, np.max)]
        rows.append([job["game"], job["seed"], f"{job['steps']:,}", round(result["cpu_seconds"] / 60), *scores])
    print_table(["Game", "Seed", "Steps", "CPU minutes", "Mean score", "Lowest game", "Highest game"], rows)


if __name__ == "__main__":
    print_tables()
