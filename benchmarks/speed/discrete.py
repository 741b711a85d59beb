"""The latency of acting and of a gradient step by ``Discrete`` size. States are uniform, which is the worst case."""

import gymnasium as gym
from gymnasium import spaces

from benchmarks.harness import print_machine, seconds_per_call
from benchmarks.records import record_table
from sb3_dueling import DuelingDoubleDQN


class UniformStateEnv(gym.Env):
    def __init__(self, n_states):
        self.observation_space = spaces.Discrete(n_states)
        self.action_space = spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.integers(self.observation_space.n), {}

    def step(self, action):
        return self.reset()[0], self.np_random.random(), False, False, {}


def measure_latencies(n_states):
    model = DuelingDoubleDQN("MlpPolicy", UniformStateEnv(n_states), seed=0, device="cpu").learn(6000)
    calls = lambda: model.predict(0, deterministic=True), lambda: model.q_values(0), lambda: model.train(1, model.batch_size)
    return [f"{n_states:,}", *(f"{seconds_per_call(call) * 1e3:.3f}" for call in calls)]


if __name__ == "__main__":
    print_machine()
    record_table(
        ["States", "predict, ms", "q_values, ms", "Gradient step, ms"], map(measure_latencies, (500, 2000, 10_000, 100_000))
    )
