"""The main thread's CPU time for collecting and storing a step, beside the emulators', with 64 envs at 84x84."""

import time

import numpy as np

from benchmarks.atari.speed import PONG
from benchmarks.harness import print_machine
from benchmarks.records import record_table
from sb3_dueling import DuelingDoubleDQN
from sb3_dueling.envs.atari import AtariVecEnv

N_ENVS = 64
N_STEPS = 300 * N_ENVS
GAMES = (PONG, "BreakoutNoFrameskip-v4")


def measure_cpu_seconds(game):
    """Return the CPU seconds a step of the main thread and of all other threads. Random actions exclude the network."""
    env = AtariVecEnv(game, N_ENVS, seed=0)
    model = DuelingDoubleDQN("CnnPolicy", env, buffer_size=10**6, learning_starts=10**9, gradient_steps=0, device="cpu")
    model.learn(10 * N_ENVS)
    start = np.array([time.thread_time(), time.process_time()])
    model.learn(N_STEPS, reset_num_timesteps=False)
    main_thread, process = (np.array([time.thread_time(), time.process_time()]) - start) / N_STEPS
    return main_thread, process - main_thread


if __name__ == "__main__":
    print_machine()
    rows = []
    for game in GAMES:
        main_thread, emulators = measure_cpu_seconds(game)
        rows.append([game, f"{main_thread * 1e6:.1f}", f"{emulators * 1e6:.0f}", f"{main_thread / emulators:.1%}"])
    record_table(["Game", "Main thread, µs/step", "Emulators, µs/step", "Ratio"], rows)
