"""Update latency of the default and the eager path over random shapes, and step latency by buffer size."""

import argparse
import time

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env

from benchmarks.harness import print_machine, print_table, seconds_per_call
from benchmarks.records import record_table
from sb3_dueling import DuelingDoubleDQN


class RandomRewardEnv(gym.Env):
    def __init__(self, n_features=8, n_actions=4):
        self.observation_space = spaces.Box(-1, 1, (n_features,))
        self.action_space = spaces.Discrete(n_actions)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.random(self.observation_space.shape, np.float32), {}

    def step(self, action):
        return self.reset()[0], self.np_random.random(), False, False, {}


def compare_paths(width, batch_size, n_actions, n_envs):
    """Return a table row with the duration of one learn() iteration: a step of each env, then an update."""
    durations = []
    for accelerate in (True, False):
        env = make_vec_env(RandomRewardEnv, n_envs, env_kwargs=dict(n_actions=n_actions))
        settings = dict(batch_size=batch_size, train_freq=1, learning_starts=0, exploration_initial_eps=0.05, device="cpu")
        settings |= dict(gradient_steps=1, exploration_per_episode=False)
        model = DuelingDoubleDQN("MlpPolicy", env, policy_kwargs=dict(net_arch=[width] * 2), accelerate=accelerate, **settings)
        durations.append(seconds_per_call(lambda m=model: m.learn(8 * n_envs, reset_num_timesteps=False)) / 8)
        if accelerate:
            learner_name = model._learners.learner.name
    return [
        width,
        batch_size,
        n_actions,
        n_envs,
        learner_name,
        *(f"{seconds * 1e3:.2f}" for seconds in durations),
        f"{durations[1] / durations[0]:.2f}",
    ]


def measure_step_latency(size):
    model = DuelingDoubleDQN("MlpPolicy", RandomRewardEnv(), buffer_size=size, learning_starts=0, device="cpu").learn(100)
    buffer = model.replay_buffer
    rng = np.random.default_rng(0)
    for array in (buffer.observations, buffer.next_observations, buffer.rewards):
        rng.random(out=array, dtype=np.float32)
    buffer.full = True
    buffer.update_priorities(np.arange(size), rng.random(size))
    start = time.perf_counter()
    model.learn(8000, reset_num_timesteps=False)
    return [f"{size:,}", f"{(time.perf_counter() - start) / 8000 * 1e6:.0f}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    rng = np.random.default_rng(parser.parse_args().seed)
    min_shape = (32, 8, 2, 1)
    max_shape = (1024, 1024, 500, 64)
    sampled_shapes = np.exp(rng.uniform(np.log(min_shape), np.log(max_shape), (12, 4))).round().astype(int).tolist()
    shapes = sorted([min_shape, max_shape, (1024, 8, 2, 1), (32, 1024, 500, 64), *map(tuple, sampled_shapes)])
    print_machine()
    header = ["Width", "Batch", "Actions", "Envs", "Learner", "Default, ms", "Eager, ms", "Speed-up"]
    record_table(header, [compare_paths(*shape) for shape in shapes])
    print_table(["Items in the buffer", "µs a step"], [measure_step_latency(10**power) for power in range(3, 8)])
