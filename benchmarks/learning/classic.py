"""
Run learning experiments, one thread per run. Results are appended to benchmarks/data/learning.jsonl, and a recorded run
is not repeated. `python -m benchmarks.report` turns them into tables and figures.

No setting was tuned on the seeds that its experiment uses.
"""

import argparse
import multiprocessing
import os

import sb3_dueling.envs.minatar  # noqa: F401
from benchmarks import records
from benchmarks.learning.training_run import read_config, train_and_score
from sb3_dueling import DuelingDoubleDQN

BUDGETS = {"CartPole-v1": 50_000, "MountainCar-v0": 100_000, "Acrobot-v1": 100_000, "LunarLander-v3": 150_000}
# Tasks with discrete observations: the budget, and the optimal mean return.
DISCRETE_TASKS = {
    "Taxi-v4": (100_000, 7.93),
    "FrozenLake-v1": (50_000, 0.74),
    "FrozenLake8x8-v1": (100_000, 0.91),
    "CliffWalking-v1": (30_000, -13),
}
GAMES = [f"MinAtar/{game}-v1" for game in ("Breakout", "SpaceInvaders", "Asterix")]
SPLITS = {
    "calls of 5,000 steps": dict(call_length=5000),
    "calls of 8 steps, no reset": dict(call_length=8, reset_num_timesteps=False),
    "8 envs": dict(n_envs=8),
}


def make_default_config(steps, **options):
    return dict(policy="MlpPolicy", n_timesteps=steps, **options)


def get_experiments():
    """Map each experiment's name to its seeds and its list of (agent, task, configuration)."""
    return dict(
        sb3=(range(200, 203), [("sb3", task, read_config("dqn", task)) for task in BUDGETS]),
        defaults=(range(210, 220), [("defaults", task, make_default_config(steps)) for task, steps in BUDGETS.items()]),
        splits=(
            range(200, 201),
            [
                (name, task, make_default_config(steps, **options))
                for name, options in SPLITS.items()
                for task, steps in BUDGETS.items()
            ],
        ),
        discrete=(
            range(200, 203),
            [("defaults", task, make_default_config(steps)) for task, (steps, _) in DISCRETE_TASKS.items()],
        ),
        zoo_settings=(range(200, 202), [("zoo settings", task, read_config("dqn", task)) for task in BUDGETS]),
        minatar=(range(200, 201), [("recipe", game, read_config("dueling_dqn", "minatar")) for game in GAMES]),
    )


def compile_kernels():
    DuelingDoubleDQN("MlpPolicy", "CartPole-v1", device="cpu").learn(200)


def run_job(job):
    agent, task, config, seed = job
    return dict(agent=agent) | train_and_score("dqn" if agent == "sb3" else "dueling_dqn", task, seed, config)


if __name__ == "__main__":
    experiments = get_experiments()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("experiments", nargs="+", choices=experiments)
    parser.add_argument("--seeds", type=int, help="number of seeds; default: the experiment's own")
    parser.add_argument("--tasks", nargs="+", help="run only these tasks")
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    args = parser.parse_args()

    completed = {
        (result["agent"], result["task"], result["seed"]) for result in filter(records.is_current, records.load("learning"))
    }
    jobs = [
        (agent, task, config, seed)
        for seeds, runs in map(experiments.get, args.experiments)
        for seed in range(seeds.start, seeds.start + (args.seeds or len(seeds)))
        for agent, task, config in runs
        if (agent, task, seed) not in completed and task in (args.tasks or [task])
    ]
    with multiprocessing.get_context("spawn").Pool(args.workers, compile_kernels) as pool:
        for result in pool.imap_unordered(run_job, jobs):
            records.append("learning", result, ("agent", "task", "seed"))
            print("{agent}, {task}, seed {seed}: {score:.2f} after {cpu_seconds:.1f} s".format(**result), flush=True)
