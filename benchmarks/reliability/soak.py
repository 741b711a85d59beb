"""A long run: memory must stay constant once the buffer is full, and the sum tree must not drift."""

import argparse
import math

import gymnasium as gym
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor

from benchmarks.harness import print_table, resident_bytes
from sb3_dueling import DuelingDoubleDQN

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5_000_000)
    total_timesteps = parser.parse_args().steps
    # Not Monitor, which keeps a list of every episode.
    env = VecMonitor(DummyVecEnv([lambda: gym.make("CartPole-v1").unwrapped] * 32))
    model = DuelingDoubleDQN(
        "MlpPolicy",
        env,
        buffer_size=total_timesteps // 5,
        max_buffer_size=total_timesteps // 5,
        train_freq=1,
        gradient_steps=1,
        seed=0,
        device="cpu",
        policy_kwargs=dict(net_arch=[32]),
    )
    rows = []

    def record_row(*_):
        if model.num_timesteps >= (len(rows) + 1) * total_timesteps // 10:
            tree = model.replay_buffer.sampler.tree
            error = abs(tree.total / math.fsum(tree.leaves) - 1)
            rows.append([f"{model.num_timesteps:,}", f"{model._n_updates:,}", f"{resident_bytes() / 1e6:.1f}", f"{error:.0e}"])
        return True

    model.learn(total_timesteps, record_row)
    print_table(["Steps", "Updates", "Resident MB", "Relative error of the tree's total"], rows)
