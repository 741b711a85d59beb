"""
Memory and sampling time of the replay buffer on Atari, at 100k and 1M steps, and with compression on five games.

Each game is played at random for 20,000 steps in 8 envs, and that recording is stored over and over.
Frames are shared only between adjacent steps, so every pass is stored anew.
"""

import argparse
import tempfile
import threading
import time

from benchmarks.harness import in_new_process, print_machine, resident_bytes, seconds_per_call
from benchmarks.records import record_table

N_ENVS, RECORDED_ROWS = 8, 2500
GAMES = ("Pong", "Breakout", "SpaceInvaders", "Seaquest", "MsPacman")


def record(game):
    import numpy as np

    from sb3_dueling.envs.atari import AtariVecEnv

    env, rng = AtariVecEnv(f"{game}NoFrameskip-v4", N_ENVS, seed=0), np.random.default_rng(0)
    obs, steps = env.reset(), []
    for _ in range(RECORDED_ROWS):
        actions = rng.integers(env.action_space.n, size=N_ENVS)
        new_obs, rewards, dones, infos = env.step(actions)
        next_obs = new_obs.copy() if dones.any() else new_obs
        for index in dones.nonzero()[0]:
            next_obs[index] = infos[index]["terminal_observation"]
        steps.append((obs, next_obs, actions, rewards, dones, infos))
        obs = new_obs
    return env, steps


def extra_bytes_while_saving(buffer):
    from stable_baselines3.common.save_util import save_to_pkl

    before = peak = resident_bytes()
    with tempfile.TemporaryDirectory() as folder:
        saving = threading.Thread(target=save_to_pkl, args=(f"{folder}/buffer", buffer))
        saving.start()
        while saving.is_alive():
            peak = max(peak, resident_bytes())
            time.sleep(0.01)
    return peak - before


def measure(game, compress, sizes):
    from sb3_dueling import PrioritizedReplayBuffer

    env, steps = record(game)

    def new_buffer(size):
        return PrioritizedReplayBuffer(
            size, env.observation_space, env.action_space, "cpu", N_ENVS, n_steps=3, compress_frames=compress
        )

    warm_up = new_buffer(N_ENVS)  # loads the compiled kernels, which are not the buffer's memory
    warm_up.add(*steps[0])
    warm_up.sample_batch(32)
    before, buffer, rows = resident_bytes(), new_buffer(max(sizes)), []
    for size in sizes:
        for row in range(buffer.size(), size // N_ENVS):
            buffer.add(*steps[row % RECORDED_ROWS])
        used = resident_bytes() - before
        sampling = seconds_per_call(lambda: buffer.sample_batch(32), 1)
        saving = f"{extra_bytes_while_saving(buffer) / 1e9:.2f}" if size == max(sizes) and not compress else ""
        rows.append(
            [
                game,
                "LZ4" if compress else "raw",
                f"{size:,}",
                f"{used / 1e9:.2f}",
                f"{used / size:,.0f}",
                f"{sampling * 1e6:.0f}",
                saving,
            ]
        )
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    steps = parser.parse_args().steps
    print_machine()
    rows = in_new_process(measure, "Breakout", False, (steps // 10, steps))  # it loses lives most often
    for game in GAMES:
        rows += in_new_process(measure, game, True, (steps,))
    record_table(["Game", "Frames", "Steps", "GB", "Bytes/step", "Sampling 32, µs", "Extra GB while saving"], rows)
