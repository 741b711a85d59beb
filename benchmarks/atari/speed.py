"""Pong on a CPU beside SB3's DQN: the CNN update alone, and learn() with the zoo's settings."""

import argparse
import statistics
import time

import ale_py
import gymnasium as gym
import torch as th
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import VecFrameStack

from benchmarks.harness import print_machine, seconds_per_call
from benchmarks.learning.training_run import read_config
from benchmarks.records import record_table
from sb3_dueling import DuelingDoubleDQN

PONG = "PongNoFrameskip-v4"
gym.register_envs(ale_py)


def build(algorithm, **overrides):
    config = read_config("dqn", "atari") | overrides
    env = VecFrameStack(make_atari_env(PONG, seed=0), 4)
    for name in ("env_wrapper", "frame_stack", "n_timesteps"):
        config.pop(name, None)
    # As in most of a real run, nearly all actions are greedy.
    config |= dict(buffer_size=100_000, learning_starts=128, exploration_initial_eps=0.01)
    return algorithm(env=env, seed=0, device="cpu", **config).learn(256)


def steps_per_second(model, n_steps):
    start, before = time.perf_counter(), model.num_timesteps
    model.learn(n_steps, reset_num_timesteps=False)
    return (model.num_timesteps - before) / (time.perf_counter() - start)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    print_machine()
    print(f"{th.get_num_threads()} threads")

    equal = dict(
        policy="NatureCnnPolicy", policy_kwargs=dict(stream_arch=[256])
    )  # as many parameters as SB3's one layer of 512
    models = {
        "SB3 DQN, the zoo's settings": build(DQN),
        "Ours, the zoo's settings": build(DuelingDoubleDQN, **equal),
        "The same, `compress_frames=True`": build(DuelingDoubleDQN, **equal, compress_frames=True),
    }

    rates, updates = {name: [] for name in models}, {name: [] for name in models}
    for _ in range(args.repeats):
        for name, model in models.items():
            rates[name].append(steps_per_second(model, 256))
            updates[name].append(seconds_per_call(lambda m=model: m.train(4, m.batch_size)) / 4)

    rows, baseline = [], next(iter(models))
    for name, model in models.items():
        rate, update = statistics.median(rates[name]), statistics.median(updates[name])
        update_ratio = f"{statistics.median(updates[baseline]) / update:.2f}"
        parameters = sum(parameter.numel() for parameter in model.q_net.parameters())
        ratio = rate / statistics.median(rates[baseline])
        rows.append([name, f"{parameters / 1e6:.2f}M", f"{rate:,.0f}", f"{ratio:.2f}", f"{update * 1e3:.2f}", update_ratio])
    record_table(["Agent", "Parameters", "Steps/s", "Speedup", "Update, ms", "Update speedup"], rows)
