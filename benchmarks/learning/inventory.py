"""
The five-product shop of docs/inventory.md, compared with a tuned (s, S) rule and PPO, and with offline pretraining.

A score is the mean episode profit on 200 seeds that are held out from training and tuning.
"""

import re
import time
from itertools import product

import numpy as np
import torch as th
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from benchmarks.harness import ROOT, print_table
from benchmarks.records import measured
from sb3_dueling import DuelingDoubleDQN

DATASET_STEPS = 10_000
OFFLINE_STEPS = 20_000
SEEDS = range(200, 203)
BUDGETS = {
    "ours": (10_000, 33_000, 100_000),
    "ppo": (100_000,),
    "mediocre dataset": (10_000, 33_000),
    "mixed dataset": (10_000, 33_000),
}
_docs_namespace = {}
exec(re.search(r"```python\n(.*?)```", (ROOT / "docs" / "inventory.md").read_text(), re.S)[1], _docs_namespace)
Shop = _docs_namespace["Shop"]


def make_reorder_policy(low, high):
    """Return a policy that orders up to ``high`` when the stock is at most ``low``."""
    return lambda observations: np.where(observations[..., :5] <= low, np.clip(high - observations[..., :5], 0, 8), 0).astype(
        int
    )


MEDIOCRE_POLICY = make_reorder_policy(3, 10)  # the same for every product


def evaluate_profit(policy, episodes=200, first_seed=1_000_000):
    shops = [Shop() for _ in range(episodes)]
    observations = [shop.reset(seed=first_seed + index)[0] for index, shop in enumerate(shops)]
    total_profit = 0.0
    for _ in range(Shop.DAYS):
        observations, profits, *_ = zip(*map(Shop.step, shops, policy(np.array(observations))), strict=True)
        total_profit += sum(profits)
    return total_profit / episodes


def tune_reorder_levels():
    """Hill-climb on the two levels, per product and for all products together, until no move improves the score."""
    levels = np.array([[2, 2, 1, 1, 0], [8, 7, 6, 5, 3]])
    best_score = evaluate_profit(make_reorder_policy(*levels), 60, 0)
    moves = [
        np.outer(change, product_mask)
        for change in product((-1, 0, 1), repeat=2)
        for product_mask in (*np.eye(5, dtype=int), [1] * 5)
    ]
    while True:
        previous_score = best_score
        for move in moves:
            if move.any() and (candidate_score := evaluate_profit(make_reorder_policy(*levels + move), 60, 0)) > best_score:
                best_score = candidate_score
                levels = levels + move
        if best_score == previous_score:
            return levels


def record_episodes(policies, seed):
    """Return an offline dataset whose episodes cycle through ``policies``."""
    shop = Shop()
    episodes = []
    for index in range(DATASET_STEPS // Shop.DAYS):
        observations = [shop.reset(seed=1000 * seed + index)[0]]
        orders = []
        profits = []
        for _ in range(Shop.DAYS):
            orders.append(policies[index % len(policies)](observations[-1]))
            observation, profit, *_ = shop.step(orders[-1])
            observations.append(observation)
            profits.append(profit)
        is_last = np.arange(Shop.DAYS) == Shop.DAYS - 1
        episodes.append(
            dict(observations=observations, actions=orders, rewards=profits, terminations=is_last & False, truncations=is_last)
        )
    return episodes


def make_greedy_policy(model):
    normalize = getattr(model.get_vec_normalize_env(), "normalize_obs", lambda observations: observations)
    return lambda observations: model.predict(normalize(observations), deterministic=True)[0]


class ProfitCallback(BaseCallback):
    def __init__(self):
        super().__init__()
        self.profits = []

    def _on_step(self):
        self.profits += [info["episode"]["r"] for info in self.locals["infos"] if "episode" in info]
        return True


def train_and_score(agent, steps, seed, **options):
    env = make_vec_env(Shop, seed=seed)
    result = {}
    profits = ProfitCallback()
    if agent == "ppo":
        model = PPO("MlpPolicy", VecNormalize(env), seed=seed, device="cpu")
    else:
        model = DuelingDoubleDQN("MlpPolicy", env, seed=seed, device="cpu", **options)
    if agent in ("mediocre dataset", "mixed dataset"):
        rng = np.random.default_rng(seed)
        other_policies = [make_reorder_policy(1, 5), lambda observations: rng.integers(0, 9, 5) * (rng.random(5) < 0.4)] * (
            agent == "mixed dataset"
        )
        episodes = record_episodes([MEDIOCRE_POLICY, *other_policies], seed)
        model.add_episodes(episodes).learn_offline(OFFLINE_STEPS)
        result = dict(
            logged=np.mean([sum(episode["rewards"]) for episode in episodes]),
            offline=evaluate_profit(make_greedy_policy(model)),
        )
    start = time.process_time()
    model.learn(steps, profits)
    result |= dict(
        seconds=time.process_time() - start,
        training=np.mean(profits.profits),
        score=evaluate_profit(make_greedy_policy(model)),
    )
    return {name: round(float(value), 1) for name, value in result.items()}


def score_rules(agent):
    levels = tune_reorder_levels()
    return dict(
        levels=levels.tolist(),
        tuned=round(evaluate_profit(make_reorder_policy(*levels)), 1),
        mediocre=round(evaluate_profit(MEDIOCRE_POLICY), 1),
    )


def print_tables():
    rules = measured("inventory", score_rules, agent="rules")
    rows = [[f"{name} rule", "", "", "", "", f"{rules[name]:.0f}", ""] for name in ("mediocre", "tuned")]
    for agent, budgets in BUDGETS.items():
        for steps in budgets:
            runs = [measured("inventory", train_and_score, agent=agent, steps=steps, seed=seed) for seed in SEEDS]
            names = "logged", "offline", "training", "score", "seconds"
            rows.append(
                [agent, f"{steps:,}", *(", ".join(f"{run[name]:.0f}" for run in runs if name in run) for name in names)]
            )
    print_table(["Agent", "Steps", "Dataset mean", "Offline", "While training", "Last model", "Seconds"], rows)


if __name__ == "__main__":
    th.set_num_threads(1)
    DuelingDoubleDQN("MlpPolicy", Shop(), device="cpu").learn(200)  # compiles the kernels before timing
    print_tables()
