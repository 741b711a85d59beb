"""The GPU recipe's update rule on MinAtar, with and without its quantile head: the last model's greedy score."""

import torch as th
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.utils import LinearSchedule

import sb3_dueling.envs.minatar  # noqa: F401
from benchmarks.harness import print_table
from benchmarks.records import measured
from sb3_dueling import DuelingDoubleDQN
from sb3_dueling.zoo.atari_fast import hyperparams

GAME = "MinAtar/Breakout-v1"
SEEDS = (400, 401, 402)
N_STEPS = 150_000
N_GAMES = 48
RECIPE_SETTINGS = ("gamma", "n_steps", "cut_traces", "tau", "exploration_fraction", "train_freq", "gradient_steps")


def train_and_evaluate(n_quantiles, seed):
    model = DuelingDoubleDQN(
        "GridPolicy",
        make_vec_env(GAME, 16, seed),
        learning_rate=LinearSchedule(1e-3, 0, 1),
        buffer_size=N_STEPS,
        learning_starts=2000,
        batch_size=64,
        exploration_round_robin=False,
        policy_kwargs=dict(n_quantiles=n_quantiles, gap_gain=5),
        seed=seed,
        device="cpu",
        **{name: hyperparams["atari"][name] for name in RECIPE_SETTINGS},
    ).learn(N_STEPS)
    return dict(score=float(evaluate_policy(model, make_vec_env(GAME, 16, seed + 1000), N_GAMES)[0]))


def print_tables():
    rows = []
    for n_quantiles in (None, 32):
        results = [measured("quantile_head", train_and_evaluate, n_quantiles=n_quantiles, seed=seed) for seed in SEEDS]
        rows.append([f"`{n_quantiles}`", *(f"{result['score']:.1f}" for result in results)])
    print_table(["`n_quantiles`", *(f"Seed {seed}" for seed in SEEDS)], rows)


if __name__ == "__main__":
    th.set_num_threads(1)
    print_tables()
