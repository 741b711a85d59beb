"""The effect of action masks on Taxi: timesteps until the greedy policy averages 7.5 over all initial states."""

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback

from benchmarks.harness import print_table
from benchmarks.records import measured
from sb3_dueling import DuelingDoubleDQN

TAXI = next(name for name in gym.registry if name.startswith("Taxi"))
BUDGET = 80_000
CHECK_INTERVAL = 2000
SEEDS = range(100, 105)
SOLVED_THRESHOLD = 7.5  # the optimal policy averages 7.93, just below gymnasium's threshold of 8


def compute_exact_score(model, masked):
    """Return the greedy policy's mean return over all 300 initial states, computed from Taxi's transition table."""
    taxi = gym.make(TAXI).unwrapped
    states = np.arange(taxi.observation_space.n)
    masks = np.array([taxi.action_mask(state) for state in states]) if masked else None
    actions, _ = model.predict(states, deterministic=True, action_masks=masks)
    _, next_states, rewards, dones = map(np.array, zip(*(taxi.P[state][actions[state]][0] for state in states), strict=True))
    returns = np.zeros(len(states))
    for _ in range(gym.spec(TAXI).max_episode_steps):
        returns = rewards + ~dones * returns[next_states]
    return returns @ taxi.initial_state_distrib


class StopWhenSolved(BaseCallback):
    def __init__(self, masked):
        super().__init__()
        self.masked = masked
        self.solved = False

    def _on_step(self):
        if self.num_timesteps % CHECK_INTERVAL == 0:
            self.solved = compute_exact_score(self.model, self.masked) >= SOLVED_THRESHOLD
        return not self.solved


def measure_steps_to_solve(masked, seed):
    callback = StopWhenSolved(masked)
    model = DuelingDoubleDQN("MlpPolicy", gym.make(TAXI), use_masking=masked, seed=seed, device="cpu").learn(BUDGET, callback)
    return dict(
        steps=f"{model.num_timesteps:,}" if callback.solved else f"unsolved ({compute_exact_score(model, masked):.0f})"
    )


def print_tables():
    rows = [
        [name, *(measured("taxi_masks", measure_steps_to_solve, masked=masked, seed=seed)["steps"] for seed in SEEDS)]
        for name, masked in (("Masks", True), ("No masks", False))
    ]
    print_table(["Steps to solve", *(f"Seed {seed}" for seed in SEEDS)], rows)


if __name__ == "__main__":
    th.set_num_threads(1)
    print_tables()
